"""Moves the checks that all threads share ahead of tile operations that only read and compute.

A check is a branch, and no load is started across one. Together at the top they become a single test, and the loads
that follow are all in flight at once. Nothing is written in between, so a failure leaves memory as it would have.
"""

from __future__ import annotations

from bytewarp.lowering.analysis.accesses import is_tile_operation
from bytewarp.lowering.passes.cursor import is_speculable
from bytewarp.tiles import operations as tile_ops
from bytewarp.tiles.lower.graph import Graph, can_fail
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Operation, Value

_PASSABLE = tile_ops.LOAD, tile_ops.ARANGE, tile_ops.TRANSPOSE, tile_ops.ITEM, *tile_ops.REGIONS, ops.LOAD


def _is_scalar_work(operation: Operation) -> bool:
    return not (is_tile_operation(operation) or operation.edges) and is_speculable(operation)


def _can_be_passed(graph: Graph, operation: Operation) -> bool:
    within = graph.regions[operation].operations() if operation in graph.regions else [operation]
    return (operation.opcode in _PASSABLE or _is_scalar_work(operation)) and not any(map(can_fail, within))


def hoist_checks(graph: Graph) -> None:
    for block in graph.flow.blocks:
        done: list[Operation] = []
        passed: list[Operation] = []
        late: set[Value] = set()
        *operations, end = block.operations
        for operation in operations:
            is_movable = operation.opcode is ops.CHECK or _is_scalar_work(operation)
            if is_movable and graph.is_uniform(operation) and late.isdisjoint(operation.operands):
                done.append(operation)
            elif _can_be_passed(graph, operation):
                passed.append(operation)
                late.update(operation.results)
            else:
                done += [*passed, operation]
                passed, late = [], set()
        block.operations = [*done, *passed, end]
    graph.refresh()
