import numpy as np
import pytest

import bytewarp as bw
from bytewarp import wgmma
from tests.lowering.intrinsics.tensor.support import (
    BF16,
    E4M3,
    E5M2,
    fill,
    product,
    refusal,
    require_hopper,
    small_numbers,
)


@pytest.fixture(autouse=True)
def hopper():
    require_hopper(exactly=True)


def staged(matrix, shape, swizzle, transposed):
    stored = bw.shared_tile(shape[::-1] if transposed else shape, matrix.dtype, swizzle)
    tile = stored.T if transposed else stored
    fill(tile, matrix)
    return tile


@bw.kernel
def multiply(a, b, c, n: bw.Const, k: bw.Const, swizzle: bw.Const, a_layout: bw.Const, b_layout: bw.Const):
    """c += a @ b. A layout names the contiguous axis, or is "registers"."""
    left, right = staged(a, (64, k), swizzle, a_layout == "m"), staged(b, (k, n), swizzle, b_layout == "k")
    bw.tma.fence()
    bw.sync_threads()
    if a_layout == "registers":
        (warp, lane), half = divmod(bw.thread_idx.x, 32), 16 // a.itemsize
        row, column = 16 * warp + lane % 16, lane // 16 * half
        parts = [bw.load_matrix(left, (row, start + column)) for start in bw.unroll(0, k, 2 * half)]
        left = sum(parts[1:], parts[0])
    total = wgmma.Accumulator(n, c.dtype)
    total.values = [c[place] for place in total.positions()]
    wgmma.fence(total)
    wgmma.multiply(total, left, right)
    wgmma.commit()
    wgmma.wait(0, total)
    for place, value in zip(total.positions(), total.values, strict=True):
        c[place] = value


def check(a_dtype, b_dtype, n, k, swizzle, a_layout="k", b_layout="k"):
    a, b = small_numbers((64, k), a_dtype, 1), small_numbers((k, n), b_dtype, 2)
    c = small_numbers((64, n), np.int32 if np.dtype(a_dtype).kind in "iu" else np.float32, 3)
    expected = product(a, b) + c
    multiply[1, 128](a, b, c, n, k, swizzle, a_layout, b_layout)
    np.testing.assert_array_equal(c, expected)


@pytest.mark.parametrize("swizzle", [16, 32, 64, 128])
@pytest.mark.parametrize("layouts", ["kn", "mk"])
def test_each_swizzle_and_layout(swizzle, layouts):
    wide = max(swizzle, 32)  # Two panels or more.
    check(BF16, BF16, wide if layouts == "kn" else 16, wide, swizzle, *layouts)


@pytest.mark.parametrize("a_layout", ["k", "registers"])
@pytest.mark.parametrize("dtypes", [(np.float16,) * 2, (np.float32,) * 2, (E4M3, E5M2), (np.int8, np.uint8)], ids=str)
def test_each_format(dtypes, a_layout):
    check(*dtypes, 24, 64 // np.dtype(dtypes[0]).itemsize, 64, a_layout)


@pytest.mark.gpu
@pytest.mark.parametrize("n", range(8, 257, 8))
def test_each_width(n):
    dtype = (np.float16, BF16, np.float32, E4M3)[n // 8 % 4]
    check(dtype, dtype, n, 32, 32)


def test_slices_groups_and_overwriting():
    @bw.kernel(boundscheck=False)
    def halves(a, b, c):
        left, right = staged(a, (128, 64), 128, False), staged(b, (64, 32), 128, True)
        bw.tma.fence()
        bw.sync_threads()
        group = bw.warpgroup.index()
        own, totals = left.split(2)[group], (wgmma.Accumulator(16), wgmma.Accumulator(16))
        for turn in range(len(c)):
            wgmma.fence(*totals)
            for half, total in enumerate(totals):
                wgmma.multiply(total, own[:, 16:48], right[32:, 16 * half : 16 * half + 16], accumulate=turn != 2)
                wgmma.commit()
            for half, total in enumerate(totals):
                wgmma.wait(1 - half, total)
                for (row, column), value in zip(total.positions(), total.values, strict=True):
                    c[turn, 64 * group + row, 16 * half + column] = value

    a, b, c = small_numbers((128, 64), BF16, 1), small_numbers((64, 32), BF16, 2), np.zeros((4, 128, 32), np.float32)
    halves[1, 256](a, b, c)
    np.testing.assert_array_equal(c, np.multiply.outer([1, 2, 1, 2], product(a[:, 16:48], b[32:])))


def tile(rows, columns, dtype=BF16, swizzle=32):
    return bw.shared_tile((rows, columns), dtype, swizzle)


def started():
    total = wgmma.Accumulator(16)
    wgmma.fence(total)
    wgmma.multiply(total, tile(64, 16), tile(16, 16))
    return total


def not_awaited(x):
    total = started()
    wgmma.commit()
    x[0] = total.values[0]


def not_committed(x):
    total = started()
    wgmma.wait(0, total)
    x[0] = total.values[0]


def still_pending(x):
    total = started()
    wgmma.commit()
    wgmma.wait(1, total)
    x[0] = total.values[0]


def awaited_on_one_path(x):
    total = started()
    wgmma.commit()
    if x[1] > 0:
        wgmma.wait(0, total)
    x[0] = total.values[0]


def from_the_last_turn(x):
    total = wgmma.Accumulator(16)
    for _ in range(len(x)):
        x[0] = total.values[0]
        wgmma.multiply(total, tile(64, 16), tile(16, 16))
        wgmma.commit()


@pytest.mark.parametrize("kernel", [not_awaited, not_committed, still_pending, awaited_on_one_path, from_the_last_turn])
@pytest.mark.parametrize("arch", ["sm_90", "cpu"])
def test_reading_an_accumulator_in_flight(kernel, arch):
    error = refusal(kernel, np.zeros(2, np.float32), arch=arch)
    assert "still in flight" in error.cause and "x[0] = total.values[0]" in error.location.render()
    assert "wgmma.multiply(" in str(error)


def test_overwriting_an_accumulator_in_flight():
    def kernel():
        started().values = (0,) * 8

    error = refusal(kernel)
    assert "still in flight" in error.cause and ".values = (0,) * 8" in error.location.render()


def start(a, b, n=16, dtype=np.float32):
    wgmma.multiply(wgmma.Accumulator(n, dtype), a, b)


@pytest.mark.parametrize(
    ("kernel", "rule"),
    [
        (lambda: wgmma.Accumulator(12), "8, 16, ..., 256"),
        (lambda: wgmma.Accumulator(40, np.int32), "int32 accumulator"),
        (lambda: wgmma.Accumulator(8, np.float64), "float32 or int32"),
        (lambda: start(tile(64, 16, swizzle=None), tile(16, 16)), "no swizzle"),
        (lambda: start(tile(32, 16), tile(16, 16)), "32 x 16 and 16 x 16"),
        (lambda: start(tile(64, 16), tile(32, 16), 32), "b.T"),
        (lambda: start(tile(64, 16), tile(16, 16, np.float16)), "bfloat16 by float16"),
        (lambda: start(tile(64, 16), tile(16, 16), dtype=np.int32), "accumulator of float32"),
        (lambda: start(tile(64, 8, np.float32), tile(8, 16, np.float32)), "K must be the contiguous axis"),
        (lambda: start(tile(64, 16)[:, :8], tile(8, 16)), "multiple of 16"),
        (lambda: start(tile(64, 32)[:, 8:24], tile(16, 16)), "start at a multiple of 32 bytes"),
        (lambda: bw.warpgroup.claim_registers(100), "24, 32, ..., 256"),
    ],
)
def test_errors_state_the_rule(kernel, rule):
    assert rule in str(refusal(kernel))


@pytest.mark.parametrize("arch", ["sm_80", "sm_100"])
def test_only_hopper_has_it(arch):
    assert f"needs sm_90a, compiling for {arch}" in refusal(lambda: wgmma.commit(), arch=arch).cause
