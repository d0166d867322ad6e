"""Device functions with no call or branch, for ufuncs where the C library is far slower than NumPy's loops."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

_TANH_LIMIT = 9.1
"""From here on, tanh rounds to 1 in float32."""


def _lambert(depth: int) -> tuple[tuple[float, ...], ...]:
    """Return the numerator and denominator, in powers of x², of tanh(x) / x = 1 / (1 + x² / (3 + x² / (5 + ...)))."""
    above, below = [0], [1]
    for odd in range(2 * depth - 1, 0, -2):
        above, below = below, [odd * a + b for a, b in zip([*below, 0], [0, *above, 0], strict=False)]
    return tuple(tuple(float(c) for c in np.trim_zeros(side[::-1], "f")) for side in (above, below))


_ABOVE, _BELOW = _lambert(16)
_POWERS_OF_TWO = tuple(math.log(2) ** n / math.factorial(n) for n in range(7, -1, -1))
_ROUNDER = 1.5 * 2**52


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


def magnitude(z: Any) -> Any:
    x, y = abs(z.real), abs(z.imag)
    larger, smaller = np.where(x > y, x, y), np.where(x > y, y, x)
    ratio = np.where(larger == 0, smaller, smaller / larger)
    return np.where((x == np.inf) | (y == np.inf), np.inf, larger * np.sqrt(1 + ratio * ratio))


FORMULAS: dict[tuple[Any, Any], Any] = {
    (np.exp, np.dtype(np.float32)): exp,
    (np.tanh, np.dtype(np.float32)): tanh,
    (np.absolute, np.dtype(np.complex64)): magnitude,
    (np.absolute, np.dtype(np.complex128)): magnitude,
}
