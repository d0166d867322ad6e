"""When two compile-time arguments are the same, so that one variant serves both."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from types import CellType, FunctionType
from typing import Any

from bytewarp.tracer.signature import ArgumentType, ConstantType
from bytewarp.tracer.values.abstract import Absent, Body, constant_key

_DEEPEST = 4


def constant_type(value: Any) -> ConstantType:
    kind = ConstantType(value)
    object.__setattr__(kind, "key", key_of(value))
    return kind


def key_of(value: Any, depth: int = _DEEPEST) -> Any:
    """Know frozen dataclasses and local functions by content, since programs make those afresh for each launch.

    A variant's guards watch the object that it was compiled for, so it is dropped if that one changes.
    """
    kind: Any = type(value)
    parts: tuple[Any, ...] | None = None
    if depth and isinstance(value, tuple):
        parts = value
    elif depth and kind is FunctionType and "<" in value.__code__.co_qualname:
        cells = map(cell_contents, value.__closure__ or ())
        named = (*(value.__kwdefaults__ or {}).items(),), (*vars(value).items(),)
        return Body.of(value.__code__, value.__globals__), key_of((value.__defaults__, *named, *cells), depth - 1)
    elif depth and getattr(getattr(kind, "__dataclass_params__", None), "frozen", False):
        fields = ((name, getattr(value, name, Absent.UNBOUND)) for name in kind.__dataclass_fields__)
        parts = (*{**dict(fields), **getattr(value, "__dict__", {})}.items(),)
    if parts is None:
        return constant_key(value)
    return kind, *(key_of(part, depth - (parts is not value)) for part in parts)


def constants_of(kinds: Iterable[ArgumentType]) -> Iterator[ConstantType]:
    for kind in kinds:
        if isinstance(kind, ConstantType):
            yield kind
        yield from constants_of(child for _, child in kind.children())


def cell_contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return Absent.UNBOUND
