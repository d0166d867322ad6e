"""Finds the kernel's parameters through which it may write, or read."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator, Sequence

from bytewarp.lowering.intrinsic import Intrinsic
from bytewarp.tracer import types
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Effect, Module, Operation, Value

_CARRIERS = frozenset({types.GLOBAL, types.GENERIC, types.U64, types.I64})
"""The types that can hold the address of an argument."""


def written_parameters(module: Module) -> tuple[int, ...]:
    """Return the positions of the pointers that reach a write, or whose address is stored and so might."""
    return _parameters_among(module, _written_through)


def read_parameters(module: Module) -> tuple[int, ...]:
    """Return the positions of the pointers that may reach a read. The old value that an atomic add gives is none."""
    return _parameters_among(module, _read_through)


def _written_through(operation: Operation) -> Sequence[Value]:
    if isinstance(opcode := operation.opcode, Intrinsic):
        return [operation.operands[position] for position in opcode.writes(operation)]
    return operation.operands if opcode is ops.STORE else ()


def _read_through(operation: Operation) -> Sequence[Value]:
    opcode = operation.opcode
    if opcode is ops.STORE or opcode.name in ("atomic_add", "atomic_sub"):
        return operation.operands[1:]
    return operation.operands if opcode is ops.LOAD or isinstance(opcode, Intrinsic) else ()


def _parameters_among(module: Module, used_by: Callable[[Operation], Sequence[Value]]) -> tuple[int, ...]:
    """Return the positions of the pointers from which the values that operations use may come."""
    sources: dict[Value, list[Value]] = collections.defaultdict(list)
    stack: list[Value] = []
    for function in module.functions.values():
        for operation in function.operations():
            opcode = operation.opcode
            stack += used_by(operation)
            if operation.edges or opcode is ops.CALL:
                for target, source in transfers(operation, module):
                    sources[target].append(source)
                continue
            for result in operation.results:
                if result.type in _CARRIERS and (result.type.space or Effect.READ not in opcode.effects):
                    sources[result] = operation.operands[:1] if opcode is ops.OFFSET else operation.operands
    reached = set()
    while stack:
        if (value := stack.pop()).type in _CARRIERS and value not in reached:
            reached.add(value)
            stack += sources.get(value, ())
    return tuple(index for index, value in enumerate(module.kernel.parameters) if value.type.space and value in reached)


def transfers(operation: Operation, module: Module) -> Iterator[tuple[Value, Value]]:
    """Yield each parameter or result that a jump or a call gives a value to, and that value."""
    for edge in operation.edges:
        yield from zip(edge.target.parameters, edge.arguments, strict=True)
    if operation.opcode is ops.CALL:
        callee = module.functions[operation.attributes["callee"]]
        yield from zip(callee.parameters, operation.operands, strict=True)
        for block in callee.blocks:
            if block.terminator.opcode is ops.RETURN:
                yield from zip(operation.results, block.terminator.operands, strict=True)
