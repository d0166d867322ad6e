"""Answers `Context.request_value`: finds the kernel's parameters that the requested values come from.

A helper is traced once for all calls of one shape, so no request is answered on the spot. The trace leaves a marker,
and is repeated with those parameters as constants. Each helper is then specialised on them as on any constant.
"""

from __future__ import annotations

import collections
from collections.abc import Mapping

from bytewarp.tracer import types
from bytewarp.tracer.context import REQUEST
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Constant, Function, Module, Operation, Value
from bytewarp.tracer.requests import Question
from bytewarp.tracer.values.abstract import Abstract, Aggregate, Scalar, from_ssa


def grant_requests(module: Module) -> dict[int, int]:
    """Remove the markers, ask the launcher, and return the values that it grants by their parameters' positions."""
    markers = []
    for block in (block for function in module.functions.values() for block in function.blocks):
        if found := [operation for operation in block.operations if operation.opcode is REQUEST]:
            markers += found
            block.operations = [operation for operation in block.operations if operation.opcode is not REQUEST]
    granted: dict[int, int] = {}
    sources = _sources(module.functions) if markers else {}
    for marker in markers:
        for position in _origins(marker.operands[0], module.kernel, sources):
            value = module.requests.ask(Question("value", position, marker.attributes["limit"]))
            if value is not None:
                granted[position] = value
    return granted


def assume_declined(module: Module) -> None:
    """Tell the optimiser of each parameter that was too large to be granted, so it knows that a long axis is not 1."""
    kernel = module.kernel
    for fact in module.requests.facts:
        parameter, holds = kernel.parameters[fact.position], Value(types.BOOL)
        if 0 < fact.low < fact.high and fact.origin is None and fact.low <= parameter.type.maximum:
            test = Operation(ops.LESS_EQUAL, [Constant(parameter.type, fact.low), parameter], [holds])
            kernel.blocks[0].operations[:0] = test, Operation(ops.ASSUME, [holds])


def _sources(functions: Mapping[str, Function]) -> dict[Value, list[Value]]:
    """Return what each value is computed from, if that is by a jump, a call or plain arithmetic."""
    sources: dict[Value, list[Value]] = collections.defaultdict(list)
    returns = {name: [it for it in body.operations() if it.opcode is ops.RETURN] for name, body in functions.items()}
    for operation in (operation for function in functions.values() for operation in function.operations()):
        copies = [(edge.target.parameters, edge.arguments) for edge in operation.edges]
        if operation.opcode is ops.CALL:
            callee = operation.attributes["callee"]
            copies.append((functions[callee].parameters, operation.operands))
            copies += [(operation.results, way_out.operands) for way_out in returns[callee]]
        elif operation.operands and not (operation.opcode.effects or operation.opcode.convergent):
            sources.update(dict.fromkeys(operation.results, operation.operands))
        for targets, values in copies:
            for target, value in zip(targets, values, strict=False):
                sources[target].append(value)
    return sources


def _origins(value: Value, kernel: Function, sources: Mapping[Value, list[Value]]) -> list[int]:
    """Return the positions of the integer parameters that decide a value, or none if anything else has a say."""
    positions, seen, stack = [], {value}, [value]
    while stack:
        value = stack.pop()
        if value in sources:
            stack += [source for source in sources[value] if source not in seen]
            seen.update(sources[value])
        elif value.type.is_integer and value in kernel.parameters:
            positions.append(kernel.parameters.index(value))
        elif not isinstance(value, Constant):
            return []
    return sorted(positions)


def with_constants(argument: Abstract) -> Abstract:
    """Return an argument in which each number whose SSA value is a constant has become a compile-time value."""
    if isinstance(argument, Scalar):
        return from_ssa(argument.ssa, argument.weak)
    return argument.with_items(map(with_constants, argument.items)) if isinstance(argument, Aggregate) else argument
