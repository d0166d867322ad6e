"""The longer arithmetic operators, written in device Python on two primitives."""

from __future__ import annotations

from typing import Any

from bytewarp.tracer import types
from bytewarp.tracer.context import Context
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Opcode
from bytewarp.tracer.semantics.conversion import cast, from_parts, to_real, working_type
from bytewarp.tracer.values.abstract import Abstract, from_ssa, number_type

_EXTREMA: dict[str, tuple[Opcode, dict[str, Any]]] = {
    "fmin": (ops.MINIMUM, {"skips_nan": True}),
    "fmax": (ops.MAXIMUM, {"skips_nan": True}),
    "fminimum": (ops.MINIMUM, {}),
    "fmaximum": (ops.MAXIMUM, {}),
}
"""The C library's functions that are core operations."""


@Primitive
def c_math(context: Context, name: Abstract, *operands: Abstract) -> Abstract:
    """Call one of the C library's math functions, in the float type of the first operand."""
    number = number_type(operands[0])
    assert number is not None and number.type.is_float
    function = context.static(name, "the name")
    working = working_type(number.type)
    values = [
        context.index(operand, "the exponent", types.I32)
        if function == "ldexp" and position
        else cast(context, to_real(context, operand, number.type), working)
        for position, operand in enumerate(operands)
    ]
    opcode, attributes = _EXTREMA.get(function, (ops.MATH, {"name": function}))
    return from_ssa(cast(context, context.compute(opcode, *values, **attributes), number.type), number.weak)


@Primitive
def like(context: Context, model: Abstract, *parts: Abstract) -> Abstract:
    """Make a real number of one part, or a complex one of two, with the precision of `model`."""
    number = number_type(model)
    assert number is not None
    return from_parts([to_real(context, part, number.type) for part in parts], number.weak)


def integer_power(base: Any, exponent: Any) -> Any:
    if exponent < 0:
        raise ValueError(f"an integer cannot be raised to the negative power {exponent}; make the base a float")
    result = like(base, 1)
    while exponent:
        if exponent & 1:
            result *= base
        exponent >>= 1
        base *= base if exponent else 1  # A last square could overflow although the result does not.
    return result


def float_modulo(left: Any, right: Any) -> Any:
    rest = c_math("fmod", left, right)
    if rest == 0:
        return c_math("copysign", rest, right)
    return rest + right if (rest < 0) != (right < 0) else rest


def float_floor_divide(left: Any, right: Any) -> Any:
    if right == 0:
        return left / right
    rest = c_math("fmod", left, right)
    # This is a whole number but for rounding, which `floor(left / right)` would get wrong.
    quotient = (left - rest) / right
    if rest != 0 and (rest < 0) != (right < 0):
        quotient -= 1
    if quotient == 0:
        return c_math("copysign", quotient, left / right)
    whole = c_math("floor", quotient)
    return whole + 1 if quotient - whole > 0.5 else whole
