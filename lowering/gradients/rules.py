"""The partial derivatives of the operations that compute with floats.

An intrinsic has its own in its declaration. Those of the core operations are here, since they are device Python, which
the MIR's own module cannot import.
"""

from __future__ import annotations

import functools
import inspect
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bytewarp.lowering.gradients.code import Code, device_operation
from bytewarp.lowering.intrinsic import Intrinsic, Partial
from bytewarp.tracer.library import complex_math, special
from bytewarp.tracer.library.special.gamma import psi
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Constant, Operation, Value
from bytewarp.tracer.semantics.formulas import like
from bytewarp.tracer.types import F32, Type

_LN_2, _LN_10, _ERF_SLOPE = math.log(2), math.log(10), 2 / math.sqrt(math.pi)
_REMAINDER: tuple[Partial, ...] = lambda x: like(x, 1), lambda x, y, result: (result - x) / y
_LESSER: tuple[Partial, ...] = lambda x, y: _share(x, y, x < y), lambda x, y: _share(y, x, y < x)
_GREATER: tuple[Partial, ...] = lambda x, y: _share(x, y, x > y), lambda x, y: _share(y, x, y > x)
_PARTIALS: dict[str, tuple[Partial, ...]] = {
    **dict.fromkeys(("floor", "ceil", "trunc", "rint", "logb"), (None,)),
    **dict.fromkeys(("fmod", "remainder"), _REMAINDER),
    **dict.fromkeys(("minimum", "fmin"), _LESSER),
    **dict.fromkeys(("maximum", "fmax"), _GREATER),
    "divide": (lambda y: 1 / y, lambda y, result: -result * (1 / y)),
    "fabs": (lambda x: like(x, x > 0) - like(x, x < 0),),
    "one_sided_fabs": (lambda x: math.copysign(1, x),),
    "sqrt": (lambda result: 0.5 * (1 / result),),
    "cbrt": (lambda result: 1 / (3 * result * result),),
    "exp": (lambda result: result,),
    "exp2": (lambda result: result * _LN_2,),
    "expm1": (lambda x: math.exp(x),),
    "log": (lambda x: 1 / x,),
    "log2": (lambda x: 1 / (x * _LN_2),),
    "log10": (lambda x: 1 / (x * _LN_10),),
    "log1p": (lambda x: 1 / (1 + x),),
    "sin": (lambda x: math.cos(x),),
    "cos": (lambda x: -math.sin(x),),
    "tan": (lambda result: 1 + result * result,),
    "asin": (lambda x: 1 / math.sqrt((1 - x) * (1 + x)),),
    "acos": (lambda x: -1 / math.sqrt((1 - x) * (1 + x)),),
    "atan": (lambda x: 1 / (1 + x * x),),
    "sinh": (lambda x: math.cosh(x),),
    "cosh": (lambda x: math.sinh(x),),
    "tanh": (lambda result: (1 - result) * (1 + result),),
    "asinh": (lambda x: 1 / math.hypot(x, 1),),
    "acosh": (lambda x: 1 / (math.sqrt(x - 1) * math.sqrt(x + 1)),),
    "atanh": (lambda x: 1 / ((1 - x) * (1 + x)),),
    "erf": (lambda x: _ERF_SLOPE * math.exp(-x * x),),
    "erfc": (lambda x: -_ERF_SLOPE * math.exp(-x * x),),
    "tgamma": (lambda x, result: result * psi(np.float64(x)),),
    "lgamma": (lambda x: psi(np.float64(x)),),
    "atan2": (lambda x, y: _over_squared_length(y, x), lambda x, y: -_over_squared_length(x, y)),
    "pow": (
        lambda x, y: y * math.pow(x, y - 1) if y != 0 else y,
        lambda x, result: result * math.log(x) if x != 0 else x,
    ),
    "hypot": (lambda x, result: x / result if result else x, lambda y, result: y / result if result else y),
    "copysign": (lambda x, y: math.copysign(1, x) * math.copysign(1, y), None),
    "nextafter": (lambda x: like(x, 1), None),
    "ldexp": (lambda y, result: math.ldexp(like(result, 1), y), None),
}
_FORMULAS = complex_math.__file__, os.path.dirname(special.__file__)
_SPELT_OUT = frozenset({ops.ADD, ops.SUBTRACT, ops.NEGATE, ops.MULTIPLY, ops.FMA, ops.SELECT, ops.CONVERT})


def _share(own: Any, other: Any, beats: Any) -> Any:
    """Split a tie, so that the slopes of a minimum and a maximum add up to those of a sum."""
    return like(own, 0.5) if own == other else like(own, beats or other != other)


def _over_squared_length(x: Any, y: Any) -> Any:
    length = math.hypot(x, y)
    return x / length / length if length else x


def gradient_type(type: Type) -> Type:
    """Return the type in which the gradients of a float type are summed."""
    return type if type.bits >= 32 else F32


def is_in_formula(operation: Operation) -> bool:
    """Say whether an operation is part of one of the library's complex or special functions."""
    return operation.location is not None and operation.location.file.startswith(_FORMULAS)


def name_of(operation: Operation) -> str:
    """Return what the table and the errors call an operation."""
    name: str = operation.attributes["name"] if operation.opcode is ops.MATH else operation.opcode.name
    # A formula that takes a number's size and restores its sign is smooth across zero.
    if name == "fabs" and is_in_formula(operation):
        return "one_sided_fabs"
    return name


def _partials(operation: Operation) -> Sequence[Partial] | None:
    opcode = operation.opcode
    return opcode.partials if isinstance(opcode, Intrinsic) else _PARTIALS.get(name_of(operation))


def carriers(operation: Operation) -> list[int]:
    """Return the positions of the operands on which the results may depend with a derivative other than zero."""
    opcode, operands = operation.opcode, operation.operands
    if opcode is ops.CONVERT and operands[0].type.is_float and not operation.result.type.is_float:
        return []
    if partials := _partials(operation):
        return [position for position, partial in enumerate(partials) if partial]
    return list(range(len(operands)))


def has_rule(operation: Operation) -> bool:
    partials = _partials(operation) or ()
    return operation.opcode in _SPELT_OUT or (len(partials) == len(operation.operands) and len(operation.results) == 1)


def pull_back(code: Code, operation: Operation, at: int, gradient: Value, primal: Callable[[Value], Value]) -> Value:
    """Return what the gradient of an operation's result adds to that of the operand `at`."""
    opcode, operands = operation.opcode, operation.operands
    if (opcode, at) in ((ops.SUBTRACT, 1), (ops.NEGATE, 0)):
        return code.emit(ops.NEGATE, gradient)
    if opcode in (ops.ADD, ops.SUBTRACT) or (opcode, at) == (ops.FMA, 2):
        return gradient
    if opcode is ops.CONVERT:
        return code.convert(gradient, gradient_type(operands[0].type))
    nothing = Constant(gradient.type, 0.0)
    if opcode is ops.SELECT:
        return code.emit(ops.SELECT, primal(operands[0]), *((gradient, nothing) if at == 1 else (nothing, gradient)))
    if opcode in (ops.MULTIPLY, ops.FMA):
        factor = primal(operands[1 - at])
    else:
        partial, names = _declare((_partials(operation) or ())[at], f"partial_{name_of(operation)}_{at}")
        values = dict(zip("xyz", operands, strict=False), result=operation.result)
        factor = code.emit(partial, *[primal(values[name]) for name in names], type=gradient.type)
    if not (isinstance(factor, Constant) and math.isfinite(factor.value)):
        # A value that the path taken never used may be infinite, as `1 / r` is ahead of `if r > 0`.
        factor = code.emit(ops.SELECT, code.emit(ops.EQUAL, gradient, nothing), nothing, factor, zero_guard=True)
    return code.emit(ops.MULTIPLY, gradient, factor, contract=True)


@functools.lru_cache(maxsize=256)
def _declare(partial: Callable[..., Any], name: str) -> tuple[Intrinsic, list[str]]:
    return device_operation(partial, name=name, traits={"arithmetic"}), list(inspect.signature(partial).parameters)
