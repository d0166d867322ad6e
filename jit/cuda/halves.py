"""The functions that `fp16` and `bf16` share. Each converts its arguments to a 16-bit float, and rounds once."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from bytewarp.cuda.semantics.numbers import cast, primitive, type_of
from bytewarp.tracer.context import Context
from bytewarp.tracer.library.numeric import fused
from bytewarp.tracer.semantics.formulas import like
from bytewarp.tracer.values.abstract import Abstract, NumberType


def _saturated(x: Any) -> Any:
    return np.fmin(np.fmax(x, like(x, 0)), like(x, 1))


def _fma(a: Any, b: Any, c: Any) -> Any:
    return fused(np.float64(a), np.float64(b), np.float64(c))


_ARITHMETIC = {name: getattr(operator, name) for name in ("add", "sub", "mul")}
_FUNCTIONS: dict[str, Any] = {
    **{f"h{name}{suffix}": function for name, function in _ARITHMETIC.items() for suffix in ("", "_rn")},
    **{f"h{name}": getattr(operator, name) for name in "neg abs eq ne ge gt le lt".split()},
    **{f"h{name}": getattr(np, name) for name in "sin cos tanh log log2 log10 exp exp2 sqrt".split()},
    **{f"h{name}": getattr(np, name) for name in "ceil floor rint trunc isnan".split()},
    "hdiv": operator.truediv,
    "hmax": np.fmax,
    "hmin": np.fmin,
    "hmax_nan": np.maximum,
    "hmin_nan": np.minimum,
    "hisinf": lambda x: np.int32(math.copysign(1, x)) if np.isinf(x) else np.int32(0),
    "hrcp": lambda x: 1 / x,
    "hrsqrt": lambda x: 1 / np.sqrt(np.float32(x)),
    "hexp10": lambda x: 10 ** np.float32(x),
    "hfma": _fma,
    "hfma_relu": lambda a, b, c: np.maximum(_fma(a, b, c), 0.0),
    "hadd_sat": lambda a, b: _saturated(a + b),
    "hsub_sat": lambda a, b: _saturated(a - b),
    "hmul_sat": lambda a, b: _saturated(a * b),
    "hfma_sat": lambda a, b, c: _saturated(_fma(a, b, c)),
}


def declare(prefix: str, half: NumberType) -> dict[str, Any]:
    """Return the functions of one type by their names. `prefix` is the name of their module."""

    def of_halves(name: str, function: Any) -> Any:
        @primitive(f"{prefix}.{name}")
        def rule(context: Context, *values: Abstract) -> Abstract:
            result = context.call(lambda *halves: function(*halves), [cast(context, value, half) for value in values])
            number = type_of(context.number(result))
            return cast(context, result, half) if number and number.type.is_float else result

        return rule

    return {name: of_halves(name, function) for name, function in _FUNCTIONS.items()}
