"""Compile time grows in line with the kernel: one of 2,000 statements against ten of 200."""

import random
import time

import numpy as np
import pytest

import bytewarp as bw
from bench.harness.clocks import Timed

SMALL, LARGE = 200, 2000
ARITHMETIC = ["total = total * 3 + ({constant} ^ value)", "value = value + (total >> 3)"]
BRANCHES = ["if x[{place}] > total: value += {constant}", "total = total * 3 + value"]
SHAPES = {
    "dependent arithmetic": ARITHMETIC,
    "loads and branches": BRANCHES,
    "mixed code": [*ARITHMETIC * 6, *BRANCHES * 6, "for j in range(value & 3): total += x[j]"],
}
X = np.random.default_rng(0).integers(0, 1 << 32, 64, dtype=np.uint32)


def write(shape: list[str], statements: int):
    """Return a function that no cache has seen."""
    lines = [
        shape[line % len(shape)].format(constant=random.SystemRandom().randrange(1 << 30), place=line % 64)
        for line in range(statements)
    ]
    namespace = {}
    exec("\n    ".join(["def long(x, out):", "total, value = x[0], x[1]", *lines, "out[0] = total ^ value"]), namespace)
    return namespace["long"]


def compile_to_ptx(shape: list[str], statements: int) -> Timed:
    """Compile enough kernels to make LARGE statements."""
    functions = [write(shape, statements) for _ in range(LARGE // statements)]
    start = time.process_time()
    for function in functions:
        assert bw.kernel(function).compile(X, X.copy(), arch="sm_90").ptx
    return Timed(time.process_time() - start, functions[0])


def check(function) -> None:
    ours, expected = np.zeros((2, 1), np.uint32)
    bw.kernel(function)[1, 1](X, ours)
    with np.errstate(over="ignore"):
        function(X, expected)
    assert ours == expected


@pytest.mark.parametrize("shape", SHAPES)
def bench_kernel_length(compare, shape):
    compare(
        "Compile time by kernel length",
        f"{LARGE:,} statements of {shape}",
        lambda: compile_to_ptx(SHAPES[shape], LARGE),
        {f"{LARGE // SMALL} kernels of {SMALL}": lambda: compile_to_ptx(SHAPES[shape], SMALL)},
        check=check,
        clock="own",
        rounds=1,
    )
