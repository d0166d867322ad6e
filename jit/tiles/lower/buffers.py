"""Chooses the tiles that live in shared memory: the operands of products that are streamed, loaded or used often."""

from __future__ import annotations

import collections
import enum
import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from bytewarp.lowering.analysis.accesses import is_tile_operation
from bytewarp.lowering.intrinsic import Intrinsic
from bytewarp.lowering.intrinsics.tensor import barriers, tma
from bytewarp.lowering.intrinsics.tensor.tiles import LINE
from bytewarp.lowering.requests import VECTOR_BYTES
from bytewarp.tiles import operations as tile_ops
from bytewarp.tiles.lower import streams, tma_streams
from bytewarp.tiles.lower.builder import Builder
from bytewarp.tiles.lower.graph import Graph
from bytewarp.tiles.lower.lifetimes import Lifetime, latest_point
from bytewarp.tiles.lower.memory import View
from bytewarp.tiles.lower.products import Method, Product
from bytewarp.tiles.lower.streams import CopiedStream, Stream
from bytewarp.tiles.lower.tensor_maps import MappedView, map_view
from bytewarp.tiles.lower.tma_streams import Leader, TmaStream
from bytewarp.tracer.mir.ir import Constant, Effect, Module, Operation, Value
from bytewarp.tracer.types import GLOBAL, I64

_BARRIER_RESERVE, _SCRATCH_RESERVE = 1024, 16 * 1024
_SMALL_TILE_BYTES = 2048
"""Beside products by `wgmma`, a stream of such tiles is fetched ahead even if it feeds none."""
_MAX_SUMS_BESIDE_A = 128
"""With more registers of sums, `mma.sync` reads an A that does not change from shared memory too."""


class Budget(enum.Enum):
    """How much of the shared memory the buffers may take."""

    ALL = enum.auto()
    MOST = enum.auto()
    """They leave some for moves between threads."""
    LEAST = enum.auto()
    """Also, only streams get buffers, and the fewest that are of use."""


class _Use(NamedTuple):
    product: Operation
    k_axis: int
    """In the tile before any transposition."""
    is_a: bool


class Buffers:
    """The plan for one kernel."""

    def __init__(
        self,
        builder: Builder,
        module: Module,
        graph: Graph,
        views: dict[Operation, View],
        products: Mapping[Operation, Product],
        formulas: Collection[Value],
        budget: Budget,
    ) -> None:
        self._builder, self._module, self._graph = builder, module, graph
        self._views, self._products = views, products
        self._has_wgmma = any(plan.method is Method.WGMMA for plan in products.values())
        self._uses = self._find_uses()
        self.streams: dict[Value, Stream] = {}
        """By the token of each, and by each tile that lies in its buffers, transposed or not."""
        self.fetched: dict[Value, Operation] = {}
        """Those tiles, each with the fetch that waits for it."""
        self.leaders: dict[Value, Leader] = {}
        """By their tokens."""
        self.resident: dict[Value, View] = {}
        """The tiles that are written to a buffer of their own where they are made."""
        self.borrowed: dict[Value, View] = {}
        """The tiles, transposed or not, that products read from the `bw.Tile` that was loaded."""
        for load in filter(self._can_borrow, views):
            self.borrowed.update(dict.fromkeys(self._aliases(load.result, views[load]), views[load]))

        openings = [it.operands[-2] for it in graph.operations if it.opcode is tile_ops.FETCH]  # Leaders come first.
        found = filter(self._is_worth_a_ring, filter(None, map(graph.definitions.get, dict.fromkeys(openings))))
        ringed = {opening: self._buffer(opening, self._fetches(opening)) for opening in found}
        operands = [] if budget is Budget.LEAST else [tile for tile in self._uses if self._is_kept(tile, formulas)]
        kept = {tile: self._buffer(graph.definitions[tile], [tile]) for tile in operands}
        for stages, (opening, buffer) in zip(self._depths(ringed, kept, budget), ringed.items(), strict=True):
            if stages:
                self._add_stream(opening, buffer, stages)
        for tile, buffer in kept.items():
            self._keep(tile, buffer)
        self._count_commits()
        for tile, fetch in self.fetched.items():
            if (leader := self.leaders.get(fetch.operands[-2])) and self._is_read_by_threads(tile):
                leader.is_read_by_threads = True
        if self.leaders:
            tma_streams.set_up(builder, list(self.leaders.values()))

    def origin(self, tile: Value) -> tuple[Value, bool]:
        """Return the tile of which this is the transpose, or it itself, and whether it is the former."""
        is_flipped = False
        while (made := self._graph.definitions.get(tile)) and is_flip(made):
            tile, is_flipped = made.operands[0], not is_flipped
        return tile, is_flipped

    def is_in_place(self, product: Operation, side: int) -> bool:
        """Say whether a product reads an operand from the buffer in which it lies."""
        tile = product.operands[side]
        stream, (origin, is_flipped) = self.streams.get(tile), self.origin(tile)
        if (buffer := stream.buffer if stream else self.resident.get(origin) or self.borrowed.get(origin)) is None:
            return False
        if self._products[product].method is not Method.WGMMA:
            return not buffer.geometry
        return bool(buffer.geometry) and (buffer.type.size == 2 or buffer.axis == (1 - side) ^ is_flipped)

    def lifetime(self, fetch: Operation) -> Lifetime:
        """Return that of a fetched tile's buffer."""
        tiles = [tile for tile, it in self.fetched.items() if it is fetch]
        return Lifetime(self._graph, fetch, (user for tile in tiles for user in self._graph.users[tile]))

    # What feeds the products.

    def _find_uses(self) -> dict[Value, list[_Use]]:
        uses = collections.defaultdict(list)
        for product in self._products:
            for side, tile in enumerate(product.operands[:2]):
                origin, is_flipped = self.origin(tile)
                uses[origin].append(_Use(product, (1 - side) ^ is_flipped, side == 0))
        return dict(uses)

    def _aliases(self, tile: Value, buffer: View) -> list[Value]:
        """Return a tile and those of its transpositions that can lie in the same buffer."""
        found = [tile]
        for each in found:  # The list grows.
            turns = (it for it in self._graph.users[each] if it.opcode is tile_ops.TRANSPOSE)
            found += [it.result for it in turns if is_flip(it) or not buffer.geometry]
        return found

    def _feeds_wgmma(self, tile: Value) -> bool:
        return any(self._products[use.product].method is Method.WGMMA for use in self._uses.get(tile, ()))

    def _buffer(self, operation: Operation, tiles: list[Value]) -> View:
        """Return a buffer, with no pointer yet, for the tiles that come from an operation."""
        (shape, type), view = self._graph.types[tiles[0]], self._views.get(operation)
        uses = [use for tile in tiles for use in self._uses.get(tile, ())]
        axis = len(shape) - 1 if view is None or view.axis is None else view.axis
        if type.size == 1 and operation.opcode is not tile_ops.STREAM:  # Tensor cores transpose only 16-bit elements.
            axis = uses[0].k_axis
        if any(map(self._feeds_wgmma, tiles)):
            return View.swizzled_buffer(shape, type, axis)
        return (
            View.buffer(shape, type, axis)
            if uses
            else View.buffer(shape, type, axis, False)._replace(base_alignment=LINE)
        )

    # Streams.

    def _fetches(self, opening: Operation) -> list[Value]:
        return [it.result for it in self._graph.users[opening.result] if it.opcode is tile_ops.FETCH]

    def _can_copy(self, read: Operation) -> bool:
        """Say whether a load or a stream may go straight to shared memory, ahead of its time."""
        view = self._views[read]
        fill = read.operands[1 + 2 * len(view.shape)]
        is_plain = isinstance(fill, Constant) and repr(fill.value) in ("0", "0.0") and view.pointer.type is GLOBAL
        is_steady = self._graph.is_steady(view.pointer)
        is_aligned = view.vector * view.type.size == VECTOR_BYTES
        return is_plain and is_steady and is_aligned and self._builder.architecture.sm >= streams.FIRST_SM

    def _is_worth_a_ring(self, opening: Operation) -> bool:
        if opening.opcode is not tile_ops.STREAM or opening.attributes["stages"] == 1 or not self._can_copy(opening):
            return False
        graph, view, tiles = self._graph, self._views[opening], self._fetches(opening)
        if not tiles or len(tiles) < len(users := graph.users[opening.result]):
            return False
        is_small = math.prod(view.shape) * view.type.size <= _SMALL_TILE_BYTES
        if not (any(tile in self._uses for tile in tiles) or (self._has_wgmma and is_small)):
            return False
        if opening.attributes.get("order"):
            table, during = streams.order_operands(opening)[1], Lifetime(graph, opening, users).operations()
            if any(self._may_write(it, table) for it in during):
                return False
        # A tile's buffer may be filled again from the next fetch on.
        buffer = self._buffer(opening, tiles)
        for tile in tiles:
            readers = (user for alias in self._aliases(tile, buffer) for user in graph.users[alias])
            if not {opening, *users}.isdisjoint(Lifetime(graph, graph.definitions[tile], readers).operations()):
                return False
        return True

    def _depths(self, ringed: Mapping[Operation, View], kept: Mapping[Value, View], budget: Budget) -> list[int]:
        """Return the stages of each stream, and 0 where there is no room for any."""
        size, fixed = (sum(map(streams.pitch, buffers.values())) for buffers in (ringed, kept))
        room, deepest = self._builder.scratch_room, 4 if self._has_wgmma and budget is not Budget.LEAST else 2
        spare = room - fixed - (_BARRIER_RESERVE if budget is Budget.ALL else _SCRATCH_RESERVE)
        fitting = (stages for stages in range(deepest, 1, -1) if stages * size <= spare)
        # A deeper ring is worth less than a second block on the multiprocessor.
        default = 3 if 2 * (3 * size + fixed) <= room else next(fitting, 2 if kept else 0)
        return [opening.attributes["stages"] or default for opening in ringed]

    def _add_stream(self, opening: Operation, buffer: View, stages: int) -> None:
        builder, view, tiles = self._builder, self._views[opening], self._fetches(opening)
        builder.location, is_operand = opening.location, any(tile in self._uses for tile in tiles)
        suits_tma = buffer.geometry or not is_operand
        if suits_tma and (mapped := self._map(view, opening.attributes["axis"], buffer)):
            # With two stages, a large tile cannot afford to wait for another's release.
            may_follow = stages > 2 or not is_operand
            leads = (
                token for token, it in self.leaders.items() if it.stages == stages and self._follows(opening, token)
            )
            if may_follow and (token := next(leads, None)):
                self._follow(opening, TmaStream(builder, opening, mapped, buffer, stages), token)
            else:
                self._register(opening, Leader(builder, opening, mapped, buffer, stages))
        elif is_operand:
            self._register(opening, CopiedStream(builder, opening, view, buffer, stages))

    def _map(self, view: View, along: int, buffer: View) -> MappedView | None:
        return map_view(self._module, self._graph, view, along, buffer) if self._builder.owners == 1 else None

    def _register(self, opening: Operation, stream: Stream, fetch: Operation | None = None) -> None:
        self.streams[opening.result] = stream
        if isinstance(stream, Leader):
            self.leaders[opening.result] = stream
        for tile in self._fetches(opening):
            for alias in self._aliases(tile, stream.buffer):
                self.streams[alias], self.fetched[alias] = stream, fetch or self._graph.definitions[tile]

    def _follows(self, opening: Operation, token: Value) -> bool:
        """Say whether a stream takes one step after each of a leader's, as `zip` has it, so that one ring will do."""
        graph, other = self._graph, self._graph.definitions[token]
        (first, *more), (second, *rest) = graph.users[token], graph.users[opening.result]
        # A follower's tiles are started for all of the leader's steps, which its own table may not have.
        counts = [streams.order_operands(it)[:1] for it in (opening, other)]
        if more or rest or (opening.attributes.get("order") and counts[0] != counts[1]):
            return False
        nests = [graph.loops_around(graph.homes[it]) for it in (opening, other, first, second)]
        is_in_step = graph.precedes(first, second) and not graph.leads(first, [first], [second, other])
        return is_in_step and nests[0] == nests[1] and nests[2] == nests[3] and graph.precedes(opening, first)

    def _follow(self, opening: Operation, stream: TmaStream, token: Value) -> None:
        graph, other = self._graph, self._graph.definitions[token]
        (first,), (second,) = graph.users[token], graph.users[opening.result]
        self.leaders[token].lead(stream)
        self._register(opening, stream, first)
        second.operands[-2] = first.result
        if graph.precedes(other, opening):
            graph.homes[other].operations.remove(other)
            operations = graph.homes[opening].operations
            graph.insert(other, operations[operations.index(opening) + 1])
        graph.refresh()

    def _is_read_by_threads(self, tile: Value) -> bool:
        def reads(user: Operation) -> bool:
            if user in self._products and self._products[user].method is Method.WGMMA:
                places = [side for side, operand in enumerate(user.operands) if operand is tile]
                return not all(side < 2 and self.is_in_place(user, side) for side in places)
            return not (user.results and user.results[0] in self.fetched)

        return any(map(reads, self._graph.users[tile]))

    def _count_commits(self) -> None:
        graph = self._graph
        copied = {
            key: it for key, it in self.streams.items() if isinstance(it, CopiedStream) and key not in graph.types
        }
        for token, stream in copied.items():
            own, opening = graph.users[token], graph.definitions[token]
            others = ({opening, *graph.users[other]} for other in copied if other is not token)
            stream.commits += sum(not any(graph.leads(fetch, own, stops) for fetch in own) for stops in others)

    # Other operands.

    def _is_only_multiplied(self, tile: Value) -> bool:
        return all(
            self._is_only_multiplied(it.result) if is_flip(it) else it in self._products and tile not in it.operands[2:]
            for it in self._graph.users[tile]
        )

    def _can_borrow(self, load: Operation) -> bool:
        """Say whether a `bw.Tile` stays as it is until its products start, and needs no fence: only TMA writes it."""
        graph, view = self._graph, self._views[load]
        if load.opcode is not tile_ops.LOAD or not view.geometry or view.geometry.first_column:
            return False
        products = [use.product for use in self._uses.get(load.result, ())]
        if not self._is_only_multiplied(load.result) or any(
            self._products[it].method is not Method.WGMMA for it in products
        ):
            return False
        writes = (it for it in graph.homes if it.opcode is not tma.load)
        return not any(self._may_write(it, view.pointer) for it in writes) and not any(
            map(may_signal, Lifetime(graph, load, products).operations())
        )

    def is_filled_by_tma(self, pointer: Value) -> bool:
        """Say whether the kernel's own `tma.load` may write there."""
        return any(it.opcode is tma.load and self._may_write(it, pointer) for it in self._graph.homes)

    def _may_write(self, operation: Operation, pointer: Value) -> bool:
        opcode, operands = operation.opcode, operation.operands
        written = [operands[it] for it in opcode.writes(operation)] if isinstance(opcode, Intrinsic) else operands
        is_write = Effect.WRITE in opcode.effects
        return is_write and any(it.type.is_pointer and self._graph.may_alias(it, pointer) for it in written)

    def _is_kept(self, tile: Value, formulas: Collection[Value]) -> bool:
        graph, made = self._graph, self._graph.definitions.get(tile)
        if made is None or tile in formulas or made.opcode is tile_ops.FETCH or tile in self.borrowed:
            return False
        is_loaded = made.opcode is tile_ops.LOAD and self._is_only_multiplied(tile)
        if is_loaded and self._feeds_wgmma(tile) and self._can_copy(made):
            return True
        is_crowded = sum(plan.sums.registers for plan in self._products.values()) > _MAX_SUMS_BESIDE_A
        around = graph.loops_around(graph.homes[made])
        return any(
            not graph.loops_around(graph.homes[use.product]) <= around
            and (
                not use.is_a or self._products[use.product].method is Method.MULTIPLY_ADD or (is_loaded and is_crowded)
            )
            for use in self._uses[tile]
        )

    def _keep(self, tile: Value, buffer: View) -> None:
        builder, made = self._builder, self._graph.definitions[tile]
        builder.location, view = made.location, self._views.get(made)
        if view and buffer.geometry and view.axis == buffer.axis and self._can_copy(made):
            if self._is_only_multiplied(tile) and (mapped := self._map(view, 0, buffer)):
                opening = self._split_load(made, buffer)
                self._register(opening, Leader(builder, opening, mapped, buffer, 1))
                return
        what = f"the elements of {buffer.type.dtype} {buffer.shape}"
        self.resident[tile] = buffer._replace(pointer=builder.shared(buffer.size, what, buffer.base_alignment))

    def _split_load(self, load: Operation, buffer: View) -> Operation:
        """Make a load a stream of one tile, which is fetched as late as may be. Return the stream's opening."""
        graph, one, zero = self._graph, Constant(I64, 1), Constant(I64, 0)
        users, token = graph.users[load.result], Value(tile_ops.TOKEN)
        attributes = load.attributes | {"axis": 0, "stages": 1}
        fetch = Operation(tile_ops.FETCH, [*load.operands, token, zero], load.results, attributes, load.location)
        graph.insert(fetch, latest_point(graph, load, users.__contains__))
        load.opcode, load.results, load.attributes = tile_ops.STREAM, [token], attributes
        load.operands = [*load.operands, one, zero, one]
        graph.refresh()
        return load


def may_signal(operation: Operation) -> bool:
    """Say whether an operation of the kernel's own may let a producer fill a `bw.Tile` again."""
    is_harmless = operation.edges or is_tile_operation(operation) or operation.opcode is barriers.test
    return not is_harmless and bool(operation.opcode.effects & (Effect.WRITE | Effect.ORDER))


def is_flip(operation: Operation) -> bool:
    """Say whether an operation exchanges the axes of a matrix."""
    return operation.opcode is tile_ops.TRANSPOSE and operation.attributes["axes"] == (1, 0)
