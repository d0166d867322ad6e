"""Tiles: shared memory in the layouts that the copy engine writes and the tensor cores read.

A swizzle of `w` bytes cuts the last axis into *panels* that are `w` bytes wide. A panel holds its rows one after
another, and the 16-byte chunks of each row are permuted by an exclusive or with the number of its 128-byte line.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.lowering.intrinsics.arguments import choice
from bytewarp.lowering.intrinsics.memory.spaces import zeroed
from bytewarp.lowering.intrinsics.tensor.arguments import (
    advance,
    bounded,
    calculate,
    element_type,
    fields_of,
    require_multiple,
    several,
    ssa_of,
)
from bytewarp.tracer.context import Context
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Constant, Value
from bytewarp.tracer.types import I32, SHARED, U64, Type
from bytewarp.tracer.values.abstract import Abstract, Array, Scalar, Slice, Static, Struct, lift

SWIZZLES = (None, 16, 32, 64, 128)
CHUNK = 16
LINE = 128
ATOM_ROWS = 8
"""The rows after which a swizzle's pattern repeats."""
_HINT = "make one with bw.shared_tile(shape, dtype, swizzle)"


@dataclass(frozen=True)
class Geometry:
    """All of a tile but its address. The axes are in memory order, and distances are in bytes."""

    type: Type
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    swizzle: int | None
    panel_stride: int
    alignment: int
    first_column: int = 0
    """Where the view begins within its first panel. The address is that of the panel's edge."""
    transposed: bool = False
    """The view exchanges the last two axes."""

    @property
    def extents(self) -> tuple[int, ...]:
        """The shape of the view."""
        return tuple(self.shape[self.stored_axis(axis)] for axis in range(len(self.shape)))

    @property
    def row_bytes(self) -> int:
        return self.shape[-1] * self.type.size

    def stored_axis(self, axis: int) -> int:
        last = len(self.shape) - 1
        return {last: last - 1, last - 1: last}.get(axis, axis) if self.transposed else axis

    def __str__(self) -> str:
        return f"a {' x '.join(map(str, self.extents))} {self.type.dtype_name} tile"


@functools.cache
def _interned(geometry: Geometry) -> Static:
    # The tracer compares host objects by identity, and equal geometries must merge.
    return Static(geometry)


@dataclass(frozen=True)
class View:
    """A tile, as the rules see it."""

    pointer: Value
    geometry: Geometry

    @classmethod
    def of(cls, context: Context, tile: Abstract, what: str) -> View:
        fields = fields_of(context, tile, Tile, what, _HINT)
        return cls(ssa_of(fields["_pointer"]), context.static(fields["_geometry"], f"the layout of {what}"))

    def abstract(self) -> Struct:
        geometry = self.geometry
        fields = {
            "_pointer": Scalar(self.pointer),
            "_geometry": _interned(geometry),
            "shape": geometry.extents,
            "dtype": geometry.type.dtype,
            "swizzle": geometry.swizzle,
            "nbytes": math.prod(geometry.shape) * geometry.type.size,
        }
        return Struct.of(Tile, {name: lift(value) for name, value in fields.items()})

    def changed(self, **changes: Any) -> View:
        return View(self.pointer, dataclasses.replace(self.geometry, **changes))

    def moved(self, context: Context, index: Value | int, stride: int) -> View:
        index = Constant(I32, index) if isinstance(index, int) else index
        distance = stride * (index.value if isinstance(index, Constant) else 1)
        view = View(advance(context, self.pointer, index, stride), self.geometry)
        return view.changed(alignment=math.gcd(self.geometry.alignment, distance))

    def resized(self, axis: int, extent: int) -> View:
        shape = self.geometry.shape
        return self.changed(shape=(*shape[:axis], extent, *shape[axis + 1 :]))

    def cut(self, context: Context, axis: int, start: int, extent: int) -> View:
        """Return a constant range of a stored axis."""
        geometry, view = self.geometry, self.resized(axis, extent)
        if geometry.swizzle and axis == len(geometry.shape) - 1:
            panel, column = divmod(geometry.first_column + start * geometry.type.size, geometry.swizzle)
            return view.moved(context, panel, geometry.panel_stride).changed(first_column=column)
        return view.moved(context, 1, self.distance(axis, start))

    def distance(self, axis: int, count: int) -> int:
        """Return the bytes from a part of the tile to the like part `count` places along a stored axis."""
        geometry = self.geometry
        if geometry.swizzle and axis == len(geometry.shape) - 1:
            panels, rest = divmod(count * geometry.type.size, geometry.swizzle)
            if rest:
                raise CompileError(
                    f"the parts of a swizzled row must be whole panels of {geometry.swizzle} bytes, "
                    f"not {count * geometry.type.size} bytes",
                    "use a narrower swizzle, or take constant slices",
                )
            return panels * geometry.panel_stride
        if geometry.swizzle and axis == len(geometry.shape) - 2 and count % ATOM_ROWS:
            raise CompileError(f"a part of a swizzled tile must start at a multiple of {ATOM_ROWS} rows, not {count}")
        return count * geometry.strides[axis]

    def without(self, context: Context, axis: int, index: Value) -> View:
        geometry = self.geometry
        if (geometry.swizzle or geometry.transposed) and axis >= len(geometry.shape) - 2:
            raise CompileError(
                f"one row or column of {geometry} is not a tile", "index both of the last two axes, or slice both"
            )
        shape, strides = ((*items[:axis], *items[axis + 1 :]) for items in (geometry.shape, geometry.strides))
        return self.moved(context, index, geometry.strides[axis]).changed(shape=shape, strides=strides)

    def address(self, context: Context, index: Abstract, count: int = 1) -> Value:
        """Return a pointer to an element, and to `count` of them that are aligned and lie together in memory."""
        geometry, items = self.geometry, several(context, index)
        rank, size = len(geometry.shape), geometry.type.size
        if len(items) != rank:
            raise CompileError(f"an element of {geometry} takes {rank} indices, not {len(items)}")
        if count > 1:
            starts = math.gcd(geometry.alignment, geometry.first_column, geometry.row_bytes, *geometry.strides[:-1])
            if geometry.transposed or starts % (count * size) or geometry.strides[-1] != size:
                raise CompileError(f"the rows of {geometry} are not whole runs of {count * size} aligned bytes")
        checked = [bounded(context, item, geometry.extents[axis], f"axis {axis}") for axis, item in enumerate(items)]
        *outer, column = (checked[geometry.stored_axis(axis)] for axis in range(rank))
        require_multiple(context, column, count, f"the column must be a multiple of {count}, not {{}}")

        def do(opcode: Any, left: Value, right: Value | int) -> Value:
            return calculate(context, opcode, left, right)

        offset = do(ops.ADD, do(ops.MULTIPLY, column, geometry.strides[-1]), geometry.first_column)
        if width := geometry.swizzle:
            line = do(ops.SHIFT_RIGHT, outer[-1], (LINE // width).bit_length() - 1)
            twist = do(ops.MULTIPLY, do(ops.AND, line, width // CHUNK - 1), CHUNK)
            within = do(ops.XOR, do(ops.AND, offset, width - 1), twist)
            if geometry.first_column + geometry.row_bytes > width:
                panel = do(ops.SHIFT_RIGHT, offset, width.bit_length() - 1)
                within = do(ops.ADD, within, do(ops.MULTIPLY, panel, geometry.panel_stride))
            offset = within
        for position, stride in zip(outer, geometry.strides, strict=False):
            offset = do(ops.ADD, offset, do(ops.MULTIPLY, position, stride))
        return advance(context, self.pointer, offset)


class Tile:
    """A view of shared memory with a constant shape. `shared_tile` makes one.

    `tile[row, column]` is an element. Fewer indices, and constant slices, give a smaller tile. Run-time indices do
    not count from the end.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    swizzle: int | None
    nbytes: int

    @Primitive
    def __getitem__(context: Any, tile: Abstract, index: Abstract) -> Abstract:
        view, items = View.of(context, tile, "the tile"), several(context, index)
        geometry = view.geometry
        if len(items) >= len(geometry.shape) and not any(isinstance(item, Slice) for item in items):
            pointer = view.address(context, index)
            return Scalar(context.emit(ops.LOAD, [pointer], [geometry.type], alignment=geometry.type.size)[0])
        if len(items) > len(geometry.shape):
            raise CompileError(f"{geometry} takes at most {len(geometry.shape)} indices, not {len(items)}")
        for axis, item in reversed(list(enumerate(items))):
            stored = view.geometry.stored_axis(axis)
            if not isinstance(item, Slice):
                view = view.without(context, stored, bounded(context, item, geometry.extents[axis], f"axis {axis}"))
                continue
            hint = "to choose a part at run time, write tile.split(parts, axis)[part]"
            bounds = [context.static(bound, "a slice of a tile", hint) for bound in item.items]
            if not all(isinstance(bound, int | np.integer | None) for bound in bounds) or bounds[2] not in (None, 1):
                raise CompileError("a slice of a tile must have integer bounds and no step")
            if not (span := range(geometry.extents[axis])[slice(*bounds)]):
                raise CompileError(f"this slice of {geometry} is empty")
            view = view.cut(context, stored, span.start, len(span))
        return view.abstract()

    @Primitive
    def __setitem__(context: Any, tile: Abstract, index: Abstract, value: Abstract) -> None:
        view = View.of(context, tile, "the tile")
        type = view.geometry.type
        context.emit(ops.STORE, [view.address(context, index), context.scalar(value, type)], alignment=type.size)

    @Primitive
    def split(context: Any, tile: Abstract, parts: Abstract, axis: Any = 0) -> Abstract:
        """Cut an axis into equal parts. The result has a new first axis, which chooses a part."""
        view = View.of(context, tile, "the tile")
        rank = len(view.geometry.shape)
        stored = view.geometry.stored_axis(choice(context, axis, "the axis", range(-rank, rank)) % rank)
        extent = view.geometry.shape[stored]
        count = choice(context, parts, "the number of parts", [n for n in range(1, extent + 1) if extent % n == 0])
        stride = view.distance(stored, extent // count) if count > 1 else 0
        view = view.resized(stored, extent // count)
        return view.changed(shape=(count, *view.geometry.shape), strides=(stride, *view.geometry.strides)).abstract()

    @Primitive
    def _transpose(context: Any, tile: Abstract) -> Abstract:
        view = View.of(context, tile, "the tile")
        if len(view.geometry.shape) > 1:
            view = view.changed(transposed=not view.geometry.transposed)
        return view.abstract()

    @property
    def T(self) -> Any:
        """The same memory with the last two axes exchanged."""
        return self._transpose()

    def __len__(self) -> int:
        return self.shape[0]


def lay_out(type: Type, shape: tuple[int, ...], swizzle: int | None) -> Geometry:
    """Return the geometry of a whole tile."""
    strides = [math.prod(shape[axis + 1 :]) * type.size for axis in range(len(shape))]
    if swizzle is None:
        return Geometry(type, shape, tuple(strides), None, 0, LINE)
    if len(shape) < 2 or shape[-2] % ATOM_ROWS:
        raise CompileError(f"a swizzled tile must have a multiple of {ATOM_ROWS} rows, and its shape is {shape}")
    if strides[-2] % swizzle:
        raise CompileError(
            f"a row must be a multiple of the swizzle's {swizzle} bytes, and {shape[-1]} {type.dtype_name} elements "
            f"take {strides[-2]}"
        )
    return Geometry(type, shape, (*strides[:-2], swizzle, type.size), swizzle, shape[-2] * swizzle, ATOM_ROWS * swizzle)


@Primitive
def shared_tile(context: Context, shape: Abstract, dtype: Abstract, swizzle: Any = None) -> Annotated[Abstract, "Tile"]:
    """Return a `Tile` of shared memory, one for each block. It starts as an array of `shared` does.

    With no swizzle it is a plain C-ordered array. A swizzle of 32, 64 or 128 bytes spreads the rows over the banks;
    16 gives the tensor cores' unpermuted layout.
    """
    extents = tuple(context.static(extent, "the shape of a tile") for extent in several(context, shape))
    if not extents or not all(isinstance(extent, int | np.integer) and extent > 0 for extent in extents):
        raise CompileError(f"the shape of a tile must be positive integers, not {extents}")
    type = element_type(context.dtype(dtype), "a tile")
    geometry = lay_out(type, tuple(map(int, extents)), choice(context, swizzle, "the swizzle", SWIZZLES))
    size = math.prod(geometry.shape) * type.size
    (pointer,) = context.emit(ops.SHARED, [], [SHARED], size=size, alignment=geometry.alignment, **zeroed(context))
    return View(pointer, geometry).abstract()


def require_aligned(context: Context, pointer: Value, size: int, what: str) -> None:
    address = context.cast(pointer, U64)
    holds = calculate(context, ops.EQUAL, calculate(context, ops.AND, address, size - 1), 0)
    context.check(holds, ValueError, f"{what} must be aligned to {size} bytes", kind="alignment")


def shared_run(
    context: Context, memory: Abstract, index: Abstract, size: int, what: str, write: bool = False
) -> tuple[Value, Type]:
    """Return the address and the element type of `size` aligned bytes in a tile or a shared array."""
    if not isinstance(context.content(memory), Array):
        view = View.of(context, memory, what)
        return view.address(context, index, max(size // view.geometry.type.size, 1)), view.geometry.type
    array = context.array(memory, what)
    if array.pointer.type is not SHARED:
        raise CompileError(f"{what} must be in shared memory, not in {array.pointer.type.space} memory")
    type = element_type(array.dtype, what)
    pointer = context.address(array, index, max(size // type.size, 1), write)
    require_aligned(context, pointer, size, what)
    return pointer, type


def shared_type(context: Context, memory: Abstract, what: str) -> Type:
    """Return the element type of a tile or an array."""
    if isinstance(context.content(memory), Array):
        return element_type(context.array(memory, what).dtype, what)
    return View.of(context, memory, what).geometry.type
