"""Python's arithmetic operators on numbers, spelt out in core MIR operations."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.tracer import types
from bytewarp.tracer.context import Context
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Constant, Opcode, Value, zero
from bytewarp.tracer.semantics import complex_arithmetic, formulas
from bytewarp.tracer.semantics.conversion import (
    ALWAYS,
    cast,
    checks_integers,
    convert,
    from_parts,
    require_whole,
    to_parts,
    to_real,
    with_signedness,
    working_type,
)
from bytewarp.tracer.values import abstract
from bytewarp.tracer.values.abstract import Abstract, NumberType, Scalar, Static, from_ssa, number_type

SYMBOLS = {
    **{"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**", "matmul": "@"},
    **{"and_": "&", "or_": "|", "xor": "^", "lshift": "<<", "rshift": ">>", "divmod": "divmod()"},
    **{"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="},
    **{"neg": "-", "pos": "+", "invert": "~", "abs": "abs()"},
}
_LARGEST_CONSTANT_BITS = 1 << 16

Rule = Callable[[Context, Value, Value, bool], Value]
"""Takes two operands of one type, and whether they are Python's own numbers."""


def type_of(value: Abstract) -> NumberType:
    number = number_type(value)
    assert number is not None
    return number


def _plain(opcode: Opcode) -> Rule:
    return lambda context, left, right, weak: context.compute(opcode, left, right)


def _growing(opcode: Opcode) -> Rule:
    """Return the rule of an operation whose result may not fit. A Python int then fails, and a NumPy integer wraps."""

    def rule(context: Context, left: Value, right: Value, weak: bool) -> Value:
        if weak and left.type.is_integer and checks_integers(context):
            return context.compute(opcode, left, right, overflow="fail")
        return context.compute(opcode, left, right)

    return rule


_add, _subtract, _multiply, _shift_left = map(_growing, (ops.ADD, ops.SUBTRACT, ops.MULTIPLY, ops.SHIFT_LEFT))


def _add_integers(context: Context, left: Value, right: Value, weak: bool) -> Value:
    for constant, other in ((left, right), (right, left)):
        if isinstance(constant, Constant) and constant.value == 0:
            return other
    return _add(context, left, right, weak)


def _divide_integers(context: Context, left: Value, right: Value, weak: bool, remainder: bool) -> Value:
    """Round towards minus infinity. Python fails on a zero divisor, and NumPy gives 0."""
    type, compute = left.type, context.compute
    nothing, one = zero(type), Constant(type, 1)
    positive = isinstance(right, Constant) and right.value > 0
    if isinstance(right, Constant) and positive and right.value.bit_count() == 1:
        if remainder:
            return compute(ops.AND, left, Constant(type, right.value - 1))
        return compute(ops.SHIFT_RIGHT, left, Constant(type, right.value.bit_length() - 1))
    # The hardware must see neither 0 nor -1. It divides by 1 in their place, which leaves the right remainder.
    divisor = right
    quotients: list[tuple[Value, Value]] = []
    if not positive:
        if weak:
            context.check(compute(ops.NOT_EQUAL, right, nothing), ZeroDivisionError, "integer division by zero")
        else:
            quotients.append((compute(ops.EQUAL, right, nothing), nothing))
        if type.kind == "signed":
            negates = compute(ops.EQUAL, right, Constant(type, -1))
            quotients.append((negates, _subtract(context, nothing, compute(ops.SELECT, negates, left, nothing), weak)))
        for special, _ in quotients:
            divisor = compute(ops.SELECT, special, one, divisor)
    rest = compute(ops.REMAINDER, left, divisor)
    result = rest if remainder else compute(ops.DIVIDE, left, divisor)
    if type.kind == "signed":
        overshot = compute(ops.LESS, rest, nothing)
        if not positive:
            negative = compute(ops.LESS, right, nothing)
            overshot = compute(ops.SELECT, negative, compute(ops.LESS, nothing, rest), overshot)
        corrected = compute(ops.ADD, rest, right) if remainder else compute(ops.SUBTRACT, result, one)
        result = compute(ops.SELECT, overshot, corrected, result)
    for special, quotient in () if remainder else quotients:
        result = compute(ops.SELECT, special, quotient, result)
    return result


def _shift(context: Context, left: Value, right: Value, weak: bool, opcode: Opcode) -> Value:
    """Shifting by the width or more moves every bit out. A negative count fails in Python, and is huge in NumPy."""
    type, compute = left.type, context.compute
    shift = _shift_left if opcode is ops.SHIFT_LEFT else _plain(opcode)
    if isinstance(right, Constant) and 0 <= right.value < type.bits:
        return shift(context, left, right, weak)
    if weak:
        context.check(compute(ops.LESS_EQUAL, zero(type), right), ValueError, "negative shift count {}", right)
    unsigned = types.integer(type.bits, False)
    within = compute(ops.LESS, cast(context, right, unsigned), Constant(unsigned, type.bits))
    shifted = shift(context, left, compute(ops.SELECT, within, right, Constant(type, type.bits - 1)), weak)
    if opcode is ops.SHIFT_RIGHT and type.kind == "signed":
        return shifted
    if weak and opcode is ops.SHIFT_LEFT:  # One more place moves the last bit out, which overflows unless the int is 0.
        return shift(context, shifted, compute(ops.SELECT, within, zero(type), Constant(type, 1)), weak)
    return compute(ops.SELECT, within, shifted, zero(type))


def _repeated_product(context: Context, base: Value, exponent: int, weak: bool) -> Value:
    if exponent < 2:
        return base if exponent else Constant(base.type, 1.0 if base.type.is_float else 1)
    half = _repeated_product(context, base, exponent // 2, weak)
    square = _multiply(context, half, half, weak)
    return _multiply(context, square, base, weak) if exponent % 2 else square


def _formula(function: Callable[..., Any]) -> Rule:
    def rule(context: Context, left: Value, right: Value, weak: bool) -> Value:
        return to_real(context, context.call(function, [from_ssa(left, weak), from_ssa(right, weak)]), left.type)

    return rule


def _power_of_integers(context: Context, left: Value, right: Value, weak: bool) -> Value:
    if isinstance(right, Constant) and right.value >= 0:
        return _repeated_product(context, left, right.value, weak)
    return _formula(formulas.integer_power)(context, left, right, weak)


def _power_of_floats(context: Context, left: Value, right: Value, weak: bool) -> Value:
    # The GPU's pow is no more accurate than two products, but the CPU's is.
    if isinstance(right, Constant) and right.value in range(5 if context.options.target == "cuda" else 3):
        return _repeated_product(context, left, int(right.value), weak)
    if isinstance(right, Constant) and right.value == -1:
        return context.compute(ops.DIVIDE, Constant(left.type, 1.0), left)
    return context.compute(ops.MATH, left, right, name="pow")


_BITWISE = {"and_": _plain(ops.AND), "or_": _plain(ops.OR), "xor": _plain(ops.XOR)}
_INTEGER: dict[str, Rule] = {
    **_BITWISE,
    "add": _add_integers,
    "sub": _subtract,
    "mul": _multiply,
    "floordiv": lambda context, left, right, weak: _divide_integers(context, left, right, weak, False),
    "mod": lambda context, left, right, weak: _divide_integers(context, left, right, weak, True),
    "lshift": lambda context, left, right, weak: _shift(context, left, right, weak, ops.SHIFT_LEFT),
    "rshift": lambda context, left, right, weak: _shift(context, left, right, weak, ops.SHIFT_RIGHT),
    "pow": _power_of_integers,
}
_REAL: dict[str, dict[str, Rule]] = {
    "bool": {**_BITWISE, "add": _plain(ops.OR), "mul": _plain(ops.AND)},
    "signed": _INTEGER,
    "unsigned": _INTEGER,
    "float": {
        "add": _plain(ops.ADD),
        "sub": _plain(ops.SUBTRACT),
        "mul": _plain(ops.MULTIPLY),
        "truediv": _plain(ops.DIVIDE),
        "floordiv": _formula(formulas.float_floor_divide),
        "mod": _formula(formulas.float_modulo),
        "pow": _power_of_floats,
    },
}


def binary(context: Context, name: str, left: Abstract, right: Abstract) -> Abstract | None:
    """Apply a binary operator other than a comparison to two numbers. Return None if it does not take them."""
    if name == "divmod":
        halves = [binary(context, half, left, right) for half in ("floordiv", "mod")]
        return None if halves[0] is None else abstract.lift(tuple(halves))
    number = context.rules.operand_type(name, type_of(left), type_of(right))
    if name == "pow" and number.weak and number.type.is_integer and isinstance(right, Static) and right.value < 0:
        number = abstract.WEAK_FLOAT
    if name not in (("add", "sub", "mul", "truediv", "pow") if number.complex else _REAL[number.type.kind]):
        return None
    if isinstance(left, Static) and isinstance(right, Static):
        folded = _fold(context, name, left, right, number)
        if folded is not None:
            return folded
    if number.complex:
        return complex_arithmetic.binary(context, name, left, right, number)
    if number.weak and number.type.is_integer:
        return _on_ints(context, name, left, right)
    if name in (*_BITWISE, "rshift"):  # These pass on a demand for low bits, but NumPy converts all of an int.
        for side in (left, right):
            require_whole(context, side)
    working = working_type(number.type)
    operands = [cast(context, to_real(context, side, number.type), working) for side in (left, right)]
    result = _REAL[number.type.kind][name](context, operands[0], operands[1], number.weak)
    return from_ssa(cast(context, result, number.type), number.weak)


def _is_unsigned(value: Abstract) -> bool:
    if isinstance(value, Static):
        return bool(types.I64.maximum < value.value <= types.U64.maximum)
    return number_type(value) == abstract.WEAK_UINT


def _int_operand(context: Context, value: Abstract, type: types.Type) -> Value:
    if not isinstance(value, Static):
        return with_signedness(context, to_real(context, value), type)
    return with_signedness(context, to_real(context, value, types.U64 if _is_unsigned(value) else types.I64), type)


def _on_ints(context: Context, name: str, left: Abstract, right: Abstract) -> Abstract:
    """Apply an operator to Python's ints. They are i64, but for what a 64-bit mask leaves, which needs a u64."""
    if name == "mod" and isinstance(right, Static) and right.value == 1 << 64:
        name, right = "and_", Static(types.U64.maximum)
    unsigned = name in (*_BITWISE, "rshift", "floordiv", "mod") and (_is_unsigned(left) or _is_unsigned(right))
    type = types.U64 if unsigned else types.I64
    operands = [_int_operand(context, side, type) for side in (left, right)]
    result = _INTEGER[name](context, operands[0], operands[1], True)
    constant = right.value if isinstance(right, Static) else 0
    below_sign_bit = {
        "and_": any(isinstance(side, Static) and 0 <= side.value <= types.I64.maximum for side in (left, right)),
        "mod": not _is_unsigned(right),
        "rshift": constant > 0,
        "floordiv": constant > 1,
    }
    return from_ssa(with_signedness(context, result, types.I64) if below_sign_bit.get(name) else result, True)


def _fold(context: Context, name: str, left: Static, right: Static, number: NumberType) -> Abstract | None:
    """Let Python and NumPy compute a constant. Return None where Python raises, so that the run-time check does."""
    function = getattr(operator, name)
    if number.weak and not number.type.is_float:
        growth = {"pow": abs(left.value).bit_length() - 1, "lshift": 1}.get(name, 0)
        if growth * right.value > _LARGEST_CONSTANT_BITS and right.value > 0:
            raise CompileError(f"this constant has more than {_LARGEST_CONSTANT_BITS} bits")
        try:
            return Static(function(left.value, right.value))
        except (ZeroDivisionError, ValueError):
            return None
    if number.weak:
        try:
            result = function(left.value, right.value)
            if isinstance(result, complex) == number.complex:
                return Static(result)
        except ArithmeticError:
            pass
    typed = number._replace(weak=False)
    operands = [context.static(convert(context, side, typed), "an operand") for side in (left, right)]
    if name == "pow" and number.type.is_integer and operands[1] < 0:
        return None
    with np.errstate(all="ignore"):
        return convert(context, Static(function(*operands)), number)


def unary(context: Context, name: str, operand: Abstract) -> Abstract | None:
    """Apply `neg`, `pos`, `abs` or `invert` to a number. Return None if it does not take it."""
    number = context.rules.unary_type(name, type_of(operand))
    type, compute = number.type, context.compute
    if (name == "invert" and type.is_float) or (name in ("neg", "pos") and type is types.BOOL):
        return None
    if isinstance(operand, Static):
        value = int(operand.value) if number == abstract.WEAK_INT else operand.value
        with np.errstate(all="ignore"):
            return Static(getattr(operator, name)(context.static(convert(context, Static(value), number), name)))
    if number == abstract.WEAK_UINT and name in ("neg", "invert"):
        return unary(context, name, Scalar(_int_operand(context, operand, types.I64), True))
    parts = [cast(context, part, working_type(type)) for part in to_parts(context, operand, number)]
    if name == "neg" and type.is_float:
        parts = [compute(ops.NEGATE, part) for part in parts]
    elif name == "neg":
        parts = [_subtract(context, zero(type), parts[0], number.weak)]
    elif name == "invert":
        ones = ALWAYS if type is types.BOOL else Constant(type, -1 if type.kind == "signed" else type.maximum)
        parts = [compute(ops.XOR, parts[0], ones)]
    elif name == "abs" and type.is_float:
        parts = [compute(ops.MATH, *parts, name="hypot" if number.complex else "fabs")]
    elif name == "abs" and type.kind == "signed":
        parts = [compute(ops.MAXIMUM, parts[0], _subtract(context, zero(type), parts[0], number.weak))]
    return from_parts([cast(context, part, type) for part in parts], number.weak)
