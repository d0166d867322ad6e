"""The reverse sweep: a mirror image of each block, which the thread passes in the opposite order."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable
from typing import NamedTuple

from bytewarp.lowering.gradients import collectives, rules
from bytewarp.lowering.gradients.activity import Activity
from bytewarp.lowering.gradients.code import Code, Variable
from bytewarp.lowering.gradients.primals import Primals
from bytewarp.lowering.gradients.shadows import Shadows
from bytewarp.lowering.gradients.structure import Loop, Structure
from bytewarp.lowering.gradients.tape import Tape
from bytewarp.lowering.safety.accesses import Access, access_of
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Block, Constant, Module, Operation, Value
from bytewarp.tracer.types import I32, I64

_ONE = Constant(I64, 1)


class Adjoints:
    """The gradients of SSA values. Within a block they are values too, and between blocks they are variables."""

    def __init__(self) -> None:
        self._variables: dict[Value, Variable] = {}
        self._pending: dict[Value, Value] = {}

    def add(self, code: Code, value: Value, gradient: Value) -> None:
        self._pending[value] = (
            code.emit(ops.ADD, self._pending[value], gradient) if value in self._pending else gradient
        )

    def take(self, code: Code, value: Value, is_local: bool = False) -> Value:
        """Return a value's whole gradient, and start afresh for the iteration before."""
        if not (is_local and value in self._pending):
            variable = self._variable(value)
            self.add(code, value, code.get(variable))
            code.set(variable, variable.initial)
        return self._pending.pop(value)

    def end_block(self, code: Code) -> None:
        for value, gradient in self._pending.items():
            code.set(self._variable(value), code.emit(ops.ADD, code.get(self._variable(value)), gradient))
        self._pending.clear()

    def _variable(self, value: Value) -> Variable:
        type = rules.gradient_type(value.type)
        return self._variables.setdefault(value, Variable(type, Constant(type, -0.0)))  # Adding -0.0 folds away.


class _LoopTotal(NamedTuple):
    """The gradient of an element that each iteration loads again. It is summed in a register, and added once."""

    access: Access
    element: int
    place: Variable
    sum: Variable


class ReverseSweep:
    """Builds the mirror images. `attach` then makes each `return` of the kernel lead into them."""

    def __init__(self, module: Module, activity: Activity, shadows: Shadows) -> None:
        self._module, self._activity, self._shadows = module, activity, shadows
        self._structure = structure = Structure(module.kernel)
        self._primals = Primals(structure, activity)
        self.adjoints = Adjoints()
        self._crossing = {
            value
            for block in structure.flow.blocks
            for it in block.operations
            for value in (*it.operands, *(argument for edge in it.edges for argument in edge.arguments))
            if structure.homes.get(value) is not block
        }
        blocks = [block for block in structure.flow.blocks if block.terminator.opcode is not ops.EXIT]
        self._mirrors = {block: Code(Block(), block.terminator.location) for block in blocks}
        self.end = Code(Block(), blocks[0].terminator.location)
        """Follows the mirror image of the entry block."""
        self._totals: dict[Block, list[_LoopTotal]] = collections.defaultdict(list)
        """By the loops' preheaders."""
        self._onward = {block: self._reverse(block) for block in blocks}

    def attach(self, tape_slots: int) -> None:
        structure, saved = self._structure, self._primals.saved
        counters = {loop.preheader: loop.iteration for loop in structure.loops.values()}
        latches = {loop.latch: loop.iteration for loop in structure.loops.values()}
        start = Code(Block(), self.end.location)
        taped = {
            block: [*saved[block].values(), *([counters[block]] if block in counters else [])]
            for block in structure.innermost
        }
        tape = Tape(self._module, start, tape_slots) if any(taped.values()) else None
        structure.flow.blocks[0].operations[:0] = start.block.operations
        for block, mirror in self._mirrors.items():
            last = block.operations.pop()
            code = Code(block, last.location)
            if tape:
                for variable in taped.get(block, ()):
                    tape.push(code, variable)
                for variable in reversed(taped.get(block, ())):
                    tape.pop(mirror, variable)
            mirror.jump(self._add_totals(block, self._onward[block]))
            for value, variable in saved[block].items():
                code.set(variable, value)
            if block in counters:
                code.set(counters[block], Constant(I64, 0))
            if block in latches:
                code.set(latches[block], code.emit(ops.ADD, code.get(latches[block]), _ONE))
            if last.opcode is not ops.RETURN:
                block.operations.append(last)
            elif tape:
                tape.enter_unless_full(code, mirror.block)
            else:
                code.jump(mirror.block)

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
        for operation in reversed(block.operations[:-1]):
            code.location = operation.location
            self._reverse_operation(code, block, operation, primal)
        self.adjoints.end_block(code)
        return self._way_back(block, primal)

    def _add(self, code: Code, value: Value, gradient: Value) -> None:
        if value in self._activity.active:
            self.adjoints.add(code, value, gradient)

    def _take(self, code: Code, value: Value) -> Value:
        return self.adjoints.take(code, value, value not in self._crossing)

    def _reverse_operation(
        self, code: Code, block: Block, operation: Operation, primal: Callable[[Value], Value]
    ) -> None:
        active, operands = self._activity.active, operation.operands
        if collectives.is_mirrored(operation):
            collectives.mirror(code, operation, primal)
        elif access := access_of(operation):
            if operands[0] in self._shadows.twins:
                self._reverse_access(code, block, access, primal)
        elif operation.opcode is ops.LOCAL:
            if operation.result in self._shadows.twins and block in self._structure.innermost:
                self._shadows.clear(code, operation)
        elif not active.isdisjoint(operation.results):
            gradient = self._take(code, operation.result)
            if operation.opcode is collectives.SHUFFLED:
                self._add(code, operands[0], collectives.unshuffle(code, operation, gradient, primal))
                return
            for at in rules.carriers(operation):
                if operands[at] in active:
                    self._add(code, operands[at], rules.pull_back(code, operation, at, gradient, primal))

    def _reverse_access(self, code: Code, block: Block, access: Access, primal: Callable[[Value], Value]) -> None:
        operation, shadows, active = access.operation, self._shadows, self._activity.active
        twin, name = shadows.twins[operation.operands[0]], operation.opcode.name
        is_once = shadows.is_only_access(access) and block not in self._structure.innermost
        overwrites = access.writes and name not in ("atomic_add", "atomic_sub") and not is_once
        for index, value in enumerate(operation.operands[1:] if access.writes else operation.results):
            if overwrites:
                if value.type.is_float:
                    self._add(code, value, shadows.take(code, access, primal(twin), index))
            elif value in active and access.writes:
                gradient = shadows.read(code, access, primal(twin), index)
                self._add(code, value, code.emit(ops.NEGATE, gradient) if name == "atomic_sub" else gradient)
            elif value in active and (loop := self._loop_with_fixed_address(block, operation)):
                total = _LoopTotal(access, index, Variable(twin.type), Variable(rules.gradient_type(value.type)))
                code.set(total.place, primal(twin))
                code.set(total.sum, code.emit(ops.ADD, code.get(total.sum), self._take(code, value)))
                self._totals[loop.preheader].append(total)
            elif value in active:
                shadows.add(code, access, primal(twin), index, self._take(code, value))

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
            self._shadows.add(code, access, code.get(place), index, code.get(total))
            code.set(total, total.initial)
            code.jump(onward)
            onward = test.block
        return onward

    def _way_back(self, block: Block, primal: Callable[[Value], Value]) -> Block:
        structure, code = self._structure, Code(Block(), block.terminator.location)
        incoming = structure.flow.incoming[block]
        if not incoming:
            return self.end.block
        if loop := structure.loops.get(block):
            is_first = code.emit(ops.EQUAL, code.get(loop.iteration), Constant(I64, 0))
            code.branch(is_first, self._mirrors[loop.preheader].block, self._mirrors[loop.latch].block)
            return code.block
        if decide := self._by_conditions(block, [source for source, _ in incoming]):
            return decide()
        # The block is told which edge was taken, and saves that as it would any value.
        block.parameters.append(taken := Value(I32))
        structure.homes[taken] = block
        onward = self._mirrors[incoming[0][0]].block
        for number, (source, edge) in enumerate(incoming):
            edge.arguments.append(Constant(I32, number))
            if number:
                code = Code(Block(), code.location)
                code.branch(
                    code.emit(ops.EQUAL, primal(taken), edge.arguments[-1]), self._mirrors[source].block, onward
                )
                onward = code.block
        return onward

    def _by_conditions(self, join: Block, sources: list[Block]) -> Callable[[], Block] | None:
        """Return what builds the choice among a join's sources from the branches before it, if those decide it."""
        if len(sources) == 1:
            return lambda: self._mirrors[sources[0]].block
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
