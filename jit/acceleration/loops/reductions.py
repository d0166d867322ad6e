"""Finds the variables that a loop only adds to, or only keeps a minimum or maximum in."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import numpy as np

from bytewarp.acceleration.loops.nest import Nest
from bytewarp.tracer.decode import Instruction, Op, Program
from bytewarp.tracer.exact.dialect import is_library

_EXTREMES = (min, max, np.minimum, np.maximum)
_PURE = (Op.LOAD, Op.CONSTANT, Op.GLOBAL, Op.LOAD_CELL, Op.ATTRIBUTE, Op.ITEM, Op.TUPLE, Op.SLICE, Op.OPERATOR)


class Reduction(NamedTuple):
    way: Any
    """`operator.add`, or one of the functions that give a minimum or maximum."""
    updates: tuple[tuple[int, str], ...]
    """The identity of each step that updates it, and the register of that step's other operand."""


def find_reduction(nest: Nest, variable: str, namespace: dict[str, Any]) -> Reduction | None:
    """Follow a variable through the registers that it reaches, none of which may be used or assigned in another way."""
    holders, ways, updates = [variable], set(), []
    allowed: set[int] = set()
    for holder in holders:
        for step in (step for step in nest.steps if holder in step.arguments):
            way, operands, assignment = None, step.arguments, step
            if step.op is Op.CALL and not step.data and operands[1] == holder:
                function, operands = nest.global_in(operands[0], namespace), operands[1:]
                way = next((each for each in _EXTREMES if each is function and len(operands) == 2), None)
            elif step.op is Op.OPERATOR and step.data in ("add", "iadd", "sub", "isub"):
                way = operator.add if operands[0] == holder or "add" in step.data else None
            elif step.op is Op.OPERATOR and step.data in ("lt", "gt"):
                if (found := _guarded_assignment(nest, step, variable, namespace)) is not None:
                    way, assignment = max if (step.data == "lt") == (operands[0] == holder) else min, found
            if step.op not in (Op.LOAD, Op.MOVE):
                if way is None or id(assignment) in allowed or operands[0] == operands[1]:
                    return None
                ways.add(way)
                updates.append((id(step), operands[operands[0] == holder]))
            allowed.add(id(assignment))
            holders += set(assignment.targets).difference(holders)
    assignments = (step for step in nest.steps if not set(holders).isdisjoint(step.targets))
    if len(ways) != 1 or not allowed.issuperset(map(id, assignments)) or set(holders[1:]) & set(nest.inputs):
        return None
    return Reduction(ways.pop(), tuple(updates))


def _guarded_assignment(nest: Nest, test: Instruction, variable: str, namespace: dict[str, Any]) -> Instruction | None:
    """Return the assignment in `if x > best: best = x`, where `x` is any one expression that has no effects."""
    blocks = nest.program.blocks
    block = next(each for each in blocks if any(step is test for step in each.instructions))
    *before, last, branch = block.instructions
    if last is not test or branch.op is not Op.BRANCH or branch.arguments != test.targets:
        return None
    taken, other = block.successors
    *again, jump = blocks[taken].instructions
    ends = {_destination(nest.program, index) for index in (*blocks[taken].successors, other)}
    if jump.op is not Op.JUMP or len(ends) > 1 or sum(taken in each.successors for each in blocks) > 1:
        return None
    statement = before[-len(again) - 1 :]
    first = [step for step in statement if step.arguments != (variable,) or step.targets[0] not in test.arguments]
    if not again or not len(statement) - 1 == len(first) == len(again) or first[-1].targets[0] not in test.arguments:
        return None
    renamed: dict[str, str] = {}
    for a, b in zip(first, again, strict=True):
        is_pure = (
            a.op in _PURE
            or a.op is Op.CALL
            and is_library(nest.global_in(a.arguments[0], namespace))
            and len(a.arguments) == 2
        )
        same = (a.op, repr(a.data), a.arguments) == (
            b.op,
            repr(b.data),
            tuple(renamed.get(it, it) for it in b.arguments),
        )
        if not (is_pure and same and a.targets[0][0] == "$" and (b.targets[0][0] == "$") != (b is again[-1])):
            return None
        renamed[b.targets[0]] = a.targets[0]
    return again[-1] if again[-1].targets == (variable,) else None


def _destination(program: Program, index: int) -> int:
    """Follow blocks that only jump onward."""
    block = program.blocks[index]
    if block.instructions[0].op is not Op.JUMP:
        return index
    return _destination(program, block.successors[0]) if block.successors[0] > index else block.successors[0]
