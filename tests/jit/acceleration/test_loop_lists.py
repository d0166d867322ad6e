"""Compiled loops append to lists, and comprehensions are such loops."""

import textwrap

import numpy as np
import pytest

import bytewarp as bw
from bytewarp.acceleration.loops import launch
from tests.jit.acceleration.support import exactly

pytestmark = pytest.mark.usefixtures("reversed_grid", "either")
GRID, NATIVE = "are a grid", "one native loop"


@pytest.fixture(autouse=True)
def always_worth_it(monkeypatch):
    for name in ("_WORTH_COMPILING", "_WORTH_A_GRID", "_COPY_NANOSECONDS", "_ITEM_NANOSECONDS", "_SLOT_NANOSECONDS"):
        monkeypatch.setattr(launch, name, 0)


def inputs():
    rng = np.random.default_rng(0)
    return rng.integers(-9, 9, 40).astype(np.float32), rng.integers(0, 250, 40, np.uint8)


def run(body, helpers=""):
    """Compare a function of x (40 floats) and k (40 bytes) in each type and bit. Return its explanation."""
    namespace = {"np": np, "__name__": __name__}
    exec(f"{helpers}\ndef loop(x, k):\n out = [-1]\n{textwrap.indent(body, ' ')}\n return out", namespace)
    accelerated, expected = bw.accelerate(namespace["loop"]), exactly(namespace["loop"], inputs())
    assert exactly(accelerated, inputs()) == expected
    return accelerated.explain(*inputs()) if isinstance(expected[0], list) else expected[0]


@pytest.mark.parametrize(
    "body",
    [
        "out = [x[i : i + 5].max() for i in range(len(x))]",
        "out = [(i, v, i > 3, k[i]) for i, v in enumerate(x) if v > 0]",
        "out = [v for i in range(40) for v in np.linspace(x[i], 0.3, 7)]",
        "out = [np.linspace(-1, k[i], num=i + 2, endpoint=False)[-2] for i in range(40)]",
        "out = [i * j for i in range(40) for j in range(i)]",
        "for i in range(40): out.append(x[i] if i % 3 else 0.1 if i % 2 else i << 50)",
        "for i in range(40): out.append((min(k[i], 99), None if i % 3 else x[i] * 1j))",
        "for i in range(40): out.append(~np.uint64(i)); out.append(complex(-0.0, i))",
        "for i in range(40):\n if x[i] > 0: out.append(i)\n if x[i] < 4: out.append(-x[i])",
        "more = []\nfor i in range(40): out.append(x[i] > 0); more.append(np.float16(i) / 3)\nout += more",
        "for i in range(40):\n if x[i] > 99: out.append(i)",
    ],
)
def test_independent_iterations_keep_their_order_and_types(body):
    assert GRID in run(body)


@pytest.mark.parametrize(
    "body",
    [
        "s = 0\nfor v in x: out.append(s); s = s / 2 + v",
        "for i in range(40):\n out.append(i)\n if k[i] < 10 < i: break",
        "t = 0\nfor i in range(40):\n t += x[i] if i % 2 else k[i] * 0.5\n if x[i] > 0: out.append(i)\nout += [t]",
        "t = 0.0\nwhile t < 500: t += 0.75; out.append((t, t * t))",
    ],
)
def test_a_loop_in_order(body):
    assert NATIVE in run(body)


@pytest.mark.parametrize(
    "body",
    [
        "for i in range(40): out.append(out[-1] + 1)",
        "for i in range(40): out.append(len(out))",
        "out = []\nfor i in range(40): out.append(1 if out else 2)",
        "same = out\nfor i in range(40): out.append(i); x[i] = same[-1]",
        "for i in range(40): out.append(x[i:])\nx[:] = 0",
        "for i in range(40): out.append([i, i])",
        "for i in range(40): out.append((i, i) if i > 5 else i)",
        "for i in range(40): out.append(i if i > 5 else (i, i))",
        "for i in range(40): out.append((i, i) if i % 2 else (i,))",
        "for i in range(40): out.append(2**i * 2**40)",
        "for i in range(40): out.append('a')",
        "rest = iter(range(40))\nout = [i * 2 for i in rest]\nout += rest",
        "out = [0] * 30\nfor v in out:\n if len(x) > v + 38: out.append(v + 1)",
    ],
)
def test_what_python_runs(body):
    report = run(body)
    assert GRID not in report and NATIVE not in report


def test_a_helper_sees_the_list_grow():
    helpers = "seen = []\ndef count(): return len(seen)"
    run("out = seen\ndel out[:]\nfor i in range(40): out.append(i); x[i] = count()\nout = out[:]", helpers)


def test_more_items_than_the_estimate_allowed():
    run("for i in range(40):\n for j in range((i - 20) * (i - 20)): out.append(i + j)")


def test_an_error_leaves_the_items_before_it():
    run("try:\n for i in range(50): out.append(x[i])\nexcept IndexError:\n out.append(i)")
