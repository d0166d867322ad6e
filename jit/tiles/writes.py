"""Assignment with tiles: to the elements of one, and from one to an array."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.lowering.intrinsics.collectives import warp
from bytewarp.lowering.intrinsics.collectives.barriers import sync_any, sync_threads
from bytewarp.lowering.intrinsics.position import thread_rank
from bytewarp.tiles import duplicates, handles, indexing, operations, views
from bytewarp.tiles.handles import Handle, Shape, map_one, partial, positions
from bytewarp.tiles.lower.layouts import WARP
from bytewarp.tracer.context import Context
from bytewarp.tracer.semantics.broadcasting import broadcast, is_array_like
from bytewarp.tracer.types import BOOL, Type
from bytewarp.tracer.values.abstract import Abstract, Array, Scalar, Static


def _fitted(context: Context, value: Handle, shape: Shape) -> Handle:
    """Give a tile as many axes as a shape to which it must broadcast. It may have leading axes of 1 to spare."""
    extents = (1,) * len(shape) + value.shape
    spare, own = extents[: value.ndim], extents[value.ndim :]
    if math.prod(spare) > 1 or any(have not in (1, want) for have, want in zip(own, shape, strict=True)):
        raise CompileError(f"cannot broadcast shape {value.shape} to {shape}")
    return indexing.reshape_to(context, value, own)


def _is_in_span(position: Any, start: int, step: int, length: int) -> Any:
    distance = (position - start) * (1 if step > 0 else -1)
    return (distance >= 0) & (distance < length * abs(step)) & (distance % abs(step) == 0)


def _place_in_span(position: Any, start: int, step: int, length: int) -> Any:
    return np.minimum(np.maximum((position - start) // step, 0), length - 1)


def _replaced(new: Any, old: Any, *conditions: Any) -> Any:
    return new if all(conditions) else old


def assigned(context: Context, tile: Handle, index: Sequence[Handle | Abstract], value: Handle | Abstract) -> Handle:
    """Return what a tile is after `tile[index] = value`."""
    if isinstance(value, Abstract) and not is_array_like(context, value):
        value = Scalar(context.scalar(value, tile.type))
    if len(index) == 1 and isinstance(mask := handles.with_tiles(context, index)[0], Handle) and mask.type is BOOL:
        if mask.shape != tile.shape[: mask.ndim]:
            raise CompileError(f"a mask of shape {mask.shape} does not match a tile of shape {tile.shape}")
        if not isinstance(value, Scalar):
            raise CompileError(
                "the elements of a tile that a mask selects can be assigned only a number", "use np.where"
            )
        return map_one(context, _replaced, value, tile, handles.padded(context, mask, 0, tile.ndim - mask.ndim))
    read = indexing.index_of_tile(context, tile, index)
    if read.inner:
        raise CompileError("a tile's elements cannot be assigned through a tile of indices", "use a mask, or np.where")
    spans = {axis: span for axis, span in read.kept if axis is not None and span != range(tile.shape[axis])}
    if not isinstance(value, Scalar):
        given = handles.as_tile(context, handles.with_tiles(context, [value], read.shape)[0], "the value")
        given = _fitted(context, handles.astype(context, given, tile.type), read.shape)
        places = {axis: place for place, (axis, _) in enumerate(read.kept)}
        value = handles.transpose(context, given, [places.get(axis) for axis in range(tile.ndim)])
    conditions = [map_one(context, np.equal, positions(context, tile.shape, axis), at) for axis, at in read.picked]
    for axis, span in spans.items():
        line, bounds = positions(context, tile.shape, axis), (span.start, span.step, len(span))
        conditions.append(map_one(context, _is_in_span, line, *bounds))
        if isinstance(value, Handle) and value.shape[axis] > 1:
            value = indexing.along_axis(context, value, map_one(context, _place_in_span, line, *bounds), axis)
    return map_one(context, _replaced, value, tile, *conditions)


def values_of(context: Context, tile: Handle) -> list[Abstract]:
    """Return this thread's share of a tile."""
    kinds = [tile.type] * handles.share_length(context, tile.size)
    return list(map(Scalar, handles.emit(context, operations.VALUES, [indexing.ravel(context, tile).token], kinds)))


def _same(value: Any) -> Any:
    return value


def _call_on_share(function: Any, rows: Any, size: int, threads: int) -> None:
    for place, row in enumerate(rows):
        if thread_rank() % threads + threads * place < size:
            function(*row)


def tile_of(context: Context, values: Sequence[Abstract], shape: Shape, type: Type) -> Handle:
    """Return the tile of which each thread has these values as its share."""
    numbers = [context.scalar(value, type) for value in values]
    (line,) = handles.new_tiles(context, operations.FROM_VALUES, numbers, (math.prod(shape),), [type])
    return indexing.reshape_to(context, line, shape)


def _barrier(context: Context) -> tuple[Any, Any]:
    """Return the functions with which a tile's threads wait for each other, and vote."""
    if (threads := handles.tile_threads(context)) == handles.block_threads(context):
        return sync_threads, sync_any
    if threads != WARP:
        raise CompileError(
            "a warpgroup cannot write a tile's elements one by one", "loop over `values` and positions()"
        )
    return warp.sync, _warp_sync_any


def _warp_sync_any(predicate: Any) -> Any:
    warp.sync()
    return warp.any(predicate)


def for_each(context: Context, function: Abstract, operands: Sequence[Handle | Abstract], shape: Shape = ()) -> None:
    """Call a function once for each element. It comes after the tile operations before it, and before the next."""
    threads, (wait, _) = handles.tile_threads(context), _barrier(context)
    operands = handles.with_tiles(context, operands, shape)
    shape = handles.broadcast_shape(context, [shape, *(it.shape for it in operands if isinstance(it, Handle))])
    size = math.prod(shape)
    columns = [
        values_of(context, map_one(context, _same, it, shape=shape))
        if isinstance(it, Handle)
        else [it] * handles.share_length(context, size)
        for it in operands
    ]
    context.call(wait)
    context.call(_call_on_share, [function, tuple(zip(*columns, strict=True)), size, threads])
    context.call(wait)


def _put(put: Any, view: Any, value: Any, *place: Any) -> None:
    put(view, place, value if isinstance(value, np.generic) else np.asarray(value)[()])


def _assign(view: Any, is_last: Any, value: Any, *place: Any) -> None:
    element = view[*place, ...]  # Each index is checked, even where nothing is written.
    if is_last:
        element[()] = value


def _are_last(context: Context, view: Array, places: Sequence[Any], read: indexing.Index) -> Handle | Abstract:
    """Return the bools that say where an index names an element for the last time."""
    axes = [axis for axis, item in read.picked if isinstance(item, Handle)]
    if math.prod(read.inner) == 1:
        return Static(True)
    number = partial(duplicates.element_number, tuple(view.shape[axis] for axis in axes))
    keys, threads = map_one(context, number, *(places[axis] for axis in axes)), handles.tile_threads(context)
    sizes = keys.size, threads, handles.block_threads(context) // threads
    found = context.call(duplicates.are_last, [tuple(values_of(context, keys)), *sizes, *_barrier(context)])
    return tile_of(context, context.unpack(found), keys.shape, BOOL)


def scatter(context: Context, array: Array, index: Sequence[Any], value: Handle | Abstract, put: Abstract) -> None:
    """Do `array[index] = value`, or for each element `put(view, place, number)` unless that is None."""
    is_store = isinstance(put, Static) and put.value is None
    if is_store and not any(isinstance(item, Handle) or is_array_like(context, item) for item in index):
        return _store(
            context, context.operate("getitem", array, tuple(index)), handles.require_tile(context, value, "this")
        )
    view, places, read = indexing.index_of_array(context, array, index)
    shape = read.shape
    views.read_view(context, view, (1,) * view.ndim)
    if isinstance(value := handles.with_tiles(context, [value], shape)[0], Handle):
        value = _fitted(context, value, shape)
        value = handles.astype(context, value, handles.element_type(view.dtype)) if is_store else value
    if is_store:
        for_each(context, partial(_assign, view), [_are_last(context, view, places, read), value, *places], shape)
    else:
        for_each(context, partial(_put, put, view), [value, *places], shape)


def _store(context: Context, target: Abstract, tile: Handle) -> None:
    """Assign a tile to a whole view. Unlike in `tiles.store`, it must broadcast to the view's shape."""
    if not isinstance(target, Array):
        raise CompileError(
            f"a tile of shape {tile.shape} cannot be assigned to one element", "reduce or index it first"
        )
    own = ((1,) * target.ndim + tile.shape)[tile.ndim :]
    pairs = zip(own, target.shape, strict=True)
    shape = handles.constant_shape(context, [extent if have == 1 else Static(have) for have, extent in pairs])
    tile = _fitted(context, tile, shape)
    broadcast(context, target.restrided(tuple(map(Static, tile.shape)), target.strides), target.shape)
    views.write(context, operations.STORE, target, map_one(context, _same, tile, shape=shape) if own != shape else tile)
