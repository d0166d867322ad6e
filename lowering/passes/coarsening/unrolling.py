"""Makes a copy of a kernel that has no loops."""

from __future__ import annotations

from bytewarp.lowering.passes.branches import choose_edge
from bytewarp.lowering.passes.cleanup import simplify
from bytewarp.lowering.passes.coarsening.paths import Unprofitable
from bytewarp.lowering.passes.cursor import clone_blocks
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.flow import Flow, reverse_postorder
from bytewarp.tracer.mir.ir import Block, Constant, Function, Module, Value

_MAX_PEELS = 16


def unrolled(kernel: Function, max_operations: int) -> list[Block]:
    """Return the copy's blocks in order. It shares the kernel's parameters, and no other value.

    Raises `Unprofitable` if it would be too long, or a loop does not run a constant number of times.
    """
    function = Function(kernel.name, clone_blocks(reverse_postorder(kernel), {it: it for it in kernel.parameters}))
    for _ in range(_MAX_PEELS):
        flow = Flow(function)
        if sum(len(block.operations) for block in flow.blocks) > max_operations:
            break
        if not (loops := flow.loops()):
            return flow.blocks
        _peel(flow, loops.popitem()[1])
        _simplify(function)
    raise Unprofitable


def _peel(flow: Flow, body: list[Block]) -> None:
    """Put the first iteration of a loop before it, or remove the loop if it has none."""
    header = body[0]
    entry, *others = (edge for source, edge in flow.incoming[header] if source not in body)
    exits = [block for block in body for successor in block.successors if successor not in body]
    if others or exits != [header] or any(not flow.dominates(header, block) for block in body):
        raise Unprofitable
    way = _first_outcome(header, entry.arguments)
    if header.successors[not way] in body:
        iteration = clone_blocks(body, {})
        choose_edge(iteration[0].terminator, way)
        for edge in (edge for block in iteration for edge in block.terminator.edges if edge.target is iteration[0]):
            edge.target = header
        entry.target = iteration[0]
    else:
        choose_edge(header.terminator, way)


def _first_outcome(header: Block, arguments: list[Value]) -> bool:
    """Return how a loop's test goes with these values of the header's parameters."""
    (test,) = clone_blocks([header], dict(zip(header.parameters, arguments, strict=True)))
    test.parameters, test.terminator.opcode, test.terminator.edges = [], ops.RETURN, ()
    _simplify(Function("test", [test]))
    outcome = test.terminator.operands[0] if test.terminator.operands else None
    if not isinstance(outcome, Constant):
        raise Unprofitable
    return bool(outcome.value)


def _simplify(function: Function) -> None:
    simplify(Module(function, functions={function.name: function}))
