"""What a loop reads, writes and reduces, and the host values that this summary assumes."""

from __future__ import annotations

import builtins
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from bytewarp.acceleration.arrays.nodes import DTYPES, Unsupported
from bytewarp.acceleration.host.steps import UNBOUND
from bytewarp.acceleration.loops.nest import Nest
from bytewarp.acceleration.loops.terms import ArrayAccess, LoopInfo, Term, number
from bytewarp.acceleration.operations.registry import NUMBERS

Path = tuple[Any, ...]
"""A register or a namespace, and then the names that lead from it to a value."""
SMALL_BITS = 32


def find(path: Path, values: dict[str, Any]) -> Any:
    root, *names = path
    value = values[root] if type(root) is str else root
    for name in names:
        if type(value) is dict:
            value = value[name] if name in value else getattr(builtins, name)
        else:
            value = value[name] if type(name) is int else getattr(value, name)
    return value


def _is_passed(value: Any) -> bool:
    return type(value) in NUMBERS or (type(value) is np.ndarray and value.dtype in DTYPES and value.ndim > 0)


def specialisation_key(value: Any, passed: bool) -> Any:
    """Return all that an outline assumes about a value from the host."""
    kind = type(value)
    if kind is np.ndarray:
        return value.dtype, value.ndim, max(value.shape, default=0).bit_length() < SMALL_BITS
    if kind in NUMBERS:
        return (kind, kind is int and value.bit_length() < SMALL_BITS) if passed else (kind, repr(value))
    if kind is FunctionType:
        return value.__code__, id(value.__globals__), value.__closure__ and id(value), repr(value.__defaults__)
    if kind is tuple:
        return kind, len(value)
    return (
        value if value is UNBOUND or isinstance(value, (ModuleType, type, np.ufunc, type(len), type(np.sum))) else kind
    )


class LoopSummary:
    """The facts that a `Walker` collects about one loop nest."""

    def __init__(self, nest: Nest, values: dict[str, Any], assume_parallel: bool) -> None:
        self.nest = nest
        self.assumed: list[tuple[Path, bool, Any]] = []
        self.inputs: list[Path] = []
        self.examples: list[Any] = []
        self.accesses: list[ArrayAccess] = []
        self.reductions: dict[str, set[Any]] = {register: set() for register in nest.outputs}
        """The operators that accumulate each output. None stands for any other use."""
        self.updates: list[LoopInfo] = []
        self.top = LoopInfo(None, assume_parallel=assume_parallel)
        self.epoch = 0
        """Changes wherever an element that was read earlier may have been written."""
        self.is_short = specialisation_key(values["$count"], True)[1]
        self.assumed.append((("$count",), True, (int, self.is_short)))
        self._values = values

    def holds(self, values: dict[str, Any]) -> bool:
        try:
            return all(specialisation_key(find(path, values), passed) == key for path, passed, key in self.assumed)
        except (AttributeError, LookupError, ValueError, TypeError):
            return False

    def term(self, path: Path, passed: bool) -> Term:
        """Return a value from the host: as an input if it is `passed`, and otherwise as a constant."""
        try:
            value = find(path, self._values)
        except (AttributeError, LookupError, ValueError):
            self.assumed.append((path, passed, None))
            raise Unsupported(f"{path[-1]} has no value") from None
        self.assumed.append((path, passed, specialisation_key(value, passed)))
        if value is UNBOUND:
            raise Unsupported(f"{path[-1]} has no value")
        if type(value) is tuple and len(value) <= 16:
            return Term("tuple", tuple(self.term((*path, n), passed) for n in range(len(value))))
        if not passed or not _is_passed(value):
            return number(value) if type(value) in NUMBERS or value is None else Term("object", (path, value))
        if path not in self.inputs:
            self.inputs.append(path)
            self.examples.append(value)
        return Term("array" if type(value) is np.ndarray else "input", (self.inputs.index(path),))
