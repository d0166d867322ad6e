"""Works out which registers each block needs, and drops the instructions that only feed dead registers."""

from __future__ import annotations

import heapq

from bytewarp.tracer.decode.program import Block, Instruction, Loop, Op

_REMOVABLE = frozenset({Op.CLEAR, Op.CONSTANT, Op.FUNCTION, Op.LIST, Op.MOVE, Op.TUPLE})
"""These cannot fail and have no effect."""


def annotate_liveness(
    blocks: list[Block], loops: dict[int, Loop], always_live: frozenset[str], kept: frozenset[str] = frozenset()
) -> None:
    """Set `Block.live` and `Loop.assigned`. Stores to the registers in `kept` stay, even where they are dead."""
    kept |= always_live
    predecessors: list[list[int]] = [[] for _ in blocks]
    for index, block in enumerate(blocks):
        for successor in block.successors if block.handler is None else (*block.successors, block.handler):
            predecessors[successor].append(index)
    needed: list[list[Instruction]] = [[] for _ in blocks]
    queued = set(range(len(blocks)))
    # Negated, so that the last block comes first. A loop's header queues the loop's blocks again.
    queue = sorted(-index for index in queued)
    later: list[int] = []
    while queue:
        index = -heapq.heappop(queue)
        queued.remove(index)
        handler = blocks[index].handler
        throughout = always_live if handler is None else always_live | blocks[handler].live
        live, needed[index] = _scan(blocks[index], blocks, throughout, kept if handler is None else kept | throughout)
        if live != blocks[index].live:
            blocks[index].live = live
            for source in predecessors[index]:
                if source not in queued:
                    queued.add(source)
                    # Backward edges wait for the next sweep, or each loop would be swept once for every other.
                    heapq.heappush(queue if source < index else later, -source)
        if not queue:
            queue, later = later, queue
    for block, instructions in zip(blocks, needed, strict=True):
        block.instructions = instructions
    for loop in loops.values():
        body = blocks[loop.header : loop.end]
        loop.assigned = frozenset(target for block in body for each in block.instructions for target in each.targets)


def _scan(
    block: Block, blocks: list[Block], always_live: frozenset[str], kept: frozenset[str]
) -> tuple[frozenset[str], list[Instruction]]:
    """Return the registers that are live on entry to a block, and its instructions that matter."""
    *body, terminator = block.instructions
    live: set[str] = set(always_live)
    for number, successor in enumerate(block.successors):
        live |= blocks[successor].live
        if number == 0:  # NEXT sets its target on the first edge alone.
            live.difference_update(terminator.targets)
    live.update(terminator.arguments)
    needed = [terminator]
    for instruction in reversed(body):
        if instruction.op not in _REMOVABLE or instruction.targets[0] in live or instruction.targets[0] in kept:
            live.difference_update(instruction.targets)
            live.update(instruction.arguments)
            needed.append(instruction)
    return frozenset(live | always_live if always_live else live), needed[::-1]
