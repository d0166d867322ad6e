"""`__array_ufunc__` and `__array_function__`, through which an argument's class takes over a call of NumPy."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.tracer.context import Context
from bytewarp.tracer.semantics.array_operators import by_rank
from bytewarp.tracer.values.abstract import (
    Abstract,
    Dict,
    List,
    Maybe,
    NumberOrArray,
    Partial,
    Reference,
    Static,
    Tuple,
)
from bytewarp.tracer.values.describe import class_of

_DISPATCHER = type(np.concatenate)
"""The class of the functions that look for `__array_function__`."""


def _overriding(context: Context, values: Iterable[Abstract], name: str) -> dict[type, Abstract]:
    """Return the bound method of the first value of each class that has one: subclasses first, then from the left."""
    found: list[tuple[type, Abstract]] = []
    for given in values:
        value = given.items[1] if isinstance(given, (Maybe, NumberOrArray)) else given
        if (method := context.special(value, name)) is not None:
            cls = class_of(value, context.heap)
            bases = [place for place, (other, _) in enumerate(found) if issubclass(cls, other)]
            if all(cls is not other for other, _ in found):
                found.insert(min(bases, default=len(found)), (cls, method))
    return dict(found)


def _with_items(context: Context, values: Iterable[Abstract]) -> list[Abstract]:
    """Return the values, and the items of those that are tuples or lists, such as `np.stack` takes."""
    found = list(values)
    for value in found[:]:
        content = context.heap[value.key].content if isinstance(value, Reference) else value
        found += content.items if isinstance(content, (Tuple, List)) else ()
    return found


def call(
    context: Context, callee: Any, arguments: Sequence[Abstract], keywords: Mapping[str, Abstract]
) -> Abstract | None:
    """Return the result of a NumPy call that an argument overrides, or None if none does."""
    takes_numbers = callee is np.where or callee is np.clip or (isinstance(callee, np.ufunc) and not callee.signature)
    if takes_numbers and NumberOrArray in map(type, arguments):
        return by_rank(context, Partial((Static(callee), *keywords.values()), tuple(keywords)), arguments)
    if isinstance(callee, np.ufunc):
        inputs, named = arguments[: callee.nin], dict(keywords)
        out = named.pop("out", Tuple(arguments[callee.nin :]))
        outputs = out.items if isinstance(out, Tuple) else (out,)
        named |= {"out": Tuple(outputs)} if outputs else {}
        methods = _overriding(context, (*inputs, *outputs), "__array_ufunc__")
        passed: list[Any] = [callee, "__call__", *inputs]
    elif isinstance(callee, _DISPATCHER):
        values, named = _with_items(context, (*arguments, *keywords.values())), {}
        if not (methods := _overriding(context, values, "__array_function__")):
            return None
        classes = [cls for value in values if (cls := class_of(value, context.heap)) in (np.ndarray, *methods)]
        options = context.allocate(Dict(keywords.values(), tuple(keywords)))
        passed = [callee, tuple(dict.fromkeys(classes)), tuple(arguments), options]
    else:
        return None
    for method in methods.values():
        result = context.call(method, passed, named)
        if not (isinstance(result, Static) and result.value is NotImplemented):
            return result
    if methods:
        raise CompileError(f"{' and '.join(cls.__name__ for cls in methods)} cannot be given to np.{callee.__name__}()")
    return None
