"""Tells device code, as constants, which of its arguments a function uses."""

from __future__ import annotations

from bytewarp.lowering.intrinsic import Effect, Intrinsic
from bytewarp.lowering.passes.cleanup import simplify
from bytewarp.lowering.passes.cursor import rewrite
from bytewarp.tracer.context import Context
from bytewarp.tracer.mir.ir import Constant, Module
from bytewarp.tracer.types import BOOL, I64
from bytewarp.tracer.values.abstract import Abstract, Scalar, Tuple


def _arguments_used(context: Context, predicate: Abstract, *numbers: Abstract) -> Tuple:
    """Call a predicate of ints, and return for each a bool that is False only if no call depends on that one."""
    pairs = [context.emit(arguments_used, [context.index(number)], [I64, BOOL]) for number in numbers]
    result = context.call(predicate, [Scalar(copy, True) for copy, _ in pairs])
    context.emit(_KEEP, [context.truth(result)])
    return Tuple(Scalar(is_used, True) for _, is_used in pairs)


def _answer(module: Module) -> None:
    """Whatever still uses an argument's copy, once dead code is gone, is part of the predicate."""
    simplify(module)
    for at in rewrite(module):
        if at.operation.opcode is arguments_used:
            at.replace(*at.operation.operands, Constant(BOOL, bool(at.users(at.operation.results[0]))))
        elif at.operation.opcode is _KEEP:
            at.replace()


_KEEP = Intrinsic(_arguments_used, name="keep", effects=Effect.ORDER, transform=_answer)
arguments_used: Intrinsic = Intrinsic(_arguments_used, effects=Effect.ORDER, transform=_answer)
