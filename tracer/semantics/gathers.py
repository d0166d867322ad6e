"""Indexing by arrays of integers and by masks. Reading gives a new array, and assignment writes in C order."""

from __future__ import annotations

from typing import Any

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.tracer.context import Context
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.semantics import assignment, broadcasting, elements, memory_order
from bytewarp.tracer.semantics.array_values import (
    SHORT_AXIS,
    empty,
    frozen,
    known_shape,
    lazy,
    new_array,
    require,
    require_room,
    to_array,
)
from bytewarp.tracer.semantics.conversion import from_parts, to_element
from bytewarp.tracer.semantics.elements import element, for_each_index, set_element
from bytewarp.tracer.semantics.slicing import is_none, unravel
from bytewarp.tracer.values.abstract import Abstract, Array, Maybe, Method, Partial, Slice, Static, Tuple, lift

_ALL = lift(slice(None))


def items_of(index: Abstract) -> tuple[Abstract, ...]:
    return index.items if isinstance(index, Tuple) else (index,)


def has_index_arrays(context: Context, index: Abstract) -> bool:
    items = items_of(index)
    return any(broadcasting.is_array_like(context, it.items[1] if isinstance(it, Maybe) else it) for it in items)


def _is_ellipsis(item: Abstract) -> bool:
    return isinstance(item, Static) and item.value is ...


def is_mask(item: Abstract) -> bool:
    return isinstance(item, Array) and item.dtype.kind == "b"


_is_constant = Primitive(lambda context, value: isinstance(value, Static))


def nonzero(a: Any) -> tuple[Any, ...]:
    """Device Python: `np.nonzero`. The positions are kept, so there must be room for them."""
    require(a.ndim > 0, "only an array has positions, but this is one number")
    count = 0
    for item in a.flat:
        count += bool(item)
    length = a.size if _is_constant(a.size) else count
    require_room(length, "in place of `x[mask]`, use `np.where`, or a reduction such as `x.sum(where=mask)`")
    positions, count = empty(length, np.int64), 0
    for position, item in enumerate(a.flat):
        if item:
            positions[count] = position
            count += 1
    return tuple([lazy((count,), _coordinate_of(positions, a.shape, axis)) for axis in range(a.ndim)])


def _coordinate_of(positions: Any, shape: tuple[int, ...], axis: int) -> Any:
    return lambda place: np.int64(unravel(positions[place], shape)[axis])


def require_mask_shape(mask: Any, shape: tuple[int, ...]) -> None:
    require(mask.shape == shape, f"a mask of shape {mask.shape} does not match axes of shape {shape}")


def _spelt_out(context: Context, array: Array, index: Abstract) -> list[Abstract]:
    """Return an index with sequences as arrays, and slices for every axis that it leaves out."""
    items = [
        to_array(context, item) if broadcasting.is_array_like(context, item) else context.plain(item)
        for item in items_of(context.plain(index))
    ]
    counts = [item.ndim if isinstance(item, Array) and is_mask(item) else 1 for item in items]
    used = sum(count for item, count in zip(items, counts, strict=True) if not (is_none(item) or _is_ellipsis(item)))
    if used > array.ndim or sum(map(_is_ellipsis, items)) > 1:
        raise CompileError(f"too many indices for {context.describe(array)}")
    place = next((place + 1 for place, item in enumerate(items) if _is_ellipsis(item)), len(items))
    return [*items[:place], *[_ALL] * (array.ndim - used), *items[place:]]


def _locator(context: Context, array: Array, index: Abstract) -> tuple[Array, tuple[Abstract, ...], Abstract]:
    """Return a view, the shape of `array[index]`, and the function from each of its indices to one into the view."""
    basic: list[Abstract] = []
    chosen: dict[int, Abstract] = {}
    runs, in_run = 0, False
    for item in _spelt_out(context, array, index):
        is_advanced = not (isinstance(item, Slice) or is_none(item) or _is_ellipsis(item))
        runs, in_run = runs + (is_advanced and not in_run), is_advanced
        if not is_advanced:
            basic += [] if _is_ellipsis(item) else [item]
            continue
        positions = [item]
        if isinstance(item, Array) and is_mask(item):
            axis = sum(not is_none(each) for each in basic)
            context.call(require_mask_shape, [item, array.shape[axis : axis + item.ndim]])
            positions = context.unpack(context.call(nonzero, [item]))
        for each in positions:
            chosen[len(basic)] = each
            basic.append(_ALL)
    view = context.array(context.operate("getitem", array, tuple(basic)), "this")
    arrays = [to_array(context, each) for each in chosen.values()]
    inner = broadcasting.common_shape(context, [each.shape for each in arrays])
    sliced = [extent for axis, extent in enumerate(view.shape) if axis not in chosen]
    if not chosen:
        return view, view.shape, lift(_unmoved)
    first = min(chosen) if runs == 1 else 0  # NumPy puts the new axes first unless the index arrays are adjacent.
    stretched = tuple(broadcasting.stretched(context, each, inner) for each in arrays)
    locate = Partial(map(lift, (_locate, tuple(chosen), stretched, first)), ())
    return view, (*sliced[:first], *inner, *sliced[first:]), locate


def _locate(axes: tuple[int, ...], arrays: Any, first: int, *index: int) -> tuple[Any, ...]:
    last = first + arrays[0].ndim
    located = [*index[:first], *index[last:]]
    for axis, array in zip(axes, arrays):  # noqa: B905
        located.insert(axis, element(array, index[first:last]))
    return tuple(located)


def _unmoved(*index: int) -> tuple[int, ...]:
    return index


def _gathered(view: Any, locate: Any, *index: int) -> Any:
    return view[locate(*index)]


def gather(context: Context, array: Array, index: Abstract) -> Array:
    """Return `array[index]`."""
    view, shape, locate = _locator(context, array, index)
    result = new_array(context, shape, Partial((Static(_gathered), view, locate), ())).in_byte_order_of(array)
    first, *rest = items = items_of(context.plain(index))
    if not broadcasting.is_array_like(context, first) and has_index_arrays(context, Tuple(rest)):
        return memory_order.reordered(result)  # In memory, NumPy puts the axes of the index arrays first.
    return context.array(memory_order.following(context, result, (array, *items)), "this")


def _put_where(number: Any, target: Any, index: tuple[int, ...], is_set: Any) -> None:
    if is_set:
        set_element(target, index, number)


def _put_located(index: tuple[int, ...], put: Any, view: Any, locate: Any, values: Any) -> None:
    put(view, locate(*index), element(values, index))


def _put_cast(view: Any, place: tuple[Any, ...], item: Any) -> None:
    view[place] = view.dtype.type(item)


def copied(context: Context, array: Array) -> Array:
    """Return a lazy copy. It is kept if a store that it must not see comes before it is read."""
    return context.array(broadcasting.map_elements(context, _same, [array]), "this")


def _same(item: Any) -> Any:
    return item


def scatter(context: Context, array: Array, index: Abstract, value: Abstract) -> None:
    """Do `array[index] = value`."""
    items = items_of(context.plain(index))
    if not broadcasting.is_array_like(context, value):
        number = from_parts(to_element(context, value, elements.element_type(array)))
        if len(items) == 1 and isinstance(mask := context.plain(items[0]), Array) and is_mask(mask):
            known_shape(context, (*array.shape, *mask.shape), SHORT_AXIS)
            context.call(require_mask_shape, [mask, array.shape[: mask.ndim]])
            whole = context.operate("getitem", frozen(context, mask), (..., *[None] * (array.ndim - mask.ndim)))
            return assignment.assign(context, array, whole, Method((Static(_put_where), number)))
        value = number
    put_each(context, array, index, to_array(context, value, array.dtype), _put_cast)


def put_each(context: Context, array: Array, index: Abstract, values: Array, put: Any) -> None:
    """Call `put(view, place, value)` for each element that an index names, where `view[place]` is that element."""
    items = items_of(context.plain(index))
    copies = [copied(context, it) if isinstance(it, Array) and it.ndim and not is_mask(it) else it for it in items]
    view, shape, locate = _locator(context, array, Tuple(copies))
    values = broadcasting.broadcast(context, copied(context, values) if values.ndim else values, shape)
    context.call(for_each_index, [shape, _put_located, put, view, locate, values])
