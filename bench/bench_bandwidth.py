"""The reduction and the transpose in examples/, against a device copy that moves as many bytes."""

import pytest

from bench.harness import machine
from examples import reduction, transpose

SECTION = "Memory bandwidth"


def copier(source):
    """Return a side that copies `source`, and a check of what it returns."""
    target = machine.empty(tuple(source.shape))

    def copy():
        target[...] = source
        return target

    def check(result, reference, tolerance):
        expected = machine.wide(source) if result is target else reference
        assert machine.relative_error(result, expected) <= tolerance

    machine.poison(target)
    return copy, check


def bench_reduction(compare):
    size = machine.choose(1 << 28, 1 << 22)
    x, total = abs(machine.random(size)), machine.empty(1, "float64")
    reference = machine.wide(x).sum().reshape(1)
    copy, check = copier(x[: size // 2])

    def ours():
        reduction.accumulate(x, total)
        return total

    def reset():
        total[...] = 0

    compare(
        SECTION,
        f"sum of 2^{size.bit_length() - 1} float32",
        ours,
        {"device copy": copy},
        check=lambda result: check(result, reference, 1e-6),
        reset=reset,
        target=0.9,
        bytes_moved=4 * size,
    )


@pytest.mark.parametrize("shape", machine.choose([(8192, 8192), (4096, 32768)], [(1024, 1024)]))
def bench_transpose(compare, shape):
    a, out = machine.random(shape), machine.empty(shape[::-1])
    copy, check = copier(a)
    compare(
        SECTION,
        f"transpose of {shape[0]}×{shape[1]} float32",
        lambda: transpose.transpose(a, out),
        {"device copy": copy},
        check=lambda result: check(result, machine.wide(a).T, 0),
        outputs=[out],
        target=0.9,
        bytes_moved=8 * shape[0] * shape[1],
    )
