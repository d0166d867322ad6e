"""`Const`, and reading the annotations that bytewarp acts on without evaluating any other."""

from __future__ import annotations

import re
import sys
import typing
import weakref
from collections.abc import Iterator, Mapping
from types import FunctionType
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    _Value = TypeVar("_Value", default=Any)
    Const: TypeAlias = Annotated[_Value, "compile-time"]
else:

    class Const:
        """Marks a parameter or a field as known at compile time. Each new value compiles the kernel again.

        Write `n: Const` or `n: Const[int]`. Type checkers read the first as `Any` and the second as `int`.
        """

        __module__ = "bytewarp"

        def __class_getitem__(cls, item):
            return Annotated[item, cls]


_DOTTED_NAME = re.compile(r"[^\W\d]\w*(?:\.\w+)*")
_UNRESOLVED = object()
_constant_fields: weakref.WeakKeyDictionary[type, frozenset[str]] = weakref.WeakKeyDictionary()


def constant_parameters(function: FunctionType) -> frozenset[str]:
    """Return the names of a function's parameters that are annotated `Const`."""
    return annotated_with(function, function.__globals__, Const)


def disjoint_parameters(function: FunctionType) -> frozenset[str]:
    """Return the names of a function's parameters that are annotated `DisjointSlice`."""
    if not _annotations(function):
        return frozenset()
    from bytewarp.lowering.safety.ownership import DisjointSlice

    return annotated_with(function, function.__globals__, DisjointSlice)


def constant_fields(cls: type) -> frozenset[str]:
    """Return the names of the fields that a class or one of its bases annotates `Const`."""
    if cls not in _constant_fields:
        namespaces = ((base, getattr(sys.modules.get(base.__module__), "__dict__", {})) for base in cls.__mro__)
        _constant_fields[cls] = frozenset().union(*(annotated_with(*pair, Const) for pair in namespaces))
    return _constant_fields[cls]


def annotated_with(owner: Any, namespace: Mapping[str, Any], marker: Any) -> frozenset[str]:
    """Return the names whose annotation on `owner` mentions the class `marker`, as an object or in a string."""
    return frozenset(
        name
        for name, annotation in _annotations(owner).items()
        if any(
            part is marker or (type(part) is str and part == marker.__name__) for part in _parts(annotation, namespace)
        )
    )


def _annotations(owner: Any) -> Mapping[str, Any]:
    if sys.version_info >= (3, 14):
        import annotationlib

        return annotationlib.get_annotations(owner, format=annotationlib.Format.FORWARDREF)
    else:
        return dict(vars(owner).get("__annotations__", {}) if isinstance(owner, type) else owner.__annotations__)


def _parts(annotation: Any, namespace: Mapping[str, Any]) -> Iterator[Any]:
    """Yield the objects that an annotation mentions, and the last word of each name that cannot be looked up."""
    if isinstance(annotation, typing.ForwardRef):
        annotation = annotation.__forward_arg__
    if isinstance(annotation, str):
        for name in _DOTTED_NAME.findall(annotation):
            first, *rest = name.split(".")
            found = namespace.get(first, _UNRESOLVED)
            for attribute in rest:
                found = getattr(found, attribute, _UNRESOLVED)
            if found is _UNRESOLVED:
                yield name.rpartition(".")[2]
            elif not isinstance(found, str):
                yield from _parts(found, namespace)
        return
    yield typing.get_origin(annotation) or annotation
    if typing.get_origin(annotation) is not typing.Literal:
        for argument in typing.get_args(annotation):
            yield from _parts(argument, namespace)
