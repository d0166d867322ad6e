"""The steps of a function that read no array, as plain functions. Each takes its arguments and then its data."""

from __future__ import annotations

import builtins
import ctypes
import sys
from collections.abc import Callable
from types import CellType, CodeType, FunctionType
from typing import Any, NoReturn

from bytewarp.tracer.decode import Op

UNBOUND: Any = object()
_CONVERSIONS: dict[str, Callable[[Any], Any]] = {"s": str, "r": repr, "a": ascii, "": lambda value: value}
_set_handled = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyErr_SetHandledException", ctypes.pythonapi))


def unbound(name: str) -> NoReturn:
    raise UnboundLocalError(f"cannot access local variable {name!r} where it is not associated with a value")


def formatted(value: Any, spec: str, conversion: str) -> str:
    return format(_CONVERSIONS[conversion](value), spec)


def _load_cell(cell: CellType, name: str) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        pass
    unbound(name)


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


def _special(manager: Any, name: str) -> Any:
    kind = type(manager)
    for base in kind.__mro__:
        if name in vars(base):
            found = vars(base)[name]
            return found.__get__(manager, kind) if hasattr(type(found), "__get__") else found
    with manager:  # It raises Python's own error.
        raise AssertionError(f"{kind.__name__} has no {name}")


def _handle(error: BaseException | None, _: None) -> BaseException | None:
    """A handler's steps run in no `except` block, so this sets `sys.exception()` and the context of new errors."""
    previous = sys.exception()
    _set_handled(error)
    return previous


def _catches(error: BaseException, classes: Any, _: None) -> bool:
    classes = classes if isinstance(classes, tuple) else (classes,)
    if not all(isinstance(each, type) and issubclass(each, BaseException) for each in classes):
        raise TypeError("catching classes that do not inherit from BaseException is not allowed")
    return any(each in type(error).__mro__ for each in classes)


def _chain(error: Any, cause: Any, _: None) -> BaseException:
    try:
        raise error from cause
    except BaseException as chained:
        return chained.with_traceback(chained.__traceback__ and chained.__traceback__.tb_next)


class Reraising:
    """A block in which `raise error` leaves the error's context and traceback as they were."""

    def __init__(self, error: BaseException) -> None:
        self._error = error
        self._saved = {"__context__": error.__context__, "__traceback__": error.__traceback__}

    def __enter__(self) -> None:
        pass

    def __exit__(self, *details: object) -> None:
        for name, value in self._saved.items():
            vars(BaseException)[name].__set__(self._error, value)  # Its class may be frozen.


PLAIN: dict[Op, Callable[..., Any]] = {
    Op.NEW_CELL: lambda value, _: CellType() if value is UNBOUND else CellType(value),
    Op.LOAD_CELL: _load_cell,
    Op.STORE_CELL: _store_cell,
    Op.UPDATE: _update,
    Op.SPECIAL: _special,
    Op.HANDLE: _handle,
    Op.CATCHES: _catches,
    Op.CHAIN: _chain,
    Op.FUNCTION: _function,
    Op.IMPORT: lambda level, names, name, namespace: builtins.__import__(name, namespace, None, names, level),
}
