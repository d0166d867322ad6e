"""Constant folding and identities, for integers and bools. Floats are left to LLVM, which rounds as the target does."""

from __future__ import annotations

import operator
from collections.abc import Callable

from bytewarp.lowering.passes.cursor import Cursor
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Constant, Opcode, Operation, Value
from bytewarp.tracer.types import BOOL, Type

_EVALUATE: dict[Opcode, Callable[[int, int], int]] = {
    ops.ADD: operator.add,
    ops.SUBTRACT: operator.sub,
    ops.MULTIPLY: operator.mul,
    ops.AND: operator.and_,
    ops.OR: operator.or_,
    ops.XOR: operator.xor,
    ops.SHIFT_LEFT: lambda a, b: a << (b & 63),
    ops.SHIFT_RIGHT: lambda a, b: a >> (b & 63),
    ops.MINIMUM: min,
    ops.MAXIMUM: max,
    ops.EQUAL: operator.eq,
    ops.NOT_EQUAL: operator.ne,
    ops.LESS: operator.lt,
    ops.LESS_EQUAL: operator.le,
}
_COMMUTATIVE = {ops.ADD, ops.MULTIPLY, ops.AND, ops.OR, ops.XOR, ops.EQUAL, ops.NOT_EQUAL, ops.MINIMUM, ops.MAXIMUM}
_NEUTRAL = {
    **dict.fromkeys((ops.ADD, ops.SUBTRACT, ops.OR, ops.XOR, ops.SHIFT_LEFT, ops.SHIFT_RIGHT), 0),
    **dict.fromkeys((ops.MULTIPLY, ops.DIVIDE), 1),
    ops.AND: -1,
}
_ABSORBING = {ops.MULTIPLY: 0, ops.AND: 0, ops.OR: -1}


def wrapped(type: Type, value: int) -> Constant:
    """Return the constant with the low bits of an integer."""
    if type is BOOL:
        return Constant(BOOL, bool(value & 1))
    return Constant(type, (value - type.minimum) % (1 << type.bits) + type.minimum)


def _binary(at: Cursor, operation: Operation) -> Value | None:
    opcode, (left, right), type = operation.opcode, operation.operands, operation.results[0].type
    if left.type.is_float:
        return None
    if isinstance(left, Constant):
        if isinstance(right, Constant) and opcode in _EVALUATE:
            exact = _EVALUATE[opcode](left.value, right.value)
            result = wrapped(type, exact)
            return None if result.value != exact and "overflow" in operation.attributes else result
        if opcode in _COMMUTATIVE and operation.attributes.get("overflow") != "saturate":
            operation.operands = [left, right] = [right, left]
    if not isinstance(right, Constant):
        return None
    mask = (1 << type.bits) - 1
    if opcode in _NEUTRAL and not (right.value ^ _NEUTRAL[opcode]) & mask:
        return left
    return right if opcode in _ABSORBING and not (right.value ^ _ABSORBING[opcode]) & mask else None


def _select(at: Cursor, operation: Operation) -> Value | None:
    condition, chosen, other = operation.operands
    if isinstance(condition, Constant):
        return chosen if condition.value else other
    return chosen if chosen is other else None


def _convert(at: Cursor, operation: Operation) -> Value | None:
    (value,), type = operation.operands, operation.results[0].type
    if "overflow" in operation.attributes:
        return None
    if type.is_integer and (value.type.is_integer or value.type is BOOL):
        if isinstance(value, Constant):
            return wrapped(type, value.value)
        inner = at.definition(value, ops.CONVERT)
        if inner is not None and "overflow" not in inner.attributes and (source := inner.operands[0].type).is_integer:
            # The first conversion is needless if it loses nothing, or nothing that the second keeps.
            middle = value.type
            if type.bits <= middle.bits or middle.minimum <= source.minimum and source.maximum <= middle.maximum:
                value = operation.operands[0] = inner.operands[0]
    return value if value.type is type else None


def _offset(at: Cursor, operation: Operation) -> Value | None:
    pointer, index = operation.operands
    return pointer if isinstance(index, Constant) and index.value == 0 else None


FOLDS: dict[Opcode, Callable[[Cursor, Operation], Value | None]] = {
    **dict.fromkeys((*_EVALUATE, ops.DIVIDE), _binary),
    ops.SELECT: _select,
    ops.CONVERT: _convert,
    ops.OFFSET: _offset,
}
"""Each returns a value that stands for the operation's result, or None. It may also simplify the operands."""
