"""Finds the values and the blocks on which the threads of a block, or of a warp, may disagree."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable

from bytewarp.lowering.analysis.accesses import access_of, is_ours, is_tile_operation
from bytewarp.lowering.analysis.solver import equal, is_impossible
from bytewarp.lowering.analysis.symbols import SAME_IN_A_BLOCK, BlockShape, Pair, Subject, Thread, is_warp_index
from bytewarp.lowering.intrinsic import Intrinsic
from bytewarp.lowering.passes.branches import identity
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.flow import Flow
from bytewarp.tracer.mir.ir import Block, Constant, Operation, Value

_BARRIERS = {"sync_threads": 1, "sync_any": 2, "sync_all": 2, "sync_count": 2}
"""How many operands each has when it is for the whole block."""
_SAME_IN_A_WARP = frozenset({"warp_ballot", "warp_any", "warp_all", "warp_redux"})


def is_block_barrier(operation: Operation) -> bool:
    whole = _BARRIERS.get(operation.opcode.name) == len(operation.operands)
    return whole and isinstance(operation.operands[0], Constant) and is_ours(operation)


def is_warp_collective(operation: Operation) -> bool:
    return isinstance(operation.opcode, Intrinsic) and "warp" in operation.opcode.traits and is_ours(operation)


def reachable(starts: Iterable[Block], stop: Callable[[Block], bool] = lambda _: False) -> dict[Block, None]:
    """Return the blocks on paths from these. A path ends after a block for which `stop` is true."""
    found, stack = dict[Block, None](), list(starts)
    while stack:
        if (block := stack.pop()) not in found:
            found[block] = None
            stack += () if stop(block) else block.successors
    return found


def post_dominators(flow: Flow) -> dict[Block, set[Block]]:
    """Return the blocks on every way from each block to a return. Blocks from which no thread returns are left out."""
    found: dict[Block, set[Block]] = {}
    changed = True
    while changed:
        changed = False
        for block in reversed(flow.blocks):
            onward = [found[successor] for successor in block.successors if successor in found]
            if onward or block.terminator.opcode is ops.RETURN:
                common = {block, *(set.intersection(*onward) if onward else ())}
                changed |= found.get(block) != common
                found[block] = common
    return found


class Uniformity:
    """Starts from the belief that all threads agree, and gives it up wherever it does not follow.

    Threads that part at a branch count as apart until the first block that all of them must pass.
    """

    def __init__(self, subject: Subject, written: Collection[Value], warp_in: BlockShape | None = None) -> None:
        """`written` are the pointers of the arguments that change. With a block's shape, this is about one warp."""
        self.divergent: set[Value] = set()
        self.parted: dict[Block, Operation] = {}
        """The blocks that only some threads may run, each with a branch that is to blame."""
        self._subject, self._written, self._shape = subject, written, warp_in
        self.after = post_dominators(subject.flow)
        self._split: set[Block] = set()
        size = -1
        while size < (size := len(self.divergent) + len(self._split)):
            for block in subject.flow.blocks:
                self._visit(block)

    def _visit(self, block: Block) -> None:
        divergent = self.divergent
        for operation in block.operations:
            if operation.results and operation.results[0] not in divergent and not self._agree_on(operation):
                divergent.update(operation.results)
        last = block.terminator
        for edge in last.edges:
            divergent.update(
                to for to, it in zip(edge.target.parameters, edge.arguments, strict=True) if it in divergent
            )
        if last.opcode is ops.BRANCH and last.operands[0] in divergent and block not in self._split:
            self._part(block)

    def _agree_on(self, operation: Operation) -> bool:
        opcode, origins = operation.opcode, self._subject.origins
        if operation.attributes.get("uniform"):  # A transform knows it, as for what a tape gives back.
            return True
        if not is_ours(operation) or opcode is ops.CALL or opcode is ops.LOCAL:
            return False
        if opcode.name in SAME_IN_A_BLOCK or is_block_barrier(operation):
            return True
        if isinstance(opcode, Intrinsic) and is_tile_operation(operation):
            return "uniform" in opcode.traits
        if self._shape and (opcode.name in _SAME_IN_A_WARP or is_warp_index(operation)):
            return operation.operands[-1] not in self.divergent
        if not self.divergent.isdisjoint(operation.operands):
            return False
        if (access := access_of(operation)) is not None:
            # Shared memory cannot change between two threads' reads, or that would be a race.
            roots = origins.of(operation.operands[0])
            steady = all(origins.kind(root) in ("", "table", "shared", "dynamic_shared") for root in roots)
            return steady and not access.atomic and not any(root in self._written for root in roots)
        return not isinstance(opcode, Intrinsic) or "arithmetic" in opcode.traits

    def _part(self, block: Block) -> None:
        later = self.after.get(block, set()) - {block}
        meeting = max(later, key=lambda it: len(self.after[it]), default=None)
        apart = reachable(block.successors, lambda it: it is meeting)
        apart.pop(meeting, None)  # type: ignore[arg-type]
        matters = any(is_warp_collective(operation) for it in apart for operation in it.operations)
        if self._shape and matters and self._lanes_agree(block.terminator.operands[0], self._shape):
            return
        self._split.add(block)
        for it in apart:
            self.parted.setdefault(it, block.terminator)
            self.divergent.update(it.parameters)
        if meeting is not None:
            edges = [
                edge for source, edge in self._subject.flow.incoming[meeting] if source is block or source in apart
            ]
            for position, value in enumerate(meeting.parameters):
                if len({identity(edge.arguments[position]) for edge in edges}) > 1:
                    self.divergent.add(value)

    def _lanes_agree(self, condition: Value, shape: BlockShape) -> bool:
        """Try to prove that a condition such as `thread_idx.x < 32` splits no warp."""
        pair = Pair(self._subject, shape)
        one, other = (Thread(pair, self.is_uniform) for _ in range(2))
        question = [one.holds(condition, True), other.holds(condition, False), equal(one.warp(), other.warp())]
        return is_impossible([*question, *pair.facts])

    def is_uniform(self, value: Value | None, home: Block) -> bool:
        """Say whether threads agree on a value, or for None on how many turns the loop at `home` has made."""
        return home not in self.parted if value is None else value not in self.divergent
