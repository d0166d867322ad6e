"""Inputs and checks that the tensor-core tests share."""

import ml_dtypes
import numpy as np
import pytest

import bytewarp as bw

BF16, E4M3, E5M2 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2


def small_numbers(shape, dtype, seed=0):
    """Integers that every format holds exactly, so that products can be compared for equality."""
    least = 0 if np.dtype(dtype).kind == "u" else -4
    return np.random.default_rng(seed).integers(least, 5, shape).astype(np.float32).astype(dtype)


def product(a, b):
    return a.astype(np.float64) @ b.astype(np.float64)


def require_hopper(exactly=False):
    device = bw.current_device()
    if device.target == "cuda" and not (9, 0) <= device.compute_capability <= ((9, 0) if exactly else (99, 0)):
        pytest.skip("needs a Hopper GPU")


def fill(tile, source):
    """Copy a matrix to a tile, as a block."""
    for index in range(bw.thread_idx.x, source.size, bw.block_dim.x):
        row, column = divmod(index, source.shape[1])
        tile[row, column] = source[row, column]


def drain(target, tile):
    for index in range(bw.thread_idx.x, target.size, bw.block_dim.x):
        row, column = divmod(index, target.shape[1])
        target[row, column] = tile[row, column]


def refusal(function, *arguments, arch="sm_90", **options):
    with pytest.raises(bw.CompileError) as caught:
        bw.kernel(function, **options).compile(*arguments, arch=arch)
    return caught.value
