"""Atomic operations on an element of an array in global or shared memory.

Those that change the element return its old value. `order` is "relaxed", "acquire", "release", "acq_rel" or
"seq_cst". `scope` names the threads for which the operation is atomic and ordered: "block", "cluster", "device" or
"system". Elements have 16, 32 or 64 bits; where the hardware lacks an operation, it is a loop of `compare_and_swap`.
Given an array as its value, as in `add(force, i, row)`, an operation applies to each element of the view in turn.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.lowering.architecture import Architecture
from bytewarp.lowering.intrinsic import Effect, Intrinsic, intrinsic
from bytewarp.lowering.intrinsics.arguments import SCOPES, bits_of, choice, example, reinterpret
from bytewarp.lowering.intrinsics.memory.access import element_type
from bytewarp.lowering.intrinsics.memory.ordering import ORDERS, needs_of_scope
from bytewarp.lowering.llvm.builder import Operand
from bytewarp.tracer import types
from bytewarp.tracer.context import Context
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Constant, Operation, Value
from bytewarp.tracer.semantics.array_values import SHORT_AXIS, SMALL, from_numbers, known_shape
from bytewarp.tracer.semantics.broadcasting import broadcast, is_array_like
from bytewarp.tracer.semantics.conversion import to_element
from bytewarp.tracer.semantics.elements import for_each_index
from bytewarp.tracer.types import Type
from bytewarp.tracer.values.abstract import Abstract, Array, Complex, NumberType, Scalar, Static

__all__ = [
    "add",
    "sub",
    "min",
    "max",
    "and_",
    "or_",
    "xor",
    "inc",
    "dec",
    "exchange",
    "compare_and_swap",
    "update",
    "load",
    "store",
]

_UPDATES = Effect.READ | Effect.WRITE | Effect.ORDER
_TRAITS = frozenset({"atomic", "waits"})
_KINDS = {"float": "floats", "signed": "signed integers", "unsigned": "unsigned integers", "complex": "complex numbers"}
_INTEGERS, _REALS = ("signed", "unsigned"), ("signed", "unsigned", "float")


class _Place(NamedTuple):
    pointer: Value
    element: NumberType
    attributes: dict[str, Any]


def _place(
    context: Context,
    name: str,
    access: Sequence[Abstract],
    kinds: Sequence[str] = _REALS,
    orders: Sequence[str] = tuple(ORDERS),
) -> _Place:
    """Check the array, index, order and scope in `access`."""
    what = f"atomic.{name}"
    array = context.array(access[0], f"the first argument of {what}")
    element = element_type(context, array, what)
    narrow = element.type.bits < 16 and name not in ("load", "store")
    if narrow or ("complex" if element.complex else element.type.kind) not in kinds:
        allowed = ", ".join(_KINDS[kind] for kind in kinds)
        raise CompileError(f"{what} cannot work on {element}", f"it takes {allowed}{' of 16 bits or more' * narrow}")
    if array.pointer.type in (types.LOCAL, types.CONSTANT):
        raise CompileError(f"{what} needs global or shared memory, not {array.pointer.type.space} memory")
    if array.layout.alignment < element.type.size:
        raise CompileError(f"{what} needs elements that are aligned to {element.type.size} bytes")
    order, scope = choice(context, access[2], "the order", orders), choice(context, access[3], "the scope", SCOPES)
    return _Place(context.address(array, access[1], write=name != "load"), element, {"order": order, "scope": scope})


def _instruction(emitter: Any, operation: Operation, name: str, weakened: str) -> str:
    """Return a PTX instruction up to its space. Sequential consistency is a fence, then the `weakened` order."""
    order, scope = operation.attributes["order"], SCOPES[operation.attributes["scope"]]
    if order == "seq_cst":
        emitter.asm(f"fence.sc.{scope};")
    space = operation.operands[0].type.space
    return f"{name}.{weakened if order == 'seq_cst' else order}.{scope}{f'.{space}' * (space != 'generic')}"


def _ordering(operation: Operation) -> str:
    return ORDERS[operation.attributes["order"]]


@intrinsic(name="atomic_load", effects=Effect.READ | Effect.ORDER, needs=needs_of_scope, traits=_TRAITS)
def load(context: Context, array: Abstract, index: Abstract, order: Any = "relaxed", scope: Any = "device") -> Scalar:
    """Return `array[index]`, read in one piece and afresh each time. The order cannot release."""
    place = _place(context, "load", (array, index, order, scope), orders=("relaxed", "acquire", "seq_cst"))
    return Scalar(context.emit(load, [place.pointer], [place.element.type], **place.attributes, steady=True)[0])


load.example = example(lambda x: load(x, 0, "acquire"))


@load.nvptx
def _load_on_gpu(emitter: Any, operation: Operation, pointer: Operand) -> Any:
    type, instruction = operation.result.type, _instruction(emitter, operation, "ld", "acquire")
    return emitter.asm(f"{instruction}.b{type.bits} $old, [$place];", {"old": type}, place=pointer)


@load.cpu
def _load_on_cpu(emitter: Any, operation: Operation, pointer: Operand) -> Any:
    type, text = operation.result.type, emitter.type(operation.result.type)
    source = emitter.pointer_to(type, pointer)
    return emitter.let(type, f"load atomic volatile {text}, {source} {_ordering(operation)}, align {type.size}")


@intrinsic(
    name="atomic_store", effects=Effect.WRITE | Effect.ORDER, needs=needs_of_scope, writes=[0], traits={"atomic"}
)
def store(
    context: Context, array: Abstract, index: Abstract, value: Abstract, order: Any = "relaxed", scope: Any = "device"
) -> None:
    """Write `array[index]` in one piece. The order cannot acquire."""
    place = _place(context, "store", (array, index, order, scope), orders=("relaxed", "release", "seq_cst"))
    context.emit(store, [place.pointer, *to_element(context, value, place.element)], **place.attributes)


store.example = example(lambda x: store(x, 0, 1, "release"))


@store.nvptx
def _store_on_gpu(emitter: Any, operation: Operation, pointer: Operand, value: Operand) -> None:
    bits, instruction = operation.operands[1].type.bits, _instruction(emitter, operation, "st", "relaxed")
    emitter.asm(f"{instruction}.b{bits} [$place], $value;", place=pointer, value=value)


@store.cpu
def _store_on_cpu(emitter: Any, operation: Operation, pointer: Operand, value: Operand) -> None:
    target, size = emitter.pointer_to(value.type, pointer), operation.operands[1].type.size
    emitter.do(f"store atomic volatile {value}, {target} {_ordering(operation)}, align {size}")


@intrinsic(name="atomic_compare_and_swap", effects=_UPDATES, needs=needs_of_scope, writes=[0], traits=_TRAITS)
def compare_and_swap(
    context: Context,
    array: Abstract,
    index: Abstract,
    expected: Abstract,
    value: Abstract,
    order: Any = "relaxed",
    scope: Any = "device",
) -> Scalar:
    """Write `value` if the element has the same bits as `expected`."""
    place = _place(context, "compare_and_swap", (array, index, order, scope))
    type = place.element.type
    raw = types.integer(type.bits, False)
    numbers = context.scalar(expected, type), *to_element(context, value, place.element)
    operands = [place.pointer, *(reinterpret(context, number, raw) for number in numbers)]
    (old,) = context.emit(compare_and_swap, operands, [raw], **place.attributes, steady=True)
    return Scalar(reinterpret(context, old, type))


compare_and_swap.example = example(lambda x: compare_and_swap(x, 0, 1, 2, "acq_rel"))


@compare_and_swap.nvptx
def _swap_on_gpu(emitter: Any, operation: Operation, pointer: Operand, expected: Operand, value: Operand) -> Any:
    type, instruction = operation.result.type, _instruction(emitter, operation, "atom", "acq_rel")
    template = f"{instruction}.cas.b{type.bits} $old, [$place], $expected, $value;"
    return emitter.asm(template, {"old": type}, place=pointer, expected=expected, value=value)


@compare_and_swap.cpu
def _swap_on_cpu(emitter: Any, operation: Operation, pointer: Operand, expected: Operand, value: Operand) -> Any:
    order, target = _ordering(operation), emitter.pointer_to(value.type, pointer)
    failure = {"release": "monotonic", "acq_rel": "acquire"}.get(order, order)
    pair = emitter.let(f"{{{value.type}, i1}}", f"cmpxchg volatile {target}, {expected}, {value} {order} {failure}")
    return emitter.unpack(pair, [value.type])


def update(array: Any, index: Any, function: Any, order: str = "relaxed", scope: str = "device") -> Any:
    """Replace the element by `function(element)`, which may be called more than once."""
    old = load(array, index, "relaxed", scope)
    while True:
        found = compare_and_swap(array, index, old, function(old), order, scope)
        if bits_of(found) == bits_of(old):
            return old
        old = found


def _update_with(cell: Any, combine: Any, value: Any, order: str, scope: str) -> Any:
    return update(cell, 0, lambda old: combine(old, value), order, scope)


class _Operation(NamedTuple):
    """One read-modify-write operation."""

    combine: Callable[[Any, Any], Any]
    kinds: Sequence[str]
    ptx: str
    llvm: str
    """A "?" stands for "f" with floats, for "u" with unsigned integers, and otherwise for nothing."""
    steady: bool
    """A second one with the same value changes nothing."""
    doc: str


def _ptx_type(name: str, type: Type, sm: int) -> str | None:
    """Return the type suffix of the instruction, if the hardware has one."""
    if type.is_float and name in ("add", "sub"):
        return {"f16": "noftz.f16", "bf16": "noftz.bf16" if sm >= 90 else None}.get(type.name, type.name)
    if type.bits < 32 or (name in ("inc", "dec") and type.bits > 32):
        return None
    if name in ("min", "max"):
        return None if type.is_float else f"{type.kind[0]}{type.bits}"
    return f"{'u' if name in ('add', 'sub', 'inc', 'dec') else 'b'}{type.bits}"


def _on_view(context: Context, operation: Intrinsic, target: Abstract, value: Abstract, *options: Abstract) -> Abstract:
    """Apply an operation to each element of a view. Return the old elements if they fit registers, and else None."""
    view = context.array(target, "what an atomic operation applies a whole array to")
    values = broadcast(context, context.array(context.call(np.array, [value]), "the value"), view.shape)
    shape = known_shape(context, view.shape, SHORT_AXIS)
    if shape is None or math.prod(shape) > SMALL:
        return context.call(for_each_index, [view.shape, _on_element, operation, view, values, *options])
    old = [context.call(_on_element, [index, operation, view, values, *options]) for index in np.ndindex(*shape)]
    return from_numbers(context, old, shape, view.dtype)


def _on_element(index: tuple[int, ...], operation: Any, view: Any, values: Any, order: str, scope: str) -> Any:
    return operation(view, index, values[index], order, scope)


def _declare(name: str, row: _Operation) -> Intrinsic:
    def change(context: Context, pointer: Value, value: Value, attributes: dict[str, Any]) -> Scalar:
        type, on_cpu = value.type, context.options.target == "cpu"
        if _ptx_type(name, type, Architecture.parse(context.options.arch).sm) and not (on_cpu and type.bits < 32):
            steady = row.steady or (isinstance(value, Constant) and value.value == 0)
            return Scalar(context.emit(declared, [pointer, value], [type], **attributes, steady=steady)[0])
        cell = Array.contiguous(pointer, (1,), type.dtype)
        old = context.call(_update_with, [cell, Static(row.combine), Scalar(value)], attributes)
        return Scalar(context.scalar(old))

    def rule(
        context: Context,
        array: Abstract,
        index: Abstract,
        value: Abstract,
        order: Any = "relaxed",
        scope: Any = "device",
    ) -> Abstract:
        if is_array_like(context, value):
            return _on_view(context, declared, context.operate("getitem", array, index), value, order, scope)
        pointer, element, attributes = _place(context, name, (array, index, order, scope), row.kinds)
        parts = to_element(context, value, element)
        if not element.complex:
            return change(context, pointer, parts[0], attributes)
        places = pointer, context.compute(ops.OFFSET, pointer, Constant(types.I64, 1), scale=element.type.size)
        return Complex(change(context, place, part, attributes) for place, part in zip(places, parts, strict=True))

    def on_gpu(emitter: Any, operation: Operation, pointer: Operand, value: Operand) -> Any:
        type, instruction = operation.result.type, _instruction(emitter, operation, "atom", "acq_rel")
        if name == "sub":
            value = _negate(emitter, value, type)
        template = f"{instruction}.{row.ptx}.{_ptx_type(name, type, emitter.sm)} $old, [$place], $value;"
        return emitter.asm(template, {"old": type}, place=pointer, value=value)

    def on_cpu(emitter: Any, operation: Operation, pointer: Operand, value: Operand) -> Any:
        type = operation.result.type
        prefix = "f" if type.is_float else "u" if type.kind == "unsigned" and name in ("min", "max") else ""
        how = row.llvm.replace("?", prefix)
        if operation.operands[0].type is types.SHARED and name in ("add", "sub"):
            # One worker runs all the threads that can see this memory.
            old = emitter.load(type, pointer, type.size)
            emitter.store(emitter.binary(how, old, value), pointer, type.size)
            return old
        target = emitter.pointer_to(type, pointer)
        return emitter.let(type, f"atomicrmw volatile {how} {target}, {value} {_ordering(operation)}")

    rule.__name__, rule.__doc__ = name, row.doc
    declared: Intrinsic = Intrinsic(
        rule,
        name=f"atomic_{name.rstrip('_')}",
        effects=_UPDATES,
        needs=needs_of_scope,
        writes=[0],
        traits=_TRAITS,
        nvptx=on_gpu,
        cpu=on_cpu,
        example=example(lambda x: declared(x, 0, 1)),
    )
    return declared


def _negate(emitter: Any, value: Operand, type: Type) -> Any:
    if type.is_integer:
        return emitter.binary("mul", value, -1)
    return emitter.binary("xor", value, -0x8000) if type.bits == 16 else emitter.let(type, f"fneg {value}")


def _least(old: Any, value: Any) -> Any:
    return value if value < old or old != old else old


def _greatest(old: Any, value: Any) -> Any:
    return value if value > old or old != old else old


def _increment(old: Any, limit: Any) -> Any:
    return old - old if old >= limit else old + 1


def _decrement(old: Any, limit: Any) -> Any:
    return limit if old == 0 or old > limit else old - 1


_NUMBERS = (*_REALS, "complex")
_OPERATIONS = {
    "add": _Operation(
        lambda old, value: old + value,
        _NUMBERS,
        "add",
        "?add",
        False,
        "Add `value`. Each part of a complex number is atomic alone. In a GPU's global memory, float32 subnormals "
        "count as 0.",
    ),
    "sub": _Operation(
        lambda old, value: old - value, _NUMBERS, "add", "?sub", False, "Subtract `value`, as `add` adds."
    ),
    "min": _Operation(_least, _REALS, "min", "?min", True, "Keep the lesser, where a NaN loses as in `numpy.fmin`."),
    "max": _Operation(
        _greatest, _REALS, "max", "?max", True, "Keep the greater, where a NaN loses as in `numpy.fmax`."
    ),
    "and_": _Operation(lambda old, value: old & value, _INTEGERS, "and", "and", True, "Apply `&` with `value`."),
    "or_": _Operation(lambda old, value: old | value, _INTEGERS, "or", "or", True, "Apply `|` with `value`."),
    "xor": _Operation(lambda old, value: old ^ value, _INTEGERS, "xor", "xor", False, "Apply `^` with `value`."),
    "inc": _Operation(_increment, ("unsigned",), "inc", "uinc_wrap", False, "Count up, and from `value` on to 0."),
    "dec": _Operation(_decrement, ("unsigned",), "dec", "udec_wrap", False, "Count down, and from 0 on to `value`."),
    "exchange": _Operation(lambda _, value: value, _REALS, "exch", "xchg", True, "Write `value`."),
}
add, sub, min, max, and_, or_, xor, inc, dec, exchange = (_declare(*item) for item in _OPERATIONS.items())
