"""Compiled loops keep the type and the bits of each number, whichever way they run and end."""

import math
import textwrap
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import bytewarp as bw
from bytewarp.acceleration.loops import launch
from tests.jit.acceleration.support import exactly

pytestmark = pytest.mark.usefixtures("eager", "reversed_grid")
GRID, NATIVE, PYTHON = "the iterations are a grid", "one native loop", "Python: Python would raise"


def inputs():
    rng = np.random.default_rng(0)
    x = rng.integers(-20, 20, 600) / 4
    return x, x.astype(np.float32), rng.integers(0, 600, 600).astype(np.int32), np.zeros(600)


def run(body, place):
    """Compare a function of x (float64), f (float32), k (int32) and y (zeros), and check where its loop ran."""
    namespace = {"np": np, "math": math, "__name__": __name__}
    exec("def twice(t): return t + t\ndef loop(x, f, k, y):\n" + textwrap.indent(body, " "), namespace)
    function = namespace["loop"]
    expected = exactly(function, inputs())
    assert exactly(bw.accelerate(function), inputs()) == expected
    if place is None:
        assert "Error(" in expected[0]
    else:
        assert place in exactly(bw.accelerate(function).explain, inputs())[0]


def each(*statements, first="pass", last="None"):
    return "\n".join([first, "for i in range(600):", *(f" {line}" for line in statements), f"return {last}"])


@pytest.mark.parametrize(
    "statements",
    [
        ("t = f[i] if i % 2 else 0.1", "y[i] = t * 3"),
        ("t = 2**53 + 1 + i if i % 2 else 0.5", "y[i] = t % 2"),
        ("t = k[i] if i % 2 else 2**40", "y[i] = t // 3"),
        ("t = x[i] > 0 if i % 2 else True", "y[i] = twice(t)"),
        ("y[i] = max(f[i], 0.1) / 3 + min(i, 2.5, k[i]) // 2",),
        ("y[i] = (f[i], 0.1, i)[i % 3] / 7",),
        ("y[i] = (f[i] or 0.1) / 3",),
        ("j = k[i] if i % 2 else -i", "y[i] = x[j]"),
        ("t = 0.1", "for j in range(i % 3): t += f[j]", "y[i] = t / 3"),
        ("y[i] = 1 / x[i] + k[i] // (k[i] % 2)",),
        ("y[i] = np.maximum(x[i] * 0, 0.0) + np.minimum(-0.0, f[i] * 0)",),
    ],
)
def test_mixed_numbers_keep_their_types_in_a_grid(statements, either):
    run(each(*statements), GRID)


@pytest.mark.parametrize(
    ("first", "update", "place"),
    [
        ("0", "s += f[i] if i % 2 else 0.25", GRID),
        ("0", "s += 1 if i % 2 else 0.5", GRID),
        ("-0.0", "s += -abs(x[i] * 0)", GRID),
        ("True", "s += x[i] > 0", GRID),
        ("True", "if x[i] > 99: s += 1", GRID),
        ("100", "s += np.int8(i % 9 == 0) if i else -100", NATIVE),
        ("0", "s += np.int8(0) if i % 2 else np.float32(0.5) if i else 0.5", NATIVE),
        ("math.nan", "s = max(s, x[i])", GRID),
        ("0.0", "s = max(s, x[i] if i % 7 else np.float64(math.nan))", GRID),
        ("0.0", "s = np.maximum(s, x[i] if i != 77 else np.float64(math.nan))", GRID),
        ("0", "s = min(s, abs(x[i]))", GRID),
        ("0.1", "s = max(s, np.float32(0.1))", GRID),
        ("-1", "s = max(s, x[i] * 0)", NATIVE),
        ("1", "if -x[i] * 0 < s: s = -x[i] * 0", NATIVE),
        ("-1", "s = max(s, 5 if i == 300 else 5.0 if i > 300 else x[i])", NATIVE),
        ("-9.0", "old = s; s = max(s, x[i] + 9)\n if x[i] > old - 0: s = x[i]", NATIVE),
        ("-9.0", "old = s; s = max(s, y[i] + i)\n if i - 0.5 > old: s = i - 0.5", NATIVE),
        ("-9.0", "t = x[i]; x[i] = -i\n if t > s: s = x[i]", NATIVE),
        ("0", "s += x[i] if i else 1j", NATIVE),
        ("0.0", "if np.sqrt(f[i] + 5) > s: s = math.sqrt(f[i] + 5)", NATIVE),
        ("2**70", "s += i", GRID),
        ("2**70", "s = s // 2 + i", "Python: "),
        ("0", "s += i; y[i] = twice(s)", NATIVE),
    ],
)
def test_totals_are_pythons(first, update, place, either):
    run(each(update, first=f"s = {first}", last="s"), place)


@pytest.mark.parametrize(
    ("expression", "place"),
    [
        ("abs(least + i)", PYTHON),
        ("-(least + i)", PYTHON),
        ("(least + i) // -1", PYTHON),
        ("(2**53 + 1 + i) / 3", PYTHON),
        ("np.int32(x[i] * 1e10)", PYTHON),
        ("np.uint8(x[i])", GRID),
        ("np.int32(i * 1e10)", None),
        ("math.log(2, i)", None),
        ("math.sqrt(x[i] * math.nan)", GRID),
        ("np.sign(complex(math.inf, i)).real", PYTHON),
        ("(np.complex128(2**53 + i) ** np.int8(-128)).imag", PYTHON),
        ("2**53 + 1 + i in (complex(2**53), 1)", PYTHON),
        ("divmod(x[i], 0.75)[1] + divmod(-i, x.size)[0] + x.ndim", GRID),
        ("divmod(7, i)[0]", None),
        ("np.float32(2**53 + 2**29 + 1 + i % 2)", PYTHON),
        ("f[i] * 0 + (2**53 + 2**29 + 1 if i % 2 else 0.5)", PYTHON),
        ("f[i] = 2**53 + 2**29 + 1 + i % 2", PYTHON),
        ("np.reciprocal(i)", PYTHON),
        ("np.lcm(np.int8(i % 9), 64)", GRID),
        ("np.lcm(k[i], 64) + np.reciprocal(x[i]) + np.modf(x[i])[0]", GRID),
    ],
)
def test_edges_of_the_number_types(expression, place):
    run(each(f"y[i] = {expression}", first="least = -2**63"), place)


@pytest.mark.parametrize(
    ("body", "place"),
    [
        (each("if k[i] == k[400]: break", last="i, x.sum() * 0"), NATIVE),
        (each("y[i] = i", "if i > 300 and x[i] > 0: return f'at {i}', y[:i], x[i]"), NATIVE),
        (each("for j in range(3):", " if i > 99 and x[i + j] > 4: return i, j"), NATIVE),
        (each("if x[i] > 99: return i", last="-1"), NATIVE),
        ("for i in range(600):\n if x[i] > 99: break\nelse:\n i = 'none'\nreturn i", NATIVE),
        ("for i in range(600):\n if x[i] > 4: break\nelse:\n i = 'none'\nreturn i", NATIVE),
        (each("if x[i] > 4: found = f[i]", last="found"), NATIVE),
        (each("if x[i] > 99: found = f[i]", last="found"), None),
        (each("if x[i] > 99: found = f[i]", first="found = 'none'", last="found"), NATIVE),
        (each("if i: y[i] = before", "before = f[i]"), NATIVE),
        (each("if i != 1: y[i] = before", "before = f[i]"), None),
        (each("if best is None or x[i] > best: best = x[i]", first="best = None", last="best"), NATIVE),
        (each("last = k[i] if x[i] > 99 else None", last="last"), NATIVE),
        (each("for j in range(i % 7): y[i] += j", last="j"), NATIVE),
        (each("assert x[i] < 99, f'{i}' if i else 'first'", "y[i] = i"), GRID),
        (each("while y[i] < x[i]: y[i] += 1"), GRID),
        ("for i in range(599, 0, -7): y[i] = 1\nreturn i", GRID),
        ("n, steps = 27, 0\nwhile n != 1:\n n = 3 * n + 1 if n % 2 else n // 2\n steps += 1\nreturn steps", NATIVE),
        ("i = 0\nwhile True:\n y[i] = x[i]\n i += 1\n if i == 500: return y.sum()", NATIVE),
        ("i = 0\nwhile True:\n y[i] = x[i]\n i += 1", None),
        ("n = i = 1\nwhile i < 99:\n n *= 3\n i += 1\nreturn n", PYTHON),
        ("for n in range(3):\n i = 0\n while i < 99:\n  i += 1\n  y[i] += n\n y[:9] *= 2", NATIVE),
    ],
)
def test_ways_to_begin_and_end(body, place, either):
    run(body, place)


def test_the_compiler_adds_no_warning(recwarn):
    run(each("t = 0", "for j in range(i % 3): t += np.uint8(j)", "y[i] = t"), GRID)
    assert not recwarn


def test_a_long_while_loop_runs_in_pieces(monkeypatch):
    monkeypatch.setattr(launch, "_MAX_WHILE_NANOSECONDS", 200)
    run("i, s = 0, 0\nwhile i < 600:\n s += f[i]\n i += 1\nreturn i, s", f"{NATIVE}, as it is a `while` loop (x")


def test_another_thread_can_end_a_while_loop():
    @bw.accelerate
    def wait(state):
        rounds = 0
        while not state.done:
            rounds += 1
        return rounds

    state = SimpleNamespace(done=False)
    thread = threading.Thread(target=wait, args=(state,), daemon=True)
    thread.start()
    thread.join(0.5)
    state.done = True
    thread.join(120)
    assert not thread.is_alive()


@pytest.mark.parametrize(
    ("make", "header"),
    [
        ("zip(x, f)", "for a, b in shared"),
        ("enumerate(x)", "for b, a in shared"),
        ("x.__iter__()", "for a, b in zip(shared, f)"),
        ("x.__iter__()", "for a, b in zip(shared, shared)"),
        ("x.__iter__()", "for b, a in enumerate(shared)"),
    ],
)
def test_a_shared_iterator_is_used_up(make, header):
    run(f"shared, s = {make}, 0\n{header}: s += a\nreturn s, len(list(shared))", "other code can use the iterator")


def test_an_index_that_wraps_is_no_proof_of_independence(either):
    run(each("y[half * i + half * i] += 1", first="half = np.uint32(2**31)"), NATIVE)


LOW, HIGH = np.zeros(2), np.ones(2)


def test_a_helper_that_chooses_between_global_arrays_runs_in_python():
    def weight(i):
        return (LOW if i % 2 else HIGH)[0]

    def loop(y):
        for i in range(len(y)):
            y[i] = weight(i)

    assert exactly(bw.accelerate(loop), [np.zeros(600)]) == exactly(loop, [np.zeros(600)])
