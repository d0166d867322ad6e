"""Reverses several iterations of a loop at once, where all lanes of a warp load one element in each.

The warp then sums the gradients of a whole *batch* in one transposing reduction, which leaves each sum in a lane of
its own, and adds them with one atomic. What is left over, and a warp whose lanes differ, goes one iteration at a time.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

from bytewarp.lowering.analysis.uniformity import reachable
from bytewarp.lowering.gradients import totals
from bytewarp.lowering.gradients.code import Code, Variable, device_operation, variable_assigned, variable_read
from bytewarp.lowering.intrinsics.arguments import ALL_LANES
from bytewarp.lowering.intrinsics.collectives import warp
from bytewarp.lowering.intrinsics.memory import atomic
from bytewarp.lowering.passes.cursor import clone_blocks
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.flow import reverse_postorder
from bytewarp.tracer.mir.ir import Block, Constant, Effect, Function, Operation, Value
from bytewarp.tracer.types import BOOL, F32, F64, I64, U64

_MAX_OPERATIONS, _MAX_PENDING = 2400, 32
"""The most operations in all the batches of a kernel, and the most gradients that one keeps in registers."""
_SIZES = 8, 4
_ZERO, _ONE = Constant(I64, 0), Constant(I64, 1)


class MirroredLoop(NamedTuple):
    """The mirror image of a loop: `test` goes on to the body while `iteration` is not zero."""

    test: Block
    iteration: Variable


def _agree(*values: Any) -> bool:
    if warp.active_mask() != ALL_LANES:
        return False
    same = True
    for value in values:
        same &= warp.shuffle(value, 0) == value
    return bool(warp.all(same))


def _in_any_lane(condition: Any) -> bool:
    return bool(warp.any(condition))


def _sum_each(*values: Any) -> tuple[Any, int]:
    return totals.sum_each(values), int(warp.lane())


_AGREE, _IN_ANY_LANE, _SUM_EACH = (
    device_operation(it, effects=Effect.ORDER, convergent=True) for it in (_agree, _in_any_lane, _sum_each)
)


def batch_mirrored_loops(function: Function, loops: list[MirroredLoop]) -> None:
    """The loops have none inside them, and write no array that they read. Their variables are not yet promoted."""
    room = _MAX_OPERATIONS
    for loop in loops:
        room -= _Batch(function, loop).attach(room)


class _Batch:
    def __init__(self, function: Function, loop: MirroredLoop) -> None:
        first = loop.test.successors[0]
        inside = reachable([first], lambda block: block is loop.test).keys() - {loop.test}
        self._body = body = [
            it for it in reverse_postorder(dataclasses.replace(function, blocks=[first])) if it in inside
        ]
        self._loop, self._location, self._parameters = loop, loop.test.terminator.location, function.parameters
        self._operations = operations = [it for block in body for it in block.operations]
        self._definitions = {value: it for it in operations for value in it.results}
        self._assigned = dict.fromkeys(filter(None, map(variable_assigned, operations)))
        self._inputs: dict[Variable | Value, None] = {loop.iteration: None}
        """What the addresses of the `_adds` are computed from. Lanes that agree on it have the same addresses."""
        self._adds = [it for it in operations if it.opcode is totals.ADD_IN_WARP and self._follow(it.operands[0])]
        # A guard only keeps 0 times infinity from being NaN. A batch that can be taken back looks for NaNs instead.
        self._speculates = not any(Effect.WRITE in it.opcode.effects for it in operations if it not in self._adds)

    def _follow(self, address: Value) -> bool:
        """Say whether an address depends on nothing that the loop changes but its count, and note its inputs."""
        inputs: dict[Variable | Value, None] = {}
        for value in self._chain(address, set()):
            made = self._definitions.get(value)
            if made is None or not made.operands:
                source = value if made is None else variable_read(made)
                if source is None or value.type.is_float or (source in self._assigned and source not in self._inputs):
                    return False
                inputs[source] = None
        self._inputs |= inputs
        return True

    def _chain(self, value: Value, seen: set[Value]) -> Iterator[Value]:
        if not isinstance(value, Constant) and value not in seen:
            seen.add(value)
            yield value
            for operand in self._definitions[value].operands if value in self._definitions else ():
                yield from self._chain(operand, seen)

    def attach(self, room: int) -> int:
        """Lead the loop into batches, if they help and fit. Return how many operations they take."""
        count, work = sum(len(it.attributes["offsets"]) for it in self._adds), len(self._operations)
        sizes = [it for it in _SIZES if it * count <= _MAX_PENDING and it * work <= room]
        if not (self._adds and sizes) or any(it.opcode.convergent or it.opcode is ops.CHECK for it in self._operations):
            return 0
        size, iteration, (onward, after) = sizes[0], self._loop.iteration, self._loop.test.terminator.edges
        code, left, turns = Code(Block(), self._location), Variable(I64), Variable(I64)
        onward.target, next_batch, whole, plain, done = code.block, Block(), Block(), Block(), Block()
        inputs = [code.get(it) if isinstance(it, Variable) else it for it in self._inputs if it not in self._parameters]
        agrees = code.emit(_AGREE, *[code.convert(it, U64) if it.type.is_pointer else it for it in inputs], type=BOOL)
        code.set(left, code.get(iteration))
        code.jump(next_batch)

        code.block = next_batch
        code.set(iteration, remaining := code.get(left))
        later = code.emit(ops.AND, code.emit(ops.SUBTRACT, remaining, _ONE), Constant(I64, -size))
        code.set(left, later)
        code.set(turns, length := code.emit(ops.SUBTRACT, remaining, later))
        code.branch(code.emit(ops.AND, agrees, code.emit(ops.EQUAL, length, Constant(I64, size))), whole, plain)

        code.block = whole
        self._append_batch(code, size, plain)
        code.jump(done)

        code.block = plain
        code.set(turns, turn := code.emit(ops.SUBTRACT, code.get(turns), _ONE))
        self._append_iteration(code, {}, False)
        code.branch(code.emit(ops.NOT_EQUAL, turn, _ZERO), plain, done)

        code.block = done
        code.branch(code.emit(ops.NOT_EQUAL, later, _ZERO), next_batch, after.target)
        return size * work

    def _append_batch(self, code: Code, size: int, plain: Block) -> None:
        """One that is taken back goes to `plain`."""
        before = {it: code.get(it) for it in self._assigned}
        pending = {
            add: [[totals.accumulator(value.type) for _ in range(size)] for value in add.operands[2:]]
            for add in self._adds
        }
        sums = {
            it: totals.accumulator(it.operands[0].type) for it in self._operations if it.opcode is totals.ACCUMULATE
        }
        for variable in (*sums.values(), *(it for rows in pending.values() for row in rows for it in row)):
            code.set(variable, variable.initial)
        for turn in range(size):
            kept = {add: [row[turn] for row in rows] for add, rows in pending.items()}
            self._append_iteration(code, kept | {it: [total] for it, total in sums.items()}, self._speculates)
        found = {
            add: code.append(_SUM_EACH, [code.get(it) for row in rows for it in row], [rows[0][0].type, I64])
            for add, rows in pending.items()
        }
        if self._speculates:
            results = [code.get(it) for it in (*self._assigned, *sums.values()) if it.type in (F32, F64)]
            has_nan: Value = Constant(BOOL, False)
            for value in (*results, *(total for total, _ in found.values())):
                has_nan = code.emit(ops.OR, has_nan, code.emit(ops.NOT_EQUAL, value, value))
            undo, onward = Code(Block(), self._location), Block()
            code.branch(code.emit(_IN_ANY_LANE, has_nan, type=BOOL), undo.block, onward)
            code.block = onward
            for variable, value in before.items():
                undo.set(variable, value)
            undo.jump(plain)
        for operation, total in sums.items():
            code.append(totals.ACCUMULATE, [code.get(total)], **operation.attributes)
        for add, (value, lane) in found.items():
            self._add(code, add, value, lane, before[self._loop.iteration], size)

    def _append_iteration(self, code: Code, kept: dict[Operation, list[Variable]], drops_guards: bool) -> None:
        """Append a copy of the body, in which some operations only add their values to variables."""
        copies, after = clone_blocks(self._body, {}), Block()
        for block, copy in zip(self._body, copies, strict=True):
            pairs, copy.operations = zip(block.operations, copy.operations, strict=True), []
            for original, operation in pairs:
                inner = Code(copy, operation.location)
                if original in kept:
                    for variable, value in zip(kept[original], operation.operands[-len(kept[original]) :], strict=True):
                        inner.set(variable, inner.add(inner.get(variable), value))
                    continue
                if drops_guards and "zero_guard" in operation.attributes:
                    operation.operands[0] = Constant(BOOL, False)
                copy.operations.append(operation)
            for edge in copy.terminator.edges:
                edge.target = after if edge.target is self._loop.test else edge.target
        code.jump(copies[0])
        code.block = after

    def _add(self, code: Code, add: Operation, total: Value, lane: Value, count: Value, size: int) -> None:
        """Add each lane's sum. `count` is that of the loop before the batch."""
        offsets, code.location = add.attributes["offsets"], add.location
        has_sum = code.emit(ops.LESS, lane, Constant(I64, size * len(offsets)))
        # If a sum is not zero, some lane made the load, so its address is valid.
        with code.when(code.emit(ops.AND, has_sum, code.emit(ops.NOT_EQUAL, total, Constant(total.type, 0.0)))):
            turn = code.emit(ops.AND, lane, Constant(I64, size - 1))
            iteration = code.emit(ops.SUBTRACT, code.emit(ops.SUBTRACT, count, _ONE), turn)
            reads = (value for value, it in self._definitions.items() if variable_read(it) is self._loop.iteration)
            pointer = code.recompute(add.operands[0], self._definitions, dict.fromkeys(reads, iteration))
            offset: Value = Constant(I64, offsets[0])
            for at, other in enumerate(offsets[1:], 1):
                is_before = code.emit(ops.LESS, lane, Constant(I64, size * at))
                offset = code.emit(ops.SELECT, is_before, offset, Constant(I64, other))
            place = code.emit(ops.OFFSET, pointer, offset, scale=total.type.size)
            code.emit(atomic.add, place, total, type=total.type, **totals.RELAXED)
