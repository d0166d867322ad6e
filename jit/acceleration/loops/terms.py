"""What is known of a value in a loop, and of the loops and the accesses to arrays that are made of such values."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Term(NamedTuple):
    """Equal terms are equal values, within one iteration.

    "number" (value, repr), "input" (number), "extent" (input, axis), "counter" (Loop), "opaque" (token),
    "tuple" (*items), "object" (Path, value), "array" (input, *indices), "element" (epoch, input, *indices),
    "total" (register), "beats" (register, min or max, rival), "stale" (register), "range" (start, stop, step, vouched),
    "each" (item), "call" (function, *arguments), or an operator's name. A total is stale once its variable has been
    assigned another. An object's path comes first, so that comparing terms never compares two objects.
    """

    kind: str
    parts: tuple[Any, ...] = ()


def opaque() -> Term:
    return Term("opaque", (object(),))


def number(value: Any) -> Term:
    return Term("number", (value, repr(value)))


@dataclass(eq=False)
class Loop:
    parent: Loop | None
    bounds: tuple[Term, ...] | None = None
    """A range's start, stop and step."""
    vouched: bool = False
    ordered: bool = False
    """It hands a variable from one iteration to the next, or can end early."""
    iterate: tuple[int, int] | None = None
    """The block and place of the step that makes its iterator, if that is in the outlined function itself."""
    children: list[Loop] = field(default_factory=list)

    def is_within(self, other: Loop) -> bool:
        return self is other or (self.parent is not None and self.parent.is_within(other))


class Access(NamedTuple):
    array: int
    indices: tuple[Term, ...]
    writes: bool
    loop: Loop
