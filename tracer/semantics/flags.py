"""The operators of `enum.Flag`.

An `IntFlag` that is combined at run time becomes a plain int of the same value. The few operations that could tell
the two apart are refused, so no kernel sees the difference.
"""

from __future__ import annotations

import enum
import operator
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from bytewarp.errors import CompileError
from bytewarp.tracer.context import Context
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Constant, Function, Operation, Value, zero
from bytewarp.tracer.reads import MISSING
from bytewarp.tracer.semantics import folding
from bytewarp.tracer.values.abstract import WEAK_INT, Abstract, Member, Scalar, Static, number_type
from bytewarp.tracer.values.describe import class_of

OPERATORS = frozenset({"invert", "and_", "or_", "xor", "iand", "ior", "ixor", "is_", "is_not"})
_ERASED = "a kernel cannot tell this int from a {} that was combined at run time"


def operate(context: Context, name: str, operands: Sequence[Abstract]) -> Abstract | None:
    """Apply one of `OPERATORS` to constant flags. Return None if the usual rules apply."""
    flags = _flags_among(context, operands)
    if name in ("is_", "is_not"):
        for flag in flags:
            for other in operands:
                refuse_if_erased(context, other, class_of(flag, context.heap))
        return None
    if not flags or any(context.special(it, f"__{name.rstrip('_')}__") for it in flags):
        return None
    values = folding.constants(context, operands)
    if values is not MISSING:
        return folding.evaluate(context, getattr(operator, name), *values)
    if name == "invert":  # A flag's `~` keeps to the flag's own bits, unlike an int's.
        raise CompileError("`~` needs a flag that is known at compile time", "compute with its .value")
    return None


def _flags_among(context: Context, operands: Sequence[Abstract]) -> list[Abstract]:
    known = (it for it in operands if isinstance(it, (Static, Member)))
    return [it for it in known if issubclass(class_of(it, context.heap), enum.Flag)]


def mark_combined(context: Context, operands: Sequence[Abstract], result: Abstract) -> Abstract:
    """Mark the result of a bitwise operator for `refuse_inversions`, if in Python it would be a flag."""
    flags = _flags_among(context, operands)
    if not flags or not isinstance(result, Scalar) or number_type(result) != WEAK_INT:
        return result
    name = class_of(flags[0], context.heap).__name__
    return Scalar(context.compute(ops.OR, result.ssa, zero(result.type), flag=name), True)


def refuse_inversions(functions: Mapping[str, Function]) -> None:
    """Refuse `~` on an int that a combined flag can reach, because a flag's `~` keeps to the flag's own bits."""
    operations = [operation for function in functions.values() for operation in function.operations()]
    waiting = [(it.result, it.attributes.pop("flag")) for it in operations if "flag" in it.attributes]
    if not waiting:
        return
    successors = defaultdict(list)
    for operation in operations:
        for source, target in _flows(operation, functions):
            successors[source].append(target)
    reached: dict[Value, str] = {}
    while waiting:
        value, name = waiting.pop()
        if value not in reached:
            reached[value] = name
            waiting += [(target, name) for target in successors[value]]
    for operation in operations:
        if operation.opcode is ops.XOR and not (operation.location and operation.location.internal):
            value, mask = operation.operands
            if value in reached and isinstance(mask, Constant) and mask.value == -1:
                raise CompileError(_ERASED.format(reached[value]), "invert with `x ^ mask`", operation.location)


def _flows(operation: Operation, functions: Mapping[str, Function]) -> Iterator[tuple[Value, Value]]:
    """Yield each pair of values of which the second is a flag if the first is."""
    for edge in operation.edges:
        yield from zip(edge.arguments, edge.target.parameters, strict=True)
    if operation.opcode in (ops.AND, ops.OR, ops.XOR, ops.SELECT, ops.MINIMUM, ops.MAXIMUM):
        yield from ((operand, operation.result) for operand in operation.operands)
    elif operation.opcode is ops.CALL:
        callee = functions[operation.attributes["callee"]]
        yield from zip(operation.operands, callee.parameters, strict=True)
        for block in callee.blocks:
            if block.terminator.opcode is ops.RETURN:
                yield from zip(block.terminator.operands, operation.results, strict=True)


def refuse_if_erased(context: Context, value: Abstract, cls: type) -> None:
    """Refuse a run-time int that in Python might be a flag of this class."""
    is_flag = issubclass(cls, enum.Flag) and issubclass(cls, int) and cls is not enum.IntFlag
    if is_flag and isinstance(value, Scalar) and number_type(value) == WEAK_INT:
        raise CompileError(_ERASED.format(cls.__name__), "compare with `==`")
