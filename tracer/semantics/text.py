"""Strings. One that holds run-time numbers is a template, which the host fills in when it prints or raises."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from string import Formatter

from bytewarp.errors import CompileError
from bytewarp.tracer.context import Context
from bytewarp.tracer.mir import messages
from bytewarp.tracer.reads import MISSING
from bytewarp.tracer.semantics import array_values, folding
from bytewarp.tracer.values import abstract
from bytewarp.tracer.values.abstract import Abstract, Scalar, Static, Text, number_type
from bytewarp.tracer.values.describe import class_of

_CONVERSIONS = {"s": str, "r": repr, "a": ascii}


def _literal(string: str) -> Text:
    return Text((), messages.escaped(string))


def _joined(pieces: Iterable[Text | str]) -> Text:
    texts = [_literal(piece) if isinstance(piece, str) else piece for piece in pieces]
    return Text([item for text in texts for item in text.items], "".join(text.tag for text in texts))


def _listed(opening: str, pieces: Sequence[Text], closing: str) -> Text:
    return _joined([opening, *[part for piece in pieces for part in (", ", piece)][1:], closing])


def _choice(index: Abstract, options: Sequence[Text]) -> Text:
    field = messages.choice([(option.tag, len(option.items)) for option in options])
    return Text([index, *(item for option in options for item in option.items)], field)


def _simplest(text: Text) -> Abstract:
    return text if text.items else Static(messages.render(text.tag, []))


def _format_constant(value: object, conversion: str, spec: str) -> str:
    return format(_CONVERSIONS[conversion](value) if conversion else value, spec)


def to_text(context: Context, value: Abstract, conversion: str = "", spec: str = "") -> Text:
    """Return `format(value, spec)`, after the conversion "s", "r" or "a" if one is given."""
    if isinstance(value, abstract.Maybe) and value.tag is None:
        return _choice(value.items[0], [_literal("None"), to_text(context, value.items[1], conversion, spec)])
    value = context.plain(value)
    if isinstance(value, abstract.Mixed):
        return _choice(value.items[0], [to_text(context, case, conversion, spec) for case in value.cases])
    if isinstance(value, Static) and (folding.is_immutable(value.value) or isinstance(value.value, type)):
        for kind in ("__name__", "__qualname__", "__module__"):
            context.reads.class_name(value.value if isinstance(value.value, type) else type(value.value), kind)
        shown = folding.evaluate(context, _format_constant, value.value, conversion, spec)
        return _literal(context.static(shown, "text"))
    if isinstance(value, abstract.Member):
        names = [to_text(context, Static(member), conversion, spec) for member in abstract.members(value.tag)]
        return _choice(value.items[0], names)
    value = context.number(value)
    number = number_type(value)
    if number is not None:
        example = class_of(value, context.heap)(0)
        folding.evaluate(context, format, str(example) if conversion else example, spec)
        parts = abstract.parts(value)[: 1 + number.complex]
        return Text(parts, messages.number("" if number.weak else number.dtype.name, len(parts), conversion, spec))
    if not conversion and (method := context.special(value, "__format__")) is not None:
        return to_text(context, context.call(method, [spec]))
    text = _compound(context, value, conversion)
    if spec and text.items:
        raise CompileError(f"cannot apply the format {spec!r} to {context.describe(value)}", "format each number in it")
    return to_text(context, _simplest(text), "", spec) if spec else text


def _compound(context: Context, value: Abstract, conversion: str) -> Text:
    content, cls = context.content(value), class_of(value, context.heap)
    if isinstance(content, Text):
        return content if conversion in ("", "s") else _joined(["'", content, "'"])
    if isinstance(content, abstract.Array) and content.dtype.names is None:
        return _of_array(context, content, conversion)
    method = None if conversion in ("r", "a") else context.special(value, "__str__")
    if method is None and issubclass(cls, BaseException) and conversion in ("", "s"):
        return _of_exception(context, value, cls)
    names: Sequence[str] | None = None
    if method is None and dataclasses.is_dataclass(cls) and hasattr(cls.__repr__, "__wrapped__"):
        names = [field.name for field in dataclasses.fields(cls) if field.repr]
    elif method is None and isinstance(content, abstract.Tuple) and content.tag:
        names = content.tag._fields if cls.__repr__.__module__ == "collections" else None
    if names is not None:
        fields = [_joined([f"{name}=", to_text(context, context.attribute(value, name), "r")]) for name in names]
        title = context.reads.class_name(cls, "__name__" if isinstance(content, abstract.Tuple) else "__qualname__")
        return _listed(f"{title}(", fields, ")")
    method = method or context.special(value, "__repr__")
    if method is not None:
        return to_text(context, context.call(method))
    if isinstance(content, (abstract.Tuple, abstract.List, abstract.Dict)):
        items = [to_text(context, item, "r") for item in content.items]
        if isinstance(content, abstract.Dict):
            return _listed("{", [_joined([f"{k!r}: ", v]) for k, v in zip(content.tag, items, strict=True)], "}")
        if isinstance(content, abstract.List):
            return _listed("[", items, "]")
        return _listed("(", items, ",)" if len(items) == 1 else ")")
    constant = folding.constants(context, [value])
    if constant is not MISSING:
        return to_text(context, folding.evaluate(context, repr, constant[0]))
    raise CompileError(f"a kernel cannot turn {context.describe(value)} into text", "print its elements or fields")


def _of_array(context: Context, array: abstract.Array, conversion: str) -> Text:
    copy = array_values.in_registers(context, array)
    shape = context.static(abstract.Tuple(copy.shape), "a shape")
    count = 1 + (array.dtype.kind == "c")
    parts = [
        part for number in array_values.numbers_of(context, copy, shape) for part in abstract.parts(number)[:count]
    ]
    return Text(parts, messages.array(array.dtype.name, shape, conversion))


def _of_exception(context: Context, exception: Abstract, cls: type) -> Text:
    if isinstance(exception, Static):
        items = [abstract.lift(item) for item in context.reads.attribute(exception.value, "args")]
    else:
        items = context.unpack(context.attribute(exception, "args"))
    if len(items) == 1:
        return to_text(context, items[0], "r" if issubclass(cls, KeyError) else "s")
    return to_text(context, abstract.Tuple(items) if items else Static(""), "s")


def formatted(context: Context, value: Abstract, spec: Abstract, conversion: str) -> Abstract:
    return _simplest(to_text(context, value, conversion, context.static(spec, "a format spec") or ""))


def concatenate(context: Context, pieces: Iterable[Abstract]) -> Abstract:
    return _simplest(_joined(to_text(context, piece) for piece in pieces))


def fill(context: Context, template: Abstract, /, *values: Abstract, **named: Abstract) -> Abstract:
    """Do `str.format`."""
    pieces: list[Abstract] = []
    fields: dict[str, Abstract] = {**{str(position): value for position, value in enumerate(values)}, **named}
    automatic = itertools.count()
    parsed = folding.evaluate(
        context, lambda text: tuple(Formatter().parse(text)), context.static(template, "a format")
    )
    for literal, name, spec, conversion in context.static(parsed, "a format"):
        pieces.append(Static(literal))
        if name is not None:
            value = fields.get(name or str(next(automatic)))
            if value is None:
                raise CompileError(f"format() has no value for the field {{{name}}}", "use an f-string")
            pieces.append(formatted(context, value, Static(spec), conversion or ""))
    return concatenate(context, pieces)


def combine(context: Context, name: str, left: Abstract, right: Abstract) -> Abstract | None:
    """Apply an operator to a string. Return None if `left` is not one."""
    if class_of(left, context.heap) is not str:
        return None
    if name == "add" and class_of(right, context.heap) is str:
        return concatenate(context, (left, right))
    values = folding.constants(context, [left, right])
    if name == "mod" and values is not MISSING:
        return folding.evaluate(context, str.__mod__, *values)
    if name in ("mod", "mul") and isinstance(right, (Scalar, abstract.Tuple)):
        raise CompileError("kernels have no run-time strings", "use an f-string, directly in print, assert or raise")
    return None
