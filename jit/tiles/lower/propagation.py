"""Gives each tile a layout. The choice decides only speed: where two layouts meet, the tile moves between them."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from bytewarp.tiles import operations as tile_ops
from bytewarp.tiles.lower.graph import Graph
from bytewarp.tiles.lower.layouts import Layout, Shape, coalesced, striped
from bytewarp.tiles.lower.memory import View
from bytewarp.tiles.lower.moves import Affine
from bytewarp.tiles.lower.products import Product
from bytewarp.tracer.mir.ir import Operation, Value


class _Link(NamedTuple):
    """The layout for `target` that costs nothing, given that of `source`, if there is one."""

    source: Value
    target: Value
    derive: Callable[[Layout], Layout | None] = lambda layout: layout


def inverse(axes: tuple[int | None, ...], ndim: int) -> list[int | None]:
    """Return the axes that undo the transposition of a tile with `ndim` axes."""
    return [axes.index(axis) if axis in axes else None for axis in range(ndim)]


def _links(graph: Graph, free: Collection[Value]) -> tuple[list[_Link], list[_Link]]:
    """Return the links from operands to results, and those that lead back."""
    same = [pair for pair in graph.copies() if pair[0] in graph.types]
    forward, backward, reduced = [], [], []
    for operation in graph.operations:
        opcode, results = operation.opcode, operation.results
        tiles = [value for value in operation.operands if value in graph.types]
        same += [(results[0], other) for other in results[1:] if other in graph.types]
        if opcode is tile_ops.MAP:
            for tile in tiles:
                if (shape := graph.types[tile].shape) == graph.types[results[0]].shape:
                    same.append((tile, results[0]))
                else:
                    backward.append(_Link(results[0], tile, operator.methodcaller("projected", shape)))
        elif opcode is tile_ops.TRANSPOSE and tiles:
            axes = operation.attributes["axes"]
            back = inverse(axes, len(graph.types[tiles[0]].shape))
            forward.append(_Link(tiles[0], results[0], operator.methodcaller("transposed", axes)))
            backward.append(_Link(results[0], tiles[0], operator.methodcaller("transposed", back)))
        elif opcode is tile_ops.REDUCE and tiles:
            reduced.append(
                _Link(tiles[0], results[0], operator.methodcaller("projected", operation.attributes["shape"]))
            )
        elif opcode in (tile_ops.AWAIT, tile_ops.SCAN) and results:
            same.append((operation.operands[0], results[0]))
        elif opcode in (tile_ops.GATHER, tile_ops.PRODUCT):
            same += [(tile, results[0]) for tile in operation.operands[1 + (opcode is tile_ops.PRODUCT) :]]
        if opcode is tile_ops.GATHER and (affine := Affine.of(operation, graph.types[tiles[0]].shape)):
            forward.append(_Link(tiles[0], results[0], functools.cache(affine.forward)))
            backward.append(_Link(results[0], tiles[0], functools.cache(affine.backward)))
    forward += [_Link(source, target) for source, target in same]
    backward += [_Link(target, source) for source, target in same]

    def binding(links: list[_Link]) -> list[_Link]:
        return [link for link in links if link.source not in free and link.target not in free]

    return binding(forward) + reduced, binding(backward)


def choose_layouts(
    graph: Graph,
    threads: int,
    views: Mapping[Operation, View],
    products: Mapping[Operation, Product],
    free: Collection[Value],
    fragments: Collection[Operation],
    rows: Mapping[Shape, Layout],
) -> dict[Value, Layout]:
    """Spread the layouts that products fix, and then those that suit memory, from the largest tile down.

    A `free` tile is as cheap in any layout, so it takes that of whatever it meets. The products among
    `fragments` take A from registers if it has the layout for that. `rows` has the layouts of unaligned shapes.
    """
    layouts = {operation.result: plan.sums for operation, plan in products.items()}
    awaited = {it.operands[0] for it in graph.operations if it.opcode is tile_ops.AWAIT and it.results}
    layouts |= {it.operands[-1]: plan.sums for it, plan in products.items() if awaited.intersection(it.operands[2:])}
    wishes = [(it.operands[0], products[it].a) for it in fragments]
    for operation in graph.operations:
        if operation.opcode is tile_ops.FROM_VALUES:
            layouts[operation.result] = striped(operation.attributes["shape"], threads)
        elif operation.opcode is tile_ops.VALUES and operation.operands[0] in graph.types:
            wishes.append((operation.operands[0], striped(graph.types[operation.operands[0]].shape, threads)))
    forward, backward = _links(graph, free)

    def follow(links: list[_Link]) -> bool:
        known = len(layouts)
        for source, target, derive in links:
            if source in layouts and target not in layouts and (layout := derive(layouts[source])):
                layouts[target] = layout
        return len(layouts) > known

    def settle(token: Value, layout: Layout) -> None:
        layouts.setdefault(token, layout)
        while follow(forward) or follow(backward):
            pass

    for token, layout in [*list(layouts.items())[:1], *wishes]:
        settle(token, layout)
    moved = {it.results[0] if it.results else it.operands[-1]: view for it, view in reversed(list(views.items()))}
    for token in sorted(graph.types, key=lambda it: (-math.prod(graph.types[it].shape), it not in moved)):
        if token not in layouts:
            shape = graph.types[token].shape
            alike = [view for view in views.values() if view.shape == shape and view.axis is not None]
            own = moved[token].axis if token in moved else None
            axis = own if own is not None else alike[0].axis if alike else len(shape) - 1
            vector = max((view.vector for view in alike if view.axis == axis), default=1)
            while vector > 1 and vector * threads >= 2 * math.prod(shape):  # It would leave threads idle.
                vector //= 2
            settle(token, rows.get(shape) or coalesced(shape, threads, axis or 0, vector))
    return layouts
