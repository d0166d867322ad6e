"""Turns what a loop reads on the host, its iterator too, into a kernel's arguments."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from types import CellType, FunctionType, ModuleType, NoneType
from typing import Any

import numpy as np

from bytewarp.acceleration.arrays.nodes import DTYPES, Unsupported
from bytewarp.acceleration.host import reach
from bytewarp.acceleration.host.results import other_references
from bytewarp.acceleration.host.steps import UNBOUND
from bytewarp.acceleration.loops.nest import Nest, lookup
from bytewarp.acceleration.operations.registry import NUMBERS
from bytewarp.errors import CompileError
from bytewarp.tracer.decode import Op
from bytewarp.tracer.intrinsic import Primitive

Item = tuple[Any, ...]
"""("count", part), ("stride", part), ("element", part) or ("tuple", *items)."""
_RANGE_ITERATOR, _ARRAY_ITERATOR = type(iter(range(0))), type(iter(np.empty(1)))
_CONSTANTS = (NoneType, str, type, np.dtype, np.ufunc, type(len), type(np.sum))
_MAX_DEPTH, _MAX_ITEMS = 4, 16


class Attributes:
    """Stands for an object, and has those of its attributes that the loop names."""

    @Primitive
    def __bool__(context: Any, *_: Any) -> None:
        raise CompileError("it uses an object other than by its attributes")

    __eq__ = __ne__ = __bool__


class Inputs:
    """The value of each register that a loop reads. A global `x` is in the register "$global x"."""

    def __init__(self, nest: Nest, given: Sequence[Any], namespace: dict[str, Any], parts: dict[str, Any]) -> None:
        self._names = sorted({step.data for step in nest.steps if step.op is Op.ATTRIBUTE})
        self.arrays: dict[int, Any] = {}
        self.kinds: list[Any] = []
        """Enough about the values to tell whether the loop compiles."""
        self.first = dict(zip(nest.inputs[1:], given, strict=True))
        """Each variable before the loop, as the host has it."""
        values = parts | self.first
        values |= {f"$global {step.data}": lookup(namespace, step.data) for step in nest.steps if step.op is Op.GLOBAL}
        values = {
            name: _contents(it) for name, it in values.items() if name in nest.carried or name not in nest.outputs
        }
        self.values = {name: self._passed(it, self._note) for name, it in values.items() if it is not UNBOUND}

    def placed(self, place: Callable[[Any], Any], starts: dict[str, Any]) -> tuple[Any, ...]:
        """Return the values with `place(array)` for each array, and with other first values for some variables."""
        return tuple([self._passed(value, place) for value in (self.values | starts).values()])

    def name_of(self, argument: str) -> str:
        """Return the user's name for a part of the kernel's parameter `values`."""
        position, _, rest = argument.removeprefix("values[").partition("]")
        name = [*self.values][int(position)].removeprefix("$global ") if position else "$"
        return "an array" if name[0] == "$" else name + rest

    def _note(self, array: Any) -> Any:
        self.kinds += array.dtype, array.ndim
        return self.arrays.setdefault(id(array), array)

    def _passed(self, value: Any, place: Callable[[Any], Any], depth: int = _MAX_DEPTH) -> Any:
        kind = type(value)
        is_library = kind is ModuleType and reach.package_of(value) in ("numpy", "math", "bytewarp")
        if place == self._note:
            self.kinds.append(id(value if is_library or issubclass(kind, _CONSTANTS) else kind))
        if kind in NUMBERS or is_library or issubclass(kind, _CONSTANTS) and not issubclass(kind, np.generic):
            return value
        if kind is np.ndarray and value.dtype in DTYPES and value.ndim:
            return place(value)
        if kind is tuple and len(value) <= _MAX_ITEMS and depth:
            return tuple([self._passed(item, place, depth - 1) for item in value])
        if kind is FunctionType and depth:
            value = reach.undecorated(value)
            if reach.arrays_in([value.__defaults__, value.__kwdefaults__]) == []:
                cells = tuple(CellType(self._passed(_contents(it), place, depth - 1)) for it in value.__closure__ or ())
                copy = FunctionType(value.__code__, value.__globals__, None, value.__defaults__, cells)
                copy.__kwdefaults__ = value.__kwdefaults__
                return copy if cells else value
        elif depth and value is not UNBOUND and type(kind.__getattribute__) is not FunctionType:
            holder = Attributes()
            for name in self._names:
                with contextlib.suppress(AttributeError, Unsupported):
                    if reach.descriptor(kind, name) is None:
                        vars(holder)[name] = self._passed(object.__getattribute__(value, name), place, depth - 1)
            if vars(holder):
                return holder
        raise Unsupported(
            f"the loop uses {f'an array of {value.dtype}' if kind is np.ndarray else f'a {kind.__name__}'}"
        )


def _contents(value: Any) -> Any:
    try:
        return value.cell_contents if type(value) is CellType else value
    except ValueError:
        return UNBOUND


def take_apart(holder: Sequence[Any], place: int, values: dict[str, Any], owners: int = 1) -> tuple[Item, int]:
    """Describe what `holder[place]` yields, put its parts in `values`, and count its items.

    A kernel does not use the iterator up, so nothing may refer to it but `holder` and its known `owners`.
    """
    kind, number = type(holder[place]), len(values)
    if kind not in (_RANGE_ITERATOR, _ARRAY_ITERATOR, enumerate, zip):
        raise Unsupported("the loop is not over a range or an array")
    if other_references(holder, place) > owners:
        raise Unsupported("other code can use the iterator")
    _, parts, *state = holder[place].__reduce__()
    if any(state):
        raise Unsupported("the iterator is strict, or has been used")
    if kind is _RANGE_ITERATOR:
        values[f"$part{number}"], values[f"$step{number}"] = parts[0].start, parts[0].step
        return ("count" if parts[0].step == 1 else "stride", number), len(parts[0])
    if kind is _ARRAY_ITERATOR:
        if type(parts[0]) is not np.ndarray:
            raise Unsupported("the loop is not over a range or an array")
        values[f"$part{number}"] = parts[0]
        return ("element", number), len(parts[0])
    if kind is enumerate:
        values[f"$part{number}"] = parts[1]
        item, count = take_apart(parts, 0, values)
        return ("tuple", ("count", number), item), count
    items = [take_apart(parts, n, values, 0) for n in range(len(parts))]  # This tuple is the zip's own.
    return ("tuple", *(item for item, _ in items)), min((count for _, count in items), default=0)
