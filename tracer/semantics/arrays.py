"""Indexing of arrays: addresses, bounds checks, loads and stores."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.tracer import types
from bytewarp.tracer.context import Context
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Constant, Function, Opcode, Value, zero
from bytewarp.tracer.semantics import slicing
from bytewarp.tracer.semantics.conversion import cast, conjunction, from_parts, to_element, to_integer
from bytewarp.tracer.values import abstract
from bytewarp.tracer.values.abstract import Abstract, Array, NumberType, Scalar, Static, from_ssa, number_type

_ZERO = zero(types.I64)
UNKNOWN_LENGTH = 1 << 48
"""The extent of an array that is a bare pointer, such as one from C++. No kernel may see it, or count from the end."""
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


def _is_unknown(extent: Abstract) -> bool:
    return isinstance(extent, Static) and extent.value == UNKNOWN_LENGTH


def shape_of(array: Array) -> tuple[Abstract, ...]:
    """Return the extents for a kernel to see."""
    if any(map(_is_unknown, array.shape)):
        raise CompileError("a pointer has no known length", "slice it first, as in p[:n]")
    return array.shape


def _slice_of_pointer(context: Context, bounds: abstract.Slice, first: Abstract, length: Abstract) -> Abstract:
    """Return the length of a slice of an axis of unknown length, which stays unknown if the slice has no stop."""
    is_open = _is(bounds.items[1], None)
    for measured in (first,) if is_open else (first, length):
        is_near = context.truth(context.operate("lt", measured, UNKNOWN_LENGTH >> 8))
        context.check(is_near, IndexError, _FROM_THE_END, kind="index")
    return Static(UNKNOWN_LENGTH) if is_open else length


def _exact(context: Context, opcode: Opcode, left: Value, right: Value, **facts: bool) -> Value:
    """Add or multiply offsets, which cannot overflow."""
    neutral = 0 if opcode is ops.ADD else 1
    if isinstance(left, Constant) and isinstance(right, Constant):
        return Constant(types.I64, left.value + right.value if opcode is ops.ADD else left.value * right.value)
    for constant, other in ((left, right), (right, left)):
        if isinstance(constant, Constant) and constant.value in (neutral, 0):
            return other if constant.value == neutral else constant
    return context.compute(opcode, left, right, exact=True, **facts)


def displaced(context: Context, pointer: Value, offset: Value, scale: int, small: bool = True) -> Value:
    if isinstance(offset, Constant) and not offset.value:
        return pointer
    return context.compute(ops.OFFSET, pointer, offset, scale=scale, small=small)


def position(context: Context, index: Abstract, extent: Abstract, count: int = 1) -> tuple[Value, Value, Value]:
    """Return an index as given, the same counted from the start, and whether `count` items from there exist."""
    compute, length = context.compute, context.scalar(extent)
    if isinstance(index, Scalar) and index.type.kind == "unsigned":
        given, start = index.ssa, cast(context, index.ssa, types.I64)
    else:
        given = start = context.scalar(to_integer(context, index, "an index"))
        if not isinstance(given, Constant):
            start = compute(ops.SELECT, compute(ops.LESS, given, _ZERO), _exact(context, ops.ADD, given, length), given)
        elif given.value < 0:
            start = _exact(context, ops.ADD, given, length)
    if isinstance(start, Constant) and isinstance(length, Constant):
        return given, start, Constant(types.BOOL, 0 <= start.value <= length.value - count)
    inside = compute(ops.LESS, cast(context, start, types.U64), cast(context, length, types.U64))
    if count > 1:
        end = compute(ops.ADD, start, Constant(types.I64, count))
        inside = conjunction(context, inside, compute(ops.LESS_EQUAL, end, length))
    return given, start, inside


def _checked_position(context: Context, array: Array, axis: int, index: Abstract, count: int) -> Value:
    number = number_type(index)
    if isinstance(index, (Array, abstract.Reference, abstract.Tuple)) or (number and number.type is types.BOOL):
        if context.special(index, "__index__") is None and not (isinstance(index, Array) and not index.ndim):
            raise CompileError(
                f"an array cannot be indexed by {context.describe(index)}, which would make a copy",
                "index one element at a time" + ", with int(...) around a bool" * bool(number),
            )
    given, start, inside = position(context, index, array.shape[axis], count)
    if _is_unknown(array.shape[axis]):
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
    offset: Value = _ZERO
    axis = 0
    for item in indices:
        if _is(item, None) or _is(item, ...):
            skipped = 0 if _is(item, None) else array.ndim - used
            shape += [Static(1)] if _is(item, None) else array.shape[axis : axis + skipped]
            strides += [Static(0)] if _is(item, None) else array.strides[axis : axis + skipped]
            axis += skipped
            continue
        stride = context.scalar(array.strides[axis])
        if isinstance(item, abstract.Slice):
            first, length, step = slicing.resolve(context, item, array.shape[axis])
            start = context.scalar(first)
            shape.append(_slice_of_pointer(context, item, first, length) if _is_unknown(array.shape[axis]) else length)
            strides.append(from_ssa(_exact(context, ops.MULTIPLY, stride, context.scalar(step)), True))
        else:
            start = _checked_position(context, array, axis, item, count if axis == array.ndim - 1 else 1)
        term = _exact(context, ops.MULTIPLY, start, stride, small=array.layout.small)
        offset = _exact(context, ops.ADD, offset, term, small=array.layout.small)
        axis += 1
    pointer = displaced(context, array.pointer, offset, array.layout.unit, array.layout.small)
    view = Array.of(pointer, (*shape, *array.shape[axis:]), (*strides, *array.strides[axis:]), array.layout)
    return view, not view.ndim and used == len(indices)


def _require_writable(array: Array) -> None:
    if not array.layout.writable:
        raise CompileError("this array is a read-only table", "to write to it, pass it to the kernel as an argument")


def address(context: Context, array: Array, index: Abstract, count: int, write: bool) -> Value:
    if write:
        _require_writable(array)
    view, element = _select(context, array, index, count)
    if not element:
        raise CompileError(f"this needs one element of {context.describe(array)}: give an integer for each axis")
    return view.pointer


def _element_type(array: Array) -> NumberType:
    number = NumberType.of_dtype(array.dtype)
    assert number is not None
    return number


def load(context: Context, element: Array) -> Abstract:
    """Read a 0-D view. A record stays a view."""
    if element.dtype.names is not None:
        return Array(element.items, element.layout._replace(record=True))
    number = _element_type(element)
    parts = [number.type] * (1 + number.complex)
    return from_parts(context.emit(ops.LOAD, [element.pointer], parts, alignment=element.layout.alignment))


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
    view, element = _select(context, array, index)
    return load(context, view) if element else view


def assign(context: Context, array: Array, index: Abstract, value: Abstract) -> None:
    _require_writable(array)
    target = _named(context, array, index) or _select(context, array, index)[0]
    if target.ndim:
        context.call(slicing.assign, [target, value, None])
    else:
        for pointer, parts, alignment in _stores(context, target, context.content(value)):
            context.emit(ops.STORE, [pointer, *parts], alignment=alignment)


def _stores(context: Context, target: Array, value: Abstract) -> list[tuple[Value, Sequence[Value], int]]:
    """Return the stores that write a value to a view of constant shape. All reads come first, as they may overlap."""
    if target.ndim:
        views = [_select(context, target, Static(n))[0] for n in range(context.static(target.shape[0], "a shape"))]
    elif target.dtype.fields is not None:
        views = [field(context, target, *target.dtype.fields[name][:2]) for name in target.dtype.names or ()]
    else:
        return [(target.pointer, to_element(context, value, _element_type(target)), target.layout.alignment)]
    items = [value] * len(views) if number_type(value) else context.unpack(value)
    if len(items) != len(views):
        raise CompileError(f"cannot assign {len(items)} values to {len(views)} fields or elements")
    return [store for view, item in zip(views, items, strict=True) for store in _stores(context, view, item)]
