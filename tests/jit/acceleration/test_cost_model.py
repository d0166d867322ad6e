"""Where Python's extra work outweighs what the kernels save, NumPy does the work."""

import re

import numpy as np
import pytest

import bytewarp as bw
from bytewarp.acceleration.host.run import Run
from tests.jit.acceleration.support import totals


def column_by_column(a, rounds):
    a[...] = np.sqrt(a)
    for column in range(1, rounds):
        a[:, column] += a[:, column - 1] * np.take([0.5], 0)  # No compiled loop has `take`.
    return a


@pytest.mark.parametrize(("rounds", "followed"), [(2, True), (200, False)])
def test_many_small_steps_beside_one_large_one(rounds, followed, either, monkeypatch):
    runs = []
    monkeypatch.setattr(Run, "close", lambda run: runs.append(run))
    accelerated = bw.accelerate(column_by_column)
    for _ in range(2):
        np.testing.assert_array_equal(
            accelerated(np.ones((4000, 200)), rounds), column_by_column(np.ones((4000, 200)), rounds)
        )
    assert len(runs) == 1 + followed
    accelerated(np.ones((8000, 200)), rounds)
    assert len(runs) == 2 + followed


def lattice(values, steps):
    for _ in range(steps):
        values = 0.25 * values[1:] + 0.5 * values[:-1]
    return values


@pytest.mark.cpu
@pytest.mark.parametrize(("size", "strict", "count"), [(50_000, False, 13), (50_000, True, 100), (1 << 20, False, 100)])
def test_a_loop_leaves_light_steps_to_numpy(size, strict, count):
    values, accelerated = np.random.default_rng(0).random(size), bw.accelerate(lattice, strict=strict)
    np.testing.assert_array_equal(accelerated(values, 100), lattice(values, 100))
    assert totals(accelerated.explain(values, 100))[0] == count


@pytest.mark.cpu
def test_larger_arrays_and_loops_over_elements_still_get_kernels():
    def mixed(small, large):
        small = lattice(small, 100)
        for i in range(1, 5000):
            small[i] += small[i - 1] / 2
        return small, large * 2 + 1

    small, large = np.linspace(0, 1, 100_000), np.linspace(0, 1, 1 << 20)
    accelerated = bw.accelerate(mixed)
    for got, wanted in zip(accelerated(small, large), mixed(small, large), strict=True):
        np.testing.assert_array_equal(got, wanted)
    report = accelerated.explain(small, large)
    assert re.search(r"large \* 2 \+ 1\n +CPU: fused", report) and "the loop is short" not in report
