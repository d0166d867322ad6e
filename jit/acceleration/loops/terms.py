"""The symbolic values, loop bounds and array accesses on which dependence analysis works."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Term(NamedTuple):
    """A symbolic value. Equal terms are equal values, within one iteration.

    "number" (value, repr), "input" (number), "extent" (input, axis), "counter" (LoopInfo), "opaque" (token),
    "tuple" (*items), "object" (Path, value), "array" (input, *indices), "element" (epoch, input, *indices),
    "reduction" (register), "improves" (register, min or max, candidate), "stale" (register), "each" (item),
    "range" (start, stop, step, assume_parallel), "call" (function, *arguments), or an operator's name. A reduction's
    term is stale once its variable is assigned again. An object's path comes first, so that no comparison reaches it.
    """

    kind: str
    parts: tuple[Any, ...] = ()


def opaque() -> Term:
    return Term("opaque", (object(),))


def number(value: Any) -> Term:
    return Term("number", (value, repr(value)))


@dataclass(eq=False)
class LoopInfo:
    """One loop of a nest."""

    parent: LoopInfo | None
    bounds: tuple[Term, ...] | None = None
    """A range's start, stop and step."""
    assume_parallel: bool = False
    ordered: bool = False
    """The loop carries a variable from one iteration to the next, or can end early."""
    iterate: tuple[int, int] | None = None
    """The block and place of the step that makes its iterator, if that is in the outlined function itself."""
    children: list[LoopInfo] = field(default_factory=list)

    def is_within(self, other: LoopInfo) -> bool:
        return self is other or (self.parent is not None and self.parent.is_within(other))


class ArrayAccess(NamedTuple):
    array: int
    indices: tuple[Term, ...]
    writes: bool
    loop: LoopInfo
