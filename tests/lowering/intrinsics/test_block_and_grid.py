"""Positions, barriers and collectives of blocks, clusters and grids."""

import numpy as np
import pytest

import bytewarp as bw
from tests.lowering.intrinsics.test_warp import expected_combinations, then


@pytest.mark.parametrize("with_barrier", [False, True])
def test_positions(with_barrier):
    @bw.kernel
    def locate(out):
        if with_barrier:
            bw.sync_threads()
        own = out[bw.global_id(2), bw.global_id(1), bw.global_id()]
        for k, place in enumerate((bw.thread_idx, bw.block_idx, bw.block_dim, bw.grid_dim)):
            own[k, 0], own[k, 1], own[k, 2] = place.x, place.y, place.z
        own[4, 0], own[4, 1], own[4, 2] = bw.global_size(), bw.global_size(1), bw.global_size(2)
        own[5, 0], own[5, 1] = bw.block.rank(), bw.block.size()

    grid, block = np.array([2, 3, 4]), np.array([5, 3, 4])
    out = np.zeros((*(grid * block)[::-1], 6, 3), np.int64)
    locate[(2, 3, 4), (5, 3, 4)](out)
    for zyx in np.ndindex(out.shape[:3]):
        which, within = np.divmod(zyx[::-1], block)
        expected = [within, which, block, grid, grid * block, [within @ [1, 5, 15], 60, 0]]
        assert (out[zyx] == expected).all()


def test_voting_barriers_leave_out_threads_that_have_returned():
    @bw.kernel
    def vote(out):
        t = bw.thread_idx.x
        if t % 5 == 0 or 32 <= t < 64:
            return
        out[t, 0], out[t, 1] = bw.sync_any(t == 71), bw.sync_any(t == 70)
        out[t, 2], out[t, 3] = bw.sync_all(t % 5), bw.sync_all(t != 71)
        out[t, 4] = bw.sync_count(t % 2)

    out = np.zeros((100, 5), np.int64)
    vote[1, 100](out)
    live = [t for t in range(100) if t % 5 and not 32 <= t < 64]
    assert (out[live] == [1, 0, 1, 0, sum(t % 2 for t in live)]).all()


def test_named_barriers_join_a_producer_and_a_consumer():
    full, empty = 1, 2

    @bw.kernel
    def pipe(out):
        box, lane = bw.shared(32, np.int32), bw.warp.lane()
        for turn in range(len(out)):
            if bw.thread_idx.x // 32 == 2:
                box[lane] = 100 * turn + lane
                bw.arrive(full, 64)
                bw.sync_threads(empty, 64)
            elif bw.thread_idx.x < 32:
                bw.sync_threads(full, 64)
                out[turn, lane] = box[31 - lane]
                bw.arrive(empty, 64)
        bw.sync_threads()

    out = np.zeros((5, 32), np.int32)
    pipe[1, 96](out)
    np.testing.assert_array_equal(out, 100 * np.arange(5)[:, None] + np.arange(32)[::-1])


@bw.kernel
def combine_in_block(x, present, out):
    t = bw.block.rank()
    if present[t]:
        own = x[t, 0], x[t, 1]
        out[0, t, 0], out[0, t, 1] = bw.block.reduce(own, then)
        out[1, t, 0], out[1, t, 1] = bw.block.scan(own, then)
        out[2, t, 0], out[2, t, 1] = bw.block.exclusive_scan(own, then, (3, 4))


@pytest.mark.parametrize(
    ("block", "keep"),
    [
        (1, lambda t: t >= 0),
        ((8, 4, 3), lambda t: t >= 0),
        (1024, lambda t: t >= 0),
        (77, lambda t: t >= 0),
        (256, lambda t: t < 100),
        (256, lambda t: (t // 32 % 3 == 1) & (t % 7 > 1)),
    ],
)
def test_reduce_and_scan_keep_the_order_of_the_threads_that_remain(block, keep):
    present = keep(np.arange(np.prod(block)))
    x = np.random.default_rng(2).integers(1, 1009, (len(present), 2))
    out = np.zeros((3, *x.shape), np.int64)
    combine_in_block[1, block](x, present, out)
    np.testing.assert_array_equal(out[:, present], expected_combinations(x[present]))


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.float32, np.complex64])
def test_sum_in_a_loop(dtype):
    @bw.kernel
    def sums(x, out):
        for k in range(len(x)):
            out[k, bw.thread_idx.x] = bw.block.sum(x[k, bw.thread_idx.x])

    x = np.random.default_rng(0).integers(0, 9, (6, 160)).astype(dtype)
    out = np.zeros(x.shape, np.complex128)
    sums[1, 160](x, out)
    assert (out == x.sum(1)[:, None]).all()


def test_a_scan_of_bools_counts():
    @bw.kernel
    def compact(x, keep, out):
        t = bw.thread_idx.x
        place = bw.block.exclusive_scan(keep[t])
        if keep[t]:
            out[place] = x[t]

    x = np.arange(100)
    keep, out = x % 3 == 1, np.zeros(33, np.int64)
    compact[1, 100](x, keep, out)
    np.testing.assert_array_equal(out, x[keep])


def test_sum_of_a_constant_counts_the_threads():
    out = np.zeros(1, np.int64)

    @bw.kernel
    def count(out):
        out[0] = bw.block.sum(1)

    count[1, 70](out)
    assert out[0] == 70


def test_clusters_share_memory():
    @bw.kernel(cluster=(2, 2))
    def gather(out):
        total, own = bw.shared(1, np.int32), out[bw.block_idx.y, bw.block_idx.x]
        if bw.thread_idx.x == 0:
            total[0] = 0
        bw.cluster.arrive()
        bw.cluster.wait()
        if bw.thread_idx.x >= 40:
            return
        bw.atomic.add(bw.cluster.map(total, (bw.cluster.rank() + 1) % 4), 0, bw.cluster.rank(), scope="cluster")
        bw.cluster.sync()
        own[0], own[1], own[2] = total[0], bw.cluster.rank(), bw.cluster.size()
        own[3], own[4], own[5], own[6] = (
            bw.cluster.index(),
            bw.cluster.index(1),
            bw.cluster.count(),
            bw.cluster.count(1),
        )

    out = np.zeros((4, 6, 7), np.int64)
    gather[(6, 4), 96](out)
    for y, x in np.ndindex(4, 6):
        rank = y % 2 * 2 + x % 2
        assert list(out[y, x]) == [40 * ((rank - 1) % 4), rank, 4, x // 2, y // 2, 3, 2]


def test_grid_sync():
    @bw.kernel
    def rotate(x, steps):
        i = bw.global_id()
        for _ in range(steps):
            value = x[i - 50]
            bw.grid.sync()
            x[i] = value
            bw.grid.sync()

    x = np.arange(2 * 48)
    rotate[2, 48](x, 7)
    np.testing.assert_array_equal(x, np.roll(np.arange(2 * 48), 350))


def test_a_failed_check_does_not_hang_a_grid_sync():
    @bw.kernel
    def fails(x):
        assert bw.block_idx.x == 0, "second block"
        bw.grid.sync()
        x[0] = 1

    with pytest.raises(bw.KernelError, match="second block"):
        fails[2, 32](np.zeros(1))


@pytest.mark.parametrize("with_barrier", [False, True])
def test_the_cooperative_option_runs_every_block(with_barrier):
    @bw.kernel(cooperative=True)
    def mark(x):
        if with_barrier:
            bw.sync_threads()
        x[bw.global_id()] = 1

    x = np.zeros(8)
    mark[2, 4](x)
    assert x.all()


def test_a_dependent_launch_sees_the_one_before():
    @bw.kernel(dependent=True)
    def step(source, target):
        bw.grid.launch_dependents()
        bw.grid.wait_for_dependencies()
        target[bw.global_id()] = source[len(source) - 1 - bw.global_id()] + 1

    a, b = bw.to_device(np.arange(4096)), bw.zeros(4096, np.int64)
    for _ in range(10):
        step[32, 128](a, b)
        a, b = b, a
    np.testing.assert_array_equal(a.to_host(), np.arange(4096) + 10)
