"""Refuses the gradient where a formula of the library takes a shortcut, which keeps the value but not the slope."""

from __future__ import annotations

import math

from bytewarp.lowering.analysis.accesses import made_in
from bytewarp.lowering.gradients.activity import Activity, refusal
from bytewarp.lowering.gradients.rules import is_in_formula
from bytewarp.lowering.passes.cursor import Cursor, rewrite
from bytewarp.tracer.library import linalg
from bytewarp.tracer.library.special import elementary
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Constant, Function, Operation
from bytewarp.tracer.semantics import complex_arithmetic
from bytewarp.tracer.types import BOOL

_FILES = complex_arithmetic.__file__, linalg.__file__
_WITHOUT_SLOPE = {
    (linalg.__file__, "_eigh_into"): "an eigenvalue problem",  # Jacobi's method skips a rotation by no angle.
    (elementary.__file__, "exprel"): "exprel",  # Near 0, the slopes of these quotients cancel.
    (elementary.__file__, "_scaled_power"): "the Box-Cox transform",
}
_MESSAGE = "this function has no derivative at exactly this argument; give it one with bw.derivative"


def guard_special_cases(function: Function, activity: Activity) -> None:
    """Make the backward kernel fail where such a formula finds a number that carries a gradient equal to another."""
    for at in rewrite(function):
        operation = at.operation
        for place, name in _WITHOUT_SLOPE.items() if not activity.active.isdisjoint(operation.results) else ():
            if made_in(operation, *place):
                raise refusal(operation, name)
        if _is_special_case(at, operation, activity):
            at.replace(test := at.emit(operation.opcode, *operation.operands))
            holds = test if operation.opcode is ops.NOT_EQUAL else at.emit(ops.XOR, test, Constant(BOOL, True))
            attributes = {"kind": "value", "exception": "ValueError", "message": _MESSAGE}
            at.insert(Operation(ops.CHECK, [holds], [], attributes, operation.location))


def _is_special_case(at: Cursor, operation: Operation, activity: Activity) -> bool:
    if not (is_in_formula(operation) or (operation.location and operation.location.file in _FILES)):
        return False
    if operation.opcode is ops.AND:  # Two complex numbers are equal in both parts.
        parts = [at.definition(it, ops.EQUAL) for it in operation.operands]
        return all(parts) and any(part and _compares_active(part, activity) for part in parts)
    if operation.opcode not in (ops.EQUAL, ops.NOT_EQUAL) or not _compares_active(operation, activity):
        return False
    return not any(user.opcode in (ops.AND, ops.OR) for user in at.users(operation.result))


def _compares_active(comparison: Operation, activity: Activity) -> bool:
    left, right = comparison.operands
    is_infinite = any(isinstance(it, Constant) and math.isinf(it.value) for it in (left, right))
    return left is not right and not is_infinite and not activity.active.isdisjoint((left, right))
