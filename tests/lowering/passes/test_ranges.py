"""What range analysis proves of real kernels, and what it must not."""

import numpy as np
import pytest

import bytewarp as bw


def guarded(x, codes, n):
    i = bw.global_id()
    if 0 < i < len(x) - 1:
        x[i] = x[i - 1] + x[i + 1]


def strided(x, codes, n):
    for i in range(bw.global_id(), len(x), bw.global_size()):
        x[i] = x[i // 2] + x[i // 3]


def backwards(x, codes, n):
    for i in range(len(x) - 1, -1, -1):
        x[i] += 1


def cyclic(x, codes, n):
    x[bw.global_id() % len(x)] = 1


def clamped(x, codes, n):
    i = bw.block_idx.x * bw.block_dim.x + bw.thread_idx.x
    if i < len(x):
        x[i] = x[max(i - 1, 0)] + x[min(i + 1, len(x) - 1)]


def small_tables(x, codes, n):
    table, stage = bw.shared(256, np.float32), 0
    for code in codes:
        table[code] = table[bw.thread_idx.x] + table[stage + 253]
        stage += 1
        if stage == 3:
            stage = 0


@pytest.mark.parametrize("function", [guarded, strided, backwards, cyclic, clamped, small_tables])
def test_no_index_check_is_left(function):
    arguments = np.zeros(4, np.float32), np.zeros(4, np.uint8), 4
    mir = bw.kernel(block=256)(function).compile(*arguments, arch="sm_90").mir
    assert "IndexError" not in mir
    assert not [line for line in mir.splitlines() if "64 = " in line and "convert" not in line]


@pytest.mark.parametrize("length", [0, 3, 4, 5, 8, 9])
def test_a_batched_loop_fails_at_the_right_turn(length):
    @bw.kernel
    def copy(source, target, step):
        for i in range(0, len(target), step):
            if i != 4:
                target[i] = source[i]

    source, target = np.arange(1, length + 1), bw.zeros(11, np.int64)
    with pytest.raises(bw.KernelError, match=rf"index {length + (length == 4)} .*\({length},\)"):
        copy[1, 1](bw.to_device(source), target, 1)
        bw.synchronize()
    assert target.to_host().tolist() == [i + 1 if i < length and i != 4 else 0 for i in range(11)]


def test_merged_checks_keep_the_order_of_writes_and_failures():
    @bw.kernel
    def scatter(x, a, b, c):
        x[a] = 1
        x[b] = 2
        x[c] = 3

    x = bw.zeros(3, np.int32)
    with pytest.raises(bw.KernelError, match="index -7 "):
        scatter[1, 1](x, -1, -7, 9)
        bw.synchronize()
    assert x.to_host().tolist() == [0, 0, 1]


@pytest.mark.parametrize("start", [2**62, -(2**62), (3 << 59) - 1, 3**38 - 2**30, np.uint64(0x9E3779B97F4A7C15)])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_counter_that_starts_huge_still_counts(start, sign):
    def count(out):
        counter = start
        for turn in range(len(out)):
            out[turn] = counter % 1000
            counter = counter + 3 if sign > 0 else counter - 3

    expected, found = np.zeros((2, 5), np.int64)
    count(expected)
    bw.kernel(count)[1, 1](found)
    assert found.tolist() == expected.tolist()


def test_a_counter_that_starts_at_a_huge_clamped_value_still_counts():
    @bw.kernel
    def count(out, seed):
        counter = min(max(seed, 0), 2**62)
        for turn in range(len(out)):
            out[turn] = counter > 2**62
            counter += 1

    out = np.zeros(3, np.int64)
    count[1, 1](out, 2**63 - 1)
    assert out.tolist() == [0, 1, 1]


def test_a_counter_of_nested_loops_is_known_not_to_be_negative():
    @bw.kernel
    def flatten(table, out):
        place = 0
        for row in table:
            for item in row:
                if place < len(out):
                    out[place] = item
                place += 1

    assert "IndexError" not in flatten.compile(np.zeros((2, 2)), np.zeros(4), arch="sm_90").mir


def test_a_guard_on_one_array_covers_another_for_as_long_as_that_is_no_shorter():
    @bw.kernel
    def copy(x, y):
        for first in bw.unroll(0, 320, 32):
            if (i := first + bw.thread_idx.x) < len(x):
                y[i] = x[i]

    x = bw.to_device(np.arange(300.0))
    assert " check " not in copy.compile(x, bw.zeros(300)).mir
    for length in (300, 300, 300, 310, 300):  # The later launches run from a plan.
        copy[1, 32](x, y := bw.zeros(length))
        np.testing.assert_array_equal(y.to_host()[:300], np.arange(300))
    whole = bw.zeros(300)
    with pytest.raises(bw.KernelError, match="index 299 is out of bounds"):
        copy[1, 32](x, whole[:299])
        bw.synchronize()
    assert whole.to_host()[299] == 0
