"""Makes array values: lazy expressions, and copies that are kept in registers or local memory.

A small array is computed at once. Any other is an `Expression`, whose elements are computed where they are read,
until a trace finds that it must be kept: because it is written, carried by a loop, or read after a store to memory that
it reads. That becomes a `Demand` on its site, and the kernel is traced again.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from bytewarp.errors import CompileError, Location
from bytewarp.tracer import types
from bytewarp.tracer.context import DEFINE, TOKEN, USE, Context, Demand, NeedsConstant, Unreachable
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Block, Constant, Value
from bytewarp.tracer.semantics import elements
from bytewarp.tracer.semantics.conversion import convert, from_parts, to_element, to_integer
from bytewarp.tracer.semantics.elements import element, for_each_index, set_element
from bytewarp.tracer.semantics.rules import CAPACITY
from bytewarp.tracer.semantics.slicing import is_countable, is_none
from bytewarp.tracer.values import abstract
from bytewarp.tracer.values.abstract import (
    NONE,
    Abstract,
    Aggregate,
    Array,
    Cursor,
    Expression,
    Layout,
    NumberType,
    Reference,
    Registers,
    Scalar,
    Static,
    Tuple,
    Unfinished,
    number_type,
)
from bytewarp.tracer.values.block_array import BlockArray
from bytewarp.tracer.values.describe import is_block_array
from bytewarp.tracer.values.flatten import flatten

SHORT_AXIS = 8
"""An extent up to this is requested from the launcher for every array value, so each has a variant of its own."""
SMALL = 16
"""An array of up to this many elements is computed at once, into registers."""
MAX_REGISTERS = 64
"""The elements of an array that has to be in registers, as one that a loop carries does."""
_MAX_KEPT = 4096
_MAX_PARTS = 4000
"""The abstract values within one expression. Each use of a name repeats its expression, so this can double quickly."""

Shape = Sequence[Abstract]


@Primitive
def require(context: Context, condition: Abstract, message: Any) -> None:
    """Refuse at compile time if that is possible, and else at run time."""
    holds, text = context.truth(condition), context.call(str, [message])
    if isinstance(holds, Constant) and not holds.value and isinstance(text, Static):
        raise CompileError(text.value)
    template = getattr(text, "tag", None) or getattr(text, "value", "")
    context.check(holds, ValueError, template, *map(context.scalar, getattr(text, "items", ())))


def known_shape(context: Context, shape: Shape, limit: int) -> tuple[int, ...] | None:
    """Return a shape as constants, requesting the extents that are at most `limit`."""
    extents = [context.request_value(extent, limit) for extent in shape]
    return None if None in extents else tuple(extent for extent in extents if extent is not None)


@Primitive
def constant_shape(context: Context, array: Abstract) -> tuple[int, ...]:
    """Return an array's shape as constants, or refuse it."""
    shape = known_shape(context, context.array(array, "this").shape, MAX_REGISTERS)
    if shape is None:
        raise NeedsConstant(
            f"the shape of {context.describe(array)} must be known at compile time here",
            f"an argument's extents are compiled in up to {MAX_REGISTERS}; otherwise use constants or bw.Const",
        )
    return shape


def _extents(context: Context, shape: Abstract) -> list[Abstract]:
    given = [shape] if number_type(context.number(shape)) else context.unpack(shape)
    return [to_integer(context, extent, "an extent") for extent in given]


def _dense_strides(context: Context, shape: Shape) -> list[Abstract]:
    return [context.call(math.prod, [tuple(shape[axis + 1 :])]) for axis in range(len(shape))]


def from_numbers(context: Context, numbers: Sequence[Abstract], shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    """Return a new array in registers. The numbers are in C order, and have its dtype."""
    cursor = Cursor((context.allocate(Registers(numbers)), Static(0)))
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return Array((cursor, *map(Static, (*shape, *strides))), Layout.dense(dtype))


def numbers_of(context: Context, array: Array, shape: Sequence[int]) -> list[Abstract]:
    """Read every element of an array of this shape, in C order."""
    return [elements.load(context, elements.at(context, array, map(Static, index))) for index in np.ndindex(*shape)]


def in_registers(context: Context, array: Array) -> Array:
    """Return a copy in registers, or refuse an array that is too large."""
    shape = context.static(context.call(constant_shape, [array]), "a shape")
    if math.prod(shape) > MAX_REGISTERS:
        raise CompileError(f"an array of shape {shape} is too large for registers", "work on one part at a time")
    return from_numbers(context, numbers_of(context, array, shape), shape, elements.element_type(array).dtype)


def _require_size(shape: tuple[int, ...], room: int, way_out: str) -> None:
    require(
        is_countable(shape) and math.prod(shape) <= room,
        f"an array of shape {shape} must be kept, and a thread has room for {room} elements: {way_out}",
    )


def _room(context: Context, shape: Shape) -> int:
    constants = [extent.value for extent in shape if isinstance(extent, Static)]
    capacity = context.options.rules.capacity
    return min(math.prod(constants), max(_MAX_KEPT, capacity)) if len(constants) == len(shape) else capacity


@Primitive
def require_room(context: Context, shape: Abstract, way_out: Abstract) -> None:
    """Refuse a shape that is too large to keep, and say what the user can write instead."""
    extents = _extents(context, shape)
    context.call(_require_size, [tuple(extents), _room(context, extents), way_out])


def _allocate(context: Context, shape: Shape, dtype: np.dtype[Any], **attributes: bool) -> Array:
    """Return a new C-ordered array in local memory."""
    way_out = "store it in an array argument, or use it before it or what it reads is written"
    context.call(require_room, [tuple(shape), way_out])
    size = max(_room(context, shape), 1) * dtype.itemsize
    (pointer,) = context.emit(ops.LOCAL, [], [types.LOCAL], size=size, alignment=16, kept=True, **attributes)
    return Array.of(pointer, shape, _dense_strides(context, shape), Layout.dense(dtype))


def _copy_element(index: tuple[int, ...], target: Any, source: Any) -> None:
    set_element(target, index, element(source, index))


def in_local_memory(context: Context, array: Array) -> Array:
    """Return a C-ordered copy in local memory."""
    copy = _allocate(context, array.shape, array.dtype)
    context.call(for_each_index, [array.shape, _copy_element, copy, frozen(context, array)])
    return Array(copy.items, copy.layout._replace(record=array.layout.record))


def kept(context: Context, array: Array) -> Array:
    """Return a copy that is computed now: in registers if it is small, and else in local memory."""
    if (unfinished := as_unfinished(array)) is not None:
        way_out = f"first assign this sort or scan straight to a view of {array.dtype}, as in `out[i] = np.cumsum(row)`"
        context.call(require_room, [array.shape, way_out])
        return context.array(context.call(finished_copy, unfinished.items), "this")
    shape = known_shape(context, array.shape, MAX_REGISTERS)
    limit = MAX_REGISTERS if (Demand.CARRY, None) in context.demands else SMALL
    fits = shape is not None and math.prod(shape) <= limit and array.dtype.names is None
    return in_registers(context, array) if fits else in_local_memory(context, array)


@Primitive
def keep(context: Context, array: Abstract) -> Array:
    """Return a new array with the same elements, computed now."""
    return kept(context, context.array(array, "this"))


def finished_copy(array: Any, finish: Any) -> Any:
    """Device Python: return a copy of an array after `finish(copy)` has changed it in place."""
    copy = keep(array)
    finish(copy)
    return copy


@Primitive
def finished(context: Context, array: Array, finish: Abstract) -> Abstract:
    """Do `finished_copy`, but leave a long array `Unfinished`, so that assigning it to a view needs no memory."""
    shape = known_shape(context, array.shape, SHORT_AXIS)
    if shape is not None and math.prod(shape) <= SMALL:
        return context.call(finished_copy, [array, finish])
    source = Expression((frozen(context, Unfinished((array, finish))), NONE))
    return _defined(context, Array.over(source, array.shape, array.dtype), context.location)


def as_unfinished(value: Abstract) -> Unfinished | None:
    """Return what is left to do for an array from `finished`, if the value is all of it and in its own order."""
    if not (isinstance(value, Array) and isinstance(source := value.source, Expression)):
        return None
    work = source.items[0]
    if not isinstance(work, Unfinished) or not isinstance(array := work.items[0], Array):
        return None
    whole = Array.over(source, array.shape, array.dtype)
    views = [flatten([view.with_item(0, Tuple(view.starts))], {}) for view in (value, whole)]
    return work if views[0].shape == views[1].shape and views[0].leaves == views[1].leaves else None


def reused(array: Any) -> Any:
    """Device Python: return an array whose elements will each be read many times, computed now if there is room."""
    return keep(array) if _is_expression(array) and array.size <= CAPACITY else array


_is_expression = Primitive(lambda context, array: isinstance(array.source, Expression))


@Primitive
def empty(context: Context, shape: Abstract, dtype: Abstract) -> Array:
    """Return a new array of zeros, which is not lazy."""
    extents, element_dtype = _extents(context, shape), context.dtype(dtype)
    if element_dtype.names is not None:
        known_shape(context, extents, MAX_REGISTERS)
        return _allocate(context, extents, element_dtype, zeroed=True)
    zero = from_numbers(context, [Static(element_dtype.type(0))], (), element_dtype)
    return kept(context, zero.restrided(extents, [Static(0)] * len(extents)))


def frozen(context: Context, value: Abstract) -> Abstract:
    """Return a value that later changes to objects do not reach. It counts as reading the expressions within it."""

    def visit(item: Abstract, within: tuple[int, ...]) -> Abstract:
        if isinstance(item, Reference):
            if item.key in within:
                raise CompileError("an array's elements cannot depend on an object that refers to itself")
            return visit(context.heap[item.key].content, (*within, item.key))
        if isinstance(item, Expression):
            if isinstance(token := item.items[1], Scalar):
                context.emit(USE, [token.ssa])
            return item.with_item(1, NONE)
        return item.with_items([visit(each, within) for each in item.items]) if isinstance(item, Aggregate) else item

    return visit(value, ())


def pointers_in(value: Abstract) -> list[Value]:
    return [it.ssa for it in abstract.nested(value) if isinstance(it, Scalar) and it.type.is_pointer]


def _element_at(function: Any, index: tuple[int, ...]) -> Any:
    return function(*index)


def _result_dtype(context: Context, function: Abstract, ndim: int) -> np.dtype[Any]:
    """Trace one element into a block that is thrown away."""
    block, context.block = context.block, Block()
    try:
        index = tuple(Scalar(Value(types.I64), True) for _ in range(ndim))
        return _common_type(context, [context.number(context.call(_element_at, [function, index]))]).dtype
    except Unreachable:
        context.block = block
        context.emit(ops.EXIT)
        raise
    finally:
        context.block = block


def _common_type(context: Context, values: Sequence[Abstract]) -> NumberType:
    """Return the element type of `np.array(values)`, in which Python's numbers count as 64 bits wide."""
    dtypes = []
    for value in values:
        number = elements.element_type(value) if isinstance(value, Array) else number_type(value)
        if number is None:
            raise CompileError(f"an array's elements must be numbers, but this is {context.describe(value)}")
        dtypes.append(number.dtype)
    try:
        common = NumberType.of_dtype(np.result_type(*set(dtypes) or [float]))
    except TypeError:
        common = None
    if common is None:
        raise CompileError(f"no dtype holds {' and '.join(sorted(set(map(str, dtypes))))}", "cast them to one")
    return common


def new_array(context: Context, shape: Shape, function: Abstract, site: Location | None = None) -> Array:
    """Return the array whose elements are `function(*index)`. Its site is the current location, unless one is given."""
    constants = known_shape(context, shape, SHORT_AXIS)
    if constants is not None and 0 < math.prod(constants) <= SMALL:
        values = [context.number(context.call(function, index)) for index in np.ndindex(*constants)]
        number = _common_type(context, values)
        return from_numbers(context, [convert(context, value, number) for value in values], constants, number.dtype)
    function = frozen(context, function)
    array = Array.over(Expression((function, NONE)), shape, _result_dtype(context, function, len(shape)))
    return _defined(context, array, site or context.location)


def _defined(context: Context, array: Array, site: Location | None) -> Array:
    """Give an expression its site and its token, or keep it if an earlier trace has demanded that."""
    if (Demand.KEEP, site) in context.demands or len(abstract.nested(array)) > _MAX_PARTS:
        part: Array | None = context.options.rules.kept_part(context, array, site)
        return kept(context, array) if part is None else part
    assert isinstance(array.source, Expression)
    function = array.source.items[0]
    (token,) = context.emit(DEFINE, pointers_in(function), [TOKEN], site=site)
    return array.with_item(0, Cursor((Expression((function, Scalar(token)), site), *array.starts)))


def with_callers_site(context: Context, result: Abstract, arguments: Sequence[Abstract]) -> Abstract:
    """Move a new expression that a library function returns to the site of the call, so no other call shares it."""
    source = result.source if isinstance(result, Array) else None
    if not (isinstance(source, Expression) and source.tag and source.tag.internal):
        return result
    older = abstract.nested(Tuple((*arguments, *(entry.content for entry in context.heap.values()))))
    sites = {it.tag for it in older if isinstance(it, Expression) and isinstance(it.items[1], Scalar)}
    if source.tag in sites or context.location is None or context.location.internal:
        return result
    return _defined(context, cast(Array, frozen(context, result)), context.location)


@Primitive
def lazy(context: Context, shape: Abstract, function: Abstract) -> Abstract:
    """Return a new array whose elements are `function(*index)`, or for the shape `()` that one number.

    The function sees the objects that it refers to as they are now. It must not write to anything.
    """
    extents = _extents(context, shape)
    return new_array(context, extents, function) if extents else context.call(function)


def rearranged(array: Any, shape: Any, locate: Any) -> Any:
    """Device Python: return a new array whose elements are `array[locate(*index)]`."""
    if isinstance(array, BlockArray):
        return array.__kernel_rearranged__(shape, locate)
    return lazy(shape, lambda *index: array[locate(*index)])


def is_sequence(context: Context, value: Abstract) -> bool:
    """Say whether NumPy would make an array of a value's items."""
    is_number = isinstance(value, (Scalar, abstract.Mixed))
    return not is_number and isinstance(context.content(value), (Tuple, abstract.List, abstract.Range))


def _nested_items(context: Context, value: Abstract) -> tuple[tuple[int, ...], list[Abstract]]:
    """Return the shape of nested sequences, and the numbers or arrays within them."""
    if is_block_array(context.plain(value), context.heap):
        raise CompileError("this works within one thread, and does not take a tile", "use np.stack, or its `values`")
    if not is_sequence(context, value):
        return (), [context.number(value)]
    parts = [_nested_items(context, item) for item in context.unpack(value)]
    if len({shape for shape, _ in parts}) > 1:  # Some may be arrays, and others sequences of the same shape.
        return (len(parts),), [to_array(context, item) for item in context.unpack(value)]
    return (len(parts), *(parts[0][0] if parts else ())), [item for _, items in parts for item in items]


def _stacked(arrays: Any, outer: tuple[int, ...], dtype: Any) -> Any:
    inner = arrays[0].shape
    for array in arrays[1:]:
        require(array.shape == inner, f"cannot stack arrays of shapes {inner} and {array.shape}")

    def item(*index: int) -> Any:
        position = 0
        for axis, extent in enumerate(outer):
            position = position * extent + index[axis]
        for place, array in enumerate(arrays[:-1]):
            if position == place:
                return dtype.type(element(array, index[len(outer) :]))
        return dtype.type(element(arrays[-1], index[len(outer) :]))

    return lazy((*outer, *inner), item)


def to_array(context: Context, value: Abstract, dtype: np.dtype[Any] | None = None) -> Array:
    """Return an array as it is, and a new array, of `dtype` if one is given, for a number or nested sequences."""
    if isinstance(value := context.plain(value), Array):
        return value
    shape, items = _nested_items(context, value)
    number = (dtype is not None and NumberType.of_dtype(dtype)) or _common_type(context, items)
    if any(isinstance(item, Array) and item.ndim for item in items):
        arrays = tuple(to_array(context, item) for item in items)
        for array in arrays:
            known_shape(context, array.shape, SHORT_AXIS)
        return context.array(context.call(_stacked, [arrays, shape, number.dtype]), "this")
    numbers = [from_parts(to_element(context, item, number)) for item in items]
    return from_numbers(context, numbers, shape, number.dtype)


@Primitive
def asarray(context: Context, value: Abstract, dtype: Any = None) -> Abstract:
    """Do `to_array`, but return a `BlockArray` as it is."""
    if is_block_array(value := context.plain(value), context.heap):
        return value
    return to_array(context, value, None if is_none(dtype) else context.dtype(dtype))
