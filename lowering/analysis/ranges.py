"""Range analysis: bounds on each integer, from its definition, the guards and checks before it, and its loop.

One walk down the dominator tree finds them. At a loop's header the walk guesses each parameter's range, and at the back
edge it tests the guess. A wrong guess is widened and the walk repeated, so the last walk is a proof by induction.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from bytewarp.lowering.analysis.facts import Interval, plus
from bytewarp.lowering.analysis.integers import LIMITS, Integers, hull, within
from bytewarp.lowering.analysis.loops import unclamped
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.flow import Flow
from bytewarp.tracer.mir.ir import Block, Constant, Edge, Function, Module, Operation, Value
from bytewarp.tracer.types import BOOL

_UNREACHED, _STEP = 3**38, 1 << 10
"""A small counter that grows by at most `_STEP` a turn would need years to get this far.

It is not a round number, so that a bound near it marks such a counter, and not a mask or a clamp in the program.
"""
_NEAR = 1 << 20
_CEILINGS = ((1 << 32) - 1, _UNREACHED)
_FLOORS = (0, -(1 << 31), -_UNREACHED)
_PATIENCE = 6
"""After this many walks, a wrong guess is given up at once."""
_CONDITIONAL = (ops.CHECK, ops.ASSUME, ops.BRANCH)


def _slack(start: int, bound: int) -> int:
    """Return how far one turn may pass the guessed bound of a counter that starts at `start` or below.

    Only a counter that starts small, or where another such counter stands, never gets there.
    """
    is_counter = start <= _UNREACHED // 2 or start >= _UNREACHED - _NEAR
    return _STEP if is_counter and _UNREACHED <= bound <= _UNREACHED + _NEAR else 0


class Ranges:
    """The result for one function. Code that can never run is left out of the tables.

    `given` bounds some of the function's parameters. `twins` has, for some, others that may stand in as a limit.
    """

    def __init__(
        self,
        function: Function,
        module: Module,
        given: Mapping[Value, Interval] | None = None,
        twins: Mapping[Value, Sequence[Value]] | None = None,
    ) -> None:
        self.flow = Flow(function)
        self.intervals: dict[Value, Interval] = {}
        """The bounds of each integer, where it is defined."""
        self.operands: dict[Operation, list[Interval]] = {}
        """The bounds of a check's or a 64-bit operation's integer operands, where it uses them."""
        self.equal: dict[Value, Value] = {}
        """Results that equal a constant or an operand."""
        self.decided: dict[Operation, bool] = {}
        """The checks, assumptions and branches whose condition is known."""
        self.covered: dict[Operation, tuple[Value, Value]] = {}
        """The checks that hold if one parameter, a twin, is at most another."""
        self._twins = twins or {}
        facts = module.parameters if function is module.kernel else ()
        nonnegative = (value for value, fact in zip(function.parameters, facts, strict=False) if fact.nonnegative)
        self._given = {value: (0, value.type.maximum) for value in nonnegative} | dict(given or {})
        self._definitions = {value: operation for operation in function.operations() for value in operation.results}
        self._widened: dict[Value, Interval] = {}
        self._rising: set[Value] = set()
        """Parameters that were wrongly guessed never to exceed their first value."""
        self._walks = 0
        while not self._walk():
            self._walks += 1

    @property
    def reached(self) -> Collection[Block]:
        """The blocks that may run."""
        return self._marks.keys()

    def _walk(self) -> bool:
        self.intervals, self.operands, self.equal, self.decided, self.covered = {}, {}, {}, {}, {}
        self._known = known = Integers()
        self._arriving: dict[Block, list[Interval | None]] = {self.flow.blocks[0]: []}
        self._guesses: dict[Value, Interval] = {}
        self._allowed: dict[Value, Interval] = {}
        self._falling: set[Value] = set()
        self._proved = True
        self._marks: dict[Block, int] = {}
        for block in self.flow.preorder:
            parent, incoming = self.flow.parent[block], self.flow.incoming[block]
            if incoming and parent not in self._marks:
                continue
            back = self.flow.back_edges(block)
            irreducible = any(not self.flow.dominates(block, source) for source, _ in back)
            if block not in self._arriving and not irreducible:
                continue
            known.facts.undo(self._marks.get(parent, 0))
            forward = [pair for pair in incoming if self.flow.rank[pair[0]] < self.flow.rank[block]]
            if len(forward) == 1 and not irreducible:
                self._assume_edge(*forward[0])
            self._enter(block, [edge for _, edge in forward], [edge for _, edge in back], irreducible)
            for operation in block.operations:
                self._visit(operation)
            self._marks[block] = known.facts.mark()
            self._leave(block)
        for block, arrived in self._arriving.items():
            self.intervals.update(
                (value, interval)
                for value, interval in zip(block.parameters, arrived, strict=False)
                if interval and value in self._guesses and within(interval, self._guesses[value])
            )
        return self._proved

    def _assume_edge(self, source: Block, edge: Edge) -> None:
        if (last := source.terminator).opcode is ops.BRANCH:
            self._known.assume(last.operands[0], edge is last.edges[0])

    def _enter(self, block: Block, forward: Sequence[Edge], back: Sequence[Edge], irreducible: bool) -> None:
        known = self._known
        for position, value in enumerate(block.parameters):
            if value.type not in LIMITS:
                continue
            interval = self._arriving[block][position] if forward and not irreducible else None
            interval = self._given.get(value, interval)
            if interval is None or not back:
                known.unknown(value, interval)
            else:
                step = self._step(value, back[0].arguments[position])
                guess = self._guesses[value] = self._guess(value, interval, step)
                self._allowed[value] = (
                    guess[0] - _slack(-interval[0], -guess[0]),
                    guess[1] + _slack(interval[1], guess[1]),
                )
                form = known.unknown(value, guess)
                if step < 0 and len(forward) == 1 and value not in self._rising:
                    self._falling.add(value)
                    known.facts.learn(plus(form, known.form(forward[0].arguments[position]), -1), 0)
            self.intervals[value] = known.interval(value)

    def _step(self, value: Value, following: Value) -> int:
        """Return the likely sign of a loop parameter's change."""
        definition = self._definitions.get(following)
        if definition is None or definition.opcode not in (ops.ADD, ops.SUBTRACT):
            return 0
        if all(unclamped(operand, self._definitions) is not value for operand in definition.operands):
            return 0
        negative = any(isinstance(operand, Constant) and operand.value < 0 for operand in definition.operands)
        return -1 if negative != (definition.opcode is ops.SUBTRACT) else 1

    def _guess(self, value: Value, first: Interval, step: int) -> Interval:
        low, high = hull(first, self._widened.get(value, first))
        if step > 0:
            high = max(high, _CEILINGS[0])
        else:
            low = min(low, _FLOORS[step < 0])
        least, most = LIMITS[value.type]
        return max(low, least), min(high, most)

    def _visit(self, operation: Operation) -> None:
        known, opcode, results = self._known, operation.opcode, operation.results
        if opcode in _CONDITIONAL:
            if len(operation.operands) > 1:
                self.operands[operation] = [known.interval(it) for it in operation.operands if it.type in LIMITS]
            if (truth := known.decide(operation.operands[0])) is not None:
                self.decided[operation] = truth
            elif opcode is not ops.BRANCH:
                if opcode is ops.CHECK and self._twins:
                    self._find_cover(operation)
                known.assume(operation.operands[0], True)
            return
        if len(results) != 1:
            for result in results:
                if result.type in LIMITS:
                    known.unknown(result)
            return
        result = results[0]
        if operation.operands and (last := operation.operands[-1].type) in LIMITS and last.bits == 64:
            self.operands[operation] = [known.interval(it) for it in operation.operands if it.type in LIMITS]
        if result.type in LIMITS:
            same = known.define(operation)
            low, high = self.intervals[result] = known.interval(result)
            if same is not None or (low == high and not opcode.effects and not opcode.convergent):
                self.equal[result] = Constant(result.type, low) if same is None else same
        elif result.type is BOOL:
            known.define(operation)
            if (truth := known.decide(result, 1)) is not None:
                self.equal[result] = Constant(BOOL, truth)

    def _find_cover(self, check: Operation) -> None:
        comparison = self._definitions.get(check.operands[0])
        if comparison is None or comparison.opcode is not ops.LESS:
            return
        index, limit = comparison.operands
        while (made := self._definitions.get(limit)) and made.opcode is ops.CONVERT and made.operands[0].type in LIMITS:
            limit = made.operands[0]
        if limit in self._twins and self._known.form(limit) == self._known.compared(comparison.operands[1]):
            for twin in self._twins[limit]:
                if self._known.facts.at_most(plus(self._known.compared(index), self._known.form(twin), -1), -1):
                    self.covered[check] = twin, limit
                    return

    def _leave(self, block: Block) -> None:
        known, last = self._known, block.terminator
        for edge in [last.edges[not self.decided[last]]] if last in self.decided else last.edges:
            mark = known.facts.mark()
            if edge.arguments:
                self._assume_edge(block, edge)
            sent = [known.interval(value) if value.type in LIMITS else None for value in edge.arguments]
            for value, argument, interval in zip(edge.target.parameters, edge.arguments, sent, strict=True):
                if interval and value in self._guesses:
                    self._test(value, argument, interval)
            before = self._arriving.get(edge.target, sent)
            self._arriving[edge.target] = [a and b and hull(a, b) for a, b in zip(before, sent, strict=True)]
            known.facts.undo(mark)

    def _test(self, value: Value, argument: Value, interval: Interval) -> None:
        """Check that a back edge keeps a parameter within the guess, and widen the next guess if not."""
        known = self._known
        if value in self._falling and not known.facts.at_most(plus(known.form(argument), known.form(value), -1), 0):
            self._rising.add(value)
            self._proved = False
        (low, high), (least, most) = self._guesses[value], LIMITS[value.type]
        if within(interval, self._allowed[value]):
            return
        self._proved = False
        if self._walks >= _PATIENCE:
            low, high = least, most
        if interval[0] < low:
            low = next((floor for floor in _FLOORS if floor <= interval[0]), least)
        if interval[1] > high:
            ceilings = (*self._wrap_points(value), *([interval[1]] * (value not in self._widened)), *_CEILINGS)
            high = next((ceiling for ceiling in ceilings if ceiling >= interval[1]), most)
        self._widened[value] = low, high

    def _wrap_points(self, value: Value) -> list[int]:
        """Return the last value of a counter that is reset by `if counter + 1 == size`."""
        points = []
        for operation in self._definitions.values():
            if operation.opcode in (ops.EQUAL, ops.NOT_EQUAL) and isinstance(size := operation.operands[1], Constant):
                if self._step(value, operation.operands[0]) > 0:
                    points.append(size.value - 1)
        return sorted(points)
