"""The API for writing a pass: visit each operation, look at what feeds it, and replace it."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from bytewarp.errors import Location
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.flow import reverse_postorder
from bytewarp.tracer.mir.ir import Block, Constant, Edge, Function, Module, Opcode, Operation, Value
from bytewarp.tracer.types import BOOL, Type


class Cursor:
    """A place in a function: just before `operation`."""

    operation: Operation
    block: Block

    def __init__(self, function: Function) -> None:
        self.function = function
        self._definitions: dict[Value, Operation] = {}
        self._replacements: dict[Value, Value] = {}
        self._output: list[Operation] = []
        self._replaced = False

    def definition(self, value: Value, opcode: Opcode | None = None) -> Operation | None:
        """Return the operation that gives a value, if there is one and it has this opcode."""
        found = self._definitions.get(value)
        return found if found is not None and opcode in (None, found.opcode) else None

    def users(self, value: Value) -> list[Operation]:
        """Return the operations that used a value when this was first asked, once for each use."""
        return self._users.get(value, [])

    @functools.cached_property
    def _users(self) -> dict[Value, list[Operation]]:
        users = collections.defaultdict(list)
        for operation in self.function.operations():
            for value in operation.operands:
                users[value].append(operation)
            for edge in operation.edges:
                for value in edge.arguments:
                    users[value].append(operation)
        return users

    def current(self, value: Value) -> Value:
        """Return what stands for a value now that its operation may have been replaced."""
        return self._replacements.get(value, value)

    def emit(self, opcode: Opcode, *operands: Value, type: Type | None = None, **attributes: Any) -> Value:
        """Insert an operation with one result. Its type follows from a core operation's operands, unless given.

        A sum or a product may be fused if the operation at the cursor may.
        """
        if "contract" in self.operation.attributes and opcode in (ops.ADD, ops.SUBTRACT, ops.MULTIPLY):
            attributes["contract"] = True
        result = Value(type or (BOOL if opcode in ops.COMPARISONS else operands[opcode is ops.SELECT].type))
        self.insert(Operation(opcode, list(operands), [result], attributes, self.operation.location))
        return result

    def insert(self, operation: Operation) -> None:
        """Insert any operation."""
        self._output.append(operation)
        for result in operation.results:
            self._definitions[result] = operation

    def replace(self, *values: Value) -> None:
        """Remove the operation, and let these values stand for its results."""
        self._replacements.update(zip(self.operation.results, values, strict=True))
        self._replaced = True

    def _walk(self, blocks: list[Block]) -> Iterator[Cursor]:
        replacements = self._replacements
        for block in blocks:
            self.block, self._output = block, []
            for operation in block.operations:
                if replacements:
                    substitute(operation, replacements)
                self.operation, self._replaced = operation, False
                yield self
                if not self._replaced:
                    self.insert(operation)
            block.operations = self._output


def substitute(operation: Operation, replacements: dict[Value, Value]) -> None:
    """Change an operation's operands, and the arguments on its edges."""
    operation.operands = list(map(replacements.get, operation.operands, operation.operands))
    for edge in operation.edges:
        edge.arguments = list(map(replacements.get, edge.arguments, edge.arguments))


def clone(operation: Operation, copies: dict[Value, Value]) -> Operation:
    """Return a copy that uses the `copies` of its operands, and add its results to them. Its edges lead as before."""
    results = [Value(value.type) for value in operation.results]
    edges = tuple(Edge(edge.target, edge.arguments) for edge in operation.edges)
    copy = Operation(
        operation.opcode, operation.operands, results, dict(operation.attributes), operation.location, edges
    )
    substitute(copy, copies)
    copies.update(zip(operation.results, results, strict=True))
    return copy


def clone_blocks(blocks: list[Block], values: dict[Value, Value]) -> list[Block]:
    """Copy blocks that are in order. An edge to any other block leads where it did."""
    copies = {it: Block([values.setdefault(old, Value(old.type)) for old in it.parameters]) for it in blocks}
    for block, copy in copies.items():
        copy.operations = [clone(operation, values) for operation in block.operations]
        for edge in copy.terminator.edges:
            edge.target = copies.get(edge.target, edge.target)
    return list(copies.values())


def conjunction(conditions: Sequence[Value], operations: list[Operation], location: Location | None) -> Value:
    """Append `and` of the conditions, as selects: these ignore a condition that is meaningless after a false one."""
    total = conditions[0]
    for condition in conditions[1:]:
        operations.append(Operation(ops.SELECT, [total, condition, Constant(BOOL, False)], [Value(BOOL)], {}, location))
        total = operations[-1].result
    return total


def is_speculable(operation: Operation) -> bool:
    """Say whether an operation may run where the program would not have run it."""
    opcode = operation.opcode
    if (opcode is ops.DIVIDE or opcode is ops.REMAINDER) and operation.results[0].type.is_integer:
        return isinstance(divisor := operation.operands[1], Constant) and divisor.value > 0
    return not (opcode.effects or opcode.convergent)


def rewrite(where: Module | Function) -> Iterator[Cursor]:
    """Stop at each reachable operation, after those that give its operands. Run the loop to its end.

    What the loop leaves unused stays in the function until `remove_dead_code`.
    """
    for function in where.functions.values() if isinstance(where, Module) else [where]:
        function.blocks = reverse_postorder(function)
        yield from Cursor(function)._walk(function.blocks)
