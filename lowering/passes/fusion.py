"""Multiply-add fusion, written on the public API as a user's pass would be."""

from __future__ import annotations

from bytewarp.lowering.passes.cursor import Cursor, rewrite
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Constant, Module, Operation, Value

_SUMS = (ops.ADD, ops.SUBTRACT)


def fuse_multiply_add(module: Module) -> None:
    """Turn `a * b + c` on floats into one operation, which rounds once. Fuse `1 + erf(x)` too."""
    for at in rewrite(module):
        if at.operation.opcode is ops.MATH and at.operation.attributes["name"] == "erf":
            if all(map(_adds_one, at.users(at.operation.result))):  # The sum drops the low bits of a small erf.
                at.operation.attributes = {**at.operation.attributes, "absolute": True}
        if at.operation.opcode not in _SUMS or not at.operation.result.type.is_float:
            continue
        left, right = at.operation.operands
        subtracts = at.operation.opcode is ops.SUBTRACT
        # Of two products, the one with fewer uses is the more likely to disappear.
        products = [side for side in (left, right) if _is_fusable(at, side)]
        product = min(products, key=lambda side: len(at.users(side)), default=None)
        if product is None or left is right or (multiply := at.definition(product)) is None:
            continue
        a, b = multiply.operands
        if product is left:
            at.replace(at.emit(ops.FMA, a, b, at.emit(ops.NEGATE, right) if subtracts else right))
        else:
            at.replace(at.emit(ops.FMA, at.emit(ops.NEGATE, a) if subtracts else a, b, left))


def _adds_one(operation: Operation) -> bool:
    ones = (isinstance(value, Constant) and abs(value.value) == 1 for value in operation.operands)
    return operation.opcode in _SUMS and any(ones)


def _is_fusable(at: Cursor, value: Value) -> bool:
    """A product that is needed by itself too is left alone: fusing it would save nothing."""
    return at.definition(value, ops.MULTIPLY) is not None and all(user.opcode in _SUMS for user in at.users(value))
