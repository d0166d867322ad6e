"""Operations on the bits of an integer, within its own width. A Python int has 64."""

from __future__ import annotations

from typing import Any

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.lowering.intrinsic import Expansion, Intrinsic, intrinsic
from bytewarp.lowering.intrinsics.arguments import Int, example, reinterpret, weak_int, word
from bytewarp.lowering.llvm.builder import Operand
from bytewarp.tracer import types
from bytewarp.tracer.context import Context
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Constant, Operation, Value
from bytewarp.tracer.types import U32
from bytewarp.tracer.values.abstract import Abstract, NumberType, Scalar, number_type

__all__ = [
    "popcount",
    "leading_zeros",
    "trailing_zeros",
    "reverse",
    "multiply_high",
    "funnel_shift_left",
    "funnel_shift_right",
    "permute",
]


def _integers(context: Context, *values: Abstract) -> tuple[list[Value], bool]:
    """Return integers in their common type, and whether that is Python's int."""
    kinds: list[NumberType] = []
    for value in values:
        kind = number_type(value)
        if kind is None or not kind.type.is_integer:
            raise CompileError(f"a bit operation needs an integer, not {context.describe(value)}")
        kinds.append(kind)
    typed = list(dict.fromkeys(kind.type for kind in kinds if not kind.weak))
    if len(typed) > 1:
        raise CompileError(f"a bit operation needs integers of one type, not {' and '.join(map(str, kinds))}")
    return [context.scalar(value, typed[0] if typed else types.I64) for value in values], not typed


def _unsigned(context: Context, value: Abstract) -> Value:
    (number,), _ = _integers(context, value)
    return reinterpret(context, number, types.integer(number.type.bits, False))


@Primitive
def popcount(context: Context, value: Abstract) -> Int:
    """Return the number of set bits."""
    return weak_int(context, context.compute(ops.POPCOUNT, _unsigned(context, value)))


@Primitive
def leading_zeros(context: Context, value: Abstract) -> Int:
    """Return the number of clear bits above the highest set one. For 0, that is the width."""
    return weak_int(context, context.compute(ops.LEADING_ZEROS, _unsigned(context, value)))


@Primitive
def trailing_zeros(context: Context, value: Abstract) -> Int:
    """Return the number of clear bits below the lowest set one. For 0, that is the width."""
    number = _unsigned(context, value)
    clear = context.compute(ops.XOR, number, Constant(number.type, number.type.maximum))
    below = context.compute(ops.AND, clear, context.compute(ops.SUBTRACT, number, Constant(number.type, 1)))
    return weak_int(context, context.compute(ops.POPCOUNT, below))


def _reverse(emitter: Any, _: Operation, value: Operand) -> Any:
    return emitter.call(value.type, f"llvm.bitreverse.{value.type}", value)


@intrinsic(name="bits_reverse", nvptx=_reverse, cpu=_reverse)
def reverse(context: Context, value: Abstract) -> Scalar:
    """Return the bits in the opposite order."""
    operands, weak = _integers(context, value)
    return Scalar(context.emit(reverse, operands, [operands[0].type])[0], weak)


reverse.example = example(lambda x: reverse(x[0]))


def _multiply_high(emitter: Any, operation: Operation, *factors: Operand) -> Any:
    type = operation.result.type
    if emitter.dialect == "nvptx" and type.bits >= 32:
        return emitter.assembly(f"mul.hi.{type.kind[0]}{type.bits} $0, $1, $2;", operation, factors)
    wide = [emitter.cast("sext" if type.kind == "signed" else "zext", it, f"i{2 * type.bits}") for it in factors]
    return emitter.cast("trunc", emitter.binary("lshr", emitter.binary("mul", *wide), type.bits), type)


@intrinsic(name="bits_multiply_high", nvptx=_multiply_high, cpu=_multiply_high)
def multiply_high(context: Context, a: Abstract, b: Abstract) -> Scalar:
    """Return the upper half of the full product."""
    operands, weak = _integers(context, a, b)
    return Scalar(context.emit(multiply_high, operands, [operands[0].type])[0], weak)


multiply_high.example = example(lambda x: multiply_high(x[0], x[1]))


def _funnel(side: str, behaviour: Any, doc: str) -> Intrinsic:
    def rule(context: Context, high: Abstract, low: Abstract, count: Abstract) -> Scalar:
        operands = [word(context, value, "an operand of a funnel shift") for value in (low, high, count)]
        return Scalar(context.emit(declared, operands, [U32])[0])

    rule.__name__, rule.__doc__ = f"funnel_shift_{side}", doc
    declared: Intrinsic = Intrinsic(
        rule,
        name=f"bits_{rule.__name__}",
        nvptx=f"shf.{side[0]}.wrap.b32 $0, $1, $2, $3;",
        cpu=Expansion(lambda low, high, count: behaviour(_join(high, low), count & 31)),
        example=example(lambda x: declared(x[0], x[1], x[2])),
    )
    return declared


def _join(high: Any, low: Any) -> Any:
    return np.uint64(high) << 32 | low


funnel_shift_left = _funnel(
    "left",
    lambda both, count: both << count >> 32,
    "Shift two joined 32-bit words left by `count % 32`, and return the upper one. With equal words it rotates.",
)
funnel_shift_right = _funnel(
    "right",
    lambda both, count: both >> count,
    "Shift two joined 32-bit words right by `count % 32`, and return the lower one.",
)


def _permute(low: Any, high: Any, selector: Any) -> Any:
    result = np.uint64(0)
    for place in range(4):
        digit = selector >> 4 * place
        byte = _join(high, low) >> 8 * (digit & 7) & 0xFF
        result |= ((byte >> 7) * 0xFF if digit & 8 else byte) << 8 * place
    return result


@intrinsic(name="bits_permute", nvptx="prmt.b32 $0, $1, $2, $3;", cpu=Expansion(_permute))
def permute(context: Context, high: Abstract, low: Abstract, selector: Abstract) -> Scalar:
    """Pick four bytes from two joined 32-bit words, one for each hexadecimal digit of `selector`.

    Digits 0 to 3 name the bytes of `low`, and 4 to 7 those of `high`. Adding 8 fills the byte with its sign.
    """
    operands = [word(context, value, "an operand of permute") for value in (low, high, selector)]
    return Scalar(context.emit(permute, operands, [U32])[0])


permute.example = example(lambda x: permute(x[0], x[1], 0x5140))
