"""Slices with run-time bounds, and the geometry of views as device Python sees it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.tracer import types
from bytewarp.tracer.context import Context
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.semantics.conversion import to_integer
from bytewarp.tracer.values.abstract import NONE, Abstract, Maybe, Scalar, Slice, Static, lift

UNKNOWN_LENGTH = 1 << 48
"""The extent of an array that is a bare pointer, such as one from C++. No kernel may see it, or count from the end."""


def is_unknown(extent: Abstract) -> bool:
    return isinstance(extent, Static) and extent.value == UNKNOWN_LENGTH


def require_lengths(shape: Iterable[Abstract]) -> None:
    if any(map(is_unknown, shape)):
        raise CompileError("a pointer has no known length", "slice it first, as in p[:n]")


def resolve(context: Context, bounds: Slice, extent: Abstract) -> list[Abstract]:
    """Return the first index, the length and the step of a slice of `extent` items."""
    items = [
        item if isinstance(item, Maybe) or is_none(item) else to_integer(context, item, "a slice's bound")
        for item in bounds.items
    ]
    if all(map(is_none, items)):
        return [Static(0), extent, Static(1)]
    if isinstance(items[2], Static) and items[2].value == 0:
        raise CompileError("a slice's step cannot be zero")
    return context.unpack(context.call(_resolve, [*items, extent]))


def is_none(value: Abstract) -> bool:
    return isinstance(value, Static) and value.value is NONE.value


def _clamped(bound: Any, extent: int, lowest: int, default: int) -> int:
    if bound is None:
        return default
    index = int(bound)
    return max(index + extent, lowest) if index < 0 else min(index, extent + lowest)


def _resolve(start: Any, stop: Any, step: Any, extent: int) -> tuple[int, int, int]:
    step = 1 if step is None else int(step)
    if step == 0:
        raise ValueError("a slice's step cannot be zero")
    if step > 0:
        first, last = _clamped(start, extent, 0, 0), _clamped(stop, extent, 0, extent)
    else:
        first, last = _clamped(start, extent, -1, extent - 1), _clamped(stop, extent, -1, -1)
    count = count_steps(first, last, step)
    # A huge step that is never taken would overflow the stride.
    return first, count, step if -(2**31) < step < 2**31 or count > 1 else 1


def count_steps(start: int, stop: int, step: int) -> int:
    """Return `len(range(start, stop, step))`."""
    span = stop - start if step > 0 else start - stop
    # The least 64-bit step has no absolute value.
    return max((span - 1) // abs(max(step, 1 - 2**63)) + 1, 0)


def is_countable(extents: tuple[int, ...]) -> bool:
    """Say whether the bytes in an array of this shape are few enough to be counted without wrapping."""
    count = np.float32(1)
    for extent in extents:
        count *= np.float32(extent)
    return bool(count < 2.0**48)


@Primitive
def restrided(context: Context, array: Abstract, shape: Abstract, strides: Abstract) -> Abstract:
    """Return a view from the same first element. Strides are in the array's own unit."""
    return context.array(array, "this").restrided(context.unpack(shape), context.unpack(strides))


@Primitive
def strides_of(context: Context, array: Abstract) -> Abstract:
    """Return the strides in the array's own unit."""
    return lift(context.array(array, "this").strides)


@Primitive
def address_of(context: Context, array: Abstract) -> Abstract:
    """Return the generic address of the first element."""
    pointer = context.cast(context.array(array, "this").pointer, types.GENERIC)
    return Scalar(context.cast(context.cast(pointer, types.U64), types.I64), True)


@Primitive
def is_writable(context: Context, array: Abstract) -> bool:
    return context.array(array, "this").layout.writable


def unravel(position: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the index of the element at a position in C order."""
    if len(shape) < 2:
        return (position,) * len(shape)
    return (*unravel(position // shape[-1], shape[:-1]), position % shape[-1])
