"""Finds the loops, and orders the blocks so that each loop is one run and all other edges go forward."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict

from bytewarp.tracer.decode.frame import Draft
from bytewarp.tracer.decode.graph import postorder
from bytewarp.tracer.decode.program import Block, Loop, Op


def arrange(entry: Draft) -> tuple[list[Block], dict[int, Loop]]:
    """Return the blocks, as near to source order as the edges allow, and the loops without their `assigned`."""
    drafts = postorder(entry)[::-1]
    rank = {draft: index for index, draft in enumerate(drafts)}
    bodies = _loop_bodies(drafts, rank)
    # Inner loops come later in `drafts`, so they overwrite the loops around them.
    enclosing = {member: header for header in drafts for member in bodies.get(header, ()) if member is not header}
    unplaced = Counter(target for draft in drafts for target in draft.successors if rank[target] > rank[draft])

    order: list[Draft] = []
    ready: defaultdict[Draft | None, list[tuple[int, int]]] = defaultdict(list, {None: [(entry.offset, 0)]})
    open_loops: list[Draft | None] = [None]
    while open_loops:
        if not ready[open_loops[-1]]:
            open_loops.pop()
            continue
        draft = drafts[heapq.heappop(ready[open_loops[-1]])[1]]
        order.append(draft)
        if draft in bodies:
            open_loops.append(draft)
        for target in draft.successors:
            if rank[target] > rank[draft]:
                unplaced[target] -= 1
                if not unplaced[target]:
                    heapq.heappush(ready[enclosing.get(target)], (target.offset, rank[target]))
    if len(order) != len(drafts):
        raise ValueError("its loops overlap")

    index = {draft: position for position, draft in enumerate(order)}
    blocks = [Block(draft.instructions, tuple(index[target] for target in draft.successors)) for draft in order]
    starts = {draft.instructions[0].data: index[draft] for draft in order if draft.instructions[0].op is Op.CAUGHT}
    for block, draft in zip(blocks, order, strict=True):
        block.handler = None if draft.handler is None else starts[draft.handler]
        if block.instructions[-1].op is Op.TRY and block.successors[1] not in starts.values():
            raise ValueError("a handler is entered with different stacks")
    loops = {}
    for header in sorted(bodies, key=index.__getitem__):
        body, start = bodies[header], index[header]
        yields = any(member.instructions[-1].op is Op.YIELD for member in body)
        loops[start] = Loop(start, start + len(body), frozenset(), yields, header.appends)
    return blocks, loops


def _loop_bodies(drafts: list[Draft], rank: dict[Draft, int]) -> dict[Draft, set[Draft]]:
    predecessors: defaultdict[Draft, list[Draft]] = defaultdict(list)
    for draft in drafts:
        for target in draft.successors:
            predecessors[target].append(draft)
    bodies: dict[Draft, set[Draft]] = {}
    for header in reversed(drafts):
        pending = [source for source in predecessors[header] if rank[source] >= rank[header]]
        if header.instructions[-1].op is Op.NEXT:
            pending += _holding_iterator(header)
        elif not pending:
            continue
        body = {header}
        while pending:
            member = pending.pop()
            if member not in body:
                if rank[member] < rank[header]:
                    raise ValueError("a loop has two entrances")
                body.add(member)
                pending += predecessors[member]
                pending += bodies.get(member, ())
        bodies[header] = body
    return bodies


def _holding_iterator(header: Draft) -> set[Draft]:
    """Return the body of a `for` loop: the blocks that begin with its iterator still on the stack."""
    iterator = header.instructions[-1].arguments[0]
    body = {header}
    pending = [header.successors[0]]
    while pending:
        draft = pending.pop()
        if draft not in body and iterator in draft.entry_stack:
            body.add(draft)
            pending += draft.successors
    return body
