"""Compile-time evaluation: the host runs a function that has no effects, on arguments that cannot change."""

from __future__ import annotations

import builtins
import enum
import re
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from types import (
    BuiltinFunctionType,
    EllipsisType,
    FunctionType,
    GenericAlias,
    MethodDescriptorType,
    MethodWrapperType,
    UnionType,
)
from typing import Any

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.tracer import sets, torch_names
from bytewarp.tracer.context import Context, NeedsConstant
from bytewarp.tracer.reads import MISSING
from bytewarp.tracer.subclasses import HEAP_TYPE
from bytewarp.tracer.values import abstract
from bytewarp.tracer.values.abstract import Abstract, Static

_IMMUTABLE = (
    *(type(None), int, float, complex, str, bytes, frozenset, type, enum.Enum, EllipsisType, UnionType),
    *(np.generic, np.dtype, np.finfo, np.iinfo, type(sys.float_info)),
)
_PLAIN_HASHES: tuple[Any, ...] = (object.__hash__, tuple.__hash__, None)
_HOOK = re.compile(r"_missing_|__(?!init__|new__|new_member__)\w+__").fullmatch
_BUILTINS = "ascii bin chr format frozenset hex oct ord repr set sorted str".split()
_NUMPY = "can_cast dtype finfo iinfo issubdtype prod promote_types".split()
_PURE = {id(getattr(builtins, name)) for name in _BUILTINS} | {id(getattr(np, name, None)) for name in _NUMPY}
_FOREIGN_PACKAGES = frozenset("numpy scipy torch cupy jax random logging os time re json copy".split())
_WAYS_OUT = {
    "bytearray": "kernels have no heap: use np.zeros(length, np.uint8), or pass an array",
    **dict.fromkeys("set frozenset deque defaultdict".split(), "kernels have no heap: use a tuple or an array"),
    **dict.fromkeys("str repr hex bin oct chr".split(), "run-time strings exist only inside print, assert and raise"),
    **dict.fromkeys("random rand randn randint uniform normal".split(), "use bytewarp's Philox generator"),
}


def is_immutable(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(is_immutable, value))
    if isinstance(value, np.void):  # A view of a record.
        return False
    return isinstance(value, (*_IMMUTABLE, range, slice, GenericAlias)) or type(value).__module__ == "typing"


def static(context: Context, value: Abstract, what: str, hint: str = "") -> Any:
    """Return the Python object for a compile-time value. A container is copied."""
    if isinstance(value, Static) and type(value.value) not in (list, dict, set):
        return value.value
    content = None if isinstance(value, abstract.Maybe) else context.content(value)
    if isinstance(content, Static):
        return content.value
    if isinstance(content, abstract.Aggregate) and type(content) in _BUILDERS:
        return _BUILDERS[type(content)](content.tag, [static(context, item, what, hint) for item in content.items])
    error = NeedsConstant(
        f"{what} must be known at compile time, but {context.describe(value)} here is a run-time value",
        hint or "compute it from constants, globals and parameters annotated `bw.Const`",
    )
    error.culprit = value
    raise error


def _instance(tag: tuple[type, tuple[str, ...]], items: list[Any]) -> Any:
    instance: Any = object.__new__(tag[0])
    for name, item in zip(tag[1], items, strict=True):
        object.__setattr__(instance, name, item)
    return instance


_BUILDERS: dict[type, Any] = {
    abstract.Tuple: lambda cls, items: tuple.__new__(cls or tuple, items),
    abstract.List: lambda _, items: items,
    abstract.Dict: lambda keys, items: dict(zip(keys, items, strict=True)),
    abstract.Slice: lambda _, items: slice(*items),
    abstract.Range: lambda _, items: range(*items),
    abstract.Struct: _instance,
}


def constants(context: Context, values: Sequence[Abstract]) -> Any:
    """Return the Python objects for values that are all known and immutable, or else MISSING."""
    if not all(_is_constant(context, value) for value in values):
        return MISSING
    return [static(context, value, "a value") for value in values]


def _is_constant(context: Context, value: Abstract) -> bool:
    if isinstance(value, abstract.Reference) or (isinstance(value, Static) and type(value.value) in (list, set)):
        value = context.content(value)
    if isinstance(value, (abstract.Tuple, abstract.List, abstract.Slice, abstract.Range)):
        return all(_is_constant(context, item) for item in value.items)
    return isinstance(value, Static) and is_immutable(value.value)


def _has_hooks(cls: type) -> bool:
    """Say whether the host may run the user's own code for a constant of this class, as it does an enum's `__str__`."""
    if not issubclass(cls, _IMMUTABLE) or issubclass(cls, type) or not cls.__flags__ & HEAP_TYPE:
        return False
    hooks = (
        getattr(item, "__func__", item) for base in cls.__mro__ for name, item in vars(base).items() if _HOOK(name)
    )
    return any(isinstance(hook, FunctionType) and hook.__module__ != "enum" for hook in hooks)


def _nested(value: Any) -> Iterator[Any]:
    yield value
    for item in value if isinstance(value, (tuple, list, set, frozenset)) else ():
        yield from _nested(item)


def watch_keys(context: Context, keys: Any) -> bool:
    """Guard the instances in `keys` that hash by content, as a frozen dataclass does. Say whether there are any."""
    hashed = (it for it in _nested(keys) if type(it).__hash__ not in _PLAIN_HASHES)
    found = [key for key in hashed if not is_immutable(key)]
    for key in found:
        context.reads.watch_key(key)
    return bool(found)


def evaluate(context: Context, function: Any, *arguments: Any, **keywords: Any) -> Abstract:
    """Run a function on the host now. What it raises becomes a compile error."""
    owner = getattr(function, "__self__", None)
    if isinstance(owner, sets.SetSnapshot):
        function = getattr(owner.original, function.__name__)
    arguments = tuple(map(sets.original, arguments))
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            result = function(*arguments, **keywords)
    except Exception as error:
        raise CompileError(f"{type(error).__name__}: {error}") from None
    inputs = list(_nested((sets.original(owner), *arguments, *keywords.values())))
    if any(map(_has_hooks, {function if isinstance(function, enum.EnumType) else object, *map(type, inputs)})):
        context.reads.repeat_call(function, arguments, keywords)
    for given in inputs:
        if isinstance(given, (set, frozenset)):
            watch_keys(context, given)
            if not (isinstance(result, (int, set, frozenset)) or sets.has_stable_order(given)):
                context.reads.forbid_replay()  # The result may show the set's order.
    if isinstance(result, list):
        return context.allocate(abstract.List(map(abstract.lift, result)))
    if isinstance(result, set):
        watch_keys(context, arguments)
        return Static(sets.SetSnapshot(result))
    if not is_immutable(result):
        raise unsupported(function)
    return abstract.lift(result)


def _is_pure(callee: Any) -> bool:
    if id(callee) in _PURE or isinstance(callee, enum.EnumType):
        return True
    if isinstance(callee, np.ufunc):  # One that `np.frompyfunc` made has only a loop over objects, which runs Python.
        return any("O" not in loop for loop in callee.types)
    if isinstance(callee, type):
        return callee.__module__ == "ml_dtypes" and callee.__name__ in ("finfo", "iinfo")
    if isinstance(callee, MethodDescriptorType):
        return issubclass(callee.__objclass__, _IMMUTABLE)
    if isinstance(callee, (BuiltinFunctionType, MethodWrapperType)):
        owner = callee.__self__
        return getattr(owner, "__name__", "") in ("math", "cmath") or (owner is not None and is_immutable(owner))
    return False


def call(
    context: Context, callee: Any, arguments: Sequence[Abstract], keywords: Mapping[str, Abstract]
) -> Abstract | None:
    """Return the abstract result of a call that can be made now, or else None."""
    values = constants(context, [*arguments, *keywords.values()]) if _is_pure(callee) else MISSING
    if values is MISSING:
        return None
    count = len(arguments)
    return evaluate(context, callee, *values[:count], **dict(zip(keywords, values[count:], strict=True)))


def is_foreign(function: Any) -> bool:
    """Say whether a Python function belongs to a library that is better refused by name than traced into."""
    return str(function.__module__).partition(".")[0] in _FOREIGN_PACKAGES


def unsupported(callee: Any) -> CompileError:
    name = getattr(callee, "__name__", type(callee).__name__)
    module = getattr(callee, "__module__", None)
    title = f"{module}.{name}" if module not in (None, "builtins") else getattr(callee, "__qualname__", name)
    hint = _WAYS_OUT.get(name, "write it in plain Python, or call it on the host and pass the result")
    if str(module).partition(".")[0] == "torch":
        hint = torch_names.spelling(name) or hint
    if {"py_func", "pyfunc"} & set(getattr(callee, "__dict__", ())):  # Numba's decorators, and `np.vectorize`.
        cause = f"kernels cannot call {name}(), which is a {type(callee).__name__} object"
        return CompileError(cause, "remove its decorator: a kernel can call a plain function")
    if _is_pure(callee):
        return NeedsConstant(f"kernels can call {title}() only with compile-time values", hint)
    return CompileError(f"kernels cannot call {title}()", hint)
