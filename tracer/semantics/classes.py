"""Building an instance of a class inside a kernel."""

from __future__ import annotations

import enum
import inspect
from collections.abc import Mapping, Sequence
from types import FunctionType
from typing import Any

from bytewarp.errors import CompileError
from bytewarp.tracer.context import Context
from bytewarp.tracer.reads import MISSING
from bytewarp.tracer.semantics import attributes, folding
from bytewarp.tracer.values.abstract import Abstract, Struct, Tuple
from bytewarp.tracer.values.describe import class_of


def construct(context: Context, cls: type, arguments: Sequence[Abstract], keywords: Mapping[str, Abstract]) -> Abstract:
    if issubclass(cls, BaseException):
        return _exception(context, cls, arguments, keywords)
    if issubclass(cls, enum.Enum):
        return context.call(_member_with_value, [cls, *arguments], keywords)
    if isinstance(context.reads.lookup(type(cls), "__call__"), FunctionType):
        raise CompileError(f"kernels cannot use {type(cls).__name__}.__call__", "move it to __new__ or __init__")
    if inspect.isabstract(cls):
        raise CompileError(f"{cls.__name__} is an abstract class", "use a subclass that defines its abstract methods")
    if context.reads.lookup(cls, "__del__") is not MISSING:
        raise CompileError(f"kernels never run {cls.__name__}.__del__", "use a `with` statement, or call a method")
    new = context.reads.lookup(cls, "__new__")
    if isinstance(new, staticmethod):
        instance = context.call(context.reads.fixed(new, "__func__"), [cls, *arguments], keywords)
    elif new is object.__new__ and not folding.is_foreign(cls):
        instance = context.allocate(Struct.of(cls, {}))
    else:
        raise folding.unsupported(cls)
    if not issubclass(class_of(instance, context.heap), cls):
        return instance
    initialiser = attributes.special(context, instance, "__init__")
    if initialiser is not None:
        context.call(initialiser, arguments, keywords)
    elif (arguments or keywords) and new is object.__new__:
        raise CompileError(f"{cls.__name__}() takes no arguments")
    # Nothing can change a frozen instance from here on, so it needs no identity.
    return context.content(instance) if attributes.is_frozen(context, cls) else instance


def _exception(
    context: Context, cls: type, arguments: Sequence[Abstract], keywords: Mapping[str, Abstract]
) -> Abstract:
    fields = Struct.of(cls, {"args": Tuple(arguments)})
    if attributes.special(context, fields, "__init__") is None:
        return fields
    instance = context.allocate(fields)
    context.call(attributes.special(context, instance, "__init__"), arguments, keywords)
    return instance


def _member_with_value(cls: Any, value: Any) -> Any:
    for member in cls:
        if member.value == value or (isinstance(value, enum.Enum) and member is value):
            return member
    if issubclass(cls, enum.Flag):
        raise ValueError(f"{value} is no single member of {cls.__name__}, and kernels combine flags only as constants")
    if (member := cls._missing_(value)) is not None:
        return member
    raise ValueError(f"{value} is not a valid {cls.__name__}")
