"""Turns the two branches of a short `a and b`, or `a or b`, into one."""

from __future__ import annotations

import collections

from bytewarp.lowering.passes.branches import identity
from bytewarp.lowering.passes.cursor import is_speculable
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.flow import reverse_postorder
from bytewarp.tracer.mir.ir import Block, Constant, Edge, Module, Operation, Value
from bytewarp.tracer.types import BOOL

_MOST_OPERATIONS = 4


def merge_conditions(module: Module) -> None:
    """Evaluate a cheap second condition whatever the first gives. One branch can become a predicate, and two cannot."""
    for function in module.functions.values():
        entries = collections.Counter(edge.target for block in function.blocks for edge in block.terminator.edges)
        for block in reverse_postorder(function):
            while entries[block] or block is function.blocks[0]:
                if not any(_merge(block, side, entries) for side in (0, 1)):
                    break
        function.blocks = reverse_postorder(function)


def _merge(block: Block, side: int, entries: collections.Counter[Block]) -> bool:
    """Merge the block on one side of a branch into it, if both have the same other side."""
    first = block.terminator
    if first.opcode is not ops.BRANCH or entries[inner := first.edges[side].target] > 1 or inner.parameters:
        return False
    *work, second = inner.operations
    if second.opcode is not ops.BRANCH or _destination(first.edges[1 - side]) != _destination(second.edges[1 - side]):
        return False
    costly = [operation for operation in work if operation.opcode is not ops.CONVERT]
    if len(costly) > _MOST_OPERATIONS or not all(is_speculable(it) and it.opcode is not ops.MATH for it in work):
        return False
    arms = [second.operands[0], Constant(BOOL, False)] if side == 0 else [Constant(BOOL, True), second.operands[0]]
    both = Operation(ops.SELECT, [first.operands[0], *arms], [Value(BOOL)], {}, first.location)
    block.operations[-1:] = [*work, both, Operation(ops.BRANCH, [both.result], [], {}, first.location, second.edges)]
    entries[inner] = 0
    entries[first.edges[1 - side].target] -= 1
    return True


def _destination(edge: Edge) -> object:
    first = edge.target.operations[0]
    if first.opcode is ops.RETURN and not first.operands:
        return None
    return edge.target, *map(identity, edge.arguments)
