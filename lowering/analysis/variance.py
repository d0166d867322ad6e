"""Finds the values that may differ from one iteration of a loop to the next."""

from __future__ import annotations

from collections.abc import Callable

from bytewarp.tracer.mir.flow import Flow
from bytewarp.tracer.mir.ir import Block, Effect, Operation, Value


def varying_values(flow: Flow, body: list[Block], is_steady: Callable[[Operation], bool]) -> set[Value]:
    """Return what varies in the loop with these blocks, the header first, as long as every branch goes the same way.

    `is_steady` says whether an operation that touches memory gives the same results for the same operands.
    """
    varying: set[Value] = set()
    for block in body:
        for source, edge in flow.incoming[block]:
            carried = flow.rank[source] >= flow.rank[block]
            for parameter, value in zip(block.parameters, edge.arguments, strict=True):
                if value is not parameter and (carried or value in varying):
                    varying.add(parameter)
        for operation in block.operations:
            opcode = operation.opcode
            impure = opcode.effects & (Effect.READ | Effect.WRITE | Effect.ORDER) or opcode.convergent
            if operation.results and (
                not varying.isdisjoint(operation.operands) or impure and not is_steady(operation)
            ):
                varying.update(operation.results)
    return varying
