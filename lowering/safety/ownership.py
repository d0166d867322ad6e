"""What a kernel writes to show that its threads keep apart: `thread_index`, `DisjointSlice`, tiles and `unsafe`.

These only leave markers in the MIR. The rules are enforced there, where no trick of Python can hide an access.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from bytewarp.errors import CompileError, Error, SafetyError
from bytewarp.lowering.intrinsics import position
from bytewarp.lowering.intrinsics.arguments import choice, whole_number
from bytewarp.lowering.safety import markers
from bytewarp.tracer.context import Context
from bytewarp.tracer.intrinsic import Primitive, WithOnly
from bytewarp.tracer.library.compile_time import static_assert
from bytewarp.tracer.mir.ir import Value, zero
from bytewarp.tracer.semantics import arrays
from bytewarp.tracer.semantics.conversion import ALWAYS, choose, conjunction, to_integer
from bytewarp.tracer.signature import ArrayType
from bytewarp.tracer.types import I64
from bytewarp.tracer.values.abstract import Absent, Abstract, Array, Maybe, Scalar, Static, Struct, Tuple, lift
from bytewarp.tracer.values.describe import class_of

MOST_THREADS = 1 << 62
"""Threads are numbered below this. A larger launch is refused."""


class _Unconstructible(Primitive):
    """A `__new__` that refuses, in a kernel and on the host."""

    def __init__(self, cause: str, hint: str) -> None:
        def rule(context: Context, *arguments: Any, **keywords: Any) -> NoReturn:
            raise SafetyError(cause, hint)

        super().__init__(rule)
        self._message = f"{cause}: {hint}"

    def __call__(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise Error(self._message)


class ThreadIndex(int):
    """A position that no other thread has. It reads like an int, and arithmetic on it gives a plain int."""

    if not TYPE_CHECKING:
        __new__ = staticmethod(_Unconstructible("a ThreadIndex cannot be constructed", "call bw.thread_index()"))


def _folded(places: tuple[int, ...], sizes: tuple[int, ...], axes: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Turn z, y and x into `axes` coordinates and extents. The first takes up the axes that are left over."""
    if len(places) == axes:
        return places, sizes
    place, size = (places[0] * sizes[1] + places[1]) & MOST_THREADS - 1, sizes[0] * sizes[1] & MOST_THREADS - 1
    return _folded((place, *places[2:]), (size, *sizes[2:]), axes)


def _threads(axes: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    place, size = position.global_id, position.global_size
    return _folded((place(2), place(1), place(0)), (size(2), size(1), size(0)), axes)


def _blocks(axes: int) -> tuple[int, ...]:
    place, size = position.block_idx, position.grid_dim
    return _folded((place.z, place.y, place.x), (size.z, size.y, size.x), axes)[0]


@Primitive
def _axes(context: Context, axes: Abstract) -> Any:
    return choice(context, axes, "the number of axes", (1, 2, 3))


@Primitive
def _claim(context: Context, place: Abstract, axis: Static, axes: Static) -> Scalar:
    return Scalar(context.compute(markers.CLAIM, context.index(place), axis=axis.value, axes=axes.value), weak=True)


def thread_index(axes: int = 1) -> Any:
    """Return a `ThreadIndex` that is unique in the launch, whatever its shape.

    With 2 or 3 axes, return a tuple of them, in an array's order: the last follows the launch's x axis.
    """
    places = _threads(_axes(axes))[0]
    claimed = tuple([_claim(place, axis, axes) for axis, place in enumerate(places)])
    return claimed[0] if axes == 1 else claimed


@Primitive
def _stride(context: Context, step: Abstract) -> Scalar:
    return Scalar(context.compute(markers.STRIDE, context.index(step)), weak=True)


def _strided(extent: int, axis: int, axes: int) -> tuple[Any, int, Any]:
    """Return the start, stop and step of a thread's indices along an axis."""
    places, sizes = _threads(axes)
    # The limits change no index below the extent. They let a loop count in as few bits as that has.
    return _claim(min(places[axis], extent), axis, axes), extent, _stride(max(min(sizes[axis], extent), 1))


class _Indices:
    """Walks several axes in one loop. Unlike a generator it has no joins, which would hide the bounds of an index."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._ranges = tuple([_strided(extent, axis, len(shape)) for axis, extent in enumerate(shape)])
        self._places = tuple([start for start, _, _ in self._ranges])

    def __iter__(self) -> _Indices:
        return self

    @Primitive
    def __next__(context: Any, self: Abstract) -> Any:
        places = context.unpack(context.attribute(self, "_places"))
        ranges = [context.unpack(axis) for axis in context.unpack(context.attribute(self, "_ranges"))]
        more: Value = ALWAYS
        for place, (_, stop, _) in zip(places, ranges, strict=True):
            more = conjunction(context, more, context.truth(context.operate("lt", place, stop)))
        following, carry = list(places), more
        for axis, (start, stop, step) in reversed(list(enumerate(ranges))):
            following[axis] = choose(context, carry, context.operate("add", places[axis], step), places[axis])
            if axis:
                carry = conjunction(context, carry, context.truth(context.operate("ge", following[axis], stop)))
                following[axis] = choose(context, carry, start, following[axis])
        context.set_attribute(self, "_places", Tuple(following))
        return Maybe((Scalar(more, weak=True), Tuple(places)), Absent.EXHAUSTED)


def _tile_of(array: Any, shape: tuple[int, ...], owner: str) -> tuple[Any, tuple[int, ...]]:
    """Return the view that the owner has, and its corner."""
    counts = [(array.shape[axis] + size - 1) // size for axis, size in enumerate(shape)]
    if owner == "thread":
        places = _threads(len(shape))[0]
    elif owner == "block":
        places = _blocks(len(shape))
    else:
        places = (_blocks(1)[0] * (position.block_size() + 31 >> 5) + (position.thread_rank() >> 5) & MOST_THREADS - 1,)
        for count in counts[:0:-1]:
            places = (*divmod(places[0], max(count, 1)), *places[1:])
    corner = tuple([min(places[axis], counts[axis]) * size for axis, size in enumerate(shape)])
    return array[tuple([slice(corner[axis], corner[axis] + size) for axis, size in enumerate(shape)])], corner


def _fields(context: Context, value: Abstract, *classes: type) -> dict[str, Any]:
    value = context.plain(value)
    if not (isinstance(value, Struct) and value.cls in classes and "_array" in value.fields):
        raise SafetyError("this is not a kernel's own DisjointSlice", "annotate a parameter, and pass an array")
    return value.fields


def _through_proof(context: Context, value: Abstract, index: Abstract) -> tuple[Array, Abstract]:
    """Return the array, with a pointer that records what it is indexed by, and the index to use."""
    fields, index = _fields(context, value, DisjointSlice, DisjointTile), context.plain(index)
    array: Array = fields["_array"]
    items = [context.plain(item) for item in index.items] if isinstance(index, Tuple) else [index]
    if any(isinstance(item, Static) and (item.value in (None, ...) or type(item.value) is str) for item in items):
        raise SafetyError("a DisjointSlice takes only integers and slices", "index by those first, and then the result")
    tile, owner = context.static(fields["_tile"], "the shape of a tile"), context.static(fields["_owner"], "the owner")
    places: list[Value] = []
    if owner in ("warp", "block"):
        if len(items) != array.ndim:
            raise CompileError(f"a {owner}'s tile takes an integer for each of its {array.ndim} axes")
        # An object's `__index__` must run once, or the element used need not be the element recorded.
        items = [to_integer(context, item, f"an index into a {owner}'s tile") for item in items]
        index = Tuple(items)
        places = [arrays.position(context, item, extent)[1] for item, extent in zip(items, array.shape, strict=True)]
    elif not tile:
        places = [item.ssa if isinstance(item, Scalar) else zero(I64) for item in items]
        places += [zero(I64)] * (array.ndim - len(items))
    pointer = context.compute(markers.OWN, array.pointer, *places, tile=tile, owner=owner)
    return array.with_item(0, Scalar(pointer)), index


class _Owned:
    __slots__ = ()
    _array: Any

    if not TYPE_CHECKING:
        __new__ = staticmethod(
            _Unconstructible(
                "a DisjointSlice cannot be constructed", "annotate a kernel's parameter, and pass an array"
            )
        )

    shape = property(lambda self: self._array.shape)
    ndim = property(lambda self: self._array.ndim)
    size = property(lambda self: self._array.size)
    dtype = property(lambda self: self._array.dtype)

    def __len__(self) -> int:
        return len(self._array)

    @Primitive
    def __getitem__(context: Any, self: Abstract, index: Abstract) -> Any:
        return context.operate("getitem", *_through_proof(context, self, index))

    @Primitive
    def __setitem__(context: Any, self: Abstract, index: Abstract, value: Abstract) -> None:
        context.operate("setitem", *_through_proof(context, self, index), value)


class DisjointTile(_Owned):
    """The part of a `DisjointSlice` that one thread, warp or block owns. It is cut short at the array's edges."""

    __slots__ = ()
    corner: tuple[int, ...]
    """Where it starts in the array."""


class DisjointSlice(_Owned):
    """Marks a kernel's parameter as an array in which each element belongs to one thread, warp or block.

    Index it by a `ThreadIndex`, or take a `tile`. It has `shape`, `ndim`, `size`, `dtype` and `len`.
    """

    __slots__ = ()

    def indices(self, axes: int | None = None) -> Iterator[Any]:
        """Yield this thread's share of the indices, in a grid-stride loop over all axes or over the first `axes`."""
        count = _axes(self.ndim if axes is None else axes)
        static_assert(count <= self.ndim, "the array has fewer axes than indices() is to cover")
        return iter(range(*_strided(len(self), 0, 1))) if count == 1 else _Indices(self.shape[:count])

    @Primitive
    def tile(context: Any, self: Abstract, shape: Abstract, owner: Any = "thread") -> Struct:
        """Cut the leading axes into tiles of a constant shape, and return that of this "thread", "warp" or "block"."""
        array, given = _fields(context, self, DisjointSlice)["_array"], context.plain(shape)
        extents = given.items if isinstance(given, Tuple) else [given]
        sizes = tuple(whole_number(context, extent, "the shape of a tile", 1) for extent in extents)
        if not 0 < len(sizes) <= min(array.ndim, 3) or max(sizes) >= 1 << 31:
            raise CompileError(f"{context.describe(array)} cannot be cut into tiles of shape {sizes}")
        name = choice(context, owner, "the owner of a tile", ("thread", "warp", "block"))
        view, corner = context.unpack(context.call(_tile_of, [array, sizes, name]))
        return Struct.of(DisjointTile, {"_array": view, "_tile": lift(sizes), "_owner": Static(name), "corner": corner})


@dataclasses.dataclass(frozen=True)
class DisjointType(ArrayType):
    """An array that is given to a parameter annotated `DisjointSlice`."""

    def build(self, context: Context, values: Iterator[Value]) -> Abstract:
        array = super().build(context, values)
        assert isinstance(array, Array)
        array = array.with_item(0, Scalar(context.compute(markers.DISJOINT, array.pointer)))
        return Struct.of(DisjointSlice, {"_array": array, "_tile": Tuple(()), "_owner": Static("thread")})


class unsafe:
    """`with unsafe():` takes its body, and what that calls, out of the checks of races and collectives."""

    @WithOnly
    def __enter__(context: Any, self: Abstract) -> None:
        if context.reads.lookup(class_of(self, context.heap), "__exit__") is not unsafe.__exit__:
            raise CompileError("a subclass of unsafe cannot replace __exit__", "write `with bw.unsafe(), other:`")
        context.emit(markers.ENTER)

    @WithOnly
    def __exit__(context: Any, self: Abstract, *exception: Abstract) -> None:
        context.emit(markers.LEAVE)
