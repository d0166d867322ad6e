"""Tidies control flow. Only terminators are rewritten, so no barrier or other operation is ever copied."""

from __future__ import annotations

import collections

from bytewarp.lowering.passes.cursor import substitute
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.flow import incoming_edges, reverse_postorder
from bytewarp.tracer.mir.ir import Block, Constant, Edge, Function, Operation, Value


def tidy_branches(function: Function) -> None:
    """Remove needless block parameters, thread jumps, and join blocks that always follow one another."""
    _join_latches(function)
    _remove_copies(function)
    if _thread_jumps(function):
        _remove_copies(function)
    _join_blocks(function)


def choose_edge(branch: Operation, condition: bool) -> None:
    """Turn a branch into a jump."""
    branch.opcode, branch.operands, branch.edges = ops.JUMP, [], (branch.edges[not condition],)


def identity(value: Value) -> object:
    """Return a key that is equal for values that are the same, constants included."""
    if isinstance(value, Constant):
        return value.type, repr(value.value) if value.type.is_float else value.value
    return value


def _join_latches(function: Function) -> None:
    """Give each loop one back edge, where threads that part within the loop meet again."""
    blocks = reverse_postorder(function)
    rank = {block: index for index, block in enumerate(blocks)}
    for header, edges in incoming_edges(blocks).items():
        back = [(source, edge) for source, edge in edges if rank[source] >= rank[header]]
        if len(back) > 1:
            latch = Block([Value(parameter.type) for parameter in header.parameters])
            onward = Edge(header, list(latch.parameters))
            latch.operations.append(Operation(ops.JUMP, [], [], {}, back[-1][0].terminator.location, (onward,)))
            for _, edge in back:
                edge.target = latch


def _remove_copies(function: Function) -> None:
    """Replace each block parameter that only ever gets one value."""
    blocks = function.blocks = reverse_postorder(function)
    incoming = incoming_edges(blocks)
    copies: dict[Value, Value] = {}

    def original(value: Value) -> Value:
        while value in copies:
            value = copies[value]
        return value

    joins, changed = [block for block in blocks[1:] if block.parameters], True
    while changed:
        changed = False
        for block in joins:
            for position, parameter in enumerate(block.parameters):
                if parameter in copies:
                    continue
                given = (original(edge.arguments[position]) for _, edge in incoming[block])
                distinct = {identity(value): value for value in given if value is not parameter}
                if len(distinct) == 1:
                    (copies[parameter],) = distinct.values()
                    changed = True
    if not copies:
        return
    for block in joins:
        for _, edge in incoming[block]:
            edge.arguments = [a for a, p in zip(edge.arguments, block.parameters, strict=True) if p not in copies]
        block.parameters = [parameter for parameter in block.parameters if parameter not in copies]
    copies = {value: original(value) for value in copies}
    for operation in function.operations():
        substitute(operation, copies)


def _thread_jumps(function: Function) -> bool:
    """Lead edges past blocks that hold nothing but a terminator, where the way on is already known."""
    blocks = function.blocks
    incoming, rank = incoming_edges(blocks), {block: index for index, block in enumerate(blocks)}
    empty = [
        block
        for block in blocks[1:]
        if len(block.operations) == 1
        and block.terminator.edges
        and all(rank[s] < rank[block] for s, _ in incoming[block])
    ]
    parameters = {parameter: block for block in empty for parameter in block.parameters}
    needed: set[Block] = set()
    for block in blocks if parameters else ():
        for operation in block.operations:
            for values in (operation.operands, *(edge.arguments for edge in operation.edges)):
                needed.update(home for value in values if (home := parameters.get(value, block)) is not block)
    changed = False
    for block in empty:
        last = block.terminator
        # A loop keeps its one back edge.
        if block in needed or len(incoming[block]) > 1 and any(rank[e.target] <= rank[block] for e in last.edges):
            continue
        for source, edge in incoming[block]:
            given = dict(zip(block.parameters, edge.arguments, strict=True))
            onward = [Edge(way.target, [given.get(value, value) for value in way.arguments]) for way in last.edges]
            condition = given.get(last.operands[0]) if last.operands else None
            if last.opcode is ops.JUMP or isinstance(condition, Constant):
                way = onward[isinstance(condition, Constant) and not condition.value]
                edge.target, edge.arguments, onward = way.target, way.arguments, [edge]
            elif condition is not None and source.terminator.opcode is ops.JUMP:
                source.operations[-1] = Operation(ops.BRANCH, [condition], [], {}, last.location, tuple(onward))
            else:
                continue
            changed = True
            for way in onward:
                incoming[way.target].append((source, way))
    return changed


def _join_blocks(function: Function) -> None:
    entries = collections.Counter(edge.target for block in function.blocks for edge in block.terminator.edges)
    joined: set[Block] = set()
    for block in function.blocks:
        while block not in joined and block.terminator.opcode is ops.JUMP:
            following = block.terminator.edges[0].target
            if entries[following] > 1 or following.parameters:
                break
            block.operations[-1:] = following.operations
            joined.add(following)
    function.blocks = [block for block in function.blocks if block not in joined]
