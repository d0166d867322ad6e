"""Assignment to a whole view, as if the value were copied first. Mostly device Python."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from bytewarp.tracer import types
from bytewarp.tracer.context import ASSIGN, Context, Demand
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.semantics import array_values, broadcasting
from bytewarp.tracer.semantics.broadcasting import broadcast_to
from bytewarp.tracer.semantics.elements import element, for_each_index, set_element
from bytewarp.tracer.semantics.rules import CAPACITY
from bytewarp.tracer.semantics.slicing import address_of, unravel
from bytewarp.tracer.values import abstract
from bytewarp.tracer.values.abstract import Abstract, Array, Reference, Static, lift


def assign(context: Context, target: Array, value: Abstract, put: Any = None) -> None:
    """Do `target[...] = value`. Another `put(target, index, item)` than a store makes it an in-place operator."""
    value = context.plain(value)
    if isinstance(value, Array) and value.ndim:
        fits = put is None and target.source is None and (target.ndim, target.dtype) == (value.ndim, value.dtype)
        if fits and (unfinished := array_values.as_unfinished(value)) is not None:
            array_values.frozen(context, value)  # This counts as its use.
            context.call(_finish_in, [target, *unfinished.items])
            if array_values.pointers_in(unfinished.items[1]):  # The work reads an array while it writes the target.
                array_values.frozen(context, value)
            return
        if put or target.source or value.source:
            array_values.known_shape(context, (*target.shape, *value.shape), array_values.SHORT_AXIS)
        value = array_values.frozen(context, broadcasting.broadcast(context, value, target.shape))
    written, read = array_values.pointers_in(target), array_values.pointers_in(array_values.frozen(context, value))
    if read:
        context.emit(ASSIGN, [*written, *read], targets=len(written), site=context.location)
    may_overlap = (Demand.CHECK_OVERLAP, context.location) in context.demands
    context.call(_assign, [target, value, put or _put, may_overlap])


def _finish_in(target: Any, array: Any, finish: Any) -> None:
    if target.shape == array.shape:
        target[...] = array
        finish(target)
    else:
        broadcast_to(array, target.shape)  # Shapes that do not broadcast are the better error.
        target[...] = array_values.finished_copy(array, finish)


def _put(target: Any, index: tuple[int, ...], item: Any) -> None:
    """Write an element of another array. It is cast, and so wraps where a lone number must fit."""
    set_element(target, index, target.dtype.type(item) if target.dtype.kind == "i" else item)


def update(combine: Any, target: Any, index: tuple[int, ...], item: Any) -> None:
    """With its first argument bound, the `put` of an in-place operator."""
    if target.dtype.kind in "biu" and isinstance(item, (float, np.floating)):
        raise TypeError(f"an array of {target.dtype} cannot be updated in place by a float")
    _put(target, index, combine(element(target, index), item))


def _put_number(index: tuple[int, ...], target: Any, number: Any, put: Any) -> None:
    put(target, index, number)


def _put_element(index: tuple[int, ...], target: Any, source: Any, put: Any) -> None:
    put(target, index, element(source, index))


@Primitive
def _unrolled_indices(context: Context, target: Array) -> Abstract:
    """Return every index of a view that is small enough for all its elements to be read before any is written."""
    shape = [extent.value for extent in target.shape if isinstance(extent, Static)]
    limit = array_values.MAX_REGISTERS if isinstance(target.source, Reference) else array_values.SMALL
    is_small = len(shape) == target.ndim and math.prod(shape) <= limit and target.dtype.names is None
    return lift(tuple(np.ndindex(*shape)) if is_small else None)


def _assign(target: Any, value: Any, put: Any, may_overlap: bool) -> None:
    indices = _unrolled_indices(target)
    if isinstance(value, (tuple, list, range)) and target.dtype.names is None:
        # NumPy makes an array of the sequence first, unless it can store the items as they are.
        if put is _put and _depth(value) >= target.ndim:
            _assign_sequence(target, value, put, may_overlap)
        elif may_overlap and overlaps(target, value):
            _assign_own_rows(target, value, put)
        else:
            _assign_sequence(target, _frozen(value), put, False)
    elif not isinstance(value, np.ndarray) or value.ndim == 0:
        put = set_element if put is _put and not isinstance(value, np.ndarray) else put
        number = value[()] if isinstance(value, np.ndarray) else value
        if indices is None:
            for_each_index(target.shape, _put_number, target, number, put)
        for index in indices or ():
            put(target, index, number)
    elif indices is not None:
        for index, item in [(index, element(value, index)) for index in indices]:
            put(target, index, item)
    elif may_overlap and _has_ample_room():  # A copy is then faster, and far less code, than a search for an order.
        for_each_index(target.shape, _put_element, target, _temporary(value), put)
    elif may_overlap:
        _assign_overlapping(target, value, put)
    else:
        for_each_index(target.shape, _put_element, target, value, put)


def _assign_overlapping(target: Any, source: Any, put: Any) -> None:
    size = target.size
    if _is_in_memory(target) and _is_in_memory(source) and _may_alias(target, source):
        if put is _put and target.dtype == source.dtype and _is_same_view(target, source):
            return  # As in the store that ends `a[i] += b`.
        if _is_mirror(target, source):
            for position in range((size + 1) // 2):
                near, far = source[position], source[size - 1 - position]
                put(target, (position,), near)
                if 2 * position + 1 < size:
                    put(target, (size - 1 - position,), far)
            return
    forwards, backwards = _safe_orders(target, source)
    if forwards:
        for_each_index(target.shape, _put_element, target, source, put)
    elif backwards:
        for position in range(size - 1, -1, -1):
            _put_element(unravel(position, target.shape), target, source, put)
    else:
        for_each_index(target.shape, _put_element, target, _temporary(source), put)


_temporary = Primitive(array_values.in_local_memory)
_has_ample_room = Primitive(lambda context: context.options.rules.capacity > CAPACITY)
_is_in_memory = Primitive(lambda context, array: array.source is None)
_aligned_operands = Primitive(lambda context, array: broadcasting.aligned_operands(context, array))


@Primitive
def _views_in(context: Context, value: Abstract) -> tuple[Abstract, ...]:
    """Return the views of memory that a value is, holds or reads."""
    found = abstract.nested(array_values.frozen(context, value))
    return tuple(view for view in found if isinstance(view, Array) and view.source is None)


@Primitive
def _may_alias(context: Context, target: Array, source: Array) -> bool:
    spaces = {target.pointer.type, source.pointer.type}
    return source.layout.writable and (len(spaces) == 1 or types.GENERIC in spaces)


def overlaps(target: Any, value: Any) -> bool:
    """Say whether the range of addresses of any view that `value` reads meets the target's."""
    found = False
    for written in _views_in(target):
        for read in _views_in(value):
            if _may_alias(written, read):
                (start, end), (low, high) = _byte_range(written), _byte_range(read)
                found |= (written.size > 0) & (low < end) & (start < high)
    return found


def _is_same_view(target: Any, source: Any) -> Any:
    same = (address_of(target) == address_of(source)) & (target.itemsize == source.itemsize)
    for extent, own, other in zip(target.shape, target.strides, source.strides):  # noqa: B905
        same &= (own == other) | (extent <= 1)
    return same


def _safe_orders(target: Any, source: Any) -> tuple[bool, bool]:
    """Say whether going forwards, and whether going backwards, overwrites no element before it is read."""
    operands = _aligned_operands(source)
    if operands is not None:
        forwards = backwards = True
        for operand in operands:
            orders = _safe_orders(target, operand)
            forwards, backwards = forwards & orders[0], backwards & orders[1]
        return forwards, backwards
    if not (_is_in_memory(target) and _is_in_memory(source)):
        return (not overlaps(target, source),) * 2
    if _is_same_view(target, source) or not overlaps(target, source):
        return True, True
    return _safe_orders_of_views(target, source)


def _safe_orders_of_views(target: Any, source: Any) -> tuple[bool, bool]:
    if target.strides == source.strides and target.itemsize == source.itemsize:
        is_ahead = address_of(target) > address_of(source)
        if target.ndim == 1:
            return is_ahead != (target.strides[0] > 0), is_ahead == (target.strides[0] > 0)
        if _rises(target.itemsize, tuple(zip(target.strides, target.shape))):  # noqa: B905
            return not is_ahead, is_ahead
    axes = _axes_by_stride(target)
    forwards = backwards = _rises(target.itemsize, axes)
    for read in range(target.size):
        # One byte of each target element that the source element can touch.
        for offset in range(0, source.itemsize + target.itemsize - 1, target.itemsize):
            written = _position_at(target, axes, _byte(source, read) + min(offset, source.itemsize - 1))
            if written >= 0:
                forwards, backwards = forwards and read <= written, backwards and read >= written
    return forwards, backwards


def _byte_range(view: Any) -> tuple[int, int]:
    low = high = address_of(view)
    for extent, stride in zip(view.shape, view.strides):  # noqa: B905
        low, high = low + min((extent - 1) * stride, 0), high + max((extent - 1) * stride, 0)
    return low, high + view.itemsize


def _byte(view: Any, position: int) -> int:
    address: int = address_of(view[(*unravel(position, view.shape), ...)])
    return address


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


def _is_mirror(target: Any, source: Any) -> Any:
    if target.ndim > 1 or target.itemsize != source.itemsize or target.dtype.names is not None:
        return False
    stride = target.strides[0]
    return stride == -source.strides[0] and address_of(target) + (len(target) - 1) * stride == address_of(source)


def _depth(value: Any) -> int:
    if isinstance(value, (tuple, list)):
        return 1 + (_depth(value[0]) if value else 0)
    return 1 if isinstance(value, range) else getattr(value, "ndim", 0)


def _assign_own_rows(target: Any, rows: Any, put: Any) -> None:
    """Assign a sequence in which some views are rows of the target, by reading each column before writing it."""
    depth = _depth(rows) - 1
    views = [isinstance(row, np.ndarray) and _is_in_memory(row) and row.ndim == depth < target.ndim for row in rows]
    if not (_is_in_memory(target) and all(views)):
        return _assign_copy(target, rows, put)
    shape, strides = target.shape[target.ndim - depth :], target.strides[target.ndim - depth :]
    rows, axes = [broadcast_to(row, shape) for row in rows], _axes_by_stride(target)
    for row in rows:
        if overlaps(target, row):
            start = _position_at(target, axes, address_of(row))
            is_row = start >= 0 and start % row.size == 0 and _byte(target, start) == address_of(row)
            steps = [extent == 1 or own == wanted for extent, own, wanted in zip(shape, row.strides, strides)]  # noqa: B905
            if not (is_row and all(steps) and row.itemsize == target.itemsize):
                return _assign_copy(target, rows, put)
    for position in range(math.prod(shape)):
        index = unravel(position, shape)
        _assign_sequence(target[(..., *index)], [row[index] for row in rows], put, False)


def _assign_copy(target: Any, items: Any, put: Any) -> None:
    _assign(target, broadcast_to(_temporary(array_values.asarray(items)), target.shape), put, False)


def _assign_sequence(target: Any, items: Any, put: Any, may_overlap: bool) -> None:
    if _depth(items) < target.ndim:
        for row in target:
            _assign(row, items, put, may_overlap)
    elif not isinstance(items, range) and len(items) == 1:
        _assign_item(target, items[0], put, may_overlap)
    elif target.ndim == 0 or len(items) != len(target):
        raise ValueError(f"cannot assign {len(items)} values to shape {target.shape}")
    else:
        for position, item in enumerate(items):
            _assign_item(target[position, ...], item, put, may_overlap)


def _assign_item(target: Any, item: Any, put: Any, may_overlap: bool) -> None:
    is_array = isinstance(item, np.ndarray) and item.ndim
    _assign(target, _frozen(broadcast_to(item, target.shape)) if is_array else item, put, may_overlap)


_frozen = Primitive(array_values.frozen)
