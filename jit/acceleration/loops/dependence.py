"""Proves iterations independent, with the numbers of this very call, and estimates a loop's work."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from bytewarp.acceleration.arrays.buffers import region_of
from bytewarp.acceleration.loops.terms import ArrayAccess, LoopInfo, Term

Linear = dict[LoopInfo | None, int]
"""The coefficient of each loop's counter, and under None the constant."""
_DEFAULT_TRIP_COUNT = 16


class Dependences:
    """Dependence tests and trip counts for one run of a loop nest."""

    def __init__(self, accesses: Sequence[ArrayAccess], inputs: Sequence[Any], top: LoopInfo, trip_count: int) -> None:
        self._accesses, self._inputs, self._top, self._trip_count = accesses, inputs, top, trip_count

    def _linear(self, term: Term) -> Linear | None:
        if term.kind == "counter":
            return {term.parts[0]: 1}
        if term.kind == "extent":
            return {None: self._inputs[term.parts[0]].shape[term.parts[1]]}
        if term.kind in ("number", "input"):
            value = term.parts[0] if term.kind == "number" else self._inputs[term.parts[0]]
            # Arithmetic on the wide unsigned types may wrap.
            return {None: int(value)} if isinstance(value, (int, np.signedinteger, np.uint8, np.uint16)) else None
        if term.kind not in ("add", "sub", "mul", "floordiv"):
            return None
        left, right = map(self._linear, term.parts)
        if left is None or right is None:
            return None
        if term.kind == "floordiv":
            return {None: left[None] // right[None]} if {*left, *right} == {None} and right[None] else None
        if term.kind == "mul":
            factor, other = (left, right) if left.keys() == {None} else (right, left)
            return {key: value * factor[None] for key, value in other.items()} if factor.keys() == {None} else None
        sign = 1 if term.kind == "add" else -1
        return {key: left.get(key, 0) + sign * right.get(key, 0) for key in {*left, *right}}

    def _interval(self, form: Linear | None) -> tuple[int, int] | None:
        if form is None:
            return None
        low = high = form.get(None, 0)
        for loop, coefficient in form.items():
            if loop is not None and coefficient:
                if (span := self._span(loop)) is None:
                    return None
                ends = sorted(coefficient * end for end in span[:2])
                low, high = low + ends[0], high + ends[1]
        return low, high

    def _span(self, loop: LoopInfo) -> tuple[int, int, int] | None:
        """Return the least and greatest values of a loop's counter, and the size of its step."""
        if loop is self._top:
            return 0, self._trip_count - 1, 1
        start, stop, step = [self._interval(self._linear(term)) for term in loop.bounds] if loop.bounds else [None] * 3
        if start is None or stop is None or step is None or step[0] != step[1] or not step[0]:
            return None
        low, high = (start[0], stop[1] - 1) if step[0] > 0 else (stop[0] + 1, start[1])
        return low, max(low, high), abs(step[0])

    def trip_count(self, loop: LoopInfo) -> int:
        span = self._span(loop)
        return _DEFAULT_TRIP_COUNT if span is None else (span[1] - span[0]) // span[2] + 1

    def work(self, loop: LoopInfo) -> int:
        return self.trip_count(loop) * (1 + sum(map(self.work, loop.children)))

    def conflict(self, loop: LoopInfo) -> int | None:
        """Return an array in which one iteration may write an element that another uses."""
        inside = [access for access in self._accesses if access.loop.is_within(loop)]
        for source in sorted({access.array for access in inside if access.writes}):
            array = self._inputs[source]
            sharing = [access for access in inside if np.may_share_memory(array, self._inputs[access.array])]
            alike = all(region_of(self._inputs[access.array]) == region_of(array) for access in sharing)
            if not alike or not any(self._separates(loop, sharing, axis) for axis in range(array.ndim)):
                return source
        return None

    def _separates(self, loop: LoopInfo, accesses: Sequence[ArrayAccess], axis: int) -> bool:
        """Say whether each iteration keeps to its own stretch of an axis."""
        forms, span = [self._linear(access.indices[axis]) for access in accesses], self._span(loop)
        fixed: set[frozenset[tuple[LoopInfo, int]]] = set()
        rests: list[int] = []
        wholes: list[int] = []
        for form in forms:
            if form is None or span is None or (whole := self._interval(form)) is None:
                return False
            outer = {key: value for key, value in form.items() if key is not None and loop.is_within(key) and value}
            fixed.add(frozenset(outer.items()))
            rests += self._interval({key: value for key, value in form.items() if key not in outer}) or ()
            wholes += whole
        if len(fixed) > 1 or span is None or min(wholes) < 0 <= max(wholes):  # a[-1] is also a[len(a) - 1].
            return False
        return max(rests) - min(rests) < abs(dict(fixed.pop()).get(loop, 0)) * span[2]

    def inner(self, loop: LoopInfo) -> Iterator[LoopInfo]:
        """Yield the loops within a loop, innermost first."""
        for child in loop.children:
            yield from self.inner(child)
            yield child

    def is_parallel(self, loop: LoopInfo) -> bool:
        return not loop.ordered and loop.bounds is not None and (loop.assume_parallel or self.conflict(loop) is None)

    def shared(self, updates: Sequence[LoopInfo]) -> LoopInfo | None:
        """Return an inner loop that lanes can share, while each of them repeats all that lies outside it."""
        written = [self._inputs[access.array] for access in self._accesses if access.writes]
        involved = [
            access.loop
            for access, array in itertools.product(self._accesses, written)
            if np.may_share_memory(self._inputs[access.array], array)
        ]
        for loop in self.inner(self._top):
            if loop.iterate is None or not all(other.is_within(loop) for other in (*involved, *updates)):
                continue
            # Each time that the loop runs, an element must fall to the same lane.
            once = loop.parent is self._top
            if (
                not loop.ordered
                and (once or self._is_steady(loop))
                and (loop.assume_parallel and once or self.conflict(loop) is None)
            ):
                return loop
        return None

    def _is_steady(self, loop: LoopInfo) -> bool:
        start = self._linear(loop.bounds[0]) if loop.bounds else None
        if start is None or not start.keys() <= {None, self._top}:
            return False
        inside = [access for access in self._accesses if access.loop.is_within(loop) and access.writes]
        forms = [self._linear(term) for access in inside for term in access.indices]
        return all(form is not None and (loop not in form or form.keys() <= {None, loop, self._top}) for form in forms)
