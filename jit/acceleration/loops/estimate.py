"""Estimates a loop's time in Python and as native code, in nanoseconds, from the shapes in its middle iteration.

It decides only whether compiling is worth a try. An array with no bytes stands for each array, and the only elements
that it reads are integers on the host, which may be extents.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from bytewarp.acceleration.arrays.nodes import Unsupported
from bytewarp.acceleration.host import reach
from bytewarp.acceleration.loops.inputs import PRODUCTS, Attributes, Inputs, Item, ranges_of
from bytewarp.acceleration.loops.nest import Nest, lookup, prange
from bytewarp.tracer.decode import Instruction, Op, Program, decode
from bytewarp.tracer.decode.program import IN_PLACE
from bytewarp.tracer.exact import arrays
from bytewarp.tracer.exact.containers import Entries, Items, StandIn
from bytewarp.tracer.exact.dialect import STEPS, is_library
from bytewarp.tracer.library.ufunc_costs import COSTLY, cost_of
from bytewarp.tracer.semantics.rules import CAPACITY

_UNKNOWN: Any = object()
_DEFAULT_LENGTH = 16
_MAX_STEPS = 5000
_MAX_CALL_DEPTH = _MAX_MATRIX_ROWS = 8
_INERT = (int, bool, type(None), ModuleType, Attributes, Items, Entries, str)
_ON_INTEGERS = (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, operator.neg, min, max, int)
_ON_STAND_INS = (len, operator.is_, operator.is_not, operator.truth, operator.not_)
_COSTS = {
    "number": (70, 0, 0.7), "view": (150, 0, 0), "map": (500, 0.5, 0.25), "costly": (600, 4, 8), "gather": (1000, 2, 2),
    "reduce": (2500, 0.5, 0.7), "product": (1000, 0.25, 0.5), "matrices": (1000, 0.05, 0.6), "outer": (2000, 0.7, 0.2),
    "create": (500, 0.2, 0.2), "join": (1500, 0.5, 1), "matrix": (5000, 0.5, 1), "mask": (1000, 0.5, 3),
    "search": (500, 0.1, 2), "reshape": (200, 0, 0), "lookup": (2000, 0, 0.3), "sort": (1000, 3, 25),
}  # fmt: skip
"""For each kind of step: Python's time for the step, NumPy's for an element, and native code's for an element."""
_IN_TERMS = ("view", "map", "costly", "mask", "reduce", "search", "product")


class _Items(NamedTuple):
    """An iterator."""

    length: int
    middle: Any


class Appends:
    """Stands for a list that the loop builds."""

    def __init__(self) -> None:
        self.room = 0
        """How many items to allow for in an iteration."""
        self.shape: tuple[int, ...] = ()
        """The length of the items, if they are tuples."""


def estimate_of(nest: Nest, inputs: Inputs, item: Item, count: int, is_away: Callable[[Any], bool]) -> Estimate:
    """Return the estimate for a run, which is that of the latest one if their sizes agree."""
    key = item, count, inputs.kinds, inputs.sizes
    arrays = [*inputs.arrays.values()]
    if (latest := nest.latest) is None or latest[0] != key or latest[1].is_stale(arrays, is_away):
        latest = nest.latest = key, Estimate(nest, inputs, item, count, is_away)
    estimate: Estimate = latest[1]
    return estimate


def _array(shape: Sequence[Any]) -> Any:
    return np.empty([n if type(n) is int else _DEFAULT_LENGTH for n in shape], "V0") if shape else _UNKNOWN


def _broadcast(*shapes: Sequence[int]) -> list[int]:
    return [max(extents) for extents in itertools.zip_longest(*map(reversed, shapes), fillvalue=1)][::-1]


class Estimate:
    """Raises Unsupported for a loop that plainly does not compile."""

    def __init__(self, nest: Nest, inputs: Inputs, item: Item, count: int, is_away: Callable[[Any], bool]) -> None:
        self.python = self.native = 0.0
        self.elements: collections.Counter[int] = collections.Counter()
        """The elements that are computed in steps of each size."""
        self.array_steps = self._steps = 0
        self.unshared = 0.0
        """The native time of the steps that lanes cannot share: those that give a number, and products of matrices."""
        self.repeated = 0.0
        """The same for lanes that share the terms of reductions, and so of the expressions that feed those."""
        self.stores = self.masks = 0
        """How often a slice is written, and how often that is through a mask."""
        self.columns: list[int] = []
        """The least shape within which all those slices fit, aligned at their last axes."""
        self.most_columns: list[int] = []
        """The same, for the largest that they can become."""
        self.loops: dict[int, tuple[int, float]] = {}
        """The trip count of each inner loop, and the native time of one run of it, by its header."""
        self.written: dict[int, int] = {}
        """The bytes in each array that a subscript or an operator assigns to."""
        self.reorders = any(it.ndim > 1 and not it.flags.c_contiguous for it in inputs.arrays.values())
        """NumPy may give a new array another order than C's."""
        self._reshapes = False
        self._places = {key: place for place, key in enumerate(inputs.arrays)}
        self._read: dict[tuple[int, Any], int] = {}
        """The integers that it has read, by the place of their input and their index."""
        self._width = max((it.itemsize for it in inputs.arrays.values()), default=8) / 8
        self._has_complex = any(it.dtype.kind == "c" for it in inputs.arrays.values())
        self._is_away = is_away
        self._originals: dict[int, tuple[Any, Any]] = {}
        """Each stand-in for an input, and that input, by the stand-in's identity."""
        self.count = self._repeats = count
        registers = {name: self._adopt(value) for name, value in inputs.values.items()}
        registers |= {name: _UNKNOWN for name in nest.outputs if type(registers.get(name)) is not np.ndarray}
        self.appends = {name: Appends() for name in inputs.lists}
        registers |= self.appends
        if not nest.is_while:
            registers[nest.iterator] = _Items(1, self._item(item, registers, count // 2))
        self._walk(nest.program, sorted(nest.body), registers, None, 0)
        if self._reshapes and self.reorders:
            raise Unsupported("whether a reshaped array is a view depends on an order that only NumPy knows")
        self.shapes = {name: it.base is None and it.shape for name, it in registers.items() if type(it) is np.ndarray}
        """The shape of each variable that ends as an array, or False for a view."""
        del self._originals, self._is_away  # An estimate outlives its call.

    def is_stale(self, arrays: Sequence[Any], is_away: Callable[[Any], bool]) -> bool:
        return any(is_away(arrays[at]) or arrays[at][index] != value for (at, index), value in self._read.items())

    def _adopt(self, value: Any) -> Any:
        if type(value) is np.ndarray:
            shaped = _array(value.shape)
            self._originals[id(shaped)] = shaped, value
            return shaped
        if type(value) is tuple:
            return tuple(map(self._adopt, value))
        if isinstance(value, np.integer):
            return int(value)
        return value if type(value) in _INERT or callable(value) else _UNKNOWN

    def _item(self, item: Item, registers: dict[str, Any], position: int) -> Any:
        if item[0] == "tuple":
            return tuple(self._item(part, registers, position) for part in item[1:])
        part = registers[f"$part{item[1]}"]
        if item[0] == "flat" or type(part) is Items:
            return _UNKNOWN
        if item[0] == "digit":
            position = registers[f"$length{item[1]}"] // 2
        if item[0] != "element":
            return part + position * registers.get(f"$step{item[1]}", 1)
        return _array(part.shape[1:]) if part.ndim > 1 or not len(part) else self._integer(part, (position,))

    def _integer(self, owner: Any, index: tuple[Any, ...]) -> Any:
        """Return an element of an input, if it is an integer that the host has."""
        array = self._originals.get(id(owner), (None, None))[1]
        if array is None or array.dtype.kind not in "iu" or self._is_away(array):
            return _UNKNOWN
        is_known = all(type(it) is int for it in index)
        return self._read.setdefault((self._places[id(array)], index), int(array[index])) if is_known else _UNKNOWN

    def _walk(
        self, program: Program, indices: Sequence[int], registers: dict[str, Any], namespace: Any, depth: int
    ) -> Any:
        """Take each block once, whatever the branches, and return what the function does."""
        result, open_loops = _UNKNOWN, list[tuple[int, int, int, float]]()
        for index in (*indices, len(program.blocks)):
            while open_loops and index >= program.loops[open_loops[-1][0]].end:
                header, trips, self._repeats, before = open_loops.pop()
                self.loops |= {} if depth else {header: (trips, (self.native - before) / max(self._repeats, 1))}
            if index == len(program.blocks) or (last := program.blocks[index].instructions[-1]).op is Op.RAISE:
                continue
            if index in program.loops and (depth or index != indices[0]):
                trips = self._items(registers.get(last.arguments[0]) if last.op is Op.NEXT else None).length
                open_loops.append((index, trips, self._repeats, self.native))
                self._repeats *= trips
            for step in program.blocks[index].instructions:
                self._steps += 1
                if self._steps > _MAX_STEPS or depth > _MAX_CALL_DEPTH:
                    raise Unsupported("the loop has too much code, or calls a recursive function")
                if step.op not in STEPS and step.op is not Op.RETURN and (depth or step.op is not Op.APPEND):
                    raise Unsupported(f"{program.code.co_name} does more than arithmetic")
                values, value = [registers.get(name, _UNKNOWN) for name in step.arguments], _UNKNOWN
                if step.op is Op.GLOBAL:
                    value = lookup(namespace, step.data) if depth else registers.get(f"$global {step.data}", _UNKNOWN)
                    if depth and type(value) is np.ndarray:
                        raise Unsupported(f"{program.code.co_name} reads the global array {step.data}")
                    value = self._adopt(value) if depth else value
                else:
                    with contextlib.suppress(ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
                        value = self._step(step, values, depth)
                result = values[0] if step.op is Op.RETURN else result
                parts = value if step.op is Op.UNPACK and type(value) is tuple else ()
                registers.update(
                    itertools.zip_longest(step.targets, parts or [value][: len(step.targets)], fillvalue=_UNKNOWN)
                )
        return result

    def _charge(self, kind: str, size: int = 1, is_array: bool = False) -> None:
        step, each, native = _COSTS[kind]
        work = size * self._width if kind == "map" else size  # Cheap steps go as fast as their bytes move.
        self.python += self._repeats * (step + work * each)
        self.native += self._repeats * work * native
        self.unshared += 0 if is_array and kind != "matrices" else self._repeats * work * native
        self.repeated += 0 if kind in _IN_TERMS and size > CAPACITY else self._repeats * work * native
        if each:
            self.array_steps += 1
            self.elements[size] += self._repeats * size

    def _items(self, value: Any) -> _Items:
        if type(value) is Items:
            value = _Items(len(value), _UNKNOWN) if value.kind else self._adopt(value.items)
        if type(value) in (range, tuple, np.ndarray) and len(value):
            return _Items(len(value), _array(value.shape[1:]) if type(value) is np.ndarray else value[len(value) // 2])
        return value if type(value) is _Items else _Items(_DEFAULT_LENGTH, _UNKNOWN)

    def _step(self, step: Instruction, values: list[Any], depth: int) -> Any:
        op = step.op
        if op is Op.CONSTANT:
            return step.data
        if op is Op.APPEND or op is Op.CALL and type(values[0]) is Appends:
            return self._append(*values)
        if op in (Op.LOAD, Op.MOVE, Op.LOAD_CELL):
            return values[0]
        if op is Op.UNPACK:
            values[0] = self._adopt(values[0].items) if type(values[0]) is Items else values[0]
            return values[0] if type(values[0]) is tuple else (self._items(values[0]).middle,) * len(step.targets)
        if op in (Op.TUPLE, Op.LIST):
            return tuple(values) or (_UNKNOWN,) * 3 * (op is Op.LIST)
        if op is Op.SLICE:
            return slice(*values) if all(it is None or type(it) is int for it in values) else slice(_DEFAULT_LENGTH)
        if op is Op.ITERATE:
            return self._items(values[0])
        if op is Op.NEXT:
            self._charge("number")
            return self._items(values[0]).middle
        if op is Op.ATTRIBUTE:
            self.reorders |= step.data in ("T", "transpose")
            self._reshapes |= step.data in ("ravel", "reshape")
            return self._attribute(values[0], step.data)
        if op in (Op.ITEM, Op.SET_ITEM):
            return self._subscript(*values)
        if op is Op.OPERATOR:
            if step.data in IN_PLACE and type(values[0]) is np.ndarray and id(values[0]) in self._originals:
                self._store(values[0].shape, values[0].shape)
            if step.data in IN_PLACE and type(values[0]) is np.ndarray:
                self._write(values[0])
            return self._call(getattr(operator, step.data), values, {})
        if op is not Op.CALL or (function := values.pop(0)) is _UNKNOWN:
            return _UNKNOWN
        if type(function) is tuple:  # A method, and its owner.
            function, values = function[0], [function[1], *values]
        count = len(values) - len(step.data)
        keywords = dict(zip(step.data, values[count:], strict=True))
        if function is prange or is_library(function):
            return self._call(range if function is prange else function, values[:count], keywords)
        if type(function) is not FunctionType or not reach.is_followed(function := reach.undecorated(function), ""):
            raise Unsupported(f"the loop calls {reach.name_of(function)}")
        self._charge("number")
        code, program = function.__code__, decode(function.__code__)
        cells = (self._adopt(cell.cell_contents) for cell in function.__closure__ or ())
        registers = dict(zip((*code.co_freevars, *code.co_varnames), (*cells, *values[:count]), strict=False))
        return self._walk(program, range(len(program.blocks)), registers | keywords, function.__globals__, depth + 1)

    def _append(self, owner: Any, item: Any) -> Any:
        parts = item if type(item) is tuple else (item,)
        if type(owner) is not Appends or any(type(part) in (np.ndarray, tuple, str) for part in parts):
            raise Unsupported("the loop appends something other than numbers, or to a list that other code can see")
        times = self._repeats // max(self.count, 1)
        owner.room += 2 * times + 1 if times != 1 else 1  # The last row of a triangle is twice the middle one.
        owner.shape = (len(parts),) * (parts is item)

    def _attribute(self, owner: Any, name: str) -> Any:
        kind = type(owner)
        if kind is Appends and name == "append":
            return owner
        if kind is np.ndarray and name in arrays.PROPERTIES:
            return _UNKNOWN if name == "dtype" else owner[...] if name in ("real", "imag") else getattr(owner, name)
        if kind is np.ndarray and name == "flat":
            return owner.reshape(-1)
        if kind is tuple or issubclass(kind, (StandIn, Appends)):
            raise Unsupported(f"the loop uses the attribute {name} of a list, a string or a dict")
        if kind is np.ndarray or kind is np.ufunc:
            if not is_library(getattr(kind, name, None)):
                raise Unsupported(f"the loop uses the attribute {name}")
            return getattr(kind, name), owner
        if kind is Attributes and name not in vars(owner):
            raise Unsupported(f"the attribute {name} runs code of its own, or is no number or array")
        return self._adopt(vars(owner).get(name, _UNKNOWN)) if kind in (Attributes, ModuleType) else _UNKNOWN

    def _subscript(self, owner: Any, index: Any, *stored: Any) -> Any:
        if type(owner) is not np.ndarray:
            self._charge("number")
            if type(owner) is Appends:
                raise Unsupported("the loop reads a list that it appends to")
            if isinstance(owner, StandIn) and (stored or type(index) is slice):
                raise Unsupported("the loop writes or slices a list, a string or a dict")
            if type(owner) is str and index is _UNKNOWN:
                raise Unsupported("the loop reads the characters of a short string")
            if type(owner) is Entries and type(index) is str and index not in owner.kind:
                raise Unsupported("the loop reads an entry of a dict that is no number or array")
            if type(owner) is Entries or type(owner) is Items and owner.kind is None:
                return self._adopt(owner[index])
            return owner[index] if type(owner) is tuple else _UNKNOWN
        if stored:
            self._write(owner)
        items = index if type(index) is tuple else (index,)
        if any(isinstance(value, StandIn) for value in (*items, *stored)):
            raise Unsupported("the loop subscripts an array with a list, or assigns one to it")
        tables = [item.shape for item in items if type(item) is np.ndarray]
        basic = [it if it is None or it is ... or type(it) is slice else 0 for it in items]
        kind = "mask" if tables == [owner.shape] else "gather" if tables else "map" if stored else "view"
        basic = [0] * owner.ndim if kind == "mask" else basic
        view = owner[tuple(basic)]
        self.reorders |= bool(tables) and owner.ndim > 1 and not stored
        shape = (*_broadcast(*tables), *view.shape)
        self._charge(kind if shape else "number", math.prod(shape), bool(shape))
        if stored and kind == "mask":
            self._store(owner.shape, owner.shape)
            self.masks += self._repeats
        elif stored and kind == "map" and shape:
            whole = owner[tuple(slice(None) if type(it) is slice else it for it in basic)]
            self._store(shape, whole.shape)
        if not shape:
            return self._integer(owner, items)
        return _array(shape) if tables else view

    def _write(self, view: Any) -> None:
        if (root := id(view if view.base is None else view.base)) in self._originals:
            self.written[root] = self._originals[root][1].nbytes

    def _store(self, columns: Sequence[int], most: Sequence[int]) -> None:
        self.stores += self._repeats
        self.columns, self.most_columns = _broadcast(self.columns, columns), _broadcast(self.most_columns, most)

    def _call(self, function: Any, values: list[Any], keywords: dict[str, Any]) -> Any:
        shapes = [value.shape for value in values if type(value) is np.ndarray]
        ufunc = arrays.ufunc_of(function)
        kind = (
            "product"
            if ufunc is np.matmul
            else "reduce"
            if function in (min, max) and shapes
            else arrays.KINDS.get(function)
        )
        if function in (enumerate, zip, reversed):
            parts = [self._items(value) for value in values[: None if function is zip else 1]]
            middle = tuple(part.middle for part in parts)
            return _Items(
                min(part.length for part in parts),
                middle if function is zip else middle[0] if function is reversed else (parts[0].length // 2, *middle),
            )
        if function in PRODUCTS:
            parts = [self._items(it) for it in ranges_of(function, values, keywords) or values]
            return _Items(math.prod(part.length for part in parts), tuple(part.middle for part in parts))
        if function not in _ON_STAND_INS and any(isinstance(value, StandIn) for value in (*values, *keywords.values())):
            raise Unsupported(f"the loop gives {reach.name_of(function)} a list, a string or a dict")
        if kind == "reshape":
            self._charge(kind)
            self._reshapes = True
            return _array(values[0].reshape(*values[1:] or [-1]).shape)
        self.reorders |= function is np.transpose
        if function is len or not shapes and kind not in ("map", "create", "join"):
            self._charge("number")
            if function is len or function in (*_ON_INTEGERS, range) and all(type(it) is int for it in values):
                return function(*values)
            return _UNKNOWN
        if function is np.linspace:
            shapes = [values[2:3] or [keywords.get("num", 50)]]
        elif kind == "create":
            shapes = [values[0] if type(values[0]) is tuple else values[:1] * (1 + (function is np.eye))]
        elif not shapes:  # It is given a list.
            parts = [it.shape for it in values[0] if type(it) is np.ndarray]
            shapes = [[len(values[0]), *_broadcast(*parts)]]
            if kind == "join" and function is not np.stack and (function is not np.vstack or len(parts[0]) > 1):
                shapes[0][1 + (function is np.hstack and len(parts[0]) > 1) + keywords.get("axis", 0)] *= len(parts)
                del shapes[0][0]
        shape = _broadcast(*[_array(each).shape for each in shapes])
        size = math.prod(shape)
        if kind == "reduce":
            axis = keywords.get("axis", values[1] if values[1:] else None)
            axes = range(len(shape)) if axis is None else [each % len(shape) for each in np.ravel(axis).tolist()]
            shape = [1 if at in axes else n for at, n in enumerate(shape) if at not in axes or keywords.get("keepdims")]
            kind = "search" if function.__name__.startswith("arg") else kind
        elif kind == "product" and len(shapes) == 2:
            shape = [*shapes[0][:-1], *shapes[1][1:][-1:]]
            size, kind = math.prod(shape) * shapes[0][-1], "matrices" if min(map(len, shapes)) > 1 else kind
        elif kind == "matrix":
            if shapes[0][-1] > _MAX_MATRIX_ROWS:
                raise Unsupported(f"the loop calls {function.__name__} on a large matrix")
            size, shape = size * shapes[0][-1], shapes[-1][: -2 if function is np.linalg.det else None]
        elif kind == "lookup":
            table, keys = values[1::-1] if function is np.interp else values[:2]
            size, shape = table.size, [*getattr(keys, "shape", ())]
            self._charge("costly", 4 * math.prod(shape))
        elif kind == "outer":
            size = math.prod(shape := [*itertools.chain(*shapes)])
        is_square = ufunc is np.power and type(values[1]) is int
        is_costly = not is_square and cost_of(ufunc, self._has_complex) >= (2 if self._has_complex else COSTLY)
        self._charge(kind or ("costly" if is_costly else "map"), size, bool(shape))
        result = _array(shape)
        return result.T if function.__name__ == "transpose" else result[...] if function is np.flip else result
