"""Joins the values that several paths bring to one point."""

from __future__ import annotations

import contextlib
import enum
import functools
import math
import operator
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, cast

import numpy as np

from bytewarp.errors import Location
from bytewarp.tracer import types
from bytewarp.tracer.context import Context, Demand, Demands, fresh_key
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Constant, Value, zero
from bytewarp.tracer.semantics.rules import Rules
from bytewarp.tracer.subclasses import overridden_member
from bytewarp.tracer.values import abstract
from bytewarp.tracer.values.abstract import (
    NONE,
    WEAK_INT,
    Absent,
    Abstract,
    Aggregate,
    Array,
    Choice,
    Conflict,
    Entry,
    Expression,
    Heap,
    Maybe,
    Mixed,
    NumberOrArray,
    NumberType,
    Reference,
    Scalar,
    Static,
    constant_key,
    number_type,
)
from bytewarp.tracer.values.describe import describe, is_block_array
from bytewarp.tracer.values.flatten import copy, flatten

Sides = Sequence[Any]
"""An abstract value for each path, or None where that path's value can never be read."""

_MARKERS = (Absent.UNBOUND, Absent.EXHAUSTED, None)
_MAX_CONSTANTS = 3
"""The Python numbers of one type that a `Mixed` value keeps as constants. More become one run-time number."""
_MAX_KEPT_CONSTANTS = 8
_MAX_FUNCTIONS = 16
_MAX_CHOICE_DEPTH = 3
"""Slices of merged arrays within each other. A loop could nest them without end."""


class _Selection(Aggregate):
    """A source that its path must compute: the item at the position that the tag, an SSA value, gives."""

    __slots__ = ()


class Merger:
    """Merges values, and the heaps that they refer to.

    Where paths disagree on a leaf, the result holds a new SSA value, and `sources` says what each path gives it.
    Objects are paired by where they are found, not by key, so `v = v + w` in a loop is one object. An object that
    pairs with two others is copied, and the copies are marked ambiguous.
    """

    def __init__(self, rules: Rules, heaps: Sequence[Heap], demands: Demands) -> None:
        self.sources: dict[Value, Sides] = {}
        self.locations: Sequence[Location | None] = [None] * len(heaps)
        """Where each path set the value that is being merged."""
        self._rules = rules
        self._keeps_constants = rules.keeps_constants
        self._heaps = heaps
        self._demands = demands
        self._heap: Heap = {}
        self._pairs: dict[tuple[int | None, ...], int] = {}
        self._partial: list[tuple[Reference, tuple[int | None, ...]]] = []

    def merge(self, sides: Sides) -> Abstract:
        present: list[Abstract] = [side for side in sides if side is not None]
        first = present[0]
        whole = len(present) == len(sides)
        if whole and not first.holds_references and all(side is first for side in present):
            return first
        if isinstance(first, Static) and all(_same_constant(first, side) for side in present):
            return first
        if all(isinstance(side, Scalar) for side in present) and len(set(map(number_type, present))) == 1:
            return self._leaf(sides, present) or self._conflict(sides)
        for side in present:
            if isinstance(side, Conflict):
                return side
        special = [side for side in present if isinstance(side, (Static, Maybe))]
        for marker in _MARKERS if special else ():
            if any(_lacks(side, marker) for side in special):
                return self._optional(sides, marker)
        if (member := self._member(sides, present)) is not None:
            return member
        if any(isinstance(side, Static) and overridden_member(type(side.value)) for side in special):
            return self._conflict(sides)  # As a bare number it would lose its methods.
        if (either := self._number_or_array(sides, present)) is not None:
            return either
        return self._mixed(sides, present) or self._leaf(sides, present) or self._compound(sides, present)

    @contextlib.contextmanager
    def _plain_ints(self) -> Iterator[None]:
        """Keep no constants apart. The ints within an array or an enum's member are never `Mixed`."""
        kept, self._keeps_constants = self._keeps_constants, False
        yield
        self._keeps_constants = kept

    def finish(self, label: Hashable) -> Heap:
        """Return the merged heap, with this label on new ambiguities. The references are valid from here on."""
        while self._partial:
            reference, keys = self._partial.pop(0)
            reference.key = self._object(self._complete(keys))
        for path in range(len(self._heaps)):
            uses = Counter(keys[path] for keys in self._pairs)
            for keys, key in self._pairs.items():
                if keys[path] is not None and uses[keys[path]] > 1:
                    self._heap[key] = Entry(self._heap[key].content, self._heap[key].ambiguous | {label})
        return self._heap

    def _optional(self, sides: Sides, marker: Any) -> Abstract:
        def split(side: Abstract | None) -> tuple[Abstract | None, ...]:
            if side is None:
                return None, None
            if not _lacks(side, marker):
                return abstract.TRUE, side
            return side.items if isinstance(side, Maybe) else (abstract.FALSE, None)

        flags, values = zip(*map(split, sides), strict=True)
        return Maybe((self.merge(flags), self.merge(values)), marker)

    def _number_or_array(self, sides: Sides, present: list[Abstract]) -> Abstract | None:
        arrays = [
            side
            for path, side in enumerate(sides)
            if isinstance(side, Array) or (isinstance(side, Reference) and is_block_array(side, self._heaps[path]))
        ]
        numbers = [side for side in present if not (isinstance(side, NumberOrArray) or side in arrays)]
        if len(present) in (len(numbers), len(arrays)):
            return None
        if not all(number_type(case) for side in numbers for case in _cases(side)):
            return None

        def split(side: Abstract | None) -> tuple[Abstract | None, ...]:
            if isinstance(side, NumberOrArray):
                return side.items
            return (abstract.TRUE, side, None) if side in arrays else (side and abstract.FALSE, None, side)

        return NumberOrArray(map(self.merge, zip(*map(split, sides), strict=True)))

    def _member(self, sides: Sides, present: list[Abstract]) -> Abstract | None:
        cls = _enum_class(present[0])
        if cls is None or any(_enum_class(side) is not cls for side in present):
            return None
        indices = [side and member_index(side) for side in sides]
        with self._plain_ints():
            return abstract.Member([self.merge(indices)], cls)

    def _leaf(self, sides: Sides, present: list[Abstract]) -> Abstract | None:
        pointers = {side.type if isinstance(side, Scalar) else types.BOOL for side in present}
        if all(type.is_pointer for type in pointers):
            return self._scalar(sides, pointers.pop() if len(pointers) == 1 else types.GENERIC, False)
        if not self._rules.unifies and len(set(map(number_type, present))) > 1:
            return None  # They made no `Mixed`, and a common type would change one of them.
        number = self._rules.join(present)
        return None if number is None else self._number(sides, number)

    def _number(self, sides: Sides, number: NumberType) -> Abstract:
        if not number.complex:
            return self._scalar(sides, number.type, number.weak)
        halves = ([side and _part(side, half) for side in sides] for half in (0, 1))
        return abstract.Complex([self._scalar(half, number.type, number.weak) for half in halves])

    def _mixed(self, sides: Sides, present: list[Abstract]) -> Abstract | None:
        if self._rules.unifies and not any(isinstance(side, Mixed) for side in present):
            return None
        cases = self._distinct_cases(case for side in present for case in _cases(side))
        if cases is None:
            kept = [side for side in present if isinstance(side, Mixed) and set(side.tag) == {WEAK_INT}]
            return self.merge([side.promoted if side in kept else side for side in sides]) if kept else None
        places = {_case_key(case): place for place, case in enumerate(cases)}

        def place_of(case: Abstract) -> int:
            return places[key if (key := _case_key(case)) in places else number_type(case)]

        def code(side: Abstract) -> Abstract | None:
            codes = list(map(place_of, _cases(side)))
            if isinstance(side, Mixed) and codes == list(range(len(codes))):
                return side.items[0]
            return _selection(side, list(map(Static, codes)))

        def converted(side: Abstract, number: NumberType) -> Abstract | None:
            if isinstance(side, Mixed) and _same_bits(number_type(side.promoted), number):
                return side.promoted
            return _selection(side, _cases(side))

        def slot(side: Abstract, place: int) -> Abstract | None:
            return _selection(side, [case if place_of(case) == place else None for case in _cases(side)])

        common, tag = self._rules.join(cases), tuple(map(number_type, cases))
        items: list[Abstract] = [self._scalar([side and code(side) for side in sides], types.I32, False)]
        items.append(self._number([side and converted(side, common) for side in sides], common) if common else NONE)
        for place, (case, number) in enumerate(zip(cases, tag, strict=True)):
            if number is None or isinstance(case, Static):
                items.append(case)
            elif _same_bits(common, number):
                items.append(NONE)
            else:
                items.append(self._number([side and slot(side, place) for side in sides], number))
        return Mixed(items, tag)

    def _distinct_cases(self, values: Iterable[Abstract]) -> list[Abstract] | None:
        """Return an example of each case of the `Mixed` value that covers `values`, or None if they make none."""
        groups: dict[NumberType | None, dict[Any, Abstract]] = {}
        for value in values:
            number = number_type(value)
            if number is None and not _is_function(value):
                return None
            groups.setdefault(number, {})[_case_key(value)] = value
        if None in groups:
            return list(groups[None].values()) if len(groups) == 1 and len(groups[None]) <= _MAX_FUNCTIONS else None
        if self._keeps_constants and groups.keys() == {WEAK_INT} and WEAK_INT not in groups[WEAK_INT]:
            return list(groups[WEAK_INT].values()) if 1 < len(groups[WEAK_INT]) <= _MAX_KEPT_CONSTANTS else None
        cases: list[Abstract] = []
        for number, group in groups.items() if len(groups) > 1 else ():
            assert number is not None
            if number.weak and number not in group and len(group) <= _MAX_CONSTANTS:
                cases += group.values()
            elif self._rules.join(list(group.values())) is None:
                return None
            else:
                part = Scalar(Value(number.type), number.weak)
                cases.append(abstract.Complex((part, part)) if number.complex else part)
        return cases or None

    def _scalar(self, sides: Sides, type: types.Type, weak: bool) -> Scalar:
        if all(isinstance(side, Scalar) and side.ssa is sides[0].ssa for side in sides):
            return Scalar(sides[0].ssa, weak)
        value = Value(type)
        self.sources[value] = sides
        return Scalar(value, weak)

    def _compound(self, sides: Sides, present: list[Any]) -> Abstract:
        first = present[0]
        if any(type(side) is not type(first) for side in present) or not isinstance(first, (Aggregate, Reference)):
            return self._conflict(sides)
        if isinstance(first, Reference):
            keys = tuple(side and side.key for side in sides)
            if None not in keys:
                return Reference(self._object(keys))
            self._partial.append((Reference(-1), keys))
            return self._partial[-1][0]
        if isinstance(first, Mixed):
            return self._conflict(sides)
        if isinstance(first, Array):
            with self._plain_ints():
                return self._array(sides, present)
        if all(side.tag == first.tag and len(side.items) == len(first.items) for side in present):
            return first.with_items(self._items(sides, len(first.items)))
        if isinstance(first, abstract.Struct) and all(side.cls is first.cls for side in present):
            fields = [side and side.fields for side in sides]
            names = dict.fromkeys(name for side in present for name in side.fields)
            merged = {n: self.merge([f if f is None else f.get(n, abstract.UNBOUND) for f in fields]) for n in names}
            return abstract.Struct.of(first.cls, merged)
        if isinstance(first, abstract.Generator) and all(side.tag[0] == first.tag[0] for side in present):
            points = tuple(sorted({point for side in present for point in side.tag[1]}))
            frames = [dict(zip(side.tag[1], side.items[1:], strict=True)) if side else {} for side in sides]
            resume = self.merge([side and side.items[0] for side in sides])
            merged_frames = [self.merge([frame.get(point) for frame in frames]) for point in points]
            return abstract.Generator((resume, *merged_frames), (first.tag[0], points))
        return self._conflict(sides)

    def _array(self, sides: Sides, present: list[Array]) -> Abstract:
        if len({(side.dtype, side.ndim, side.layout.record) for side in present}) > 1:
            return self._conflict(sides)
        first = present[0]
        if len({_kind(side, heap) for side, heap in zip(sides, self._heaps, strict=True) if side}) > 1:
            return self._choice(sides, present) if any(side.source for side in present) else self._conflict(sides)
        layout = first.layout._replace(
            alignment=math.gcd(*(side.layout.alignment for side in present)),
            small=all(side.layout.small for side in present),
            writable=all(side.layout.writable for side in present),
            repacked=any(side.layout.repacked for side in present),
            reordered=any(side.layout.reordered for side in present),
            cut=functools.reduce(operator.or_, (side.layout.cut for side in present)),
            swapped=_swapped(present),
        )
        return Array(self._items(sides, len(first.items)), layout)

    def _choice(self, sides: Sides, present: list[Array]) -> Abstract:
        """Merge arrays of different kinds, such as a view and an expression, so that each keeps its own aliasing."""
        options = [_options(side, heap) if side else {} for side, heap in zip(sides, self._heaps, strict=True)]
        arrays = [array for option in options for array in option.values()]
        if any(_choice_depth(array) > _MAX_CHOICE_DEPTH for array in arrays):
            return self._conflict(sides)
        if carried := {site for array in arrays for site in _recurring_sites(array)}:
            self._demands.update((Demand.KEEP, site) for site in carried)
            return self._conflict(sides)
        kinds = tuple(dict.fromkeys(kind for option in options for kind in option))

        def code(side: Array, option: dict[Hashable, Array]) -> Abstract:
            codes = [Static(kinds.index(kind)) for kind in option]
            if len(option) == 1 or not isinstance(side.source, Choice):  # A sliced choice is one option.
                return codes[0]
            own = side.source.items[0]
            assert isinstance(own, Scalar)
            return own if tuple(option) == kinds[: len(option)] else _Selection(codes, own.ssa)

        codes = [side and code(side, option) for side, option in zip(sides, options, strict=True)]
        merged = [self.merge([option.get(kind) for option in options]) for kind in kinds]
        shape = [self.merge([side and side.shape[axis] for side in sides]) for axis in range(present[0].ndim)]
        chosen = Array.over(Choice((self._scalar(codes, types.I32, False), *merged), kinds), shape, present[0].dtype)
        reordered = any(side.layout.reordered for side in present)
        return Array(chosen.items, chosen.layout._replace(swapped=_swapped(present), reordered=reordered))

    def _items(self, sides: Sides, count: int) -> list[Abstract]:
        columns = zip(*([None] * count if side is None else side.items for side in sides), strict=True)
        return [self.merge(column) for column in columns]

    def _object(self, keys: tuple[int | None, ...]) -> int:
        if keys not in self._pairs:
            known = {key for key in keys if key is not None}
            key = self._pairs[keys] = min(known) if len(known) == 1 and min(known) not in self._heap else fresh_key()
            self._heap[key] = Entry(abstract.NONE)  # Reserves the key: the object may refer to itself.
            entries = [None if old is None else heap[old] for old, heap in zip(keys, self._heaps, strict=True)]
            content = self.merge([entry and entry.content for entry in entries])
            self._heap[key] = Entry(content, frozenset().union(*(entry.ambiguous for entry in entries if entry)))
        return self._pairs[keys]

    def _complete(self, keys: tuple[int | None, ...]) -> tuple[int | None, ...]:
        """Where some paths have no say, prefer a pairing that exists, so as to add no ambiguity."""
        for pair in self._pairs:
            if all(key is None or key == other for key, other in zip(keys, pair, strict=True)):
                return pair
        return keys

    def _conflict(self, sides: Sides) -> Conflict:
        found = [
            (describe(side, heap), location)
            for side, heap, location in zip(sides, self._heaps, self.locations, strict=True)
            if side is not None
        ]
        return Conflict([found[0], next((side for side in found if side[0] != found[0][0]), found[-1])])


def source_value(context: Context, source: Abstract | None, type: types.Type) -> Value:
    """Return what one path gives a merged SSA value, emitting any conversion at the current point."""
    if source is None:
        return zero(type)
    if isinstance(source, Scalar):
        return context.cast(source.ssa, type)
    if not isinstance(source, _Selection):
        return context.scalar(source, type)
    options = {place: source_value(context, item, type) for place, item in enumerate(source.items) if item is not NONE}
    result = options.popitem()[1]
    for place, option in options.items():
        here = context.compute(ops.EQUAL, source.tag, Constant(source.tag.type, place))
        result = context.compute(ops.SELECT, here, option, result)
    return result


def select(
    context: Context, conditions: Sequence[Value], values: Sequence[Abstract], rules: Rules | None = None
) -> Abstract:
    """Return the value whose condition holds, or else the last, without a branch. They refer to no objects."""
    merger = Merger(rules or context.rules, [context.heap] * len(values), context.demands)
    merged = merger.merge(values)
    selected = {}
    for leaf, sides in merger.sources.items():
        *options, result = [source_value(context, side, leaf.type) for side in sides]
        for condition, option in zip(reversed(conditions), reversed(options), strict=True):
            if option is not result:
                result = context.compute(ops.SELECT, condition, option, result)
        selected[leaf] = result
    return copy([merged], {}, lambda leaf: selected.get(leaf, leaf))[0][0]


def select_array(context: Context, conditions: Sequence[Value], arrays: Sequence[Array]) -> Array:
    """As `select`, for arrays of one dtype and rank. Each keeps its own elements, so they may be in registers."""
    codes = [Static(np.int32(place)) for place in range(len(arrays))]
    kinds = tuple((place, _kind(array, context.heap)) for place, array in enumerate(arrays))
    shape = select(context, conditions, [abstract.Tuple(array.shape) for array in arrays])
    assert isinstance(shape, abstract.Tuple)
    return Array.over(Choice((select(context, conditions, codes), *arrays), kinds), shape.items, arrays[0].dtype)


def _swapped(arrays: list[Array]) -> np.dtype[Any] | None:
    return arrays[0].layout.swapped if len({str(array.layout.swapped) for array in arrays}) == 1 else np.dtype("V0")


def _kind(array: Array, heap: Heap) -> Hashable:
    """Return a key that arrays share if they can be merged item by item."""
    source, steps = array.source, tuple(isinstance(stride, Aggregate) for stride in array.strides)
    if source is None:
        return array.layout.unit
    content = heap[source.key].content if isinstance(source, Reference) else source
    if isinstance(content, abstract.Registers):
        return isinstance(source, Reference), len(content.items)
    return steps, source.tag if isinstance(source, Choice) else flatten([source], heap).shape


def _options(array: Array, heap: Heap) -> dict[Hashable, Array]:
    """Return the arrays that this one may be, by their kinds. A `Choice` that has been sliced stays whole."""
    source = array.source
    if isinstance(source, Choice):
        whole = Array.over(source, array.shape, array.dtype)
        if flatten((*array.starts, *array.strides), {}) == flatten((*whole.starts, *whole.strides), {}):
            return dict(zip(source.tag, cast("Sequence[Array]", source.items[1:]), strict=True))
    return {_kind(array, heap): array}


def _choice_depth(array: Abstract) -> int:
    source = array.source if isinstance(array, Array) else None
    return 1 + max(map(_choice_depth, source.items)) if isinstance(source, Choice) else 0


def _recurring_sites(array: Array) -> set[Location | None]:
    """Return the sites of expressions that are built on a merge of their own results, and so grow with a loop."""
    sites = set()
    for outer in (found for found in abstract.nested(array) if isinstance(found, Expression)):
        choices = (found for found in abstract.nested(outer) if isinstance(found, Choice))
        if any(isinstance(it, Expression) and it.tag == outer.tag for c in choices for it in abstract.nested(c)):
            sites.add(outer.tag)
    return sites


def _cases(value: Abstract) -> list[Abstract]:
    return value.cases if isinstance(value, Mixed) else [value]


def _case_key(case: Abstract) -> Any:
    return constant_key(case.value) if isinstance(case, Static) else number_type(case)


def _is_function(value: Abstract) -> bool:
    return isinstance(value, Static) and (callable(value.value) or isinstance(value.value, np.dtype))


def _same_bits(first: NumberType | None, second: NumberType) -> bool:
    return first is not None and (first.type, first.complex) == (second.type, second.complex)


def _selection(side: Abstract, options: Sequence[Abstract | None]) -> Abstract | None:
    """Return the source that gives the option for the case that `side` holds. One that is None is never read."""
    given = [option for option in options if option is not None]
    if len(given) < 2:
        return given[0] if given else None
    assert isinstance(side, Mixed)
    return _Selection([option or NONE for option in options], side.code)


def _part(source: Abstract, half: int) -> Abstract:
    if isinstance(source, _Selection):
        return source.with_items(item if item is NONE else _part(item, half) for item in source.items)
    return abstract.parts(source)[half]


def member_index(value: Abstract) -> Abstract:
    """Return the position of an enum's member among `members`."""
    if isinstance(value, Static):
        return Static(abstract.members(type(value.value)).index(value.value))
    assert isinstance(value, abstract.Member)
    return value.items[0]


def _enum_class(value: Abstract) -> Any:
    if isinstance(value, Static) and isinstance(value.value, enum.Enum):
        return type(value.value) if value.value in abstract.members(type(value.value)) else None
    return value.tag if isinstance(value, abstract.Member) else None


def _same_constant(first: Static, other: Abstract) -> bool:
    return isinstance(other, Static) and abstract.constant_key(first.value) == abstract.constant_key(other.value)


def _lacks(value: Abstract, marker: Any) -> bool:
    return (isinstance(value, Static) and value.value is marker) or (isinstance(value, Maybe) and value.tag is marker)
