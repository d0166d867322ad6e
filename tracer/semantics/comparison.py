"""Comparisons of numbers. Those of integers are exact, whatever their types."""

from __future__ import annotations

import operator

import numpy as np

from bytewarp.tracer import types
from bytewarp.tracer.context import Context
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Constant, Value, zero
from bytewarp.tracer.semantics import folding
from bytewarp.tracer.semantics.arithmetic import type_of
from bytewarp.tracer.semantics.conversion import (
    cast,
    conjunction,
    negation,
    require_whole,
    to_parts,
    to_real,
    working_type,
)
from bytewarp.tracer.semantics.rules import category, common
from bytewarp.tracer.values.abstract import Abstract, Static, from_ssa

REFLECTED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
_OPCODES = {"lt": ops.LESS, "le": ops.LESS_EQUAL, "eq": ops.EQUAL, "ne": ops.NOT_EQUAL}
_EXACT_IN_FLOAT = 1 << 53


def compare(context: Context, name: str, left: Abstract, right: Abstract) -> Abstract | None:
    """Compare two numbers. Return None for an ordering of complex ones."""
    left_type, right_type = type_of(left), type_of(right)
    weak = left_type.weak and right_type.weak
    categories = category(left_type), category(right_type)
    if 3 in categories and name not in ("eq", "ne"):
        return None
    if isinstance(left, Static) and isinstance(right, Static) and weak:
        return Static(getattr(operator, name)(left.value, right.value))
    if max(categories) < 2:
        for flag, other in ((left_type, right), (right_type, left)):
            if flag.type is types.BOOL and not flag.weak and isinstance(other, Static):
                folding.evaluate(context, getattr(operator, name), np.True_, other.value)  # NumPy refuses a huge int.
        return from_ssa(_integers(context, name, left, right), weak)
    small = any(isinstance(side, Static) and abs(side.value) < _EXACT_IN_FLOAT for side in (left, right) if weak)
    if weak and sorted(categories) == [1, 2] and not small:
        swap = categories[0] == 2
        result = _int_with_float(context, *((REFLECTED[name], right, left) if swap else (name, left, right)))
        return from_ssa(result, weak)
    number = context.rules.operand_type(name, left_type, right_type)
    a, b = ([cast(context, x, working_type(x.type)) for x in to_parts(context, s, number)] for s in (left, right))
    if not number.complex:
        return from_ssa(_emit(context, name, a[0], b[0]), weak)
    equal = conjunction(context, _emit(context, "eq", a[0], b[0]), _emit(context, "eq", a[1], b[1]))
    return from_ssa(equal if name == "eq" else negation(context, equal), weak)


def _emit(context: Context, name: str, left: Value, right: Value) -> Value:
    if isinstance(left, Constant) and isinstance(right, Constant):
        return Constant(types.BOOL, getattr(operator, name)(left.value, right.value))
    if name in _OPCODES:
        return context.compute(_OPCODES[name], left, right)
    return context.compute(_OPCODES[REFLECTED[name]], right, left)


def _integers(context: Context, name: str, left: Abstract, right: Abstract) -> Value:
    if isinstance(left, Static):
        if isinstance(right, Static):
            return Constant(types.BOOL, getattr(operator, name)(int(left.value), int(right.value)))
        return _integers(context, REFLECTED[name], right, left)
    a = _as_integer(context, left)
    if isinstance(right, Static):
        if a.type.minimum <= int(right.value) <= a.type.maximum:
            return _emit(context, name, a, Constant(a.type, int(right.value)))
        require_whole(context, left)
        return Constant(types.BOOL, getattr(operator, name)(0, int(right.value)))
    b = _as_integer(context, right)
    number = common(type_of(from_ssa(a)), type_of(from_ssa(b)))
    if number is not None:
        return _emit(context, name, cast(context, a, number.type), cast(context, b, number.type))
    if a.type is types.U64:
        a, b, name = b, a, REFLECTED[name]
    if_negative = Constant(types.BOOL, getattr(operator, name)(-1, 0))
    otherwise = _emit(context, name, cast(context, a, types.U64), b)
    return context.compute(ops.SELECT, _emit(context, "lt", a, zero(a.type)), if_negative, otherwise)


def _as_integer(context: Context, value: Abstract) -> Value:
    ssa = to_real(context, value)
    return cast(context, ssa, types.U8) if ssa.type is types.BOOL else ssa


def _int_with_float(context: Context, name: str, integer: Abstract, real: Abstract) -> Value:
    """Python compares an int with a float exactly. Rounding the int can only mislead when it makes the two equal."""
    x = to_real(context, real)
    rounded = to_real(context, integer, types.F64)
    if isinstance(integer, Static):
        tie: Value = Constant(types.BOOL, getattr(operator, name)(integer.value, float(integer.value)))
    else:
        below = Constant(types.BOOL, getattr(operator, name)(0, 1))
        whole = to_real(context, integer)
        exact = _emit(context, name, whole, cast(context, x, whole.type))
        beyond = Constant(types.F64, float(whole.type.maximum))
        tie = context.compute(ops.SELECT, _emit(context, "eq", x, beyond), below, exact)
    return context.compute(ops.SELECT, _emit(context, "eq", rounded, x), tie, _emit(context, name, rounded, x))
