import numpy as np
import pytest

import bytewarp as bw
from tests.lowering.intrinsics.tensor.support import refusal, require_hopper


def test_a_ring_hands_values_from_one_warp_to_another():
    @bw.kernel
    def relay(x, out):
        slots, full, empty = bw.shared((2, 32), x.dtype), bw.mbarriers(2), bw.mbarriers(2)
        warp, lane = divmod(bw.thread_idx.x, 32)
        if bw.thread_idx.x < 2:
            full[lane].init(32)
            empty[lane].init(32)
        bw.sync_threads()
        for step in range(len(x)):
            lap, stage = divmod(step, 2)
            if warp == 0:
                empty[stage].wait((lap + 1) % 2)
                slots[stage, lane] = x[step, lane]
                full[stage].arrive()
            else:
                full[stage].wait(lap % 2)
                out[step, lane] = slots[stage, 31 - lane]
                empty[stage].arrive()

    x = np.arange(9 * 32).reshape(9, 32)
    out = np.zeros_like(x)
    relay[1, 64](x, out)
    np.testing.assert_array_equal(out, x[:, ::-1])


def test_phases_and_a_second_life():
    @bw.kernel
    def observe(seen):
        barrier = bw.mbarrier()
        barrier.init(2)
        for step in range(5):
            seen[step] = barrier.test(0)
            barrier.arrive()
        barrier.invalidate()
        barrier.init(1)
        barrier.arrive()
        seen[5] = barrier.test(0)

    seen = np.zeros(6, bool)
    observe[1, 1](seen)
    assert seen.tolist() == [False, False, True, True, False, True]


def test_arrival_at_another_block():
    require_hopper()

    @bw.kernel(cluster=2)
    def swap(out):
        inbox, ready, other = bw.shared(1, np.int64), bw.mbarrier(), 1 - bw.cluster.rank()
        ready.init(1)
        bw.fence_mbarrier_init()
        bw.cluster.sync()
        bw.cluster.map(inbox, other)[0] = bw.block_idx.x
        ready.arrive(block=other, scope="cluster")
        ready.wait(0, scope="cluster")
        out[bw.block_idx.x] = inbox[0]
        bw.cluster.sync()

    out = np.zeros(4, np.int64)
    swap[4, 1](out)
    assert out.tolist() == [1, 0, 3, 2]


@bw.kernel
def short_of_one(x):
    barrier = bw.mbarrier()
    if bw.thread_idx.x == 0:
        barrier.init(64)
    bw.sync_threads()
    if x[bw.thread_idx.x] == 0:
        barrier.arrive()
    barrier.wait(0)


def test_a_failed_thread_does_not_hang_the_waiters():
    with pytest.raises(bw.KernelError, match="out of bounds"):
        short_of_one[1, 64](np.zeros(63))


@pytest.mark.cpu
def test_a_deadlock_names_the_wait():
    with pytest.raises(bw.KernelError, match=r"(?s)deadlock.*barrier\.wait\(0\)"):
        short_of_one[1, 64](np.eye(64)[0])


def never_initialised():
    bw.mbarrier().wait(0)


def initialised_too_late():
    barrier = bw.mbarrier()
    barrier.wait(0)
    barrier.init(1)


def a_neighbour_initialised():
    barriers = bw.mbarriers(2)
    barriers[0].init(1)
    barriers[1].wait(0)


def invalidated():
    barrier = bw.mbarrier()
    if bw.thread_idx.x == 0:
        barrier.init(1)
    bw.sync_threads()
    if bw.thread_idx.x == 0:
        barrier.invalidate()
    barrier.wait(0)


def invalidated_in_the_last_turn():
    barrier = bw.mbarrier()
    barrier.init(1)
    for _ in range(bw.grid_dim.x):
        barrier.wait(0)
        barrier.invalidate()


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [
        (never_initialised, "before it is initialised"),
        (initialised_too_late, "before it is initialised"),
        (a_neighbour_initialised, "before it is initialised"),
        (invalidated, "after it is invalidated"),
        (invalidated_in_the_last_turn, "after it is invalidated"),
    ],
)
def test_type_state(kernel, cause):
    error = refusal(kernel)
    assert cause in error.cause and ".wait(0)" in error.location.render()


def test_one_thread_may_renew_a_barrier_in_each_turn():
    @bw.kernel
    def renew(turns):
        barrier = bw.mbarrier()
        for turn in range(len(turns)):
            if bw.thread_idx.x == 0:
                barrier.init(32)
            bw.sync_threads()
            barrier.arrive()
            barrier.wait(0)
            bw.sync_threads()
            if bw.thread_idx.x == 0:
                barrier.invalidate()
                turns[turn] = 1

    turns = np.zeros(3)
    renew[1, 32](turns)
    assert turns.all()


@pytest.mark.parametrize(
    ("kernel", "rule"),
    [
        (lambda: bw.mbarrier().init(0), "from 1 to 1048575"),
        (lambda: bw.mbarrier().wait(2), "parity must be from 0 to 1"),
        (lambda: bw.mbarriers(2)[2], "out of bounds"),
    ],
)
def test_errors_state_the_rule(kernel, rule):
    assert rule in str(refusal(kernel))
