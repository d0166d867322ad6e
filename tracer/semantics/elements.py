"""Finds, reads and writes single elements of any array, in memory or not. Nothing here checks an index."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from bytewarp.errors import CompileError
from bytewarp.tracer import types
from bytewarp.tracer.context import USE, Context, Demand
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Constant, Opcode, Value, zero
from bytewarp.tracer.semantics import coded_elements
from bytewarp.tracer.semantics.conversion import choose, convert, from_parts, pick, to_element
from bytewarp.tracer.values import twins
from bytewarp.tracer.values.abstract import (
    Abstract,
    Array,
    Choice,
    Cursor,
    Expression,
    NumberType,
    Proxy,
    Reference,
    Registers,
    Scalar,
    Static,
    Tuple,
    Unfinished,
    from_ssa,
)


def exact(context: Context, opcode: Opcode, left: Value, right: Value, **facts: bool) -> Value:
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


def step_along(stride: Abstract, axis: int) -> Abstract:
    """Return how far a stride goes along one axis of the array's source. Memory has one axis."""
    return stride.items[axis] if isinstance(stride, Tuple) else stride


def scaled(context: Context, stride: Abstract, factor: Value) -> Abstract:
    """Return a multiple of a stride."""
    if isinstance(stride, Tuple):
        return Tuple(scaled(context, step, factor) for step in stride.items)
    return from_ssa(exact(context, ops.MULTIPLY, context.scalar(stride), factor), True)


def distance(context: Context, moves: Iterable[tuple[Value, Abstract]], axis: int, **facts: bool) -> Value:
    """Return how far some numbers of strides go along one axis of the array's source."""
    total: Value = zero(types.I64)
    for count, stride in moves:
        term = exact(context, ops.MULTIPLY, count, context.scalar(step_along(stride, axis)), **facts)
        total = exact(context, ops.ADD, total, term, **facts)
    return total


def moved(context: Context, array: Array, moves: Sequence[tuple[Value, Abstract]]) -> Array:
    """Return a view like `array` whose first element lies some numbers of strides further on."""
    if array.source is None:
        unit, small = array.layout.unit, array.layout.small
        offset = distance(context, moves, 0, small=small)
        return array.with_item(0, Scalar(displaced(context, array.pointer, offset, unit, small)))
    starts = [
        from_ssa(exact(context, ops.ADD, context.scalar(start), distance(context, moves, axis)), True)
        for axis, start in enumerate(array.starts)
    ]
    return array.with_item(0, Cursor((array.source, *starts)))


def at(context: Context, array: Array, index: Iterable[Abstract]) -> Array:
    """Return the 0-D view of the element at an index that is known to be in bounds and not negative."""
    moves = [(context.index(position), stride) for position, stride in zip(index, array.strides, strict=True)]
    return moved(context, array, moves).restrided((), ())


def element_type(array: Array) -> NumberType:
    number = NumberType.of_dtype(array.dtype)
    if number is None:
        raise CompileError(f"this needs an array of numbers, not of {array.dtype}", "work on its elements or fields")
    return number


def load(context: Context, view: Array) -> Abstract:
    """Read a 0-D view. A record stays a view."""
    if view.dtype.names is not None:
        return Array(view.items, view.layout._replace(record=True))
    if NumberType.of_dtype(view.dtype) is None:
        return context.call(coded_elements.decode, [view.dtype, coded_elements.codes_of(view)])
    number = element_type(view)
    if view.source is None:
        parts = [number.type] * (1 + number.complex)
        return from_parts(context.emit(ops.LOAD, [view.pointer], parts, alignment=view.layout.alignment))
    source = context.content(view.source)
    if isinstance(source, Registers):
        (start,) = view.starts
        if not source.items or (isinstance(start, Static) and not 0 <= start.value < len(source.items)):
            return convert(context, Static(0), number)  # A failed bounds check keeps every thread from here.
        return context.plain(pick(context, start, source.items))
    if isinstance(source, Choice):
        return context.call(_load_chosen, [source.items[0], source.items[1:], view.starts])
    assert isinstance(source, (Expression, Proxy))
    if isinstance(source.items[0], Unfinished):
        context.demands.add((Demand.KEEP, source.tag))
        return from_parts([Value(number.type) for _ in range(1 + number.complex)])  # This trace is thrown away.
    if isinstance(source, Expression) and isinstance(token := source.items[1], Scalar):
        context.emit(USE, [token.ssa])
    return convert(context, context.number(context.call(source.items[0], view.starts)), number)


def store(context: Context, view: Array, parts: Sequence[Value]) -> None:
    """Write the one or two parts of a number to a 0-D view."""
    source, value = view.source, from_parts(parts)
    if source is None:
        context.emit(ops.STORE, [view.pointer, *parts], alignment=view.layout.alignment)
    elif isinstance(source, Reference):
        registers, start = context.content(source), view.starts[0]
        assert isinstance(registers, Registers)
        here = [context.truth(context.operate("eq", start, place)) for place in range(len(registers.items))]
        pairs = zip(here, registers.items, strict=True)
        written = Registers(choose(context, is_here, value, old) for is_here, old in pairs)
        twins.write(context.heap, source.key, written, context.location)
    elif isinstance(source, Choice):
        context.call(_store_chosen, [source.items[0], source.items[1:], view.starts, value])
    elif isinstance(source, Proxy):
        context.call(source.items[1], [value, *view.starts])
    elif isinstance(source, Expression) and isinstance(source.items[1], Scalar):
        context.demands.add((Demand.KEEP, source.tag))
    else:
        raise CompileError("a function that computes an array's elements cannot change another array")


def require_writable(array: Array) -> None:
    if not array.layout.writable:
        hint = "to write to it, pass it to the kernel as an argument, or take its .copy()"
        raise CompileError("this array is a read-only table", hint)


@Primitive
def element(context: Context, array: Abstract, index: Abstract) -> Abstract:
    """Return `array[index]` with no check, for a tuple of positions that are in bounds and not negative."""
    return load(context, at(context, context.array(array, "this"), context.unpack(index)))


@Primitive
def set_element(context: Context, array: Abstract, index: Abstract, value: Abstract) -> None:
    """Do `array[index] = value` for such an index."""
    view = at(context, context.array(array, "this"), context.unpack(index))
    require_writable(view)
    if NumberType.of_dtype(view.dtype):
        store(context, view, to_element(context, context.content(value), element_type(view)))
    else:
        context.operate("setitem", view, (), value)


def _load_chosen(code: int, arrays: Any, index: tuple[int, ...]) -> Any:
    for place, array in enumerate(arrays[:-1]):
        if code == place:
            return element(array, index)
    return element(arrays[-1], index)


def _store_chosen(code: int, arrays: Any, index: tuple[int, ...], value: Any) -> None:
    for place, array in enumerate(arrays):
        if code == place:
            set_element(array, index, value)


def for_each_index(shape: tuple[int, ...], body: Any, *arguments: Any, prefix: tuple[int, ...] = ()) -> None:
    """Device Python: call `body(index, *arguments)` for every index, in C order."""
    if len(prefix) == len(shape):
        body(prefix, *arguments)
    else:
        for position in range(shape[len(prefix)]):
            for_each_index(shape, body, *arguments, prefix=(*prefix, position))
