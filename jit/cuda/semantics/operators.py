"""Numba's operators on numbers: integers widen to 64 bits and wrap, and nothing raises without `debug`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from bytewarp.cuda.semantics.numbers import BOOL, FLOAT32, FLOAT64, INT64, UINT64, cast, promote, type_of, typed
from bytewarp.lowering.intrinsics.arithmetic import fast
from bytewarp.tracer import types
from bytewarp.tracer.context import Context
from bytewarp.tracer.semantics import operators
from bytewarp.tracer.semantics.comparison import REFLECTED
from bytewarp.tracer.semantics.conversion import convert
from bytewarp.tracer.semantics.formulas import c_math, like
from bytewarp.tracer.semantics.rules import category
from bytewarp.tracer.values.abstract import Abstract, Array, NumberType, Static, lift, number_type

_NAMES = "add sub mul truediv floordiv mod pow and_ or_ xor lshift rshift".split()
_BINARY = {**{name: name for name in (*_NAMES, "divmod")}, **{f"i{name.rstrip('_')}": name for name in _NAMES}}
_DIVISIONS = ("truediv", "floordiv", "mod", "divmod")
_LONGEST_PRODUCT = 1 << 16


@functools.cache
def operand_type(name: str, left: NumberType, right: NumberType) -> NumberType:
    """Return the type in which a binary operator works."""
    left, right = left._replace(weak=False), right._replace(weak=False)
    if max(category(left), category(right)) >= 2:
        return promote(left, right)
    if name == "truediv":
        return FLOAT64
    if left == right == BOOL and name in ("and_", "or_", "xor"):
        return BOOL
    deciding = (left,) if name in ("lshift", "rshift") else (left, right)
    return UINT64 if all(side.type.kind == "unsigned" for side in deciding) else INT64


def operate(context: Context, name: str, operands: Sequence[Abstract], fastmath: bool, debug: bool) -> Abstract | None:
    """Apply an operator whose meaning differs from Python's, or return None."""
    if name == "setitem" and isinstance(operands[0], Array):
        return operators.operate(context, name, [*operands[:2], typed(operands[2])])
    if name not in _BINARY and name not in REFLECTED and name not in ("neg", "pos", "invert"):
        return None
    if name not in ("eq", "ne"):  # Those two also compare a value that may be None.
        operands = [context.plain(value) for value in operands]
    numbers = [number for number in map(type_of, operands) if number is not None]
    if len(numbers) < len(operands):
        return None
    values = [typed(value) for value in operands]
    if name in REFLECTED:
        result = operators.operate(context, name, values)
    elif len(values) == 1:
        result = _unary(context, name, values[0], numbers[0])
    else:
        if debug and _BINARY[name] in _DIVISIONS and not (fastmath and _BINARY[name] == "truediv"):
            context.check(context.truth(values[1]), ZeroDivisionError, "division by zero")
        result = _binary(context, _BINARY[name], values, numbers, fastmath)
    # Extents, strides and loop counters are computed here too, and the tracer wants those to stay Python's ints.
    number = number_type(result)
    if number in (BOOL, INT64, FLOAT64) and all(getattr(number_type(value), "weak", False) for value in operands):
        return convert(context, result, number._replace(weak=True))
    return result


def _unary(context: Context, name: str, value: Abstract, number: NumberType) -> Abstract:
    """An integer is negated or inverted in its own width, and widened afterwards."""
    if number == BOOL and name != "invert":
        value, number = cast(context, value, INT64), INT64
    result = operators.operate(context, name, [value])
    return cast(context, result, operand_type(name, number, number)) if number.type.is_integer else result


def _binary(context: Context, name: str, values: list[Abstract], numbers: list[NumberType], fastmath: bool) -> Abstract:
    number = operand_type(name, *numbers)
    if name == "pow" and category(numbers[1]) < 2 and not number.complex:
        working = promote(numbers[0], FLOAT32) if numbers[0].type.is_float else number
        exponent = convert(context, cast(context, values[1], INT64), NumberType(types.I64, True))
        power = _constant_power if isinstance(exponent, Static) else _whole_power
        return context.call(power, [cast(context, values[0], working), exponent])
    if fastmath and number == FLOAT32 and name in ("truediv", "pow"):
        return context.call(fast.divide if name == "truediv" else fast.pow, [cast(context, x, number) for x in values])
    return lift(operators.operate(context, name, [cast(context, value, number) for value in values]))


def _constant_power(base: Any, exponent: int) -> Any:
    if not 0 <= exponent <= _LONGEST_PRODUCT:
        return _whole_power(base, exponent)
    result = like(base, 1)
    for place in tuple(range(exponent.bit_length())):
        if exponent >> place & 1:
            result = result * base if exponent & (1 << place) - 1 else base
        base = base * base
    return result


def _whole_power(base: Any, exponent: int) -> Any:
    """Square and multiply. A negative power of an integer is truncated, as a cast would."""
    if base.dtype.kind == "f" and abs(exponent) > _LONGEST_PRODUCT:
        return like(base, c_math("pow", float(base), float(exponent)))
    result, count = like(base, 1), abs(exponent)
    while count:
        if count & 1:
            result *= base
        base, count = base * base, count >> 1
    return like(base, 1 / result) if exponent < 0 else result
