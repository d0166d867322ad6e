"""Runs several iterations of a small loop behind one test, where LLVM's unrolling would leave a branch after each."""

from __future__ import annotations

from bytewarp.lowering.analysis.loops import Counter, find_counter
from bytewarp.lowering.passes.branches import choose_edge
from bytewarp.lowering.passes.cursor import clone, clone_blocks, conjunction, is_speculable
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.flow import Flow, reverse_postorder
from bytewarp.tracer.mir.ir import Block, Constant, Edge, Module, Opcode, Operation, Value
from bytewarp.tracer.types import GLOBAL, LOCAL

_BATCH = 4
MAX_BATCH = 8
"""A loop of up to so many iterations is one batch."""
_MAX_OPERATIONS = 320
_MAX_UNROLLED_OPERATIONS = 1024
_NEVER_COPIED = frozenset({ops.SHARED, ops.LOCAL})


def batch_loops(module: Module) -> None:
    """Put a faster loop before each that loads with checks, or with a run-time step as a grid-stride loop does.

    It goes on while the next few iterations would all run and pass their checks. The original loop then does the rest.
    A short loop over a local array is unrolled instead, as LLVM would do later, so that its checks can be merged.
    """
    for function in module.functions.values():
        flow = Flow(function)
        loops = flow.loops()
        definitions = {value: it for it in function.operations() for value in it.results} if loops else {}
        for header, blocks in loops.items():
            inside = set(blocks)
            if header.terminator.attributes.get("unroll") is False:
                continue
            if any(block in loops or not inside.issuperset(block.successors) for block in blocks[1:]):
                continue
            counter = find_counter(flow, blocks, definitions)
            if counter is None or [source for source, _ in flow.back_edges(header)] != blocks[-1:]:
                continue
            if blocks[-1].terminator.opcode is not ops.JUMP:
                continue
            (entry,) = (edge for source, edge in flow.incoming[header] if source is not blocks[-1])
            operations = [operation for block in blocks for operation in block.operations[:-1]]
            pointers = {value.type for it in operations if it.opcode.effects for value in it.operands}
            opcodes = {operation.opcode for operation in operations}
            if GLOBAL not in pointers or any(opcode.convergent for opcode in opcodes) or opcodes & _NEVER_COPIED:
                continue
            if LOCAL in pointers:  # It can live in registers only if no copy of the loop is left rolled.
                if ops.CHECK in opcodes and 0 < (counter.turns or 0) * len(operations) <= _MAX_UNROLLED_OPERATIONS:
                    function.blocks += _unroll(blocks, entry, counter.turns or 0)
            elif (size := _choose_batch(header, counter, opcodes)) > 1 and size * len(operations) <= _MAX_OPERATIONS:
                function.blocks += _Batch(flow, blocks).build(entry, size, repeats=size != counter.turns)
        function.blocks = reverse_postorder(function) if loops else function.blocks


def _choose_batch(header: Block, counter: Counter, opcodes: set[Opcode]) -> int:
    if ops.LOAD not in opcodes or ops.MATH in opcodes or not all(map(is_speculable, header.operations[:-1])):
        return 1
    if ops.CHECK not in opcodes and isinstance(counter.step, Constant):
        return 1
    return counter.turns if counter.turns is not None and counter.turns <= MAX_BATCH else _BATCH


def _copy_iteration(loop: list[Block], arguments: list[Value]) -> list[Block]:
    """Return a loop's blocks for one iteration. The first has no parameters, and the last jumps to the header."""
    blocks = clone_blocks(loop, dict(zip(loop[0].parameters, arguments, strict=True)))
    blocks[0].parameters = []
    blocks[-1].terminator.edges[0].target = loop[0]
    return blocks


def _unroll(loop: list[Block], entry: Edge, trip_count: int) -> list[Block]:
    """Put every iteration before the header, which then leaves at once."""
    blocks: list[Block] = []
    for _ in range(trip_count):
        iteration = _copy_iteration(loop, entry.arguments)
        choose_edge(iteration[0].terminator, True)
        entry.target, entry.arguments = iteration[0], []
        (entry,) = iteration[-1].terminator.edges
        blocks += iteration
    choose_edge(loop[0].terminator, False)
    return blocks


class _Batch:
    """Copies a loop's iterations, and moves each condition that can be computed beforehand into the guard."""

    def __init__(self, flow: Flow, blocks: list[Block]) -> None:
        self._flow, self._loop = flow, blocks
        self._guard = Block([Value(value.type) for value in blocks[0].parameters])
        self._blocks: list[Block] = []
        self._conditions: list[Value] = []
        self._sources: dict[Value, tuple[Operation, bool] | None] = {}
        """For each value in the copies: its operation, and whether the guard implies all that it may rely on."""
        self._early: dict[Value, Value] = {}
        self._implied = True

    def build(self, entry: Edge, size: int, repeats: bool) -> list[Block]:
        header, guard = entry.target, self._guard
        onward = into_batch = Edge(header, list(guard.parameters))
        for _ in range(size):
            iteration = _copy_iteration(self._loop, onward.arguments)
            if not self._move_conditions(iteration):
                return []
            onward.target, onward.arguments = iteration[0], []
            (onward,) = iteration[-1].terminator.edges
            self._blocks += iteration
        onward.target = guard if repeats else header
        location, ways = header.terminator.location, (into_batch, Edge(header, list(guard.parameters)))
        passes = conjunction(self._conditions, guard.operations, location)
        guard.operations.append(Operation(ops.BRANCH, [passes], [], {"unroll": False}, location, ways))
        header.terminator.attributes["unroll"] = False
        entry.target = guard
        return [guard, *self._blocks]

    def _move_conditions(self, iteration: list[Block]) -> bool:
        """Return False if the guard cannot tell whether the iteration runs."""
        for block, copy in zip(self._loop, iteration, strict=True):
            always = self._flow.dominates(block, self._loop[-1])
            self._sources.update(dict.fromkeys(copy.parameters))
            operations, copy.operations = copy.operations, []
            for operation in operations:
                source = (operation, always and self._implied) if is_speculable(operation) else None
                self._sources.update(dict.fromkeys(operation.results, source))
                if operation.opcode is ops.CHECK:
                    if self._test_early(operation.operands[0]):
                        continue
                    self._implied = False
                elif operation.edges and copy is iteration[0]:
                    if not self._test_early(operation.operands[0]):
                        return False
                    choose_edge(operation, True)
                copy.operations.append(operation)
        return True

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
