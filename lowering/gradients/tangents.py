"""Forward-mode differentiation of a function of one number, in a kernel that is otherwise left as it is."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from typing import Any

from bytewarp.errors import CompileError
from bytewarp.lowering.gradients import rules
from bytewarp.lowering.gradients.activity import refusal
from bytewarp.lowering.gradients.code import Code
from bytewarp.lowering.gradients.special_cases import guard_special_cases
from bytewarp.lowering.intrinsic import Effect, Intrinsic
from bytewarp.lowering.passes.cleanup import simplify
from bytewarp.lowering.passes.cursor import rewrite
from bytewarp.tracer.context import Context
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.flow import reverse_postorder
from bytewarp.tracer.mir.ir import Constant, Function, Module, Operation, Value, zero
from bytewarp.tracer.types import BOOL
from bytewarp.tracer.values.abstract import Abstract, Scalar, Tuple, number_type


def _value_and_derivative(context: Context, function: Abstract, x: Abstract, *more: Abstract) -> Tuple:
    """Return `function(x, *more)`, a real float, and [its derivative](gradients.md) by the real float `x`."""
    start = _real_float(context, x, "the variable")
    (variable,) = context.emit(_VARIABLE, [start.ssa], [start.type])
    result = _real_float(
        context, context.call(function, [Scalar(variable, start.weak), *more]), "the function's result"
    )
    value, slope = context.emit(value_and_derivative, [result.ssa, variable], [result.type] * 2)
    return Tuple([Scalar(value, result.weak), Scalar(slope, result.weak)])


def _real_float(context: Context, value: Abstract, what: str) -> Scalar:
    kind = number_type(value := context.number(value))
    if kind is None or kind.complex or not kind.type.is_float:
        raise CompileError(f"for a derivative, {what} must be a real float, not {context.describe(value)}")
    return Scalar(context.scalar(value), kind.weak)


class _Dependence:
    """Finds the values on the ways from each variable to its function's result."""

    def __init__(self, function: Function) -> None:
        self._users: dict[Value, list[Operation]] = collections.defaultdict(list)
        self._passed: dict[Value, list[Value]] = collections.defaultdict(list)
        for operation in function.operations():
            for at in rules.carriers(operation):
                self._users[operation.operands[at]].append(operation)
            for edge in operation.edges:
                for argument, parameter in zip(edge.arguments, edge.target.parameters, strict=True):
                    self._passed[argument].append(parameter)
        ends = (it for it in function.operations() if it.opcode is value_and_derivative)
        self.active = {value for end in ends for value in self._between(end)}

    def _between(self, end: Operation) -> set[Value]:
        result, variable = end.operands
        sources: dict[Value, list[Value]] = {variable: []}
        varied = [variable]
        for value in varied:  # The list grows.
            users = [it for it in self._users[value] if it is not end]
            for user in users:
                if Effect.WRITE in user.opcode.effects:
                    raise refusal(user, "a number that passes through memory")
            for target in (*self._passed[value], *(it for user in users for it in user.results if it.type is not BOOL)):
                varied += [] if target in sources else [target]
                sources.setdefault(target, []).append(value)
        useful, waiting = set(), [result] if result in sources else []
        while waiting:
            if (value := waiting.pop()) not in useful:
                useful.add(value)
                waiting += sources[value]
        return useful


def _tangent(code: Code, operation: Operation, tangents: Mapping[Value, Value]) -> Value:
    """Between two numbers, the rule that pulls a gradient back also pushes a tangent forward."""
    if not rules.has_rule(operation):
        raise refusal(operation, rules.name_of(operation))
    terms = []
    for at in (at for at in rules.carriers(operation) if operation.operands[at] in tangents):
        term = code.convert(tangents[operation.operands[at]], rules.gradient_type(operation.result.type))
        terms.append(
            term if operation.opcode is ops.CONVERT else rules.pull_back(code, operation, at, term, lambda it: it)
        )
    for term in terms[1:]:
        terms[0] = code.emit(ops.ADD, terms[0], term)
    return terms[0]


def _add_tangents(function: Function, active: set[Value]) -> dict[Value, Value]:
    tangents, passed = {}, {}
    for block in function.blocks:
        passed[block] = [at for at, it in enumerate(block.parameters) if it in active]
        for parameter in [block.parameters[at] for at in passed[block]]:
            tangents[parameter] = Value(rules.gradient_type(parameter.type))
            block.parameters.append(tangents[parameter])
        operations, block.operations = block.operations, []
        for operation in operations:
            block.operations.append(operation)
            if operation.opcode is _VARIABLE:
                tangents[operation.result] = Constant(rules.gradient_type(operation.result.type), 1.0)
            elif not active.isdisjoint(operation.results):
                tangents[operation.results[0]] = _tangent(Code(block, operation.location), operation, tangents)
    for edge in (edge for block in function.blocks for edge in block.terminator.edges):
        given = [edge.arguments[at] for at in passed[edge.target]]
        edge.arguments += [tangents.get(it) or zero(rules.gradient_type(it.type)) for it in given]
    return tangents


def _differentiate(module: Module) -> None:
    simplify(module)
    for function in module.functions.values():
        dependence: Any = _Dependence(function)
        guard_special_cases(function, dependence)
        function.blocks = reverse_postorder(function)
        tangents = _add_tangents(function, dependence.active)
        for end in (it for it in function.operations() if it.opcode is value_and_derivative):
            end.operands[1] = tangents.get(end.operands[0]) or zero(end.results[1].type)
        for at in rewrite(function):
            if at.operation.opcode is _VARIABLE:
                at.replace(*at.operation.operands)
            elif at.operation.opcode is value_and_derivative:
                result, slope = at.operation.operands
                at.replace(
                    result, slope if slope.type is result.type else at.emit(ops.CONVERT, slope, type=result.type)
                )


_VARIABLE = Intrinsic(_value_and_derivative, name="variable", effects=Effect.ORDER, transform=_differentiate)
"""A copy of `x` that only the function uses."""
value_and_derivative: Intrinsic = Intrinsic(_value_and_derivative, transform=_differentiate)
