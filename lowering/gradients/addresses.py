"""Proves which threads of a launch can reach an element of an array argument, with the race prover's model of integers.

An address is taken apart into a coordinate along each axis, of which the last counts bytes. Within an array's bounds,
two accesses overlap only where all their coordinates do.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from bytewarp.lowering.analysis.accesses import Access, is_ours, is_tile_operation
from bytewarp.lowering.analysis.facts import Linear, plus
from bytewarp.lowering.analysis.solver import (
    Either,
    Formula,
    at_most,
    constant,
    equal,
    is_impossible,
    less,
    scaled,
    unequal,
)
from bytewarp.lowering.analysis.symbols import Pair, Subject, Thread
from bytewarp.lowering.analysis.uniformity import reachable
from bytewarp.lowering.gradients.launch import ArrayRole, LaunchKind
from bytewarp.lowering.intrinsic import Intrinsic
from bytewarp.lowering.operations import POSITIONS
from bytewarp.lowering.passes.cursor import is_speculable
from bytewarp.tracer import types
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Block, Constant, Module, Value

_MAX_ACCESSES = 16
"""Proofs take time in the square of the number of accesses to an array, so more than this all count as shared."""
_MAX_FACTS = 64
"""A larger question takes long, and is rarely refuted."""
_MAX_CONDITIONS = 4
_SIZES = "block_dim", "grid_dim", "global_size"
ZERO = constant(0)


class Argument(NamedTuple):
    """The parameters of an array of floats."""

    pointer: Value
    role: ArrayRole
    itemsize: int
    extents: list[Value]
    strides: list[Value]
    """In elements, along all axes but the last."""


class Place(NamedTuple):
    """The element that one execution of an access reaches, given the `facts`."""

    array: Argument
    coordinates: list[Linear]
    facts: list[Formula]
    owner: list[Linear]
    """Executions with equal owners follow one another in the order of the program."""
    within: list[Linear]
    """Tells apart the elements that one execution reaches at once."""


class GridThread(Thread):
    """One of two threads anywhere in a launch."""

    def __init__(self, pair: Pair, kind: LaunchKind, invariant: set[Value]) -> None:
        super().__init__(pair, lambda value, home: value in invariant or None)
        self.pair, self.block = pair, [ZERO] * 3
        self._registers: dict[tuple[str, int], Linear] = {}
        for axis, size in enumerate(kind.block):
            blocks = pair.atom(("blocks", axis)) if axis in kind.axes else constant(1)
            if axis in kind.axes:
                self.block[axis] = pair.atom((self, "block", axis))
                pair.facts += [at_most(ZERO, self.block[axis]), less(self.block[axis], blocks)]
            self._registers |= {
                ("block_idx", axis): self.block[axis],
                ("grid_dim", axis): blocks,
                ("global_id", axis): plus(self.position[axis], self.block[axis], size),
                ("global_size", axis): scaled(blocks, size),
            }
        self.global_id = [self._registers["global_id", axis] for axis in range(3)]

    def form(self, value: Value) -> Linear:
        made = self.pair.subject.origins.definitions.get(value)
        if made and made.opcode.name in POSITIONS and is_ours(made):
            return self._registers.get((made.opcode.name, made.attributes["axis"])) or super().form(value)
        form = super().form(value)
        if value.type.kind == "unsigned":  # A bounds check rules out a negative index by this alone.
            self.pair.facts.append(at_most(ZERO, form))
        return form


class Addresses:
    """Answers for the kernel as it is when this is made. Whatever cannot be proved is denied."""

    def __init__(self, module: Module, kind: LaunchKind, roles: Mapping[Value, ArrayRole]) -> None:
        self.kind, self.subject = kind, Subject(module)
        self.definitions = self.subject.origins.definitions
        self.blocks = {it: block for block in self.subject.flow.blocks for it in block.operations}
        named = dict(zip((it.name for it in module.parameters), module.kernel.parameters, strict=True))
        self.arguments: dict[Value, Argument] = {}
        for name, pointer in named.items():
            if (role := roles.get(pointer)) and role.element:
                extents, strides = (
                    [named[it] for it in named if it.startswith(f"{name}.{part}[")] for part in ("shape", "strides")
                )
                itemsize = types.named(role.element).size * role.parts
                if len(strides) == len(extents) - 1:
                    self.arguments[pointer] = Argument(pointer, role, itemsize, extents, strides)
        self.invariant = set(module.kernel.parameters)
        """The values that are the same throughout the launch, and can be computed anywhere."""
        for operation in self.blocks:
            is_size = operation.opcode.name in _SIZES and is_ours(operation)
            if is_size or (is_speculable(operation) and not isinstance(operation.opcode, Intrinsic)):
                if all(map(self.is_invariant, operation.operands)):
                    self.invariant.update(operation.results)
        self.is_inside = functools.cache(self._is_inside)

    def is_invariant(self, value: Value) -> bool:
        return isinstance(value, Constant) or value in self.invariant

    def threads(self, count: int) -> list[GridThread]:
        pair = Pair(self.subject, self.kind.block)
        return [GridThread(pair, self.kind, self.invariant) for _ in range(count)]

    def loops_around(self, access: Access) -> list[Block]:
        return [header for header, body in self.subject.loops.items() if self.blocks[access.operation] in body]

    # Coordinates.

    def place(self, thread: GridThread, access: Access) -> Place | None:
        pointer, steps = access.operation.operands[0], []
        while (made := self.definitions.get(pointer)) and made.opcode is ops.OFFSET:
            pointer = made.operands[0]
            steps.append((made.operands[1], made.attributes["scale"]))
        if (array := self.arguments.get(pointer)) is None or access.operation not in self.blocks:
            return None
        coordinates = [ZERO] * len(array.extents)
        for index, scale in steps:
            self.spread(thread, array, coordinates, index, scale)
        return Place(array, coordinates, [], [*thread.block, *thread.position], [])

    def spread(self, thread: GridThread, array: Argument, coordinates: list[Linear], value: Value, scale: int) -> None:
        """Add `value * scale` bytes to the coordinates."""
        made = self.definitions.get(value)
        opcode, operands = (made.opcode, made.operands) if made and made.attributes.get("exact") else (None, [])
        for index, step in [(None, value), *(itertools.permutations(operands) if opcode is ops.MULTIPLY else ())]:
            if index is not None and isinstance(step, Constant):
                return self.spread(thread, array, coordinates, index, scale * step.value)
            if direction := self.direction(array, step, scale):
                axis, count = direction
                coordinates[axis] = plus(coordinates[axis], thread.form(index) if index else constant(1), count)
                return
        if opcode is ops.ADD:
            for term in operands:
                self.spread(thread, array, coordinates, term, scale)
        else:
            coordinates[-1] = plus(coordinates[-1], thread.form(value), scale)

    def direction(self, array: Argument, value: Value, scale: int) -> tuple[int, int] | None:
        """Return the one coordinate that `value * scale` bytes change, if by a constant, and that constant."""
        made, (count, rest) = self.definitions.get(value), divmod(scale, array.itemsize)
        if isinstance(value, Constant):
            return len(array.strides), value.value * scale
        if (
            made
            and made.opcode is ops.MULTIPLY
            and made.attributes.get("exact")
            and isinstance(made.operands[1], Constant)
        ):
            return self.direction(array, made.operands[0], scale * made.operands[1].value)
        return None if rest or (axis := self._stride_axis(array, value)) is None else (axis, count)

    def _stride_axis(self, array: Argument, value: Value) -> int | None:
        """The tracer widens a stride, and masks the low bits that its alignment clears anyway."""
        made = self.definitions.get(value)
        if made and made.opcode is ops.CONVERT and value.type is types.I64:
            value, made = made.operands[0], self.definitions.get(made.operands[0])
        if made and made.opcode is ops.AND and isinstance(made.operands[1], Constant):
            value = made.operands[0]
        return array.strides.index(value) if value in array.strides else None

    def _is_inside(self, access: Access) -> bool:
        """Say whether each coordinate but the first lies within its axis. In a reshaped view, it need not."""
        for axis in itertools.count(1):
            (thread,) = self.threads(1)
            if (place := self.place(thread, access)) is None or axis == len(place.coordinates):
                return place is not None
            extent, start = place.array.extents[axis], place.coordinates[axis]
            size, unit = (access.size, place.array.itemsize) if axis == len(place.coordinates) - 1 else (1, 1)
            outside = Either([less(start, ZERO), less(scaled(thread.form(extent), unit), plus(start, constant(size)))])
            related = (it for it in self._conditions(access) if self._mentions(it[0], extent))
            nearest = (related, self.subject.branches(self.blocks[access.operation]))
            conditions = dict.fromkeys(it for each in nearest for it in itertools.islice(each, _MAX_CONDITIONS))
            known = [thread.holds(*it) for it in conditions]
            if len(thread.pair.facts) > _MAX_FACTS or not is_impossible(
                [outside, *place.facts, *known, *thread.pair.facts]
            ):
                break
        return False

    def _mentions(self, value: Value, parameter: Value, depth: int = 3) -> bool:
        made = self.definitions.get(value) if depth else None
        return value is parameter or any(
            self._mentions(it, parameter, depth - 1) for it in (made.operands if made else ())
        )

    def _conditions(self, access: Access) -> Iterator[tuple[Value, bool]]:
        """Yield what a thread knows when it comes to an access."""
        subject, block = self.subject, self.blocks[access.operation]
        start = itertools.takewhile(lambda it: it is not access.operation, subject.flow.blocks[0].operations)
        yield from ((it.operands[0], True) for it in start if it.opcode is ops.ASSUME)
        yield from subject.checks(block, access.operation)
        yield from subject.branches(block)

    # Overlap.

    def are_private(self, accesses: list[Access]) -> bool:
        """Say whether no element is reached by two threads, given all the accesses to some arrays."""
        keys = ((it.size, self.blocks.get(it.operation), it.operation.operands[0]) for it in accesses)
        distinct = [
            *{
                it if is_tile_operation(it.operation) else key: it for key, it in zip(keys, accesses, strict=True)
            }.values()
        ]
        pairs = [*zip(distinct, distinct, strict=True), *itertools.combinations(distinct, 2)]
        return len(distinct) <= _MAX_ACCESSES and all(self._are_apart(*pair, in_one_owner=False) for pair in pairs)

    def are_disjoint(self, accesses: list[Access]) -> bool:
        """Say whether private accesses reach no element twice, not even in one thread."""
        pairs = itertools.combinations_with_replacement(accesses, 2)
        return len(accesses) <= _MAX_ACCESSES and all(
            self._are_apart(*pair, in_one_owner=True) for pair in pairs if self._may_follow(*pair)
        )

    def _may_follow(self, one: Access, other: Access) -> bool:
        """Say whether one thread may make both accesses."""
        first, second = self.blocks[one.operation], self.blocks[other.operation]
        if first is second and one is not other:
            return True
        return second in reachable(first.successors) or first in reachable(second.successors)

    def _are_apart(self, one: Access, other: Access, in_one_owner: bool) -> bool:
        """Refute an overlap between two owners or, with `in_one_owner`, between any two executions."""
        threads = self.threads(2)
        a, b = self.place(threads[0], one), self.place(threads[1], other)
        if a is None or b is None or a.array.role.same_as != b.array.role.same_as:
            return not (a is None or b is None)
        is_flat = all(it == ZERO for it in (*a.coordinates[:-1], *b.coordinates[:-1]))
        if not (is_flat or (self.is_inside(one) and self.is_inside(other))):
            return False
        (*outer, start), (*other_outer, other_start) = a.coordinates, b.coordinates
        question = [*map(equal, outer, other_outer), *a.facts, *b.facts]
        question += [
            less(start, plus(other_start, constant(other.size))),
            less(other_start, plus(start, constant(one.size))),
        ]
        distinct = [
            *zip(a.owner, b.owner, strict=False),
            *(zip(a.within, b.within, strict=True) if one is other else ()),
        ]
        if in_one_owner:
            # These are the unknowns by which `Thread` counts a loop's iterations.
            atom = threads[0].pair.atom
            distinct += [(atom((it, threads[0])), atom((it, threads[1]))) for it in self.loops_around(one)]
        are_alike = is_tile_operation(one.operation) == is_tile_operation(other.operation)
        if one is other or (are_alike and not in_one_owner):
            question.append(Either([unequal(left, right) for left, right in distinct if left != right]))
        facts = threads[0].pair.facts
        if len(facts) > _MAX_FACTS:
            return False
        if is_impossible([*question, *facts]):
            return True
        known = [
            thread.holds(*condition)
            for thread, access in zip(threads, (one, other), strict=True)
            for condition in itertools.islice(self.subject.branches(self.blocks[access.operation]), _MAX_CONDITIONS)
        ]
        return bool(known) and len(facts) <= _MAX_FACTS and is_impossible([*question, *known, *facts])
