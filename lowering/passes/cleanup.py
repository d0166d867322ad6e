"""The clean-up pass: control flow, constants, repeated computations and dead code."""

from __future__ import annotations

import operator

from bytewarp.lowering.passes.branches import choose_edge, identity, tidy_branches
from bytewarp.lowering.passes.cursor import rewrite
from bytewarp.lowering.passes.dead import sweep
from bytewarp.lowering.passes.folding import FOLDS
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.flow import Flow
from bytewarp.tracer.mir.ir import Block, Constant, Effect, Function, Module, Operation

_MOST_ROUNDS = 4
_NO_EFFECT = Effect.NONE
_TYPE = operator.attrgetter("type")


def simplify(module: Module) -> None:
    """Thread jumps, fold constants, compute each value once and remove dead code."""
    for function in module.functions.values():
        for _ in range(_MOST_ROUNDS):
            tidy_branches(function)
            if not _fold(function):
                break
        sweep(function)


def _fold(function: Function) -> bool:
    """Return whether a branch was decided, which may give the other steps more to do."""
    flow, decided = Flow(function), False
    seen: dict[object, tuple[Block, Operation]] = {}
    for at in rewrite(function):
        operation = at.operation
        opcode = operation.opcode
        if opcode in FOLDS and (value := FOLDS[opcode](at, operation)) is not None:
            at.replace(value)
            continue
        key: object
        if opcode is ops.BRANCH:
            if isinstance(condition := operation.operands[0], Constant):
                choose_edge(operation, condition.value)
                decided = True
            continue
        if opcode is ops.CHECK or opcode is ops.ASSUME:
            if isinstance(condition := operation.operands[0], Constant) and condition.value:
                at.replace()
                continue
            key = opcode, condition
        elif opcode.effects is _NO_EFFECT and operation.results and not opcode.convergent:
            attributes = repr(operation.attributes) if operation.attributes else None
            key = opcode, attributes, *map(identity, operation.operands), *map(_TYPE, operation.results)
        else:
            continue
        if key in seen and flow.dominates(seen[key][0], at.block):
            at.replace(*seen[key][1].results)
        else:
            seen[key] = at.block, operation
    return decided
