"""Joins the values that several paths bring to one point."""

from __future__ import annotations

import enum
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from bytewarp.errors import Location
from bytewarp.tracer import types
from bytewarp.tracer.context import fresh_key
from bytewarp.tracer.mir.ir import Value
from bytewarp.tracer.semantics.rules import Rules
from bytewarp.tracer.values import abstract
from bytewarp.tracer.values.abstract import (
    Absent,
    Abstract,
    Aggregate,
    Array,
    Conflict,
    Entry,
    Heap,
    Maybe,
    Reference,
    Scalar,
    Static,
)
from bytewarp.tracer.values.describe import describe

Sides = Sequence[Any]
"""An abstract value for each path, or None where that path's value can never be read."""

_MARKERS = (Absent.UNBOUND, Absent.EXHAUSTED, None)


class Merger:
    """Merges values, and the heaps that they refer to.

    Where paths disagree on a leaf, the result holds a new SSA value, and `sources` says what each path gives it.
    Objects are paired by where they are found, not by key, so `v = v + w` in a loop is one object. An object that
    pairs with two others is copied, and the copies are marked ambiguous.
    """

    def __init__(self, rules: Rules, heaps: Sequence[Heap]) -> None:
        self.sources: dict[Value, Sides] = {}
        self.locations: Sequence[Location | None] = [None] * len(heaps)
        """Where each path set the value that is being merged."""
        self._rules = rules
        self._heaps = heaps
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
        for side in present:
            if isinstance(side, Conflict):
                return side
        for marker in _MARKERS:
            if any(_lacks(side, marker) for side in present):
                return self._optional(sides, marker)
        special = self._rules.unite(sides, self.merge) or self._member(sides, present)
        return special or self._leaf(sides, present) or self._compound(sides, present)

    def finish(self) -> Heap:
        """Return the merged heap. The references that `merge` returned are valid from here on."""
        while self._partial:
            reference, keys = self._partial.pop(0)
            reference.key = self._object(self._complete(keys))
        for path in range(len(self._heaps)):
            uses = Counter(keys[path] for keys in self._pairs)
            for keys, key in self._pairs.items():
                if keys[path] is not None and uses[keys[path]] > 1:
                    self._heap[key] = Entry(self._heap[key].content, True)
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

    def _member(self, sides: Sides, present: list[Abstract]) -> Abstract | None:
        classes = {_enum_class(side) for side in present}
        cls = classes.pop()
        if classes or cls is None:
            return None
        indices = [side and member_index(side) for side in sides]
        return abstract.Member([self.merge(indices)], cls)

    def _leaf(self, sides: Sides, present: list[Abstract]) -> Abstract | None:
        pointers = {side.type if isinstance(side, Scalar) else types.BOOL for side in present}
        if all(type.is_pointer for type in pointers):
            return self._scalar(sides, pointers.pop() if len(pointers) == 1 else types.GENERIC, False)
        number = self._rules.join(present)
        if number is None:
            return None
        if not number.complex:
            return self._scalar(sides, number.type, number.weak)
        halves = zip(*((None, None) if side is None else abstract.parts(side) for side in sides), strict=True)
        return abstract.Complex([self._scalar(half, number.type, number.weak) for half in halves])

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
        if all(side.tag == first.tag and len(side.items) == len(first.items) for side in present):
            return first.with_items(self._items(sides, len(first.items)))
        if isinstance(first, Array) and len({(a.dtype, a.ndim, a.layout.unit, a.layout.record) for a in present}) == 1:
            layout = first.layout._replace(
                alignment=math.gcd(*(side.layout.alignment for side in present)),
                small=all(side.layout.small for side in present),
                writable=all(side.layout.writable for side in present),
                repacked=any(side.layout.repacked for side in present),
            )
            return Array(self._items(sides, len(first.items)), layout)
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
            self._heap[key] = Entry(content, any(entry.ambiguous for entry in entries if entry))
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
