"""Chooses the nests of loops to version, and copies them."""

from __future__ import annotations

from typing import NamedTuple

from bytewarp.lowering.analysis.loops import Counter, find_counter
from bytewarp.lowering.passes.batching import MAX_BATCH
from bytewarp.lowering.passes.branches import choose_edge
from bytewarp.lowering.passes.code import Code
from bytewarp.lowering.passes.cursor import clone_blocks, is_speculable
from bytewarp.lowering.passes.versioning.indices import Index, Indices, Test
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.flow import Flow, reverse_postorder
from bytewarp.tracer.mir.ir import Block, Constant, Edge, Function, Operation
from bytewarp.tracer.types import BOOL, GLOBAL, LOCAL

_MAX_OPERATIONS = 256


class _Loop(NamedTuple):
    """Its blocks are in order, the header first. It has a counter if that goes up by a constant step."""

    blocks: list[Block]
    counter: Counter | None


def version_nests(function: Function, flow: Flow, bodies: dict[Block, list[Block]]) -> None:
    """Version each outermost loop that loses most of its checks so, and all that a loop within it would lose."""
    definitions = {value: it for it in function.operations() for value in it.results}
    loops = {}
    for header, blocks in bodies.items():
        counter = find_counter(flow, blocks, definitions)
        is_steady = counter and isinstance(counter.step, Constant) and counter.step.value > 0
        loops[header] = _Loop(blocks, counter if is_steady else None)
    nests = {header: _Nest(flow, loops, header) for header, loop in loops.items() if _may_copy(loop)}
    # Coarsening leaves such a loop for the few threads at ragged ends.
    done = {it for header, body in bodies.items() if header.terminator.attributes.get("unroll") is False for it in body}
    for header, nest in nests.items():
        inner = (nests[block] for block in nest.blocks[1:] if block in nests)
        if header not in done and nest.pays and all(it.hoisted.keys() <= nest.hoisted.keys() for it in inner):
            nest.version()
            done.update(nest.blocks)
    function.blocks = reverse_postorder(function)


def _may_copy(loop: _Loop) -> bool:
    """A copy ends by entering the original's header, which must therefore have no effects.

    A local array can live in registers only if no copy of its loop is left rolled.
    """
    header, *body = loop.blocks
    if loop.counter is None or sum(len(block.operations) for block in loop.blocks) > _MAX_OPERATIONS:
        return False
    operations, inside = [it for block in body for it in block.operations], set(loop.blocks)
    pointers = {value.type for it in operations if it.opcode.effects for value in it.operands}
    return (
        GLOBAL in pointers
        and LOCAL not in pointers
        and all(map(is_speculable, header.operations[:-1]))
        and all(inside.issuperset(block.successors) for block in body)
        and not any(it.opcode.convergent or it.opcode in (ops.SHARED, ops.LOCAL) for it in operations)
    )


class _Nest:
    """A loop with those inside it, and the checks that can be tested before it."""

    def __init__(self, flow: Flow, loops: dict[Block, _Loop], header: Block) -> None:
        self._flow, self.blocks = flow, loops[header].blocks
        self._loops = [loops[block] for block in self.blocks if block in loops]
        definitions = {value: it for block in self.blocks for it in block.operations for value in it.results}
        varying = {value for block in self.blocks for value in block.parameters}
        for value, operation in definitions.items():
            if not is_speculable(operation) or not varying.isdisjoint(operation.operands):
                varying.add(value)
        self._indices = Indices(definitions, varying)
        self.hoisted: dict[Operation, Index | None] = {}
        """With None for a check whose condition never changes."""
        self._is_exact = True
        """The test fails only where a check would, or where a loop is empty."""
        kept = 0
        for block in self.blocks:
            around = [loop for loop in self._loops if block in loop.blocks[1:]]
            counters = {it.value: it for _, it in around if it and varying.isdisjoint((it.first, it.stop))}
            for check in (it for it in block.operations if it.opcode is ops.CHECK):
                condition, index = check.operands[0], None
                if condition in varying and (index := self._indices.describe(condition, counters)) is None:
                    kept += 1
                else:
                    self.hoisted[check] = index
                    self._is_exact &= (index is None or index.is_tight) and self._always_runs(block, around)
        counter = loops[header].counter
        is_one_batch = len(self._loops) == 1 and counter and 0 < (counter.turns or 0) <= MAX_BATCH
        self.pays = len(self.hoisted) >= max(2 * kept, 1) and not is_one_batch

    def _always_runs(self, block: Block, around: list[_Loop]) -> bool:
        """Say whether every iteration of the loops around a block reaches it."""
        for loop in reversed(around):
            latches, inside = self._flow.back_edges(loop.blocks[0]), set(loop.blocks)
            if not all(self._flow.dominates(block, latch) for latch, _ in latches):
                return False
            if not all(inside.issuperset(it.successors) for it in loop.blocks[1:]):
                return False
            block = loop.blocks[0]
        return True

    def version(self) -> None:
        """Put a test and two copies before the header, which then leaves at once with the values that they end on."""
        header = self.blocks[0]
        (entry,) = (edge for source, edge in self._flow.incoming[header] if source not in self.blocks)
        test = Test(Code(Block(), header.terminator.location), self._indices)
        for check, index in self.hoisted.items():
            if index is None:
                test.add_invariant(check.operands[0])
            else:
                test.add_index(index)
        fast, slow = self._copy(), self._copy()
        self._remove_checks(fast)
        for loop in self._loops if self._is_exact else ():
            slow[loop.blocks[0]].terminator.attributes["unroll"] = False
        ways = (Edge(copy[header], list(entry.arguments)) for copy in (fast, slow))
        test.code.end(ops.BRANCH, *ways, condition=test.code.all(test.conditions))
        entry.target, entry.arguments = test.code.block, []
        choose_edge(header.terminator, False)

    def _copy(self) -> dict[Block, Block]:
        copies = clone_blocks(self.blocks, {})
        way_out = copies[0].terminator.edges[1]
        way_out.target, way_out.arguments = self.blocks[0], list(copies[0].parameters)
        return dict(zip(self.blocks, copies, strict=True))

    def _remove_checks(self, copies: dict[Block, Block]) -> None:
        wraps = {wrap for index in self.hoisted.values() if index for wrap in index.wraps}
        for loop in self._loops:  # A header also sees its counter beyond the range that is tested.
            wraps.difference_update(loop.blocks[0].operations)
        for block, copy in copies.items():
            pairs = list(zip(block.operations, copy.operations, strict=True))
            copy.operations = [it for original, it in pairs if original not in self.hoisted]
            for select in (it for original, it in pairs if original in wraps):
                select.operands[0] = Constant(BOOL, False)
