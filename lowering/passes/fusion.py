"""Multiply-add fusion, which is the only default pass that changes how a result is rounded."""

from __future__ import annotations

from bytewarp.lowering.analysis.sums import Steps, running_sum_steps
from bytewarp.lowering.passes.cursor import Cursor, rewrite
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Module, Operation

_SUMS = (ops.ADD, ops.SUBTRACT)


def fuse_multiply_add(module: Module) -> None:
    """Turn `a * b + c` on floats into one operation, which rounds once.

    It does so in the step of a running sum, and wherever both the product and the sum have the attribute `contract`.
    """
    for function in module.functions.values():
        if not any(it.opcode is ops.MULTIPLY and it.result.type.is_float for it in function.operations()):
            continue
        steps = running_sum_steps(function)
        for at in rewrite(function):
            if at.operation.opcode not in _SUMS or not at.operation.result.type.is_float:
                continue
            # Of two products, the one with fewer uses is the more likely to disappear.
            multiply = min(_fusable(at, steps), key=lambda it: len(at.users(it.result)), default=None)
            left, right = at.operation.operands
            if multiply is None or left is right:
                continue
            (a, b), subtracts = multiply.operands, at.operation.opcode is ops.SUBTRACT
            if multiply.result is left:
                at.replace(at.emit(ops.FMA, a, b, at.emit(ops.NEGATE, right) if subtracts else right))
            else:
                at.replace(at.emit(ops.FMA, at.emit(ops.NEGATE, a) if subtracts else a, b, left))


def _fusable(at: Cursor, steps: Steps) -> list[Operation]:
    """Return the products that may join this sum. One that is needed by itself too would save nothing."""
    return [
        multiply
        for position, operand in enumerate(at.operation.operands)
        if (multiply := at.definition(operand, ops.MULTIPLY))
        and (steps.get(at.operation) == position or all("contract" in it.attributes for it in (multiply, at.operation)))
        and all(user.opcode in _SUMS for user in at.users(operand))
    ]
