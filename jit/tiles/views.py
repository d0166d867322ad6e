"""The views of memory that tiles move to and from, as operands of tile operations."""

from __future__ import annotations

from typing import Any

from bytewarp.errors import CompileError
from bytewarp.lowering.intrinsic import Intrinsic
from bytewarp.lowering.intrinsics.tensor import tiles as shared_tiles
from bytewarp.lowering.safety import markers
from bytewarp.lowering.safety.ownership import DisjointSlice, DisjointTile
from bytewarp.tiles import handles
from bytewarp.tiles.handles import Handle, Shape, element_type
from bytewarp.tracer import types
from bytewarp.tracer.context import Context
from bytewarp.tracer.mir.ir import Constant, Value
from bytewarp.tracer.semantics import elements
from bytewarp.tracer.semantics.slicing import require_lengths
from bytewarp.tracer.values.abstract import Abstract, Array, Scalar, Struct
from bytewarp.tracer.values.describe import is_block_array


def read_view(context: Context, view: Any, shape: Shape) -> Array:
    """Return the memory that a tile of this shape is moved to or from."""
    if is_block_array(view, context.heap):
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


def describe_view(context: Context, array: Array) -> tuple[list[Value], dict[str, Any]]:
    """Return the operands and the attributes that stand for a view."""
    unit = context.index(context.adopt(array.layout.unit))
    strides = [elements.scaled(context, stride, unit) for stride in array.strides]
    operands = [array.pointer, *(context.index(number) for number in (*array.shape, *strides))]
    return operands, {"element": element_type(array.dtype).name, "alignment": array.layout.alignment}


def _describe_tile(context: Context, view: Abstract, shape: Shape) -> tuple[list[Value], dict[str, Any]]:
    """As `describe_view`, for a `bw.Tile`."""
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


def describe(context: Context, view: Any, shape: Shape, writes: bool = False) -> tuple[list[Value], dict[str, Any]]:
    content = context.content(view)
    if isinstance(content, Struct) and content.cls is shared_tiles.Tile:
        return _describe_tile(context, view, shape)
    array = read_view(context, view, shape)
    if writes:
        elements.require_writable(array)
    return describe_view(context, array)


def write(context: Context, opcode: Intrinsic, view: Abstract, tile: Handle, **options: Any) -> None:
    shape = tile.shape
    operands, attributes = describe(context, view, shape, writes=True)
    tile = handles.astype(context, tile, types.named(attributes["element"]))
    handles.emit(context, opcode, [*operands, tile.token], [], shape=shape, **attributes, **options)
