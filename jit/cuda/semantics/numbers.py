"""Numba's number types. None is weak: a Python int is an int64, and a Python float a float64."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bytewarp.cuda import types as numba_types
from bytewarp.errors import CompileError
from bytewarp.tracer import types
from bytewarp.tracer.context import Context
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.mir.ir import Value
from bytewarp.tracer.semantics.conversion import convert
from bytewarp.tracer.semantics.slicing import UNKNOWN_LENGTH
from bytewarp.tracer.values.abstract import (
    Abstract,
    Array,
    Complex,
    Layout,
    NumberType,
    Scalar,
    Static,
    natural_alignment,
    number_type,
)

BOOL, INT32, INT64, UINT32, UINT64, FLOAT32, FLOAT64 = map(
    NumberType, (types.BOOL, types.I32, types.I64, types.U32, types.U64, types.F32, types.F64)
)
ROUNDINGS = {"rd": "floor", "rn": "rint", "ru": "ceil", "rz": "trunc"}
"""The C function that rounds to a whole number in each of CUDA's modes."""


def primitive(name: str) -> Callable[[Callable[..., Any]], Any]:
    """Make a rule a Primitive. The name is the one in messages, and tells it from its kin in the disk cache."""

    def declare(rule: Callable[..., Any]) -> Primitive:
        rule.__name__ = rule.__qualname__ = name
        return Primitive(rule)

    return declare


def type_of(value: Abstract) -> NumberType | None:
    """Return the type of a number. A literal that only a uint64 can hold is one."""
    number = number_type(value)
    if isinstance(value, Static) and isinstance(value.value, int) and value.value > types.I64.maximum:
        return UINT64
    return number and number._replace(weak=False)


def typed(value: Abstract) -> Abstract:
    """Return a Python number as the NumPy scalar that Numba takes it for, and any other value as it is."""
    if isinstance(value, Scalar):
        return Scalar(value.ssa) if value.weak else value
    if isinstance(value, Complex):
        return Complex(map(typed, value.items))
    number = type_of(value)
    if number is None or not isinstance(value, Static) or isinstance(value.value, np.generic):
        return value
    try:
        return Static(number.dtype.type(value.value))
    except OverflowError:
        raise CompileError(f"the integer {value.value:#x} does not fit 64 bits") from None


def cast(context: Context, value: Abstract, number: NumberType) -> Abstract:
    """Convert as C does: an integer that does not fit wraps."""
    return convert(context, typed(context.number(value)), number)


@functools.cache
def promote(left: NumberType, right: NumberType) -> NumberType:
    """Return the least type that holds both, which is float64 for uint64 and a signed integer."""
    number = NumberType.of_dtype(np.add.resolve_dtypes((left.dtype, right.dtype, None))[2])
    assert number is not None
    return number


def common_type(context: Context, values: Sequence[Abstract], function: str) -> NumberType:
    """Return the type to which a function converts its arguments, which must be numbers."""
    numbers = []
    for value in map(context.number, values):
        if (number := type_of(value)) is None:
            raise CompileError(f"{function}() needs a number, but this is {context.describe(value)}")
        numbers.append(number)
    return functools.reduce(promote, numbers)


def dtype_of(context: Context, value: Abstract) -> np.dtype[Any]:
    """Return the dtype that a type object or one of NumPy's names stands for."""
    given = context.static(value, "a dtype")
    if not numba_types.is_type(given):
        return context.dtype(value)
    context.reads.fixed(given, "name")  # The disk cache cannot tell type objects apart otherwise.
    if not isinstance(found := numba_types.as_type(given), numba_types.Element):
        raise CompileError(f"{given} is not the type of a number or a record")
    return context.dtype(Static(found.dtype))


def pointer_to(pointer: Value, dtype: np.dtype[Any]) -> Array:
    """Return what a `CPointer` is in a kernel: an array of unknown length."""
    layout = Layout(dtype, dtype.itemsize, natural_alignment(dtype), False)
    return Array.of(pointer, [Static(UNKNOWN_LENGTH)], [Static(1)], layout)
