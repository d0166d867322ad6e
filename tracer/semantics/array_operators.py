"""Python's operators on arrays. Each is a ufunc, and an in-place one writes its result back."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.tracer.context import REPLACE, Context
from bytewarp.tracer.semantics import assignment, broadcasting, memory_order
from bytewarp.tracer.semantics.arithmetic import SYMBOLS
from bytewarp.tracer.semantics.array_values import frozen, to_array
from bytewarp.tracer.semantics.rules import category
from bytewarp.tracer.values.abstract import (
    Abstract,
    Array,
    Expression,
    Method,
    NumberOrArray,
    NumberType,
    Scalar,
    Static,
    number_type,
)
from bytewarp.tracer.values.describe import class_of

UFUNCS: dict[str, np.ufunc] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide, "floordiv": np.floor_divide},
    **{"mod": np.remainder, "pow": np.power, "matmul": np.matmul, "divmod": np.divmod},
    **{"and_": np.bitwise_and, "or_": np.bitwise_or, "xor": np.bitwise_xor},
    **{"lshift": np.left_shift, "rshift": np.right_shift},
    **{
        "lt": np.less,
        "le": np.less_equal,
        "gt": np.greater,
        "ge": np.greater_equal,
        "eq": np.equal,
        "ne": np.not_equal,
    },
    **{"neg": np.negative, "pos": np.positive, "invert": np.invert, "abs": np.absolute},
}
"""By the operator's name in `operator`."""


def applies_to(context: Context, value: Abstract) -> bool:
    """Say whether a value's operators are ufuncs, as those of an array and of NumPy's mixin class are."""
    if isinstance(value, Array):
        return value.dtype.names is None
    return any(cls.__name__ == "NDArrayOperatorsMixin" for cls in class_of(value, context.heap).__mro__)


def apply(context: Context, name: str, operands: Sequence[Abstract]) -> Abstract | None:
    """Return an operator's result, or None if an operand is nothing that NumPy computes with."""
    if all(_is_operand(context, operand) for operand in operands):
        return context.call(UFUNCS[name], operands)
    return None


def _is_operand(context: Context, value: Abstract) -> bool:
    if broadcasting.is_array_like(context, value) or context.special(value, "__array_ufunc__"):
        return True
    return number_type(context.number(value)) is not None


def require_same_kind(context: Context, result: NumberType, target: Array, what: str) -> None:
    """Refuse a result that NumPy would not write to an existing array. A signed one cannot go to an unsigned array."""
    own = NumberType.of_dtype(target.dtype)
    drops_sign = own and context.rules.checks_integers and (result.type.kind, own.type.kind) == ("signed", "unsigned")
    if own is None or category(result) > category(own) or drops_sign:
        raise CompileError(f"the result of {what} does not fit {context.describe(target)}")


def _updated(combine: Any, old: Any, other: Any) -> Any:
    return old.dtype.type(combine(old, other))


def in_place(context: Context, name: str, target: Array, value: Abstract) -> Abstract:
    """Do an in-place operator, and return the updated array."""
    if context.special(value, "__array_ufunc__"):
        return context.call(UFUNCS[name], [target, value], {"out": (target,)})
    if name == "matmul":
        context.operate("setitem", target, ..., context.call(np.matmul, [target, value]))
        return target
    source, combine = target.source, Static(getattr(operator, name))
    if source is not None and broadcasting.is_array_like(context, value):
        value = to_array(context, value)
    own = NumberType.of_dtype(target.dtype)
    other = NumberType.of_dtype(value.dtype) if isinstance(value, Array) else number_type(value)
    if own and other:
        require_same_kind(context, context.rules.operand_type(name, own, other), target, f"`{SYMBOLS[name]}=`")
    if isinstance(source, Expression) and isinstance(token := source.items[1], Scalar) and target.ndim:
        # A new expression takes the old one's place and site. If the old one is read again, it is kept after all.
        value = broadcasting.broadcast(context, value, target.shape) if isinstance(value, Array) else value
        operands = [frozen(context, operand) for operand in (target, value)]
        context.emit(REPLACE, [token.ssa])
        result = broadcasting.map_elements(context, Method((Static(_updated), combine)), operands, source.tag)
        return memory_order.following(context, result, [target])
    assignment.assign(context, target, value, Method((Static(assignment.update), combine)))
    return target


def by_rank(context: Context, function: Any, operands: Sequence[Abstract]) -> Abstract:
    """Return `function(*operands)`, with a branch on the first operand that may be a number or an array."""
    place, either = next((place, it) for place, it in enumerate(operands) if isinstance(it, NumberOrArray))
    return context.call(_call_either, [function, tuple(operands[:place]), tuple(operands[place + 1 :]), *either.items])


def _call_either(function: Any, before: Any, after: Any, is_array: bool, array: Any, number: Any) -> Any:
    return function(*before, array, *after) if is_array else function(*before, number, *after)
