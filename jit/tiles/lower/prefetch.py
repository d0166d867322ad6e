"""Starts the tile that a loop will load in its next iteration on its way to the L2 cache.

A block waits for each plain load, and then asks for nothing while it computes. This keeps the memory busy meanwhile.
Plain streams are left alone: their loops are light, so the registers that a prefetch takes cost more than it saves.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable

from bytewarp.lowering.analysis.accesses import is_tile_operation
from bytewarp.lowering.intrinsics.memory import access
from bytewarp.lowering.passes.code import Code
from bytewarp.lowering.passes.cursor import is_speculable
from bytewarp.tiles.lower.builder import Builder, Int
from bytewarp.tiles.lower.graph import Graph, can_fail
from bytewarp.tiles.lower.memory import View
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Block, Operation, Value
from bytewarp.tracer.types import GLOBAL

_LINE_BYTES = 64
_MAX_LINES_PER_THREAD = 4


class NextTile:
    """Where a load reads in the next iteration of its loop. Build it before the kernel is rewritten."""

    def __init__(self, graph: Graph, view: View, header: Block) -> None:
        self._view, body = view, graph.loops[header]
        self._inner = {value for block in body if block is not header for value in block.parameters}
        self._definitions = {value: it for block in body for it in block.operations for value in it.results}
        (_, back), *others = graph.flow.back_edges(header)
        self._steps = dict(zip(header.parameters, back.arguments, strict=True))
        self._tests = header.terminator.operands
        stays = [edge.target in body for edge in header.terminator.edges]
        sizes = [it for it in (*view.extents, *view.strides) if isinstance(it, Value)]
        counters = self._counters([view.pointer, *sizes, *self._tests])
        self._counted = [it for it in header.parameters if it in (counters or ())]
        self.is_known = (
            not others
            and stays == [True, False]
            and counters is not None
            and bool(self._counters([view.pointer]))
            and self._counters(map(self._steps.__getitem__, counters)) is not None
        )

    def _counters(self, values: Iterable[Value]) -> set[Value] | None:
        """Return the loop's variables from which arithmetic alone gives the values, or None if it does not."""
        waiting, seen = list(values), set[Value]()
        while waiting:
            seen.add(value := waiting.pop())
            if value in self._inner:
                return None
            if made := self._definitions.get(value):
                if not is_speculable(made) or is_tile_operation(made) or can_fail(made):
                    return None
                waiting += [it for it in made.operands if it not in seen]
        return seen & self._steps.keys()

    def prefetch(self, builder: Builder) -> None:
        code, view, current = Code(builder.block, builder.location), self._view, dict[Value, Value]()
        known = {it: code.recompute(self._steps[it], self._definitions, current) for it in self._counted}

        def following(number: Int) -> Int:
            return code.recompute(number, self._definitions, known) if isinstance(number, Value) else number

        goes_on, pointer = (code.recompute(it, self._definitions, known) for it in (*self._tests, view.pointer))
        extents, strides = (tuple(map(following, numbers)) for numbers in (view.extents, view.strides))
        view = view._replace(pointer=pointer, extents=extents, strides=strides)
        builder.branch(goes_on, functools.partial(_prefetch, builder, view))


def next_tile(builder: Builder, graph: Graph, read: Operation, view: View) -> NextTile | None:
    """Plan the prefetch for a plain load, if it has one."""
    headers = graph.loops_around(graph.homes[read])
    if not headers or builder.options.target != "cuda" or view.pointer.type is not GLOBAL or view.axis is None:
        return None
    if view.shape[view.axis] * view.type.size < _LINE_BYTES or _lines(view) > _MAX_LINES_PER_THREAD * builder.threads:
        return None
    header = max(headers, key=graph.flow.rank.__getitem__)
    if not all(graph.flow.dominates(graph.homes[read], latch) for latch, _ in graph.flow.back_edges(header)):
        return None
    found = NextTile(graph, view, header)
    return found if found.is_known else None


def _counts(view: View) -> list[int]:
    """Return the shape in cache lines."""
    return [-(-size * view.type.size // _LINE_BYTES) if n == view.axis else size for n, size in enumerate(view.shape)]


def _lines(view: View) -> int:
    return math.prod(_counts(view))


def _prefetch(builder: Builder, view: View) -> None:
    calculate, counts, (extents, _) = builder.calculate, _counts(view), view.clipped(builder)
    for first in range(0, _lines(view), builder.threads):
        line, position = calculate(ops.ADD, builder.rank, first), []
        for axis, count in enumerate(counts):
            index = calculate(ops.DIVIDE, line, math.prod(counts[axis + 1 :]))
            index = calculate(ops.REMAINDER, index, count) if axis else index
            position.append(calculate(ops.MULTIPLY, index, _LINE_BYTES // view.type.size if axis == view.axis else 1))
        is_inside = builder.all_of(map(functools.partial(calculate, ops.LESS), position, extents))
        builder.branch(is_inside, functools.partial(builder.emit, access.prefetch, [view.address(builder, position)]))
