"""Built-ins about objects, text and functions, and the `operator` module."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import operator
from types import FunctionType, MethodType
from typing import Any

from bytewarp.errors import CompileError
from bytewarp.tracer.context import Context
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.library.registry import METHODS, implements, member
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.reads import MISSING
from bytewarp.tracer.semantics import attributes, folding, patterns, text
from bytewarp.tracer.semantics.conversion import to_integer
from bytewarp.tracer.semantics.mixed import TakesMixed
from bytewarp.tracer.values import abstract
from bytewarp.tracer.values.abstract import Abstract, Static, Struct, Tuple
from bytewarp.tracer.values.describe import class_of, visible_class

_OPERATORS = {
    1: "neg pos invert abs not_ truth",
    2: "add sub mul truediv floordiv mod pow matmul and_ or_ xor lshift rshift lt le gt ge eq ne is_ is_not contains "
    "iadd isub imul itruediv ifloordiv imod ipow imatmul iand ior ixor ilshift irshift getitem delitem",
    3: "setitem",
}


def _operator(name: str, count: int) -> Primitive:
    def apply(context: Context, *operands: Abstract) -> Abstract:
        if len(operands) != count:
            raise CompileError(f"{name}() takes {count} argument{'s' * (count > 1)}, but got {len(operands)}")
        return context.operate(name, *operands)

    return Primitive(apply)


for _count, _names in _OPERATORS.items():
    for _name in _names.split():
        implements(getattr(operator, _name))(_operator(_name, _count))
implements(len)(_operator("len", 1))
implements(abs)(_operator("abs", 1))
implements(divmod)(_operator("divmod", 2))
implements(operator.inv)(_operator("invert", 1))
implements(operator.concat)(_operator("add", 2))
implements(operator.call)(lambda function, /, *arguments, **keywords: function(*arguments, **keywords))
implements(operator.index)(Primitive(lambda context, value: to_integer(context, value, "this")))
implements(bool)(Primitive(lambda context, value=False: context.operate("truth", value)))
implements(type)(Primitive(lambda context, value: visible_class(context.plain(value), context.heap)))
implements(str)(TakesMixed(lambda context, value="": text.formatted(context, value, Static(""), "s")))
implements(repr)(TakesMixed(lambda context, value: text.formatted(context, value, Static(""), "r")))
implements(format)(TakesMixed(lambda context, value, spec="": text.formatted(context, value, spec, "")))
member(METHODS, "format", str)(TakesMixed(text.fill))
implements(object.__init__, object.__init_subclass__)(lambda self: None)
implements(MethodType)(Primitive(lambda context, function, owner: abstract.Method((function, owner))))
member(METHODS, "__get__", FunctionType)(
    lambda self, owner, cls=None: self if owner is None else MethodType(self, owner)
)
implements(functools.wraps)(lambda wrapped: lambda wrapper: wrapper)


@implements(operator.itemgetter)
def _item_getter(*keys: Any) -> Any:
    return lambda owner: owner[keys[0]] if len(keys) == 1 else tuple([owner[key] for key in keys])


@implements(operator.attrgetter)
def _attribute_getter(*names: str) -> Any:
    def get(owner: Any) -> Any:
        values = [functools.reduce(getattr, name.split("."), owner) for name in names]
        return values[0] if len(values) == 1 else tuple(values)

    return get


@implements(getattr(contextlib, "_GeneratorContextManager", None))
class _GeneratorBlock:
    """What a function decorated with `contextlib.contextmanager` returns."""

    def __init__(self, function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self.generator = function(*arguments, **keywords)

    def __enter__(self) -> Any:
        return next(self.generator)

    def __exit__(self, *exception: None) -> None:
        for _ in self.generator:
            raise RuntimeError("the generator of a context manager yields twice")


@implements(isinstance)
@Primitive
def _isinstance(context: Context, value: Abstract, classes: Abstract) -> Abstract:
    return patterns.is_instance(context, value, context.static(classes, "a class"))


@implements(issubclass)
@Primitive
def _issubclass(context: Context, cls: Abstract, classes: Abstract) -> Abstract:
    given = (context.static(value, "a class") for value in (cls, classes))
    return folding.evaluate(context, patterns.is_subclass, context, *given)


@implements(callable)
@Primitive
def _callable(context: Context, value: Abstract) -> bool:
    return context.reads.lookup(class_of(context.plain(value), context.heap), "__call__") is not MISSING


@implements(getattr)
@Primitive
def _getattr(context: Context, owner: Abstract, name: Abstract, *default: Abstract) -> Abstract:
    owner, key = context.plain(owner), context.static(name, "an attribute's name")
    found = attributes.find(context, owner, key) if default else None
    if found is None and default and not attributes.exists(context, owner, key):
        return default[0]
    return found or context.attribute(owner, key)


@implements(hasattr)
@Primitive
def _hasattr(context: Context, owner: Abstract, name: Abstract) -> bool:
    return attributes.exists(context, context.plain(owner), context.static(name, "an attribute's name"))


@implements(setattr)
@Primitive
def _setattr(context: Context, owner: Abstract, name: Abstract, value: Abstract) -> None:
    context.set_attribute(owner, context.static(name, "an attribute's name"), value)


@implements(object.__setattr__)
@Primitive
def _store(context: Context, owner: Abstract, name: Abstract, value: Abstract) -> None:
    attributes.store(context, owner, context.static(name, "an attribute's name"), value)


@implements(object.__new__)
@Primitive
def _new_object(context: Context, cls: Abstract) -> Abstract:
    return context.allocate(Struct.of(context.static(cls, "a class"), {}))


@implements(tuple.__new__)
@Primitive
def _new_tuple(context: Context, cls: Abstract, items: Any = ()) -> Abstract:
    owner = context.static(cls, "a class")
    return Tuple(context.unpack(items), None if owner is tuple else owner)


@implements(super)
@Primitive
def _super(context: Context, *arguments: Abstract) -> Abstract:
    given = arguments or (context.variable("__class__"), context.variable(0))
    if len(given) != 2 or given[0] is None or given[1] is None:
        raise CompileError("super() needs a class and an instance here")
    return Struct.of(super, {"start": given[0], "instance": given[1]})


@implements(functools.partial)
@Primitive
def _partial(context: Context, function: Abstract, /, *arguments: Abstract, **keywords: Abstract) -> Abstract:
    return abstract.Partial((function, *arguments, *keywords.values()), tuple(keywords))


@implements(dataclasses.replace)
@Primitive
def _replace(context: Context, original: Abstract, /, **changes: Abstract) -> Abstract:
    cls = class_of(context.plain(original), context.heap)
    if not dataclasses.is_dataclass(cls):
        raise CompileError(f"replace() needs a dataclass, but this is {context.describe(original)}")
    names = [field.name for field in dataclasses.fields(cls) if field.init and field.name not in changes]
    return context.call(cls, [], {name: context.attribute(original, name) for name in names} | changes)


@implements(print)
@TakesMixed
def _print(context: Context, *values: Abstract, sep: Any = " ", end: Any = "\n", flush: Any = False) -> None:
    separator, ending = (
        Static(default) if folding.constants(context, [given]) == [None] else given
        for given, default in ((sep, " "), (end, "\n"))
    )
    pieces = [part for value in values for part in (separator, text.to_text(context, value, "s"))][1:]
    message = text.to_text(context, text.concatenate(context, [*pieces, ending]))
    context.emit(ops.PRINT, [context.scalar(item) for item in message.items], message=message.tag)


@implements(breakpoint)
@Primitive
def _breakpoint(context: Context) -> None:
    context.emit(ops.BREAKPOINT)
