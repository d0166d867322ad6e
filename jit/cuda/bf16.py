"""The type `bfloat16`, its functions, and its conversions in each rounding mode."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from bytewarp.cuda import halves, types
from bytewarp.cuda.semantics.numbers import ROUNDINGS, cast, primitive
from bytewarp.tracer.context import Context
from bytewarp.tracer.semantics.formulas import c_math, like
from bytewarp.tracer.types import BF16
from bytewarp.tracer.values.abstract import Abstract, NumberType

bfloat16 = types.from_dtype(BF16.dtype)

_PRECISION, _LEAST_EXPONENT, _GREATEST = 8, -125, 2.0**128 - 2.0**120
_BEYOND_FLOAT64 = 0x7FF
"""The bits of a 64-bit integer that a float64 may lose."""


def _to_float(x: Any) -> Any:
    """Convert a number to a float that rounds to bfloat16 as it does: bits that are lost leave the last one set."""
    if x.dtype.kind == "f":
        return x
    if x.itemsize == 8 and abs(np.float64(x)) >= 2.0**53 and x & _BEYOND_FLOAT64:
        x = x >> 11 << 11 | _BEYOND_FLOAT64 + 1
    return np.float64(x)


def _rounded(number: Any, how: str) -> Any:
    """Return a number as a float that a bfloat16 holds exactly, or that is beyond them all."""
    x = _to_float(number)
    if not math.isfinite(x):
        return x
    exponent = max(math.frexp(x)[1], _LEAST_EXPONENT) - _PRECISION
    result = math.ldexp(c_math(how, math.ldexp(x, -exponent)), exponent)
    inwards = how == "trunc" or (how == "floor" and x > 0) or (how == "ceil" and x < 0)
    return c_math("copysign", like(x, _GREATEST), x) if inwards and abs(x) > _GREATEST else result


def _declare(name: str, source: types.Element, target: types.Element, function: Any, *settings: Any) -> None:
    @primitive(f"bf16.{name}")
    def rule(context: Context, x: Abstract) -> Abstract:
        given, wanted = (NumberType.of_dtype(kind.dtype) for kind in (source, target))
        assert given is not None and wanted is not None
        return cast(context, context.call(function, [cast(context, x, given), *settings]), wanted)

    globals()[name] = rule


def _declare_conversions() -> None:
    for kind in (types.float32, types.float64):
        _declare(f"{kind}_to_bfloat16", kind, bfloat16, lambda x: x if x.itemsize == 4 else _rounded(x, "rint"))
    _declare("bfloat16_to_float32", bfloat16, types.float32, lambda x: x)
    for kind in (types.int16, types.uint16):
        _declare(f"bfloat16_as_{kind}", bfloat16, kind, lambda x, dtype: x.view(dtype), kind.dtype)
        _declare(f"{kind}_as_bfloat16", kind, bfloat16, lambda x, dtype: x.view(dtype), bfloat16.dtype)
    integers = [types.NAMES[f"{sign}int{bits}"] for sign in ("", "u") for bits in (8, 16, 32, 64)]
    for suffix, how in ROUNDINGS.items():
        for kind in (types.float32, *integers):
            _declare(f"{kind}_to_bfloat16_{suffix}", kind, bfloat16, _rounded, how)
        for kind in integers:
            _declare(f"bfloat16_to_{kind}_{suffix}", bfloat16, kind, lambda x, how: c_math(how, np.float32(x)), how)


globals().update(halves.declare("bf16", NumberType(BF16)))
_declare_conversions()
