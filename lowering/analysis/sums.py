"""Recognises the steps of running sums: additions to an accumulator that nothing else reads until the sum is complete.

An accumulator is a variable that a loop carries, an array element that a loop keeps adding to, or what remains of
either after unrolling. A formula that feeds on its own partial results, such as `x += r * x`, has none.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence

from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.flow import Flow
from bytewarp.tracer.mir.ir import Block, Function, Operation, Value

Steps = dict[Operation, int]
"""Additions and subtractions, each with the position of the operand that is the new term."""


def running_sum_steps(function: Function) -> Steps:
    flow = Flow(function)
    whole = _Region(flow.blocks)
    steps = _unrolled_steps(whole)
    for body in flow.loops().values():
        loop = _Region(body)
        for parameter in body[0].parameters:
            if parameter.type.is_float:
                steps |= _carried_steps(loop, parameter)
        steps |= _stored_steps(loop, whole)
    return steps


class _Region:
    """Some blocks, the first of which is their entry, and the definitions and uses of values within them."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        self.header = blocks[0]
        self.operations = [operation for block in blocks for operation in block.operations]
        self.definitions = {result: operation for operation in self.operations for result in operation.results}
        self.users: dict[Value, list[Operation]] = collections.defaultdict(list)
        self.parameters: dict[Value, list[Value]] = collections.defaultdict(list)
        """The block parameters that each value is passed to."""
        inside = set(blocks)
        for operation in self.operations:
            for value in operation.operands:
                self.users[value].append(operation)
            for edge in operation.edges:
                if edge.target in inside:
                    for parameter, value in zip(edge.target.parameters, edge.arguments, strict=True):
                        self.parameters[value].append(parameter)

    def only_user(self, value: Value) -> Operation | None:
        return self.users[value][0] if len(self.users[value]) == 1 else None


def _term(operation: Operation, total: Value) -> int | None:
    """Return the position of the other operand, if the operation adds that to a float `total` or subtracts it."""
    if operation.opcode not in (ops.ADD, ops.SUBTRACT) or not total.type.is_float:
        return None
    left, right = operation.operands
    if left is total:
        return None if right is total else 1
    return 0 if right is total and operation.opcode is ops.ADD else None


def _unrolled_steps(function: _Region) -> Steps:
    """Find the sums in which one place of the source adds to its own earlier result."""
    steps: Steps = {}
    for earlier in function.operations:
        if earlier.opcode in (ops.ADD, ops.SUBTRACT) and earlier.location is not None:
            later = function.only_user(earlier.result)
            if later and later.location == earlier.location and (term := _term(later, earlier.result)) is not None:
                steps[earlier] = steps[later] = term
    return steps


def _carried_steps(loop: _Region, accumulator: Value) -> Steps:
    """Follow a parameter of the header around the loop. Return no steps if anything else reads it on the way."""
    steps: Steps = {}
    others = set(loop.header.parameters) - {accumulator}
    reached: set[Value] = set()
    stack = [accumulator]
    while stack:
        total = stack.pop()
        following = list(loop.parameters[total])
        for user in loop.users[total]:
            if (term := _term(user, total)) is not None and user not in steps:
                steps[user] = term
            elif user.opcode is not ops.SELECT:
                return {}
            following.append(user.result)
        if not others.isdisjoint(following):
            return {}
        stack += [value for value in dict.fromkeys(following) if value not in reached and value is not accumulator]
        reached.update(following)
    return steps if accumulator in reached else {}


def _stored_steps(loop: _Region, function: _Region) -> Steps:
    """Find the arrays that the loop uses only as `array[index] += term`, with the same indices in each iteration."""
    accesses: dict[Value, list[Operation]] = collections.defaultdict(list)
    for operation in loop.operations:
        if operation.opcode is not ops.OFFSET:
            for pointer in (value for value in operation.operands if value.type.is_pointer):
                accesses[_base(pointer, function)].append(operation)
    steps: Steps = {}
    varying: set[Value] | None = None
    for base, operations in accesses.items():
        updates = dict(update for load in operations for update in _update(load, loop))
        if 2 * len(updates) == len(operations) and base not in loop.definitions:
            varying = _varying(loop) if varying is None else varying
            if varying.isdisjoint(operation.operands[0] for operation in operations):
                steps |= updates
    return steps


def _base(pointer: Value, function: _Region) -> Value:
    while (offset := function.definitions.get(pointer)) and offset.opcode is ops.OFFSET:
        pointer = offset.operands[0]
    return pointer


def _update(load: Operation, loop: _Region) -> Iterator[tuple[Operation, int]]:
    """Yield the step, if this loads an element only to add a term and store it back."""
    if load.opcode is ops.LOAD and len(load.results) == 1 and (step := loop.only_user(load.result)):
        if (term := _term(step, load.result)) is not None and (store := loop.only_user(step.result)):
            if store.opcode is ops.STORE and store.operands == [load.operands[0], step.result]:
                yield step, term


def _varying(loop: _Region) -> set[Value]:
    """Return the values that may differ between iterations. An inner loop's counter takes the same ones each time."""
    stack = [*loop.header.parameters, *(value for value, made in loop.definitions.items() if made.opcode.effects)]
    varying: set[Value] = set()
    while stack:
        if (value := stack.pop()) not in varying:
            varying.add(value)
            stack += [*loop.parameters[value], *(result for user in loop.users[value] for result in user.results)]
    return varying
