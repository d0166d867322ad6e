"""Coarsened kernels use wide accesses, and nothing that a user can see tells them from others."""

import math
import re

import ml_dtypes
import numpy as np
import pytest

import bytewarp as bw
from bytewarp import cuda
from bytewarp.lowering.passes.coarsening import coarsen_threads, force_coarsening

FORCED = tuple(force_coarsening if item is coarsen_threads else item for item in bw.DEFAULT_PASSES)
LARGE = 1 << 20


def factor(kernel):
    """Return how many of the user's threads a hardware thread stands for, in the kernel's latest variant."""
    return math.prod(extra.factor for extra in kernel._table._latest.compiled.extras)


def accesses(kernel, *arguments):
    """Return the numbers of 16-byte loads and stores in a kernel's code for the GPU."""
    ptx = kernel.compile(*arguments, arch="sm_90").ptx
    return tuple(len(re.findall(rf"{name}\.global\S*\.(v4\.b32|v2\.b64)", ptx)) for name in ("ld", "st"))


def large(dtype=np.float32, shape=LARGE):
    return np.empty(shape, dtype)


def double(x, y):
    i = bw.global_id()
    if i < len(y):
        y[i] = 2 * x[i]


def either(x, y):
    i = bw.block_idx.x * bw.block_dim.x + bw.thread_idx.x
    if i >= len(y):
        return
    if x[i] > 0:
        y[i] = x[i]
    else:
        y[i] = 3 * x[i]


def rows_along_x(x, y):
    i, j = bw.global_id(0), bw.global_id(1)
    if i < y.shape[0] and j < y.shape[1]:
        y[i, j] = x[i, j] + 1


def blur(x, y):
    j, i = bw.global_id(0), bw.global_id(1)
    if 0 < i < x.shape[0] - 1 and 0 < j < x.shape[1] - 1:
        total = np.float32(0)
        for row in range(-1, 2):
            for column in range(1, -2, -1):
                total += x[i + row, j + column]
        y[i, j] = total


def grey(x, y):
    j, i = bw.global_id(0), bw.global_id(1)
    if i < y.shape[0] and j < y.shape[1]:
        y[i, j] = np.uint8(0.299 * x[i, j, 0] + 0.587 * x[i, j, 1] + 0.114 * x[i, j, 2])


SQUARE = 1024, 1024
WIDE = {
    "bfloat16": (double, large(ml_dtypes.bfloat16), large(ml_dtypes.bfloat16)),
    "branches": (either, large(), large()),
    "rows along x": (rows_along_x, large(shape=SQUARE), large(shape=SQUARE)),
    "loops": (blur, large(shape=SQUARE), large(shape=SQUARE)),
    "channels": (grey, large(np.uint8, (*SQUARE, 3)), large(np.uint8, SQUARE)),
}


@pytest.mark.parametrize("case", WIDE)
def test_a_thread_for_each_element_gets_wide_accesses(case):
    function, *arguments = WIDE[case]
    assert min(accesses(bw.kernel(function), *arguments)) > 0


def test_numbas_spelling_gets_wide_accesses():
    @cuda.jit
    def scale(x, y):
        i = cuda.threadIdx.x + cuda.blockIdx.x * cuda.blockDim.x
        if i < y.size:
            y[i] = 2 * x[i]

    assert min(accesses(scale.kernel, large(), large())) > 0


def with_barrier(x, y):
    bw.sync_threads()
    double(x, y)


def with_lane(x, y):
    y[bw.global_id()] = bw.warp.lane()


def with_atomic(x, y):
    bw.atomic.add(y, bw.global_id(), 1)


def with_wait(x, y):
    i = bw.global_id()
    while y[i - 1] == 0:
        pass
    y[i] = 1


def heavy(x, y):
    value = x[bw.global_id()]
    for _ in range(8):
        value = math.sin(value) + math.exp(value)
    y[bw.global_id()] = value


@pytest.mark.parametrize("function", [with_barrier, with_lane, with_atomic, with_wait, heavy])
def test_kernels_that_could_tell_or_would_not_gain_are_left_alone(function):
    kernel = bw.kernel(function)
    kernel.compile(large(), large(), arch="sm_90")
    assert factor(kernel) == 1


@pytest.mark.parametrize(("width", "lanes"), [(64, 1), (208, 1), (528, 1), (1024, 16)])
def test_short_rows_of_bytes_are_not_coarsened(width, lanes):
    kernel, shape = bw.kernel(blur), (1 << 14, width)
    kernel.compile(large(np.uint8, shape), large(np.uint8, shape), arch="sm_90")
    assert factor(kernel) == lanes


@pytest.mark.parametrize(("dtype", "lanes"), [(np.uint8, 8), (np.float16, 4), (np.float32, 1)])
def test_a_hardware_thread_stores_rows_together_only_within_a_vector(dtype, lanes):
    @bw.kernel
    def double_rows(x, y):
        if (i := bw.global_id()) < len(x):
            y[i] = x[i] * 2

    x = (np.arange(3 * LARGE + 3) % 101).astype(dtype).reshape(-1, 3)
    y = np.zeros_like(x)
    assert accesses(double_rows, x, y) == (0, 0) and factor(double_rows) == lanes
    double_rows.over(len(x))(x, y)
    assert np.array_equal(y, x * 2)


def test_only_large_arrays_pay_for_the_longer_code():
    kernel, vector = bw.kernel(double), bw.argument_type("float32[::1]")
    assert accesses(kernel, vector, vector) == accesses(kernel, large(shape=8), large(shape=8)) == (0, 0)
    assert min(accesses(kernel, large(), large())) > 0
    assert len(kernel._table.variants()) == 2


def test_the_pass_can_be_left_out_and_exports_leave_it_out():
    others = [item for item in bw.DEFAULT_PASSES if item is not coarsen_threads]
    assert accesses(bw.kernel(double, passes=others), large(), large()) == (0, 0)
    exported = bw.cpp.export_kernel(bw.kernel(double), large(), large(), arch="sm_90")
    assert b".v4." not in exported.code


def test_a_users_later_pass_sees_the_users_threads():
    def mine(module):
        pass

    assert accesses(bw.kernel(double, passes=[*bw.DEFAULT_PASSES, mine]), large(), large()) == (0, 0)
    assert min(accesses(bw.kernel(double, passes=[mine, *bw.DEFAULT_PASSES]), large(), large())) > 0


def test_positions_are_the_users():
    @bw.kernel(passes=FORCED)
    def report(out):
        i, j = bw.global_id(0), bw.global_id(1)
        place = bw.thread_idx.x + 10 * bw.block_idx.x + 1000 * bw.grid_dim.x
        out[j, i] = place + 100_000 * bw.global_size() + 100_000_000 * bw.block_idx.y

    out = np.zeros((6, 13 * 7 + 5), np.int32)
    report[(13, 3), (7, 2)](out)
    j, i = np.indices((6, 91))
    assert factor(report) > 1
    assert np.array_equal(out[:, :91], i % 7 + 10 * (i // 7) + 13_000 + 9_100_000 + 100_000_000 * (j // 2))
    assert not out[:, 91:].any()


@pytest.mark.parametrize("start", [0, 1], ids=["aligned", "unaligned"])
@pytest.mark.parametrize("axis", [0, 1])
def test_an_error_names_the_users_thread_and_spares_its_neighbours(start, axis):
    @bw.kernel(passes=FORCED)
    def copy(x, y):
        i = bw.global_id(axis)
        assert x[i] != 0, "a hole"
        y[i] = x[i]

    x, y = bw.to_device(np.arange(481, dtype=np.int32) - 37 - start)[start:], bw.zeros(481, np.int32)[start:]
    with pytest.raises(bw.KernelError, match="a hole") as caught:
        copy[(1,) * axis + (40,), (1,) * axis + (12,)](x, y)
        bw.synchronize()
    assert factor(copy) > 1
    assert (caught.value.block[axis], caught.value.thread[axis]) == divmod(37, 12)
    assert np.array_equal(y.to_host()[36:48], np.arange(-1, 11))


def test_a_lane_neither_divides_nor_loads_in_a_branch_that_it_skips():
    @bw.kernel(passes=FORCED, boundscheck=False)
    def lookup(keys, table, out):
        i = bw.global_id()
        out[i] = table[keys[i]] // keys[i] if 0 < keys[i] < len(table) else -1

    keys, table = np.tile(np.int32([0, 2, 2**31 - 1, 1]), 64), np.int32([5, 6, 8])
    lookup[32, 8](keys, table, out := np.zeros(256, np.int32))
    assert factor(lookup) > 1 and out.tolist() == [-1, 4, -1, 6] * 64


@pytest.mark.parametrize("overlap", [False, True])
def test_a_thread_reads_what_it_stored(overlap):
    @bw.kernel(passes=FORCED)
    def chain(y, z):
        i = bw.global_id()
        if i % 3:
            y[i] = 5
        z[i] += y[i]

    y = bw.to_device(np.ones(256, np.int32))
    z = y if overlap else bw.zeros(256, np.int32)
    chain[32, 8](y, z)
    assert np.array_equal(z.to_host(), np.where(np.arange(256) % 3, 5, 1) * (1 + overlap))


def test_constant_loops_run_as_written():
    x, y = np.arange(5 * 256, dtype=np.float32).reshape(5, 256), np.zeros((5, 256), np.float32)
    kernel = bw.kernel(blur, passes=FORCED)
    kernel[(32, 5), 8](x, y)
    assert factor(kernel) > 1 and np.array_equal(y, np.pad(9 * x[1:-1, 1:-1], 1))


def test_plans_follow_the_size_of_the_launch():
    kernel, x = bw.kernel(double, passes=FORCED), bw.to_device(np.arange(9000, dtype=np.float32))
    sizes = [8000, 8100, 8200, 5000, 300, 400, 290, 9000]
    for size in sizes:
        y = bw.zeros(9000, np.float32)
        kernel.over(size)(x, y)
        rounded = min(size + -size % 256, 9000)
        assert np.array_equal(y.to_host(), 2 * np.arange(9000) * (np.arange(9000) < rounded))
    assert factor(kernel) > 1 and kernel._plans.hits >= len(sizes) // 2


@pytest.mark.parametrize("start", [0, 3])
def test_vectorize_gives_the_same_results(start):
    x = bw.to_device(np.arange(30_000).astype(np.uint8))
    result = bw.vectorize(lambda a, b: a * b + 1, passes=FORCED)(x[start:], x[: 30_000 - start])
    expected = x.to_host()[start:] * x.to_host()[: 30_000 - start] + 1
    assert np.array_equal(result.to_host(), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [LARGE + 5, (1 << 31) + 37])
def test_large_launches_are_coarsened_by_default(size):
    kernel, x, y = bw.kernel(double, passes=bw.DEFAULT_PASSES), bw.zeros(size, np.uint8), bw.zeros(size, np.uint8)
    x[-100:].copy_from(ends := np.arange(100, dtype=np.uint8))
    kernel.over(size)(x, y)
    assert factor(kernel) > 1 and np.array_equal(y[-100:].to_host(), 2 * ends)
