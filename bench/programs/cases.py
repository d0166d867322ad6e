"""Each program with its arguments, at a size for tests and at one that takes NumPy about a second."""

from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from bench.programs import arrays, loops


class Case(NamedTuple):
    function: Callable[..., Any]
    make: Callable[..., tuple[Any, ...]]
    """Takes a random generator and a size."""
    small: int
    large: int
    tolerance: float = 1e-9

    def arguments(self, size: int) -> tuple[Any, ...]:
        return self.make(np.random.default_rng(0), size)


def with_library(library: ModuleType) -> dict[str, Any]:
    """Return the array programs and their helpers, by name, with another library for `np`."""
    namespace = {**vars(arrays), "np": library}
    for name, value in vars(arrays).items():
        if isinstance(value, FunctionType):
            namespace[name] = FunctionType(value.__code__, namespace, name, value.__defaults__)
    return namespace


def _floats(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def _sparse(rng, n):
    starts = np.concatenate([[0], np.cumsum(rng.integers(1, 20, n))])
    return starts, rng.integers(0, n, starts[-1]), rng.random(starts[-1]), rng.random(n)


def _clusters(rng, n):
    centres = 4 * rng.standard_normal((16, 8))
    return centres[rng.integers(0, 16, n)] + rng.standard_normal((n, 8)), centres + 1, 5


_CASES = [
    Case(
        arrays.great_circle, lambda rng, n: tuple(rng.uniform(-80, 80, (n, 1)[::k]) for k in (1, 1, -1, -1)), 200, 4000
    ),
    Case(
        arrays.black_scholes, lambda rng, n: (*(rng.uniform(1, 9, n) for _ in range(3)), 0.02, 0.3), 40_000, 8_000_000
    ),
    Case(arrays.jacobi, lambda rng, n: (rng.random((n, n)), max(n // 100, 3)), 200, 3000),
    Case(arrays.fdtd, lambda rng, n: (*(rng.random((n, n)) for _ in range(3)), max(n // 64, 3)), 200, 2000),
    Case(arrays.cavity_flow, lambda rng, n: (*(np.zeros((n, n)) for _ in range(3)), 3), 190, 2000),
    Case(arrays.gray_scott, lambda rng, n: (rng.random((n, n)), rng.random((n, n)) / 4, max(n // 150, 3)), 200, 2000),
    Case(arrays.softmax, lambda rng, n: (_floats(rng, n, 16, n // 4),), 100, 4096, 1e-5),
    Case(arrays.n_body, lambda rng, n: (rng.random((n, 3)), np.zeros((n, 3)), rng.random(n) / n, 3), 200, 3000),
    Case(arrays.floyd_warshall, lambda rng, n: (rng.integers(1, 1000, (n, n), np.int32),), 190, 1200),
    Case(arrays.k_means, _clusters, 5000, 300_000),
    Case(arrays.logistic_regression, lambda rng, n: (rng.random((n, 32)), rng.random(n).round(), 40), 2000, 400_000),
    Case(
        arrays.perceptron,
        lambda rng, n: (_floats(rng, n, 8, 8), _floats(rng, 64, 512) / 8, _floats(rng, 512, 10) / 9),
        200,
        40_000,
        1e-4,
    ),
    Case(arrays.schrodinger, lambda rng, n: (rng.random((n, 1024)) + 0j, rng.random(1024), 10), 40, 2048),
    Case(arrays.mandelbrot, lambda rng, n: (np.linspace(-2, 0.5, n), np.linspace(-1.25, 1.25, n), 20), 200, 2400, 1e-3),
    Case(arrays.page_rank, lambda rng, n: (rng.integers(0, n, (n, 16)), rng.random((n, 16)) / 8, 20), 4000, 500_000),
    Case(loops.sparse_product, _sparse, 2000, 300_000),
    Case(loops.escape_times, lambda rng, n: (n, 60), 70, 650),
    Case(loops.pair_energy, lambda rng, n: (rng.random((n, 2)),), 100, 1800),
    Case(loops.gauss_seidel, lambda rng, n: (rng.random((n, n)), 5), 40, 600),
]
CASES = {case.function.__name__: case for case in _CASES}
