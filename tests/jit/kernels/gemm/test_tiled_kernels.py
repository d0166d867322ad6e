"""The register-tiled and mma.sync kernels, called directly so that every target runs them with each tiling."""

import numpy as np
import pytest

import bytewarp as bw
from bytewarp.kernels.gemm import ampere, simt, tiles
from tests.jit.kernels.gemm.products import BFLOAT16, assert_product, random

LARGE, SMALL = ampere.TILINGS
LARGE_DOUBLE, SMALL_DOUBLE = ampere.DOUBLE_TILINGS


def aligned(matrices, transposed):
    """Put a batch on the device with its lines aligned, and NaN between them."""
    lines = matrices.mT if transposed else matrices
    length = lines.shape[2]
    padded = np.full((*lines.shape[:2], length + 8 - length % 8), np.nan, lines.dtype)
    padded[:, :, :length] = lines
    array = bw.to_device(padded)[:, :, :length]
    return array.transpose(0, 2, 1) if transposed else array


def check(kernel, tiling, dtype, shape, transposed, epilogue=None, expected=np.positive):
    batches, rows, depth, columns = shape
    a, b = random((batches, rows, depth), dtype), random((batches, depth, columns), dtype)
    out = aligned(np.full((batches, rows, columns), np.nan, dtype), False)
    arrays = aligned(a, transposed[0]), aligned(b, transposed[1]), out
    kernel.plan(*arrays, tiling)(*arrays, tiles.checked_epilogue(epilogue), out.stream)
    assert_product(out.to_host(), a, b, expected)


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("dtype", "transposed", "odd"),
    [
        (np.float32, (False, False), 0),
        on_gpu(np.float32, (True, True), 0),
        on_gpu(np.float32, (True, False), 1),
        on_gpu(np.float32, (False, True), 1),
        on_gpu(np.float16, (False, True), 0),
        on_gpu(np.float64, (True, False), 0),
        on_gpu(np.float64, (False, True), 1),
    ],
)
def test_large_register_tiles(dtype, transposed, odd):
    tiling, *_ = simt.TILINGS[8 if dtype is np.float64 else 4]
    for depth in (4, 16, 44):
        check(simt, tiling, dtype, (2, 132 + odd, depth + odd, 260 + odd), transposed)


@pytest.mark.parametrize("tiling", [*[*simt.TILINGS[4]][1:], simt.FEW_ROWS], ids=["medium", "small", "few rows"])
@pytest.mark.parametrize(
    ("transposed", "odd"),
    [((False, False), 0), on_gpu((True, True), 0), on_gpu((True, False), 1), on_gpu((False, True), 1)],
)
def test_smaller_register_tiles(tiling, transposed, odd):
    for depth in (4, 32, 44):
        check(simt, tiling, np.float32, (2, 68 + odd, depth + odd, 132 + odd), transposed)


@pytest.mark.parametrize(
    ("tiling", "dtype", "transposed", "odd"),
    [
        (SMALL, np.float16, (False, False), 1),
        on_gpu(SMALL, BFLOAT16, (True, True), 0),
        on_gpu(LARGE, BFLOAT16, (False, False), 0),
        on_gpu(LARGE, np.float16, (False, True), 1),
        on_gpu(LARGE, BFLOAT16, (True, False), 1),
        on_gpu(LARGE, np.float16, (True, True), 0),
        (SMALL_DOUBLE, np.float64, (True, True), 1),
        (LARGE_DOUBLE, np.float64, (False, False), 0),
        (*ampere.COMPLEX_TILINGS, np.complex128, (False, True), 1),
        on_gpu(*ampere.COMPLEX_TILINGS, np.complex128, (True, False), 0),
        on_gpu(LARGE_DOUBLE, np.float64, (False, True), 1),
        on_gpu(LARGE_DOUBLE, np.float64, (True, False), 1),
    ],
)
def test_tensor_core_tiles(tiling, dtype, transposed, odd):
    for depth in (8, 168):
        check(ampere, tiling, dtype, (2, tiling.rows + 8 + odd, depth + odd, tiling.columns + 24 + odd), transposed)


@pytest.mark.parametrize("tiling", [SMALL_DOUBLE, on_gpu(LARGE_DOUBLE)])
def test_float64_tensor_core_tiles_take_any_strides(tiling):
    a, b = random((1, 70, 75), np.float64), random((1, 25, 133), np.float64)
    arrays = bw.to_device(a)[:, ::-1, ::3], bw.to_device(b)[:, :, 1:], bw.empty((1, 70, 133), np.float64)[:, :, 1:]
    ampere.plan(*arrays, tiling)(*arrays, lambda total, row, column: total + row, arrays[2].stream)
    assert_product(arrays[2].to_host(), a[:, ::-1, ::3], b[:, :, 1:], lambda product: product + np.arange(70)[:, None])


@pytest.mark.gpu
def test_tensor_core_tiles_with_an_epilogue():
    across, down = random(75), random(70)
    check(
        ampere,
        SMALL,
        np.float16,
        (1, 70, 40, 75),
        (False, True),
        lambda total, row, column: total + (across[column] + down[row]),
        lambda product: product + (across + down[:, None]),
    )


def test_tiles_are_dealt_out_once_each_across_bands():
    check(simt, [*simt.TILINGS[4]][-1], np.float32, (2, 64 * 9 + 4, 4, 132), (False, False))
