"""Corrects estimates of math functions, so that a result which the float type can hold is found exactly.

Each function takes an estimate that is within a few units in the last place, and then the arguments. All rely on
arithmetic that rounds as written.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from bytewarp.tracer.library.numeric import fused
from bytewarp.tracer.semantics.formulas import c_math, like

_MAX_ROOT, _MAX_EXPONENT = 1024, 1074
"""No other root or power of a float64 is exact, apart from those of 0 and 1."""


def power(estimate: Any, base: Any, exponent: Any) -> Any:
    """Take square roots until the exponent is whole, then multiply. The first inexact step leaves the estimate."""
    count = abs(exponent)
    if not (count <= _MAX_EXPONENT and _is_whole(count * _MAX_ROOT)):
        return estimate
    while not _is_whole(count):
        root = c_math("sqrt", base)
        if base == 0 or fused(root, root, -base) != 0:
            return estimate
        base, count = root, count * 2
    result, bits = like(base, 1), np.int32(count)
    while bits:
        if bits & 1:
            product = result * base
            if fused(result, base, -product) != 0:
                return estimate
            result = product
        bits >>= 1
        square = base * base
        if bits and fused(base, base, -square) != 0:
            return estimate
        base = square
    return 1 / result if exponent < 0 else result


def _is_whole(x: Any) -> Any:
    return c_math("rint", x) == x


def exp2(estimate: Any, x: Any) -> Any:
    """The GPU squares `exp2(x / 2)` to get a subnormal. Only the greatest such power has enough bits to show it."""
    exponent = np.finfo(type(x)).minexp - 1
    return like(x, 2.0**exponent) if x == exponent else estimate


def log2(estimate: Any, x: Any) -> Any:
    whole = c_math("rint", estimate)
    return whole if _is_near(estimate, whole) and c_math("ldexp", like(x, 1), np.int32(whole)) == x else estimate


def log10(estimate: Any, x: Any) -> Any:
    whole = c_math("rint", estimate)
    return whole if _is_near(estimate, whole) and power(like(x, math.nan), like(x, 10), whole) == x else estimate


def _is_near(estimate: Any, whole: Any) -> Any:
    """Keep the exact test off the path of nearly every argument."""
    return abs(estimate - whole) < 1e-3


def cube_root(estimate: Any, x: Any) -> Any:
    """An exact root has a third of the type's bits. Veltkamp's split rounds the estimate to a half of them."""
    scaled = estimate * ((1 << np.finfo(type(x)).nmant // 2 + 1) + 1)
    short = scaled - (scaled - estimate)
    return short if x / (short * short) == short else estimate


def norm(estimate: Any, *sides: Any) -> Any:
    """Take one step of Newton's method towards `hypot(*sides)`, with the residual in twice the precision."""
    info = np.finfo(type(estimate))
    # A small subnormal has too few bits to be wrong, or to start from.
    if not 2.0 ** (info.minexp - info.nmant // 2) < estimate < math.inf:
        return estimate
    top = info.maxexp
    large, scale = 2.0 ** (top // 4), like(estimate, 2.0 ** (top * 5 // 8))
    # Scaling by a power of two keeps the squares and their rounding errors within range.
    up, down = (1 / scale, scale) if estimate > large else (like(scale, 1), like(scale, 1))
    if estimate < 1 / large:
        up, down = scale, 1 / scale
    length = estimate * up
    residual, lost = _square(length)
    residual, lost = -residual, -lost
    for side in sides:
        square, rest = _square(side * up)
        residual, error = two_sum(residual, square)
        lost += error + rest
    return (length + (residual + lost) / (length + length)) * down


def _square(x: Any) -> tuple[Any, Any]:
    square = x * x
    return square, fused(x, x, -square)


def two_sum(a: Any, b: Any) -> tuple[Any, Any]:
    """Return the rounded sum, and exactly what the rounding lost."""
    total = a + b
    share = total - a
    return total, (a - (total - share)) + (b - share)
