"""Time grows in line with the work: ten times the statements compile in at most 15 times as long."""

import random
import time
from collections.abc import Callable

import numpy as np
import pytest

import bytewarp as bw
from bench.harness.clocks import Timed

SMALL, LARGE = 200, 2000
TARGET = 10 / 15
ARITHMETIC = ["total = total * 3 + ({constant} ^ value)", "value = value + (total >> 3)"]
BRANCHES = ["if x[{place}] > total: value += {constant}", "total = total * 3 + value"]
X = np.random.default_rng(0).integers(0, 1 << 32, 2 * LARGE + 2, dtype=np.uint32)

Shape = Callable[[int], list[str]]
"""Gives the lines of a kernel of so many statements."""


def repeat(*lines: str) -> Shape:
    def shape(statements: int) -> list[str]:
        return [
            lines[line % len(lines)].format(constant=random.randrange(1 << 30), place=line % 64, line=line)
            for line in range(statements)
        ]

    return shape


SHAPES: dict[str, Shape] = {
    "dependent arithmetic": repeat(*ARITHMETIC),
    "loads and branches": repeat(*BRANCHES),
    "mixed code": repeat(*ARITHMETIC * 6, *BRANCHES * 6, "for j in range(value & 3): total += x[j]"),
    "remainders": lambda statements: [
        "k = int(value)",
        *repeat("k = k * 3 % 1000003 + {line}")(statements),
        "total ^= k & 255",
    ],
    "updates in place": repeat("x[t + {line}] += x[t + {line} + 1]"),
    "unrolled conditional stores": lambda statements: [
        f"for i in unroll({statements}):",
        "    if x[t + i] > value: out[t + i] = total",
    ],
    "copies through a local array": lambda statements: [
        f"held = local({statements // 2}, x.dtype)",
        f"for i in range({statements // 2}): held[i] = x[::2][i]",
        f"for i in range({statements // 2}): out[::2][i] = held[i]",
    ],
}
ON_DEVICE = {"global_id": bw.global_id, "unroll": bw.unroll, "local": bw.local}
ON_HOST = {"global_id": int, "unroll": range, "local": np.zeros}


def write(shape: Shape, statements: int) -> str:
    """Return the source of a function that no cache has seen."""
    first = f"t, total, value = global_id(), x[0] ^ {random.SystemRandom().randrange(1 << 30)}, x[1]"
    return "\n    ".join(["def long(x, out):", first, *shape(statements), "out[1] = total ^ value"])


def define(source: str, names: dict):
    namespace = dict(names)
    exec(source, namespace)
    return namespace["long"]


def compile_to_ptx(shape: Shape, statements: int) -> Timed:
    """Compile enough kernels to make LARGE statements."""
    sources = [write(shape, statements) for _ in range(LARGE // statements)]
    functions = [define(source, ON_DEVICE) for source in sources]
    start = time.process_time()
    for function in functions:
        assert bw.kernel(function).compile(X, X.copy(), arch="sm_90").ptx
    return Timed(time.process_time() - start, sources[0])


def check(source: str) -> None:
    ours, expected = np.tile(X, (2, 2, 1))
    bw.kernel(define(source, ON_DEVICE))[1, 1](*ours)
    with np.errstate(over="ignore"):
        define(source, ON_HOST)(*expected)
    np.testing.assert_array_equal(ours, expected)


@pytest.mark.parametrize("shape", SHAPES)
def bench_kernel_length(compare, shape):
    compare(
        "Compile time by kernel length",
        f"{LARGE:,} statements of {shape}",
        lambda: compile_to_ptx(SHAPES[shape], LARGE),
        {f"{LARGE // SMALL} kernels of {SMALL}": lambda: compile_to_ptx(SHAPES[shape], SMALL)},
        check=check,
        target=TARGET,
        on_cpu=True,
        clock="own",
        rounds=1,
    )


@bw.kernel
def compact(x):
    half = len(x) // 2
    x[:half] = x[: 2 * half : 2]


def bench_overlapping_copy(compare):
    def copy(length: int, times: int) -> Timed:
        arrays = [bw.to_device(np.arange(2 * length)) for _ in range(times)]
        start = time.perf_counter()
        for array in arrays:
            compact[1, 1](array)
        bw.synchronize()
        return Timed(time.perf_counter() - start, arrays[0].to_host()[:length])

    compare(
        "Compile time by kernel length",
        "running an overlapping slice copy of 200,000 elements",
        lambda: copy(200_000, 1),
        {"10 of 20,000": lambda: copy(20_000, 10)},
        check=lambda result: np.testing.assert_array_equal(result, 2 * np.arange(len(result))),
        target=TARGET,
        on_cpu=True,
        clock="own",
        rounds=1,
    )
