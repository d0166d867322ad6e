"""Indexing of arrays: views, fields and bounds checks."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.tracer import types
from bytewarp.tracer.context import Context
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Constant, Function, Value, zero
from bytewarp.tracer.semantics import assignment, coded_elements, elements, gathers, slicing
from bytewarp.tracer.semantics.conversion import cast, conjunction, to_element, to_integer
from bytewarp.tracer.semantics.elements import displaced, element_type, exact, load, require_writable
from bytewarp.tracer.semantics.slicing import UNKNOWN_LENGTH, is_unknown
from bytewarp.tracer.values import abstract
from bytewarp.tracer.values.abstract import Abstract, Array, Scalar, Static, number_type
from bytewarp.tracer.values.describe import is_block_array

_ZERO = zero(types.I64)
_FROM_THE_END = "a pointer has no known end to count from; slice it first, as in p[:n]"


def table(context: Context, array: Any) -> Array:
    """Embed a host array in the kernel."""
    if type(array) not in (np.ndarray, np.void, np.recarray) or not types.is_supported(array.dtype):
        raise CompileError(
            f"kernels cannot read a global {type(array).__name__} of {array.dtype}", "pass it as an argument"
        )
    record = isinstance(array, np.void)
    data = context.reads.array(array)
    (pointer,) = context.emit(ops.TABLE, [], [types.GLOBAL], data=data, alignment=16)
    view = Array.contiguous(pointer, array.shape, array.dtype, writable=False)
    return Array(view.items, view.layout._replace(record=record, repacked=not array.flags.c_contiguous))


def record_table_reads(context: Context, functions: Iterable[Function]) -> None:
    """Guard the elements of each table whose address is used. A kernel may well want only the length of one."""
    for function in functions:
        tables = {it.result: it.attributes["data"] for it in function.operations() if it.opcode is ops.TABLE}
        for operation in function.operations() if tables else ():
            for value in (*operation.operands, *(value for edge in operation.edges for value in edge.arguments)):
                if value in tables:
                    context.reads.use_elements(tables.pop(value))


def shape_of(array: Array) -> tuple[Abstract, ...]:
    """Return the extents for a kernel to see."""
    slicing.require_lengths(array.shape)
    return array.shape


def _slice_of_pointer(context: Context, bounds: abstract.Slice, first: Abstract, length: Abstract) -> Abstract:
    """Return the length of a slice of an axis of unknown length, which stays unknown if the slice has no stop."""
    is_open = _is(bounds.items[1], None)
    for measured in (first,) if is_open else (first, length):
        is_near = context.truth(context.operate("lt", measured, UNKNOWN_LENGTH >> 8))
        context.check(is_near, IndexError, _FROM_THE_END, kind="index")
    return Static(UNKNOWN_LENGTH) if is_open else length


def position(context: Context, index: Abstract, extent: Abstract, count: int = 1) -> tuple[Value, Value, Value]:
    """Return an index as given, the same counted from the start, and whether `count` items from there exist."""
    compute, length = context.compute, context.scalar(extent)
    if isinstance(index, Scalar) and index.type.kind == "unsigned":
        given, start = index.ssa, cast(context, index.ssa, types.I64)
    else:
        given = start = context.scalar(to_integer(context, index, "an index"))
        if not isinstance(given, Constant):
            start = compute(ops.SELECT, compute(ops.LESS, given, _ZERO), exact(context, ops.ADD, given, length), given)
        elif given.value < 0:
            start = exact(context, ops.ADD, given, length)
    if isinstance(start, Constant) and isinstance(length, Constant):
        return given, start, Constant(types.BOOL, 0 <= start.value <= length.value - count)
    inside = compute(ops.LESS, cast(context, start, types.U64), cast(context, length, types.U64))
    if count > 1:
        end = compute(ops.ADD, start, Constant(types.I64, count))
        inside = conjunction(context, inside, compute(ops.LESS_EQUAL, end, length))
    return given, start, inside


def _checked_position(context: Context, array: Array, axis: int, index: Abstract, count: int) -> Value:
    number = number_type(index)
    if is_block_array(index, context.heap):
        raise CompileError("this takes the index of one element, not a tile", "use np.add.at, or tiles.for_each")
    if isinstance(index, (Array, abstract.Reference, abstract.Tuple)) or (number and number.type is types.BOOL):
        if context.special(index, "__index__") is None and not (isinstance(index, Array) and not index.ndim):
            raise CompileError(
                f"an array cannot be indexed by {context.describe(index)} here, which would make a copy",
                "index one element at a time" + ", with int(...) around a bool" * bool(number),
            )
    given, start, inside = position(context, index, array.shape[axis], count)
    if is_unknown(array.shape[axis]):
        context.check(context.compute(ops.LESS_EQUAL, zero(given.type), given), IndexError, _FROM_THE_END, kind="index")
    elif context.options.boundscheck:
        extents = [str(extent.value) if isinstance(extent, Static) else "{}" for extent in array.shape]
        what = "index {} is" if count == 1 else f"{count} elements from index {{}} are"
        message = f"{what} out of bounds for axis {axis} of shape ({', '.join(extents)}{',' * (array.ndim == 1)})"
        shown = [extent.ssa for extent in array.shape if isinstance(extent, Scalar)]
        context.check(inside, IndexError, message, given, *shown, kind="index")
    return start


def _is(value: Abstract, constant: Any) -> bool:
    return isinstance(value, Static) and value.value is constant


def _select(context: Context, array: Array, index: Abstract, count: int = 1) -> tuple[Array, bool]:
    """Return the view that an index names, and whether it names one element."""
    index = context.plain(index)
    indices = [context.plain(item) for item in index.items] if isinstance(index, abstract.Tuple) else [index]
    used = sum(not (_is(item, None) or _is(item, ...)) for item in indices)
    if used > array.ndim or sum(_is(item, ...) for item in indices) > 1:
        raise CompileError(f"too many indices for {context.describe(array)}")
    shape: list[Abstract] = []
    strides: list[Abstract] = []
    moves: list[tuple[Value, Abstract]] = []
    cuts: list[int] = []
    axis, layout = 0, array.layout
    for item in indices:
        if _is(item, None) or _is(item, ...):
            skipped = 0 if _is(item, None) else array.ndim - used
            shape += [Static(1)] if _is(item, None) else array.shape[axis : axis + skipped]
            strides += [Static(0)] if _is(item, None) else array.strides[axis : axis + skipped]
            axis += skipped
            continue
        stride = array.strides[axis]
        if isinstance(item, abstract.Slice):
            first, length, step = slicing.resolve(context, item, array.shape[axis])
            start = context.scalar(first)
            shape.append(_slice_of_pointer(context, item, first, length) if is_unknown(array.shape[axis]) else length)
            strides.append(elements.scaled(context, stride, context.scalar(step)))
            is_cut = length is not array.shape[axis] and (len(shape) > 1 or not _is(item.items[2], None))
            cuts += [max(len(shape) - 1, 1)] * (is_cut and array.ndim > 1)
        else:
            start = _checked_position(context, array, axis, item, count if axis == array.ndim - 1 else 1)
        moves.append((start, stride))
        axis += 1
    first = elements.moved(context, array, moves).items[0]
    for place in cuts:
        layout = layout._replace(cut=layout.cut | 1 << max(len(shape) + array.ndim - axis - 1 - place, 0))
    view = Array((first, *shape, *array.shape[axis:], *strides, *array.strides[axis:]), layout)
    return view, not view.ndim and used == len(indices)


def address(context: Context, array: Array, index: Abstract, count: int, write: bool) -> Value:
    if write:
        require_writable(array)
    view, element = _select(context, array, index, count)
    if not element:
        raise CompileError(f"this needs one element of {context.describe(array)}: give an integer for each axis")
    return view.pointer


def field(context: Context, array: Array, dtype: np.dtype[Any], offset: int) -> Array:
    """Return the view of what lies `offset` bytes into each element."""
    base, layout = dtype.base, array.layout
    alignment = math.gcd(layout.alignment, offset, abstract.natural_alignment(base))
    pointer = displaced(context, array.pointer, Constant(types.I64, offset), 1)
    view = Array.of(pointer, array.shape, array.strides, layout._replace(dtype=base, alignment=alignment, record=False))
    if not dtype.shape:
        return view
    view = with_unit(context, view, math.gcd(layout.unit, base.itemsize) if view.ndim else base.itemsize)
    inner = [
        Static(math.prod(dtype.shape[axis + 1 :]) * base.itemsize // view.layout.unit) for axis in range(dtype.ndim)
    ]
    return Array.of(pointer, (*view.shape, *map(Static, dtype.shape)), (*view.strides, *inner), view.layout)


def with_unit(context: Context, array: Array, unit: int) -> Array:
    """Return the same view with strides counted in `unit` bytes, which divides the present unit unless it is 0-D."""
    if unit == array.layout.unit:
        return array
    strides = [context.operate("mul", stride, array.layout.unit // unit) for stride in array.strides]
    return Array.of(array.pointer, array.shape, strides, array.layout._replace(unit=unit, small=not array.ndim))


def _named(context: Context, array: Array, index: Abstract) -> Array | None:
    """Return the field that a string names, or in a record an integer."""
    names = array.dtype.names
    by_name = isinstance(index, Static) and isinstance(index.value, str)
    if not by_name and not array.layout.record:
        return None
    key = context.static(index, "a record's field")
    if isinstance(key, int) and names and -len(names) <= key < len(names):
        key = names[key]
    if array.dtype.fields is None or key not in array.dtype.fields:
        raise CompileError(
            f"{context.describe(array)} has no field {key!r}", f"its fields are {names}" if names else ""
        )
    return field(context, array, *array.dtype.fields[key][:2])


def get(context: Context, array: Array, index: Abstract) -> Abstract:
    view = _named(context, array, index)
    if view is not None:
        return load(context, view) if array.layout.record and not view.ndim else view
    if gathers.has_index_arrays(context, index):
        return gathers.gather(context, array, index)
    view, element = _select(context, array, index)
    if not element and any(isinstance(it, Array) for it in gathers.items_of(index)):
        return gathers.copied(context, view)  # An index array makes a copy, even if it has no axes.
    return load(context, view) if element else view


def assign(context: Context, array: Array, index: Abstract, value: Abstract) -> None:
    require_writable(array)
    if gathers.has_index_arrays(context, index):
        return gathers.scatter(context, array, index, value)
    target = _named(context, array, index) or _select(context, array, index)[0]
    if target.ndim:
        return assignment.assign(context, target, value)
    for view, parts in _stores(context, target, context.content(value)):
        elements.store(context, view, parts)


def _stores(context: Context, target: Array, value: Abstract) -> list[tuple[Array, Sequence[Value]]]:
    """Return the stores that write a value to a view of constant shape. All reads come first, as they may overlap."""
    if target.ndim:
        views = [_select(context, target, Static(n))[0] for n in range(context.static(target.shape[0], "a shape"))]
    elif target.dtype.fields is not None:
        views = [field(context, target, *target.dtype.fields[name][:2]) for name in target.dtype.names or ()]
    elif abstract.NumberType.of_dtype(target.dtype) is None:
        codes = coded_elements.codes_of(target)
        return _stores(context, codes, context.call(coded_elements.encode, [target.dtype, value]))
    else:
        return [(target, to_element(context, value, element_type(target)))]
    items = [value] * len(views) if number_type(value) else context.unpack(value)
    if len(items) != len(views):
        raise CompileError(f"cannot assign {len(items)} values to {len(views)} fields or elements")
    return [store for view, item in zip(views, items, strict=True) for store in _stores(context, view, item)]
