"""The functions that make tiles, and that move them to and from memory."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.lowering.intrinsic import Intrinsic
from bytewarp.lowering.intrinsics.arguments import whole_number
from bytewarp.lowering.intrinsics.tensor import tiles as shared_tiles
from bytewarp.lowering.safety import markers
from bytewarp.lowering.safety.ownership import DisjointSlice, DisjointTile
from bytewarp.tiles import handles, indexing, operations
from bytewarp.tiles.handles import Handle, Shape, element_type, read_shape
from bytewarp.tiles.tile import on_tiles, share_length
from bytewarp.tracer import types
from bytewarp.tracer.context import Context
from bytewarp.tracer.interpret.iteration import mapped
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Constant, Value
from bytewarp.tracer.semantics import elements
from bytewarp.tracer.semantics.slicing import is_none, require_lengths
from bytewarp.tracer.values.abstract import Abstract, Array, Range, Scalar, Struct


def _read_view(context: Context, view: Any, shape: Shape) -> Array:
    """Return the memory that a tile of this shape is moved to or from."""
    if isinstance(view, Handle):
        raise CompileError("this needs an array in memory, not a tile")
    view = context.plain(view)
    if isinstance(view, Struct) and view.cls in (DisjointSlice, DisjointTile):
        tile, owner = (context.static(view.fields[name], "the owner") for name in ("_tile", "_owner"))
        if owner != "block":
            raise CompileError("a tile needs the block's own part of a DisjointSlice", 'take out.tile(shape, "block")')
        owned = context.array(view.fields["_array"], "the view")
        view = owned.with_item(0, Scalar(context.compute(markers.OWN, owned.pointer, tile=tile, owner=owner)))
    array = context.array(view, "the view")
    require_lengths(array.shape)
    if array.source is not None or array.pointer.type not in (types.GLOBAL, types.SHARED):
        cause = "a tile moves to and from global or shared memory, and this array may be one thread's own"
        raise CompileError(cause, "load each array first, and compute with the tiles")
    if array.ndim != len(shape):
        raise CompileError(f"a tile of shape {shape} does not have the axes of {context.describe(array)}")
    return array


def _describe_view(context: Context, array: Array) -> tuple[list[Value], dict[str, Any]]:
    """Return the operands and the attributes that stand for a view."""
    unit = context.index(context.adopt(array.layout.unit))
    strides = [elements.scaled(context, stride, unit) for stride in array.strides]
    operands = [array.pointer, *(context.index(number) for number in (*array.shape, *strides))]
    return operands, {"element": element_type(array.dtype).name, "alignment": array.layout.alignment}


def _describe_tile(context: Context, view: Abstract, shape: Shape) -> tuple[list[Value], dict[str, Any]]:
    """As `_describe_view`, for a `bw.Tile`."""
    pointer, geometry = (tile := shared_tiles.View.of(context, view, "the view")).pointer, tile.geometry
    if len(shape) != len(geometry.shape) or (geometry.swizzle and (len(shape) != 2 or shape != geometry.extents)):
        hint = "a swizzled one is moved as a whole matrix, so slice it first" if geometry.swizzle else ""
        raise CompileError(f"a tile of shape {shape} does not fit {geometry} in shared memory", hint)
    strides = [geometry.strides[geometry.stored_axis(axis)] for axis in range(len(shape))]
    operands = [pointer, *(Constant(types.I64, number) for number in (*geometry.extents, *strides))]
    attributes: dict[str, Any] = {"element": geometry.type.name, "alignment": geometry.type.size}
    if geometry.swizzle:
        attributes["geometry"] = tuple(vars(geometry).values())[1:]
    return operands, attributes


def _describe(context: Context, view: Any, shape: Shape, writes: bool = False) -> tuple[list[Value], dict[str, Any]]:
    content = None if isinstance(view, Handle) else context.content(view)
    if isinstance(content, Struct) and content.cls is shared_tiles.Tile:
        return _describe_tile(context, view, shape)
    array = _read_view(context, view, shape)
    if writes:
        elements.require_writable(array)
    return _describe_view(context, array)


def _read(
    context: Context, opcode: Intrinsic, view: Abstract, shape: Abstract, fill: Abstract, *more: Value, **options: Any
) -> Handle:
    extents = read_shape(context, shape)
    operands, attributes = _describe(context, view, extents)
    type = types.named(attributes["element"])
    operands += [context.scalar(fill, type), *more]
    return handles.new_tiles(context, opcode, operands, extents, [type], **attributes, **options)[0]


def _write(context: Context, opcode: Intrinsic, view: Abstract, tile: Handle, **options: Any) -> None:
    shape = handles.require_tile(context, tile, "what is written").shape
    operands, attributes = _describe(context, view, shape, writes=True)
    tile = handles.astype(context, tile, types.named(attributes["element"]))
    handles.emit(context, opcode, [*operands, tile.token], [], shape=shape, **attributes, **options)


@on_tiles
def load(context: Context, view: Abstract, shape: Abstract, fill: Any = 0) -> Handle:
    """Return a tile of constant shape from the view's first corner. What lies beyond the view reads as `fill`."""
    return _read(context, operations.LOAD, view, shape, fill)


@on_tiles
def store(context: Context, view: Abstract, tile: Handle) -> None:
    """Write a tile at the view's first corner, converted as by `astype`. What lies beyond the view is dropped."""
    _write(context, operations.STORE, view, tile)


@on_tiles
def add(context: Context, view: Abstract, tile: Handle) -> None:
    """Add a tile to the view, each element atomically. What lies beyond the view is dropped."""
    _write(context, operations.ADD, view, tile, scope="device", order="relaxed")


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
    (pointer, count, stride), attributes = _describe_view(context, _read_view(context, order, (1,)))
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
    along = indexing.one_axis(context, axis, len(extents))
    depth = None if is_none(stages) else whole_number(context, stages, "the number of stages", 1)
    more, options = ([], {}) if is_none(order) else _describe_order(context, order)
    token = _read(context, operations.STREAM, view, shape, fill, *more, axis=along, stages=depth, **options).token
    length = context.operate("add", _read_view(context, view, extents).shape[along], extents[along] - 1)
    count = context.operate("floordiv", length, extents[along])
    if is_none(order):
        numbers = context.call(range, [count])
    else:
        numbers = mapped(context, handles.partial(_checked_number, count), order)
    return mapped(context, handles.partial(_fetch, view, extents, fill, along, Scalar(token)), numbers)


@on_tiles
def full(context: Context, shape: Abstract, value: Abstract, dtype: Any = None) -> Handle:
    """Return a tile with one value everywhere. The dtype defaults to that of the value."""
    type = None if is_none(dtype) else element_type(context.dtype(dtype))
    return handles.filled(context, read_shape(context, shape), value, type)


def zeros(shape: Any, dtype: Any = np.float64) -> Any:
    """Return a tile of zeros."""
    return full(shape, 0, dtype)


@on_tiles
def arange(context: Context, n: Abstract, dtype: Any = np.int64) -> Handle:
    """Return the tile of the numbers from 0 to `n - 1`."""
    line = handles.positions(context, (whole_number(context, n, "the length of a tile", 1),), 0)
    return handles.astype(context, line, element_type(context.dtype(dtype)))


@on_tiles
def map(context: Context, function: Abstract, *tiles: Any) -> list[Handle]:
    """Apply a function of numbers to each element, with broadcasting. If it returns a tuple, so does `map`.

    The function may branch, loop, raise and read arrays. It may not write them, or wait for other threads.
    """
    if not any(isinstance(tile, Handle) for tile in tiles):
        raise CompileError("tiles.map needs at least one tile")
    return handles.map_all(context, function, tiles)


@on_tiles
def from_values(context: Context, values: Abstract, shape: Abstract, dtype: Any = None) -> Handle:
    """Return the tile whose `values` in this thread are these. The dtype defaults to that of the first."""
    extents, items = read_shape(context, shape), context.unpack(values)
    size = math.prod(extents)
    if len(items) != (count := share_length(context, size)):
        raise CompileError(f"each thread has {count} values of a tile of shape {extents}, not {len(items)}")
    type = context.scalar(items[0]).type if is_none(dtype) else element_type(context.dtype(dtype))
    numbers = [context.scalar(item, type) for item in items]
    (line,) = handles.new_tiles(context, operations.FROM_VALUES, numbers, (size,), [type])
    return indexing.reshape_to(context, line, extents)
