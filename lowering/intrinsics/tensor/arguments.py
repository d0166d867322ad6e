"""What the rules of this package share: reading their arguments, and 32-bit address arithmetic."""

from __future__ import annotations

from typing import Any

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.lowering.intrinsic import Effect, Expansion
from bytewarp.tracer import types
from bytewarp.tracer.context import Context
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Constant, Opcode, Value
from bytewarp.tracer.types import I32, I64, U32, U64, Type
from bytewarp.tracer.values.abstract import Abstract, Scalar, Struct, Tuple

SYNCHRONISES = Effect.READ | Effect.WRITE | Effect.ORDER


def _nothing(*operands: Any, **attributes: Any) -> None:
    pass


NOTHING = Expansion(_nothing)
"""The CPU's form of a wait or fence for asynchronous work, which the CPU finishes as it is issued."""


def several(context: Context, value: Abstract) -> list[Abstract]:
    """Return the items of a tuple, or any other value alone."""
    value = context.plain(value)
    return list(value.items) if isinstance(value, Tuple) else [value]


def fields_of(context: Context, value: Abstract, cls: type, what: str, hint: str = "") -> dict[str, Any]:
    """Return the fields of an instance of `cls`, and refuse anything else."""
    content = context.content(value)
    if not (isinstance(content, Struct) and issubclass(content.cls, cls)):
        raise CompileError(f"{what} must be a {cls.__name__}, not {context.describe(value)}", hint)
    return content.fields


def ssa_of(value: Abstract) -> Value:
    assert isinstance(value, Scalar)
    return value.ssa


def element_type(dtype: np.dtype[Any], what: str) -> Type:
    type = types.from_dtype(dtype)
    if type is None or type is types.BOOL:
        raise CompileError(f"{what} must hold real numbers, not {dtype}")
    return type


def bounded(context: Context, value: Abstract, limit: int, what: str) -> Value:
    """Return an index below `limit` as an i32. Only a constant may count from the end."""
    index = context.index(value, what)
    message = f"index {{}} is out of bounds for {what} with size {limit}"
    if isinstance(index, Constant):
        if not -(limit + 1) < index.value < max(limit, 1):
            raise CompileError(message.format(index.value))
        return Constant(I32, index.value % limit)
    inside = context.compute(ops.LESS, context.cast(index, U64), Constant(U64, limit))
    context.check(inside, IndexError, message, index, kind="index")
    return context.cast(index, I32)


def require(context: Context, holds: Value, rule: str, *values: Value, kind: str = "index") -> None:
    """Refuse what is known to break a rule, and check the rest at run time."""
    if isinstance(holds, Constant) and not holds.value:
        raise CompileError(rule.format(*(value.value if isinstance(value, Constant) else "?" for value in values)))
    context.check(holds, ValueError, rule, *values, kind=kind)


def require_multiple(context: Context, value: Value, multiple: int, rule: str) -> None:
    if multiple > 1:
        holds = calculate(context, ops.EQUAL, calculate(context, ops.AND, value, multiple - 1), 0)
        require(context, holds, rule, value, kind="alignment")


def in_range(context: Context, value: Abstract, least: int, most: int, what: str) -> Value:
    """Return an integer from `least` to `most` as a u32."""
    number = context.index(value, what)
    inside = (calculate(context, ops.LESS_EQUAL, *pair) for pair in ((Constant(I64, least), number), (number, most)))
    require(context, calculate(context, ops.AND, *inside), f"{what} must be from {least} to {most}, not {{}}", number)
    return context.cast(number, U32)


_FOLDS: dict[Opcode, Any] = {
    ops.ADD: lambda a, b: a + b,
    ops.MULTIPLY: lambda a, b: a * b,
    ops.AND: lambda a, b: a & b,
    ops.OR: lambda a, b: a | b,
    ops.SHIFT_LEFT: lambda a, b: a << b,
    ops.XOR: lambda a, b: a ^ b,
    ops.SHIFT_RIGHT: lambda a, b: a >> b,
    ops.EQUAL: lambda a, b: a == b,
    ops.LESS_EQUAL: lambda a, b: a <= b,
}


def calculate(context: Context, opcode: Opcode, left: Value, right: Value | int) -> Value:
    """Apply an integer operation that cannot overflow, at once if its operands are constant."""
    right = Constant(left.type, right) if isinstance(right, int) else right
    if isinstance(left, Constant) and isinstance(right, Constant) and opcode in _FOLDS:
        type = types.BOOL if opcode in ops.COMPARISONS else left.type
        return Constant(type, _FOLDS[opcode](left.value, right.value))
    return context.compute(opcode, left, right)


def advance(context: Context, pointer: Value, index: Value | int, scale: int = 1) -> Value:
    """Return `pointer + index * scale` bytes."""
    index = Constant(I32, index) if isinstance(index, int) else index
    if isinstance(index, Constant) and not index.value:
        return pointer
    return context.compute(ops.OFFSET, pointer, index, scale=scale, small=True)
