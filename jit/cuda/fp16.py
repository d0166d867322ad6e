"""Functions of float16 numbers. Each computes in float32 and rounds the result."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from bytewarp.cuda.semantics.numbers import cast, primitive
from bytewarp.tracer import types
from bytewarp.tracer.context import Context
from bytewarp.tracer.library.numeric import fused
from bytewarp.tracer.values.abstract import Abstract, NumberType

_HALF = NumberType(types.F16)
_FUNCTIONS: dict[str, Any] = {
    **{name: getattr(operator, name) for name in "add sub mul neg abs eq ne ge gt le lt".split()},
    **{name: getattr(np, name) for name in "sin cos tanh log log2 log10 exp exp2 sqrt ceil floor rint trunc".split()},
    "div": operator.truediv,
    "max": np.fmax,
    "min": np.fmin,
    "rcp": lambda x: 1 / x,
    "rsqrt": lambda x: np.float16(1 / np.sqrt(np.float32(x))),
    "exp10": lambda x: np.float16(10 ** np.float32(x)),
    "fma": lambda a, b, c: np.float16(fused(np.float64(a), b, c)),
}


def _declare(name: str, function: Any) -> Any:
    @primitive(f"h{name}")
    def rule(context: Context, *values: Abstract) -> Abstract:
        return context.call(lambda *halves: function(*halves), [cast(context, value, _HALF) for value in values])

    return rule


globals().update({f"h{name}": _declare(name, function) for name, function in _FUNCTIONS.items()})
