"""Loops in which a GPU gives each iteration a block, which shares the terms of its reductions."""

import numpy as np
import pytest

import bytewarp as bw
from bytewarp.acceleration.loops import launch
from tests.jit.acceleration.support import check

pytestmark = pytest.mark.usefixtures("like_gpu")
BY_TERMS = "a block for the reductions of each"
RANDOM = np.random.default_rng(0)


@pytest.fixture
def always(monkeypatch, eager, reversed_grid):
    monkeypatch.setattr(launch._LoopLaunch, "gainful_teams", lambda job: [launch._GPU_BLOCK])


def loop(statements):
    lines = "def f(x, p, out):", " total = 0.0", " for i in range(len(out)):"
    lines += (*(f"  {line}" for line in statements.split("\n")), " return total")
    exec("\n".join(lines), namespace := {"np": np, "__name__": __name__})
    return namespace["f"]


def explained(statements, dtype="d", **options):
    arguments = (RANDOM.random(301) * 9).astype(dtype), RANDOM.random((301, 3)), RANDOM.random((5, 3))
    check(function := loop(statements), *arguments, strict=False, **options)
    return "" if options.get("raises") else bw.accelerate(function).explain(*arguments)


@pytest.mark.parametrize(
    ("statements", "dtype"),
    [
        ("out[i] = np.exp(-((x - x[i]) ** 2)).sum(), x[i:].mean(), x[: 40 * i + 1].std()", "d"),
        ("out[i] = (x * i).sum(), np.argmin(abs(x - i)), np.count_nonzero(x > i)", "i"),
        ("out[i] += (x[i:] @ x[i:]) + np.linalg.norm(p - p[i])\nout[i, 0] *= np.max(x - i)", "f"),
        ("d = p - p[i]\nout[i] = (d / (1 + (d * d).sum(axis=1))[:, None]).sum(axis=0)\nout[i] -= x @ d", "d"),
        ("v = x[(x > i) & (x < i + 2)]\nout[i] = v.mean(), len(v), np.var(v)", "d"),
        ("m = x > i\nout[i] = (x[m] ** 2 * p[:, 0][m]).sum(), (7 // x[m]).max(), x[m].size", "l"),
        ("total += np.sum(1 / (1 + abs(x[i + 1 :] - x[i])))", "d"),
        ("if (x > 7 + i).any():\n  out[i, 1] += x.min()\nv = np.zeros(3)\nv[1] += x.sum()\nout[i] *= v", "d"),
    ],
)
def test_a_block_shares_the_reductions(statements, dtype, always):
    assert BY_TERMS in explained(statements, dtype, tolerance=1e-5 if dtype == "f" else 1e-9)


@pytest.mark.parametrize(
    "statements",
    [
        "out[i] = x[x > i][:3]",
        "out[i] = x[x > i].argmax()",
        "out[i] = (x[x > 4] + x[::-1][x[::-1] > 4]).max()",
        "out[i] = 1 if x[x == x[i]] else 2",
        "v = x[x > i]\nv += 1\nout[i] = v.sum()",
        "np.add(out[i], x.sum(), out=out[i])",
        "out.flat[3 * i] += x.sum()",
        "out[i] = np.sum(x, dtype=np.float32) // 1",
        "out[i] = out[i - 1] + x.sum()",
    ],
)
def test_what_a_block_cannot_share_runs_another_way(statements, always):
    assert BY_TERMS not in explained(statements)


@pytest.mark.parametrize(
    ("statements", "error"),
    [
        ("out[i] = x[x > 3 * i].max()", ValueError),
        ("out[i] = x[: 300 + i % 2] @ x[:300]", ValueError),
        ("out[i] = x[x[:300] > i].sum()", IndexError),
        ("out[i] = 1\nout[i, i] = x.sum()", IndexError),
    ],
)
def test_an_error_is_pythons(statements, error, always):
    explained(statements, raises=error)


def density(samples, points):
    out = np.empty(len(points))
    for i in range(len(points)):
        out[i] = np.mean(abs(samples - points[i]))
    return out


def test_many_independent_reductions_of_large_arrays_are_one_kernel():
    arguments = RANDOM.random(33_000), RANDOM.random(400)
    check(density, *arguments)
    assert BY_TERMS in bw.accelerate(density).explain(*arguments)
