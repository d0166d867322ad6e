"""Sums an element's gradient in the thread at its position, where each thread reads at fixed distances from its own.

That thread stores the sum, so nothing is zeroed or added atomically. In a stencil, it repeats both sweeps for each
neighbour that read the element, and keeps only the terms for it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from bytewarp.lowering.analysis.accesses import Access, is_tile_operation
from bytewarp.lowering.analysis.facts import plus
from bytewarp.lowering.gradients.addresses import ZERO, Addresses, Argument
from bytewarp.lowering.gradients.code import Code, Variable
from bytewarp.lowering.gradients.totals import ACCUMULATE, accumulator
from bytewarp.lowering.passes.cursor import clone_blocks
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Block, Constant, Effect, Function, Opcode, Operation, Value
from bytewarp.tracer.types import I64, Type

Shift = tuple[int, ...]
"""How far an element lies from the thread that reads it, along each axis of the launch."""
NO_SHIFT: Shift = (0, 0, 0)
_MAX_TOTALS = 16


class Gather(NamedTuple):
    """The loads of one array."""

    array: Argument
    axes: tuple[int, ...]
    """For each of its axes, that of the launch whose `global_id` it follows, or -1 for a constant position."""
    terms: dict[tuple[Operation, int], tuple[Shift, Variable]]
    """For each result of each load."""
    totals: dict[tuple[int, ...], Variable]
    """By the constant positions, and then the part of a complex number."""

    @property
    def shifts(self) -> set[Shift]:
        return {shift for shift, _ in self.terms.values()}

    def reach(self, block: Sequence[int]) -> tuple[int, ...]:
        """Return the `reach` of a `GradientOf`."""
        *counts, parts = (max(column) + 1 for column in zip(*self.totals, strict=True))
        is_dense = math.prod(counts) * parts == len(self.totals) and parts == self.array.role.parts
        return tuple(
            block[axis] if axis >= 0 else count * is_dense for axis, count in zip(self.axes, counts, strict=True)
        )

    def store(self, code: Code, shadow: Value, type: Type, position: Callable[[int], Value]) -> None:
        array, one = self.array, Constant(I64, 1)
        extents = [code.convert(it, I64) for it in array.extents]
        strides = [*(code.convert(it, I64) for it in array.strides), one]
        own = [position(axis) if axis >= 0 else None for axis in self.axes]
        for (*fixed, part), total in self.totals.items():
            index = [it or Constant(I64, number) for it, number in zip(own, fixed, strict=True)]
            tests = [code.emit(ops.LESS, *pair) for pair in zip(index, extents, strict=True)]
            with code.when(functools.reduce(functools.partial(code.emit, ops.AND), tests)):
                terms = [code.emit(ops.MULTIPLY, *pair, exact=True) for pair in zip(index, strides, strict=True)]
                count = functools.reduce(functools.partial(code.emit, ops.ADD, exact=True), terms)
                place = code.emit(ops.OFFSET, shadow, count, scale=type.size * array.role.parts)
                code.store(code.offset(place, part, type.size), code.convert(code.get(total), type))
            code.set(total, total.initial)


def find_gather(addresses: Addresses, loads: list[Access]) -> Gather | None:
    """Describe all the accesses of an array that is only read, if they have this form."""
    (thread,), found = addresses.threads(1), None
    for load in loads:
        place = None if is_tile_operation(load.operation) else addresses.place(thread, load)
        if place is None or load.atomic:
            return None
        array, axes, distances = place.array, [], []
        for axis, coordinate in enumerate(place.coordinates, 1):
            unit = array.itemsize if axis == len(place.coordinates) else 1
            gaps = {it: plus(coordinate, thread.global_id[it], -unit) for it in addresses.kind.axes} | {-1: coordinate}
            match = next(((it, gap[1]) for it, gap in gaps.items() if gap[0] == ZERO[0]), None)
            if match is None:
                return None
            axes.append(match[0])
            distances.append(match[1])
        found = found or Gather(array, tuple(axes), {}, {})
        is_alike = found.axes == tuple(axes) and found.array.role.same_as == array.role.same_as
        if not (
            is_alike and sorted(it for it in axes if it >= 0) == [*addresses.kind.axes] and addresses.is_inside(load)
        ):
            return None
        for number, value in enumerate(load.operation.results):
            last, rest = divmod(distances[-1] + number * value.type.size, array.itemsize)
            steps = [*distances[:-1], last]
            fixed = [step if axis < 0 else 0 for axis, step in zip(axes, steps, strict=True)]
            if rest % value.type.size or min(fixed) < 0:
                return None
            total = found.totals.setdefault((*fixed, rest // value.type.size), accumulator(value.type))
            shift = tuple(steps[axes.index(axis)] if axis in axes else 0 for axis in range(3))
            found.terms[load.operation, number] = shift, total
    return found if found and len(found.totals) <= _MAX_TOTALS else None


def repeat_for_neighbours(function: Function, end: Code, shifts: set[Shift], type: Type) -> None:
    """Run the backward kernel, which returns at `end`, first as each neighbour. `type` is that of a `global_id`."""
    original, parameters = function.blocks, function.parameters
    code = Code(Block(parameters), end.location)
    function.blocks = [code.block]
    for shift in sorted(shifts - {NO_SHIFT}):
        own, tests = {}, []
        for axis, distance in enumerate(shift):
            if distance:
                position, count = (
                    code.convert(code.emit(Opcode.registry[it], type=type, axis=axis), I64)
                    for it in ("global_id", "global_size")
                )
                own[axis] = code.emit(ops.ADD, position, Constant(I64, -distance), exact=True)
                bounds = (Constant(I64, -1), own[axis]) if distance > 0 else (own[axis], count)
                tests.append(code.emit(ops.LESS, *bounds))
        copies, after = clone_blocks(original, dict(zip(parameters, parameters, strict=True))), Block()
        copies[0].parameters = []
        for block in copies:
            block.operations = [it for it in block.operations if _is_kept(it, shift)]
            for operation in block.operations:
                if operation.opcode.name == "global_id" and operation.attributes["axis"] in own:
                    operation.operands = [own[operation.attributes["axis"]]]
                    operation.opcode, operation.attributes = ops.CONVERT, {}
            if block.terminator.opcode is ops.RETURN:
                block.operations.pop()
                Code(block, end.location).jump(after)
        code.branch(functools.reduce(functools.partial(code.emit, ops.AND), tests), copies[0], after)
        function.blocks += [*copies, after]
        code.block = after
    code.jump(original[0])
    original[0].parameters = []
    for block in original:
        block.operations = [it for it in block.operations if it.attributes.get("shift", NO_SHIFT) == NO_SHIFT]
    function.blocks += original


def _is_kept(operation: Operation, shift: Shift) -> bool:
    if operation.opcode is ACCUMULATE:
        return operation.attributes.get("shift") == shift
    return Effect.WRITE not in operation.opcode.effects
