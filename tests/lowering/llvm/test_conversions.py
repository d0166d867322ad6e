"""Conversions are exact, and the same on every target."""

import ml_dtypes
import numpy as np
import pytest

import bytewarp as bw

NARROW = [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]


@bw.kernel
def convert(x, out, dtype):
    i = bw.global_id()
    if i < len(x):
        out[i] = dtype(x[i])


def converted(x, dtype, kernel=convert):
    out = np.zeros(len(x), dtype)
    kernel.over(len(x))(x, out, dtype)
    return out


def every(dtype):
    size = np.dtype(dtype).itemsize
    return np.arange(256**size).astype(f"u{size}").view(dtype)


def assert_same(x, dtype):
    with np.errstate(all="ignore"):
        got, expected = converted(x, dtype), x.astype(dtype)
        numbers = ~np.isnan(expected.astype(np.float32))
        np.testing.assert_array_equal(~np.isnan(got.astype(np.float32)), numbers)
    bits = f"u{got.itemsize}"
    np.testing.assert_array_equal(got.view(bits)[numbers], expected.view(bits)[numbers])


@pytest.mark.parametrize("dtype", NARROW)
def test_every_narrow_float_widens(dtype):
    assert_same(every(dtype), np.float32)


@pytest.mark.parametrize(("source", "dtype"), [*((np.float32, dtype) for dtype in NARROW), (np.float64, np.float16)])
def test_rounding_at_and_around_every_tie(source, dtype):
    with np.errstate(all="ignore"):
        values = every(dtype).astype(np.float64)
        values = np.unique(values[np.isfinite(values)])
        beyond = 2 * values[-1] - values[-2]
        values = np.concatenate([[-beyond], values, [beyond]])
        ties = ((values[1:] + values[:-1]) / 2).astype(source)
        special = [0.0, -0.0, np.inf, -np.inf, np.nan, np.finfo(source).max, np.finfo(source).smallest_subnormal]
        near = [np.nextafter(ties, source(side)) for side in (np.inf, -np.inf)]
        x = np.concatenate([values, ties, *near, special]).astype(source)
    assert_same(x, dtype)


@pytest.mark.parametrize("source", [np.float32, np.float64])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.int32, np.uint32, np.int64, np.uint64])
def test_unchecked_floats_saturate_to_integers(source, dtype):
    x = np.array([0.9, -0.9, 100.7, -100.7, 300, -300, 7e4, 3e9, -3e9, 1e19, 1e30, -1e30, np.nan], source)
    limits = np.iinfo(dtype)
    expected = [0 if np.isnan(value) else min(max(int(value), limits.min), limits.max) for value in x]
    assert converted(x, dtype, bw.kernel(convert.__wrapped__, boundscheck=False)).tolist() == expected
