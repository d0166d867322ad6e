"""Lets the library's kernels prove, by interval arithmetic at run time, that a predicate is constant over a box.

The predicate runs once, at the box's first corner, and each value that depends on its arguments has bounds beside it.
If the bounds decide every branch that is taken, then all points take that path, and the result's bounds hold for all.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from bytewarp.lowering.intrinsic import Effect, Expansion, Intrinsic
from bytewarp.lowering.passes.cleanup import simplify
from bytewarp.lowering.passes.cursor import rewrite
from bytewarp.tracer.context import Context
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.flow import reverse_postorder
from bytewarp.tracer.mir.ir import Constant, Function, Module, Operation, Value
from bytewarp.tracer.types import BOOL, I64, U64, Type
from bytewarp.tracer.values.abstract import Abstract, Scalar, Tuple

_SMALL = 1 << 31
"""Arithmetic on bounds of this size cannot overflow."""
_ARITHMETIC = "add", "subtract", "multiply", "divide", "remainder", "shift_right"
_RULES: dict[str, Any] = {
    "add": lambda a, b, c, d: (a + c, b + d),
    "subtract": lambda a, b, c, d: (a - d, b - c),
    "multiply": lambda a, b, c, d: (min(a * c, a * d, b * c, b * d), max(a * c, a * d, b * c, b * d)),
    "divide": lambda a, b, c, d: (a // d, b // c),
    "remainder": lambda a, b, c, d: (a % c, b % c) if c == d and a // c == b // c else (0, d - 1),
    "shift_right": lambda a, b, c, d: (a >> d, b >> c),
    "minimum": lambda a, b, c, d: (min(a, c), min(b, d)),
    "maximum": lambda a, b, c, d: (max(a, c), max(b, d)),
    "convert": lambda a, b: (a, b),
    "less": lambda a, b, c, d: (b < c, a < d),
    "less_equal": lambda a, b, c, d: (b <= c, a <= d),
    "equal": lambda a, b, c, d: (0, a <= d and c <= b),
    "not_equal": lambda a, b, c, d: (b < c or d < a, 1),
    "and": lambda a, b, c, d: (a & c, b & d),
    "or": lambda a, b, c, d: (a | c, b | d),
    "select": lambda must, may, a, b, c, d: (a, b) if must else (min(a, c), max(b, d)) if may else (c, d),
}
"""The bounds of a result, for operands from `a` to `b` and from `c` to `d`. Those for `and` and `or` need bools."""


def _bounds_of(actual: Any, *bounds: Any, rule: str, least: int, most: int) -> tuple[Any, Any]:
    """Device Python. `least` and `most` are the bounds of the result's type, beyond which it would wrap."""
    if bounds[::2] == bounds[1::2]:
        return actual, actual
    if rule and (rule not in _ARITHMETIC or -_SMALL <= min(bounds) <= max(bounds) <= _SMALL):
        if rule not in _ARITHMETIC[3:] or (bounds[0] >= 0 and bounds[2] > 0):
            low, high = [np.int64(bound) for bound in _RULES[rule](*bounds)]
            if least <= low and high <= most:
                return low, high
    return np.int64(least), np.int64(most)


def _constant_over(context: Context, predicate: Abstract, *ranges: Abstract) -> Tuple:
    """Call a predicate of ints, given the least and the greatest of each.

    Return its value for the least ones, and a bool that is True only if that is its value for all.
    """
    corner = [context.emit(_START, [*map(context.index, context.unpack(it))], [I64])[0] for it in ranges]
    result = context.truth(context.call(predicate, [Scalar(number, True) for number in corner]))
    return Tuple(Scalar(it, True) for it in context.emit(constant_over, [result], [BOOL, BOOL]))


def _is_opaque(type: Type) -> bool:
    """Such a value has the bounds 0 and 0 if it is constant, and otherwise 0 and 1."""
    return type is U64 or not (type.is_integer or type is BOOL)


def _varying(function: Function) -> set[Value]:
    found: set[Value] = set()
    size = -1
    while size < (size := len(found)):
        for operation in function.operations():
            if operation.opcode is _START or not (
                operation.opcode is constant_over or found.isdisjoint(operation.operands)
            ):
                found.update(operation.results)
            for edge in operation.edges:
                found.update(to for to, it in zip(edge.target.parameters, edge.arguments, strict=True) if it in found)
    return found


def _rule_for(operation: Operation) -> str:
    kinds = [value.type for value in (*operation.operands, *operation.results)]
    if isinstance(operation.opcode, Intrinsic) or any(map(_is_opaque, kinds)):
        return ""
    name = operation.opcode.name
    return name if name in _RULES and (name not in ("and", "or") or kinds[0] is BOOL) else ""


def _add_bounds(function: Function) -> None:
    from bytewarp.lowering.gradients.code import Code, Variable, promote_variables  # Only a mask needs these.

    varying, is_decided = _varying(function), Variable(BOOL)
    bounds: dict[Value, list[Value]] = {}
    passed = {block: [at for at, it in enumerate(block.parameters) if it in varying] for block in function.blocks}

    def number(value: Value) -> Value:
        return Constant(I64, 0) if _is_opaque(value.type) else code.convert(value, I64)

    def of(*values: Value) -> list[Value]:
        return [bound for value in values for bound in bounds.get(value) or [number(value)] * 2]

    for block in function.blocks:
        for parameter in [block.parameters[at] for at in passed[block]]:
            bounds[parameter] = [Value(I64), Value(I64)]
            block.parameters += bounds[parameter]
        operations, block.operations = block.operations, []
        for operation in operations:
            code, opcode = Code(block, operation.location), operation.opcode
            if opcode in (ops.BRANCH, constant_over) or Effect.WRITE in opcode.effects:
                for operand in (it for it in operation.operands if it in varying):
                    code.set(is_decided, code.emit(ops.AND, code.get(is_decided), code.emit(ops.EQUAL, *of(operand))))
            for edge in operation.edges:
                edge.arguments += of(*[edge.arguments[at] for at in passed[edge.target]])
            if opcode is constant_over:
                operation.operands.append(code.get(is_decided))
            block.operations.append(operation)
            if opcode is _START:
                bounds[operation.result] = operation.operands
                code.set(is_decided, Constant(BOOL, True))
                continue
            for result in (it for it in operation.results if it in varying):
                kind = result.type
                least, most = (0, 1) if kind is BOOL or _is_opaque(kind) else (kind.minimum, kind.maximum)
                operands, rule = [number(result), *of(*operation.operands)], _rule_for(operation)
                bounds[result] = code.append(_BOUNDS, operands, [I64, I64], rule=rule, least=least, most=most)
    promote_variables(function)


def _lower(module: Module) -> None:
    simplify(module)
    module.kernel.blocks = reverse_postorder(module.kernel)
    _add_bounds(module.kernel)
    for at in rewrite(module):
        if at.operation.opcode in (_START, constant_over):
            at.replace(*at.operation.operands[: len(at.operation.results)])


_BOUNDS = Intrinsic(_bounds_of, nvptx=Expansion(_bounds_of), cpu=Expansion(_bounds_of))
_START = Intrinsic(_constant_over, name="start_interval", effects=Effect.ORDER, transform=_lower)
constant_over: Intrinsic = Intrinsic(_constant_over, effects=Effect.ORDER, transform=_lower)
