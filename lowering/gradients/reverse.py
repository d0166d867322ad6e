"""The reverse sweep: a mirror image of each block, which the thread passes in the opposite order."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

from bytewarp.lowering.analysis.accesses import Access, access_of
from bytewarp.lowering.gradients import collectives, rules
from bytewarp.lowering.gradients.activity import Activity
from bytewarp.lowering.gradients.batches import MirroredLoop
from bytewarp.lowering.gradients.code import Code, Variable
from bytewarp.lowering.gradients.primals import Primals
from bytewarp.lowering.gradients.shadows import Primal, Shadows
from bytewarp.lowering.gradients.structure import Loop, Structure, TripCount
from bytewarp.lowering.gradients.tape import Tape, Tapes
from bytewarp.lowering.gradients.totals import accumulator
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Block, Constant, Function, Operation, Value
from bytewarp.tracer.types import I32, I64, Type

_ONE = Constant(I64, 1)


class Adjoints:
    """The gradients of SSA values. Within a block they are values too, and between blocks they are variables."""

    def __init__(self, accumulator: Callable[[Type], Variable]) -> None:
        self._accumulator = accumulator
        self._variables: dict[Value, Variable] = {}
        self._pending: dict[Value, Value] = {}

    def add(self, code: Code, value: Value, gradient: Value) -> None:
        self._pending[value] = code.add(self._pending[value], gradient) if value in self._pending else gradient

    def take(self, code: Code, value: Value, is_local: bool = False) -> Value:
        """Return a value's whole gradient, and start afresh for the iteration before."""
        if not (is_local and value in self._pending):
            variable = self._variable(value)
            self.add(code, value, code.get(variable))
            code.set(variable, variable.initial)
        return self._pending.pop(value)

    def end_block(self, code: Code) -> None:
        for value, gradient in self._pending.items():
            code.set(self._variable(value), code.add(code.get(self._variable(value)), gradient))
        self._pending.clear()

    def _variable(self, value: Value) -> Variable:
        return self._variables.setdefault(value, self._accumulator(value.type))


class _LoopTotal(NamedTuple):
    """The gradient of an element that each iteration loads again. It is summed in a register, and added once."""

    access: Access
    element: int
    place: Variable
    sum: Variable


class ReverseSweep:
    """Builds the mirror images. `attach` then makes each `return` of the function lead into them."""

    def __init__(
        self, function: Function, activity: Activity, shadows: Shadows, tapes: Tapes, seeds: Mapping[int, Value] = {}
    ) -> None:
        """`seeds` has the gradients of the function's results, by their positions."""
        self._function, self._activity, self.shadows, self._tapes, self._seeds = (
            function,
            activity,
            shadows,
            tapes,
            seeds,
        )
        self._is_kernel = function is activity.functions[0]
        self._structure = structure = Structure(function)
        self._primals = Primals(function, structure, activity, self._may_repeat)
        self.adjoints = Adjoints(self._accumulator)
        self._crossing = {
            value
            for block in structure.flow.blocks
            for it in block.operations
            for value in (*it.operands, *(argument for edge in it.edges for argument in edge.arguments))
            if structure.homes.get(value) is not block
        }
        self._idle = [loop for loop in structure.loops.values() if all(map(self._is_idle, loop.blocks))]
        """The loops that have no mirror image, outer ones first."""
        self._counts = {loop: structure.trip_count(header) for header, loop in structure.loops.items()}
        skipped = {block for loop in self._idle for block in loop.blocks}
        blocks = [it for it in structure.flow.blocks if it.terminator.opcode is not ops.EXIT and it not in skipped]
        self._mirrors = {block: Code(Block(), block.terminator.location) for block in blocks}
        self.end = Code(Block(), blocks[0].terminator.location)
        """Follows the mirror image of the entry block."""
        self._totals: dict[Block, list[_LoopTotal]] = collections.defaultdict(list)
        """By the loops' preheaders."""
        self.simple_loops: list[MirroredLoop] = []
        """The mirror images of the loops that have none inside them, and write no array that they read."""
        self._starts = {block: code.block for block, code in self._mirrors.items()}
        self._onward = {block: self._reverse(block) for block in blocks}

    def attach(self) -> None:
        structure, saved = self._structure, self._primals.saved
        counted = [loop for loop, count in self._counts.items() if count is None and loop not in self._idle]
        counters, latches = {it.preheader: it for it in counted}, {it.latch: it for it in counted}
        start = Code(Block(), self.end.location)
        taped: dict[Block, list[tuple[Value, Variable]]] = {}
        for block in (it for it in self._mirrors if it in structure.innermost):
            taped[block] = [*saved[block].items()]
            if block in counters:  # Threads agree on a loop's count if they do on its header's parameters.
                taped[block].append((next(iter(block.successors[0].parameters), _ONE), counters[block].iteration))
        tape = Tape(self._tapes, start) if any(taped.values()) else None
        structure.flow.blocks[0].operations[:0] = start.block.operations
        for block, mirror in self._mirrors.items():
            last = block.operations.pop()
            code = Code(block, last.location)
            if tape:
                for _, variable in taped.get(block, ()):
                    self._push(tape, code, code.get(variable))
                for value, variable in reversed(taped.get(block, ())):
                    mirror.set(variable, self._pop(tape, mirror, variable.type, value))
            mirror.jump(self._add_totals(block, self._onward[block]))
            for value, variable in saved[block].items():
                code.set(variable, value)
            if block in counters:
                code.set(counters[block].iteration, Constant(I64, 0))
            if block in latches:
                code.set(latches[block].iteration, code.emit(ops.ADD, code.get(latches[block].iteration), _ONE))
            if last.opcode is not ops.RETURN:
                block.operations.append(last)
            elif tape:
                full = tape.give_up(code, self._function.result_types)
                code.branch(self._has_room(tape, code), self._starts[block], full)
            else:
                code.jump(self._starts[block])

    # What a sweep over tiles does otherwise.

    def _accumulator(self, type: Type) -> Variable:
        return accumulator(type)

    def _may_repeat(self, operation: Operation, reader: Block) -> bool:
        return True

    def _push(self, tape: Tape, code: Code, value: Value) -> None:
        tape.push(code, value)

    def _pop(self, tape: Tape, code: Code, type: Type, like: Value) -> Value:
        """`like` is a value of the forward sweep on which threads agree only if they do on this one."""
        return tape.pop(code, type)

    def _has_room(self, tape: Tape, code: Code) -> Value:
        return tape.has_room(code)

    def _new_choice(self, join: Block) -> Value:
        join.parameters.append(choice := Value(I32))
        self._structure.homes[choice] = join
        return choice

    # Mirror images.

    def _is_idle(self, block: Block) -> bool:
        """Say whether a block's mirror image would do nothing."""
        values = [*block.parameters, *(value for it in block.operations for value in it.results)]
        pointers = (
            it.result if it.opcode is ops.LOCAL else access_of(it) and it.operands[0] for it in block.operations
        )
        has_barrier = any(map(collectives.is_mirrored, block.operations))
        return (
            self._activity.active.isdisjoint(values)
            and self.shadows.twins.keys().isdisjoint(pointers)
            and not has_barrier
        )

    def _is_simple(self, loop: Loop) -> bool:
        accesses = [access for block in loop.blocks for it in block.operations if (access := access_of(it))]
        regions = [(self._activity.region(it.operation.operands[0]), it.writes) for it in accesses]
        is_innermost = all(self._structure.innermost[it] is loop for it in loop.blocks if it in self._mirrors)
        return is_innermost and not any((region, False) in regions for region, writes in regions if writes)

    def _reverse(self, block: Block) -> Block:
        """Fill a block's mirror image, and return the block that then finds the way by which the thread had come."""
        code, active, last = self._mirrors[block], self._activity.active, block.terminator
        primal = functools.partial(self._primals.fetch, code, block, {})
        if last.opcode is ops.JUMP:
            edge = last.edges[0]
            if (loop := self._structure.loops.get(edge.target)) and loop.latch is block:
                code.set(loop.iteration, code.emit(ops.SUBTRACT, code.get(loop.iteration), _ONE))
            pairs = [pair for pair in zip(edge.target.parameters, edge.arguments, strict=True) if pair[0] in active]
            gradients = [self.adjoints.take(code, parameter) for parameter, _ in pairs]
            for (_, argument), gradient in zip(pairs, gradients, strict=True):
                self._add(code, argument, gradient)
        for at, seed in self._seeds.items() if last.opcode is ops.RETURN else ():
            self._add(code, last.operands[at], seed)
        for operation in reversed(block.operations[:-1]):
            code.location = operation.location
            self._reverse_operation(code, block, operation, primal)
        self.adjoints.end_block(code)
        self.shadows.end_block(code)
        return self._way_back(block, primal)

    def _add(self, code: Code, value: Value, gradient: Value) -> None:
        if value in self._activity.active:
            self.adjoints.add(code, value, gradient)

    def _take(self, code: Code, value: Value) -> Value:
        return self.adjoints.take(code, value, value not in self._crossing)

    def _reverse_operation(self, code: Code, block: Block, operation: Operation, primal: Primal) -> None:
        active, operands = self._activity.active, operation.operands
        if collectives.is_mirrored(operation):
            collectives.mirror(code, operation, primal)
        elif access := access_of(operation):
            if operands[0] in self.shadows.twins:
                self._reverse_access(code, block, access, primal)
        elif operation.opcode is ops.LOCAL:
            if operation.result in self.shadows.twins and (block in self._structure.innermost or not self._is_kernel):
                self.shadows.clear(code, operation)
        elif not active.isdisjoint(operation.results):
            gradient = self._take(code, operation.result)
            if operation.opcode is collectives.SHUFFLED:
                self._add(code, operands[0], collectives.unshuffle(code, operation, gradient, primal))
                return
            for at in rules.carriers(operation):
                if operands[at] in active:
                    self._add(code, operands[at], rules.pull_back(code, operation, at, gradient, primal))

    def _reverse_access(self, code: Code, block: Block, access: Access, primal: Primal) -> None:
        operation, shadows, active = access.operation, self.shadows, self._activity.active
        twin = shadows.twins[operation.operands[0]]
        for index, value in enumerate(operation.operands[1:] if access.writes else operation.results):
            if access.writes and (value in active or (shadows.clears(access) and value.type.is_float)):
                gradient = shadows.take(code, access, primal(twin), index)
                is_negated = operation.opcode.name == "atomic_sub"
                self._add(code, value, code.emit(ops.NEGATE, gradient) if is_negated else gradient)
            elif value not in active or shadows.accumulate(code, access, index, gradient := self._take(code, value)):
                continue
            elif loop := self._loop_with_fixed_address(block, operation):
                total = _LoopTotal(access, index, Variable(twin.type), accumulator(value.type))
                code.set(total.place, primal(twin))
                code.set(total.sum, code.add(code.get(total.sum), gradient))
                self._totals[loop.preheader].append(total)
            else:
                shadows.add(code, access, primal(twin), index, gradient)

    def _loop_with_fixed_address(self, block: Block, load: Operation) -> Loop | None:
        """Return the outermost loop in which a load always reads one element, which nothing writes."""
        if self._activity.is_constant_load(load):
            for loop in self._structure.loops.values():
                if block in loop.blocks and self._structure.is_invariant(load.operands[0], loop):
                    return loop
        return None

    def _add_totals(self, block: Block, onward: Block) -> Block:
        """Return what adds the totals of the loop that a block enters, and then goes `onward`."""
        for access, index, place, total in self._totals[block]:
            test, code = (Code(Block(), access.operation.location) for _ in range(2))
            # The total of a load that never ran is zero, and has no address.
            test.branch(test.emit(ops.EQUAL, test.get(total), total.initial), onward, code.block)
            self.shadows.add(code, access, code.get(place), index, code.get(total))
            self.shadows.end_block(code)
            code.set(total, total.initial)
            code.jump(onward)
            onward = test.block
        return onward

    def _way_back(self, block: Block, primal: Primal) -> Block:
        structure, code = self._structure, Code(Block(), block.terminator.location)
        incoming = structure.flow.incoming[block]
        if not incoming:
            return self.end.block
        if loop := structure.loops.get(block):
            goes_on = code.emit(ops.NOT_EQUAL, code.get(loop.iteration), Constant(I64, 0))
            code.branch(goes_on, self._starts[loop.latch], self._starts[loop.preheader])
            self.simple_loops += [MirroredLoop(code.block, loop.iteration)] * self._is_simple(loop)
            return code.block
        source = incoming[0][0]
        if idle := next((it for it in self._idle if source in it.blocks), None):
            return self._starts[idle.preheader]
        if (loop := structure.loops.get(source)) and block not in loop.blocks and (count := self._counts[loop]):
            known: dict[Value, Value] = {}
            first, stop, step = (self._primals.fetch(code, source, known, it) for it in count[:3])
            code.set(loop.iteration, TripCount(first, stop, step, count.rises).emit(code))
            code.jump(self._starts[source])
            return code.block
        if decide := self._by_conditions(block, [source for source, _ in incoming]):
            return decide()
        # The block is told which edge was taken, and saves that as it would any value.
        taken = self._new_choice(block)
        onward = self._starts[incoming[0][0]]
        for number, (source, edge) in enumerate(incoming):
            edge.arguments.append(Constant(I32, number))
            if number:
                code = Code(Block(), code.location)
                code.branch(code.emit(ops.EQUAL, primal(taken), edge.arguments[-1]), self._starts[source], onward)
                onward = code.block
        return onward

    def _by_conditions(self, join: Block, sources: list[Block]) -> Callable[[], Block] | None:
        """Return what builds the choice among a join's sources from the branches before it, if those decide it."""
        if len(sources) == 1:
            return lambda: self._starts[sources[0]]
        flow, fork = self._structure.flow, sources[0]
        while not all(flow.dominates(fork, source) for source in sources):
            fork = flow.parent[fork]
        sides = [[source for source in sources if flow.dominates(it, source)] for it in fork.successors]
        if len(sides) != 2 or sum(map(len, sides)) != len(sources) or not self._structure.encloses(fork, join):
            return None
        if_true, if_false = (self._by_conditions(join, side) for side in sides)
        if not (if_true and if_false):
            return None

        def build() -> Block:
            code = Code(Block(), fork.terminator.location)
            code.branch(self._primals.fetch(code, fork, {}, fork.terminator.operands[0]), if_true(), if_false())
            return code.block

        return build
