"""Tests a run of checks with one branch, so that the loads among them can be issued together."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from bytewarp.lowering.passes.cursor import clone, is_speculable
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Block, Constant, Edge, Effect, Module, Operation, Value
from bytewarp.tracer.types import BOOL

_MOST_CHECKS = 32
_MOST_COPIED = 64
"""How many operations a run may go on for after its first write, since its slow path must repeat them."""


class Hoisted(NamedTuple):
    """Straight-line code, split so that its checks come first."""

    early: list[Operation]
    """Has no effects, and computes `passes`."""
    passes: Value
    later: list[Operation]
    """The rest, which may run once `passes` is true. It keeps the checks that depend on it."""


def hoist_checks(operations: Sequence[Operation]) -> Hoisted:
    early, later = [], []
    late: set[Value] = set()
    conditions: list[Value] = []
    for operation in operations:
        if operation.opcode is ops.CHECK and operation.operands[0] not in late:
            conditions.append(operation.operands[0])
            if len(conditions) > 1:
                # A select, unlike `and`, ignores a condition that is meaningless once an earlier check has failed.
                operands = [*conditions[-2:], Constant(BOOL, False)]
                conditions.append(Value(BOOL))
                early.append(Operation(ops.SELECT, operands, conditions[-1:], {}, operation.location))
        elif is_speculable(operation) and operation.results and late.isdisjoint(operation.operands):
            early.append(operation)
        else:
            late.update(operation.results)
            later.append(operation)
    return Hoisted(early, conditions[-1] if conditions else Constant(BOOL, True), later)


def merge_checks(module: Module) -> None:
    """Evaluate neighbouring checks first. If one would fail, run a copy of the code that does fail, in order."""
    for function in module.functions.values():
        for block in function.blocks:  # The list grows by the rest of each block that is split.
            if block.terminator.opcode is not ops.EXIT and (run := _find_run(block.operations)):
                function.blocks += _split(block, run)


def _find_run(operations: list[Operation]) -> slice | None:
    """Return the first stretch, from a check to a check, whose conditions can all be computed at its start."""
    first = last = count = 0
    late: set[Value] = set()
    end = len(operations)
    for position, operation in enumerate(operations):
        opcode = operation.opcode
        is_check = opcode is ops.CHECK
        stops = opcode.convergent or (opcode.effects & ~(Effect.READ | Effect.WRITE) and not is_check)
        if stops or position > end or (is_check and (operation.operands[0] in late or count == _MOST_CHECKS)):
            if count > 1:
                return slice(first, last + 1)
            count, late, end = 0, set(), len(operations)
        if is_check:
            first, last, count = first if count else position, position, count + 1
        elif count and not (is_speculable(operation) and late.isdisjoint(operation.operands)):
            late.update(operation.results)
            if Effect.WRITE in opcode.effects:
                end = min(end, position + _MOST_COPIED)
    return None


def _split(block: Block, where: slice) -> list[Block]:
    run, location = block.operations[where], block.operations[where.start].location
    early, passes, later = hoist_checks(run)
    copies: dict[Value, Value] = {}
    hoisted = set(early)
    slow = Block([], [clone(operation, copies) for operation in run if operation not in hoisted])
    slow.operations.append(Operation(ops.EXIT, [], [], {}, location))
    fast = Block([], later + block.operations[where.stop :])
    branch = Operation(ops.BRANCH, [passes], [], {}, location, (Edge(fast), Edge(slow)))
    block.operations[where.start :] = [*early, branch]
    return [fast, slow]
