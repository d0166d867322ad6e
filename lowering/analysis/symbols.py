"""Describes the integers of two threads of one block to the solver. Wrap-around is modelled exactly."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Iterator

from bytewarp.lowering.analysis.accesses import Origins, is_ours, made_in
from bytewarp.lowering.analysis.facts import Interval, Linear, plus
from bytewarp.lowering.analysis.integers import LIMITS, within
from bytewarp.lowering.analysis.ranges import Ranges
from bytewarp.lowering.analysis.solver import All, Either, Formula, at_most, constant, equal, less, scaled, unequal
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.flow import Flow
from bytewarp.tracer.mir.ir import Block, Constant, Module, Operation, Value
from bytewarp.tracer.types import BOOL

BlockShape = tuple[int | None, ...]
"""The extent along x, y and z, where it is known."""

SAME_IN_A_BLOCK = frozenset("block_idx block_dim grid_dim global_size dynamic_shared dynamic_shared_bytes".split())
_ARITHMETIC = {ops.ADD: operator.add, ops.SUBTRACT: operator.sub, ops.MULTIPLY: operator.mul}
_ZERO, _ONE = constant(0), constant(1)
_DEEPEST = 60
_MAX_CHECKS = 8


class Subject:
    """The kernel under study, and what is known of it whatever the thread."""

    def __init__(self, module: Module) -> None:
        self.origins = Origins(module)
        self._module = module
        self.flow = Flow(module.kernel)
        self.loops = self.flow.loops()
        self.homes = {value: block for block in self.flow.blocks for value in block.parameters}
        self.homes.update((it, block) for block in self.flow.blocks for op in block.operations for it in op.results)

    @functools.cached_property
    def ranges(self) -> Ranges:
        return Ranges(self._module.kernel, self._module)

    def interval(self, value: Value) -> Interval:
        if isinstance(value, Constant):
            return value.value, value.value
        return self.ranges.intervals.get(value, LIMITS[value.type])

    def may_wrap(self, operation: Operation) -> bool:
        """Say whether a sum, a difference or a product may not fit its type."""
        left, right = self.ranges.operands.get(operation) or map(self.interval, operation.operands)
        corners = [_ARITHMETIC[operation.opcode](a, b) for a in left for b in right]
        return not within((min(corners), max(corners)), LIMITS[operation.result.type])

    def _dominators(self, block: Block) -> Iterator[Block]:
        yield block
        while block is not (block := self.flow.parent[block]):
            yield block

    def branches(self, block: Block) -> Iterator[tuple[Value, bool]]:
        """Yield the outcome of each branch that a thread must have taken on its way to a block."""
        flow = self.flow
        for above in self._dominators(block):
            incoming = [(source, edge) for source, edge in flow.incoming[above] if not flow.dominates(above, source)]
            if len(incoming) == 1 and (last := incoming[0][0].terminator).opcode is ops.BRANCH:
                yield last.operands[0], incoming[0][1] is last.edges[0]

    def checks(self, block: Block, operation: Operation) -> Iterator[tuple[Value, bool]]:
        """Yield the nearest checks and assertions that a thread has passed on its way to an operation."""
        earlier = (
            it
            for above in self._dominators(block)
            for it in reversed(above.operations[: above.operations.index(operation) if above is block else None])
        )
        for check in itertools.islice((it for it in earlier if it.opcode is ops.CHECK), _MAX_CHECKS):
            yield check.operands[0], True


class Pair:
    """The unknowns of two threads. Equal keys name one unknown, so what both compute alike is known to be equal."""

    def __init__(self, subject: Subject, shape: BlockShape) -> None:
        self.subject, self.shape = subject, shape
        self.facts: list[Formula] = []
        self._atoms: dict[Hashable, Linear] = {}
        self._products: list[tuple[Linear, Linear, Linear]] = []
        self._xors: list[tuple[Linear, Linear, Linear]] = []

    def atom(self, key: Hashable, facts: Callable[[Linear], list[Formula]] = lambda _: []) -> Linear:
        if key not in self._atoms:
            self._atoms[key] = ((len(self._atoms), 1),), 0
            self.facts += facts(self._atoms[key])
        return self._atoms[key]

    def extent(self, axis: int) -> Linear:
        known = self.shape[axis]
        return constant(known) if known else self.atom(("extent", axis), lambda it: [between(it, (1, 1024))])

    def product(self, left: Linear, right: Linear) -> Linear:
        """Name a product. Those with a common factor are known to be equal, or else at least that factor apart."""
        if not (left[0] and right[0]):
            return scaled(left, right[1]) if left[0] else scaled(right, left[1])

        def facts(result: Linear) -> list[Formula]:
            found: list[Formula] = []
            for factor, count in ((left, right), (right, left)):
                for other_factor, other_count, other in self._products:
                    if other_factor == factor:
                        same = All([equal(count, other_count), equal(result, other)])
                        below = All([less(count, other_count), at_most(plus(result, factor), other)])
                        above = All([less(other_count, count), at_most(plus(other, factor), result)])
                        found.append(Either([less(factor, _ZERO), same, below, above]))
            self._products += [(left, right, result), (right, left, result)]
            return found

        return self.atom(("product", *sorted((left, right))), facts)

    def xor(self, left: Linear, right: Linear) -> Linear:
        """Name an exclusive or. With one operand fixed, it pairs numbers off: two pairs are the same or disjoint."""

        def facts(result: Linear) -> list[Formula]:
            found: list[Formula] = []
            for mask, own in ((left, right), (right, left)):
                for other_mask, *other in self._xors:
                    if other_mask == mask:
                        same = [All([equal(own, a), equal(result, b)]) for a, b in (other, other[::-1])]
                        found.append(Either([*same, All([unequal(a, b) for a in (own, result) for b in other])]))
            self._xors += [(left, right, result), (right, left, result)]
            return found

        return self.atom(("xor", *sorted((left, right))), facts)

    def divide(self, dividend: Linear, divisor: Linear) -> tuple[Linear, Linear]:
        """Return the floor of a quotient, and the remainder. The divisor is positive."""

        def remainder(quotient: Linear) -> Linear:
            return plus(dividend, self.product(quotient, divisor), -1)

        key = "quotient", dividend, divisor
        quotient = self.atom(key, lambda it: [at_most(_ZERO, remainder(it)), less(remainder(it), divisor)])
        return quotient, remainder(quotient)


class Thread:
    """One of a pair. `instance(value, home)` is a key that both give only if they hold the same, or else None.

    Values are those last computed when the thread stands at some point that they dominate. Each operand of such a
    value is then the one that it was computed from, and what the range analysis found for it is true.
    """

    def __init__(self, pair: Pair, instance: Callable[[Value | None, Block], Hashable]) -> None:
        self._pair, self._subject, self._instance = pair, pair.subject, instance
        self._forms: dict[Value, Linear] = {}
        self._depth = 0
        self.position = [self._coordinate(axis) for axis in range(3)]

    def _coordinate(self, axis: int) -> Linear:
        extent = self._pair.extent(axis)
        return (
            _ZERO if extent == _ONE else self._pair.atom((self, axis), lambda x: [at_most(_ZERO, x), less(x, extent)])
        )

    def rank(self) -> Linear:
        pair, (x, y, z) = self._pair, self.position
        rank = plus(pair.product(plus(pair.product(z, pair.extent(1)), y), pair.extent(0)), x)
        pair.facts.append(between(rank, (0, 1023)))
        return rank

    def warp(self) -> Linear:
        return self._pair.divide(self.rank(), constant(32))[0]

    def differs_from(self, other: Thread) -> Formula:
        return Either([unequal(a, b) for a, b in zip(self.position, other.position, strict=True) if a != b])

    def form(self, value: Value) -> Linear:
        """Return an integer or an address as a sum of unknowns."""
        if isinstance(value, Constant):
            return constant(int(value.value))
        if value not in self._forms:
            self._depth += 1
            found = self._expand(value) if self._depth < _DEEPEST else None
            self._depth -= 1
            self._forms[value] = found or self._unknown(value)
        return self._forms[value]

    def _unknown(self, value: Value) -> Linear:
        form = self._pair.atom((value, self._instance(value, self._subject.homes[value]) or self))
        if not value.type.is_pointer:
            self._pair.facts.append(between(form, (0, 1) if value.type is BOOL else self._subject.interval(value)))
        return form

    def _expand(self, value: Value) -> Linear | None:
        subject, pair = self._subject, self._pair
        if value.type is BOOL:
            return None
        if (same := subject.ranges.equal.get(value)) is not None:
            return self.form(same)
        if (made := subject.origins.definitions.get(value)) is None:
            return self._counter(value)
        name, operands = made.opcode.name, made.operands
        axis: int = made.attributes.get("axis", 0)
        if not is_ours(made):
            return None
        if name == "thread_idx":
            return self.position[axis]
        if name == "block_dim":
            return pair.extent(axis)
        if name in SAME_IN_A_BLOCK or name == "shared":
            return pair.atom(value if name == "shared" else (name, axis))
        if name == "global_id":
            return plus(pair.atom((name, axis), lambda start: [at_most(_ZERO, start)]), self.position[axis])
        if name == "warp_lane":
            return plus(self.rank(), self.warp(), -32)
        if name == "claim" or is_warp_index(made):
            return self.form(operands[0])
        if made.opcode is ops.OFFSET:
            return plus(self.form(operands[0]), self.form(operands[1]), made.attributes["scale"])
        if made.opcode is ops.SELECT and value.type in LIMITS:
            cases = [(self.holds(operands[0], truth), self.form(operands[2 - truth])) for truth in (True, False)]
            return self._one_of(value, cases)
        if value.type not in LIMITS or not operands or any(operand.type not in LIMITS for operand in operands):
            return None
        if made.opcode in (ops.CONVERT, ops.BITCAST):
            fits = within(subject.interval(operands[0]), LIMITS[value.type])
            return self.form(operands[0]) if fits else self._wrapped(value, self.form(operands[0]))
        return self._binary(made, value, *operands) if len(operands) == 2 else None

    def _binary(self, made: Operation, value: Value, left: Value, right: Value) -> Linear | None:
        opcode, pair, interval = made.opcode, self._pair, self._subject.interval
        if opcode in _ARITHMETIC:
            a, b = self.form(left), self.form(right)
            exact = pair.product(a, b) if opcode is ops.MULTIPLY else plus(a, b, 1 if opcode is ops.ADD else -1)
            return self._wrapped(value, exact) if self._subject.may_wrap(made) else exact
        if opcode in (ops.MINIMUM, ops.MAXIMUM):
            a, b = self.form(left), self.form(right)
            low, high = (a, b) if opcode is ops.MINIMUM else (b, a)
            return self._one_of(value, [(at_most(a, b), low), (less(b, a), high)])
        if opcode in (ops.DIVIDE, ops.REMAINDER) and interval(left)[0] >= 0 and interval(right)[0] > 0:
            return pair.divide(self.form(left), self.form(right))[opcode is ops.REMAINDER]
        if opcode is ops.XOR:
            result = pair.xor(self.form(left), self.form(right))
            pair.facts.append(between(result, interval(value)))
            return result
        if not isinstance(right, Constant):
            return None
        number = right.value
        if opcode is ops.SHIFT_LEFT and 0 <= number < value.type.bits:
            return self._wrapped(value, scaled(self.form(left), 1 << number))
        if opcode is ops.SHIFT_RIGHT and 0 <= number < value.type.bits:
            return pair.divide(self.form(left), constant(1 << number))[0]
        if opcode is ops.AND and number >= 0 and not number & number + 1:
            if number == 1023:
                self.rank()  # It is most likely the rank that is masked, and that is known to be small.
            return pair.divide(self.form(left), constant(number + 1))[1]
        return None

    def _wrapped(self, value: Value, exact: Linear) -> Linear:
        type = value.type
        form = plus(exact, self._pair.atom(("wraps", exact, type)), -(1 << type.bits))
        self._pair.facts.append(between(form, self._subject.interval(value)))
        return form

    def _one_of(self, value: Value, cases: list[tuple[Formula, Linear]]) -> Linear:
        form = self._unknown(value)
        self._pair.facts.append(Either([All([condition, equal(form, result)]) for condition, result in cases]))
        return form

    def _counter(self, value: Value) -> Linear | None:
        """Describe a loop's parameter that gains the same step each turn as `first + turns * step`."""
        subject = self._subject
        header = subject.homes[value]
        body, incoming = subject.loops.get(header, []), subject.flow.incoming[header]
        if not body or len(incoming) != 2 or value.type not in LIMITS:
            return None
        (outside, entry), (inside, back) = incoming
        if outside in body or not subject.flow.dominates(header, inside):
            return None
        first, following = (edge.arguments[header.parameters.index(value)] for edge in (entry, back))
        made = subject.origins.definitions.get(following)
        if made is None or made.opcode is not ops.ADD or made.operands[0] is not value or subject.may_wrap(made):
            return None
        step = read = made.operands[1]
        if subject.origins.kind(step) == "convert":
            read = subject.origins.definitions[step].operands[0]
        if subject.homes.get(step) in body and subject.origins.kind(read) != "block_dim":
            return None
        turns = self._pair.atom((header, self._instance(None, header) or self), lambda it: [at_most(_ZERO, it)])
        form = plus(self.form(first), self._pair.product(turns, self.form(step)))
        self._pair.facts.append(between(form, subject.interval(value)))
        return form

    def holds(self, condition: Value, truth: bool, depth: int = 8) -> Formula:
        """Return what follows from a bool's value."""
        made = self._subject.origins.definitions.get(condition)
        if made is not None and depth:
            opcode, operands = made.opcode, made.operands
            if opcode in (ops.AND, ops.OR):
                join = All if (opcode is ops.AND) == truth else Either
                return join([self.holds(operand, truth, depth - 1) for operand in operands])
            if opcode is ops.XOR and isinstance(operands[1], Constant):
                return self.holds(operands[0], truth != operands[1].value, depth - 1)
            if opcode in ops.COMPARISONS and operands[0].type in LIMITS:
                a, b = map(self.form, operands)
                if opcode in (ops.EQUAL, ops.NOT_EQUAL):
                    return equal(a, b) if (opcode is ops.EQUAL) == truth else unequal(a, b)
                compare = less if (opcode is ops.LESS) == truth else at_most
                return compare(a, b) if truth else compare(b, a)
        return equal(self.form(condition), constant(truth))


def is_warp_index(operation: Operation) -> bool:
    """Recognise the shuffle in `warp.index`, which gives each lane what it had already."""
    from bytewarp.lowering.intrinsics.collectives import warp  # Slow to import.

    return operation.opcode.name == "warp_shuffle" and made_in(operation, warp.__file__, "index")


def between(form: Linear, interval: Interval) -> Formula:
    return All([at_most(constant(interval[0]), form), at_most(form, constant(interval[1]))])
