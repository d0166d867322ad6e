"""Bessel functions of orders 0 and 1, in device Python, on float64."""

from __future__ import annotations

from math import copysign, cos, exp, factorial, log, pi, sin, sqrt
from typing import Any

from bytewarp.tracer.library.special import fits
from bytewarp.tracer.library.special.polynomial import horner

_I0_SERIES, _I1_SERIES = (
    tuple(1 / (factorial(n) * factorial(n + order)) for n in reversed(range(23))) for order in (0, 1)
)
"""The power series, in `x^2 / 4`. They have full precision up to 8."""


def _hankel(order: int, x: Any) -> tuple[Any, Any]:
    """Return J and Y for x above 5. The phase is not formed, since rounding would spoil it for a large x."""
    z, s, c = 1 / (x * x), sin(x), cos(x)
    p, q = (fits.P1(z), fits.Q1(z) / x) if order else (fits.P0(z), fits.Q0(z) / x)
    cosine, sine = (s - c, -s - c) if order else (s + c, s - c)
    scale = 1 / sqrt(pi) / sqrt(x)
    return scale * (p * cosine - q * sine), scale * (p * sine + q * cosine)


def j0(x: Any) -> Any:
    if abs(x) < 1e-4:
        return 1 - x * x / 4
    return fits.J0(x * x) if abs(x) <= 5 else _hankel(0, abs(x))[0]


def j1(x: Any) -> Any:
    return x * fits.J1(x * x) if abs(x) <= 5 else copysign(1, x) * _hankel(1, abs(x))[0]


def y0(x: Any) -> Any:
    return fits.Y0(x * x) + 2 / pi * log(x) * fits.J0(x * x) if x <= 5 else _hankel(0, x)[1]


def y1(x: Any) -> Any:
    if x == 0:
        return log(x)
    return x * fits.Y1(x * x) + 2 / pi * (log(x) * x * fits.J1(x * x) - 1 / x) if x <= 5 else _hankel(1, x)[1]


def _near_i0(x: Any) -> Any:
    return horner(_I0_SERIES, x * x / 4)


def _near_i1(x: Any) -> Any:
    return x / 2 * horner(_I1_SERIES, x * x / 4)


def i0e(x: Any) -> Any:
    size = abs(x)
    return _near_i0(x) * exp(-size) if size <= 8 else fits.I0_FAR(1 / size) / sqrt(size)


def i1e(x: Any) -> Any:
    size = abs(x)
    return _near_i1(x) * exp(-size) if size <= 8 else copysign(fits.I1_FAR(1 / size) / sqrt(size), x)


def i0(x: Any) -> Any:
    return _near_i0(x) if abs(x) <= 8 else i0e(x) * exp(abs(x))


def i1(x: Any) -> Any:
    return _near_i1(x) if abs(x) <= 8 else i1e(x) * exp(abs(x))


def _near_k0(x: Any) -> Any:
    return fits.K0(x * x) - log(x) * _near_i0(x)


def _near_k1(x: Any) -> Any:
    return -log(x) if x == 0 else fits.K1(x * x) / x + log(x) * _near_i1(x)


def k0e(x: Any) -> Any:
    return _near_k0(x) * exp(x) if x <= 2 else fits.K0_FAR(1 / x) / sqrt(x)


def k1e(x: Any) -> Any:
    return _near_k1(x) * exp(x) if x <= 2 else fits.K1_FAR(1 / x) / sqrt(x)


def k0(x: Any) -> Any:
    return _near_k0(x) if x <= 2 else k0e(x) * exp(-x)


def k1(x: Any) -> Any:
    return _near_k1(x) if x <= 2 else k1e(x) * exp(-x)
