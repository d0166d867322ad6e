"""Forms of some ufuncs for kernels that stand in for NumPy's loops over whole arrays.

Those loops round complex products otherwise than scalars do. On a CPU they are also far faster than the C library, so
the commonest functions have formulas here with no call or branch.
"""

from __future__ import annotations

import decimal
import functools
import math
from typing import Any

import numpy as np

from bytewarp.tracer.library.numeric import fused
from bytewarp.tracer.semantics.formulas import like

_TANH_LIMIT = 9.1
"""The argument beyond which tanh rounds to 1 in float32."""


def _lambert(depth: int) -> tuple[tuple[float, ...], ...]:
    """Return the numerator and denominator, in powers of x², of tanh(x) / x = 1 / (1 + x² / (3 + x² / (5 + ...)))."""
    above, below = [0], [1]
    for odd in range(2 * depth - 1, 0, -2):
        above, below = below, [odd * a + b for a, b in zip([*below, 0], [0, *above, 0], strict=False)]
    return tuple(tuple(float(c) for c in np.trim_zeros(side[::-1], "f")) for side in (above, below))


_ABOVE, _BELOW = _lambert(16)
_POWERS_OF_TWO = tuple(math.log(2) ** n / math.factorial(n) for n in range(7, -1, -1))
_ROUNDER = 1.5 * 2**52
_LN2_HIGH = math.floor(math.log(2) * 2**32) / 2**32
"""The leading bits of ln 2, whose product with any exponent is exact."""
_LN2_LOW = float(decimal.Context(40).subtract(decimal.Context(40).ln(2), decimal.Decimal.from_float(_LN2_HIGH)))
_EXPONENTIAL = tuple(1 / math.factorial(n) for n in range(13, 1, -1))
"""The series of (exp(x) - 1 - x) / x²."""
_AREA = tuple(2 / odd for odd in range(21, 1, -2))
"""The series of (2 artanh(x) - 2x) / x³, in powers of x²."""
_ROOT_OF_A_HALF = int(np.float64(math.sqrt(0.5)).view(np.int64))
_SMALLEST_NORMAL = float(np.finfo(np.float64).smallest_normal)


def _polynomial(coefficients: tuple[float, ...], x: Any) -> Any:
    total = coefficients[0]
    for coefficient in coefficients[1:]:
        total = total * x + coefficient
    return total


def tanh(x: Any) -> Any:
    wide = np.clip(np.float64(x), -_TANH_LIMIT, _TANH_LIMIT)
    return np.float32(wide * _polynomial(_ABOVE, wide * wide) / _polynomial(_BELOW, wide * wide))


def exp(x: Any) -> Any:
    """Adding `_ROUNDER` leaves the nearest integer in a float64's low bits, from where it becomes an exponent."""
    twos = np.clip(np.float64(x) * math.log2(math.e), -200, 200)
    rounded = twos + _ROUNDER
    scale = ((rounded.view(np.int64) + 1023) << 52).view(np.float64)
    return np.float32(_polynomial(_POWERS_OF_TWO, twos - (rounded - _ROUNDER)) * scale)


def _split_exponential(x: Any) -> tuple[Any, Any]:
    """Return the integer k and the small p for which exp(x) is 2^k (1 + p)."""
    rounded = x * math.log2(math.e) + _ROUNDER
    twos = rounded - _ROUNDER
    rest = x - twos * _LN2_HIGH - twos * _LN2_LOW
    return rounded.view(np.int64) << 32 >> 32, rest + rest * rest * _polynomial(_EXPONENTIAL, rest)


def _power_of_two(exponent: Any) -> Any:
    return ((exponent + 1023) << 52).view(np.float64)


def wide_exp(x: Any) -> Any:
    """The power of two comes in two factors, so that the result can overflow or be subnormal."""
    twos, excess = _split_exponential(np.where(x < -750, -750.0, np.where(x > 750, 750.0, x)))
    return (1 + excess) * _power_of_two(twos >> 1) * _power_of_two(twos - (twos >> 1))


def wide_tanh(x: Any) -> Any:
    twos, excess = _split_exponential(np.where(abs(x) > 20, 40.0, 2 * abs(x)))
    growth = _power_of_two(twos) * excess + (_power_of_two(twos) - 1)
    return np.copysign(growth / (growth + 2), x)


def wide_log(x: Any) -> Any:
    """With x = 2^k (1 + f) and s = f / (2 + f), log(1 + f) is 2 artanh(s), and 2s is f - fs."""
    subnormal = x < _SMALLEST_NORMAL
    bits = np.where(subnormal, x * 2.0**54, x).view(np.int64)
    exponent = (bits - _ROOT_OF_A_HALF) >> 52
    f = (bits - (exponent << 52)).view(np.float64) - 1
    twos, s = np.float64(np.int32(exponent)) - np.where(subnormal, 54.0, 0.0), f / (2 + f)
    result = twos * _LN2_HIGH + (f - (s * (f - s * s * _polynomial(_AREA, s * s)) - twos * _LN2_LOW))
    return np.where(x > 0, np.where(x < np.inf, result, x), np.where(x == 0, -np.inf, np.nan))


def log(x: Any) -> Any:
    return np.float32(wide_log(np.float64(x)))


def magnitude(z: Any) -> Any:
    x, y = abs(z.real), abs(z.imag)
    larger, smaller = np.where(x > y, x, y), np.where(x > y, y, x)
    ratio = np.where(larger == 0, smaller, smaller / larger)
    return np.where((x == np.inf) | (y == np.inf), np.inf, larger * np.sqrt(1 + ratio * ratio))


def fused_product(z: Any, w: Any) -> Any:
    """Multiply as NumPy's vector loops do, which round only the products of the left factor's imaginary part."""
    return like(z, fused(z.real, w.real, -(z.imag * w.imag)), fused(z.real, w.imag, z.imag * w.real))


def fused_square(z: Any) -> Any:
    return fused_product(z, z)


@functools.cache
def _numpy_fuses(dtype: np.dtype[Any]) -> bool:
    """Say whether NumPy's product is fused on this machine. If so, this square's real part is a rounding error."""
    z = np.full(64, 0.1 + 0.1j, dtype)
    return bool((z * z.copy()).real[0])


_ON_CPU: dict[Any, dict[str, Any]] = {
    np.exp: {"f": exp, "d": wide_exp}, np.log: {"f": log, "d": wide_log}, np.tanh: {"f": tanh, "d": wide_tanh},
    np.absolute: {"F": magnitude, "D": magnitude},
}  # fmt: skip


def _root(x: Any) -> Any:
    """A fractional power takes -0 and -inf as positive, and `sqrt` does not."""
    return abs(np.sqrt(np.where(x == -np.inf, -x, x)))


_POWERS: dict[float, Any] = {
    1: lambda x: x, 2: lambda x: x * x, 3: lambda x: x * x * x, 4: lambda x: np.square(x * x), -1: np.reciprocal,
    -2: lambda x: 1 / (x * x), 0.5: np.sqrt, -0.5: lambda x: 1 / _root(x), 1.5: lambda x: abs(x) * _root(x),
    -1.5: lambda x: 1 / (abs(x) * _root(x)),
}  # fmt: skip


def power_loop(dtype: np.dtype[Any], exponent: Any) -> tuple[Any, int] | None:
    """Return a function of the base alone and its cost, if there is one for this exponent."""
    is_known = exponent in _POWERS and not isinstance(exponent, (complex, np.complexfloating))
    if is_known and (exponent in (1, 2) or (dtype.kind == "f" and dtype.itemsize > 2)):
        return _POWERS[exponent], 1 if exponent in (1, 2, 3, 4) else 8
    return None


def truncate(x: Any, kind: Any, wide: Any) -> Any:
    """Convert to an integer as x86 does, and so NumPy: what does not fit becomes the lowest one."""
    if kind is np.uint64 and x >= 0:
        return kind(x)
    return kind(wide(x) if abs(np.float64(x)) < -float(np.iinfo(wide).min) else wide(np.iinfo(wide).min))


def array_loop(ufunc: np.ufunc, dtype: np.dtype[Any], on_cpu: bool) -> Any:
    """Return what to call for each element of a ufunc's loop in this dtype, which may be the ufunc itself."""
    if dtype.kind == "c" and ufunc in (np.multiply, np.square) and _numpy_fuses(dtype):
        return fused_product if ufunc is np.multiply else fused_square
    return _ON_CPU.get(ufunc, {}).get(dtype.char, ufunc) if on_cpu else ufunc
