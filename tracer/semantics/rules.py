"""The typing rules that the tracer is given."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.tracer import types
from bytewarp.tracer.values.abstract import WEAK_FLOAT, WEAK_INT, WEAK_UINT, Abstract, NumberType, Static, number_type

_BITWISE = ("and_", "or_", "xor")
CAPACITY = 256


def category(number: NumberType) -> int:
    """Rank bool, integer, float and complex."""
    return 3 if number.complex else {"bool": 0, "float": 2}.get(number.type.kind, 1)


@functools.cache
def common(left: NumberType, right: NumberType) -> NumberType | None:
    """Promote as NumPy 2 does. Return None for uint64 with a signed integer."""
    if left == right:
        return left
    if left.weak and right.weak:
        return max(left, right, key=category)
    if left.weak or right.weak:
        weak, typed = (left, right) if left.weak else (right, left)
        if category(weak) <= category(typed):
            return typed
        if weak.complex and typed.type.is_float:
            return NumberType(types.F64 if typed.type is types.F64 else types.F32, False, True)
        return weak._replace(weak=False)
    # Unlike result_type, this also knows the floats of ml_dtypes.
    result = NumberType.of_dtype(np.add.resolve_dtypes((left.dtype, right.dtype, None))[2])
    return None if result is None or category(result) > max(category(left), category(right)) else result


class Rules:
    """Python's and NumPy 2's typing."""

    name = "python"
    """Identifies the rules in cache keys."""
    checks_unassigned = True
    """Reading a variable that no branch has assigned fails. Otherwise it gives zero."""
    contracts = False
    """Any float product may be fused with a sum, as under `fastmath`."""
    checks_integers = True
    """An int that outgrows 64 bits fails, as does a number that does not fit the integer type that it is stored in."""
    unifies = False
    """A variable in which numbers of different types meet takes their `join`. Otherwise each keeps its own type."""
    keeps_constants = False
    """A variable in which a few constant ints meet is `Mixed`, so that code can be traced for each of them."""
    advises = True
    """The tracer warns of code that is right but probably not meant."""
    capacity = CAPACITY
    """The elements for which a kept array has room if its shape is not known at compile time."""

    def __repr__(self) -> str:
        return f"Rules({self.name})"

    def kept_part(self, context: Any, array: Abstract, site: Any) -> Any:
        """Return what stands for an expression that must be kept, if this thread needs only a part of it, or None."""
        return None

    def operand_type(self, operator: str, left: NumberType, right: NumberType) -> NumberType:
        """Return the type to which a binary operator converts both sides. Integer comparisons do not ask."""
        if operator == "truediv" and max(category(left), category(right)) < 2:
            return WEAK_FLOAT._replace(weak=left.weak and right.weak)
        result = common(left, right)
        if result is None:
            raise CompileError(
                f"no integer type holds both {left} and {right}", "cast one side, with np.int64(...) or np.uint64(...)"
            )
        if result.type is types.BOOL and operator not in _BITWISE:
            if result.weak:
                return WEAK_INT
            if operator not in ("add", "sub", "mul"):
                return NumberType(types.I8)
        return result

    def unary_type(self, operator: str, operand: NumberType) -> NumberType:
        """Return the type in which `neg`, `pos`, `abs` or `invert` works."""
        return WEAK_INT if operand.weak and operand.type is types.BOOL else operand

    def join(self, values: Sequence[Abstract]) -> NumberType | None:
        """Return the common type of `values`, or None if they have none or are not all numbers."""
        numbers = [number for number in map(number_type, values) if number is not None]
        if len(numbers) < len(values):
            return None
        result: NumberType | None = None
        # Floats first, so that two integers with no common type can still meet in one.
        for number in sorted(numbers, key=lambda each: (category(each), each.type is types.U64), reverse=True):
            result = common(result or number, number)
            if result is None:
                return None
        assert result is not None
        if not result.type.is_integer:
            return result
        if WEAK_UINT in numbers and result.type is not types.U64:
            return None
        for value, number in zip(values, numbers, strict=True):
            if number != WEAK_INT:
                continue
            if not isinstance(value, Static):
                result = result if result.type is types.U64 else result._replace(type=types.I64)
            elif not result.type.minimum <= value.value <= result.type.maximum:
                if result.type is types.U64 or not types.I64.minimum <= value.value <= types.I64.maximum:
                    return None
                result = result._replace(type=types.I64)
        return result


class _ConstantKeepingRules(Rules):
    name = "python, keeping constants"
    keeps_constants = True


class _LibraryRules(Rules):
    """For bytewarp's own formulas, in which `nan if ... else x` is meant to have the type of `x`."""

    name = "library"
    unifies = True


PYTHON, KEEPING_CONSTANTS, LIBRARY = Rules(), _ConstantKeepingRules(), _LibraryRules()
