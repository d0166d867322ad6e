"""Proves that no two threads of a block meet in shared memory, or in a tile, without a barrier between them.

Every barrier is uniform, so at any time all threads are in the interval that follows one barrier. For each two
accesses in such an interval, the solver must refute that different threads reach them with overlapping addresses.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from bytewarp.errors import SafetyError
from bytewarp.lowering.analysis.accesses import Access
from bytewarp.lowering.analysis.facts import plus
from bytewarp.lowering.analysis.solver import All, Formula, constant, equal, is_impossible, less
from bytewarp.lowering.analysis.symbols import BlockShape, Pair, Subject, Thread
from bytewarp.lowering.analysis.uniformity import Uniformity, is_block_barrier, reachable
from bytewarp.lowering.safety import markers
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Block, Edge, Function, Operation, Value


class Contested(NamedTuple):
    """An access to memory that other threads of the block can reach."""

    access: Access
    arrays: frozenset[Hashable]


def end_blocks_at_barriers(function: Function) -> None:
    for block in function.blocks:  # The list grows by the rest of each block that is cut.
        for position, operation in enumerate(block.operations, 1):
            if is_block_barrier(operation):
                function.blocks.append(rest := Block([], block.operations[position:]))
                block.operations[position:] = [
                    Operation(ops.JUMP, [], location=operation.location, edges=(Edge(rest),))
                ]
                break


def _ends_in_barrier(block: Block) -> bool:
    return len(block.operations) > 1 and is_block_barrier(block.operations[-2])


def check_races(
    subject: Subject, uniformity: Uniformity, shape: BlockShape, contested: Mapping[Operation, Contested]
) -> None:
    blocks = subject.flow.blocks
    for start in (blocks[0], *(block.successors[0] for block in blocks if _ends_in_barrier(block))):
        interval = _Interval(subject, uniformity, start)
        found = [
            (block, contested[operation])
            for block in blocks
            if block in interval.blocks
            for operation in block.operations
            if operation in contested
        ]
        for (block, one), (other_block, other) in itertools.combinations_with_replacement(found, 2):
            a, b = one.access, other.access
            if (a.writes or b.writes) and not one.arrays.isdisjoint(other.arrays):
                if not (
                    a.atomic and b.atomic and a.size == b.size or interval.apart(shape, (block, a), (other_block, b))
                ):
                    raise _race(a, b, shape)


def _race(one: Access, other: Access, shape: BlockShape) -> SafetyError:
    memory = "shared memory" if one.operation.operands[0].type.space == "shared" else "a tile"
    hint = "give each thread places of its own, such as by its thread_idx, or use bw.atomic"
    how, related = "nothing shows that they write different elements here", []
    if one is not other:
        how = f"one {one.verb} here and another {other.verb}, perhaps the same element, with no barrier between"
        hint = f"put bw.sync_threads() between them, also where a loop goes round; or {hint}"
        related = [(f"the other {other.verb} here", other.operation.location)] if other.operation.location else []
    if None in shape:
        hint += ". If it depends on the block's shape, state that with kernel(block=...)"
    return SafetyError(f"two threads may race in {memory}: {how}", hint, one.operation.location, related)


class _Interval:
    """The blocks that threads can reach from one barrier, up to the next."""

    def __init__(self, subject: Subject, uniformity: Uniformity, start: Block) -> None:
        self._subject, self._uniformity = subject, uniformity
        self.blocks = reachable([start], _ends_in_barrier)
        self._onward: dict[Block, dict[Block, None]] = {}

    def _leads(self, source: Block, target: Block) -> bool:
        """Say whether a thread can go from the end of one block to another with no barrier."""
        if source not in self._onward:
            self._onward[source] = reachable(() if _ends_in_barrier(source) else source.successors, _ends_in_barrier)
        return target in self._onward[source]

    def _instance(self, at: Block, value: Value | None, home: Block) -> str | None:
        """Say which run of its definition gives a uniform value at a block, if that is the same for all threads."""
        uniformity = self._uniformity
        if not uniformity.is_uniform(value, home):
            return None
        if home not in self.blocks or not (at is home or self._leads(home, at)):
            return "the last before the interval"
        # All threads run it equally often, but for one that is on its way to fail.
        if home not in uniformity.parted and at in uniformity.after and not self._leads(at, home):
            return "the last of the interval"
        return None

    def apart(self, shape: BlockShape, *sides: tuple[Block, Access]) -> bool:
        pair = Pair(self._subject, shape)
        threads = [Thread(pair, functools.partial(self._instance, block)) for block, _ in sides]
        question = [threads[0].differs_from(threads[1]), self._overlap(threads, [access for _, access in sides])]
        # Most accesses are apart wherever they stand, and each condition that is left out makes the question smaller.
        if is_impossible([*question, *pair.facts]):
            return True
        branches = [self._subject.branches(block) for block, _ in sides]
        checks = [self._subject.checks(block, access.operation) for block, access in sides]
        for conditions in (branches, checks):
            for thread, own in zip(threads, conditions, strict=True):
                question += [thread.holds(*condition) for condition in own]
            if is_impossible([*question[:2], *pair.facts, *question[2:]]):
                return True
        return False

    def _overlap(self, threads: list[Thread], accesses: list[Access]) -> Formula:
        pointers = [access.operation.operands[0] for access in accesses]
        if pointers[0].type.space == "shared":
            a, b = (thread.form(pointer) for thread, pointer in zip(threads, pointers, strict=True))
            return All([less(a, plus(b, constant(accesses[1].size))), less(b, plus(a, constant(accesses[0].size)))])
        first, second = map(self._place_in_tile, pointers)
        if first is None or second is None:
            return All([])
        places = zip(first.operands[1:], second.operands[1:], strict=False)
        same = [equal(threads[0].form(a), threads[1].form(b)) for a, b in places]
        return All(
            [*same, equal(threads[0].warp(), threads[1].warp())] if first.attributes["owner"] == "warp" else same
        )

    def _place_in_tile(self, pointer: Value) -> Operation | None:
        """Return the marker that holds the element's coordinates, unless the pointer has come through a join."""
        made = self._subject.origins.definitions.get(pointer)
        if made is not None and made.opcode is ops.OFFSET:
            return self._place_in_tile(made.operands[0])
        return made if made is not None and made.opcode is markers.OWN else None
