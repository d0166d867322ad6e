"""Turns what a loop reads on the host, its iterator too, into a kernel's arguments."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Sequence
from types import CellType, FunctionType, ModuleType, NoneType
from typing import Any

import numpy as np

from bytewarp.acceleration.arrays.nodes import DTYPES, Unsupported
from bytewarp.acceleration.host import reach
from bytewarp.acceleration.host.results import other_references
from bytewarp.acceleration.host.steps import UNBOUND
from bytewarp.acceleration.loops.lists import private_lists
from bytewarp.acceleration.loops.nest import Nest, lookup
from bytewarp.acceleration.operations.registry import NUMBERS
from bytewarp.errors import CompileError
from bytewarp.tracer.decode import Op
from bytewarp.tracer.exact.containers import Character, Entries, Items
from bytewarp.tracer.intrinsic import Primitive

Item = tuple[Any, ...]
"""("count", part), ("stride", part), ("digit", part), ("element", part), ("flat", part) or ("tuple", *items).

A digit is one index of a product of ranges: a stride through `iteration // $weight % $length`.
"""
_RANGE_ITERATOR = type(iter(range(0)))
_SEQUENCE_ITERATORS = type(iter(np.empty(1))), type(iter([0])), type(iter("e")), type(iter("é"))
PRODUCTS = np.ndindex, itertools.product
"""Iterators that do not tell what they were made from."""
CONSTANTS = (NoneType, str, type, np.dtype, np.ufunc, type(len), type(np.sum))
_MAX_DEPTH, _MAX_ITEMS, _MAX_ENTRIES = 4, 16, 64
_MAX_VALUES = 1024
"""Over all the containers and objects that a loop reads. Each number among them is a parameter of its kernel."""
_MAX_NAME = 24
"""A longer string is data, and is not compiled in."""


class Attributes:
    """Stands for an object, and has those of its attributes that the loop names."""

    @Primitive
    def __bool__(context: Any, *_: Any) -> None:
        raise CompileError("it uses an object other than by its attributes")

    __eq__ = __ne__ = __bool__


class Inputs:
    """The value of each register that a loop reads. A global `x` is in the register "$global x"."""

    def __init__(self, nest: Nest, given: Sequence[Any], namespace: dict[str, Any], parts: dict[str, Any]) -> None:
        self.lists = private_lists(nest, given)
        """The lists that the loop builds, which are not among `values`."""
        self.slots: dict[str, Any] = {}
        self._names = sorted({step.data for step in nest.steps if step.op is Op.ATTRIBUTE})
        self.arrays: dict[int, Any] = {}
        self._copies: list[tuple[Any, Any]] = []
        """Each long list or string, and the array that `fill` will put it in."""
        self.kinds: list[Any] = [*self.lists]
        """Enough about the values to tell whether the loop compiles."""
        self.sizes: list[Any] = []
        """What else decides the loop's cost: its integers, functions and layouts."""
        self.first = dict(zip(nest.inputs[1:], given[1:], strict=True))
        """Each variable before the loop, as the host has it."""
        values = parts | {name: it for name, it in self.first.items() if name not in self.lists}
        values |= {f"$global {step.data}": lookup(namespace, step.data) for step in nest.steps if step.op is Op.GLOBAL}
        values = {
            name: _contents(it) for name, it in values.items() if name in nest.carried or name not in nest.outputs
        }
        self.values = {name: self._passed(it, self._note) for name, it in values.items() if it is not UNBOUND}

    def placed(self, place: Callable[[Any], Any], starts: dict[str, Any]) -> tuple[Any, ...]:
        """Return the values with `place(array)` for each array, and with other first values for some variables."""
        return tuple([self._passed(value, place) for value in (self.values | starts).values()])

    def add_slots(self, name: str, array: Any) -> None:
        self.slots[name] = self.values[f"$slots {name}"] = self.arrays[id(array)] = array

    def is_slots(self, array: Any) -> bool:
        """Slots need not be restored after a failed launch: another fills the same ones, and Python reads none."""
        return any(array is slots for slots in self.slots.values())

    @property
    def copied(self) -> int:
        return sum(array.size for _, array in self._copies)

    def fill(self) -> None:
        for source, array in self._copies:
            if type(source) is str:
                array[:] = np.frombuffer(source.encode("utf-32-le", "surrogatepass"), "<u4")
                continue
            if len({*map(type, source)}) > 1:
                raise Unsupported("the loop uses a long list whose items are of several types")
            try:
                array[:] = source
            except OverflowError:
                raise Unsupported("the loop uses a list of integers that a kernel cannot hold") from None

    def name_of(self, argument: str) -> str:
        """Return the user's name for a part of the kernel's parameter `values`."""
        position, _, rest = argument.removeprefix("values[").partition("]")
        name = [*self.values][int(position)].removeprefix("$global ") if position else "$"
        return "an array" if name[0] == "$" else name + rest

    def _note(self, array: Any) -> Any:
        self.kinds += array.dtype, array.ndim
        self.sizes += array.shape, array.strides, array.base is None, [*self.arrays, id(array)].index(id(array))
        return self.arrays.setdefault(id(array), array)

    def _passed(self, value: Any, place: Callable[[Any], Any], depth: int = _MAX_DEPTH) -> Any:
        kind = type(value)
        is_library = kind is ModuleType and reach.package_of(value) in ("numpy", "math", "bytewarp")
        if kind is str and len(value) > _MAX_NAME or kind is list and len(value) > _MAX_ITEMS:
            if kind is list and type(value[0]) not in NUMBERS:
                raise Unsupported(f"the loop uses a long list of {type(value[0]).__name__}s")
            array = np.empty(len(value), np.uint32 if kind is str else type(value[0]))
            self._copies.append((value, array))
            value, kind = Items(array, Character if kind is str else type(value[0])), Items
        if place == self._note:
            if len(self.sizes) > _MAX_VALUES:
                raise Unsupported("the lists, dicts or objects that the loop uses hold too many values")
            self.kinds.append(id(value if is_library or issubclass(kind, CONSTANTS) else kind))
            self.sizes.append(value if issubclass(kind, (int, np.integer)) else kind is FunctionType and value.__code__)
        if kind is Items or kind is Entries:
            self.kinds += [value.kind] * (place == self._note)
            if type(value.items) is np.ndarray:
                return Items(place(value.items), value.kind)
            return kind(tuple([self._passed(item, place, depth - 1) for item in value.items]), value.kind)
        if kind is list and depth:
            return Items(self._passed(tuple(value), place, depth))
        if kind is dict and len(value) <= _MAX_ENTRIES and {*map(type, value)} == {str} and depth:
            entries = {}
            for key, item in value.items():
                with contextlib.suppress(Unsupported):
                    entries[key] = self._passed(item, place, depth - 1)
            self.kinds += entries
            return Entries(tuple(entries.values()), tuple(entries))
        if kind in NUMBERS or is_library or issubclass(kind, CONSTANTS) and not issubclass(kind, np.generic):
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


def ranges_of(maker: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> list[range]:
    """Return the ranges whose product a call of one of `PRODUCTS` yields, or none if it is given anything else."""
    if maker is np.ndindex:
        shape = arguments[0] if len(arguments) == 1 and type(arguments[0]) is tuple else arguments
        return [range(n) for n in shape] if all(type(n) in (int, np.int64) for n in shape) else []
    repeat = keywords.get("repeat", 1)
    return [*arguments] * repeat if type(repeat) is int and all(type(it) is range for it in arguments) else []


def _digits(ranges: Sequence[range], values: dict[str, Any]) -> tuple[Item, int]:
    if any(max(abs(it.start), abs(it.stop)) >> 62 for it in ranges) or (count := math.prod(map(len, ranges))) >> 62:
        raise Unsupported("the loop is too long")
    digits, weight = [], count
    for each in ranges:
        weight //= max(len(each), 1)
        digits.append(("digit", number := len(values)))
        values |= {f"$part{number}": each.start, f"$step{number}": each.step}
        values |= {f"$weight{number}": weight, f"$length{number}": len(each)}
    return ("tuple", *digits), count


def take_apart(
    holder: Sequence[Any], place: int, values: dict[str, Any], owners: int = 1, ranges: Sequence[range] = ()
) -> tuple[Item, int]:
    """Describe what `holder[place]` yields, put its parts in `values`, and count its items.

    A kernel does not use the iterator up, so nothing may refer to it but `holder` and its known `owners`.
    If it is a new product of `ranges`, it need not tell that itself.
    """
    kind, number = type(holder[place]), len(values)
    if kind not in (_RANGE_ITERATOR, *_SEQUENCE_ITERATORS, enumerate, zip, np.flatiter, np.ndenumerate) and not ranges:
        raise Unsupported("the loop is not over a range or an array")
    if other_references(holder, place) > owners:
        raise Unsupported("other code can use the iterator")
    if ranges:
        return _digits(ranges, values)
    if kind in (np.flatiter, np.ndenumerate):
        flat = [holder[place] if kind is np.flatiter else holder[place].iter]
        if flat[0].index or kind is np.ndenumerate and other_references(flat, 0) > 1:
            raise Unsupported("the iterator has been used")
        array = values[f"$part{number}"] = flat[0].base
        if kind is np.flatiter:
            return ("flat", number), array.size
        return ("tuple", _digits([*map(range, array.shape)], values)[0], ("flat", number)), array.size
    _, parts, *state = holder[place].__reduce__()
    if any(state):
        raise Unsupported("the iterator is strict, or has been used")
    if kind is _RANGE_ITERATOR:
        values[f"$part{number}"], values[f"$step{number}"] = parts[0].start, parts[0].step
        return ("count" if parts[0].step == 1 else "stride", number), len(parts[0])
    if kind in _SEQUENCE_ITERATORS:
        if type(parts[0]) is not np.ndarray and (type(parts[0]) not in (list, str) or len(parts[0]) <= _MAX_NAME):
            raise Unsupported("the loop is not over a range or an array")
        values[f"$part{number}"] = parts[0]
        return ("element", number), len(parts[0])
    if kind is enumerate:
        values[f"$part{number}"] = parts[1]
        item, count = take_apart(parts, 0, values)
        return ("tuple", ("count", number), item), count
    items = [take_apart(parts, n, values, 0) for n in range(len(parts))]  # This tuple is the zip's own.
    return ("tuple", *(item for item, _ in items)), min((count for _, count in items), default=0)
