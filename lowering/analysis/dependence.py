"""Dependence analysis: proves that no run of a kernel writes what another uses, if they differ in some parameters.

The caller gives bounds on the other parameters. With the strides as constants an address is linear in the loops'
counters, however the views were cut and whichever arguments overlap.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from bytewarp.lowering.analysis.accesses import Access, access_of
from bytewarp.lowering.analysis.facts import Interval, Linear, plus
from bytewarp.lowering.analysis.integers import LIMITS
from bytewarp.lowering.analysis.loops import unclamped
from bytewarp.lowering.analysis.ranges import Ranges
from bytewarp.lowering.analysis.solver import (
    All,
    Either,
    Formula,
    at_most,
    constant,
    equal,
    is_impossible,
    less,
    unequal,
)
from bytewarp.lowering.analysis.symbols import Pair, Subject, Thread, between
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Block, Constant, Edge, Module, Operation, Value
from bytewarp.tracer.types import BOOL

_REGION_BYTES = 1 << 56
_WIDE = 3


class Address(NamedTuple):
    """Where an array starts. Arrays in different regions do not overlap."""

    region: int
    offset: int


class Gap(NamedTuple):
    """The integer parameter at the position `upper` exceeds that at `lower` by `size`, or else by at least that."""

    lower: int
    upper: int
    size: int
    is_exact: bool

    @classmethod
    def between(cls, lower: int, upper: int, size: int) -> Gap:
        """Describe a difference that is not negative, in one of a few ways."""
        return cls(lower, upper, min(size, _WIDE), size < _WIDE)


def addresses_of(arrays: Mapping[int, tuple[Any, int, int]]) -> dict[int, Any]:
    """Describe arrays, given each one's pointer and range of bytes, in a way that does not depend on where they are."""
    groups: list[list[int]] = []
    end = 0
    for position in sorted(arrays, key=lambda position: arrays[position][1]):
        _, low, high = arrays[position]
        groups += [[]] if low >= end else []
        groups[-1].append(position)
        end = max(end, high)
    found = {at: Address(min(group), arrays[at][0] - arrays[group[0]][1]) for group in groups for at in group}
    return dict(sorted(found.items()))


def find_conflict(
    module: Module, differing: Sequence[int], known: Mapping[int, Interval | Address], gaps: Sequence[Gap] = ()
) -> int | None:
    """Return the position of an array that one run may write where the other uses it, or None if there is none.

    The runs differ in at least one of the parameters at the positions `differing`, and agree in all the others.
    `known` has every pointer parameter, and any of the integers, by position. The module is inlined and simplified,
    and checks its indices.
    """
    parameters = module.kernel.parameters
    subject = _Launch(module, {parameters[position]: it for position, it in known.items()})
    accesses = list(subject.accesses())
    for one, other in itertools.combinations_with_replacement(sorted(accesses, key=lambda it: not it.access.writes), 2):
        if not one.access.writes:
            break
        regions = [{subject.addresses[array].region for array in side.arrays} for side in (one, other)]
        for first in range(len(differing)) if regions[0] & regions[1] else ():
            if not _are_apart(subject, [parameters[at] for at in differing[first:]], gaps, one, other):
                return parameters.index(one.arrays[0])
    return None


class _Use(NamedTuple):
    """An access to one of some arguments."""

    access: Access
    block: Block
    arrays: list[Value]


class _Launch(Subject):
    """A kernel, and what is known of its parameters."""

    def __init__(self, module: Module, known: Mapping[Value, Interval | Address]) -> None:
        super().__init__(module)
        self.addresses = {value: it for value, it in known.items() if isinstance(it, Address)}
        bounds = {value: it for value, it in known.items() if value not in self.addresses}
        self.ranges = Ranges(module.kernel, module, bounds)

    def accesses(self) -> Iterator[_Use]:
        for block in filter(self.ranges.reached.__contains__, self.flow.blocks):
            for access in filter(None, map(access_of, block.operations)):
                if arrays := [it for it in self.origins.of(access.operation.operands[0]) if it in self.addresses]:
                    yield _Use(access, block, arrays)

    def may_wrap(self, operation: Operation) -> bool:
        return not operation.attributes.get("exact") and super().may_wrap(operation)

    def ways_into(self, block: Block) -> list[tuple[Block, Edge]]:
        """Return the edges to a block that can be taken."""
        decided = self.ranges.decided
        return [
            (source, edge)
            for source, edge in self.flow.incoming[block]
            if source in self.ranges.reached
            and (source.terminator not in decided or edge is source.terminator.edges[not decided[source.terminator]])
        ]


def _are_apart(subject: _Launch, differing: Sequence[Value], gaps: Sequence[Gap], *uses: _Use) -> bool:
    """Judge two runs that differ in the first of some parameters, and may in the rest."""
    pair = Pair(subject, (1, 1, 1))
    runs = [_Run(pair, subject, differing) for _ in uses]
    a, b = (run.form(use.access.operation.operands[0]) for run, use in zip(runs, uses, strict=True))
    overlap = All([less(a, plus(b, constant(uses[1].access.size))), less(b, plus(a, constant(uses[0].access.size)))])
    question = [unequal(runs[0].form(differing[0]), runs[1].form(differing[0])), overlap]
    for run, gap in itertools.product(runs, gaps):
        lower, upper = (run.form(subject.flow.blocks[0].parameters[position]) for position in gap[:2])
        question.append((equal if gap.is_exact else at_most)(plus(lower, constant(gap.size)), upper))
    if is_impossible([*question, *pair.facts]):
        return True
    # A triangle's bounds are only in the tests of its loops.
    tests = [run.holds(*test) for run, use in zip(runs, uses, strict=True) for test in subject.branches(use.block)]
    known = [*pair.facts, *tests]
    return is_impossible([*question, *known]) or is_impossible([*question, *_by_axes(plus(a, b, -1)), *known])


def _by_axes(distance: Linear) -> Iterator[Formula]:
    """Yield cases that delinearise a distance: along each axis it is negative, zero or positive.

    They hold of any integers, but the solver would not find that a row and a column of one matrix meet in one element.
    """
    while (stride := max((abs(it) for _, it in distance[0]), default=0)) > 0:
        terms = tuple((atom, whole) for atom, it in distance[0] if (whole := round(it / stride)))
        steps = terms, round(distance[1] / stride)
        yield Either([less(steps, constant(0)), less(constant(0), steps), equal(steps, constant(0))])
        distance = plus(distance, steps, -stride)


class _Run(Thread):
    """One of the two runs. They agree on whatever follows from the parameters that do not differ."""

    def __init__(self, pair: Pair, subject: _Launch, differing: Sequence[Value]) -> None:
        super().__init__(pair, lambda value, _: "both" if value is not None and self._is_common(value) else None)
        self._launch = subject
        self._common = {value: value not in differing for value in subject.flow.blocks[0].parameters}

    def _is_common(self, value: Value) -> bool:
        if value not in self._common:
            made = self._launch.origins.definitions.get(value)
            is_pure = made is not None and not made.opcode.effects and all(map(self._is_common, made.operands))
            self._common[value] = is_pure or isinstance(value, Constant)
        return self._common[value]

    def _expand(self, value: Value) -> Linear | None:
        subject = self._launch
        if (address := subject.addresses.get(value)) is not None:
            return constant(address.region * _REGION_BYTES + address.offset)
        if (same := subject.ranges.equal.get(value)) is not None:
            return self.form(same)
        if value.type in LIMITS and (interval := subject.interval(value))[0] == interval[1]:
            return constant(interval[0])
        made = subject.origins.definitions.get(value)
        if made is None:
            ways = subject.ways_into(home := subject.homes[value])
            if len(ways) == 1:
                return self.form(ways[0][1].arguments[home.parameters.index(value)])
            return self._counter(value)
        if made.opcode in (ops.SELECT, ops.CONVERT) and made.operands[0].type is BOOL:
            if isinstance(truth := subject.ranges.equal.get(made.operands[0]), Constant):
                return self.form(made.operands[2 - truth.value] if made.opcode is ops.SELECT else truth)
        if made.opcode in (ops.ADD, ops.MULTIPLY, ops.OFFSET):  # By now a bounds check may have said more of an index.
            integers = [operand for operand in made.operands if operand.type in LIMITS]
            for operand, bounds in zip(integers, subject.ranges.operands.get(made, ()), strict=False):
                self._pair.facts.append(between(self.form(operand), bounds))
        if made.opcode is ops.MULTIPLY and (stretched := self._broadcast(value, made)) is not None:
            return stretched
        return super()._expand(value)

    def _broadcast(self, value: Value, product: Operation) -> Linear | None:
        """Describe `index * (stride * flag)`, which is how an axis is read that may have to be broadcast."""
        for index, stride in itertools.permutations(product.operands):
            factors = [stride]
            if (made := self._launch.origins.definitions.get(stride)) is not None and made.opcode is ops.MULTIPLY:
                factors = made.operands
            for flag, *rest in itertools.permutations(factors):
                source = self._launch.origins.definitions.get(flag)
                if source is None or source.opcode is not ops.CONVERT or source.operands[0].type is not BOOL:
                    continue
                if source.operands[0] not in self._launch.ranges.equal and product.attributes.get("exact"):
                    whole = self._pair.product(self.form(index), self.form(rest[0]) if rest else constant(1))
                    return self._one_of(value, [(All([]), whole), (All([]), constant(0))])
        return None

    def _counter(self, value: Value) -> Linear | None:
        """Describe a loop's parameter that gains a step which is constant in this launch."""
        subject = self._launch
        header = subject.homes[value]
        ways = subject.ways_into(header)
        if header not in subject.loops or len(ways) != 2 or not subject.flow.dominates(header, ways[1][0]):
            return None
        first, following = (edge.arguments[header.parameters.index(value)] for _, edge in ways)
        made = subject.origins.definitions.get(following)
        if value.type not in LIMITS or made is None or made.opcode is not ops.ADD or subject.may_wrap(made):
            return None
        step, greatest_step = subject.interval(made.operands[1])
        if step != greatest_step or unclamped(made.operands[0], subject.origins.definitions) is not value:
            return None
        form = plus(self.form(first), self._pair.atom((header, self), lambda count: [less(constant(-1), count)]), step)
        self._pair.facts.append(between(form, subject.interval(value)))
        return form
