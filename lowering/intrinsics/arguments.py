"""Checks and conversions that the rules of many intrinsics share."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Sequence
from typing import Annotated, Any

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.lowering.intrinsic import Example
from bytewarp.lowering.llvm.builder import Operand
from bytewarp.tracer import types
from bytewarp.tracer.context import Context
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Constant, Value
from bytewarp.tracer.types import U32, Type
from bytewarp.tracer.values.abstract import Abstract, Scalar, Static, from_ssa

Int = Annotated[Abstract, "int"]
Bool = Annotated[Abstract, "bool"]
"""Results of rules. The second argument of `Annotated` is the type that the generated stubs give the result."""

ALL_LANES = 0xFFFFFFFF
SCOPES = {"block": "cta", "cluster": "cluster", "device": "gpu", "system": "sys"}
"""PTX's name for each scope."""


def is_none(value: Abstract) -> bool:
    return isinstance(value, Static) and value.value is None


def choice(context: Context, value: Abstract, what: str, choices: Collection[Any]) -> Any:
    """Return the one of `choices` that a compile-time value equals."""
    given = context.static(value, what)
    for option in choices:
        if isinstance(given, str | int | np.integer | None) and given == option:
            return option
    shown = list(map(repr, choices))
    if len(shown) > 8 and all(isinstance(option, int) for option in choices):
        shown[2:-1] = ["..."]
    raise CompileError(f"{what} cannot be {given!r}", f"choose one of {', '.join(shown)}")


def whole_number(context: Context, value: Abstract, what: str, least: int = 0, hint: str = "") -> int:
    """Return a compile-time integer that is at least `least`."""
    given = context.static(value, what, hint)
    if not isinstance(given, int | np.integer) or given < least:
        raise CompileError(f"{what} must be an integer of at least {least}, not {given!r}")
    return operator.index(given)


def word(context: Context, value: Abstract, what: str) -> Value:
    """Return the low 32 bits of an integer."""
    if isinstance(value, Static) and isinstance(value.value, int | np.integer):
        return Constant(U32, int(value.value) & ALL_LANES)
    if isinstance(value, Scalar) and value.type.is_integer:
        return context.cast(value.ssa, U32)
    return context.cast(context.index(value, what), U32)


def weak_int(context: Context, value: Value) -> Abstract:
    return from_ssa(context.cast(value, types.I64), weak=True)


def reinterpret(context: Context, value: Value, type: Type) -> Value:
    return value if value.type is type else context.emit(ops.BITCAST, [value], [type])[0]


def to_bits(context: Context, value: Value) -> Value:
    """Return any scalar's bits as a u32 or, if there are more, a u64."""
    type = value.type
    if type.kind not in ("bool", "pointer"):
        value = reinterpret(context, value, types.integer(type.bits, False))
    return context.cast(value, types.U64 if type.bits > 32 else U32)


def pack_word(context: Context, values: Sequence[Value]) -> Value:
    """Return a u32 with the bits of numbers of one type side by side, the first lowest."""
    packed = to_bits(context, values[0])
    for place, value in enumerate(values[1:], 1):
        moved = context.compute(ops.SHIFT_LEFT, to_bits(context, value), Constant(U32, place * value.type.bits))
        packed = context.compute(ops.OR, packed, moved)
    return packed


def from_bits(context: Context, bits: Value, type: Type) -> Value:
    if type.kind in ("bool", "pointer"):
        return context.cast(bits, type)
    return reinterpret(context, context.cast(bits, types.integer(type.bits, False)), type)


@Primitive
def bits_of(context: Context, value: Abstract) -> Abstract:
    """Return a real number's bits as a uint32 or uint64."""
    return from_ssa(to_bits(context, context.scalar(value)))


def immediate(operand: Operand) -> Operand | str:
    """Return a constant as text to paste into inline PTX, and any other operand as it is."""
    return operand if operand.name.startswith("%") else operand.name


def example(compute: Callable[[Any], Any], dtype: Any = "uint32", **options: Any) -> Example:
    """Return an example whose kernel applies `compute` to an array, and keeps the number that it gives, if any."""

    def kernel(x: Any) -> None:
        result = compute(x)
        if result is not None:
            x[63] = result

    def arguments() -> tuple[Any]:
        small = dtype == "bfloat16"
        return (np.ones(64, types.BF16.dtype if small else dtype),)

    return Example(kernel, arguments, options=tuple(options.items()))
