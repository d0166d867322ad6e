"""The steps of a function that read no array, as plain functions. Each takes its arguments and then its data."""

from __future__ import annotations

import builtins
from collections.abc import Callable
from types import CellType, CodeType, FunctionType
from typing import Any

from bytewarp.tracer.decode import Op

UNBOUND: Any = object()
_CONVERSIONS: dict[str, Callable[[Any], Any]] = {"s": str, "r": repr, "a": ascii, "": lambda value: value}


def unbound(name: str) -> NameError:
    return UnboundLocalError(f"cannot access local variable {name!r} where it is not associated with a value")


def formatted(value: Any, spec: str, conversion: str) -> str:
    return format(_CONVERSIONS[conversion](value), spec)


def _load_cell(cell: CellType, name: str) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        raise unbound(name) from None


def _store_cell(cell: CellType, value: Any, name: str) -> None:
    if value is UNBOUND:
        del cell.cell_contents
    else:
        cell.cell_contents = value


def _update(target: dict[Any, Any], mapping: Any, refuse_duplicates: bool) -> None:
    items = {**mapping}
    for key in target.keys() & items.keys() if refuse_duplicates else ():
        raise TypeError(f"got multiple values for keyword argument {key!r}")
    target.update(items)


def _function(defaults: Any, keywords: Any, cells: Any, code: CodeType, namespace: dict[str, Any]) -> FunctionType:
    function = FunctionType(code, namespace, None, defaults, cells)
    function.__kwdefaults__ = keywords
    return function


PLAIN: dict[Op, Callable[..., Any]] = {
    Op.NEW_CELL: lambda value, _: CellType() if value is UNBOUND else CellType(value),
    Op.LOAD_CELL: _load_cell,
    Op.STORE_CELL: _store_cell,
    Op.UPDATE: _update,
    Op.FUNCTION: _function,
    Op.IMPORT: lambda level, names, name, namespace: builtins.__import__(name, namespace, None, names, level),
}
