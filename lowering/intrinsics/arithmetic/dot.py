"""Dot products of small integers, in one instruction."""

from __future__ import annotations

from typing import Any

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.lowering.intrinsic import Expansion, Intrinsic, intrinsic
from bytewarp.lowering.intrinsics.arguments import choice, example, pack_word, word
from bytewarp.tracer import types
from bytewarp.tracer.context import Context
from bytewarp.tracer.library.compile_time import unroll
from bytewarp.tracer.mir.ir import Value
from bytewarp.tracer.types import I32, U32
from bytewarp.tracer.values.abstract import Abstract, Scalar, number_type


def _factors(context: Context, given: Abstract, bits: int, what: str) -> tuple[Value, str]:
    """Return a word of packed integers, and PTX's name for their signedness."""
    is_word = number_type(context.number(given)) is not None
    items, width = ([given], 32) if is_word else (context.unpack(given), bits)
    numbers = [number_type(context.number(item)) for item in items]
    typed = {number.type for number in numbers if number and not (number.weak and number.type.is_integer)}
    if len(items) * width != 32 or typed not in ({types.integer(width, True)}, {types.integer(width, False)}):
        wanted = f"{32 // bits} numbers that are all int{bits} or all uint{bits}, or an int32 or uint32 that holds them"
        raise CompileError(f"{what} must be {wanted}, not {context.describe(given)}")
    (type,) = typed
    return pack_word(context, [context.scalar(item, type) for item in items]), f"{type.kind[0]}32"


def _emit(context: Context, opcode: Intrinsic, bits: int, a: Any, b: Any, total: Any, **attributes: str) -> Scalar:
    (left, a_type), (right, b_type) = _factors(context, a, bits, "a"), _factors(context, b, 8, "b")
    operands = [left, right, word(context, total, "the total")]
    result_type = U32 if a_type == b_type == "u32" else I32
    return Scalar(context.emit(opcode, operands, [result_type], a=a_type, b=b_type, **attributes)[0])


def _field(packed: Any, place: int, bits: int, kind: str) -> Any:
    top = packed << 32 - bits * (place + 1)
    return np.int64(top.view(np.int32) if kind == "s32" else top) >> 32 - bits


def _on_cpu(left: Any, right: Any, total: Any, a: str, b: str, half: str | None = None) -> Any:
    count, first = 4 if half is None else 2, 2 if half == "hi" else 0
    exact = np.int64(total)
    for place in unroll(count):
        exact += _field(left, place, 32 // count, a) * _field(right, first + place, 8, b)
    return exact.astype(np.uint32 if a == b == "u32" else np.int32)


@intrinsic(nvptx="dp4a.$a.$b $0, $1, $2, $3;", cpu=Expansion(_on_cpu))
def dp4a(context: Context, a: Abstract, b: Abstract, total: Any = 0) -> Scalar:
    """Return `total` plus the dot product of four 8-bit integers with four others.

    `a` and `b` are each four int8 or four uint8, such as `bw.load(x, i, 4)` gives, or an int32 or uint32 whose bytes
    they are, the first lowest. The result wraps. It is a uint32 if both are unsigned, and otherwise an int32.
    """
    return _emit(context, dp4a, 8, a, b, total)


@intrinsic(nvptx="dp2a.$half.$a.$b $0, $1, $2, $3;", cpu=Expansion(_on_cpu))
def dp2a(context: Context, a: Abstract, b: Abstract, total: Any = 0, high: Any = False) -> Scalar:
    """Return `total` plus the dot product of two 16-bit integers with the first two of four 8-bit ones.

    With `high`, it takes the last two. The arguments and the result are otherwise as for `dp4a`.
    """
    return _emit(context, dp2a, 16, a, b, total, half="hi" if choice(context, high, "high", (False, True)) else "lo")


dp4a.example = example(lambda x: dp4a(x[0], x[1], x[2]))
dp2a.example = example(lambda x: dp2a(x[0], x[1], x[2]))
