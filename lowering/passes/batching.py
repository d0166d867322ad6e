"""Runs several turns of a small loop behind one test, where LLVM's unrolling would leave a branch after each."""

from __future__ import annotations

from bytewarp.lowering.analysis.loops import Counter, find_counter
from bytewarp.lowering.passes.cursor import clone, conjunction, is_speculable
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.flow import Flow
from bytewarp.tracer.mir.ir import Block, Constant, Edge, Module, Operation, Value
from bytewarp.tracer.types import GLOBAL, LOCAL

_TURNS = 4
_MOST_TURNS = 8
_MOST_OPERATIONS = 320


def batch_loops(module: Module) -> None:
    """Put a faster loop before each that loads with checks, or with a run-time step as a grid-stride loop does.

    It goes on while the next few turns would all run and pass their checks. The original loop then does the rest.
    """
    for function in module.functions.values():
        flow = Flow(function)
        loops = flow.loops()
        definitions = {value: it for it in function.operations() for value in it.results} if loops else {}
        for header, blocks in loops.items():
            inside = set(blocks)
            if any(block in loops or not inside.issuperset(block.successors) for block in blocks[1:]):
                continue
            counter = find_counter(flow, blocks, definitions)
            if counter is None or [source for source, _ in flow.back_edges(header)] != blocks[-1:]:
                continue
            if blocks[-1].terminator.opcode is ops.JUMP and (turns := _choose_turns(blocks, counter)) > 1:
                (entry,) = (edge for source, edge in flow.incoming[header] if source is not blocks[-1])
                function.blocks += _Batch(flow, blocks).build(entry, turns, repeats=turns != counter.turns)


def _choose_turns(blocks: list[Block], counter: Counter) -> int:
    operations = [operation for block in blocks for operation in block.operations[:-1]]
    pointers = {value.type for it in operations if it.opcode.effects for value in it.operands}
    opcodes = {operation.opcode for operation in operations}
    # A local array needs LLVM to unroll the whole loop, so that it can live in registers.
    if GLOBAL not in pointers or LOCAL in pointers or any(opcode.convergent for opcode in opcodes):
        return 1
    if ops.LOAD not in opcodes or not all(map(is_speculable, blocks[0].operations[:-1])):
        return 1
    if opcodes & {ops.SHARED, ops.LOCAL, ops.MATH} or (ops.CHECK not in opcodes and isinstance(counter.step, Constant)):
        return 1
    turns = counter.turns if counter.turns is not None and counter.turns <= _MOST_TURNS else _TURNS
    return turns if turns * len(operations) <= _MOST_OPERATIONS else 1


class _Batch:
    """Copies a loop's turns, and moves each condition that can be computed beforehand into the guard."""

    def __init__(self, flow: Flow, blocks: list[Block]) -> None:
        self._flow, self._loop = flow, blocks
        self._guard = Block([Value(value.type) for value in blocks[0].parameters])
        self._blocks = [Block()]
        self._conditions: list[Value] = []
        self._sources: dict[Value, tuple[Operation, bool] | None] = {}
        """For each value in the copies: its operation, and whether the guard implies all that it may rely on."""
        self._early: dict[Value, Value] = {}
        self._implied = True

    def build(self, entry: Edge, turns: int, repeats: bool) -> list[Block]:
        header, guard = entry.target, self._guard
        arguments: list[Value] | None = guard.parameters
        for _ in range(turns):
            arguments = self._copy_turn(arguments) if arguments else None
        if arguments is None:
            return []
        location = header.terminator.location
        ways = Edge(self._blocks[0]), Edge(header, list(guard.parameters))
        passes = conjunction(self._conditions, guard.operations, location)
        guard.operations.append(Operation(ops.BRANCH, [passes], [], {"unroll": False}, location, ways))
        onward = Edge(guard if repeats else header, arguments)
        self._blocks[-1].operations.append(Operation(ops.JUMP, [], [], {}, location, (onward,)))
        header.terminator.attributes["unroll"] = False
        entry.target = guard
        return [guard, *self._blocks]

    def _copy_turn(self, arguments: list[Value]) -> list[Value] | None:
        """Return the next turn's arguments, or None if the guard cannot tell whether this one runs."""
        header, latch = self._loop[0], self._loop[-1]
        copies = dict(zip(header.parameters, arguments, strict=True))
        blocks = {header: self._blocks[-1]}
        for block in self._loop[1:]:
            blocks[block] = Block([Value(value.type) for value in block.parameters])
            copies.update(zip(block.parameters, blocks[block].parameters, strict=True))
            self._sources.update(dict.fromkeys(blocks[block].parameters))
            self._blocks.append(blocks[block])
        for block, copy in blocks.items():
            always = self._flow.dominates(block, latch)
            for operation in (clone(original, copies) for original in block.operations):
                source = (operation, always and self._implied) if is_speculable(operation) else None
                self._sources.update(dict.fromkeys(operation.results, source))
                if operation.opcode is ops.CHECK:
                    if self._test_early(operation.operands[0]):
                        continue
                    self._implied = False
                elif operation.edges and block is header:
                    if not self._test_early(operation.operands[0]):
                        return None
                    operation.opcode, operation.operands, operation.edges = ops.JUMP, [], operation.edges[:1]
                for edge in operation.edges:
                    edge.target = blocks[edge.target]
                copy.operations.append(operation)
        return blocks[latch].operations.pop().edges[0].arguments

    def _test_early(self, condition: Value) -> bool:
        if (early := self._compute_early(condition)) is not None:
            self._conditions.append(early)
        return early is not None

    def _compute_early(self, value: Value) -> Value | None:
        if value in self._early or value not in self._sources:
            return self._early.get(value, value)
        if (source := self._sources[value]) is None or any(
            self._compute_early(it) is None for it in source[0].operands
        ):
            self._sources[value] = None
            return None
        self._guard.operations.append(copy := clone(source[0], self._early))
        if not source[1]:
            copy.attributes.pop("exact", None)
        return self._early[value]
