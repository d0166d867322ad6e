"""Gives each loop that holds a convergent operation one latch, which LLVM can neither copy nor remove.

Without it, LLVM may send the two sides of a branch at the loop's end round different back edges, take those for two
nested loops, and peel the inner one. A warp's lanes then wait at different copies of one barrier, for ever.
"""

from __future__ import annotations

from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.flow import Flow
from bytewarp.tracer.mir.ir import Block, Edge, Function, Opcode, Operation, Value

MEET = Opcode("meet", convergent=True, doc="Marks a point that all paths of a loop must pass. It is no instruction.")


def _is_convergent(block: Block) -> bool:
    return any(operation.opcode.convergent for operation in block.operations)


def pin_latches(function: Function) -> None:
    flow = Flow(function)
    for header, body in flow.loops().items():
        (source, _), *others = back_edges = flow.back_edges(header)
        if not any(map(_is_convergent, body)) or (not others and _is_convergent(source)):
            continue
        location, values = source.terminator.location, [Value(it.type) for it in header.parameters]
        onward = Operation(ops.JUMP, [], [], {}, location, (Edge(header, list(values)),))
        function.blocks.append(latch := Block(values, [Operation(MEET, [], [], {}, location), onward]))
        for _, edge in back_edges:
            edge.target = latch
