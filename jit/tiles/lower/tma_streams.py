"""Streams that TMA fetches through a `Ring`, with no barrier of the block.

Each warp releases a stage when it has read it, and the last to do so fills it again. So no warp waits for a slower
one, as a fixed producer among the consumers would, and no warps are set aside to produce.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from bytewarp.lowering.intrinsics.collectives import warp
from bytewarp.lowering.intrinsics.collectives.barriers import sync_threads
from bytewarp.lowering.intrinsics.memory import atomic
from bytewarp.lowering.intrinsics.position import thread_rank
from bytewarp.lowering.intrinsics.tensor import async_copy, tma
from bytewarp.lowering.intrinsics.tensor.barriers import fence_mbarrier_init
from bytewarp.tiles.lower.builder import Builder
from bytewarp.tiles.lower.layouts import WARP
from bytewarp.tiles.lower.memory import View
from bytewarp.tiles.lower.streams import Stream, copy_in_a_loop
from bytewarp.tiles.lower.tensor_maps import MappedView, as_box
from bytewarp.tiles.ring import Ring
from bytewarp.tracer.library.compile_time import unroll
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Constant, Operation, Value
from bytewarp.tracer.types import I32, U32
from bytewarp.tracer.values.abstract import Array, Scalar

_BARRIER_BYTES = 16
_NO_SLOT = Constant(U32, U32.maximum)


def _set_up(rings: Any, warps: int) -> None:
    if thread_rank() == 0:
        for ring, tickets, sources in rings:
            for source in sources:
                tma.prefetch(source)
            ring.init(warps)
            for stage in unroll(ring.stages):
                tickets[stage] = 0
        fence_mbarrier_init()
    sync_threads()


def _fill(ring: Ring, slot: Any, copies: Any, size: int) -> None:
    """The whole warp waits. After a loop in one lane, ptxas would not trust the warp to be converged again."""
    full = ring.full[ring.wait_until_empty(slot)]
    if warp.elect():
        full.arrive(expect_bytes=size)
        for tile, source, corner in copies:
            tma.load(tile, source, corner, full)


def _release(ring: Ring, slot: Any, tickets: Any, is_due: Any, warps: int) -> Any:
    """Say whether a refill is due and this warp came last. The empty barrier orders it, not the ticket."""
    warp.sync()
    is_last = False
    if warp.elect():
        ring.release(slot)
        if is_due:
            is_last = atomic.inc(tickets, slot % ring.stages, np.uint32(warps - 1), scope="block") == warps - 1
    return warp.any(is_last)


def set_up(builder: Builder, leaders: list[Leader]) -> None:
    """Initialise the barriers of a kernel's streams, before its own code."""
    with builder.in_prologue():
        builder.call(_set_up, [tuple(leader.parts() for leader in leaders), builder.threads // WARP])


class TmaStream(Stream):
    """One whose tiles come with those of a `Leader`, through its ring. Its fetch takes the leader's tile as token."""

    def __init__(self, builder: Builder, opening: Operation, source: MappedView, buffer: View, stages: int) -> None:
        super().__init__(builder, opening, source.view, buffer, stages)
        self.source, self._map = source, source.tensor_map()
        self.slots: dict[Value, Value] = {}
        """That of each tile that the leader has fetched."""

    def open(self) -> None:
        super().open()
        self._corner = self.source.corner(self._builder)
        self._exact = self.source.exact_tiles(self._builder, self._corner)

    def copy(self, slot: Value, step: Value) -> tuple[Any, ...]:
        """Return the tile, the tensor map and the corner of a step's `tma.load`."""
        corner = self.source.coordinates(self._builder, self._corner, self._order.number(self._builder, step))
        return as_box(self._stage(slot)), self._map, corner

    def fetch(self, operation: Operation) -> View:
        return self._mended(operation.operands[-1], self.slots[operation.operands[-2]])

    def _mended(self, number: Value, slot: Value) -> View:
        """Return a full stage. If TMA has read beyond the view, all threads copy the tile again."""
        builder, stage = self._builder, self._stage(slot)

        def copy_again() -> None:
            copy_in_a_loop(builder, self._tile(number), stage)
            builder.emit(async_copy.commit)
            builder.emit(async_copy.wait, pending=0)
            builder.emit(tma.fence)
            builder.barrier()

        if self._exact is not None:
            builder.branch(builder.calculate(ops.LESS, builder.cast(number, I32), self._exact), list, copy_again)
        return stage


class Leader(TmaStream):
    """A stream with a ring. It opens after its followers. Slots go on counting when it is opened again."""

    def __init__(self, builder: Builder, opening: Operation, source: MappedView, buffer: View, stages: int) -> None:
        super().__init__(builder, opening, source, buffer, stages)
        builder.reserve(stages * _BARRIER_BYTES, f"a stream's barriers take {stages * _BARRIER_BYTES} bytes")
        tickets = builder.shared(stages * U32.size, "a stream's counters", U32.size)
        self._tickets = Array.contiguous(tickets, (stages,), U32.dtype)
        with builder.in_prologue():
            self._ring = builder.content(builder.call(Ring, [stages]))
        self._members: list[TmaStream] = [self]
        self._slot = builder.new_variable(Constant(U32, 0))
        """That of the next fetch."""
        self._lagging = builder.new_variable(_NO_SLOT)
        """The slot whose release has been put off."""
        self.is_read_by_threads = False
        """Not only `wgmma` reads the stages. An arrival does not wait for loads, so a refill could overtake them."""

    def lead(self, follower: TmaStream) -> None:
        self._members.append(follower)
        follower.slots = self.slots

    def parts(self) -> tuple[Any, ...]:
        return self._ring, self._tickets, tuple(member._map for member in self._members)

    def open(self) -> None:
        super().open()
        builder, steps = self._builder, self._order.steps
        self._is_reopened = builder.repeats
        self._is_reused = builder.repeats or isinstance(steps, Value) or steps > self.stages
        self._first = first = self._slot.get()
        self._end = builder.calculate(ops.ADD, first, steps)
        builder.branch(builder.is_first_warp(), lambda: builder.loop(first, self._horizon(first), self._start))

    def _horizon(self, slot: Value) -> Any:
        """Return the first slot that has not been started when those before `slot` have been released."""
        return self._builder.calculate(ops.MINIMUM, self._builder.calculate(ops.ADD, slot, self.stages), self._end)

    def _start(self, slot: Value) -> list[Value]:
        step = self._builder.calculate(ops.SUBTRACT, slot, self._first)
        size = sum(math.prod(member.buffer.shape) * member.buffer.type.size for member in self._members)
        copies = tuple(member.copy(slot, step) for member in self._members)
        self._builder.call(_fill, [self._ring, Scalar(slot), copies, size])
        return []

    def fetch(self, operation: Operation) -> View:
        slot = self.slots[operation.result] = self._slot.increment()
        self._builder.call(Ring.wait_until_full, [self._ring, Scalar(slot)])
        return self._mended(operation.operands[-1], slot)

    def release(self, tile: Value | None, lags: bool) -> None:
        """Release a tile. If it `lags`, that is put off until the next such call, which may name no tile."""
        builder, slot = self._builder, _NO_SLOT if tile is None else self.slots[tile]
        if self._is_reused and lags:
            earlier = self._lagging.get()
            builder.branch(builder.compute(ops.NOT_EQUAL, earlier, _NO_SLOT), lambda: self._release(earlier))
            self._lagging.set(slot)
        elif self._is_reused:
            self._release(slot)

    def _release(self, slot: Value, refills: bool = True) -> None:
        """Release a slot in this warp. The last warp to do so starts the stage's next tile, if there is one."""
        builder, later = self._builder, self._builder.calculate(ops.ADD, slot, self.stages)
        if self.is_read_by_threads:
            builder.emit(tma.fence)
        is_due = refills and Scalar(builder.calculate(ops.LESS, later, self._end))
        is_last = builder.call(_release, [self._ring, Scalar(slot), self._tickets, is_due, builder.threads // WARP])
        builder.branch(refills and builder.truth(is_last), lambda: self._start(later))

    def close(self) -> None:
        """Wait for the tiles that were started and not fetched, since no copy may outlive the block, and drop them."""
        builder, slot = self._builder, self._slot.get()

        def drop(slot: Value) -> list[Value]:
            builder.call(Ring.wait_until_full, [self._ring, Scalar(slot)])
            if self._is_reopened:
                self._release(slot, refills=False)
            return []

        builder.loop(slot, horizon := self._horizon(slot), drop, unroll=False)
        self._slot.set(horizon)
