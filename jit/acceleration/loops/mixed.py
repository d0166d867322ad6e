"""A variable that holds numbers of different types on different paths, and keeps the type of each as Python does."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.tracer import types
from bytewarp.tracer.context import Context, Unreachable
from bytewarp.tracer.interpret import paths
from bytewarp.tracer.interpret.tracer import Tracer
from bytewarp.tracer.semantics.rules import Rules
from bytewarp.tracer.values.abstract import (
    WEAK_INT,
    WEAK_TYPES,
    Abstract,
    Aggregate,
    Complex,
    NumberType,
    Scalar,
    Static,
    Tuple,
    number_type,
)

KINDS: tuple[Any, ...] = (*WEAK_TYPES, *dict.fromkeys(np.dtype(code).type for code in "?bBhHiIlLefdFD"))
"""The classes of numbers. A kind's code is its place here."""
_NUMBER_TYPES: list[Any] = [WEAK_TYPES.get(kind) or NumberType.of_dtype(np.dtype(kind)) for kind in KINDS]
CODES: dict[Any, int] = {number: code for code, number in enumerate(_NUMBER_TYPES)}
_MOST_CASES = 64


class Mixed(Aggregate):
    """The code of the kind that it holds now, and then a slot for each dtype. The tag lists the codes that it may hold.

    A Python number shares its slot with the NumPy number of the same bits.
    """

    __slots__ = ()

    def case(self, code: int) -> Abstract:
        """Return the number, where it is known to be of this kind."""
        return _with_weakness(self.items[1 + _slots(self.tag).index(_slot(code))], _NUMBER_TYPES[code].weak)


def _slot(code: int) -> int:
    return CODES[_NUMBER_TYPES[code]._replace(weak=False)]


def _slots(codes: Sequence[int]) -> list[int]:
    return sorted(set(map(_slot, codes)))


def _with_weakness(value: Abstract, weak: bool) -> Abstract:
    if isinstance(value, Scalar):
        return Scalar(value.ssa, weak)
    if isinstance(value, Complex):
        return Complex(_with_weakness(part, weak) for part in value.items)
    assert isinstance(value, Static)
    typed = np.asarray(value.value)[()]
    return Static(typed.item() if weak else typed)


def _as_mixed(value: Abstract) -> Mixed | None:
    if isinstance(value, Mixed):
        return value
    number = number_type(value)
    if number not in CODES:
        return None
    if number == WEAK_INT and isinstance(value, Static) and not types.I64.minimum <= value.value <= types.I64.maximum:
        return None
    return Mixed((Static(CODES[number]), _with_weakness(value, False)), (CODES[number],))


class _Rules(Rules):
    name = "accelerate"
    types_own_code = False

    def unite(self, sides: Sequence[Any], merge: Callable[[Sequence[Any]], Abstract]) -> Abstract | None:
        found = [None if side is None else _as_mixed(side) for side in sides]
        codes = tuple(sorted({code for side in found if side for code in side.tag}))
        if len(codes) < 2 or found.count(None) > sides.count(None):
            return None
        held = [dict(zip(_slots(side.tag), side.items[1:], strict=True)) if side else {} for side in found]
        slots = [merge([each.get(slot) for each in held]) for slot in _slots(codes)]
        return Mixed((merge([side and side.items[0] for side in found]), *slots), codes)

    def join(self, values: Sequence[Abstract]) -> NumberType | None:
        return super().join(values) if len(set(map(number_type, values))) == 1 else None


RULES = _Rules()


def _mixed_in(values: Sequence[Abstract]) -> Iterator[Mixed]:
    for value in values:
        if isinstance(value, Mixed):
            yield value
        elif isinstance(value, Tuple):
            yield from _mixed_in(value.items)


def _replaced(values: Sequence[Abstract], old: Abstract, new: Abstract) -> list[Abstract]:
    return [
        new if value is old else Tuple(_replaced(value.items, old, new)) if isinstance(value, Tuple) else value
        for value in values
    ]


def by_cases(context: Context, values: Sequence[Abstract], work: Callable[..., Abstract]) -> Abstract:
    """Trace `work(*values)` once for each kind that the mixed numbers among the values may hold."""
    found = list(dict.fromkeys(_mixed_in(values)))
    if not found:
        return work(*values)
    if math.prod(len(each.tag) for each in found) > _MOST_CASES:
        raise CompileError("these numbers may have too many types")
    assert isinstance(context, Tracer)
    mixed, frame, ends = found[0], context.frame, []
    for code in mixed.tag:
        otherwise = context.block
        if code != mixed.tag[-1]:
            chosen = frame.fork(context.truth(context.operate("eq", mixed.items[0], code)))
            otherwise, context.block = context.block, chosen
        with contextlib.suppress(Unreachable):
            result = by_cases(context, _replaced(values, mixed, mixed.case(code)), work)
            ends.append(paths.Path(context.block, {"result": result}, {}, {}, context.location))
        context.block = otherwise
    if not ends:
        raise Unreachable
    heap = context.heap
    joined = paths.join(context, frame.function, ends)
    context.block, context.heap = joined.block, heap
    return joined.registers["result"]
