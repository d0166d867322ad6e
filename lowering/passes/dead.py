"""Dead-code removal."""

from __future__ import annotations

import functools

from bytewarp.tracer.mir.flow import incoming_edges, reverse_postorder
from bytewarp.tracer.mir.ir import Effect, Function, Module, Opcode, Value


@functools.cache
def _is_removable(opcode: Opcode) -> bool:
    # Other threads may be waiting for this one at a collective, whether or not it wants the result.
    return not (opcode.effects & ~(Effect.READ | Effect.ALLOCATE) or opcode.convergent)


def remove_dead_code(module: Module) -> None:
    """Remove unreachable blocks, and the operations and block parameters on which no effect depends."""
    for function in module.functions.values():
        sweep(function)


def sweep(function: Function) -> None:
    blocks = function.blocks = reverse_postorder(function)
    incoming = incoming_edges(blocks)
    sources: dict[Value, list[Value]] = {}
    stack: list[Value] = []
    for block in blocks:
        for position, parameter in enumerate(block.parameters):
            sources[parameter] = [edge.arguments[position] for _, edge in incoming[block]]
        for operation in block.operations:
            if operation.results and _is_removable(operation.opcode):
                for result in operation.results:
                    sources[result] = operation.operands
            else:
                stack += operation.operands
    live = set(function.parameters)
    while stack:
        if (value := stack.pop()) not in live:
            live.add(value)
            stack += sources.get(value, ())
    for block in blocks:
        block.operations = [
            operation
            for operation in block.operations
            if not (operation.results and live.isdisjoint(operation.results) and _is_removable(operation.opcode))
        ]
        if not live.issuperset(block.parameters):
            for _, edge in incoming[block]:
                edge.arguments = [a for a, p in zip(edge.arguments, block.parameters, strict=True) if p in live]
            block.parameters = [parameter for parameter in block.parameters if parameter in live]
