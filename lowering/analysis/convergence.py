"""Tells whether a pass has copied a convergent operation, or moved one across control flow."""

from __future__ import annotations

import collections

from bytewarp.errors import CompileError
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.flow import Flow
from bytewarp.tracer.mir.ir import Block, Function, Module, Operation


class Collectives:
    """Where a module's convergent operations are. A pass may remove one, or replace it by another kind."""

    def __init__(self, module: Module) -> None:
        self._homes = {operation: block for _, block, operation in _find(module)}
        self._counts = collections.Counter(map(_origin, self._homes))

    def compare(self, module: Module) -> None:
        """Raise `CompileError` if one has been copied or moved since."""
        found = _find(module)
        counts = collections.Counter(_origin(operation) for _, _, operation in found)
        for function, block, operation in found:
            name, home = operation.opcode.name, self._homes.get(operation, block)
            if 0 < self._counts[_origin(operation)] < counts[_origin(operation)]:
                raise CompileError(f"it copied the convergent operation {name}", "", operation.location)
            if home is not block and home in function.blocks and not _run_together(function, home, block):
                raise CompileError(
                    f"it moved the convergent operation {name} across control flow", "", operation.location
                )


def _origin(operation: Operation) -> object:
    return operation.opcode, operation.location


def _find(module: Module) -> list[tuple[Function, Block, Operation]]:
    return [
        (function, block, operation)
        for function in module.functions.values()
        for block in function.blocks
        for operation in block.operations
        if operation.opcode.convergent and operation.opcode is not ops.CALL
    ]


def _run_together(function: Function, one: Block, other: Block) -> bool:
    """Say whether the later block runs once for each time that the earlier one does."""
    flow = Flow(function)
    if one not in flow.rank or other not in flow.rank:
        return True
    first, second = sorted((one, other), key=flow.rank.__getitem__)
    if not flow.dominates(first, second) or any((first in body) != (second in body) for body in flow.loops().values()):
        return False
    seen, stack = {second}, [first]
    while stack:
        if (block := stack.pop()) not in seen:
            seen.add(block)
            if block.terminator.opcode is ops.RETURN or first in block.successors:
                return False
            stack += block.successors
    return True
