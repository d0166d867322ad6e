import math

import numpy as np
import pytest

import bytewarp as bw
from tests.lowering.intrinsics.tensor.support import BF16, drain, fill, refusal, require_hopper


@pytest.fixture(autouse=True)
def hopper():
    require_hopper()


def fetch(source, corner):
    tile, arrived = bw.shared_tile(source.box, source.dtype, source.swizzle), bw.mbarrier()
    if bw.thread_idx.x == 0:
        bw.tma.prefetch(source)
        arrived.init(1)
        bw.fence_mbarrier_init()
        arrived.arrive(expect_bytes=tile.nbytes)
        bw.tma.load(tile, source, corner, arrived, cache="evict_first")
    bw.sync_threads()
    arrived.wait(0)
    return tile


def window(array, corner, box):
    """The box at a corner, with zeros outside the array."""
    margin = max(box)
    return np.pad(array, margin)[tuple(slice(margin + at, margin + at + n) for at, n in zip(corner, box, strict=True))]


@pytest.mark.parametrize(
    ("dtype", "swizzle"), [(np.float64, None), (np.int32, 16), (np.int8, 32), (np.float32, 64), (np.uint16, 128)]
)
def test_a_load_lands_where_the_tile_reads(dtype, swizzle):
    @bw.kernel
    def load(source, out, row, column):
        drain(out, fetch(source, (row, column)))

    x = np.random.default_rng(0).integers(1, 120, (20, 144)).astype(dtype)
    source, out = bw.TensorMap(x, (16, 128), swizzle), np.zeros((16, 128), dtype)
    for corner in [(2, 16), (-3, -16), (11, 112)]:
        load[1, 32](source, out, *corner)
        np.testing.assert_array_equal(out, window(x, corner, out.shape))


@pytest.mark.parametrize("rank", [1, 2, 3, 4, 5])
def test_load_and_store_in_each_rank(rank):
    @bw.kernel
    def move(source, target, start, end):
        bw.tma.store(target, end, fetch(source, start))
        bw.tma.commit()
        bw.tma.wait()

    shape, box = (3, 4, 5, 6, 16)[-rank:], (2, 3, 2, 4, 8)[-rank:]
    start, end = (1, -1, 2, 1, 4)[-rank:], (2, 0, 1, 3, 12)[-rank:]
    x, out = np.arange(1, math.prod(shape) + 1, dtype=np.float32).reshape(shape), np.full(shape, -1, np.float32)
    move[1, 1](bw.TensorMap(x, box), bw.TensorMap(out, box), start, end)
    expected = np.full(shape, -1, np.float32)
    inside = expected[tuple(slice(at, at + n) for at, n in zip(end, box, strict=True))]
    inside[...] = window(x, start, box)[tuple(map(slice, inside.shape))]
    np.testing.assert_array_equal(out, expected)


@bw.kernel
def write(target, x, operation: bw.Const):
    tile = bw.shared_tile(target.box, target.dtype, target.swizzle)
    fill(tile, x[bw.block_idx.x])
    bw.tma.fence()
    bw.sync_threads()
    if bw.thread_idx.x == 0:
        if operation is None:
            bw.tma.store(target, (0, 0), tile, cache="evict_last")
        else:
            bw.tma.reduce(target, (0, 0), tile, operation)
        bw.tma.commit()
        bw.tma.wait(until="read")


def test_a_store_stays_inside_a_view():
    x, whole = np.arange(1, 1025, dtype=np.int16).reshape(1, 8, 128), bw.zeros((8, 128), np.int16)
    write[1, 32](bw.TensorMap(whole[:5, :72], (8, 128), 128), bw.to_device(x), None)
    with pytest.raises(bw.KernelError, match="multiple of 8 elements long, not 75"):
        write[1, 32](bw.TensorMap(whole[:5, :75], (8, 128), 128), bw.to_device(x), None)
        bw.synchronize()
    expected = np.zeros((8, 128))
    expected[:5, :72] = x[0, :5, :72]
    np.testing.assert_array_equal(whole.to_host(), expected)


@pytest.mark.parametrize(
    ("operation", "dtype", "combine"),
    [
        ("add", np.float32, np.add),
        ("add", BF16, np.add),
        ("min", np.int32, np.minimum),
        ("max", np.float16, np.maximum),
        ("and", np.uint32, np.bitwise_and),
        ("or", np.uint64, np.bitwise_or),
        ("xor", np.int32, np.bitwise_xor),
        ("inc", np.uint32, lambda old, limit: np.where(old >= limit, 0, old + 1)),
        ("dec", np.uint32, lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1)),
    ],
)
def test_reduce(operation, dtype, combine):
    blocks = 1 if operation in ("inc", "dec") else 3
    x = np.random.default_rng(1).integers(0, 16, (blocks + 1, 8, 16)).astype(np.float32).astype(dtype)
    out = x[0].copy()
    expected = x[0]
    for layer in x[1:]:
        expected = combine(expected, layer)
    write[blocks, 32](bw.TensorMap(out, (8, 16), 32), x[1:], operation)
    np.testing.assert_array_equal(out, expected)


def test_multicast_fills_the_listed_blocks():
    @bw.kernel(cluster=4)
    def share(source, out):
        tile, arrived, rank = bw.shared_tile((16, 32), source.dtype, 128), bw.mbarrier(), bw.cluster.rank()
        if bw.thread_idx.x == 0:
            arrived.init(1)
            bw.fence_mbarrier_init()
        bw.cluster.sync()
        if bw.thread_idx.x == 0:
            pair, half = divmod(rank, 2)
            arrived.arrive(expect_bytes=tile.nbytes)
            bw.tma.load(tile.split(2)[half], source, (8 * rank, 0), arrived, blocks=(2 * pair, 2 * pair + 1))
        arrived.wait(0)
        drain(out[rank], tile)
        bw.cluster.sync()

    x, out = np.arange(1024, dtype=np.int32).reshape(32, 32), np.zeros((4, 16, 32), np.int32)
    share[4, 32](bw.TensorMap(x, (8, 32), 128), out)
    np.testing.assert_array_equal(out, x.reshape(2, 16, 32).repeat(2, axis=0))


def test_a_corner_off_16_bytes_fails_a_check():
    @bw.kernel
    def load(source, column):
        fetch(source, column)

    x = np.zeros(64, np.float32)
    x.flags.writeable = False  # A load must not count as a write.
    load[1, 32](bw.TensorMap(x, 16), 4)
    with pytest.raises(bw.KernelError, match="multiple of 16 bytes"):
        load[1, 32](bw.TensorMap(x, 16), 3)


@pytest.mark.parametrize(
    ("array", "box", "swizzle", "rule"),
    [
        (np.zeros((8, 64), np.float32)[:, 1:], (8, 8), None, "start at a multiple of 16 bytes"),
        (np.zeros((8, 63), np.float32), (8, 8), None, "multiples of 16 bytes"),
        (np.zeros((8, 64), np.float32)[::-1], (8, 8), None, "not negative"),
        (np.zeros((8, 64), np.float32).T, (8, 8), None, "last axis must be contiguous"),
        (np.zeros((0, 64), np.float32), (8, 8), None, "extents must be from 1"),
        (np.zeros((8, 64), np.float32), (8, 3), None, "multiple of 16 bytes"),
        (np.zeros((8, 64), np.float32), (8, 16), 128, "multiple of 128 bytes"),
        (np.zeros((8, 64), np.float32), (4, 32), 128, "multiple of 8 rows"),
        (np.zeros((8, 64), np.float32), (512, 8), None, "from 1 to 256"),
        (np.zeros((8, 64), np.float32), (8,), None, "the box as many"),
        (np.zeros((8, 64), np.float32), (8, 8.0), None, "must be integers"),
        (np.zeros((8, 64), np.float32), (8, 8), 8, "swizzle must be one of"),
        (np.zeros((2, 8, 64), np.float32), (2, 8, 64), 128, "must be flat"),
        (np.zeros((1,) * 5 + (4,), np.float32), (1,) * 5 + (4,), None, "1 to 5 axes"),
        (np.zeros(8, np.complex64), 8, None, "real numbers"),
        ([1, 2], 8, None, "must be an array"),
    ],
)
def test_the_builder_states_the_rule(array, box, swizzle, rule):
    with pytest.raises(bw.LaunchError, match=rule):
        bw.TensorMap(array, box, swizzle)


def tile(shape=(8, 32), dtype=np.float32, swizzle=128):
    return bw.shared_tile(shape, dtype, swizzle)


@pytest.mark.parametrize(
    ("kernel", "rule"),
    [
        (lambda m: bw.tma.store(m, (0, 0), tile(swizzle=64)), "swizzle, 64, must be the tensor map's, 128"),
        (lambda m: bw.tma.store(m, (0, 0), tile(dtype=np.int32)), "cannot convert"),
        (lambda m: bw.tma.store(m, (0, 0), tile((16, 32))), "must be the tensor map's box"),
        (lambda m: bw.tma.store(m, (0, 0), tile().T), "cannot transpose"),
        (lambda m: bw.tma.store(m, (0, 0), tile((8, 64))[:, 4:36]), "without gaps"),
        (lambda m: bw.tma.store(m, (0, 0), bw.shared((8, 32), np.float32)), "shared_tile"),
        (lambda m: bw.tma.store(m, 0, tile()), "2 axes"),
        (lambda m: bw.tma.store(m, (-1, 0), tile()), "from 0"),
        (lambda m: bw.tma.store(m, (0, 2), tile()), "multiple of 16 bytes"),
        (lambda m: bw.tma.store(tile(), (0, 0), tile()), "needs a tensor map"),
        (lambda m: bw.tma.reduce(m, (0, 0), tile(), "min"), "not float32"),
        (lambda m: bw.tma.load(tile(), m, (0, 0), bw.mbarrier(), blocks=3), "is no mask"),
        (lambda m: bw.tma.load(tile(), m, (0, 0), bw.mbarrier()), "before it is initialised"),
    ],
)
def test_errors_state_the_rule(kernel, rule):
    assert rule in str(refusal(kernel, bw.TensorMap(np.zeros((8, 32), np.float32), (8, 32), 128)))
