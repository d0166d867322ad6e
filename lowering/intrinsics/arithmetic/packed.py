"""Arithmetic on two float16 or two bfloat16 numbers in one instruction.

Each operand and each result is a pair, such as `bw.load(x, i, 2)` gives. Each result is rounded once.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.lowering.intrinsic import Expansion, Intrinsic, Needs, intrinsic
from bytewarp.lowering.intrinsics.arguments import bits_of, example
from bytewarp.lowering.intrinsics.memory.access import load
from bytewarp.lowering.llvm.builder import Operand
from bytewarp.tracer import types
from bytewarp.tracer.context import Context
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Operation, Value
from bytewarp.tracer.types import BF16, F16, F32, U32
from bytewarp.tracer.values.abstract import Abstract, Scalar, Tuple, number_type

__all__ = ["add", "subtract", "multiply", "fma", "minimum", "maximum", "convert"]

_BFLOAT_ONES, _BFLOAT_MINUS_ONES, _MINUS_ZEROS = 0x3F803F80, 0xBF80BF80, 0x80008000
_AS_FMA: dict[str, Callable[..., tuple[Any, ...]]] = {
    "add": lambda a, b: (a, _BFLOAT_ONES, b),
    "sub": lambda a, b: (b, _BFLOAT_MINUS_ONES, a),
    "mul": lambda a, b: (a, b, _MINUS_ZEROS),
}
"""Before sm_90, bfloat16 has only the fused instruction."""


def _halves(context: Context, pair: Abstract) -> list[Abstract]:
    halves = context.unpack(pair)
    if len(halves) != 2:
        raise CompileError(f"packed arithmetic works on pairs, and this has {len(halves)} items")
    return halves


def _operands(context: Context, pairs: Sequence[Abstract]) -> list[Value]:
    halves = [half for pair in pairs for half in _halves(context, pair)]
    typed = {kind.type for kind in map(number_type, halves) if kind is not None and not kind.weak}
    if typed not in ({F16}, {BF16}):
        given = ", ".join(dict.fromkeys(map(context.describe, halves)))
        raise CompileError(f"packed arithmetic needs all float16 or all bfloat16, not {given}")
    (type,) = typed
    return [context.scalar(half, type) for half in halves]


def _split(emitter: Any, operation: Operation, word: Operand) -> Any:
    return emitter.unpack(emitter.cast("bitcast", word, "<2 x i16>"), [result.type for result in operation.results])


def _needs(operation: Operation) -> Needs:
    plain = operation.results[0].type is F16 and operation.opcode not in (minimum, maximum, convert)
    return Needs() if plain else Needs(80, 70)


def _declare(name: str, instruction: str, behaviour: Callable[..., Any], doc: str) -> Intrinsic:
    def emit(context: Context, *pairs: Abstract) -> Tuple:
        operands = _operands(context, pairs)
        return Tuple(map(Scalar, context.emit(declared, operands, [operands[0].type] * 2)))

    def binary(context: Context, a: Abstract, b: Abstract) -> Tuple:
        return emit(context, a, b)

    def ternary(context: Context, a: Abstract, b: Abstract, c: Abstract) -> Tuple:
        return emit(context, a, b, c)

    def on_gpu(emitter: Any, operation: Operation, *halves: Operand) -> Any:
        type, chosen = operation.results[0].type, instruction
        pairs = zip(halves[::2], halves[1::2], strict=True)
        words = [emitter.cast("bitcast", emitter.pack(pair, vector=True), U32) for pair in pairs]
        if type is BF16 and instruction in _AS_FMA:
            chosen, given = "fma", _AS_FMA[instruction](*words)
            words = [emitter.constant(U32, it) if isinstance(it, int) else it for it in given]
        rounding = ".rn" * (chosen not in ("min", "max"))
        inputs = dict(zip("abc", words, strict=False))
        template = f"{chosen}{rounding}.{type.name}x2 $result, {', '.join(f'${letter}' for letter in inputs)};"
        return _split(emitter, operation, *emitter.asm(template, {"result": U32}, **inputs))

    def on_cpu(*halves: Any) -> Any:
        return [behaviour(*[np.float64(half) for half in halves[side::2]]) for side in (0, 1)]

    rule: Any = ternary if instruction == "fma" else binary
    rule.__name__, rule.__doc__ = name, doc
    operands = 3 if instruction == "fma" else 2
    declared: Intrinsic = Intrinsic(
        rule,
        name=f"packed_{name}",
        needs=_needs,
        nvptx=on_gpu,
        cpu=Expansion(lambda *halves: tuple(on_cpu(*halves))),
        example=example(lambda x: declared(*(load(x, 0, 2),) * operands)[0], "bfloat16"),
    )
    return declared


@Primitive
def _next_float(context: Context, value: Abstract, toward: Abstract) -> Scalar:
    return Scalar(context.compute(ops.MATH, context.scalar(value, F32), context.scalar(toward, F32), name="nextafter"))


def _sum(a: Any, b: Any) -> Any:
    """Return `a + b` rounded to odd in float32, from which a second rounding gives what a single one would."""
    total = a + b
    share = total - a
    rounded = np.float32(total)
    lost = (total - np.float64(rounded)) + ((a - (total - share)) + (b - share))
    if (lost > 0 or lost < 0) and not bits_of(rounded) & 1:
        return _next_float(rounded, np.inf if lost > 0 else -np.inf)
    return rounded


def _least(a: Any, b: Any) -> Any:
    return np.float32(a if a < b or b != b or (a == b and bits_of(a) > bits_of(b)) else b)


add = _declare("add", "add", _sum, "Return `a + b` for each half.")
subtract = _declare("subtract", "sub", lambda a, b: _sum(a, -b), "Return `a - b` for each half.")
multiply = _declare("multiply", "mul", lambda a, b: _sum(a * b, np.float64(-0.0)), "Return `a * b` for each half.")
fma = _declare("fma", "fma", lambda a, b, c: _sum(a * b, c), "Return `a * b + c` for each half.")
minimum = _declare("minimum", "min", _least, "Return the lesser of each half, where a NaN loses.")
maximum = _declare(
    "maximum", "max", lambda a, b: -_least(-a, -b), "Return the greater of each half, where a NaN loses."
)


def _convert_on_gpu(emitter: Any, operation: Operation, low: Operand, high: Operand) -> Any:
    template = f"cvt.rn.{operation.results[0].type.name}x2.f32 $result, $high, $low;"
    return _split(emitter, operation, *emitter.asm(template, {"result": U32}, high=high, low=low))


@intrinsic(name="packed_convert", needs=_needs, nvptx=_convert_on_gpu, cpu=Expansion(lambda low, high: (low, high)))
def convert(context: Context, pair: Abstract, dtype: Abstract) -> Tuple:
    """Round two float32 numbers to float16 or bfloat16."""
    type = types.from_dtype(context.dtype(dtype))
    if type is None or type not in (F16, BF16):
        raise CompileError(f"packed.convert gives float16 or bfloat16, not {context.dtype(dtype)}")
    operands = [context.scalar(half, F32) for half in _halves(context, pair)]
    return Tuple(map(Scalar, context.emit(convert, operands, [type, type])))


convert.example = example(lambda x: convert(load(x, 0, 2), np.float16)[0], "float32")
