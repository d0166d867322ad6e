"""NumPy's ufuncs at the ends of each type's range."""

import ml_dtypes
import numpy as np
import pytest

import bytewarp as bw
from tests.tracer.language.oracle import fails

COMPLEX = [np.complex64, np.complex128]
ELEMENTARY = (
    "exp expm1 log log2 log10 sqrt sinh cosh tanh sin cos tan arcsin arccos arctan arcsinh arccosh arctanh sign"
)
ORDER = "less less_equal greater greater_equal maximum minimum fmax fmin"


def plane(dtype, sizes):
    parts = np.array([*sizes, *np.negative(sizes), np.nan], np.finfo(dtype).dtype)
    z = np.empty((len(parts), len(parts)), dtype)
    z.real, z.imag = parts[:, None], parts
    return z.ravel()


def pairs(values):
    return np.repeat(values, len(values)), np.tile(values, len(values))


def both(ufunc, *arguments):
    function = (lambda x: ufunc(x)) if ufunc.nin == 1 else (lambda x, y: ufunc(x, y))
    with np.errstate(all="ignore"):
        return bw.vectorize(function)(*arguments), ufunc(*arguments)


@pytest.mark.parametrize("dtype", COMPLEX)
@pytest.mark.parametrize("name", ELEMENTARY.split())
def test_complex_functions(name, dtype):
    info = np.finfo(dtype)
    overflowing = [np.log(info.max) + 0.2, np.log(info.max) * 1.2, np.sqrt(info.max) * 4, info.max, np.inf]
    z = plane(dtype, [0, info.smallest_subnormal, info.tiny, 1e-12, 1e-5, 0.5, 1, 2.5, 30, *overflowing])
    got, wanted = both(getattr(np, name), z)
    assert not np.isfinite(got[np.isnan(wanted)]).any()
    got, wanted = (each[~np.isnan(wanted)].view(info.dtype).reshape(-1, 2) for each in (got, wanted))
    finite = np.isfinite(wanted)
    np.testing.assert_array_equal(got[~finite], wanted[~finite])
    size = np.broadcast_to(np.where(finite, abs(wanted), 0).max(axis=1, keepdims=True), wanted.shape)[finite]
    np.testing.assert_array_less(abs(got[finite] - wanted[finite]), 64 * info.eps * size + info.tiny)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_hypotenuse_just_short_of_overflow(dtype):
    info = np.finfo(dtype)
    long = info.max * (1 - np.arange(4, dtype=dtype) * info.epsneg)
    short = np.array([0, info.smallest_subnormal, 1, np.sqrt(info.max), info.max * info.eps * 16, np.nan], dtype)
    x, y = np.repeat(long, len(short)), np.tile(short, len(long))
    np.testing.assert_array_equal(*both(np.hypot, np.r_[x, -y], np.r_[y, -x]))


@pytest.mark.parametrize("name", ORDER.split())
def test_a_nan_in_either_part_has_no_order(name):
    got, wanted = both(getattr(np, name), *pairs(plane(np.complex128, [1, 2.5, np.inf])))
    np.testing.assert_array_equal(got.view(np.uint8), wanted.view(np.uint8))


@pytest.mark.parametrize("dtype", COMPLEX)
def test_a_complex_power_whose_terms_overflow(dtype):
    base, exponent = np.array([-1000, -1000, 1e-30], dtype), np.array([200 + 440j, -200 - 440j, 20 + 0j], dtype)
    np.testing.assert_allclose(*both(np.power, base, exponent), rtol=8192 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.int64, np.uint64])
@pytest.mark.parametrize("ufunc", [np.gcd, np.lcm])
def test_divisors_and_multiples_wrap(ufunc, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = [0, 1, 2, 6, 100, high // 2 + 1, high - 1, high, low, low + 1, *([-1, -6, -64] if low else [])]
    np.testing.assert_array_equal(*both(ufunc, *pairs(np.array(values, dtype))))


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
def test_a_narrow_float_does_not_wrap_to_a_short_integer(dtype):
    fails(lambda x: print(np.uint16(x[0])), np.array([-1], dtype), match="does not fit uint16")
