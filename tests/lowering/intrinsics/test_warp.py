"""Shuffles, votes, reductions and scans within a warp, against the same thing done with lists."""

import itertools
import operator
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest

import bytewarp as bw

LANES = np.arange(32)


def as_mask(lanes):
    return sum(1 << int(lane) for lane in lanes)


def then(first, second):
    """Composes two maps x -> a * x + b, which is associative and does not commute."""
    return first[0] * second[0] % 1009, (first[1] * second[0] + second[1]) % 1009


@pytest.mark.parametrize("width", [32, 8])
def test_shuffles_stay_within_their_segment(width):
    @bw.kernel
    def shuffles(out):
        t = bw.thread_idx.x
        out[0, t] = bw.warp.shuffle(t, 37 - t, width=width)
        out[1, t] = bw.warp.shuffle_up(t, 3, width=width)
        out[2, t] = bw.warp.shuffle_down(t, 3, width=width)
        out[3, t] = bw.warp.shuffle_xor(t, 9, width=width)

    out = np.zeros((4, 64), np.int64)
    shuffles[1, 64](out)
    t = np.arange(64)
    np.testing.assert_array_equal(out[0], t // width * width + (37 - t) % width)
    np.testing.assert_array_equal(out[1], np.where(t % width >= 3, t - 3, t))
    np.testing.assert_array_equal(out[2], np.where(t % width + 3 < width, t + 3, t))
    np.testing.assert_array_equal(out[3], np.where((t ^ 9) // width <= t // width, t ^ 9, t))


def test_any_value_can_be_shuffled():
    class Pair(NamedTuple):
        first: object
        rest: object

    @bw.kernel
    def rotate(arrays):
        t = bw.thread_idx.x
        moved = bw.warp.shuffle(Pair(arrays[0][t], tuple([array[t] for array in arrays[1:]])), t + 1)
        for array, value in zip(arrays, (moved.first, *moved.rest), strict=True):
            array[t] = value

    values = np.random.default_rng(0).standard_normal(32) * 50
    small = (np.int8, np.float16, ml_dtypes.bfloat16, np.float32, np.float64)
    arrays = (values > 0, (values * 2**55).astype(np.int64), values * (1 + 2j), *(values.astype(it) for it in small))
    expected = [np.roll(array, -1) for array in arrays]
    rotate[1, 32](arrays)
    for array, wanted in zip(arrays, expected, strict=True):
        assert array.tobytes() == wanted.tobytes()


@pytest.mark.parametrize("threads", [32, 21])
def test_votes_and_matches_count_only_lanes_that_exist(threads):
    @bw.kernel
    def vote(x, out):
        t = bw.warp.lane()
        out[t, 0] = bw.warp.ballot(x[t] == 1)
        out[t, 1], out[t, 2] = bw.warp.any(x[t] == 2), bw.warp.any(x[t] == 9)
        out[t, 3], out[t, 4] = bw.warp.all(x[t] < 9), bw.warp.all(x[t] == 2)
        out[t, 5], out[t, 6] = bw.warp.match_any(np.int8(x[t])), bw.warp.match_any(x[t] << 40)
        out[t, 7], out[t, 8] = bw.warp.match_all(x[t]), bw.warp.match_all(x[0])
        out[t, 9], out[t, 10] = bw.warp.lanes_below(), bw.warp.active_mask() >> np.uint32(t) & 1
        out[t, 11] = bw.warp.sum(bw.warp.elect())

    x, out = np.arange(threads) ** 2 % 7, np.zeros((threads, 12), np.int64)
    vote[1, threads](x, out)
    for t in range(threads):
        alike = as_mask(np.flatnonzero(x == x[t]))
        assert list(out[t]) == [as_mask(np.flatnonzero(x == 1)), 1, 0, 1, 0, alike, alike, 0, 1, 2**t - 1, 1, 1]


def test_divergent_halves_use_their_own_masks():
    @bw.kernel
    def halves(out):
        t = bw.thread_idx.x
        if t % 2:
            out[t] = bw.warp.shuffle(t, 5, 0xAAAAAAAA) + bw.warp.sum(t, 0xAAAAAAAA)
        else:
            out[t] = bw.warp.ballot(t < 8, 0x55555555)
        bw.warp.sync()
        out[32 + t] = out[t ^ 1] + bw.warp.index()

    out = np.zeros(64, np.int64)
    halves[1, 32](out)
    assert list(out) == [0x55, 5 + 256] * 16 + [5 + 256, 0x55] * 16


@pytest.mark.parametrize("dtype", [np.int32, np.uint32])
def test_hardware_reductions(dtype):
    operators = (operator.add, min, max, operator.and_, operator.or_, operator.xor)

    @bw.kernel
    def reduce(x, out):
        for k, combine in enumerate(operators):
            out[k, bw.thread_idx.x] = bw.warp.reduce(x[bw.thread_idx.x], combine)

    x = (np.random.default_rng(1).integers(0, 2**32, 32) & ~0x100 | 0x20).astype(dtype)
    out = np.zeros((6, 32), dtype)
    reduce[1, 32](x, out)
    ufuncs = (np.add, np.minimum, np.maximum, np.bitwise_and, np.bitwise_or, np.bitwise_xor)
    assert (out.T == [ufunc.reduce(x, dtype=dtype) for ufunc in ufuncs]).all()
    assert reduce.compile(x, out, arch="sm_80").ptx.count("redux.sync") == 6
    assert "redux" not in reduce.compile(x, out, arch="sm_75").ptx


@bw.kernel
def combine_in_warp(x, present, out):
    t = bw.thread_idx.x
    if present[t]:
        own = x[t, 0], x[t, 1]
        out[0, t, 0], out[0, t, 1] = bw.warp.reduce(own, then)
        out[1, t, 0], out[1, t, 1] = bw.warp.scan(own, then)
        out[2, t, 0], out[2, t, 1] = bw.warp.exclusive_scan(own, then, (3, 4))


def expected_combinations(x):
    pairs = list(map(tuple, x))
    inclusive = list(itertools.accumulate(pairs, then))
    return [[inclusive[-1]] * len(x), inclusive, list(itertools.accumulate(pairs[:-1], then, initial=(3, 4)))]


@pytest.mark.parametrize("present", [LANES >= 0, LANES[:19] >= 0, LANES % 3 == 1, LANES == 30])
def test_reduce_and_scan_keep_the_order_of_the_lanes_that_remain(present):
    x = np.random.default_rng(2).integers(1, 1009, (len(present), 2))
    out = np.zeros((3, *x.shape), np.int64)
    combine_in_warp[1, len(x)](x, present, out)
    np.testing.assert_array_equal(out[:, present], expected_combinations(x[present]))


@pytest.mark.parametrize("size", [4, 32])
def test_groups_work_apart(size):
    @bw.kernel
    def in_groups(x, out):
        group, t = bw.warp.Group(size), bw.thread_idx.x
        if t // size % 2:
            return
        group.sync()
        out[t, 0], out[t, 1], out[t, 2] = group.sum(x[t]), group.scan(x[t]), group.exclusive_scan(x[t])
        out[t, 3], out[t, 4] = group.reduce(x[t], max), group.ballot(group.rank % 2)
        out[t, 5], out[t, 6] = group.shuffle(t, 1), group.shuffle_xor(t, 1)
        out[t, 7], out[t, 8] = group.shuffle_up(t, 1), group.shuffle_down(t, 1)
        out[t, 9], out[t, 10] = group.any(t == 1), group.all(t > 0)

    x, out = np.random.default_rng(3).integers(0, 99, 96).astype(np.float32), np.zeros((96, 11))
    in_groups[1, 96](x, out)
    for t in (t for t in range(96) if not t // size % 2):
        first = t // size * size
        own, odd = x[first : first + size], as_mask(range(1, size, 2))
        sums = [own.sum(), x[first : t + 1].sum(), x[first:t].sum()]
        moved = [first + 1, t ^ 1, max(t - 1, first), min(t + 1, first + size - 1)]
        assert list(out[t]) == [*sums, own.max(), odd, *moved, first == 0, first > 0]


def test_a_lane_outside_its_mask_is_an_error():
    @bw.kernel
    def outside(out):
        out[0] = bw.warp.shuffle(out[0], 0, 0xFFFF)

    with pytest.raises(bw.KernelError, match="must hold the lane"):
        outside[1, 32](np.zeros(1))
