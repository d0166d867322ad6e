"""A tile as the tracer's rules see it, and the operations from which all others are built."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.lowering.intrinsic import Intrinsic
from bytewarp.lowering.intrinsics.arguments import whole_number
from bytewarp.tiles import operations
from bytewarp.tracer import types
from bytewarp.tracer.context import Context
from bytewarp.tracer.mir.ir import Value
from bytewarp.tracer.semantics.array_values import frozen, pointers_in, to_array
from bytewarp.tracer.semantics.broadcasting import broadcast, common_shape, is_array_like
from bytewarp.tracer.semantics.elements import element
from bytewarp.tracer.types import Type
from bytewarp.tracer.values.abstract import Abstract, List, Partial, Scalar, Static, Tuple, lift, number_type

Shape = tuple[int, ...]
_MAX_ELEMENTS = 1 << 24
_MAX_REQUESTED = 1 << 16
"""No block has the registers for a longer axis."""


class Handle(NamedTuple):
    """A tile's token, with what is known of it at compile time."""

    token: Value
    shape: Shape
    type: Type

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def block_threads(context: Context) -> int:
    threads = context.options.threads
    if threads is None or threads % 32:
        cause = "a kernel that uses tiles must state its block, which has a multiple of 32 threads"
        raise CompileError(cause, "write @bw.kernel(block=128), for example")
    return threads


def tile_threads(context: Context) -> int:
    """Return the number of threads that share each tile."""
    return context.options.tile_threads or block_threads(context)


def emit(context: Context, opcode: Intrinsic, operands: Sequence[Value], results: Sequence[Type], **more: Any) -> Any:
    """Append a tile operation. It carries the options that its lowering needs."""
    machine = tile_threads(context), context.options.target, context.options.arch
    return context.emit(opcode, operands, results, machine=machine, **more)


def new_tiles(
    context: Context, opcode: Intrinsic, operands: Sequence[Value], shape: Shape, kinds: Sequence[Type], **more: Any
) -> list[Handle]:
    """Append an operation that makes one tile of each of these element types."""
    if math.prod(shape) > _MAX_ELEMENTS:
        raise CompileError(f"a tile of shape {shape} is far too large for a block", "loop over smaller tiles")
    names = tuple(kind.name for kind in kinds)
    tokens = emit(context, opcode, operands, [operations.TOKEN] * len(kinds), shape=shape, types=names, **more)
    return [Handle(token, shape, kind) for token, kind in zip(tokens, kinds, strict=True)]


def items_of(context: Context, value: Abstract) -> list[Abstract]:
    """Return the items of a tuple or a list, and any other value alone."""
    return context.unpack(value) if isinstance(context.content(value), (Tuple, List)) else [value]


def constant_shape(context: Context, extents: Sequence[Abstract]) -> Shape:
    """Return the extents of a tile. Those that the launch's arguments decide are compiled in."""
    for extent in extents:
        if isinstance(extent, Scalar) and extent.type.is_integer:
            context.request_value(extent, _MAX_REQUESTED)
    hint = "annotate the parameter that it comes from with bw.Const"
    return tuple(whole_number(context, extent, "the shape of a tile", 1, hint=hint) for extent in extents)


def read_shape(context: Context, shape: Abstract) -> Shape:
    if not (extents := items_of(context, shape)):
        raise CompileError("a tile has at least one axis")
    return constant_shape(context, extents)


def element_type(dtype: np.dtype[Any]) -> Type:
    if (type := types.from_dtype(dtype)) is None:
        raise CompileError(f"a tile holds real numbers or bools, not {dtype}", "use one tile for each part")
    return type


def require_tile(context: Context, value: Handle | Abstract, what: str) -> Handle:
    if not isinstance(value, Handle):
        raise CompileError(f"{what} must be a tile, not {context.describe(value)}", "make one with tiles.load")
    return value


def broadcast_shape(context: Context, shapes: Sequence[Shape]) -> Shape:
    common = common_shape(context, [tuple(map(Static, shape)) for shape in shapes])
    return tuple(context.static(extent, "an extent") for extent in common)


def transpose(context: Context, tile: Handle, axes: Sequence[int | None]) -> Handle:
    """Reorder axes. None adds one of extent 1, and only those of extent 1 may be left out."""
    if tuple(axes) == tuple(range(tile.ndim)):
        return tile
    shape = tuple(1 if axis is None else tile.shape[axis] for axis in axes)
    return new_tiles(context, operations.TRANSPOSE, [tile.token], shape, [tile.type], axes=tuple(axes))[0]


def padded(context: Context, tile: Handle, before: int, after: int = 0) -> Handle:
    """Add axes of extent 1 at both ends."""
    return transpose(context, tile, [*[None] * before, *range(tile.ndim), *[None] * after])


def positions(context: Context, shape: Shape, axis: int) -> Handle:
    """Return the int32 positions along one axis, as a tile that broadcasts to `shape`."""
    (line,) = new_tiles(context, operations.ARANGE, [], (shape[axis],), [types.I32])
    return padded(context, line, axis, len(shape) - 1 - axis)


def collect(context: Context, result: Abstract, shape: Shape) -> list[Handle]:
    """End a region whose function gave a number, or a tuple of them."""
    values = []
    for item in items_of(context, result):
        number = number_type(item := context.number(item))
        if number is None or number.complex:
            raise CompileError(f"the elements of a tile are real numbers or bools, not {context.describe(item)}")
        values.append(context.scalar(item))
    return new_tiles(context, operations.COLLECT, values, shape, [value.type for value in values])


def _element_of(array: Any, *index: Any) -> Any:
    return element(array, tuple([int(position) for position in index]))


def from_array(context: Context, value: Abstract, around: Shape = ()) -> Handle:
    """Return the tile of an array or a sequence. A run-time extent is checked against `around`, if it can be."""
    array = to_array(context, value)
    if any(pointer.type in (types.LOCAL, types.GENERIC) for pointer in pointers_in(frozen(context, array))):
        cause = f"a tile cannot be combined with {context.describe(array)} that may be one thread's own"
        raise CompileError(cause, "make it a tile first, with tiles.load or tiles.from_values")
    others = ((1,) * array.ndim + around)[len(around) :]
    pairs = zip(array.shape, others, strict=True)
    shape = constant_shape(
        context, [own if isinstance(own, Static) or other == 1 else Static(other) for own, other in pairs]
    )
    array = broadcast(context, array, tuple(map(Static, shape)))
    places = [positions(context, shape, axis) for axis in range(len(shape))]
    return map_one(context, partial(_element_of, array), *places)


def as_tile(context: Context, value: Handle | Abstract, what: str) -> Handle:
    """Return a tile as it is, and the tile of an array or a sequence."""
    return value if isinstance(value, Handle) else require_tile(context, with_tiles(context, [value])[0], what)


def with_tiles(context: Context, values: Sequence[Any], shape: Shape = ()) -> list[Any]:
    """Make tiles of the arrays and sequences among values that broadcast together and with `shape`."""
    around = broadcast_shape(context, [shape, *(value.shape for value in values if isinstance(value, Handle))])
    return [
        from_array(context, value, around) if isinstance(value, Abstract) and is_array_like(context, value) else value
        for value in values
    ]


def map_all(context: Context, function: Any, operands: Sequence[Any], shape: Shape = ()) -> list[Handle]:
    """Apply a function of numbers to tiles and other values, broadcast together and with `shape`."""
    if any(isinstance(operand, Abstract) and is_array_like(context, operand) for operand in operands):
        operands = with_tiles(context, operands, shape)
    given = [operand for operand in operands if isinstance(operand, Handle)]
    shape = broadcast_shape(context, [tile.shape for tile in given] + [shape] * bool(shape))
    tokens = [padded(context, tile, len(shape) - tile.ndim).token for tile in given]
    elements = iter(emit(context, operations.MAP, tokens, [tile.type for tile in given]))
    numbers = [Scalar(next(elements)) if isinstance(operand, Handle) else operand for operand in operands]
    return collect(context, context.call(function, numbers), shape)


def map_one(context: Context, function: Any, *operands: Any, shape: Shape = ()) -> Handle:
    """Do `map_all` with a function that gives one number."""
    return map_all(context, function, operands, shape)[0]


def partial(function: Any, *arguments: Any, **keywords: Any) -> Abstract:
    """Return the abstract value of `functools.partial(...)`."""
    return Partial(map(lift, (function, *arguments, *keywords.values())), tuple(keywords))


def astype(context: Context, tile: Handle, type: Type) -> Handle:
    return tile if tile.type is type else map_one(context, type.dtype.type, tile)


def filled(context: Context, shape: Shape, value: Handle | Abstract, type: Type | None) -> Handle:
    """Return a tile with one number everywhere. The type defaults to the number's own."""
    if isinstance(value, Handle):
        raise CompileError("the value must be a number, not a tile", "use np.broadcast_to")
    number = context.scalar(value, type)
    return map_one(context, number.type.dtype.type, Scalar(number), shape=shape)


def share_length(context: Context, size: int) -> int:
    """Return how many of a tile's elements each thread has in `values`."""
    return -(-size // tile_threads(context))


def as_view(context: Context, tile: Handle, base: Handle) -> Handle:
    """Mark a tile as one that shares its elements with `base` in NumPy."""
    return tile._replace(token=emit(context, operations.VIEW, [tile.token, base.token], [operations.TOKEN])[0])


def tile_or_number(context: Context, tile: Handle) -> Handle | Abstract:
    """Return a tile with no axes as the number that it holds, and any other as it is."""
    return tile if tile.shape else Scalar(*emit(context, operations.ITEM, [tile.token], [tile.type]))
