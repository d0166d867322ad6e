"""Refuses the gradient where a formula of the library takes a shortcut, which keeps the value but not the slope."""

from __future__ import annotations

import math
import os

from bytewarp.lowering.gradients.activity import Activity, refusal
from bytewarp.lowering.passes.cursor import Cursor, rewrite
from bytewarp.lowering.safety.accesses import made_in
from bytewarp.tracer.library import complex_math, linalg, special, ufuncs
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Constant, Function, Operation
from bytewarp.tracer.semantics import complex_arithmetic
from bytewarp.tracer.types import BOOL

_FILES = complex_math.__file__, complex_arithmetic.__file__, linalg.__file__, os.path.dirname(special.__file__)
_UFUNCS = "_log_of_sum", "_complex_reciprocal"
_MESSAGE = "this function has no derivative at exactly this argument; give it one with bw.derivative"


def guard_special_cases(function: Function, activity: Activity) -> None:
    """Make the backward kernel fail where such a formula finds a number that carries a gradient equal to another."""
    for at in rewrite(function):
        operation = at.operation
        # Jacobi's method skips a rotation by no angle, although the angle has a derivative.
        if made_in(operation, linalg.__file__, "_eigh_into") and not activity.active.isdisjoint(operation.results):
            raise refusal(operation, "an eigenvalue problem")
        if _is_special_case(at, operation, activity):
            at.replace(test := at.emit(operation.opcode, *operation.operands))
            holds = test if operation.opcode is ops.NOT_EQUAL else at.emit(ops.XOR, test, Constant(BOOL, True))
            attributes = {"kind": "value", "exception": "ValueError", "message": _MESSAGE}
            at.insert(Operation(ops.CHECK, [holds], [], attributes, operation.location))


def _is_special_case(at: Cursor, operation: Operation, activity: Activity) -> bool:
    place = operation.location
    if not (place and (place.file.startswith(_FILES) or place.file == ufuncs.__file__ and place.function in _UFUNCS)):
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
