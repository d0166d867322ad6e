"""The sanitizer on copies, products and mbarriers. Each kernel runs clean, and makes the mistake that `bug` names."""

import enum
import linecache

import numpy as np
import pytest

import bytewarp as bw
from bytewarp import async_copy, tma, wgmma
from tests.lowering.intrinsics.tensor.support import fill, product, small_numbers

pytestmark = [pytest.mark.cpu, pytest.mark.usefixtures("sanitized")]

STEPS = 5


class Bug(enum.IntEnum):
    """It is a run-time argument, so that a kernel is compiled once for all its mistakes."""

    NONE = 0
    NO_WAIT = enum.auto()
    NO_COMMIT = enum.auto()
    SHORT_WAIT = enum.auto()
    LATE_WAIT = enum.auto()
    NO_SYNC = enum.auto()
    NO_FENCE = enum.auto()
    EARLY_FENCE = enum.auto()
    FENCE_AFTER_SYNC = enum.auto()
    EARLY_ARRIVAL = enum.auto()
    EARLY_RELEASE = enum.auto()
    OVERWRITE = enum.auto()
    SOURCE = enum.auto()
    NO_INIT_SYNC = enum.auto()
    NO_INIT_FENCE = enum.auto()
    FEW_BYTES = enum.auto()
    FEW_ARRIVALS = enum.auto()
    NO_EMPTY_WAIT = enum.auto()
    ONE_WARP_WAITS = enum.auto()
    SKIPPED_PHASE = enum.auto()
    SKIPPED_PRODUCT = enum.auto()
    EXTRA_LOAD = enum.auto()
    EARLY_EXIT = enum.auto()
    NO_FIRST_FENCE = enum.auto()
    SUMS_UNFENCED = enum.auto()
    FRAGMENT_UNFENCED = enum.auto()
    FRAGMENT_READ = enum.auto()
    OTHER_TILE = enum.auto()
    COUNT = enum.auto()


def source_of(location):
    line = location.visible()[0]
    return linecache.getline(line.file, line.line)


def check(run, bug, cause, line, other_line=None):
    with pytest.raises(bw.KernelError) as caught:
        run(bug)
    error = caught.value
    assert error.cause.startswith(cause) and line in source_of(error.location), error
    others = [source_of(location) for _, location in error.related]
    assert len(others) == (other_line is not None) and all(other_line in it for it in others), error


def cases(*rows):
    return pytest.mark.parametrize("case", rows, ids=[row[0].name.lower() for row in rows])


# cp.async.


@bw.kernel
def copy_ring(x, out, bug):
    ring, t = bw.shared((2, 64), x.dtype), bw.thread_idx.x
    for step in range(STEPS + 1):
        if step < STEPS:
            async_copy.start(ring, (step % 2, t), x, (step, t), 1)
        if bug == Bug.SOURCE:
            x[step, t] = 0
        if bug != Bug.NO_COMMIT:
            async_copy.commit()
        if bug == Bug.SHORT_WAIT:
            async_copy.wait(2)
        elif bug not in (Bug.NO_WAIT, Bug.LATE_WAIT):
            async_copy.wait(1)
        bw.sync_threads()
        if bug == Bug.LATE_WAIT:
            async_copy.wait(1)
        if step > 0:
            out[step - 1, t] = ring[1 - step % 2, 63 - t]
        if bug != Bug.NO_SYNC:
            bw.sync_threads()


@bw.kernel
def copy_to_barrier(x, out, bug):
    ring, full, t = bw.shared((STEPS, 64), x.dtype), bw.mbarriers(STEPS), bw.thread_idx.x
    if t < STEPS:
        full[t].init(64)
    bw.sync_threads()
    for step in range(STEPS):
        if bug == Bug.EARLY_ARRIVAL:
            async_copy.arrive(full[step])
        async_copy.start(ring, (step, t), x, (step, t), 1)
        if bug == Bug.NO_WAIT:
            full[step].arrive()
        elif bug != Bug.EARLY_ARRIVAL:
            async_copy.arrive(full[step])
    for step in range(STEPS):
        full[step].wait(0)
        out[step, t] = ring[step, 63 - t]


def reverse_rows(kernel):
    def run(bug):
        x = small_numbers((STEPS, 64), np.float32)
        out = np.zeros_like(x)
        kernel[1, 64](x, out, int(bug))
        np.testing.assert_array_equal(out, x[:, ::-1])

    return run


@cases(
    (Bug.NO_WAIT, "missing wait", "= ring[", "async_copy.start"),
    (Bug.NO_COMMIT, "missing wait", "= ring[", "async_copy.start"),
    (Bug.SHORT_WAIT, "missing wait", "= ring[", "async_copy.start"),
    (Bug.LATE_WAIT, "missing wait", "= ring[", "async_copy.start"),
    (Bug.SOURCE, "missing wait", "x[step, t] = 0", "async_copy.start"),
    (Bug.NO_SYNC, "missing wait", "= ring[", "async_copy.start"),
)
def test_groups_of_copies(case):
    check(reverse_rows(copy_ring), *case)


@cases(
    (Bug.NO_WAIT, "missing wait", "= ring[", "async_copy.start"),
    (Bug.EARLY_ARRIVAL, "missing wait", "= ring[", "async_copy.start"),
)
def test_copies_that_arrive(case):
    check(reverse_rows(copy_to_barrier), *case)


# A ring of TMA loads, with a producer warp and a warpgroup that multiplies.


def produce(a, b, a_tiles, b_tiles, full, empty, bug):
    for step in range(STEPS + (bug == Bug.EXTRA_LOAD)):
        lap, stage = divmod(step, 2)
        if bug != Bug.NO_EMPTY_WAIT:
            empty[stage].wait(1 - lap % 2)
        full[stage].arrive(expect_bytes=a_tiles[0].nbytes + (bug != Bug.FEW_BYTES) * b_tiles[0].nbytes)
        tma.load(a_tiles[stage], a, (0, 16 * step), full[stage])
        tma.load(b_tiles[stage], b, (16 * step, 0), full[stage])


@bw.kernel(boundscheck=False)
def load_ring(a, b, out, bug):
    a_tiles, b_tiles = bw.shared_tile((2, *a.box), a.dtype, 32), bw.shared_tile((2, *b.box), b.dtype, 32)
    full, empty, t = bw.mbarriers(2), bw.mbarriers(2), bw.thread_idx.x
    if t == 0:
        for stage in range(2):
            full[stage].init(1)
            empty[stage].init(1)
        if bug != Bug.NO_INIT_FENCE:
            bw.fence_mbarrier_init()
    if bug != Bug.NO_INIT_SYNC:
        bw.sync_threads()
    if t >= 128:
        if t == 128:
            produce(a, b, a_tiles, b_tiles, full, empty, bug)
        return
    sums = wgmma.Accumulator(16)
    for step in range(STEPS):
        lap, stage = divmod(step, 2)
        if (bug != Bug.NO_WAIT or step < 2) and (bug != Bug.ONE_WARP_WAITS or t < 32):
            full[stage].wait(lap % 2)
        if bug != Bug.SKIPPED_PRODUCT:
            wgmma.fence(sums)
            wgmma.multiply(sums, a_tiles[stage], b_tiles[stage])
        wgmma.commit()
        if bug == Bug.SHORT_WAIT:
            wgmma.wait(2)
        else:
            wgmma.wait(1)
        if bug == Bug.EARLY_RELEASE:
            if t == 0:
                empty[stage].arrive()
        elif step > 0 and (t == 0 or bug == Bug.FEW_ARRIVALS and t == 32):
            empty[1 - stage].arrive()
    wgmma.wait(0, sums)
    for place, value in zip(sums.positions(), sums.values, strict=True):
        out[place] = value


def multiply_by_ring(bug):
    a, b = small_numbers((64, 16 * STEPS), np.float16, 1), small_numbers((16 * STEPS, 16), np.float16, 2)
    out = np.zeros((64, 16), np.float32)
    load_ring[1, 160](bw.TensorMap(a, (64, 16), 32), bw.TensorMap(b, (16, 16), 32), out, int(bug))
    np.testing.assert_array_equal(out, product(a, b))


@cases(
    (Bug.NO_INIT_SYNC, "data race", "empty[stage].wait", "empty[stage].init"),
    (Bug.NO_INIT_FENCE, "missing fence", "tma.load(a_", "full[stage].init"),
    (Bug.NO_WAIT, "missing wait", "tma.load(a_", "wgmma.multiply"),
    (Bug.ONE_WARP_WAITS, "missing wait", "tma.load(a_", "wgmma.multiply"),
    (Bug.FEW_BYTES, "mbarrier phase", "tma.load(b_", "tma.load(a_"),
    (Bug.FEW_ARRIVALS, "mbarrier phase", "empty[1 - stage].arrive", "empty[1 - stage].arrive"),
    (Bug.NO_EMPTY_WAIT, "mbarrier phase", "full[stage].arrive", "tma.load(b_"),
    (Bug.EARLY_RELEASE, "missing wait", "tma.load(a_", "wgmma.multiply"),
    (Bug.SHORT_WAIT, "missing wait", "tma.load(a_", "wgmma.multiply"),
    (Bug.SKIPPED_PRODUCT, "mbarrier phase: this wait may miss", "full[stage].wait", "tma.load(b_"),
    (Bug.EXTRA_LOAD, "missing wait", "tma.load("),
)
def test_a_ring_of_loads(case):
    check(multiply_by_ring, *case)


@bw.kernel
def phases(bug):
    """A warp waits for an mbarrier's second phase. It must know that the first has ended."""
    barrier, t = bw.mbarrier(), bw.thread_idx.x
    if t == 0:
        barrier.init(1)
    bw.sync_threads()
    if t == 0:
        barrier.arrive()  # The first.
        barrier.wait(0)
    if bug == Bug.COUNT and t >= 32:
        bw.sync_threads(1, 32)
    elif bug != Bug.SKIPPED_PHASE:
        bw.sync_threads(1, 64)
    if t == 0:
        barrier.arrive()
    elif t >= 32:
        barrier.wait(1)


def wait_for_a_phase(bug):
    phases[1, 64](int(bug))


@cases(
    (Bug.SKIPPED_PHASE, "mbarrier phase: this wait may return two", "barrier.wait(1)", "# The first."),
    (Bug.COUNT, "divergent barrier", "sync_threads(1, 32)", "sync_threads(1, 64)"),
)
def test_phases_and_counts(case):
    check(wait_for_a_phase, *case)


@bw.kernel(cluster=2)
def multicast(x, out, bug):
    """Each block loads half of each tile for both."""
    tile, full, empty, rank = bw.shared_tile((2, 32), x.dtype), bw.mbarrier(), bw.mbarrier(), bw.cluster.rank()
    full.init(1)
    empty.init(1 if bug == Bug.FEW_ARRIVALS else 2)
    bw.fence_mbarrier_init()
    if bug == Bug.NO_INIT_SYNC:
        bw.warp.sync()
    else:
        bw.cluster.arrive("relaxed")
        bw.cluster.wait()
    for step in range(STEPS):
        empty.wait(1 - step % 2)
        full.arrive(expect_bytes=tile.nbytes)
        tma.load(tile[rank], x, (step, 32 * rank), full, blocks=range(2))
        full.wait(step % 2)
        out[rank, step] = tile[0, 0] + tile[1, 0]
        for block in range(2):
            if bug != Bug.FEW_ARRIVALS or block == rank:
                empty.arrive(block=block)
    if bug != Bug.EARLY_EXIT:
        empty.wait(1 - STEPS % 2)


def add_in_a_cluster(bug):
    x, out = small_numbers((STEPS, 64), np.float32), np.zeros((2, STEPS), np.float32)
    multicast[2, 1](bw.TensorMap(x, (1, 32)), out, int(bug))
    assert (out == x[:, 0] + x[:, 32]).all()


@cases(
    (Bug.NO_INIT_SYNC, "AssertionError: the mbarrier is not initialised", "tma.load"),
    (Bug.FEW_ARRIVALS, "mbarrier phase", "tma.load", "tma.load"),
    (Bug.EARLY_EXIT, "missing wait", "empty.arrive(block"),
)
def test_a_cluster(case):
    check(add_in_a_cluster, *case)


# TMA stores.


@bw.kernel
def stores(out, sums, array, bug):
    tile, t = bw.shared_tile(out.box, out.dtype), bw.thread_idx.x
    for step in range(STEPS):
        if bug == Bug.EARLY_FENCE:
            tma.fence()
        tile[0, t] = step + t
        if bug not in (Bug.NO_FENCE, Bug.EARLY_FENCE, Bug.FENCE_AFTER_SYNC):
            tma.fence()
        if bug != Bug.NO_SYNC:
            bw.sync_threads()
        if t == 63:
            if bug == Bug.FENCE_AFTER_SYNC:
                tma.fence()
            tma.store(out, (step, 0), tile)
            tma.reduce(sums, (0, 0), tile)
            if bug != Bug.NO_COMMIT:
                tma.commit()
            if bug != Bug.NO_WAIT and (bug != Bug.EARLY_EXIT or step < STEPS - 1):
                tma.wait(0, until="read")
        bw.sync_threads()
    if t == 63 and bug != Bug.EARLY_EXIT:
        if bug != Bug.SHORT_WAIT:
            tma.wait(0)
        array[0, 0] = array[1, 0]


def store_rows(bug):
    out, sums = np.zeros((STEPS, 64), np.float32), np.zeros((1, 64), np.float32)
    stores[1, 64](bw.TensorMap(out, (1, 64)), bw.TensorMap(sums, (1, 64)), out, int(bug))
    expected = np.add.outer(range(STEPS), range(64))
    assert (out[:, 1:] == expected[:, 1:]).all() and out[0, 0] == 1 and (sums == expected.sum(0)).all()


@cases(
    (Bug.NO_FENCE, "missing fence", "tma.store", "tile[0, t] ="),
    (Bug.EARLY_FENCE, "missing fence", "tma.store", "tile[0, t] ="),
    (Bug.NO_SYNC, "data race", "tma.store", "tile[0, t] ="),
    (Bug.NO_COMMIT, "missing wait", "tile[0, t] =", "tma.store"),
    (Bug.NO_WAIT, "missing wait", "tile[0, t] =", "tma.store"),
    (Bug.SHORT_WAIT, "missing wait", "array[1, 0]", "tma.store"),
    (Bug.EARLY_EXIT, "missing wait", "tma.store"),
)
def test_stores(case):
    check(store_rows, *case)


def test_the_proxy_fence_may_be_in_the_thread_that_starts_the_copy():
    store_rows(Bug.FENCE_AFTER_SYNC)


# Products of what the threads wrote.


@bw.kernel(boundscheck=False)
def products(a, b, out, bug):
    a_tile, b_tiles = bw.shared_tile((64, 16), a.dtype, 32), bw.shared_tile((2, 16, 16), b.dtype, 32)
    t, sums = bw.thread_idx.x, wgmma.Accumulator(16)
    fill(a_tile, a)
    if t < 64:
        async_copy.start(b_tiles, (t // 32, t // 2 % 16, t % 2 * 8), b, (t // 2 % 16, t % 2 * 8), 8)
    async_copy.commit()
    if bug == Bug.EARLY_FENCE:
        tma.fence()
    async_copy.wait(0)
    if bug not in (Bug.NO_FENCE, Bug.EARLY_FENCE):
        tma.fence()
    bw.sync_threads()
    if bug != Bug.NO_FIRST_FENCE:
        wgmma.fence()
    wgmma.multiply(sums, a_tile, b_tiles[bug == Bug.OTHER_TILE and t >= 64])
    wgmma.commit()
    if bug == Bug.OVERWRITE:
        bw.sync_threads()
        a_tile[t // 2, t % 2] = 0
    wgmma.wait(0, sums)
    sums.values = [2 * value for value in sums.values]
    if bug != Bug.SUMS_UNFENCED:
        wgmma.fence()
    wgmma.multiply(sums, a_tile, b_tiles[1], accumulate=True)
    wgmma.commit()
    for _ in range(STEPS):
        fragment = bw.load_matrix(a_tile, (t // 32 * 16 + t % 16, t % 32 // 16 * 8))
        if bug != Bug.FRAGMENT_UNFENCED:
            wgmma.fence()
        wgmma.multiply(sums, fragment, b_tiles[0])
        wgmma.commit()
        if bug == Bug.FRAGMENT_READ:
            out[t // 2, t % 2] = fragment.values[0]
        if bug != Bug.NO_WAIT:
            wgmma.wait(0)
    wgmma.wait(0, sums)
    for place, value in zip(sums.positions(), sums.values, strict=True):
        out[place] = value


def multiply_in_turns(bug):
    a, b = small_numbers((64, 16), np.float16, 1), small_numbers((16, 16), np.float16, 2)
    out = np.zeros((64, 16), np.float32)
    products[1, 128](a, b, out, int(bug))
    np.testing.assert_array_equal(out, (3 + STEPS) * product(a, b))


@cases(
    (Bug.NO_FENCE, "missing fence", "wgmma.multiply(sums, a_tile", "async_copy.start"),
    (Bug.EARLY_FENCE, "missing fence", "wgmma.multiply(sums, a_tile", "async_copy.start"),
    (Bug.NO_FIRST_FENCE, "missing fence", "wgmma.multiply(sums, a_tile"),
    (Bug.OTHER_TILE, "divergent product", "wgmma.multiply(sums, a_tile", "wgmma.multiply(sums, a_tile"),
    (Bug.OVERWRITE, "missing wait", "a_tile[t // 2, t % 2] = 0", "wgmma.multiply(sums, a_tile"),
    (Bug.SUMS_UNFENCED, "missing fence", "accumulate=True", "2 * value"),
    (Bug.FRAGMENT_UNFENCED, "missing fence", "wgmma.multiply(sums, fragment", "bw.load_matrix"),
    (Bug.FRAGMENT_READ, "missing wait", "fragment.values[0]", "wgmma.multiply(sums, fragment"),
    (Bug.NO_WAIT, "missing wait", "bw.load_matrix", "wgmma.multiply(sums, fragment"),
)
def test_products(case):
    check(multiply_in_turns, *case)


RUNS = [reverse_rows(copy_ring), reverse_rows(copy_to_barrier), multiply_by_ring, wait_for_a_phase]
RUNS += [add_in_a_cluster, store_rows, multiply_in_turns]


@pytest.mark.parametrize("run", RUNS)
def test_each_kernel_is_right_without_its_mistakes(run):
    run(Bug.NONE)


# What a card would fault on, in a kernel without checks.


@bw.kernel(boundscheck=False)
def unchecked(x, source, target, fault, number):
    tile, flat, barrier = bw.shared_tile(source.box, x.dtype), bw.shared(64, x.dtype), bw.mbarrier()
    barrier.init(number if fault == 0 else 2)
    bw.fence_mbarrier_init()
    if fault == 1:
        tma.load(tile, source, (0, number), barrier)
    elif fault == 2:
        tma.load(tile, source, (0, 0), barrier, blocks=(0, number))
    elif fault == 3:
        barrier.arrive(block=number)
    elif fault == 4:
        barrier.arrive(expect_bytes=number)
    elif fault == 5:
        barrier.wait(number)
    elif fault == 6:
        fill(tile, x)
        tma.fence()
        tma.store(target, (number, 0), tile)
    elif fault == 7:
        async_copy.start(flat, number, x, (0, 0), 4)
    elif fault == 8:
        async_copy.start(flat, 0, x, (0, number), 4)
    elif fault == 9:
        bw.load_matrix(flat, number, 1)
    elif fault == 10:
        bw.store(flat, number, (x[0, 0], x[0, 1]))


@pytest.mark.parametrize(
    ("fault", "number", "width", "rule"),
    [
        (0, 0, 8, "from 1 to 2**20 - 1 arrivals"),
        (1, 2, 8, "a box must start at a multiple of 16 bytes"),
        (2, 1, 8, "no block of this rank"),
        (3, 1, 8, "no block of this rank"),
        (4, 1 << 20, 8, "cannot count 2**20 bytes"),
        (5, 2, 8, "parity must be 0 or 1"),
        (6, -1, 8, "must not be negative"),
        (6, 0, 7, "multiple of 16 bytes long"),
        (7, 2, 8, "destination of a copy must be aligned"),
        (8, 2, 8, "source of a copy must be aligned"),
        (9, 2, 8, "row must be aligned"),
        (10, 1, 8, "misaligned address"),
    ],
)
def test_the_cpu_refuses_what_a_card_would(fault, number, width, rule):
    x, y = np.zeros((2, 4, 8), np.float32)
    with pytest.raises(bw.KernelError) as caught:
        unchecked[1, 1](x, bw.TensorMap(x, (4, 8)), bw.TensorMap(y[:, :width], (4, 8)), fault, number)
    assert rule in caught.value.cause
