"""A loop whose checks are tested before it gives the same results, and fails at the same place."""

import itertools

import numpy as np
import pytest

import bytewarp as bw
from bytewarp.lowering.passes import version_loops
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.flow import Flow

UNVERSIONED = [item for item in bw.DEFAULT_PASSES if item is not version_loops]


def window(x, y, m, a, b):
    for row in range(-1, 2):
        for column in range(b):
            y[row + 1] += m[a + row, column + 1] * x[column]


def flattened(x, y, m, a, b):
    for k in range(10):
        y[0] += x[k * b + a]


def backwards(x, y, m, a, b):
    for k in range(a, b):
        y[5 - k] = x[3 * b - 2 * k]


def strided(x, y, m, a, b):
    for k in range(abs(a), b, 3):
        y[k] = x[k + 2]


def guarded(x, y, m, a, b):
    for k in range(12):
        if k < b:
            y[k] = x[k + a] + m[a, 0]


def triangular(x, y, m, a, b):
    for row in range(b & 7):
        for column in range(row):
            y[row] += m[row, column] * x[row - column]


def leaves_early(x, y, m, a, b):
    """The inner counter is read after its loop, where it may have run to its end."""
    stop = b & 7
    for row in range(2):
        k = 0
        while k < stop:
            if x[k + row] > a:
                break
            k += 1
        y[row] = x[k + 5] + m[row, row] + x[row] + m[row + 1, 0]


def cancelling(x, y, m, a, b):
    for k in range(b & 7):
        y[k] = x[k * a - 2 * k + 3]


def in_32_bits(x, y, m, a, b):
    for k in range(a):
        y[k] = x[np.int32(k) * np.int32(b & 0x7FFFFFFF) + np.int32(a & 0xFF)]


def wraps_in_its_test(x, y, m, a, b):
    for row in range(2):
        k = 0
        while ((at := 2 - k + 9 if 2 - k < 0 else 2 - k) > -99) & (k < 3):
            y[k] = x[at]
            k += 1
        y[4 + row] = at


LINEAR = [window, flattened, backwards, strided, guarded, triangular, leaves_early, cancelling, in_32_bits]


def outcome(kernel, length, a, b):
    x, y, m = np.arange(1.0, length + 1), np.zeros(8), np.arange(30.0).reshape(5, 6)
    try:
        kernel[1, 1](x, y, m, a, b)
    except bw.KernelError as error:
        return str(error), y.tolist()
    return "", y.tolist()


@pytest.mark.parametrize("function", [*LINEAR, wraps_in_its_test])
def test_results_and_failures_are_the_same(function):
    versioned, plain = bw.kernel(function), bw.kernel(passes=UNVERSIONED)(function)
    cases = list(itertools.product((2, 9, 20), (-2, 0, 1, 3, 4), (-1, 0, 1, 2, 3, 5, 6, 8, 10, 2**30, 2**31 - 1)))
    expected = [outcome(plain, *case) for case in cases]
    assert [outcome(versioned, *case) for case in cases] == expected
    assert {bool(error) for error, _ in expected} == {False, True}


@pytest.mark.parametrize("function", LINEAR)
def test_some_loop_loads_with_no_check(function):
    def has_unchecked_loop(passes):
        modules, x = [], np.zeros(9)
        bw.kernel(passes=[*passes, modules.append])(function).compile(x, x.copy(), np.ones((5, 6)), 1, 2, arch="sm_90")
        bodies = Flow(modules[0].kernel).loops().values()
        found = [{it.opcode for block in body for it in block.operations} for body in bodies]
        return any(ops.LOAD in opcodes and ops.CHECK not in opcodes for opcodes in found)

    before = bw.DEFAULT_PASSES[: bw.DEFAULT_PASSES.index(version_loops)]
    assert has_unchecked_loop([*before, version_loops]) and not has_unchecked_loop(before)
