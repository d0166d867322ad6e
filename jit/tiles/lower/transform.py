"""The transform that replaces every tile operation by the code of one thread."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable

from bytewarp.errors import CompileError
from bytewarp.lowering.analysis.accesses import is_tile_operation
from bytewarp.lowering.intrinsics.tensor import tma, wgmma
from bytewarp.lowering.passes.cleanup import simplify
from bytewarp.lowering.passes.cursor import clone_blocks, rewrite, substitute
from bytewarp.lowering.requests import VECTOR_BYTES
from bytewarp.tiles import operations as tile_ops
from bytewarp.tiles.lower import memory, moves, products, reductions, unaligned, warpgroups
from bytewarp.tiles.lower.aliases import resolve_views
from bytewarp.tiles.lower.alignment import Alignments
from bytewarp.tiles.lower.buffers import Budget, Buffers
from bytewarp.tiles.lower.builder import Builder, OutOfSharedMemory, Share
from bytewarp.tiles.lower.graph import Graph
from bytewarp.tiles.lower.hoisting import hoist_checks
from bytewarp.tiles.lower.layouts import Layout, Shape, coalesced, striped
from bytewarp.tiles.lower.memory import View
from bytewarp.tiles.lower.prefetch import next_tile
from bytewarp.tiles.lower.products import Method, Product
from bytewarp.tiles.lower.propagation import choose_layouts, inverse
from bytewarp.tiles.lower.scans import Scanner
from bytewarp.tiles.lower.schedule import schedule
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.flow import reverse_postorder
from bytewarp.tracer.mir.ir import Block, Edge, Effect, Function, Module, Opcode, Operation, Value, zero
from bytewarp.tracer.types import GLOBAL, Type

_THREAD_REGISTERS, _BLOCK_REGISTERS = 255, 65536


def lower_tiles(module: Module) -> None:
    """Check the tile operations, choose their layouts, and replace them."""
    for function in module.functions.values():
        if function is not module.kernel and (found := next(filter(is_tile_operation, function.operations()), None)):
            raise CompileError("a recursive function cannot use tiles", "write a loop", found.location)
    simplify(module)
    resolve_views(module)
    if any(map(is_tile_operation, module.kernel.operations())):
        _lower_within_shared_memory(module)
    for at in rewrite(module):
        if at.operation.opcode is tile_ops.OWNERS:
            at.replace()
    simplify(module)


def _lower_within_shared_memory(module: Module) -> None:
    """Try one budget after another, since only the lowering itself finds how much scratch memory it needs."""
    kernel = module.kernel
    is_dynamic = any(operation.opcode.name == "dynamic_shared" for operation in kernel.operations())
    for budget in () if is_dynamic else (Budget.ALL, Budget.MOST):
        spare = clone_blocks(reverse_postorder(kernel), {})
        with contextlib.suppress(OutOfSharedMemory):
            return _lower(module, budget)
        spare[0].parameters += kernel.parameters[len(spare[0].parameters) :]  # What was requested stays.
        kernel.blocks = spare
    _lower(module, Budget.LEAST)


def _lower(module: Module, budget: Budget) -> None:
    graph = Graph(module)
    hoist_checks(graph)
    builder = Builder(module, *graph.machine, graph.owners)
    plans = _plan_products(builder, graph)
    _fuse_sums(graph, plans)
    try:
        _Lowering(builder, module, graph, plans, budget).run()
    except CompileError as error:
        error.location = error.location or builder.location
        raise
    module.functions.update(builder.functions)


def _plan_products(builder: Builder, graph: Graph) -> dict[Operation, Product]:
    found, plans = [operation for operation in graph.operations if operation.opcode is tile_ops.PRODUCT], {}
    for product in found:
        ((m, k), type), n = graph.types[product.operands[0]], product.attributes["shape"][1]
        plans[product] = products.plan_product(builder, m, n, k, type, whole_rows=len(found) > 1)
    return plans


def _fuse_sums(graph: Graph, plans: dict[Operation, Product]) -> None:
    """Make `total + a @ b` one product that starts from `total`."""
    for operation, region in graph.regions.items():
        step, *rest = region.operations()
        is_sum = step.opcode is ops.ADD and len(rest) == 1 and rest[0].operands == step.results
        if not (is_sum and operation.opcode is tile_ops.MAP and len(operation.operands) == 2):
            continue
        if set(step.operands) != set(region.parameters) or len({graph.types.get(it) for it in operation.operands}) > 1:
            continue
        for total, term in (operation.operands, operation.operands[::-1]):
            product = graph.definitions.get(term)
            if product in plans and plans[product].can_accumulate and len(product.operands) == 2:
                if graph.homes[product] is graph.homes[operation] and len(graph.users[term]) == 1:
                    operation.opcode, operation.operands = tile_ops.PRODUCT, [*product.operands, total]
                    graph.homes[product].operations.remove(product)
                    plans[operation] = plans.pop(product)
                    del graph.types[term]
                    break
    graph.refresh()


def _can_fail_or_read(region: Function) -> bool:
    """Say whether a region must not run on padding, whose values are arbitrary."""
    return len(region.blocks) > 1 or any(
        it.opcode.effects
        or "overflow" in it.attributes
        or (it.opcode in (ops.DIVIDE, ops.REMAINDER) and it.result.type.is_integer)
        for it in region.blocks[0].operations[:-1]
    )


class _Lowering:
    def __init__(
        self, builder: Builder, module: Module, graph: Graph, plans: dict[Operation, Product], budget: Budget
    ) -> None:
        self._builder, self._graph = builder, graph
        alignments = Alignments(module)
        accesses = [it for it in graph.operations if it.opcode in (*tile_ops.READS, *tile_ops.WRITES)]
        self._views = {operation: View.of(operation, alignments) for operation in accesses}
        self._waiting = set(filter(graph.follows_conflict, graph.accesses))
        self._products = {operation: plans[operation] for operation in graph.operations if operation in plans}
        self._formulas: set[Value] = set()
        """The tiles that follow from positions and numbers alone. Each use computes them again, in its own layout."""
        for operation in filter(self._is_formula, graph.operations):
            self._formulas.update(operation.results)
        self._buffers = buffers = Buffers(builder, module, graph, self._views, self._products, self._formulas, budget)
        schedule(graph, buffers, self._products, self._formulas)
        self._in_buffers = {*buffers.fetched, *buffers.borrowed}
        uses_cores = (it for it, plan in self._products.items() if plan.method is not Method.MULTIPLY_ADD)
        fragments, free = [it for it in uses_cores if not buffers.is_in_place(it, 0)], self._formulas | self._in_buffers
        self._rows = {} if budget is Budget.LEAST else unaligned.choose_rows(builder, graph, self._views)
        self._layouts = choose_layouts(graph, builder.threads, self._views, self._products, free, fragments, self._rows)
        plain = (it for it in accesses if it.opcode is tile_ops.LOAD and it.result not in self._in_buffers)
        self._next_tiles = {it: found for it in plain if (found := next_tile(builder, graph, it, self._views[it]))}
        self._fragments: dict[Value, list[Value]] = {}
        """The registers that each product in flight reads."""
        self._held: dict[Value, Share | View] = {}
        self._recent: dict[tuple[Value, Layout], Share] = {}
        """What the current operation has already computed or moved."""
        self._numbers: dict[Value, Value] = {}

    def _is_formula(self, operation: Operation) -> bool:
        if operation.opcode is tile_ops.MAP:
            effects = (it.opcode.effects for it in self._graph.regions[operation].operations())
            if any(effect & (Effect.READ | Effect.WRITE) for effect in effects):
                return False
        is_derived = operation.opcode in (tile_ops.ARANGE, tile_ops.MAP, tile_ops.TRANSPOSE)
        return is_derived and self._formulas.issuperset(operation.operands)

    def run(self) -> None:
        builder, graph = self._builder, self._graph
        parameters = {block: block.parameters for block in graph.flow.blocks}
        # A change of layout needs every thread, so the edges within a divergent branch get their tiles before it.
        edges: dict[Block, list[Edge]] = collections.defaultdict(list)
        for block in graph.flow.blocks:
            edges[graph.last_convergent(block)] += block.terminator.edges
        tile_operations = set(graph.operations)
        for block in graph.flow.blocks:
            operations, block.operations = block.operations, []
            builder.block, builder.location = block, operations[0].location
            builder.repeats = graph.repeats(block)
            block.parameters = [register for value in block.parameters for register in self._receive(value)]
            for operation in operations:
                builder.location, self._recent = operation.location, {}
                if operation in tile_operations:
                    self._lower(operation)
                    continue
                for edge in edges[block] if operation.edges else ():
                    pairs = zip(edge.arguments, parameters[edge.target], strict=True)
                    edge.arguments = [register for pair in pairs for register in self._send(*pair)]
                builder.block.operations.append(operation)
        entry = graph.kernel.blocks[0]
        entry.operations[:0] = builder.prologue.operations
        graph.kernel.blocks = reverse_postorder(graph.kernel)
        for operation in graph.kernel.operations():
            substitute(operation, self._numbers)

    # Tiles as they pass between operations.

    def _receive(self, value: Value) -> list[Value]:
        if value not in self._graph.types:
            return [value]
        layout, type = self._layouts[value], self._graph.types[value].type
        words = list(map(Value, memory.register_types(layout, type)))
        self._held[value] = memory.from_words(self._builder, layout, type, words)
        return words

    def _send(self, value: Value, target: Value) -> list[Value]:
        if target not in self._graph.types:
            return [value]
        return memory.to_registers(
            self._builder, self._get(value, self._layouts[target], self._graph.types[target].type)
        )

    def _require_room(self, layout: Layout, type: Type) -> None:
        threads = self._builder.threads
        needed, limit = layout.registers * type.size // 4, min(_THREAD_REGISTERS, _BLOCK_REGISTERS // threads)
        if needed > limit:
            tile = f"a tile of {type.dtype} with shape {layout.shape}"
            cause = f"{tile} takes {needed} registers in each of {threads} threads, which have {limit}"
            raise CompileError(cause, "loop over smaller tiles with tiles.stream, or use a larger block")

    def _get(self, token: Value, layout: Layout | None = None, type: Type | None = None) -> Share:
        """Return a tile in a layout, by default its own. A path on which it is never read gives a constant."""
        builder, held = self._builder, self._held.get(token)
        layout = layout or self._layouts[token]
        if (token, layout) in self._recent:
            return self._recent[token, layout]
        if token not in self._graph.types:
            assert type is not None
            return Share(layout, type, dict.fromkeys(layout.offsets(), zero(type)))
        self._require_room(layout, self._graph.types[token].type)
        if held is None:
            operation = self._graph.definitions[token]
            share = self._compute(operation, layout)[operation.results.index(token)]
        elif isinstance(held, View):
            share = memory.read(builder, held, layout)
        elif held.layout == layout:
            share = held
        else:
            share = memory.exchange(builder, held, layout)
        self._recent[token, layout] = share
        return share

    def _compute(self, operation: Operation, layout: Layout) -> list[Share]:
        """Return the results of an operation that works in any layout."""
        builder, kinds = self._builder, [self._graph.types[result].type for result in operation.results]
        if operation.opcode is tile_ops.ARANGE:
            (start,) = builder.corner(layout)
            values = {it: builder.integer(builder.calculate(ops.ADD, start, it[0])) for it in layout.offsets()}
            return [Share(layout, kinds[0], values)]
        if operation.opcode is tile_ops.TRANSPOSE:
            (source,), axes = operation.operands, operation.attributes["axes"]
            before = layout.transposed(inverse(axes, len(self._graph.types[source].shape)))
            return [self._get(source, before).transposed(axes)]
        region = self._graph.regions[operation]
        shares = [self._get(it, layout.projected(self._graph.types[it].shape)) for it in operation.operands]
        is_inside = builder.bounds_test(
            layout, layout.shape if _can_fail_or_read(region) else [None] * len(layout.shape)
        )
        results = [Share(layout, kind, {}) for kind in kinds]
        for offset in layout.offsets():
            elements = [it.values[_broadcast(offset, it.layout.shape)] for it in shares]
            compute = functools.partial(builder.paste, region, elements)
            for result, value in zip(
                results, builder.branch(is_inside(offset), compute, lambda: map(zero, kinds)), strict=True
            ):
                result.values[offset] = value
        return results

    def _lower(self, operation: Operation) -> None:
        if operation in self._waiting:
            self._builder.barrier()
        tiles = [result for result in operation.results if result in self._graph.types]
        for tile in tiles:
            if tile in self._formulas:
                return
            if tile not in self._in_buffers and operation.opcode is not tile_ops.TRANSPOSE:
                self._require_room(self._layouts[tile], self._graph.types[tile].type)
        if operation in self._next_tiles:  # ptxas would put the prefetches after the wait for these loads.
            for load in [it for it in self._next_tiles if self._graph.homes[it] is self._graph.homes[operation]]:
                self._next_tiles.pop(load).prefetch(self._builder)
            self._builder.emit(warpgroups.scheduling_barrier)
        self._held.update(zip(tiles, _RULES[operation.opcode](self, operation) or (), strict=True))
        for tile in filter(self._buffers.resident.__contains__, tiles):
            if self._builder.repeats:
                self._builder.barrier()
            memory.publish(self._builder, [self._buffers.resident[tile]], [self._own(tile)])

    def _replace(self, operation: Operation, values: list[Value]) -> None:
        self._numbers.update(zip(operation.results, (self._numbers.get(it, it) for it in values), strict=True))

    # One rule for each operation.

    def _map(self, operation: Operation) -> list[Share]:
        return self._compute(operation, self._layouts[operation.results[0]])

    def _transpose(self, operation: Operation) -> list[Share] | list[Share | View]:
        (source,), axes = operation.operands, operation.attributes["axes"]
        if source in self._in_buffers and operation.result not in self._in_buffers:
            return self._map(operation)
        return [self._held[source].transposed(axes)]

    def _moves_in_chunks(self, view: View, layout: Layout) -> bool:
        return view.shape in self._rows and unaligned.applies(view, layout)

    def _read(self, view: View, layout: Layout, fill: Value) -> Share:
        read = unaligned.read if self._moves_in_chunks(view, layout) else memory.read
        return read(self._builder, view, layout, fill)

    def _load(self, operation: Operation) -> list[Share | View]:
        view = self._views[operation]
        if operation.result in self._buffers.borrowed:
            return [view]
        share = self._read(view, self._layouts[operation.result], operation.operands[-1])
        if self._buffers.is_filled_by_tma(view.pointer):  # So that the kernel may release the buffer.
            self._builder.emit(tma.fence)
        return [share]

    def _stream(self, operation: Operation) -> None:
        if stream := self._buffers.streams.get(operation.result):
            stream.open()
        self._replace(operation, [zero(tile_ops.TOKEN)])

    def _fetch(self, operation: Operation) -> list[Share | View]:
        if stream := self._buffers.streams.get(operation.result):
            return [stream.fetch(operation)]
        builder, view, axis = self._builder, self._views[operation], operation.attributes["axis"]
        fill, _, step = operation.operands[-3:]
        view = view.moved(builder, axis, builder.calculate(ops.MULTIPLY, step, view.shape[axis]))
        return [self._read(view, self._layouts[operation.result], fill)]

    def _release(self, operation: Operation) -> None:
        token, *tile = operation.operands
        self._buffers.leaders[token].release(tile[0] if tile else None, operation.attributes["lags"])

    def _close(self, operation: Operation) -> None:
        self._buffers.leaders[operation.operands[0]].close()

    def _store(self, operation: Operation) -> None:
        builder, view, share = self._builder, self._views[operation], self._own(operation.operands[-1])
        if self._moves_in_chunks(view, share.layout):
            return unaligned.write(builder, view, share)
        is_wide = view.pointer.type is GLOBAL and view.vector * view.type.size == VECTOR_BYTES
        memory.write(builder, view, moves.widened(builder, share, view.axis or 0) if is_wide else share)

    def _add(self, operation: Operation) -> None:
        builder, view, share = self._builder, self._views[operation], self._own(operation.operands[-1])
        if self._moves_in_chunks(view, share.layout):  # Atomics go one by one, so lanes should hold neighbours.
            share = self._get(operation.operands[-1], coalesced(view.shape, builder.threads))
        memory.add(builder, view, share)

    def _own(self, token: Value) -> Share:
        """Return a tile in whichever layout it has."""
        held = self._held.get(token)
        return held if isinstance(held, Share) else self._get(token)

    def _gather(self, operation: Operation) -> list[Share]:
        (source, places), layout = operation.operands, self._layouts[operation.result]
        affine = moves.Affine.of(operation, self._graph.types[source].shape)
        is_free = affine and not isinstance(self._held.get(source), Share)
        share = self._get(source, affine.backward(layout)) if affine and is_free else self._own(source)
        in_registers = affine and moves.gather(affine, share, layout)
        return [in_registers or memory.gather(self._builder, share, self._get(places, layout))]

    def _scan(self, operation: Operation) -> list[Share]:
        (tile, identity), region = operation.operands, self._graph.regions[operation]
        scanner = Scanner(self._builder, region, identity, operation.attributes["axis"])
        return [scanner.inclusive(self._get(tile, self._layouts[operation.result]))]

    def _reduce(self, operation: Operation) -> list[Share]:
        count = len(operation.results)
        layout = self._own(operation.operands[0]).layout
        shares = [self._get(token, layout) for token in operation.operands[:count]]
        region, identities = self._graph.regions[operation], operation.operands[count:]
        return reductions.reduce(self._builder, region, shares, identities, operation.attributes["axes"])

    def _in_place(self, product: Operation, side: int) -> View | None:
        if not self._buffers.is_in_place(product, side):
            return None
        if isinstance(held := self._held[product.operands[side]], View):
            return held
        origin, is_flipped = self._buffers.origin(product.operands[side])
        return self._buffers.resident[origin].transposed((1, 0) if is_flipped else (0, 1))

    def _product(self, operation: Operation) -> list[Share]:
        builder, plan, type = self._builder, self._products[operation], self._graph.types[operation.result].type
        left, right, total = [*operation.operands, zero(tile_ops.TOKEN)][:3]
        is_free = plan.method is not Method.MULTIPLY_ADD and not isinstance(self._held.get(left), Share)
        a = self._in_place(operation, 0) or (self._get(left, plan.a) if is_free else self._own(left))
        b = (self._in_place(operation, 1) or self._own(right)).transposed((1, 0))
        sums, placed = self._get(total, plan.sums, type), products.staged(builder, plan, a, b)
        if plan.method is not Method.WGMMA:
            return [products.multiply(builder, plan, *placed, sums)]
        if placed[0] is not a or placed[1] is not b:
            builder.scratch_readers.add(operation.result)
        sums, self._fragments[operation.result] = warpgroups.start(builder, *placed, sums, len(operation.operands) > 2)
        return [sums]

    def _await(self, operation: Operation) -> list[Share]:
        builder, pending = self._builder, operation.attributes["pending"]
        if not operation.results:
            builder.emit(wgmma.wait, pending=pending)
            return []
        sums = operation.operands[0]
        if operation.attributes.get("overlaps"):
            builder.emit(warpgroups.scheduling_barrier)
        builder.scratch_readers.discard(sums)
        return [warpgroups.finish(builder, self._own(sums), self._fragments.get(sums, []), pending)]

    def _item(self, operation: Operation) -> None:
        self._replace(operation, list(self._own(operation.operands[0]).values.values()))

    def _values(self, operation: Operation) -> None:
        builder, (shape, type) = self._builder, self._graph.types[operation.operands[0]]
        share = self._get(operation.operands[0], striped(shape, builder.threads))
        values = []
        for (offset,) in share.layout.offsets():
            is_inside = offset + builder.threads <= shape[0] or builder.calculate(
                ops.LESS, builder.rank, shape[0] - offset
            )
            values.append(builder.select(is_inside, share.values[offset,], zero(type)))
        self._replace(operation, values)

    def _from_values(self, operation: Operation) -> list[Share]:
        layout, type = self._layouts[operation.result], self._graph.types[operation.result].type
        share = Share(layout, type, dict(zip(layout.offsets(), operation.operands, strict=True)))
        if layout.shape == (1,):  # Every thread holds this tile, but only the first has given its element.
            return [memory.exchange(self._builder, share, layout)]
        return [share]


def _broadcast(offset: Shape, shape: Shape) -> Shape:
    return tuple(place * (extent > 1) for place, extent in zip(offset, shape, strict=True))


_RULES: dict[Opcode, Callable[[_Lowering, Operation], list[Share] | list[Share | View] | None]] = {
    tile_ops.LOAD: _Lowering._load,
    tile_ops.STREAM: _Lowering._stream,
    tile_ops.FETCH: _Lowering._fetch,
    tile_ops.STORE: _Lowering._store,
    tile_ops.ADD: _Lowering._add,
    tile_ops.TRANSPOSE: _Lowering._transpose,
    tile_ops.GATHER: _Lowering._gather,
    tile_ops.PRODUCT: _Lowering._product,
    tile_ops.AWAIT: _Lowering._await,
    tile_ops.RELEASE: _Lowering._release,
    tile_ops.CLOSE: _Lowering._close,
    tile_ops.MAP: _Lowering._map,
    tile_ops.REDUCE: _Lowering._reduce,
    tile_ops.SCAN: _Lowering._scan,
    tile_ops.ITEM: _Lowering._item,
    tile_ops.VALUES: _Lowering._values,
    tile_ops.FROM_VALUES: _Lowering._from_values,
}
