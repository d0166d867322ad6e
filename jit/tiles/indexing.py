"""NumPy's ways to pick and rearrange a tile's elements. Each is a transposition, or a gather at computed positions."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.tiles import handles, operations
from bytewarp.tiles.handles import Handle, Shape, map_one, partial, positions
from bytewarp.tiles.lower.layouts import strides_of
from bytewarp.tracer.context import Context
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.semantics import arrays
from bytewarp.tracer.semantics.broadcasting import one_axis
from bytewarp.tracer.types import BOOL, I32
from bytewarp.tracer.values.abstract import Abstract, Array, Scalar, Slice, Static, lift, number_type


def _linear(start: int, strides: tuple[int, ...], *index: Any) -> Any:
    total = np.int32(start)
    for stride, position in zip(strides, index, strict=True):
        total += stride * position
    return total


def flat_positions(context: Context, shape: Shape, axes: Sequence[int]) -> Handle:
    """Return each element's position in C order, counting only along `axes`."""
    strides = tuple(strides_of(tuple(shape[axis] for axis in axes)))
    return map_one(context, partial(_linear, 0, strides), *(positions(context, shape, axis) for axis in axes))


def _gather(
    context: Context, tile: Handle, start: int, terms: Sequence[tuple[int, Any]], shape: Shape, **hints: Any
) -> Handle:
    """Return the elements at `start` plus the sum of each stride times its index, which is known to be in bounds."""
    function = partial(_linear, start, tuple(stride for stride, _ in terms))
    places = map_one(context, function, *(index for _, index in terms), shape=shape)
    return handles.new_tiles(context, operations.GATHER, [tile.token, places.token], shape, [tile.type], **hints)[0]


def along_axis(context: Context, tile: Handle, index: Handle, axis: int, **hints: Any) -> Handle:
    """Do `np.take_along_axis` with int32 positions that are known to be in bounds."""
    others = tuple(1 if each == axis else extent for each, extent in enumerate(tile.shape))
    terms = [
        (stride, index if each == axis else positions(context, others, each))
        for each, stride in enumerate(strides_of(tile.shape))
    ]
    return _gather(context, tile, 0, terms, handles.broadcast_shape(context, [others, index.shape]), **hints)


@Primitive
def _checked(context: Context, axis: Static, extent: Static, index: Abstract) -> Abstract:
    number = number_type(index := context.number(index))
    if number and number.type is BOOL:
        raise CompileError("a mask would give a tile whose shape is not constant", "use np.where")
    given, start, inside = arrays.position(context, index, extent)
    message = f"index {{}} is out of bounds for axis {axis.value} with size {extent.value}"
    context.check(inside, IndexError, message, given, kind="index")
    return Scalar(context.cast(start, I32))


def _checked_index(context: Context, tile: Handle, axis: int, index: Handle | Abstract) -> Handle | Abstract:
    check = partial(_checked, axis, tile.shape[axis])
    if isinstance(index, Static) and type(index.value) is int and -tile.shape[axis] <= index.value < tile.shape[axis]:
        return Static(index.value % tile.shape[axis])
    return map_one(context, check, index) if isinstance(index, Handle) else context.call(check, [index])


def _is(item: Any, constant: Any) -> bool:
    return isinstance(item, Static) and item.value is constant


class Index(NamedTuple):
    """What an index does to each axis of a tile or an array."""

    kept: list[tuple[int | None, range]]
    """The positions that are taken along each sliced axis. None stands for a new axis."""
    picked: list[tuple[int, Handle | Abstract]]
    """The axes that are given an integer or a tile."""
    inner: Shape
    """The shape to which those tiles broadcast."""
    first: int
    """The number of kept axes that come before theirs in the result."""

    @property
    def shape(self) -> Shape:
        extents = [len(span) for _, span in self.kept]
        return (*extents[: self.first], *self.inner, *extents[self.first :])

    def place_of(self, kept: int) -> int:
        """Return the axis of the result that one of `kept` becomes."""
        return kept + len(self.inner) * (kept >= self.first)

    def aligned(self, context: Context, item: Handle | Abstract) -> Handle | Abstract:
        """Return one of `picked` with the axes that make it broadcast to the result."""
        return handles.padded(context, item, 0, len(self.kept) - self.first) if isinstance(item, Handle) else item


def _spelt_out(context: Context, ndim: int, index: Sequence[Handle | Abstract], what: str) -> list[Any]:
    """Return an index in which every axis has an item, and arrays are tiles. Its ellipsis stands for no axes."""
    used = sum(not (_is(item, None) or _is(item, ...)) for item in index)
    ellipses = [place for place, item in enumerate(index) if _is(item, ...)]
    if used > ndim or len(ellipses) > 1:
        raise CompileError(f"too many indices for {what}")
    items, place = handles.with_tiles(context, index), ellipses[0] if ellipses else len(index)
    return [*items[:place], *[lift(slice(None))] * (ndim - used), *items[place:]]


def _read_index(context: Context, items: Sequence[Any], span_of: Callable[[int, Slice], range]) -> Index:
    kept: list[tuple[int | None, range]] = []
    picked: list[tuple[int, Handle | Abstract]] = []
    places, axis, first = [], 0, 0
    for place, item in enumerate(items):
        if _is(item, None):
            kept.append((None, range(1)))
        elif isinstance(item, Slice):
            kept.append((axis, span_of(axis, item)))
        elif not _is(item, ...):
            first = first if picked else len(kept)
            picked.append((axis, item))
            places.append(place)
        axis += not (_is(item, None) or _is(item, ...))
    # As in NumPy, the axes of index tiles replace theirs if those are adjacent, and otherwise come first.
    first = first if places and places[-1] - places[0] < len(places) else 0
    inner = handles.broadcast_shape(context, [item.shape for _, item in picked if isinstance(item, Handle)])
    return Index(kept, picked, inner, first)


def index_of_tile(context: Context, tile: Handle, index: Sequence[Handle | Abstract]) -> Index:
    """Read constant slices, None, an ellipsis, integers and tiles of integers. Each position is checked."""

    def span_of(axis: int, item: Slice) -> range:
        bounds = context.static(item, "a slice of a tile", "slice the array before it is loaded, or index with a tile")
        _on_host(operator.getitem, tile, bounds)
        span: range = range(tile.shape[axis])[bounds]
        if not span:
            raise CompileError(f"this slice of an axis of {tile.shape[axis]} is empty, which a tile cannot be")
        return span

    read = _read_index(context, _spelt_out(context, tile.ndim, index, f"a tile of shape {tile.shape}"), span_of)
    return read._replace(picked=[(axis, _checked_index(context, tile, axis, item)) for axis, item in read.picked])


def subscript(context: Context, tile: Handle, index: Sequence[Handle | Abstract]) -> Handle:
    """Return `tile[index]`."""
    kept, picked, inner, _ = read = index_of_tile(context, tile, index)
    if not picked and all(each is None or span == range(tile.shape[each]) for each, span in kept):
        return handles.as_view(context, handles.transpose(context, tile, [each for each, _ in kept]), tile)
    shape, strides = read.shape, strides_of(tile.shape)
    terms = [(strides[each], read.aligned(context, item)) for each, item in picked]
    start, steps = 0, [0] * len(kept)
    for place, (source, span) in enumerate(kept):
        if source is not None:
            start += strides[source] * span.start
            step = steps[place] = strides[source] * span.step if len(span) > 1 else 0
            terms.append((step, positions(context, shape, read.place_of(place))))
    known = [strides[each] * item.value for each, item in picked if isinstance(item, Static)]
    hints = {"affine": (start + sum(known), tuple(steps))} if len(known) == len(picked) else {}
    result = _gather(context, tile, start, terms, shape, **hints)
    return result if inner else handles.as_view(context, result, tile)


def _element_of(array: Any, *index: Any) -> Any:
    return array[index]


def index_of_array(
    context: Context, array: Array, index: Sequence[Handle | Abstract]
) -> tuple[Array, list[Any], Index]:
    """Return a view, an integer or a tile for each of its axes, and what the index does to those."""
    items = _spelt_out(context, array.ndim, index, context.describe(array))
    axes = [item for item in items if not (_is(item, None) or _is(item, ...))]
    for item in (item for item in axes if not isinstance(item, Slice)):
        kind = item.type if isinstance(item, Handle) else getattr(number_type(context.number(item)), "type", BOOL)
        if not kind.is_integer:
            cause = (
                f"beside a tile, an index into {context.describe(array)} is an integer, a slice or a tile of integers"
            )
            raise CompileError(cause, "in place of a mask, use np.where")
    bounds = tuple(item if isinstance(item, Slice) else slice(None) for item in axes)
    view = context.array(context.operate("getitem", array, bounds), "this") if Slice in map(type, axes) else array
    sliced = [axis for axis, item in enumerate(axes) if isinstance(item, Slice)]
    extents = dict(zip(sliced, handles.constant_shape(context, [view.shape[axis] for axis in sliced]), strict=True))
    read = _read_index(context, items, lambda axis, _: range(extents[axis]))
    found = {axis: read.aligned(context, item) for axis, item in read.picked}
    for place, (axis, _) in enumerate(read.kept):
        if axis is not None:
            found[axis] = positions(context, read.shape, read.place_of(place))
    return view, [found[axis] for axis in range(array.ndim)], read


def gather_from_array(context: Context, array: Array, index: Sequence[Handle | Abstract]) -> Handle:
    """Return `array[index]`, where some indices are tiles."""
    view, places, read = index_of_array(context, array, index)
    return map_one(context, partial(_element_of, view), *places, shape=read.shape)


def _located(locate: Any, *index: Any) -> Any:
    return tuple([np.int32(place) for place in locate(*[int(position) for position in index])])


def rearranged(context: Context, tile: Handle, shape: Abstract, locate: Abstract) -> Handle:
    """Return the tile whose elements are `tile[locate(*index)]`."""
    extents = handles.read_shape(context, shape)
    grids = [positions(context, extents, axis) for axis in range(len(extents))]
    return subscript(context, tile, handles.map_all(context, partial(_located, locate), grids))


def diagonal(context: Context, a: Handle, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Handle:
    options = [context.static(option, "the place of a diagonal") for option in (offset, axis1, axis2)]
    if not _on_host(np.diagonal, a, *options).size:
        raise CompileError("this diagonal is empty, which a tile cannot be")
    places = np.diagonal(np.arange(a.size, dtype=np.int32).reshape(a.shape), *options)
    strides, start = tuple(stride // places.itemsize for stride in places.strides), int(places.flat[0])
    terms = [(stride, positions(context, places.shape, axis)) for axis, stride in enumerate(strides)]
    return _gather(context, a, start, terms, places.shape)


def reshape_to(context: Context, tile: Handle, shape: Shape) -> Handle:
    long = [axis for axis, extent in enumerate(tile.shape) if extent > 1]
    if [tile.shape[axis] for axis in long] == [extent for extent in shape if extent > 1]:
        return handles.transpose(context, tile, [long.pop(0) if extent > 1 else None for extent in shape])
    return _gather(
        context, tile, 0, [(1, flat_positions(context, shape, range(len(shape))))], shape, affine=(0, strides_of(shape))
    )


def _on_host(function: Any, tile: Handle, *arguments: Any) -> Any:
    """Have NumPy rearrange an array of the tile's shape, so that it checks the arguments."""
    try:
        return function(np.broadcast_to(False, tile.shape), *arguments)
    except (IndexError, TypeError, ValueError) as error:
        raise CompileError(f"{function.__name__} of a tile of shape {tile.shape}: {error}") from None


def _constants(context: Context, values: Sequence[Abstract], what: str) -> Any:
    """Read the arguments of a method that takes a tuple, or its items."""
    given = [context.static(value, what) for value in values]
    return given[0] if len(given) == 1 else given


def reshape(context: Context, a: Handle, shape: Abstract, *more: Abstract) -> Handle:
    return reshape_to(context, a, _on_host(np.reshape, a, _constants(context, (shape, *more), "a tile's shape")).shape)


def flatten(context: Context, a: Handle) -> Handle:
    return ravel(context, map_one(context, a.type.dtype.type, a))


def ravel(context: Context, a: Handle) -> Handle:
    return reshape_to(context, a, (a.size,))


def expand_dims(context: Context, a: Handle, axis: Abstract) -> Handle:
    return reshape_to(context, a, _on_host(np.expand_dims, a, context.static(axis, "the axis")).shape)


def squeeze(context: Context, a: Handle, axis: Any = None) -> Handle:
    return reshape_to(context, a, _on_host(np.squeeze, a, context.static(axis, "the axis")).shape)


def transpose(context: Context, a: Handle, axes: Any = None, *more: Abstract) -> Handle:
    order = _constants(context, (axes, *more), "the axes")
    _on_host(np.transpose, a, order)
    return handles.transpose(context, a, range(a.ndim)[::-1] if order is None else (np.ravel(order) % a.ndim).tolist())


def swapaxes(context: Context, a: Handle, axis1: Abstract, axis2: Abstract) -> Handle:
    first, second = (one_axis(context, axis, a.ndim) for axis in (axis1, axis2))
    return handles.transpose(context, a, [{first: second, second: first}.get(axis, axis) for axis in range(a.ndim)])


def broadcast_to(context: Context, array: Handle, shape: Abstract) -> Handle:
    extents = _on_host(np.broadcast_to, array, handles.read_shape(context, shape)).shape
    return map_one(context, array.type.dtype.type, array, shape=extents)


def take_along_axis(context: Context, arr: Handle, indices: Handle, axis: Any = -1) -> Handle:
    if arr.ndim != indices.ndim:
        raise CompileError(f"indices of shape {indices.shape} do not fit a tile of shape {arr.shape}")
    along = one_axis(context, axis, arr.ndim)
    return along_axis(context, arr, map_one(context, partial(_checked, along, arr.shape[along]), indices), along)


def _within(position: Any, start: int, length: int) -> Any:
    return np.minimum(np.maximum(position - start, 0), length - 1)


def _from(position: Any, start: int, later: Any, earlier: Any) -> Any:
    return np.where(position >= start, later, earlier)


def join(context: Context, parts: Sequence[Handle], axis: int) -> Handle:
    """Concatenate tiles."""
    if len({(part.ndim, part.shape[:axis], part.shape[axis + 1 :]) for part in parts}) > 1:
        shapes = " and ".join(str(part.shape) for part in parts)
        raise CompileError(f"cannot join tiles of shapes {shapes} along axis {axis}")
    shape = (*parts[0].shape[:axis], sum(part.shape[axis] for part in parts), *parts[0].shape[axis + 1 :])
    place, start, joined = positions(context, shape, axis), 0, parts[0]
    for part in parts:
        strides, length = strides_of(part.shape), part.shape[axis]
        hints = {"affine": (-start * strides[axis], strides), "window": (axis, start, start + length)}
        spread = along_axis(context, part, map_one(context, _within, place, start, length), axis, **hints)
        joined = map_one(context, _from, place, start, spread, joined) if start else spread
        start += part.shape[axis]
    return joined
