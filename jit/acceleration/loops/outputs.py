"""Carries the variables that a loop leaves behind from its threads to the host, and combines a grid's reductions."""

from __future__ import annotations

import functools
import operator
from typing import Any, NamedTuple

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.tracer.context import Context
from bytewarp.tracer.exact.dialect import CODES, KINDS
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.semantics.conversion import choose
from bytewarp.tracer.values.abstract import Absent, Abstract, Maybe, Static, lift, number_type

_UNASSIGNED, _NONE = -1, -2


class OrderMatters(Exception):
    """A total's value or type depends on the order of the iterations."""

    def __init__(self, reason: str, lasting: bool) -> None:
        self.reason = reason
        self.lasting = lasting
        """Other calls would most likely find the same."""


@Primitive
def note(context: Context, seen: Abstract, value: Abstract) -> Abstract:
    """Add a number's kind to the bits that say which kinds have met a total."""
    code = CODES.get(number_type(context.plain(value)), 0)
    return context.operate("or_", seen, context.operate("lshift", 1, code))


@Primitive
def encode(context: Context, value: Abstract) -> Abstract:
    """Return a variable's kind, its value if that is an integer, and its value if not."""
    if isinstance(value, Maybe):
        cases = (context.call(encode, [each]) for each in (value.items[1], Static(value.tag)))
        return choose(context, context.truth(value.items[0]), *cases)
    if isinstance(value, Static) and (value.value is None or value.value is Absent.UNBOUND):
        return lift((_NONE if value.value is None else _UNASSIGNED, np.int64(0), np.complex128(0)))
    number = number_type(value)
    if number is None:
        raise CompileError(f"it leaves behind {context.describe(value)}")
    if number.type.is_float:
        return lift((CODES[number], np.int64(0), context.call(np.complex128, [value])))
    return lift((CODES[number], context.call(np.int64, [value]), np.complex128(0)))


class Left(NamedTuple):
    """What each thread left in one variable."""

    reals: Any
    codes: Any
    integers: Any
    seen: Any

    def last(self, first: Any) -> Any:
        """Return the variable after a loop in which the first thread ran every iteration."""
        return first if self.codes[0] == _UNASSIGNED else Left(*[field[:1] for field in self]).each()[0]

    def each(self) -> list[Any]:
        """Return every value as the object that Python would have."""
        values = np.empty(len(self.codes), object)
        for code in np.flatnonzero(np.bincount(self.codes[self.codes != _NONE])).tolist():
            numbers, kind = self._of_kind(code), KINDS[code]
            found = list(numbers.astype(kind)) if issubclass(kind, np.generic) else numbers.astype(kind).tolist()
            if len(found) == len(values):
                return found
            values[self.codes == code] = np.fromiter(found, object, len(found))
        return list(values)

    def combined(self, name: str, first: Any, way: Any) -> Any:
        """Return a sum, a minimum or a maximum after a grid. Its threads began with `start(first, way)`."""
        seen = int(np.bitwise_or.reduce(self.seen))
        kinds = {kind for code, kind in enumerate(KINDS) if seen >> code & 1}
        if len(kinds) > 1:
            # Promotion is not associative, and Python's integers must fit NumPy's when they meet.
            typed = {kind for kind in (type(first), *kinds) if issubclass(kind, np.generic)}
            steady = len(typed) <= 1 and all(issubclass(kind, np.inexact) for kind in typed)
            if way is not operator.add or not steady or kinds >= {complex, np.float64}:
                raise OrderMatters(f"{name} meets numbers of several types", True)
        found = [(KINDS[code], self._of_kind(code)) for code in np.flatnonzero(np.bincount(self.codes)).tolist()]
        if way is operator.add:  # A thread that left a bool added nothing.
            return functools.reduce(way, (_sum(kind, numbers) for kind, numbers in found if kind is not bool), first)
        # A thread that holds another kind than it began with has met something better than the first value.
        kind, numbers = min(found, key=lambda each: each[0] is KINDS[CODES[number_type(Static(first))]])
        if numbers.dtype.kind == "c":
            raise OrderMatters(f"{name} is complex", True)
        best = numbers.min() if way in (min, np.minimum) else numbers.max()
        if best == 0 and len(np.unique(np.signbit(numbers[numbers == 0]))) > 1:
            raise OrderMatters(f"{name} meets zeros of both signs", False)
        return kind(best)

    def _of_kind(self, code: int) -> Any:
        chosen, category = self.codes == code, np.dtype(KINDS[code]).kind
        if category in "biu":
            return self.integers[chosen].astype(np.uint64 if category == "u" else np.int64)
        return self.reals[chosen] if category == "c" else self.reals[chosen].real


def start(first: Any, way: Any) -> Any:
    """Return the value with which each thread of a grid begins a total. Only -0.0 adds nothing to every float."""
    if way is not operator.add:
        return first
    return type(first)(complex(-0.0, -0.0) if np.iscomplexobj(first) else -0.0)


def _sum(kind: Any, numbers: Any) -> Any:
    if numbers.dtype.kind in "iu":
        return kind(sum(numbers.tolist()))
    return kind(numbers.sum(initial=start(numbers.dtype.type(0), operator.add)))
