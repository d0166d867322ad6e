"""The functions that make tiles, and that move them to and from memory."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.lowering.intrinsic import Intrinsic
from bytewarp.lowering.intrinsics.arguments import whole_number
from bytewarp.tiles import handles, library, operations, views, writes
from bytewarp.tiles.handles import Handle, element_type, read_shape, share_length
from bytewarp.tiles.tile import on_tiles
from bytewarp.tracer import types
from bytewarp.tracer.context import Context
from bytewarp.tracer.interpret.iteration import mapped
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Value
from bytewarp.tracer.semantics.broadcasting import one_axis
from bytewarp.tracer.semantics.slicing import is_none
from bytewarp.tracer.values.abstract import Abstract, Array, Range, Scalar, Tuple, number_type


def _read(
    context: Context, opcode: Intrinsic, view: Abstract, shape: Abstract, fill: Abstract, *more: Value, **options: Any
) -> Handle:
    extents = read_shape(context, shape)
    operands, attributes = views.describe(context, view, extents)
    type = types.named(attributes["element"])
    operands += [context.scalar(fill, type), *more]
    return handles.new_tiles(context, opcode, operands, extents, [type], **attributes, **options)[0]


@on_tiles
def load(context: Context, view: Abstract, shape: Abstract, fill: Any = 0) -> Handle:
    """Return a tile of constant shape from the view's first corner. What lies beyond the view reads as `fill`."""
    return _read(context, operations.LOAD, view, shape, fill)


@on_tiles
def store(context: Context, view: Abstract, tile: Handle) -> None:
    """Write a tile at the view's first corner, converted as by `astype`. What lies beyond the view is dropped."""
    views.write(context, operations.STORE, view, tile)


@on_tiles
def add(context: Context, view: Abstract, tile: Handle) -> None:
    """Add a tile to the view, each element atomically. What lies beyond the view is dropped."""
    views.write(context, operations.ADD, view, tile, scope="device", order="relaxed")


@on_tiles
def _fetch(context: Context, view: Any, shape: Any, fill: Any, axis: Any, token: Abstract, step: Abstract) -> Handle:
    place = context.scalar(token), context.index(step)
    return _read(context, operations.FETCH, view, shape, fill, *place, axis=context.static(axis, "a stream's axis"))


@Primitive
def _checked_number(context: Context, count: Abstract, number: Abstract) -> Abstract:
    given, limit = context.index(number), context.index(count)
    is_inside = context.compute(ops.LESS, context.cast(given, types.U64), context.cast(limit, types.U64))
    context.check(is_inside, IndexError, "tile {} is out of bounds for a stream of {}", given, limit, kind="index")
    return number


def _describe_order(context: Context, order: Abstract) -> tuple[list[Value], dict[str, Any]]:
    """Return the operands and the attributes that stand for the numbers of a stream's tiles."""
    content = context.content(order)
    if isinstance(content, Range):
        return [context.index(it) for it in (context.call(len, [order]), content.items[0], content.items[2])], {}
    if not (isinstance(content, Array) and content.ndim == 1 and content.dtype.kind in "iu"):
        raise CompileError(f"a stream's order is a range or a 1-D array of integers, not {context.describe(order)}")
    if content.layout.alignment < content.dtype.itemsize:
        raise CompileError("the elements of a stream's order must be aligned")
    (pointer, count, stride), attributes = views.describe_view(context, views.read_view(context, order, (1,)))
    return [count, pointer, stride], {"order": attributes["element"]}


@on_tiles
def stream(
    context: Context,
    view: Abstract,
    shape: Abstract,
    axis: Any = 0,
    fill: Any = 0,
    stages: Any = None,
    order: Any = None,
) -> Any:
    """Return an iterator over the successive tiles of a view along an axis. The last is completed with `fill`.

    Tiles that go into a product are fetched ahead, through `stages` buffers in shared memory. With `order`, a range
    or an array of integers, it gives the tiles that have those numbers.
    """
    extents = read_shape(context, shape)
    along = one_axis(context, axis, len(extents))
    depth = None if is_none(stages) else whole_number(context, stages, "the number of stages", 1)
    more, options = ([], {}) if is_none(order) else _describe_order(context, order)
    token = _read(context, operations.STREAM, view, shape, fill, *more, axis=along, stages=depth, **options).token
    length = context.operate("add", views.read_view(context, view, extents).shape[along], extents[along] - 1)
    count = context.operate("floordiv", length, extents[along])
    if is_none(order):
        numbers = context.call(range, [count])
    else:
        numbers = mapped(context, handles.partial(_checked_number, count), order)
    return mapped(context, handles.partial(_fetch, view, extents, fill, along, Scalar(token)), numbers)


@on_tiles
def full(context: Context, shape: Abstract, value: Handle | Abstract, dtype: Any = None) -> Handle:
    """Return a tile with one value everywhere. The dtype defaults to that of the value."""
    type = None if is_none(dtype) else element_type(context.dtype(dtype))
    return handles.filled(context, read_shape(context, shape), value, type)


def zeros(shape: Any, dtype: Any = np.float64) -> Any:
    """Return a tile of zeros."""
    return full(shape, 0, dtype)


def ones(shape: Any, dtype: Any = np.float64) -> Any:
    """Return a tile of ones."""
    return full(shape, 1, dtype)


@on_tiles
def arange(context: Context, n: Abstract, dtype: Any = np.int64) -> Handle:
    """Return the tile of the numbers from 0 to `n - 1`."""
    if number_type(dtype):
        raise CompileError("tiles.arange takes a length and a dtype", "write `start + tiles.arange(length)`")
    return handles.astype(
        context, handles.positions(context, read_shape(context, Tuple([n])), 0), element_type(context.dtype(dtype))
    )


@on_tiles
def map(context: Context, function: Abstract, *tiles: Handle | Abstract) -> list[Handle]:
    """Apply a function of numbers to each element, with broadcasting. If it returns a tuple, so does `map`.

    The function may branch, loop, raise and read arrays. It may not write them, or wait for other threads.
    """
    if not any(isinstance(tile, Handle) for tile in tiles):
        raise CompileError("tiles.map needs at least one tile")
    return handles.map_all(context, function, tiles)


@on_tiles
def for_each(context: Context, function: Abstract, *tiles: Handle | Abstract) -> None:
    """Call a function of numbers once for each element, with broadcasting and in no order. It may write arrays."""
    if not any(isinstance(tile, Handle) for tile in tiles):
        raise CompileError("tiles.for_each needs at least one tile")
    writes.for_each(context, function, tiles)


def scan(function: Any, *tiles: Any, axis: int = -1) -> Any:
    """Return the running results of an associative `function(earlier, later)` along an axis.

    With several tiles, which broadcast, the function takes and returns tuples of numbers, and so does `scan`.
    """
    return library.scan(function, tiles, axis)


@on_tiles
def from_values(context: Context, values: Abstract, shape: Abstract, dtype: Any = None) -> Handle:
    """Return the tile whose `values` in this thread are these. The dtype defaults to that of the first."""
    extents, items = read_shape(context, shape), context.unpack(values)
    size = math.prod(extents)
    if len(items) != (count := share_length(context, size)):
        raise CompileError(f"each thread has {count} values of a tile of shape {extents}, not {len(items)}")
    type = context.scalar(items[0]).type if is_none(dtype) else element_type(context.dtype(dtype))
    return writes.tile_of(context, items, extents, type)
