"""What a call read besides its arguments. It must all be immutable, so that seeing the same objects again is enough."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from types import BuiltinFunctionType, CellType, FunctionType, ModuleType
from typing import Any, cast

import numpy as np

from bytewarp.acceleration.host import reach
from bytewarp.acceleration.host.run import undecorated
from bytewarp.acceleration.host.translate import translation_of

ABSENT: Any = object()
IMMUTABLE = reach.ATOMS - {np.errstate}
DISPATCHER = type(np.sum)
"""The class of most of NumPy's functions on arrays."""


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT


class Surroundings:
    """`abort_recording` is told of the first thing that could change unseen."""

    def __init__(self, package: str, abort_recording: Callable[[str], None]) -> None:
        self._package, self._abort_recording = package, abort_recording
        self._watched: dict[tuple[int, str], tuple[Callable[[], Any], Any]] = {}

    def guard(self) -> Callable[[], bool]:
        """Return a test of whether everything is still as it first was."""
        readers = [read for read, _ in self._watched.values()]
        values = [value for _, value in self._watched.values()]
        return lambda: all(map(operator.is_, map(operator.call, readers), values))

    def add_function(self, function: FunctionType) -> None:
        """Watch what a function brings with it."""
        for name in ("__code__", "__defaults__"):
            self.add_attribute(function, name, f"a default of {function.__name__}")
        keywords = self._watch(function, "__kwdefaults__", functools.partial(getattr, function, "__kwdefaults__"), "")
        for name in keywords or ():
            self._add_entry(keywords, name, f"a default of {function.__name__}")
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._watch(cell, "", functools.partial(_contents, cell), f"`{name}`")

    def add_globals(self, function: FunctionType) -> None:
        for name in translation_of(function.__code__).globals:
            if self._add_entry(function.__globals__, name, f"`{name}`") is ABSENT:
                self._add_entry(cast(Any, function).__builtins__, name, f"`{name}`")

    def add_attribute(self, owner: Any, name: str, label: str) -> None:
        self._watch(owner, name, functools.partial(getattr, owner, name, ABSENT), label)

    def _add_entry(self, table: dict[str, Any], name: str, label: str) -> Any:
        return self._watch(table, name, functools.partial(table.get, name, ABSENT), label)

    def _watch(self, holder: Any, name: str, read: Callable[[], Any], label: str) -> Any:
        key = id(holder), name
        if key not in self._watched:
            self._watched[key] = read, read()
            if name not in ("__code__", "__kwdefaults__"):
                self._admit(self._watched[key][1], label)
        return self._watched[key][1]

    def _admit(self, value: Any, label: str) -> None:
        """Whether a function that is not followed may be called is settled at the call."""
        kind = type(value)
        if kind is tuple or kind is frozenset or kind is slice:
            for item in (value.start, value.stop, value.step) if kind is slice else value:
                self._admit(item, label)
        elif kind is FunctionType:
            if reach.is_followed(function := undecorated(value), self._package):
                self.add_function(function)
        elif kind is BuiltinFunctionType:
            if not isinstance(value.__self__, (ModuleType, type(None))):
                self._abort_recording(f"{label} is a method of an object that may change")
        elif not (kind in IMMUTABLE or kind in (ModuleType, DISPATCHER) or value is ABSENT):
            self._abort_recording(f"{label} holds a {kind.__name__}, which may change")
