"""Decides how accurate each math function is: exact where its result can be, or under `fastmath` cheaper."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from bytewarp.lowering.intrinsic import Expansion, Intrinsic
from bytewarp.lowering.intrinsics.arithmetic.fast import exp2, reciprocal
from bytewarp.lowering.passes.cursor import Cursor, rewrite
from bytewarp.tracer.library import exact_math
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Constant, Module, Operation, Value
from bytewarp.tracer.types import F32

_FORMULAS: dict[str, Callable[..., Any]] = {
    "pow": exact_math.power,
    "exp2": exact_math.exp2,
    "log2": exact_math.log2,
    "log10": exact_math.log10,
    "cbrt": exact_math.cube_root,
    "hypot": exact_math.norm,
}
_CORRECTIONS = {
    name: Intrinsic(formula, name=f"correct_{name}", nvptx=Expansion(formula), cpu=Expansion(formula))
    for name, formula in _FORMULAS.items()
}
_LOG2_E = Constant(F32, float(np.float32(np.log2(np.e))))
_INEXACT = {"cuda": set(_FORMULAS), "cpu": {"cbrt"}}
"""The functions that can miss an exact result: several in libdevice, and in glibc `cbrt(27)`."""


def choose_accuracy(module: Module, target: str) -> None:
    """Follow each inexact function of the target's library by its correction, unless it may be `approximate`."""
    for at in rewrite(module):
        operation = at.operation
        if operation.opcode is not ops.MATH:
            continue
        name = operation.attributes["name"]
        if "approximate" in operation.attributes:
            if name == "erf" and all(map(_adds_one, at.users(operation.result))):
                operation.attributes = {**operation.attributes, "absolute": True}
            elif name == "tanh" and operation.result.type is F32 and all(map(_adds_one, at.users(operation.result))):
                at.replace(_absolute_tanh(at, *operation.operands))
            elif name in ("exp", "exp2") and target == "cuda" and operation.result.type is F32:
                (power,) = operation.operands
                at.replace(at.emit(exp2, power if name == "exp2" else at.emit(ops.MULTIPLY, power, _LOG2_E)))
        elif name in _INEXACT[target]:
            estimate = at.emit(ops.MATH, *operation.operands, name=name)
            at.replace(at.emit(_CORRECTIONS[name], estimate, *operation.operands))


def _absolute_tanh(at: Cursor, x: Value) -> Value:
    """Emit `1 - 2 / (1 + exp(2 * x))`. Its error is small beside 1, but not beside a small result."""
    one, power = Constant(F32, 1.0), at.emit(ops.MULTIPLY, x, Constant(F32, 2 * _LOG2_E.value))
    return at.emit(ops.FMA, at.emit(reciprocal, at.emit(ops.ADD, at.emit(exp2, power), one)), Constant(F32, -2.0), one)


def _adds_one(operation: Operation) -> bool:
    """Such a sum drops the low bits of a small term."""
    ones = (isinstance(value, Constant) and abs(value.value) == 1 for value in operation.operands)
    return operation.opcode in (ops.ADD, ops.SUBTRACT) and any(ones)
