"""Shared, local and constant arrays, and wide loads and stores."""

import ml_dtypes
import numpy as np
import pytest

import bytewarp as bw

TABLE = np.arange(12, dtype=np.float32).reshape(3, 4) ** 2


def test_each_block_and_thread_has_its_own_arrays():
    @bw.kernel
    def mix(out):
        t, first, second = bw.thread_idx.x, bw.shared((2, 20), np.int8), bw.shared(40, np.float64)
        own = bw.local(5, np.int64)
        for k in range(5):
            own[k] = 1000 * (k + t)
        first[t // 20, t % 20], second[t] = t, bw.block_idx.x / 4
        bw.sync_threads()
        out[bw.block_idx.x, t] = own[t % 5] + first[1 - t // 20, -1] + second[39 - t] + bw.constant(TABLE)[t % 3, 2]

    out, t = np.zeros((3, 40)), np.arange(40)
    mix[3, 40](out)
    expected = 1000 * (t % 5 + t) + np.where(t < 20, 39, 19) + np.arange(3)[:, None] / 4 + TABLE[t % 3, 2]
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("static", [8, 7000])
def test_dynamic_shared_memory_above_48_kb(static):
    @bw.kernel
    def carve(out, rows):
        fixed, whole = bw.shared(static, np.int64), bw.dynamic_shared(np.int32)
        part = bw.dynamic_shared(np.int32, (rows, 10), offset=400)
        for i in range(bw.thread_idx.x, len(whole), 64):
            whole[i] = i
        fixed[-1] = -5
        bw.sync_threads()
        out[0], out[1], out[2], out[3] = len(whole), whole[-1], part[2, 3], fixed[-1]

    out = np.zeros(4, np.int64)
    carve[2, 64, None, 80_000](out, 3)
    assert list(out) == [20_000, 19_999, 123, -5]
    with pytest.raises(bw.KernelError, match="80000 bytes at offset 400 does not fit"):
        carve[2, 64, None, 80_000](out, 2000)


@pytest.mark.parametrize(
    ("dtype", "count", "instruction"),
    [
        (np.uint8, 16, r"v4.b32"),
        (np.uint8, 2, r"b16"),
        (ml_dtypes.bfloat16, 8, r"v4.b32"),
        (np.float32, 8, r"v4.b32"),
        (np.int32, 3, r"b32"),
        (np.float64, 2, r"v2.b64"),
        (np.complex64, 2, r"v4.b32"),
    ],
)
def test_wide_accesses(dtype, count, instruction):
    @bw.kernel
    def reverse(x, plain, hinted):
        i = bw.thread_idx.x * count
        bw.prefetch(x, i)
        bw.store(plain, i, bw.load(x, i, count)[::-1])
        bw.store(hinted, i, bw.load(x, i, count, "streaming")[::-1], "l2")

    x = (np.arange(8 * count) * (1 + 2j if dtype is np.complex64 else 1)).astype(dtype)
    plain, hinted = np.zeros_like(x), np.zeros_like(x)
    reverse[1, 8](x, plain, hinted)
    assert plain.tobytes() == hinted.tobytes() == x.reshape(8, count)[:, ::-1].tobytes()
    ptx = reverse.compile(x, plain, hinted, arch="sm_90").ptx
    assert f"ld.global.cs.{instruction}" in ptx and f"st.global.cg.{instruction}" in ptx


def test_every_cache_hint():
    @bw.kernel
    def hints(x, out):
        for k, hint in enumerate(("l2", "streaming", "last_use", "uncached", "read_only")):
            bw.store(out, (k, 0), bw.load(x, (k, 0), 4, hint), ("l2", "streaming", "write_through")[k % 3])

    x = np.arange(20, dtype=np.float32).reshape(5, 4)
    out = np.zeros_like(x)
    hints[1, 1](x, out)
    np.testing.assert_array_equal(out, x)


@bw.kernel
def copy_four(x, start, out):
    bw.store(out, 0, bw.load(x, start, 4))


def test_a_strided_array_is_read_element_by_element():
    x, out = bw.to_device(np.arange(30, dtype=np.float32)), bw.zeros(8, np.float32)
    copy_four[1, 1](x[::-3], 1, out[::2])
    assert list(out.to_host()) == [26, 0, 23, 0, 20, 0, 17, 0]


@pytest.mark.parametrize(("start", "message"), [(1, "aligned to 16, and this one is 4 bytes"), (8, "IndexError")])
def test_a_wide_access_is_checked(start, message):
    with pytest.raises(bw.KernelError, match=message):
        copy_four[1, 1](np.zeros(10, np.float32), start, np.zeros(4, np.float32))


def test_dynamic_shared_extents_cannot_wrap():
    @bw.kernel
    def carve(out, n):
        out[0] = bw.dynamic_shared(np.int32, (n, n))[5, 5]

    with pytest.raises(bw.KernelError, match="does not fit"):
        carve[1, 1, None, 64](np.zeros(1), 2**32)
