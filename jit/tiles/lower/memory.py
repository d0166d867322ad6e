"""Moves a thread's share of a tile to and from memory, as widely as the alignment allows."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from bytewarp.lowering.intrinsic import Effect, Needs, intrinsic
from bytewarp.lowering.intrinsics.memory import atomic
from bytewarp.lowering.intrinsics.tensor import tiles as shared_tiles
from bytewarp.lowering.intrinsics.tensor import tma
from bytewarp.lowering.requests import VECTOR_BYTES
from bytewarp.tiles.lower.alignment import Alignments
from bytewarp.tiles.lower.builder import Builder, Condition, Int, Share
from bytewarp.tiles.lower.layouts import Layout, Shape
from bytewarp.tracer import types
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Constant, Operation, Value, zero
from bytewarp.tracer.types import BOOL, F32, GLOBAL, I32, I64, U32, Type
from bytewarp.tracer.values import abstract
from bytewarp.tracer.values.abstract import from_ssa

_FIRST_VECTOR_ATOMICS = 90


class View(NamedTuple):
    """Where a tile lies in memory. The extents may be less or more than its shape, and the strides count bytes."""

    pointer: Value
    type: Type
    shape: Shape
    extents: tuple[Int, ...]
    strides: tuple[Int, ...]
    alignment: int
    """It divides the address of each line along `axis`."""
    axis: int | None
    """The contiguous axis."""
    multiple: int
    """It divides the extent along `axis`, wherever that is less than the tile's."""
    geometry: shared_tiles.Geometry | None = None
    """That of a swizzled matrix, whose addresses do not follow from the strides."""
    base_alignment: int = VECTOR_BYTES
    """What a buffer's pointer must be a multiple of."""

    @classmethod
    def of(cls, operation: Operation, alignments: Alignments) -> View:
        """Read the operands of a tile operation."""
        shape, type = operation.attributes["shape"], types.named(operation.attributes["element"])
        pointer, *given = operation.operands[: 1 + 2 * len(shape)]
        numbers: list[Int] = [value.value if isinstance(value, Constant) else value for value in given]
        for each, size in enumerate(shape):
            if each != operation.attributes.get("axis") and alignments.reaches(given[each], size):
                numbers[each], given[each] = size, Constant(I64, size)
        extents, strides = tuple(numbers[: len(shape)]), tuple(numbers[len(shape) :])
        axis: int | None
        if described := operation.attributes.get("geometry"):
            geometry = shared_tiles.Geometry(type, *described)
            alignment, axis = math.gcd(VECTOR_BYTES, geometry.first_column, geometry.row_bytes), geometry.stored_axis(1)
            return cls(pointer, type, shape, extents, strides, alignment, axis, shape[axis], geometry)
        long = [each for each, extent in enumerate(shape) if extent > 1]
        axis = next((each for each in reversed(long) if strides[each] == type.size), None)
        alignment, multiple = operation.attributes["alignment"], 1
        if axis is not None and alignment >= type.size:
            widest = math.gcd(VECTOR_BYTES, shape[axis] * type.size)
            moving = {*long, operation.attributes.get("axis", axis)} - {axis}
            for value in (*(given[len(shape) + each] for each in sorted(moving)), pointer):
                widest = max(alignments.of(value, widest), alignment) if widest > alignment else alignment
            alignment, multiple = widest, alignments.of(given[axis], widest // type.size)
        return cls(pointer, type, shape, extents, strides, alignment, axis, multiple)

    @classmethod
    def buffer(cls, shape: Shape, type: Type, axis: int, padded: bool = True) -> View:
        """Return a view of shared memory that has yet to get its pointer. Padding spreads lines over the banks."""
        line = shape[axis] * type.size
        if padded and line > VECTOR_BYTES and math.prod(shape) > shape[axis]:
            line = (-(-line // VECTOR_BYTES) | 1) * VECTOR_BYTES
        others = [1 if each == axis else extent for each, extent in enumerate(shape)]
        strides = [type.size if each == axis else line * math.prod(others[each + 1 :]) for each in range(len(shape))]
        alignment = math.gcd(VECTOR_BYTES, line)
        return cls(zero(types.SHARED), type, shape, shape, tuple(strides), alignment, axis, shape[axis])

    @classmethod
    def swizzled_buffer(cls, shape: Shape, type: Type, axis: int) -> View:
        """As `buffer`, for a matrix that `wgmma` can read."""
        swizzle = math.gcd(shared_tiles.LINE, shape[axis] * type.size)
        geometry = shared_tiles.lay_out(type, (shape[1 - axis], shape[axis]), swizzle)
        dense = cls.buffer(shape, type, axis, padded=False)
        turned = dataclasses.replace(geometry, transposed=axis == 0)
        return dense._replace(geometry=turned, base_alignment=geometry.alignment)

    def swizzled_tile(self) -> shared_tiles.View:
        assert self.geometry is not None
        return shared_tiles.View(self.pointer, self.geometry)

    @property
    def size(self) -> int:
        """The bytes that a buffer takes."""
        most = max(
            extent * stride for extent, stride in zip(self.shape, self.strides, strict=True) if isinstance(stride, int)
        )
        return -(-most // VECTOR_BYTES) * VECTOR_BYTES

    @property
    def vector(self) -> int:
        """The most elements that one access can move."""
        return 1 if self.axis is None else max(self.alignment // self.type.size, 1)

    def transposed(self, axes: Sequence[int | None]) -> View:
        def pick(items: Sequence[Int], new: int) -> tuple[Int, ...]:
            return tuple(new if axis is None else items[axis] for axis in axes)

        shape = tuple(1 if axis is None else self.shape[axis] for axis in axes)
        axis = axes.index(self.axis) if self.axis is not None and self.axis in axes else None
        view = self._replace(shape=shape, extents=pick(self.extents, 1), strides=pick(self.strides, 0), axis=axis)
        return view._replace(geometry=self.geometry and dataclasses.replace(self.geometry, transposed=axis == 0))

    def address(self, builder: Builder, position: Sequence[Int]) -> Value:
        if self.geometry:
            return self.swizzled_tile().address(builder, abstract.Tuple(map(from_ssa, map(builder.integer, position))))
        pointer = self.pointer
        for count, stride in zip(position, self.strides, strict=True):
            pointer = builder.advanced(pointer, count, stride)
        return pointer

    def moved(self, builder: Builder, axis: int, distance: Int) -> View:
        """Return the view that starts further on along an axis."""
        extent = builder.calculate(ops.SUBTRACT, self.extents[axis], distance)
        extents = (*self.extents[:axis], extent, *self.extents[axis + 1 :])
        return self._replace(pointer=builder.advanced(self.pointer, distance, self.strides[axis]), extents=extents)

    def clipped(self, builder: Builder) -> tuple[list[Int], Condition]:
        """Return the extents within the tile, and whether those are the whole tile."""
        least = map(functools.partial(builder.calculate, ops.MINIMUM), self.extents, self.shape)
        extents: list[Int] = [builder.cast(it, I32) if isinstance(it, Value) else it for it in least]
        return extents, builder.all_of(map(functools.partial(builder.calculate, ops.EQUAL), extents, self.shape))


def runs(builder: Builder, view: View, layout: Layout, width: int) -> Iterator[tuple[Value, list[Shape]]]:
    """Yield the address and the offsets of each `width` neighbours that the thread holds."""
    corner, axis = builder.corner(layout), view.axis or 0
    if not view.geometry:
        view, corner = view._replace(pointer=view.address(builder, corner)), [0] * len(corner)
    for first in layout.offsets():
        if first[axis] % width == 0:
            position = list(map(functools.partial(builder.calculate, ops.ADD), corner, first))
            yield view.address(builder, position), _neighbours(first, axis, width)


def _neighbours(first: Shape, axis: int, width: int) -> list[Shape]:
    return [(*first[:axis], first[axis] + step, *first[axis + 1 :]) for step in range(width)]


def _widths(view: View, layout: Layout) -> tuple[int, int]:
    """Return the elements in one access of a whole tile, and of one that the view cuts short."""
    width = 1 if view.axis is None else math.gcd(view.vector, layout.run(view.axis))
    return width, math.gcd(width, view.multiple)


def _per_word(type: Type, width: int) -> int:
    """Return how many elements travel in each register of an access."""
    return 4 // type.size if type is not BOOL and type.size < 4 <= type.size * width else 1


def _packed(builder: Builder, values: Sequence[Value], count: int) -> list[Value]:
    return [builder.pack(values[at : at + count]) for at in range(0, len(values), count)] if count > 1 else [*values]


def _runs_of(layout: Layout, axis: int, width: int) -> list[Shape]:
    """Return a thread's offsets, with each `width` neighbours together."""
    return [it for first in layout.offsets() if first[axis] % width == 0 for it in _neighbours(first, axis, width)]


def _packing(layout: Layout, type: Type) -> tuple[list[Shape], int]:
    axis = layout.fastest_axis if layout.shape else 0
    count = _per_word(type, math.gcd(layout.run(axis), 4)) if layout.shape else 1
    return _runs_of(layout, axis, count) if count > 1 else layout.offsets(), count


def to_registers(builder: Builder, share: Share) -> list[Value]:
    """Return a share as an edge passes it on, with narrow neighbours in one word."""
    order, count = _packing(share.layout, share.type)
    return _packed(builder, [share.values[offset] for offset in order], count)


def register_types(layout: Layout, type: Type) -> list[Type]:
    order, count = _packing(layout, type)
    return [U32 if count > 1 else type] * (len(order) // count)


def from_words(builder: Builder, layout: Layout, type: Type, words: list[Value]) -> Share:
    """Undo `to_registers`."""
    order, count = _packing(layout, type)
    values = [value for word in words for value in builder.unpack_word(word, type)] if count > 1 else words
    return Share(layout, type, dict(zip(order, values, strict=True)))


def read(builder: Builder, view: View, layout: Layout, fill: Value | None = None) -> Share:
    """Load a tile. Narrow elements stay packed across branches, so that no load is waited for within one."""
    type, (widest, at_edge) = view.type, _widths(view, layout)
    extents, is_whole = view.clipped(builder)

    def load(bounds: Sequence[Int], width: int) -> list[Value]:
        is_inside, count = builder.bounds_test(layout, bounds), _per_word(type, width)
        missing = _packed(builder, [fill or zero(type)] * width, count)
        kinds, alignment = [word.type for word in missing], min(view.alignment, width * type.size)
        loaded: dict[Shape, list[Value]] = {}
        for pointer, offsets in runs(builder, view, layout, width):
            access = functools.partial(builder.emit, ops.LOAD, [pointer], kinds, alignment=alignment)
            loaded[offsets[0]] = builder.branch(is_inside(offsets[0]), access, missing.copy)
        words = [word for offset in order for word in loaded.get(offset, ())]
        return words if count > 1 else _packed(builder, words, _per_word(type, widest))

    order = _runs_of(layout, view.axis or 0, widest)
    values = builder.branch(is_whole, lambda: load(view.shape, widest), lambda: load(extents, at_edge))
    if _per_word(type, widest) > 1:
        values = [value for word in values for value in builder.unpack_word(word, type)]
    return Share(layout, type, dict(zip(order, values, strict=True)))


def _update(builder: Builder, view: View, share: Share, access: Callable[[Value, list[Value]], object]) -> None:
    """Call `access` with the address and the values of each run that lies within the view, in one of its holders."""
    layout, (widest, at_edge) = share.layout, _widths(view, share.layout)
    extents, is_whole = view.clipped(builder)

    def access_run(pointer: Value, offsets: list[Shape]) -> None:
        access(pointer, [share.values[offset] for offset in offsets])

    def access_all(bounds: Sequence[Int], width: int) -> None:
        is_inside = builder.bounds_test(layout, bounds)
        for pointer, offsets in runs(builder, view, layout, width):
            builder.branch(is_inside(offsets[0]), functools.partial(access_run, pointer, offsets))

    whole, cut = functools.partial(access_all, view.shape, widest), functools.partial(access_all, extents, at_edge)
    builder.branch(builder.is_owner(layout), lambda: builder.branch(is_whole, whole, cut))


def write(builder: Builder, view: View, share: Share, **notes: str) -> None:
    def store(pointer: Value, values: list[Value]) -> None:
        words = _packed(builder, values, _per_word(view.type, len(values)))
        alignment = min(view.alignment, len(values) * view.type.size)
        builder.emit(ops.STORE, [pointer, *words], [], alignment=alignment, **notes)

    _update(builder, view, share, store)


@intrinsic(
    name="tile_add_vector",
    effects=Effect.READ | Effect.WRITE | Effect.ORDER,
    needs=Needs(sm=_FIRST_VECTOR_ATOMICS, ptx=81),
    writes=[0],
    traits={"atomic"},
)
def _add_vector() -> None:
    """Add 2 or 4 float32 numbers to their neighbours in global memory, each atomically."""


@_add_vector.nvptx
def _add_vector_on_gpu(emitter: Any, operation: Operation, pointer: Any, *values: Any) -> None:
    emitter.asm(f"red.relaxed.gpu.global.add.v{len(values)}.f32 [$place], $values;", place=pointer, values=values)


def add(builder: Builder, view: View, share: Share) -> None:
    element = abstract.Layout.dense(view.type.dtype)._replace(alignment=min(view.alignment, view.type.size))
    is_wide = view.type is F32 and view.pointer.type is GLOBAL and builder.architecture.sm >= _FIRST_VECTOR_ATOMICS

    def add_run(pointer: Value, values: list[Value]) -> None:
        if len(values) > 1 and builder.options.target == "cuda":
            builder.emit(_add_vector, [pointer, *values], scope="device", order="relaxed")
            return
        for place, value in enumerate(values):
            cell = abstract.Array.of(builder.advanced(pointer, place, view.type.size), (), (), element)
            builder.call(atomic.add, [cell, (), abstract.Scalar(value)])

    _update(builder, view if is_wide else view._replace(multiple=1, alignment=element.alignment), share, add_run)


def publish(builder: Builder, views: Sequence[View], shares: Sequence[Share]) -> None:
    """Write tiles to buffers, for every thread to read. The attribute `staged` is for `bytewarp inspect`."""
    for view, share in zip(views, shares, strict=True):
        write(builder, view, share, staged=str(share))
    if any(view.geometry for view in views):
        builder.emit(tma.fence)
    builder.barrier()


def _in_scratch(builder: Builder, views: Sequence[View], shares: Sequence[Share]) -> list[View]:
    alignment = max(view.base_alignment for view in views)
    *starts, size = itertools.accumulate((view.size + -view.size % alignment for view in views), initial=0)
    pointer = builder.scratch(size, f"moving tiles between threads, {' and '.join(map(str, shares))},", alignment)
    placed = [view._replace(pointer=builder.advanced(pointer, at, 1)) for view, at in zip(views, starts, strict=True)]
    publish(builder, placed, shares)
    return placed


def stage(builder: Builder, shares: Sequence[Share], axes: Sequence[int], padded: bool = True) -> list[View]:
    """Put tiles in scratch memory, each contiguous along its axis."""
    views = [View.buffer(it.layout.shape, it.type, axis, padded) for it, axis in zip(shares, axes, strict=True)]
    if padded and sum(view.size for view in views) > builder.scratch_room:
        return stage(builder, shares, axes, padded=False)
    return _in_scratch(builder, views, shares)


def stage_swizzled(builder: Builder, shares: Sequence[Share], axes: Sequence[int]) -> list[View]:
    """As `stage`, for matrices that `wgmma` will read."""
    views = [View.swizzled_buffer(it.layout.shape, it.type, axis) for it, axis in zip(shares, axes, strict=True)]
    return _in_scratch(builder, views, shares)


def exchange(builder: Builder, share: Share, layout: Layout) -> Share:
    """Move a tile to another layout."""
    return read(builder, stage(builder, [share], [share.layout.fastest_axis])[0], layout)


def gather(builder: Builder, source: Share, places: Share) -> Share:
    """Return the source's elements at positions in C order."""
    (view,) = stage(builder, [source], [len(source.layout.shape) - 1], padded=False)
    type, last = view.type, Constant(U32, math.prod(view.shape) - 1)
    is_padded = any(places.layout.capacity(axis) > extent for axis, extent in enumerate(places.layout.shape))
    values = {}
    for offset, place in places.values.items():
        inside = builder.cast(builder.compute(ops.MINIMUM, builder.cast(place, U32), last), I32) if is_padded else place
        pointer = builder.advanced(view.pointer, inside, type.size)
        (values[offset],) = builder.emit(ops.LOAD, [pointer], [type], alignment=type.size)
    return Share(places.layout, type, values)
