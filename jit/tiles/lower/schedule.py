"""Places the waits for products by `wgmma`, and the points at which TMA streams release their buffers and close.

A product is awaited as late as may be. A running sum whose operands lie in shared memory stays in flight round its
loop, and its operands are released one iteration later.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from bytewarp.lowering.passes.waits import WAIT_IF_CHECKED
from bytewarp.tiles import operations as tile_ops
from bytewarp.tiles.lower.buffers import Buffers, may_signal
from bytewarp.tiles.lower.graph import Graph, can_fail, used_by
from bytewarp.tiles.lower.lifetimes import Lifetime, latest_point
from bytewarp.tiles.lower.products import Method, Product
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Block, Edge, Operation, Value

_MAX_PENDING = 7


def schedule(
    graph: Graph, buffers: Buffers, products: Mapping[Operation, Product], formulas: Collection[Value]
) -> None:
    """Add the operations `tile_await`, `tile_release` and `tile_close` to a kernel."""
    _Scheduler(graph, buffers, products, formulas).run()


class _Scheduler:
    def __init__(
        self, graph: Graph, buffers: Buffers, products: Mapping[Operation, Product], formulas: Collection[Value]
    ) -> None:
        self._graph, self._buffers = graph, buffers
        self._products = [operation for operation, plan in products.items() if plan.method is Method.WGMMA]
        self._mapped = list(buffers.leaders)
        self._failing: set[Value] = set()
        """The formulas that may fail a check, which they do wherever they are used."""
        for operation in graph.operations:
            if operation.results and operation.results[0] in formulas and self._may_end_some_threads(operation):
                self._failing.update(operation.results)

    def run(self) -> None:
        graph = self._graph
        self._read_before_edges()
        carried = {it for header in list(graph.loops) for it in self._carry(header)}
        for product in reversed(self._products):
            if product not in carried:
                self._await(product)
        graph.refresh()
        for product in self._products:
            if product not in carried:
                self._look_along(product)
        graph.refresh()
        self._place_at_ends(self._releases())
        self._place_at_ends(self._closings())

    def _new(self, opcode: Any, operands: list[Value], like: Operation, *results: Value, **more: Any) -> Operation:
        return Operation(opcode, operands, list(results), more, like.location)

    def _may_end_some_threads(self, operation: Operation) -> bool:
        """Say whether no product may be in flight here. `poll_in_waits` deals with a check that all threads fail."""
        graph = self._graph
        if operation in graph.regions and any(map(can_fail, graph.regions[operation].operations())):
            return True
        if can_fail(operation):
            return operation.opcode is ops.CALL or not (self._mapped and graph.is_uniform(operation))
        return not self._failing.isdisjoint(used_by(operation))

    def _read_before_edges(self) -> None:
        """Copy to registers each tile that leaves a buffer by an edge, so that the buffer can be released before it."""
        graph = self._graph
        for block in graph.flow.blocks:
            for edge in block.terminator.edges:
                for place, tile in enumerate(edge.arguments):
                    if tile in self._buffers.fetched:
                        copy, end = self._twin(tile), graph.last_convergent(block).terminator
                        axes = tuple(range(len(graph.types[tile].shape)))
                        graph.insert(self._new(tile_ops.TRANSPOSE, [tile], end, copy, axes=axes), end)
                        edge.arguments[place] = copy
        graph.refresh()

    def _twin(self, tile: Value) -> Value:
        self._graph.types[twin := Value(tile_ops.TOKEN)] = self._graph.types[tile]
        return twin

    # Products.

    def _fetches(self, product: Operation) -> list[Operation]:
        return [self._buffers.fetched[tile] for tile in product.operands[:2] if tile in self._buffers.fetched]

    def _await(self, product: Operation) -> None:
        """Later products have their waits already. Products end in order, so this one's comes no later."""
        graph, sums, fetches = self._graph, product.result, self._fetches(product)
        tokens = {fetch.operands[-2] for fetch in fetches}
        borrows = any(tile in self._buffers.borrowed for tile in product.operands[:2])

        def stops(operation: Operation) -> bool:
            refills = operation.opcode is tile_ops.FETCH and operation.operands[-2] in tokens
            uses = operation.opcode is tile_ops.AWAIT or sums in used_by(operation)
            ends = self._may_end_some_threads(operation) and not self._can_wait_late(operation)
            return refills or uses or (borrows and may_signal(operation)) or ends

        point = latest_point(graph, product, stops)
        product.results = [self._twin(sums)]
        kept = (fetch.result for fetch in fetches)
        graph.insert(self._new(tile_ops.AWAIT, [product.result, *kept], product, sums), point)

    def _can_wait_late(self, operation: Operation) -> bool:
        """Say whether `poll_in_waits` can put a wait here, once it is known that a check is left."""
        return bool(self._mapped) and not self._graph.is_parted(self._graph.homes[operation])

    def _look_along(self, product: Operation) -> None:
        """Describe what runs while a product is in flight."""
        graph = self._graph
        (wait,) = graph.users[product.result]
        during = [it for it in Lifetime(graph, product, [wait]).operations() if it is not wait]
        wait.attributes["pending"] = min(sum(it in self._products for it in during), _MAX_PENDING)
        latest = itertools.takewhile(lambda it: it.opcode not in (tile_ops.AWAIT, tile_ops.PRODUCT), reversed(during))
        wait.attributes["overlaps"] = any(it in graph.regions for it in latest)
        for operation in filter(self._may_end_some_threads, during):
            graph.insert(self._new(WAIT_IF_CHECKED, [], operation), operation)

    def _carry(self, header: Block) -> list[Operation]:
        """Leave a loop's products in flight from one iteration to the next, if all are running sums. Return them."""
        graph, body = self._graph, self._graph.loops[header]
        products = [it for it in self._products if graph.homes[it] in body]
        exits = [(block, edge) for block in body for edge in block.terminator.edges if edge.target not in body]
        (latch, back), *others = graph.flow.back_edges(header)
        if others or not 0 < len(products) <= _MAX_PENDING or len({(it.target, *it.arguments) for _, it in exits}) != 1:
            return []
        inside = [operation for block in body for operation in block.operations]
        if any(map(self._may_end_some_threads, inside)) or graph.is_parted(latch):
            return []
        for product in products:
            home, total = graph.homes[product], product.operands[-1]
            runs_last = all(block is not home and graph.flow.dominates(block, home) for block, _ in exits)
            runs_once = graph.flow.dominates(home, latch) and graph.loops_around(home) == graph.loops_around(header)
            if not (runs_last and runs_once and len(product.operands) == 3 and total in header.parameters):
                return []
            is_sum = back.arguments[header.parameters.index(total)] is product.result
            reads = [it for it in graph.users[total] if it in inside and not (it.edges and it is not latch.terminator)]
            passed_on = any(
                total in it.arguments for block in body for it in block.terminator.edges if it.target in body
            )
            if not is_sum or passed_on or reads != [product] or len(graph.users[product.result]) > 1:
                return []
            if not all(self._can_stay_in_flight(product, side, inside) for side in (0, 1)):
                return []
        self._wait_round_loop(header, products, latch.terminator, [edge for _, edge in exits])
        return products

    def _can_stay_in_flight(self, product: Operation, side: int, inside: list[Operation]) -> bool:
        """Say whether an operand lies in a buffer that the next iteration leaves alone."""
        tile, buffers = product.operands[side], self._buffers
        if not buffers.is_in_place(product, side):
            return False
        if (fetch := buffers.fetched.get(tile)) is None or fetch not in inside:
            return fetch is not None or self._graph.definitions[buffers.origin(tile)[0]] not in inside
        token = fetch.operands[-2]
        leader, sites = buffers.leaders.get(token), [it for it in self._graph.users[token] if it in inside]
        return bool(leader and leader.stages > 1) and self._graph.definitions[token] not in inside and sites == [fetch]

    def _wait_round_loop(self, header: Block, products: list[Operation], end: Operation, exits: list[Edge]) -> None:
        graph, body, last = self._graph, self._graph.loops[header], products[-1]
        after = Block(
            [], [Operation(ops.JUMP, [], [], {}, last.location, (Edge(exits[0].target, exits[0].arguments),))]
        )
        for edge in exits:
            edge.target, edge.arguments = after, []
        fetches = list(dict.fromkeys(fetch for product in products for fetch in self._fetches(product)))
        steady = [fetch.result for fetch in fetches if graph.homes[fetch] not in body]
        graph.insert(self._new(tile_ops.AWAIT, [], last, pending=len(products)), end)
        waits = []
        for product in products:
            total = product.operands[2]
            header.parameters[header.parameters.index(total)] = product.operands[2] = self._twin(total)
            waits.append(self._new(tile_ops.AWAIT, [product.operands[2], *steady], product, total, pending=0))
        for fetch in (it for it in fetches if it.result not in steady):
            graph.insert(self._new(tile_ops.RELEASE, [fetch.operands[-2], fetch.result], fetch, lags=True), end)
            waits.append(self._new(tile_ops.RELEASE, [fetch.operands[-2]], fetch, lags=True))
        after.operations[:0] = waits
        graph.refresh()

    # Streams.

    def _releases(self) -> Iterable[tuple[Operation, Operation | Edge]]:
        for token in self._mapped:
            for fetch in (it for it in self._graph.users[token] if it.opcode is tile_ops.FETCH):
                lagging = [it for it in self._graph.users[fetch.result] if it.opcode is tile_ops.RELEASE]
                for end in self._buffers.lifetime(fetch).ends(lagging):
                    yield self._new(tile_ops.RELEASE, [token, fetch.result], fetch, lags=False), end

    def _closings(self) -> Iterable[tuple[Operation, Operation | Edge]]:
        for token in self._mapped:
            opening = self._graph.definitions[token]
            for end in Lifetime(self._graph, opening, self._graph.users[token]).ends():
                yield self._new(tile_ops.CLOSE, [token], opening), end

    def _place_at_ends(self, placed: Iterable[tuple[Operation, Operation | Edge]]) -> None:
        for operation, end in list(placed):
            if isinstance(end, Operation):
                self._graph.insert(operation, end)
            else:
                onward = Operation(ops.JUMP, [], [], {}, operation.location, (Edge(end.target, end.arguments),))
                end.target, end.arguments = Block([], [operation, onward]), []
        self._graph.refresh()
