"""Streams that are fetched ahead and products that are awaited late, against NumPy and under the sanitizer."""

import re

import numpy as np
import pytest

import bytewarp as bw
from bytewarp import tiles
from bytewarp.lowering.backends import toolkit

RANDOM = np.random.default_rng(0)
f32 = np.float32


@pytest.fixture(autouse=True)
def sanitized(monkeypatch):
    monkeypatch.setenv("BYTEWARP_SANITIZE", "1")


def operand(*shape, dtype=np.float16):
    host = RANDOM.integers(-2, 3, shape).astype(dtype)
    return bw.to_device(host), host.astype(f32)


def padded(x, *shape):
    return np.pad(x, [(0, wanted - extent) for wanted, extent in zip(shape, x.shape, strict=True)])


def waits(ptx):
    return [int(count) for count in re.findall(r"wgmma.wait_group.sync.aligned (\d)", ptx)]


@bw.kernel(block=128)
def boxes(a, b, out, bounds):
    """It opens its streams again for each row of `bounds`, and they may differ in length."""
    for turn, (layer, top, bottom, start, stop, depth) in enumerate(bounds):
        total = tiles.zeros((64, 16), f32)
        rows = tiles.stream(a[top:bottom, layer, 8 * start : stop], (64, 16), axis=1)
        for left, right in zip(rows, tiles.stream(b[:depth], (16, 16), stages=2), strict=False):
            total += left @ right
        tiles.store(out[turn], total)


def test_a_view_may_end_anywhere_in_its_array():
    (a, x), (b, y), out = operand(70, 2, 104), operand(16, 120), np.zeros((7, 64, 16), f32)
    whole, short_a, short_b = (1, 0, 70, 0, 104, 120), (0, 3, 70, 1, 41, 120), (1, 10, 70, 0, 104, 20)
    few_rows, no_rows, no_steps = (0, 2, 30, 0, 104, 120), (0, 70, 70, 0, 48, 48), (0, 0, 70, 13, 104, 120)
    bounds = np.array([whole, short_a, short_b, no_steps, few_rows, no_rows, whole], np.int32)
    boxes[1, 128](a, b.T, out, bounds)
    for got, (layer, top, bottom, start, stop, depth) in zip(out, bounds, strict=True):
        left, right = x[top:bottom, layer, 8 * start : stop][:64], y.T[:depth]
        assert (got == padded(left, 64, 120) @ padded(right, 120, 16)).all()
    ptx = boxes.compile(a, b.T, out, bounds, arch="sm_90").ptx
    assert "cp.async.bulk.tensor.3d" in ptx and "cp.async.bulk.tensor.2d" in ptx and 1 in waits(ptx)


def overlapped(q, k, v, bias, order, out, limit, rows: bw.Const):
    """The loop of FlashAttention-3, in which two products are in flight."""
    query, total = tiles.load(q, (rows, 16)), tiles.zeros((rows, 16), f32)
    keys, values = tiles.stream(k, (16, 16), order=order), tiles.stream(v, (16, 16), order=order, stages=2)
    p = (query @ next(keys).T % 3).astype(q.dtype)
    for step, (key, shift) in enumerate(zip(keys, tiles.stream(bias, 16, order=order[1:]), strict=False)):
        if step == limit:
            break
        scores = query @ key.T
        total += p @ next(values)
        if step % 2:
            scores += shift
        p = (scores % 3).astype(q.dtype)
        total *= -1
    tiles.store(out, total + p @ next(values))


@pytest.mark.parametrize(("block", "rows", "copy"), [(256, 128, "cp.async.bulk.tensor"), (32, 16, "cp.async.cg")])
def test_a_stream_takes_its_tiles_in_any_order_and_from_several_places(block, rows, copy):
    (q, x), (k, y), (v, z), (bias, shifts) = operand(rows - 3, 16), operand(75, 16), operand(75, 16), operand(80)
    kernel, order = bw.kernel(overlapped, block=block), np.array([4, 0, 0, 3, 1, 2, 4], np.int16)
    y, z, shifts = padded(y, 80, 16).reshape(5, 16, 16), padded(z, 80, 16).reshape(5, 16, 16), shifts.reshape(5, 16)
    for limit in (9, 2):
        kernel[1, block](q, k, v, bias, order, out := np.zeros(x.shape, f32), limit, rows)
        taken = order[: limit + 1]
        expected = sum(
            (-1) ** (len(taken) - 1 - step) * ((x @ y[n].T + shifts[n] * (step > 0 and step % 2 == 0)) % 3 @ z[n])
            for step, n in enumerate(taken)
        )
        assert (out == expected).all()
    ptx = kernel.compile(q, k, v, bias, order, out, 9, rows, arch="sm_90").ptx
    assert copy in ptx and (1 in waits(ptx)) == (block == 256)
    order[5] = 5
    with pytest.raises(bw.KernelError, match="tile 5 is out of bounds for a stream of 5"):
        kernel[1, block](q, k, v, bias, order, out, 9, rows)
        bw.synchronize()


def test_a_stage_is_released_on_every_path_and_a_failure_ends_all_warps():
    @bw.kernel(block=128)
    def kernel(a, marks, out):
        total, left = tiles.zeros((64, 16), f32), tiles.load(a, (64, 16))
        for step, right in enumerate(tiles.stream(a, (16, 16), stages=2)):
            total += left @ right
            if step % 2 or right.max() > bw.thread_idx.x:
                marks[bw.thread_idx.x] += 1
        tiles.store(out, total)

    (a, x), marks, out = operand(96, 16), np.zeros(128), np.zeros((64, 16), f32)
    kernel[1, 128](a, marks, out)
    assert (out == x[:64] @ x.reshape(6, 16, 16).sum(0)).all() and marks.tolist() == [6, 6, *[3] * 126]
    with pytest.raises(bw.KernelError, match="out of bounds"):
        kernel[1, 128](a, marks[:96], out)
        bw.synchronize()


@pytest.mark.skipif(toolkit.find_ptxas() is None, reason="needs ptxas")
@pytest.mark.parametrize("arch", ["sm_75", "sm_90a", "sm_120"])
def test_overlapped_products_assemble_and_are_not_serialised(arch):
    arrays = [operand(128, 16)[0] for _ in range(3)]
    arguments = *arrays, operand(80)[0], np.zeros(4, np.int32), np.zeros((128, 16), f32), 9, 128
    ptx = bw.kernel(overlapped, block=256).compile(*arguments, arch=arch).ptx
    report = toolkit.assemble(ptx, arch)[1]
    assert "Used" in report and "wgmma" not in report and "warpgroup" not in report


@pytest.mark.parametrize("moved", [False, True])
def test_code_after_a_break_waits_for_the_loop(moved):
    """The exit is listed before the rest of the body, whose stores and scratch memory it must still wait for."""

    @bw.kernel(block=64)
    def kernel(x, out, steps):
        step, tile = 0, tiles.arange(128)
        while True:
            if step == steps:
                break
            step += 1
            tile = tile[::-1] + 1 if moved else tile + 1
            tiles.store(x, tile)
        tiles.store(out, tile[::-1] if moved else tiles.load(x[::-1], 128))

    x, out = np.zeros((2, 128), np.int64)
    kernel[1, 64](x, out, 2)
    assert out.tolist() == list(range(129, 1, -1))


@pytest.mark.parametrize(("shape", "picks", "count"), [((1, 500), False, 1), ((5, 70), False, 1), ((5, 70), True, 0)])
def test_a_loop_prefetches_its_next_tile_if_arithmetic_finds_it(shape, picks, count):
    @bw.kernel(block=32)
    def sums(x, chosen, out):
        total = tiles.zeros(shape, f32)
        for step in range(1, len(x), 2):
            total += tiles.load(x[chosen[step] if picks else step], shape)
        tiles.store(out, total)

    (x, host), chosen, out = operand(6, shape[0], shape[1] - 2, dtype=f32), np.arange(6), np.empty(shape, f32)
    sums[1, 32](x, chosen, out)
    assert (out == padded(host[1::2].sum(0), *shape)).all()
    assert min(sums.compile(x, chosen, out, arch="sm_90").ptx.count("prefetch.global.L2"), 1) == count
