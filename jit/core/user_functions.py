"""Two ways for the library's kernels to call a user's function, each of which follows an argument through its MIR."""

from __future__ import annotations

from bytewarp.lowering.intrinsic import Effect, Intrinsic
from bytewarp.lowering.intrinsics.arithmetic.fast import reciprocal
from bytewarp.lowering.passes.cleanup import simplify
from bytewarp.lowering.passes.cursor import Cursor, rewrite
from bytewarp.tracer.context import Context
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Constant, Module, Value
from bytewarp.tracer.types import BOOL, F32, I64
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


def _with_inexact(context: Context, function: Abstract, x: Abstract, *more: Abstract) -> Abstract:
    """Return `function(x, *more)`, for a float32 `x` whose last bits are noise.

    What is computed from `x` may be fused, and divided by way of a reciprocal. All else rounds as it is written.
    """
    (copy,) = context.emit(with_inexact, [context.scalar(x, F32)], [F32])
    result = context.call(function, [Scalar(copy), *more])
    return context.map_scalars(result, lambda value: context.emit(_END, [value], [value.type])[0])


def _relax(module: Module) -> None:
    inexact: set[Value] = set()
    for at in rewrite(module):
        operation, opcode = at.operation, at.operation.opcode
        for edge in operation.edges:
            pairs = zip(edge.arguments, edge.target.parameters, strict=True)
            inexact.update(parameter for argument, parameter in pairs if argument in inexact)
        if opcode is with_inexact:
            inexact.add(operation.result)
        elif opcode is not _END and not inexact.isdisjoint(operation.operands):
            inexact.update(it for it in operation.results if it.type is F32)
            if opcode in (ops.ADD, ops.SUBTRACT, ops.MULTIPLY) and operation.result.type is F32:
                operation.attributes = {**operation.attributes, "contract": True}
            elif opcode is ops.DIVIDE and operation.result.type is F32:
                inexact.add(_divide(at))
    for at in rewrite(module):
        if at.operation.opcode in (with_inexact, _END):
            at.replace(*at.operation.operands)


def _divide(at: Cursor) -> Value:
    """An exact division branches for each element. A reciprocal does not, and is often the same for all."""
    dividend, divisor = at.operation.operands
    at.replace(quotient := at.emit(ops.MULTIPLY, dividend, at.emit(reciprocal, divisor), contract=True))
    return quotient


_END = Intrinsic(_with_inexact, name="end_inexact", transform=_relax)
with_inexact: Intrinsic = Intrinsic(_with_inexact, effects=Effect.ORDER, transform=_relax)
