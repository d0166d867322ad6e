"""The short programs in examples/, against NumPy."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import bytewarp as bw

FOLDER = Path(__file__).parents[2] / "examples"
cluster_exchange, hash_table, histogram, reduction, scan, softmax, stencil, transpose = (
    SimpleNamespace(**runpy.run_path(str(FOLDER / f"{name}.py")))
    for name in "cluster_exchange hash_table histogram reduction scan softmax stencil transpose".split()
)
RANDOM = np.random.default_rng(4)


@pytest.mark.parametrize("size", [5, reduction.TILE, 3 * reduction.TILE + 77])
def test_reduction(size):
    x, total = RANDOM.integers(-99, 99, size).astype(np.float32), np.array([0.5])
    reduction.accumulate(x, total)
    assert total[0] == x.sum(dtype=np.float64) + 0.5


@pytest.mark.parametrize("size", [3, 256, 50_001])
def test_scan(size):
    x = RANDOM.integers(-(2**31), 2**31, size, np.int32)
    np.testing.assert_array_equal(scan.cumulative_sum(x), x.cumsum(dtype=np.int64))


def test_histogram():
    data = RANDOM.binomial(255, 0.9, 100_003).astype(np.uint8)
    np.testing.assert_array_equal(histogram.histogram(data), np.bincount(data, minlength=256))


@pytest.mark.parametrize("shape", [(128, 64), (70, 131), (2, 3)])
def test_transpose(shape):
    a = RANDOM.random(shape, np.float32)
    np.testing.assert_array_equal(transpose.transpose(a, np.empty(shape[::-1], np.float32)), a.T)


def test_stencil():
    plate = RANDOM.random((37, 50), np.float32)
    expected = plate.astype(np.float64)
    for _ in range(3):
        ring = np.pad(expected, 1, "edge")
        expected += 0.2 * (ring[:-2, 1:-1] + ring[2:, 1:-1] + ring[1:-1, :-2] + ring[1:-1, 2:] - 4 * expected)
    np.testing.assert_allclose(stencil.heat(plate, 3), expected, atol=1e-6)


@pytest.mark.parametrize("width", [7, 1000])
def test_softmax(width):
    x = (RANDOM.standard_normal((5, width)) * 3 + 500).astype(np.float32)
    x[0, :3] = -np.inf
    weights = np.exp(x.astype(np.float64) - 500)
    np.testing.assert_allclose(softmax.softmax(x), weights / weights.sum(1, keepdims=True), rtol=1e-5)


def test_hash_table():
    keys, wanted = RANDOM.integers(0, 900, 5000, np.uint32), np.arange(1000, dtype=np.uint32)
    np.testing.assert_array_equal(hash_table.occurrences(keys, wanted, 1009), np.bincount(keys, minlength=1000))
    with pytest.raises(bw.KernelError, match="the table is full"):
        hash_table.occurrences(keys, wanted, 101)


def test_cluster_exchange():
    x = np.arange(3 * cluster_exchange.RUN)
    expected = x.reshape(3, -1)[:, ::-1].flatten()
    cluster_exchange.reverse_each_run(x)
    np.testing.assert_array_equal(x, expected)


@pytest.mark.parametrize(
    ("program", "printed"),
    [
        (reduction, "bytewarp: "),
        (scan, "4999950000"),
        (histogram, "'a': 50000"),
        (transpose, "[2. 5.]"),
        (stencil, "10.4"),
        (softmax, "0.5"),
        (hash_table, "[3 0 1]"),
        (cluster_exchange, "[1023 1022"),
    ],
)
def test_program_runs_as_a_script(program, printed, capsys):
    runpy.run_path(program.__file__, run_name="__main__")
    assert printed in capsys.readouterr().out
