"""Writes new blocks of MIR from top to bottom."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from bytewarp.errors import Location
from bytewarp.lowering.passes.cursor import clone
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Block, Constant, Edge, Opcode, Operation, Value, zero
from bytewarp.tracer.types import BOOL, Type

TRUE, FALSE = Constant(BOOL, True), Constant(BOOL, False)


class Code:
    """Appends operations to `block`, and moves on to a new block after each branch."""

    def __init__(self, block: Block, location: Location | None) -> None:
        self.block, self.location = block, location

    def append(
        self, opcode: Opcode, operands: Sequence[Value], types: Sequence[Type] = (), /, **attributes: Any
    ) -> list[Value]:
        results = [Value(type) for type in types]
        self.block.operations.append(Operation(opcode, list(operands), results, attributes, self.location))
        return results

    def emit(self, opcode: Opcode, *operands: Value | int, type: Type | None = None, **attributes: Any) -> Value:
        """Append an operation with one result. An int is a constant of the first operand's type."""
        values: list[Value] = []
        for operand in operands:
            values.append(operand if isinstance(operand, Value) else Constant(values[0].type, operand))
        type = type or (BOOL if opcode in ops.COMPARISONS else values[opcode is ops.SELECT].type)
        return self.append(opcode, values, [type], **attributes)[0]

    def convert(self, value: Value, type: Type) -> Value:
        return value if value.type is type else self.emit(ops.CONVERT, value, type=type)

    def select(self, condition: Value, chosen: Value, other: Value) -> Value:
        return chosen if condition is TRUE else self.emit(ops.SELECT, condition, chosen, other)

    def negate(self, condition: Value) -> Value:
        return FALSE if condition is TRUE else self.emit(ops.XOR, condition, TRUE)

    def all(self, conditions: Iterable[Value]) -> Value:
        return self._join(ops.AND, conditions, TRUE, FALSE)

    def any(self, conditions: Iterable[Value]) -> Value:
        return self._join(ops.OR, conditions, FALSE, TRUE)

    def _join(self, opcode: Opcode, conditions: Iterable[Value], neutral: Value, absorbing: Value) -> Value:
        distinct = [condition for condition in dict.fromkeys(conditions) if condition is not neutral]
        if absorbing in distinct:
            return absorbing
        return functools.reduce(functools.partial(self.emit, opcode), distinct) if distinct else neutral

    def recompute(self, value: Value, definitions: Mapping[Value, Operation], known: dict[Value, Value]) -> Value:
        """Append copies of the operations that give a value, back to parameters and what is `known`."""
        if value not in known and (operation := definitions.get(value)):
            for operand in operation.operands:
                self.recompute(operand, definitions, known)
            self.repeat(operation, known)
        return known.get(value, value)

    def repeat(self, operation: Operation, known: dict[Value, Value]) -> None:
        """Append a copy of an operation. It is not `exact` without the guards and checks that came before it."""
        self.block.operations.append(copy := clone(operation, known))
        copy.attributes.pop("exact", None)

    def end(self, opcode: Opcode, *edges: Edge, condition: Value | None = None, **attributes: Any) -> None:
        """Append the block's terminator."""
        operands = [] if condition is None else [condition]
        self.block.operations.append(Operation(opcode, operands, [], attributes, self.location, edges))

    def leave_unless(self, condition: Value, way_out: Edge, **attributes: Any) -> None:
        onward = Block()
        self.end(ops.BRANCH, Edge(onward), way_out, condition=condition, **attributes)
        self.block = onward

    @contextlib.contextmanager
    def when(self, condition: Value) -> Iterator[list[Value]]:
        """Run what is appended only if the condition holds.

        Values that are put in the list are replaced there by ones that can be used afterwards, and are otherwise 0.
        """
        results: list[Value] = []
        if condition is TRUE:
            yield results
            return
        skip = Edge(Block())
        self.leave_unless(condition, skip)
        yield results
        self.end(ops.JUMP, Edge(skip.target, list(results)))
        skip.arguments = [zero(value.type) for value in results]
        self.block = skip.target
        results[:] = self.block.parameters = [Value(value.type) for value in results]
