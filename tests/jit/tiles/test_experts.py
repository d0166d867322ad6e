"""Tiles that a warp or a warpgroup owns, and tiles that meet `bw.Tile` and a producer of the kernel's own."""

import numpy as np
import pytest

import bytewarp as bw
from bytewarp import tiles, tma
from tests.lowering.intrinsics.tensor.support import require_hopper

RANDOM = np.random.default_rng(0)
f32 = np.float32


@pytest.fixture(autouse=True)
def sanitized(monkeypatch):
    monkeypatch.setenv("BYTEWARP_SANITIZE", "1")


@pytest.mark.parametrize(
    ("owner", "block", "index"), [("warp", 96, bw.warp.index), ("warpgroup", 384, bw.warpgroup.index)]
)
def test_each_owner_goes_its_own_way(owner, block, index):
    @tiles.owned_by(owner)
    def reverse(x, out, turns):
        row = tiles.load(x, 150)
        for _ in range(turns):
            row = row[::-1] - row.max()
        places = [position for (position,) in row.positions()]
        tiles.store(out, row + tiles.from_values(places, 150))

    @bw.kernel(block=block)
    def kernel(x, out):
        if (row := index()) > 0:
            reverse(x[row], out[row], row)

    kernel[1, block](x := RANDOM.integers(0, 99, (3, 150)), out := np.zeros((3, 150), int))
    assert (out == [0 * x[0], x[1, ::-1] - x[1].max() + np.arange(150), x[2] - x[2].max() + np.arange(150)]).all()


@tiles.owned_by("warpgroup")
def count(out, start=0):
    tiles.store(out[start:], tiles.arange(8))


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda out: count(out, bw.warp.index()), {}, "the whole warpgroup does a tile operation"),
        (lambda out: count(out) or tiles.store(out, tiles.arange(8)), {}, "one kind of owner"),
        (lambda out: count(out), {"block": 160}, "160 threads does not divide"),
        (lambda out: count(out), {"safe": True}, "tile_owners is a raw operation"),
    ],
)
def test_a_misuse_of_owners_is_refused(function, options, message):
    with pytest.raises(bw.CompileError, match=message):
        bw.kernel(function, **{"block": 256} | options).compile(np.zeros(8))


@pytest.mark.parametrize("swizzle", [None, 32])
def test_a_shared_tile_is_a_view(swizzle):
    @bw.kernel(block=32)
    def kernel(x, out, corner):
        tile = bw.shared_tile((2, 8, 16), f32, swizzle)[1]
        tiles.store(tile, tiles.load(x, (8, 16)))
        tiles.add(tile.T, tiles.arange(16)[:, None] * tiles.full((16, 8), 100))
        tiles.store(out, tiles.load(tile[:, 2:14].T, (12, 8)))
        corner[bw.thread_idx.x] = tile[7, 9]

    kernel[1, 32](x := RANDOM.integers(0, 99, (8, 16)), out := np.zeros((12, 8)), corner := np.zeros(32))
    expected = x + 100 * np.arange(16)
    assert (out == expected[:, 2:14].T).all() and (corner == expected[7, 9]).all()


@tiles.owned_by("warpgroup")
def consume(ring, a, b, steps, out):
    total = tiles.zeros((64, 16), f32)
    for slot in range(steps):
        stage = ring.wait_until_full(slot)
        total += tiles.load(a[stage], (64, 16)) @ tiles.load(b[stage], (16, 16)).T
        if bw.warp.elect():
            ring.release(slot)
    tiles.store(out, total)


@bw.kernel(block=256)
def with_roles(a, b, out):
    left, right = bw.shared_tile((2, 64, 16), a.dtype, 32), bw.shared_tile((2, 16, 16), b.dtype, 32)
    ring, steps = tiles.Ring(2), a.shape[1] // 16
    if bw.thread_idx.x == 0:
        ring.init(4)
        bw.fence_mbarrier_init()
    bw.sync_threads()
    if bw.warpgroup.index() == 1:
        consume(ring, left, right, steps, out)
    elif bw.thread_idx.x == 0:
        for slot in range(steps):
            stage = ring.wait_until_empty(slot)
            ring.full[stage].arrive(expect_bytes=left[stage].nbytes + right[stage].nbytes)
            tma.load(left[stage], a, (0, 16 * slot), ring.full[stage])
            tma.load(right[stage], b, (0, 16 * slot), ring.full[stage])


def test_a_consumer_multiplies_the_producers_buffers_in_place():
    require_hopper(exactly=True)
    x, y = (RANDOM.integers(-4, 5, (rows, 80)).astype(np.float16) for rows in (64, 16))
    maps = [bw.TensorMap(bw.to_device(it), (len(it), 16), 32) for it in (x, y)]
    with_roles[1, 256](*maps, out := np.zeros((64, 16), f32))
    assert (out == x.astype(f32) @ y.T).all()
    ptx = with_roles.compile(*maps, out, arch="sm_90").ptx
    assert "wgmma.mma_async" in ptx and "ld.shared" not in ptx and "st.shared.b" not in ptx
