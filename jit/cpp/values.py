"""Takes the tracer's values apart into the scalars of a C++ type, and puts them together again."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from bytewarp.cpp.layout import CType
from bytewarp.errors import CompileError
from bytewarp.tracer import types
from bytewarp.tracer.context import Context
from bytewarp.tracer.mir.ir import Value
from bytewarp.tracer.semantics.conversion import to_parts
from bytewarp.tracer.semantics.slicing import UNKNOWN_LENGTH
from bytewarp.tracer.values import abstract
from bytewarp.tracer.values.abstract import Abstract, Array, Scalar, Static


def take_apart(context: Context, value: Abstract, type: CType, what: str) -> list[Value]:
    """Convert a value as assignment to an array would, and return one scalar for each of the type's leaves."""
    if type.kind == "pointer":
        return [_address(context, value, type, what)]
    if type.kind == "number":
        given = abstract.number_type(value := context.number(value))
        if given is None or given.complex > type.number.complex:
            raise CompileError(f"{what} must be {type.dtype.name}, not {context.describe(value)}")
        return (
            to_parts(context, value, type.number) if type.number.complex else [context.scalar(value, type.number.type)]
        )
    if type.kind == "array":
        items = context.unpack(value)
        if len(items) != len(type.members):
            raise CompileError(f"{what} must have {len(type.members)} items, not {len(items)}")
    elif isinstance(value, Array):
        items = [context.operate("getitem", value, member.name) for member in type.members]
    else:
        items = [context.attribute(value, member.name) for member in type.members]
    pairs = zip(items, type.members, strict=True)
    return [
        it
        for item, member in pairs
        for it in take_apart(context, item, member.type, f"{what}.{member.name}".rstrip("."))
    ]


def _address(context: Context, value: Abstract, type: CType, what: str) -> Value:
    array, element = context.array(value, what), type.element
    if array.dtype != element.dtype:
        hint = f"its dtype must be bytewarp.cpp.dtype({element.cls.__name__})" if element.cls else ""
        raise CompileError(f"{what} must be an array of {element.name}, not {context.describe(array)}", hint)
    if array.layout.alignment < element.alignment:
        raise CompileError(f"{what} is not aligned as C++ needs", "pass a copy of the array")
    if not (type.name or array.layout.writable):
        raise CompileError(f"{what} is read-only", "if C++ only reads it, declare it a ConstPointer")
    step: Abstract = Static(element.dtype.itemsize // array.layout.unit)
    for extent, stride in zip(array.shape[::-1], array.strides[::-1], strict=True):
        dense = context.operate("or_", context.operate("eq", stride, step), context.operate("le", extent, 1))
        context.check(context.truth(dense), ValueError, f"{what} must be contiguous")
        step = context.operate("mul", step, extent)
    return context.cast(array.pointer, types.GENERIC)


def put_together(context: Context, scalars: Iterator[Value], type: CType) -> Abstract:
    """Return the value that the next scalars make up."""
    if type.kind == "pointer":
        element = type.element
        layout = abstract.Layout(element.dtype, element.dtype.itemsize, element.alignment, False, not type.name)
        return Array.of(next(scalars), [Static(UNKNOWN_LENGTH)], [Static(1)], layout)
    if type.kind == "number":
        parts = [
            abstract.from_ssa(next(scalars)) if not type.number.complex else Scalar(next(scalars))
            for _ in type.leaves()
        ]
        return abstract.Complex(parts) if type.number.complex else parts[0]
    items = [put_together(context, scalars, member.type) for member in type.members]
    if dataclasses.is_dataclass(type.cls):
        fields = dict(zip((member.name for member in type.members), items, strict=True))
        return context.allocate(abstract.Struct.of(type.cls, fields))  # type: ignore[arg-type]
    return abstract.Tuple(items, type.cls)
