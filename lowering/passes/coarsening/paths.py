"""The part of a kernel that lanes run in lockstep, and the conditions under which a lane runs each block of it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from bytewarp.lowering.analysis.conditions import implied, writing_blocks
from bytewarp.lowering.passes.coarsening.addresses import Addresses
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Block, Edge, Value

_MAX_BRANCHES = 10
ALWAYS = (1 << (1 << _MAX_BRANCHES)) - 1
"""A truth table has a bit for each way in which the predicated branches can go."""

Outcome = tuple[Value, bool]


class Unprofitable(Exception):
    """The kernel is better left as it is."""


class Way(NamedTuple):
    """An edge that a lane takes if it runs `source` and the `outcome`, if there is one, holds."""

    source: Block
    edge: Edge
    outcome: Outcome | None


class Paths:
    """Sorts the branches of a kernel with no loops into guards, which all lanes must pass, and predicates."""

    def __init__(self, blocks: list[Block], addresses: Addresses) -> None:
        self._addresses, self._writing = addresses, writing_blocks(blocks)
        self.tables = {blocks[0]: ALWAYS}
        """When each block runs. One that only a failed guard leads to is left out."""
        self.ways: dict[Block, list[Way]] = {block: [] for block in blocks}
        """Those that lead to each block."""
        self.guards: dict[Block, Outcome] = {}
        self._branches = 0
        for block in blocks:
            if block in self.tables:
                self._leave(block)
        self.blocks = [block for block in blocks if block in self.tables]

    def parts(self, condition: Value, holds: bool) -> Iterator[Outcome]:
        """Yield simple outcomes that together are the same as this one."""
        definition = self._addresses.definitions.get(condition)
        parts = implied(definition, holds) if definition else []
        for part in parts:
            yield from self.parts(*part)
        if not parts:
            yield condition, holds

    def upper_bounds(self) -> list[int]:
        """Return the positions of the parameters by which the guards limit the working threads."""
        bounds = (self._addresses.upper_bound(*part) for guard in self.guards.values() for part in self.parts(*guard))
        return [bound for bound in bounds if bound is not None]

    def _leave(self, block: Block) -> None:
        last = block.terminator
        if last.opcode is ops.JUMP:
            self._follow(Way(block, last.edges[0], None), ALWAYS)
        elif last.opcode is ops.BRANCH:
            condition = last.operands[0]
            for holds, (edge, other) in ((True, last.edges), (False, last.edges[::-1])):
                if other.target.terminator.opcode is ops.EXIT or self._is_range_guard(block, holds, other):
                    self.guards[block] = condition, holds
                    self._follow(Way(block, edge, None), ALWAYS)
                    return
            if self._branches == _MAX_BRANCHES:
                raise Unprofitable
            table = ALWAYS // ((1 << (1 << self._branches)) + 1)  # Ones and zeros alternate in runs of 2 ** branches.
            self._branches += 1
            self._follow(Way(block, last.edges[0], (condition, True)), table)
            self._follow(Way(block, last.edges[1], (condition, False)), ALWAYS ^ table)

    def _is_range_guard(self, block: Block, holds: bool, other: Edge) -> bool:
        """Say whether a branch only keeps the threads outside some range from working, so that few lanes disagree."""
        if self.tables[block] != ALWAYS or other.target in self._writing:
            return False
        return all(self._addresses.is_monotonic(part) for part, _ in self.parts(block.terminator.operands[0], holds))

    def _follow(self, way: Way, table: int) -> None:
        target = way.edge.target
        self.ways[target].append(way)
        self.tables[target] = self.tables.get(target, 0) | self.tables[way.source] & table
