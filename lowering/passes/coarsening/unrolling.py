"""Makes a copy of a kernel that has no loops."""

from __future__ import annotations

from bytewarp.lowering.analysis.loops import find_counter
from bytewarp.lowering.passes.branches import choose_edge
from bytewarp.lowering.passes.cleanup import simplify
from bytewarp.lowering.passes.coarsening.paths import Unprofitable
from bytewarp.lowering.passes.cursor import clone
from bytewarp.tracer.mir.flow import Flow, reverse_postorder
from bytewarp.tracer.mir.ir import Block, Function, Module, Value


def unrolled(kernel: Function, max_operations: int) -> list[Block]:
    """Return the copy's blocks in order. It shares the kernel's parameters, and no other value.

    Raises `Unprofitable` if it would be too long, or a loop does not run a constant number of times.
    """
    function = Function(kernel.name, _copy(reverse_postorder(kernel), {it: it for it in kernel.parameters}))
    while loops := (flow := Flow(function)).loops():
        header, body = next(iter(loops.items()))
        definitions = {value: operation for operation in function.operations() for value in operation.results}
        counter = find_counter(flow, body, definitions)
        if counter is None or counter.turns is None or not _leaves_only_at_header(body):
            raise Unprofitable
        # Folding the counter's values leaves much less than is copied.
        copied = counter.turns * sum(len(block.operations) for block in body)
        if len(definitions) + copied > 3 * max_operations:
            raise Unprofitable
        entering = [edge for source, edge in flow.incoming[header] if source not in body]
        for _ in range(counter.turns):
            turn = _copy(body, {})
            choose_edge(turn[0].terminator, True)
            for edge in entering:
                edge.target = turn[0]
            entering = [edge for block in turn for edge in block.terminator.edges if edge.target is turn[0]]
        for edge in entering:
            edge.target = header
        choose_edge(header.terminator, False)
        simplify(Module(function, functions={function.name: function}))
    if sum(len(block.operations) for block in flow.blocks) > max_operations:
        raise Unprofitable
    return flow.blocks


def _leaves_only_at_header(body: list[Block]) -> bool:
    return all(successor in body for block in body[1:] for successor in block.successors)


def _copy(blocks: list[Block], values: dict[Value, Value]) -> list[Block]:
    """Copy blocks that are in order. An edge to any other block leads where it did."""
    copies = {it: Block([values.setdefault(old, Value(old.type)) for old in it.parameters]) for it in blocks}
    for block, copy in copies.items():
        copy.operations = [clone(operation, values) for operation in block.operations]
        for edge in copy.terminator.edges:
            edge.target = copies.get(edge.target, edge.target)
    return list(copies.values())
