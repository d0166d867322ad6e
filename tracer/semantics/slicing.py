"""Slices with run-time bounds, and assignment to a whole view. Mostly device Python."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.tracer import types
from bytewarp.tracer.context import Context
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.semantics.conversion import to_integer
from bytewarp.tracer.values.abstract import NONE, Abstract, Array, Maybe, Scalar, Slice, Static, lift

_NEEDS_A_TEMPORARY = "these views overlap in a way that needs a temporary; copy through a bw.local array"


def resolve(context: Context, bounds: Slice, extent: Abstract) -> list[Abstract]:
    """Return the first index, the length and the step of a slice of `extent` items."""
    items = [
        item if isinstance(item, Maybe) or _is_none(item) else to_integer(context, item, "a slice's bound")
        for item in bounds.items
    ]
    if all(map(_is_none, items)):
        return [Static(0), extent, Static(1)]
    if isinstance(items[2], Static) and items[2].value == 0:
        raise CompileError("a slice's step cannot be zero")
    return context.unpack(context.call(_resolve, [*items, extent]))


def _is_none(value: Abstract) -> bool:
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
    view = context.array(array, "this")
    return Array.of(view.pointer, context.unpack(shape), context.unpack(strides), view.layout)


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


@Primitive
def _may_alias(context: Context, target: Abstract, source: Abstract) -> bool:
    views = [context.array(view, "this") for view in (target, source)]
    spaces = {view.pointer.type for view in views}
    return views[1].layout.writable and (len(spaces) == 1 or types.GENERIC in spaces)


def unravel(position: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the index of the element at a position in C order."""
    if len(shape) < 2:
        return (position,) * len(shape)
    return (*unravel(position // shape[-1], shape[:-1]), position % shape[-1])


def _broadcast(source: Any, shape: tuple[int, ...]) -> Any:
    if source.ndim > len(shape):
        if len(source) != 1:
            raise ValueError(f"cannot broadcast shape {source.shape} to {shape}")
        return _broadcast(source[0, ...], shape)
    added = len(shape) - source.ndim
    strides = [0] * added
    for have, want, stride in zip(source.shape, shape[added:], strides_of(source)):  # noqa: B905
        if have != want and have != 1:
            raise ValueError(f"cannot broadcast shape {source.shape} to {shape}")
        strides.append(stride if have == want else 0)
    return restrided(source, shape, strides)


def _byte_range(view: Any) -> tuple[int, int]:
    low = high = address_of(view)
    for extent, stride in zip(view.shape, view.strides):  # noqa: B905
        low, high = low + min((extent - 1) * stride, 0), high + max((extent - 1) * stride, 0)
    return low, high + view.itemsize


def _byte(view: Any, position: int) -> int:
    address: int = address_of(view[(*unravel(position, view.shape), ...)])
    return address


def _may_overlap(target: Any, value: Any) -> bool:
    """Say whether `value` is, or holds, a view whose range of addresses meets the target's."""
    if isinstance(value, (tuple, list)):
        return any([_may_overlap(target, item) for item in value])
    if not isinstance(value, np.ndarray) or not _may_alias(target, value):
        return False
    (target_low, target_high), (low, high) = _byte_range(target), _byte_range(value)
    return bool(target.size and low < target_high and target_low < high)


def _rises(itemsize: int, axes: Any) -> bool:
    """Say whether each element lies after the one before, given each axis's stride and extent, outermost first."""
    span, rises = itemsize, True
    for stride, extent, *_ in axes[::-1]:
        rises &= (extent == 1) | (stride >= span)
        span += (extent - 1) * stride
    return rises


def _axes_by_stride(view: Any) -> Any:
    """Return each axis's absolute stride, its extent, the elements that one step passes, and whether it descends."""
    axes = [
        (abs(stride), view.shape[axis], math.prod(view.shape[axis + 1 :]), stride < 0)
        for axis, stride in enumerate(view.strides)
    ]
    return sorted(axes, key=lambda axis: -axis[0])


def _position_at(view: Any, axes: Any, address: int) -> int:
    """Return the position in C order of the element that holds a byte, or -1. The axes must rise."""
    offset, position = address - _byte_range(view)[0], 0
    for stride, extent, passed, descends in axes:
        index = min(max(offset, 0) // max(stride, 1), extent - 1)
        offset -= index * stride
        position += passed * (extent - 1 - index if descends else index)
    return position if 0 <= offset < view.itemsize else -1


def _goes_backwards(target: Any, source: Any) -> bool:
    """Choose the order in which no element is overwritten before it is read."""
    if target.strides == source.strides and target.itemsize == source.itemsize:
        shift: int = address_of(target) - address_of(source)
        if target.ndim == 1 or shift == 0:
            return bool(shift != 0 and (shift > 0) == (target.strides[0] > 0))
        if _rises(target.itemsize, tuple(zip(target.strides, target.shape))):  # noqa: B905
            return shift > 0
    axes = _axes_by_stride(target)
    forwards = backwards = _rises(target.itemsize, axes)
    for read in range(target.size):
        # One byte of each target element that the source element can touch.
        for offset in range(0, source.itemsize + target.itemsize - 1, target.itemsize):
            written = _position_at(target, axes, _byte(source, read) + min(offset, source.itemsize - 1))
            if written >= 0:
                forwards, backwards = forwards and read <= written, backwards and read >= written
    if not (forwards or backwards):
        raise ValueError(_NEEDS_A_TEMPORARY)
    return not forwards


def _is_mirror(target: Any, source: Any) -> Any:
    if target.ndim > 1 or target.itemsize != source.itemsize or target.dtype.names is not None:
        return False
    stride = target.strides[0]
    return stride == -source.strides[0] and address_of(target) + (len(target) - 1) * stride == address_of(source)


def _put(target: Any, index: Any, value: Any, combine: Any, casts: bool = True) -> None:
    """Write one element. One that comes from an array is cast, and so wraps where a lone number must fit."""
    if combine is not None and target.dtype.kind in "biu" and isinstance(value, (float, np.floating)):
        raise TypeError(f"an array of {target.dtype} cannot be updated in place by a float")
    value = value if combine is None else combine(target[index], value)
    wraps = (casts or combine is not None) and target.dtype.kind == "i"
    target[index] = target.dtype.type(value) if wraps else value


def assign(target: Any, value: Any, combine: Any) -> None:
    """Do `target[...] = value`, or with `combine` an in-place operator, as if `value` were copied first."""
    size = target.size
    if isinstance(value, (tuple, list, range)) and target.dtype.names is None:
        # NumPy makes an array of the sequence first, unless it can store the items as they are.
        if (combine is not None or _depth(value) < target.ndim) and _may_overlap(target, value):
            _assign_own_rows(target, value, combine)
        else:
            _assign_sequence(target, value, combine)
    elif not isinstance(value, np.ndarray) or value.ndim == 0:
        casts = isinstance(value, np.ndarray)
        value = value[()] if casts else value
        for position in range(size):
            _put(target, unravel(position, target.shape), value, combine, casts)
    else:
        source = _broadcast(value, target.shape)
        if _may_alias(target, source) and _is_mirror(target, source):
            for position in range((size + 1) // 2):
                near, far = source[position], source[size - 1 - position]
                _put(target, position, near, combine)
                if 2 * position + 1 < size:
                    _put(target, size - 1 - position, far, combine)
            return
        backwards = _may_overlap(target, source) and _goes_backwards(target, source)
        for position in range(size):
            index = unravel(size - 1 - position if backwards else position, target.shape)
            _put(target, index, source[index], combine)


def _depth(value: Any) -> int:
    if isinstance(value, (tuple, list)):
        return 1 + (_depth(value[0]) if value else 0)
    return 1 if isinstance(value, range) else getattr(value, "ndim", 0)


def _assign_own_rows(target: Any, rows: Any, combine: Any) -> None:
    """Assign a sequence in which some views are rows of the target, by reading each column before writing it."""
    depth = _depth(rows) - 1
    if not all([isinstance(row, np.ndarray) and row.ndim == depth < target.ndim for row in rows]):
        raise ValueError(_NEEDS_A_TEMPORARY)
    shape, strides = target.shape[target.ndim - depth :], target.strides[target.ndim - depth :]
    rows, axes = [_broadcast(row, shape) for row in rows], _axes_by_stride(target)
    for row in rows:
        if _may_overlap(target, row):
            start = _position_at(target, axes, address_of(row))
            is_row = start >= 0 and start % row.size == 0 and _byte(target, start) == address_of(row)
            steps = [extent == 1 or own == wanted for extent, own, wanted in zip(shape, row.strides, strides)]  # noqa: B905
            if not (is_row and all(steps) and row.itemsize == target.itemsize):
                raise ValueError(_NEEDS_A_TEMPORARY)
    for position in range(math.prod(shape)):
        index = unravel(position, shape)
        _assign_sequence(target[(..., *index)], [row[index] for row in rows], combine)


def _assign_sequence(target: Any, items: Any, combine: Any) -> None:
    if _depth(items) < target.ndim:
        for row in target:
            assign(row, items, combine)
    elif not isinstance(items, range) and len(items) == 1:
        assign(target, items[0], combine)
    elif len(items) != len(target):
        raise ValueError(f"cannot assign {len(items)} values to shape {target.shape}")
    else:
        for position, item in enumerate(items):
            assign(target[position, ...], item, combine)
