"""Functions, methods and attributes whose implementation a user's *typer* picks from the types of the arguments."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import Any, NamedTuple

from bytewarp.cuda import types
from bytewarp.cuda.semantics.numbers import primitive, type_of
from bytewarp.errors import CompileError
from bytewarp.tracer.context import Context
from bytewarp.tracer.interpret.calls import closure_of
from bytewarp.tracer.overloads import teach
from bytewarp.tracer.values.abstract import Abstract, Array, Method, Static, Tuple

_TARGETS = ("cuda", "gpu", "generic", "cpu")
"""From the most specific."""


class Template(NamedTuple):
    """One overload. Its typer returns the implementation, or None if it does not take these types."""

    typer: Callable[..., Any]
    target: str
    prefer_literal: bool = False
    is_ours: bool = True
    """It was registered here, and is given our type objects. One in Numba's registry is given Numba's."""


class _Member(NamedTuple):
    owner: type
    is_method: bool
    template: Template


_functions: dict[Any, list[Template]] = {}
_members: dict[str, list[_Member]] = {}


def add_function(function: Any, template: Template) -> None:
    _functions.setdefault(function, []).append(template)
    with contextlib.suppress(ValueError):  # Kernels can call the function already, and then do so.
        teach(function)(functools.partial(_call_overloaded, function))


def add_member(owner: type, name: str, is_method: bool, template: Template) -> None:
    _members.setdefault(name, []).append(_Member(owner, is_method, template))


def implementation(callee: Any) -> Abstract | None:
    """Return what stands for a function that has overloads only in Numba's registry."""
    if isinstance(callee, FunctionType) and callee not in _functions and _registered_with_numba(callee):
        return Method((Static(_call_overloaded), Static(callee)))
    return None


def _registered_with_numba(function: Any) -> list[Template]:
    registry = getattr(sys.modules.get("numba.core.typing.templates"), "builtin_registry", None)
    return [
        Template(it._overload_func, it.metadata.get("target", "generic"), it.prefer_literal, False)
        for value, kind in getattr(registry, "globals", ())
        if value is function
        for it in getattr(kind, "templates", ())
        # Those of `register_jitable` are Numba's, and stand for the function itself.
        if hasattr(it, "_overload_func") and not it._overload_func.__module__.startswith("numba.")
    ]


@primitive("overload")
def _call_overloaded(context: Context, function: Abstract, /, *arguments: Abstract, **keywords: Abstract) -> Abstract:
    stub = context.static(function, "a function")
    templates = [*_functions.get(stub, ()), *_registered_with_numba(stub)]
    return _call(context, stub.__name__, templates, arguments, keywords)


def attribute(context: Context, owner: Abstract, name: str) -> Abstract | None:
    """Return a method or an attribute that users have given a built-in type, or None."""
    if not (members := _members_of(context, owner, name)):
        return None
    if members[0].is_method:
        return Method((Method((Static(_call_member), Static(name))), owner))
    return context.call(_call_member, [name, owner])


def _members_of(context: Context, owner: Abstract, name: str) -> list[_Member]:
    return [it for it in _members.get(name, ()) if isinstance(numba_type(context, owner), it.owner)]


@primitive("overload_method")
def _call_member(context: Context, name: Static, /, *arguments: Abstract, **keywords: Abstract) -> Abstract:
    templates = [member.template for member in _members_of(context, arguments[0], name.value)]
    return _call(context, name.value, templates, arguments, keywords)


def _call(
    context: Context, name: str, templates: Sequence[Template], arguments: Sequence[Abstract],
    keywords: Mapping[str, Abstract],
) -> Abstract:  # fmt: skip
    """Offer each typer the types, with constants as numbers and as literals, and call the first implementation."""
    context.reads.forbid_replay()  # Nothing records what a typer reads.
    refusal = CompileError, getattr(sys.modules.get("numba.core.errors"), "NumbaError", CompileError)
    reasons: dict[str, None] = {}
    for template in (it for target in _TARGETS for it in templates if it.target == target):
        for literal in (template.prefer_literal, not template.prefer_literal):
            kinds = [numba_type(context, value, template.is_ours, literal) for value in arguments]
            named = {key: numba_type(context, value, template.is_ours, literal) for key, value in keywords.items()}
            try:
                chosen = template.typer(*kinds, **named)
            except refusal as error:
                reasons[str(error)] = None
                continue
            if isinstance(chosen, FunctionType):  # It may be the overloaded function itself, so it is not looked up.
                chosen = closure_of(context, chosen, len(arguments))
            if chosen is not None:
                return context.call(chosen, arguments, keywords)
    given = ", ".join(str(numba_type(context, value)) for value in (*arguments, *keywords.values()))
    raise CompileError(": ".join([f"no overload of {name}() takes ({given})", *reasons]))


def numba_type(context: Context, value: Abstract, ours: bool = True, literal: bool = False) -> Any:
    """Return a value's type, as an object of ours or of Numba's. With `literal`, a constant's type has its value."""
    package, vocabulary = (types, types) if ours else (sys.modules["numba"], sys.modules["numba"].types)
    if ours and "numba.core.types" in sys.modules:
        _count_as_numba_types()
    value = context.content(value)
    if isinstance(value, Static) and literal and type(value.value) in (int, str):
        return (vocabulary.IntegerLiteral if isinstance(value.value, int) else vocabulary.StringLiteral)(value.value)
    if (number := type_of(value)) is not None:
        return package.from_dtype(number.dtype)
    if isinstance(value, Array):
        element = package.from_dtype(value.dtype)
        return element if value.layout.record else vocabulary.Array(element, value.ndim, "A")
    if isinstance(value, Tuple):
        items = [numba_type(context, item, ours, literal) for item in value.items]
        return vocabulary.BaseTuple.from_types(items, value.tag)
    if isinstance(value, Static):
        with contextlib.suppress(ValueError):
            return package.typeof(value.value)
    return vocabulary.Opaque(context.describe(value))


@functools.cache
def _count_as_numba_types() -> None:
    """Let a typer that is given our type objects test them against Numba's classes too."""
    theirs = sys.modules["numba.core.types"]
    for name, cls in vars(types).items():
        if isinstance(cls, type) and issubclass(cls, types.Type) and hasattr(theirs, name):
            getattr(theirs, name).register(cls)
