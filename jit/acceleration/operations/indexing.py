"""Subscripts: views, single elements, gathers and masks, to read and to assign."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from bytewarp.acceleration.arrays import nodes
from bytewarp.acceleration.arrays.buffers import Array, Shape, address_of, region_of
from bytewarp.acceleration.arrays.engine import Engine
from bytewarp.acceleration.arrays.nodes import BOOL, DTYPES, INDEX, Node, Unsupported
from bytewarp.acceleration.arrays.orders import Order, miniature, order_of
from bytewarp.acceleration.operations.elementwise import anywhere
from bytewarp.acceleration.operations.masks import Mask, is_mask_of, unmasked
from bytewarp.acceleration.operations.registry import (
    HOST,
    NUMBERS,
    array_operand,
    do,
    handles,
    is_for_numpy,
    on_host,
    operand,
    refuse,
)

INTEGERS = frozenset(kind for kind in NUMBERS if issubclass(kind, (int, np.integer)) and kind is not bool)
_BASIC = INTEGERS | {slice, type(None), type(...)}
_MAX_SINGLE_WRITES = 64
_MAX_ELEMENT_ACCESSES = 4096


def is_view(array: Array, index: Any) -> bool:
    """Say whether a subscript is plain, gives a view, and so reads no element."""
    items = index if type(index) is tuple else (index,)
    viewing = len(items) < array.ndim
    for item in items:
        kind = type(item)
        if kind is slice:
            if type(item.start) not in _BASIC or type(item.stop) not in _BASIC or type(item.step) not in _BASIC:
                return False
        elif kind in INTEGERS:
            continue
        elif kind not in _BASIC:
            return type(index) is str
        viewing = True
    return viewing


def _items(index: Any) -> tuple[Any, ...]:
    return index if type(index) is tuple else (index,)


def _unravel(engine: Engine, places: Array, shape: Shape) -> tuple[Array, ...]:
    if len(shape) == 1:
        return (places,)
    above = do(engine, np.floor_divide, places, shape[-1])
    return *_unravel(engine, above, shape[:-1]), do(engine, np.remainder, places, shape[-1])


@handles(np.flatnonzero)
def _flat_nonzero(engine: Engine, a: Any) -> Any:
    if is_for_numpy(engine, a := array_operand(a)):
        return HOST
    return Mask(engine, do(engine, np.asarray, a, bool)).places()


@handles(np.nonzero, "nonzero")
def _nonzero(engine: Engine, a: Any) -> Any:
    a = array_operand(a)
    if not engine.on_gpu or not a.ndim:
        return on_host(engine, a)
    indices = _unravel(engine, do(engine, np.flatnonzero, a), a.shape)
    if a.ndim == 1:
        return indices
    return tuple(do(engine, np.concatenate, [each[:, None] for each in indices], 1).T)  # As NumPy lays them out.


@handles(np.argwhere)
def _argwhere(engine: Engine, a: Array) -> Any:
    if is_for_numpy(engine, array_operand(a)):
        return HOST
    return do(engine, np.array, list(do(engine, np.nonzero, a))).T


class AdvancedIndex:
    """An advanced subscript, as a view in which each array of indices picks along one axis."""

    def __init__(self, engine: Engine, array: Array, index: Any) -> None:
        items = [item if type(item) in _BASIC else array_operand(item) for item in _items(index)]
        arrays = [item for item in items if type(item) is np.ndarray]
        if any(not item.ndim or item.dtype.kind not in "biu" or item.dtype == np.uint64 for item in arrays):
            raise Unsupported("an index is not an array of integers or booleans")
        picking = [n for n, item in enumerate(items) if type(item) is np.ndarray or type(item) in INTEGERS]
        widths = [item.ndim if type(item) is np.ndarray and item.dtype == BOOL else 1 for item in items]
        spare = array.ndim - sum(n for it, n in zip(items, widths, strict=True) if it is not None and it is not ...)
        basic: list[Any] = []
        self.picks: dict[int, Array] = {}
        masks: dict[int, Array] = {}
        axis = first = 0
        for number, (item, width) in enumerate(zip(items, widths, strict=True)):
            first = axis if number == picking[0] else first
            if type(item) is np.ndarray:
                (masks if item.dtype == BOOL else self.picks)[axis] = item
            basic += [slice(None)] * width if type(item) is np.ndarray else [item]
            axis += spare if item is ... else 0 if type(item) in INTEGERS else width
        self.view = array[tuple(basic)]
        self.unchecked = dict(self.picks)
        self.is_unique = not self.picks and len(masks) == 1
        for axis, mask in sorted(masks.items(), reverse=True):
            self._add_mask(engine, axis, mask)
        self.inner = np.broadcast_shapes(*(pick.shape for pick in self.picks.values()))
        self.rest = [axis for axis in range(self.view.ndim) if axis not in self.picks]
        self.before = sum(axis < first for axis in self.rest) if picking[-1] - picking[0] < len(picking) else 0
        self.shape = self._spread(self.view.shape, self.inner)

    def _add_mask(self, engine: Engine, axis: int, mask: Array) -> None:
        view, end = self.view, axis + mask.ndim
        if view.shape[axis:end] != mask.shape:
            raise Unsupported("the mask has another shape")
        places = Mask.of(engine, mask).places()
        if mask.ndim > 1 and view.flags.c_contiguous and not self.picks:
            self.view, mask = view.reshape(*view.shape[:axis], mask.size, *view.shape[end:]), np.empty(0)
        self.picks.update(enumerate(_unravel(engine, places, mask.shape), axis))

    def _spread(self, outer: Shape, inner: Shape) -> Shape:
        rest = [outer[axis] for axis in self.rest]
        return *rest[: self.before], *inner, *rest[self.before :]

    @property
    def order(self) -> Order:
        """NumPy lays out the picked axes first, and the others as they are in the array."""
        if len(self.shape) < 2 or not self.before and self.view.flags.c_contiguous:
            return None
        small = miniature(self.view.shape, self.view.strides)
        picks = {axis: np.zeros([min(n, 2) for n in pick.shape], int) for axis, pick in self.picks.items()}
        axes = [*self.rest[: self.before], *sorted(picks), *self.rest[self.before :]]
        model = small.transpose(axes)[tuple(picks.get(axis, slice(None)) for axis in axes)]
        return order_of(model) if model.shape == tuple(min(n, 2) for n in self.shape) else None

    def node(self, engine: Engine, whole: Node) -> Node:
        """Return the LOAD of the selected elements, given that of the view."""
        for axis, pick in self.unchecked.items():
            if engine.remember(pick, self.view.shape[axis], lambda: self._is_out_of_bounds(engine, pick, axis)):  # noqa: B023
                raise Unsupported("an index is out of bounds")
        if self.is_unique and len(self.picks) == 1:
            # One shift for each mask lets an assignment see that it reads just the elements that it writes.
            ((axis, places),) = self.picks.items()
            key = self.shape, self.view.strides, self.view.itemsize, axis
            shift = engine.remember(places, key, lambda: self._shift(engine))
        else:
            shift = self._shift(engine)
        node = nodes.shifted(whole, shift)
        node.shape, node.strides = self.shape, self._spread(self.view.strides, (0,) * len(self.inner))
        return node

    def places(self, engine: Engine) -> Array:
        """Return where each selected element lies, counted from the start of the array, which owns its memory."""
        if 0 in self.shape:
            raise Unsupported("the selection is empty")
        load = self.node(engine, engine.load(self.view))
        assert load.buffer is not None
        start = nodes.scalar(np.int64((load.address - load.buffer.low) // self.view.itemsize))
        plain = nodes.position(self.shape)
        plain.strides = tuple(stride // self.view.itemsize for stride in load.strides)
        return engine.result(nodes.joined(np.add, [start, plain, *load.arguments]))

    def _is_out_of_bounds(self, engine: Engine, pick: Array, axis: int) -> bool:
        extent = self.view.shape[axis]
        if not engine.is_away(pick) and (not engine.mirrored or pick.size < engine.smallest):
            return not -extent <= int(pick.min()) <= int(pick.max()) < extent
        return anywhere(engine, nodes.apply(_is_outside, BOOL, engine.node(pick), extent))

    def _shift(self, engine: Engine) -> Node:
        terms = []
        for axis, pick in self.picks.items():
            index = nodes.cast(engine.load(pick[(..., *[None] * (len(self.rest) - self.before))]), INDEX)
            stride = self.view.strides[axis] // self.view.itemsize
            terms.append(nodes.apply(_distance, INDEX, index, self.view.shape[axis], stride))
        return nodes.joined(np.add, terms)


def _is_outside(index: Any, extent: Any) -> Any:
    return (index < -extent) | (index >= extent)


def _distance(index: Any, extent: Any, stride: Any) -> Any:
    return (index + (index >> 63 & extent)) * stride


def arrays_in(index: Any) -> list[Array]:
    return [array_operand(item) for item in _items(index) if type(item) not in _BASIC]


def _count_single(engine: Engine, array: Array) -> None:
    if array.size >= engine.smallest:
        engine.element_accesses += 1
        if engine.element_accesses > _MAX_ELEMENT_ACCESSES:
            raise Unsupported("Python visits the elements one by one")


def element_index(index: Any) -> tuple[Any, ...] | None:
    """Return the integers of a subscript that gives no view, if that is all that it holds."""
    return items if INTEGERS.issuperset(map(type, items := _items(index))) else None


@handles(operator.getitem)
def _get(engine: Engine, array: Array, index: Any) -> Any:
    if type(array) is not np.ndarray:
        raise Unsupported("an array is the index of a Python object")
    picks = arrays_in(index)
    if not picks:
        if (items := element_index(index)) is not None:  # Otherwise it is a slice with unusual bounds.
            _count_single(engine, array)
            engine.expose_element(array[(*items, ...)])
        return HOST
    # A few elements of a large array that is on the host are not worth sending it.
    large = [array] if engine.is_away(array) else []
    size = math.prod(max(pick.size for pick in picks) if n == 0 else extent for n, extent in enumerate(array.shape))
    if engine.leaves_to_numpy(size if picks[0].dtype != BOOL else array.size, picks + large):
        engine.expose(array)
        return HOST
    if is_mask_of(array, index) and (array.ndim - index.ndim < 2 or array.flags.c_contiguous):
        mask = Mask.of(engine, index)
        if mask.is_for_numpy():
            on_host(engine, array, index)
            return array[mask.places()] if index.ndim == 1 and 2 * mask.count < index.size else HOST
        if mask.count and array.size:
            return engine.result(mask.select(array))
    if not engine.mirrored and (picks[0].dtype == BOOL or size < engine.smallest):
        return on_host(engine, array, *picks)
    selection = AdvancedIndex(engine, array, index)
    if 0 in selection.shape:
        if selection.unchecked:
            raise Unsupported("the selection is empty")
        return np.empty(selection.shape, array.dtype)
    return engine.result(selection.node(engine, engine.load(selection.view)), selection.order)


@handles(np.take, "take")
def _take(engine: Engine, a: Array, indices: Array, axis: int | None = None, out: Any = None) -> Any:
    refuse(out=out)
    indices = array_operand(indices)
    if not indices.ndim or indices.dtype.kind not in "iu":
        raise Unsupported("the indices are not an array of integers")
    source = do(engine, np.ravel, a) if axis is None else a
    index = (*[slice(None)] * range(source.ndim)[axis or 0], indices)
    return do(engine, np.ascontiguousarray, do(engine, operator.getitem, source, index))


def _value(engine: Engine, value: Any, dtype: np.dtype[Any], shape: Shape) -> Node:
    """Return what an assignment stores in elements of this dtype and shape."""
    if type(value) is not np.ndarray:
        converted = np.empty(() if type(value) in NUMBERS else np.shape(operand(value)), dtype)
        converted[...] = value
        if not converted.ndim:
            return nodes.scalar(converted[()])
        value = converted
    if value.shape != shape:
        while value.ndim > len(shape) and len(value) == 1:
            value = value[0, ...]
        if np.broadcast_shapes(value.shape, shape) != shape:
            raise Unsupported("the value has another shape")
    return nodes.cast(engine.node(value, shape), dtype)


def _refuse_crossing(target: Array, value: Any) -> None:
    """NumPy copies vectors in place if their steps have one sign, and may then read what it has just written."""
    if target.ndim == 1 and type(value) is np.ndarray and value.size > 1 and target.strides[0] * value.strides[-1] > 0:
        stays_ahead = 0 < target.strides[0] <= value.strides[-1] and address_of(target) <= address_of(value)
        if target.strides[0] != value.strides[-1] and not stays_ahead and np.shares_memory(target, value):
            raise Unsupported("two vectors cross, and NumPy's result depends on the order of its copy")


def stores_by_kernel(engine: Engine, array: Array, index: Any) -> bool:
    """Say whether a subscript is a view, or one of the few elements that are worth a launch each."""
    if is_view(array, index):
        return True
    return element_index(index) is not None and engine.is_away(array) and engine.element_accesses < _MAX_SINGLE_WRITES


def _is_one_number(value: Any) -> bool:
    return type(value) in NUMBERS or (type(value) is np.ndarray and not value.ndim and value.dtype in DTYPES)


@handles(operator.setitem)
def _set(engine: Engine, array: Array, index: Any, value: Any) -> Any:
    if type(array) is not np.ndarray:
        raise Unsupported("an array is the index of a Python object")
    if is_view(array, index):
        target = array[index]
    elif picks := arrays_in(index):
        return _scatter(engine, array, index, picks, value)
    elif _is_one_number(value) and engine.mirrored and engine.element_accesses < _MAX_SINGLE_WRITES:
        engine.element_accesses += 1
        target = array[(*_items(index), ...)]
    else:
        _count_single(engine, array)
        if type(value) is np.ndarray:
            engine.expose(value)
        engine.expose(array, written=True)
        return HOST
    if type(value) is np.ndarray and value.strides == target.strides and value.base is target.base:
        if value.dtype == target.dtype and region_of(value) == region_of(target) and target.flags.writeable:
            return None  # The last step of `a[1:] += b`.
    if engine.leaves_to_numpy(target.size, [value], target):
        return HOST
    _refuse_crossing(target, value)
    whole = target.shape == array.shape and region_of(target) == region_of(array)
    engine.assign(array if whole else target, _value(engine, value, target.dtype, target.shape))
    return None


def _scatter(engine: Engine, array: Array, index: Any, picks: list[Array], value: Any) -> Any:
    size = array.size if picks[0].dtype == BOOL else picks[0].size * math.prod(array.shape[1:])
    if engine.leaves_to_numpy(size, [*picks, value], array):
        return HOST
    if is_mask_of(array, index) and _assign_where(engine, array, index, value):
        return None
    if not engine.mirrored:  # NumPy need not list a mask's places, or look for repeats.
        return on_host(engine, *picks, operand(value), written=array)
    selection = AdvancedIndex(engine, array, index)
    if 0 in selection.shape:
        if selection.unchecked or not array.flags.writeable or np.shape(operand(value)) not in ((), selection.shape):
            raise Unsupported("the selection is empty")
        return None
    if not selection.is_unique and type(value) not in NUMBERS and _repeats(engine, selection):
        value = _last_values(engine, selection, array_operand(value))
    node = _value(engine, value, array.dtype, selection.shape)
    engine.defer(selection.node(engine, engine.target(selection.view)), node)
    return None


def _assign_where(engine: Engine, array: Array, index: Array, value: Any) -> bool:
    """Do `array[index] = value` on all elements, if the value is a number or comes from what the same mask selects."""
    if type(value) in NUMBERS:
        mask = index if index.ndim == array.ndim else index[(..., *[None] * (array.ndim - index.ndim))]
        condition, whole = engine.node(mask, array.shape), _value(engine, value, array.dtype, ())
    elif type(value) is np.ndarray and value.shape[1:] == array.shape[index.ndim :] and engine.is_away(value):
        found = unmasked(engine, engine.node(value))
        if found is None or found[0] is not Mask.of(engine, index):
            return False
        condition, whole = found[0].condition(array.ndim), nodes.cast(found[1], array.dtype)
    else:
        return False
    engine.assign(array, nodes.select(condition, whole, engine.node(array)))
    return True


def _repeats(engine: Engine, selection: AdvancedIndex) -> bool:
    """Say whether an index repeats. Each writes its own number to its element, and then looks for another's there."""
    extents, picks = tuple(selection.view.shape[axis] for axis in selection.picks), tuple(selection.picks.values())
    if math.prod(selection.inner) < engine.smallest and not any(map(engine.is_away, picks)):
        for pick in picks:
            engine.expose(pick)
        return len(np.unique(np.ravel_multi_index(picks, extents, "wrap"))) < math.prod(selection.inner)
    marks = engine.new(extents, INDEX).root
    places = AdvancedIndex(engine, marks, picks)
    numbers = nodes.position(places.shape)
    engine.defer(places.node(engine, engine.load(marks)), numbers)
    return anywhere(engine, nodes.apply(np.not_equal, BOOL, places.node(engine, engine.load(marks)), numbers))


def _last_values(engine: Engine, selection: AdvancedIndex, value: Array) -> Any:
    """Give the picks of one place the last of their values, so that it does not matter which of them is stored."""
    picks = tuple(selection.picks.values())
    if len(selection.inner) > 1 or selection.inner[0] >= engine.smallest:
        raise Unsupported("an index repeats, and the last value must win")
    for pick in picks:
        engine.expose(pick)
    places = np.ravel_multi_index(picks, [selection.view.shape[axis] for axis in selection.picks], "wrap")
    _, from_the_end, groups = np.unique(places[::-1], return_index=True, return_inverse=True)
    last = (len(places) - 1 - from_the_end)[groups[::-1]]
    index = *[slice(None)] * selection.before, last
    return do(engine, operator.getitem, np.broadcast_to(value, selection.shape), index)


@handles("fill")
def _fill(engine: Engine, array: Array, value: Any) -> Any:
    if type(value) not in NUMBERS:
        raise Unsupported("the value is not a number")
    return _set(engine, array, ..., value)


@handles(np.copyto)
def _copy_to(engine: Engine, dst: Array, src: Any, *, where: Any = True) -> Any:
    given = np.result_type(dst, operand(src)) if type(src) in NUMBERS else src.dtype
    if not np.can_cast(given, dst.dtype, "same_kind"):
        raise Unsupported("the source does not fit")
    if where is True:
        return _set(engine, dst, ..., src)
    if where.dtype != BOOL or np.broadcast_shapes(where.shape, dst.shape) != dst.shape:
        raise Unsupported("`where` is not a mask of the target")
    if engine.leaves_to_numpy(dst.size, [src, where], dst):
        return HOST
    _refuse_crossing(dst, src)
    value = _value(engine, src, dst.dtype, dst.shape)
    engine.assign(dst, nodes.select(engine.node(where, dst.shape), value, engine.node(dst)))
    return None


@handles(np.fill_diagonal)
def _fill_diagonal(engine: Engine, a: Array, val: Any) -> Any:
    if a.ndim != 2 or type(val) not in NUMBERS:
        raise Unsupported("only a number on the diagonal of a matrix is supported")
    diagonal = np.lib.stride_tricks.as_strided(a, (min(a.shape),), (sum(a.strides),), writeable=a.flags.writeable)
    return _set(engine, diagonal, ..., val)
