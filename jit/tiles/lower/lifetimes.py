"""Where a value is live, and how far an operation can be put off."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator

from bytewarp.lowering.analysis.uniformity import reachable
from bytewarp.tiles import operations as tile_ops
from bytewarp.tiles.lower.graph import Graph
from bytewarp.tracer.mir.ir import Block, Edge, Operation


class Lifetime:
    """The code between an operation and the last of some others, which it dominates."""

    def __init__(self, graph: Graph, definition: Operation, users: Iterable[Operation]) -> None:
        self._graph, self._definition, self._users = graph, definition, {definition, *users}
        home = graph.homes[definition]
        self._entered: set[Block] = set()
        waiting = [graph.homes[user] for user in self._users]
        while waiting:
            if (block := waiting.pop()) is not home and block not in self._entered:
                self._entered.add(block)
                waiting += [source for source, _ in graph.flow.incoming[block]]
        self._blocks = [block for block in graph.flow.blocks if block is home or block in self._entered]

    def _last_use(self, block: Block) -> int | None:
        """Return the position at which the value dies within a block, if it does."""
        if self._entered.isdisjoint(block.successors):
            return max(place for place, it in enumerate(block.operations) if it in self._users)
        return None

    def operations(self) -> Iterator[Operation]:
        """Yield what runs after the definition and before a last use, and those uses."""
        for block in self._blocks:
            start = 0 if block in self._entered else block.operations.index(self._definition) + 1
            last = self._last_use(block)
            yield from block.operations[start : None if last is None else last + 1]

    def ends(self, but_after: Collection[Operation] = ()) -> Iterator[Operation | Edge]:
        """Yield the operations just before which the value is dead, and the edges on which it dies.

        Each path passes one of them, unless it fails a check.
        """
        for block in self._blocks:
            if (last := self._last_use(block)) is not None:
                yield from () if block.operations[last] in but_after else [block.operations[last + 1]]
                continue
            for edge in block.terminator.edges:
                if not (edge.target in self._entered or self._graph.only_fails(edge.target)):
                    yield edge


def latest_point(graph: Graph, start: Operation, stops: Callable[[Operation], bool]) -> Operation:
    """Return the last operation that runs once after each `start`, with none between the two that `stops`.

    It passes branches, but none that holds a product, so the products between the two are the same on every path.
    """
    block = graph.homes[start]
    following = block.operations[block.operations.index(start) + 1 :]
    while True:
        if found := next(filter(stops, following), None):
            return found
        meeting = graph.meeting(block)
        if meeting is None or not graph.flow.dominates(block, meeting):
            return block.terminator
        between = reachable(block.successors, {meeting}.__contains__).keys() - {meeting}
        if block in between or graph.loops_around(meeting) != graph.loops_around(block):
            return block.terminator
        if any(stops(it) or it.opcode is tile_ops.PRODUCT for each in between for it in each.operations):
            return block.terminator
        block, following = meeting, meeting.operations
