"""The error function's relatives and the normal distribution, in device Python, on float64."""

from __future__ import annotations

import math
from math import erfc, exp, inf, log, log1p, pi, sqrt
from typing import Any

from bytewarp.tracer.library.numeric import fused
from bytewarp.tracer.library.special import fits
from bytewarp.tracer.library.special.polynomial import horner

_ERFCX_SERIES = tuple(float((-1) ** n * math.prod(range(1, 2 * n, 2))) for n in reversed(range(8)))
"""The asymptotic series of `sqrt(pi) x erfcx(x)`, in `1 / (2 x^2)`."""


def erfcx(x: Any) -> Any:
    if x > 25:
        return horner(_ERFCX_SERIES, 0.5 / (x * x)) / sqrt(pi) / x
    square = x * x
    # What rounding took from the square would be a large error in its exponential.
    return inf if x < -27 else exp(square) * (1 + fused(x, x, -square)) * erfc(x)


def _erfinv_ratio(w: Any) -> Any:
    """Return `erfinv(y) / y`, given `w = -log(1 - y^2)`."""
    if w < 6.25:
        return fits.ERFINV_MIDDLE(w)
    if w < 16:
        return fits.ERFINV_TAIL(sqrt(w))
    return w if w == inf else fits.ERFINV_FAR(log(w)) * sqrt(w)


def erfinv(y: Any) -> Any:
    return y * _erfinv_ratio(-log((1 - y) * (1 + y)))


def erfcinv(q: Any) -> Any:
    return (1 - q) * _erfinv_ratio(-log(q * (2 - q)))


def ndtr(x: Any) -> Any:
    """It also works on float32."""
    return erfc(x * -sqrt(0.5)) / 2


def ndtri(p: Any) -> Any:
    return (2 * p - 1) * sqrt(2) * _erfinv_ratio(-log(4 * p * (1 - p)))


def log_ndtr(x: Any) -> Any:
    return log(erfcx(x * -sqrt(0.5)) / 2) - x / 2 * x if x < -1 else log1p(-ndtr(-x))
