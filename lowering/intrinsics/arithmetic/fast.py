"""The hardware's approximate float32 functions, each one or two instructions.

They take and give float32, and treat subnormal numbers as 0. The CPU computes the accurate function instead.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from bytewarp.errors import CompileError
from bytewarp.lowering.intrinsic import Expansion, Intrinsic, Needs, Partial, intrinsic
from bytewarp.lowering.intrinsics.arguments import example
from bytewarp.tracer.context import Context
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.library.numeric import fused
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Value
from bytewarp.tracer.types import F32, F64
from bytewarp.tracer.values.abstract import Abstract, NumberType, Scalar, number_type

__all__ = [
    "exp", "exp2", "log", "log2", "pow", "sin", "cos", "sincos", "tanh", "sqrt", "rsqrt", "reciprocal", "divide", "fma",
]  # fmt: skip

_LOG2_E, _LN_2 = math.log2(math.e), math.log(2)


def _single(context: Context, value: Abstract) -> Value:
    if number_type(value) == NumberType(F64):
        raise CompileError("fast math works in float32, and this is a float64", "write np.float32(x), or use `math`")
    return context.scalar(value, F32)


@Primitive
def _float32(context: Context, value: Abstract) -> Scalar:
    return Scalar(_single(context, value))


@Primitive
def _library(context: Context, name: Abstract, value: Abstract) -> Scalar:
    return Scalar(context.compute(ops.MATH, context.scalar(value), name=context.static(name, "a name")))


def _declare(
    name: str, instruction: str, slope: Partial, doc: str, behaviour: Callable[[Any], Any] | None = None, ptx: int = 0
) -> Intrinsic:
    def rule(context: Context, x: Abstract) -> Scalar:
        return Scalar(context.emit(declared, [_single(context, x)], [F32])[0])

    rule.__name__, rule.__doc__ = name, doc
    declared: Intrinsic = Intrinsic(
        rule,
        name=f"fast_{name}",
        needs=Needs(ptx=ptx),
        nvptx=f"{instruction}.f32 $0, $1;",
        cpu=Expansion(behaviour or (lambda x: _library(name, x))),
        traits={"arithmetic"},
        partials=[slope],
        example=example(lambda x: declared(x[0]), "float32"),
    )
    return declared


exp2 = _declare("exp2", "ex2.approx.ftz", lambda result: result * _LN_2, "Return `2 ** x`.")
log2 = _declare(
    "log2",
    "lg2.approx.ftz",
    lambda x: reciprocal(x) * _LOG2_E,
    "Return the logarithm to base 2. Near 1 its error is absolute.",
)
sin: Intrinsic = _declare(
    "sin", "sin.approx.ftz", lambda x: cos(x), "Return the sine. Its error is absolute, and grows outside ±π."
)
cos: Intrinsic = _declare(
    "cos", "cos.approx.ftz", lambda x: -sin(x), "Return the cosine. Its error is absolute, and grows outside ±π."
)
tanh = _declare(
    "tanh",
    "tanh.approx",
    lambda result: (1 - result) * (1 + result),
    "Return the hyperbolic tangent, to about 11 bits.",
    ptx=70,
)
sqrt = _declare("sqrt", "sqrt.approx.ftz", lambda result: 0.5 * reciprocal(result), "Return the square root.")
rsqrt = _declare(
    "rsqrt",
    "rsqrt.approx.ftz",
    lambda result: -0.5 * result * result * result,
    "Return `1 / sqrt(x)`.",
    lambda x: 1 / _library("sqrt", x),
)
reciprocal: Intrinsic = _declare(
    "reciprocal", "rcp.approx.ftz", lambda result: -result * result, "Return `1 / x`.", lambda x: 1 / x
)


@intrinsic(
    name="fast_divide",
    nvptx="div.approx.ftz.f32 $0, $1, $2;",
    cpu=Expansion(lambda x, y: x / y),
    traits={"arithmetic"},
    partials=(lambda y: reciprocal(y), lambda y, result: -result * reciprocal(y)),
)
def divide(context: Context, x: Abstract, y: Abstract) -> Scalar:
    """Return `x / y`, for `abs(y)` up to `2 ** 126`."""
    return Scalar(context.emit(divide, [_single(context, x), _single(context, y)], [F32])[0])


divide.example = example(lambda x: divide(x[0], x[1]), "float32")


def fma(x: Any, y: Any, z: Any) -> Any:
    """Return `x * y + z`, rounded once. This one is exact, and keeps subnormal numbers."""
    return fused(_float32(x), _float32(y), _float32(z))


def exp(x: Any) -> Any:
    """Return `e ** x`. Its error grows with `abs(x)`."""
    return exp2(_float32(x) * _LOG2_E)


def log(x: Any) -> Any:
    """Return the natural logarithm. Near 1 its error is absolute."""
    return log2(x) * _LN_2


def pow(x: Any, y: Any) -> Any:
    """Return `x ** y`, for a positive `x`."""
    return exp2(_float32(y) * log2(x))


def sincos(x: Any) -> tuple[Any, Any]:
    """Return the sine and the cosine."""
    return sin(x), cos(x)
