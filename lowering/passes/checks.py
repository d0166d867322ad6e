"""Tests a run of checks with one branch, so that the loads among them can be issued together."""

from __future__ import annotations

from bytewarp.lowering.passes.cursor import clone, conjunction, is_speculable
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Block, Edge, Effect, Module, Operation, Value

_MOST_CHECKS = 32
_MOST_COPIED = 64
"""How many operations a run may go on for after its first write, since its slow path must repeat them."""


def merge_checks(module: Module) -> None:
    """Evaluate neighbouring checks first. If one would fail, run a copy of the code that does fail, in order."""
    for function in module.functions.values():
        for block in function.blocks:  # The list grows by the rest of each block that is split.
            if block.terminator.opcode is not ops.EXIT and (run := _find_run(block.operations)):
                function.blocks += _split(block, *run)


def _find_run(operations: list[Operation]) -> tuple[int, int, set[Value]] | None:
    """Return the first and last check of a run, and the values between them that cannot be computed early."""
    first = last = count = 0
    late: set[Value] = set()
    end = len(operations)
    for position, operation in enumerate(operations):
        opcode = operation.opcode
        is_check = opcode is ops.CHECK
        stops = opcode.convergent or (opcode.effects & ~(Effect.READ | Effect.WRITE) and not is_check)
        if stops or position > end or (is_check and (operation.operands[0] in late or count == _MOST_CHECKS)):
            if count > 1:
                return first, last, late
            count, late, end = 0, set(), len(operations)
        if is_check:
            first, last, count = first if count else position, position, count + 1
        elif count and not (is_speculable(operation) and late.isdisjoint(operation.operands)):
            late.update(operation.results)
            if Effect.WRITE in opcode.effects:
                end = min(end, position + _MOST_COPIED)
    return None


def _split(block: Block, first: int, last: int, late: set[Value]) -> list[Block]:
    run, location = block.operations[first : last + 1], block.operations[first].location
    hoisted = {it for it in run if it.results and late.isdisjoint(it.results)}
    copies: dict[Value, Value] = {}
    slow = Block([], [clone(operation, copies) for operation in run if operation not in hoisted])
    slow.operations.append(Operation(ops.EXIT, [], [], {}, location))
    fast = Block(
        [], [it for it in run if it not in hoisted and it.opcode is not ops.CHECK] + block.operations[last + 1 :]
    )
    block.operations[first:] = [operation for operation in run if operation in hoisted]
    passes = conjunction([it.operands[0] for it in run if it.opcode is ops.CHECK], block.operations, location)
    block.operations.append(Operation(ops.BRANCH, [passes], [], {}, location, (Edge(fast), Edge(slow))))
    return [fast, slow]
