"""Atomics: their values, their atomicity, and the order and scope that reach the PTX."""

import re

import ml_dtypes
import numpy as np
import pytest

import bytewarp as bw

INTEGERS = [np.int16, np.int32, np.uint32, np.int64, np.uint64]
FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]
REFERENCES = {
    "add": np.add,
    "sub": np.subtract,
    "min": np.fmin,
    "max": np.fmax,
    "exchange": lambda old, value: value,
    "and_": np.bitwise_and,
    "or_": np.bitwise_or,
    "xor": np.bitwise_xor,
    "inc": lambda old, value: np.where(old >= value, 0, old + 1),
    "dec": lambda old, value: np.where((old == 0) | (old > value), value, old - 1),
}


@pytest.mark.parametrize("dtype", INTEGERS + FLOATS)
def test_each_operation_returns_the_old_value_and_leaves_the_new(dtype):
    names = list(REFERENCES)[: {"u": 10, "i": 8}.get(np.dtype(dtype).kind, 5)]
    operations = tuple(getattr(bw.atomic, name) for name in names)

    @bw.kernel
    def apply(cells, values, olds):
        t, near = bw.thread_idx.x, bw.shared(32, cells.dtype)
        for k, operation in enumerate(operations):
            near[t] = cells[1, k, t]
            olds[0, k, t] = operation(cells, (0, k, t), values[t])
            olds[1, k, t] = operation(near, t, values[t], "acq_rel", "block")
            cells[1, k, t] = near[t]

    start, values = np.random.default_rng(0).integers(-3, 4, (2, 32)).astype(dtype)
    if dtype in FLOATS:
        start[0] = values[1] = np.nan
    cells = np.tile(start, (2, len(names), 1))
    olds = np.zeros_like(cells)
    apply[1, 32](cells, values, olds)
    wide = np.float64 if dtype in FLOATS else dtype
    for k, name in enumerate(names):
        expected = REFERENCES[name](start.astype(wide), values.astype(wide))
        np.testing.assert_array_equal(cells[:, k].astype(wide), [expected] * 2, name)
        np.testing.assert_array_equal(olds[:, k].astype(wide), [start.astype(wide)] * 2, name)


def test_no_update_is_lost():
    @bw.kernel
    def contend(tickets, seen, floats, halves, waves, products):
        i = bw.global_id()
        seen[bw.atomic.add(tickets, 0, 1)] = 1
        bw.atomic.add(floats, 0, 0.5)
        bw.atomic.max(floats, 1, i)
        bw.atomic.add(waves, 0, 1 - 2j)
        if i % 256 == 0:
            bw.atomic.add(halves, i // 256 % 2, 1)
            bw.atomic.update(products, 0, lambda old: old * 3 % 1009)

    count = 400 * 128
    tickets, seen, floats = np.zeros(1, np.int32), np.zeros(count, bool), np.zeros(2, np.float32)
    halves, waves, products = np.zeros(2, ml_dtypes.bfloat16), np.zeros(1, np.complex64), np.ones(1, np.int64)
    contend[400, 128](tickets, seen, floats, halves, waves, products)
    assert seen.all() and list(floats) == [count / 2, count - 1] and list(halves) == [100, 100]
    assert waves[0] == count * (1 - 2j) and products[0] == pow(3, 200, 1009)


@pytest.mark.parametrize("dtype", [np.uint16, np.int64, np.float32])
def test_compare_and_swap_load_and_store(dtype):
    @bw.kernel
    def swap(x, out):
        out[0], out[1] = bw.atomic.compare_and_swap(x, 0, 4, 9), bw.atomic.compare_and_swap(x, 1, 4, 9, "seq_cst")
        bw.atomic.store(x, 2, bw.atomic.load(x, 0, "acquire", "system") + 1, "seq_cst")

    x, out = np.array([4, 5, 6], dtype), np.zeros(2, dtype)
    swap[1, 1](x, out)
    assert list(x) == [9, 5, 10] and list(out) == [4, 5]


def test_a_spin_lock_between_threads_makes_progress():
    @bw.kernel
    def count(lock, total):
        while bw.atomic.compare_and_swap(lock, 0, 0, 1, "acquire"):
            bw.sleep(20)
        total[0] += 1
        bw.atomic.store(lock, 0, 0, "release")

    total = np.zeros(1, np.int64)
    count[6, 40](np.zeros(1, np.int32), total)
    assert total[0] == 240


def test_a_thread_can_wait_for_a_later_one():
    @bw.kernel
    def relay(turn, order):
        t = bw.thread_idx.x
        while bw.atomic.add(turn, 0, 0) != t:
            pass
        bw.fence()
        order[t] = order[t + 1] + 1
        bw.fence("block", "acq_rel")
        bw.atomic.exchange(turn, 0, t - 1)

    order = np.zeros(71, np.int64)
    relay[1, 70](np.array([69], np.int32), order)
    np.testing.assert_array_equal(order, np.arange(71)[::-1])


def test_a_failed_check_ends_a_spin_wait():
    @bw.kernel
    def never(flag):
        if bw.thread_idx.x == 40:
            flag[1] = 1
        while not bw.atomic.load(flag, 0):
            pass

    with pytest.raises(bw.KernelError, match="IndexError"):
        never[1, 64](np.zeros(1, np.int32))


def test_order_and_scope_reach_the_ptx():
    @bw.kernel
    def ordered(x):
        bw.atomic.add(x, 0, 1)
        bw.atomic.max(x, 0, 1, "acquire", "block")
        bw.atomic.exchange(x, 0, 1, "release", "cluster")
        bw.atomic.compare_and_swap(x, 0, 1, 2, "seq_cst", "system")
        bw.atomic.store(x, 1, bw.atomic.load(x, 0, "acquire"), "release")
        bw.fence("cluster", "acq_rel")

    ptx = ordered.compile(np.zeros(2, np.int32), arch="sm_90").ptx
    wanted = (
        r"atom\.\w+\.\w+\.global\.\w+\.\w+(?=.*\[.*\], )|fence\.\w+\.\w+|\w+\.(?:acquire|release)\.gpu\.global\.b32"
    )
    assert re.findall(wanted, ptx)[:8] == [
        "atom.relaxed.gpu.global.add.u32",
        "atom.acquire.cta.global.max.s32",
        "atom.release.cluster.global.exch.b32",
        "fence.sc.sys",
        "atom.acq_rel.sys.global.cas.b32",
        "ld.acquire.gpu.global.b32",
        "st.release.gpu.global.b32",
        "fence.acq_rel.cluster",
    ]
