"""Requests to the launcher: facts that a variant has compiled in, and extra parameters that each launch supplies.

All of it is plain data. A *position* counts the kernel's parameters, as `Module.parameters` and `Compiled.slots` do.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

ParameterValues = Sequence[int | None]
"""What one launch passes for each parameter of its arguments: an address, an extent, a stride or an integer. It is
None for any other parameter, and where the value is unknown. The sequence may end early."""

GRADIENT_ALIGNMENT = 16
_LEAST, _GREATEST = -(2**63), 2**64 - 1


class Fact(NamedTuple):
    """A condition of a variant: the parameter at `position` lies from `low` to `high`, and `& mask` gives `bits`."""

    position: int
    low: int = _LEAST
    high: int = _GREATEST
    mask: int = 0
    bits: int = 0
    if_unknown: bool = False
    """Whether it holds for an `argument_type`, which has no value."""
    origin: int | None = None
    """The position of a parameter that is subtracted first."""

    def holds(self, values: ParameterValues) -> bool:
        value, origin = _value_at(values, self.position), 0 if self.origin is None else _value_at(values, self.origin)
        if value is None or origin is None:
            return self.if_unknown
        value = value if self.origin is None else value - origin
        return self.low <= value <= self.high and value & self.mask == self.bits


class Question(NamedTuple):
    """What the compiler asks about one parameter.

    "value" is answered by the value if that is from 0 to `limit`, "alignment" by the greatest power of two up to
    `limit` that divides it, and "at_least" by whether it reaches `limit`. So is "large", but no for an `argument_type`.
    "within" is answered by whether it is at most the parameter whose position is `limit`.
    """

    kind: Literal["value", "alignment", "at_least", "large", "within"]
    position: int
    limit: int

    def answer(self, values: ParameterValues) -> tuple[int | None, Fact | None]:
        """Return the answer for one launch, and the fact that holds in exactly the launches with the same answer."""
        kind, position, limit = self
        value = _value_at(values, position)
        if kind == "large" and position < len(values) and (value is None or value < limit):
            return False, Fact(position, high=limit - 1, if_unknown=True)
        if value is None:
            return None, None
        if kind == "within":
            if (bound := _value_at(values, limit)) is None:
                return None, None
            return value <= bound, Fact(position, high=0, origin=limit) if value <= bound else Fact(
                position, 1, origin=limit
            )
        if kind in ("at_least", "large"):
            return value >= limit, Fact(position, low=limit) if value >= limit else Fact(position, high=limit - 1)
        if kind == "alignment":
            lowest = (value | limit) & -(value | limit)
            mask = min(2 * lowest, limit) - 1
            return lowest, Fact(position, mask=mask, bits=value & mask)
        if 0 <= value <= limit:
            return value, Fact(position, value, value)
        return None, Fact(position, low=limit + 1) if value > 0 else Fact(position, high=-1)


def _value_at(values: ParameterValues, position: int) -> int | None:
    return values[position] if position < len(values) else None


@dataclass(frozen=True)
class TensorMapOf:
    """The descriptor of `TensorMap(array, box, swizzle)`, for the array whose pointer is at the position `array`."""

    array: int
    box: tuple[int, ...]
    swizzle: int | None = None
    axes: tuple[int, ...] | None = None
    """If not None, the map is of `array.transpose(axes)`."""


@dataclass(frozen=True)
class Scratch:
    """The address of global memory that only this launch uses: `size` bytes, times each of the `factors`.

    A factor is the position of an integer parameter, where a negative value counts as 0, or else "blocks" or
    "threads", for their number in the whole grid.
    """

    size: int
    factors: tuple[int | Literal["blocks", "threads"], ...] = ()
    zeroed: bool = False
    name: str = ""
    """Lets the caller of the launch find it, to read what the kernel left there."""


@dataclass(frozen=True)
class GradientOf:
    """The address of a C-ordered array of `dtype`, shaped like the array whose pointer is at the position `array`.

    The caller of the launch provides it, at `GRADIENT_ALIGNMENT`. If it is written, it overlaps no other array.
    """

    array: int
    dtype: str
    axes: tuple[int, ...] = ()
    reach: tuple[int, ...] = ()
    """If given, the kernel writes the first `reach[n]` positions along each axis `n`, times the number of blocks along
    the launch's axis `axes[n]` unless that is -1. An array that this covers need not be zeroed."""
    gathers: bool = False
    """Each element is summed by the thread at its position, so the kernel is wrong for a launch with too few."""


@dataclass(frozen=True)
class Coarsening:
    """The number of blocks along `axis` that the user launched.

    Given it, each of the kernel's blocks can do the work of `factor` of the user's, which pays from `min_threads` on.
    """

    axis: int
    factor: int
    min_threads: int


@dataclass(frozen=True)
class CapturedArray:
    """The address of a device array that is no argument. `number` is its place in `Reads.captured`."""

    number: int


Extra = TensorMapOf | Scratch | GradientOf | Coarsening | CapturedArray
"""A parameter that the launcher supplies. Each takes one slot, after those of the arguments."""

_EXTRAS: dict[str, type[Extra]] = {
    cls.__name__: cls for cls in (TensorMapOf, Scratch, GradientOf, Coarsening, CapturedArray)
}


def extra_to_json(extra: Extra) -> list[Any]:
    return [type(extra).__name__, *vars(extra).values()]


def extra_from_json(data: list[Any]) -> Extra:
    fields: list[Any] = [tuple(item) if isinstance(item, list) else item for item in data[1:]]
    return _EXTRAS[data[0]](*fields)


@dataclass
class Requests:
    """What one compilation has asked of the launcher so far."""

    values: ParameterValues = ()
    """Those of the launch that is being compiled. Without them, every question is declined."""
    questions: list[Question] = field(default_factory=list)
    extras: list[Extra] = field(default_factory=list)

    def ask(self, question: Question) -> int | None:
        """Return the answer, which becomes a condition of the variant, or None if the request is declined."""
        if question not in self.questions:
            self.questions.append(question)
        return question.answer(self.values)[0]

    @property
    def facts(self) -> tuple[Fact, ...]:
        return tuple(fact for question in self.questions if (fact := question.answer(self.values)[1]) is not None)
