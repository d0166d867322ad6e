"""Loops over elements run in parallel only when that is safe, and keep Python's meaning."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

import bytewarp as bw
from tests.jit.acceleration.support import check, outcome

pytestmark = pytest.mark.usefixtures("eager")
GRID, IN_ORDER = [], []
WEIGHTS = np.array([0.25, 0.5, 0.25])


def inputs():
    rng = np.random.default_rng(0)
    return rng.standard_normal(60), rng.integers(0, 60, 60).astype(np.int32)


@GRID.append
def stencil(x, k):
    y, options = np.zeros_like(x), SimpleNamespace(gain=2.0)
    for i in range(1, len(x) - 1):
        for j in range(3):
            y[i] += options.gain * WEIGHTS[j] * x[i + j - 1]
    return y, i


@GRID.append
def flat_matrix(x, k):
    for i in range(6):
        for j in range(10):
            x[i * 10 + j] = math.sqrt(abs(x[i * 10 + j])) + k[i]


@GRID.append
def totals_keep_their_types(x, k):
    total, count, best, never, least = 0, 0, -1, 0, 1000
    for value, index in zip(x, k):  # noqa: B905
        total += index
        count += 1
        if value > best:
            best = value
        if value > 100:
            never += value
        least = min(least, index)
    return total, count, best, never, least


@GRID.append
def an_inner_loop_that_ends_early(x, k):
    for i in range(6):
        for j in range(10):
            x[i * 10 + j] += 1
            if j == 4:
                break


@GRID.append
def vouched(x, k):
    order = np.arange(60)[::-1].copy()
    for i in bw.prange(60):
        x[order[i]] = i


@GRID.append
def backwards(x, k):
    for i in range(59, 0, -2):
        x[i] = k[i] / 2


@IN_ORDER.append
def running_sum(x, k):
    for i in range(1, len(x)):
        x[i] += x[i - 1]


@IN_ORDER.append
def through_an_alias(x, k):
    later = x[1:]
    for i, value in enumerate(x[:-1]):
        later[i] = value + 1


@IN_ORDER.append
def negative_indices_wrap(x, k):
    for i in range(-60, 60):
        x[i] = x[i] * 2 + i


@IN_ORDER.append
def histogram(x, k):
    for i in range(len(k)):
        x[k[i]] += 1


@IN_ORDER.append
def carried_numbers(x, k):
    level, where = 0.0, -1
    for i in range(len(x)):
        level = 0.9 * level + x[i]
        if level > 1:
            where = i
    return level, where


@IN_ORDER.append
def total_that_is_read(x, k):
    total = 0
    for i in range(len(x)):
        total += k[i]
        x[i] = total


@IN_ORDER.append
def not_quite_a_maximum(x, k):
    best = 0.0
    for i in range(len(x)):
        if x[i] > best or k[i] % 20 == 0:
            best = x[i]
    return best


@IN_ORDER.append
def early_end(x, k):
    for i in range(len(x)):
        if k[i] == 1:
            break
        x[i] = 0
    x += 1
    x *= 2
    return i


@pytest.mark.parametrize("function", GRID)
def test_independent_iterations_are_a_grid(function, either):
    check(function, *inputs(), strict=False)
    assert "the iterations are a grid" in outcome(bw.accelerate(function).explain, inputs())[0]


@pytest.mark.parametrize("function", IN_ORDER)
def test_a_dependence_gives_one_native_loop(function, like_gpu):
    check(function, *inputs())
    assert "CPU: one native loop" in outcome(bw.accelerate(function).explain, inputs())[0]


@pytest.mark.parametrize(
    ("statement", "error"),
    [
        ("x[i + 5] = i", IndexError),
        ("x[i] = 1.0 / (i - 30)", ZeroDivisionError),
        ("x[i] = math.sqrt(30 - i)", ValueError),
        ("k[i] = 2.0**i", OverflowError),
        ("x[i] = 1; assert i < 40, f'at {i}'", AssertionError),
        ("big = big * 3 + i", None),
        ("big += 2**i * 100", None),
        ("x[i] = x[i] / (k[i] - k[i])", None),
    ],
)
def test_python_decides_what_a_kernel_cannot(statement, error, like_gpu):
    namespace = {"math": math}
    exec(f"def f(x, k):\n big = 1\n for i in range(60):\n  {statement}\n return big", namespace)
    check(namespace["f"], *inputs(), raises=error)


@pytest.mark.parametrize(
    ("python", "element", "result", "error"),
    [
        ("0.0", "x[i]", "1 / t", ZeroDivisionError),
        ("0.0", "x[i]", "t / (i % 60)", ZeroDivisionError),
        ("1e-50", "np.float32(x[i])", "np.log(float(t))", None),
        ("2**24 + 1", "np.float32(x[i])", "t % 2", None),
        ("True", "x[i] > 1", "t + t", None),
        ("k[i]", "x[i]", "t // 0", None),
    ],
)
def test_a_variable_with_two_types_keeps_the_meaning_of_each(python, element, result, error, either):
    namespace = {"np": np}
    body = f"t = {python}\n  if i and x[i] > 0: t = {element}\n  x[i] = {result}"
    exec(f"def f(x, k):\n for i in range(60):\n  {body}", namespace)
    check(namespace["f"], *inputs(), strict=False, raises=error)


def test_a_proof_is_not_reused_once_a_helper_has_changed(eager, reversed_grid):
    source = "def place(i): return i + BY\ndef shift(a):\n    for i in range(30): a[place(i)] = a[i] + 1"
    exec(source, namespace := {"__name__": __name__})
    accelerated = bw.accelerate(namespace["shift"], strict=True)
    for by in (0, 0, 1, 0):
        namespace["BY"], found, expected = by, np.zeros(40), np.zeros(40)
        assert ("a grid" in accelerated.explain(found)) == (by == 0)
        namespace["shift"](expected)
        assert (found == expected).all()


def test_a_proof_is_not_reused_for_other_integers_or_overlaps(eager, reversed_grid):
    def shift(a, b, by):
        for i in range(30):
            a[i + by] = a[i] + b[i]

    accelerated = bw.accelerate(shift, strict=True)
    for by, start, is_grid in [(0, 100, True), (1, 100, False), (30, 100, True), (30, 39, False), (0, 9, False)] * 2:
        found, expected = np.arange(200.0), np.arange(200.0)
        report = accelerated.explain(found[10:70], found[start : start + 60], by)
        shift(expected[10:70], expected[start : start + 60], by)
        assert (found == expected).all() and ("a grid" in report) == is_grid
