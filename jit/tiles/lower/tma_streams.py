"""Streams that TMA fetches through a `Ring`, with no barrier of the block.

Each warp releases a stage when it has read it, and the last to do so fills it again. So no warp waits for a slower
one, as a fixed producer among the consumers would, and no warps are set aside to produce.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from bytewarp.lowering.intrinsics.collectives import warp
from bytewarp.lowering.intrinsics.collectives.barriers import sync_threads
from bytewarp.lowering.intrinsics.memory import atomic
from bytewarp.lowering.intrinsics.position import thread_rank
from bytewarp.lowering.intrinsics.tensor import async_copy, tma
from bytewarp.lowering.intrinsics.tensor.barriers import fence_mbarrier_init
from bytewarp.tiles.lower.builder import Builder, Int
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


def _set_up(streams: Any, warps: int) -> None:
    if thread_rank() == 0:
        for ring, tickets, source in streams:
            tma.prefetch(source)
            ring.init(warps)
            for stage in unroll(ring.stages):
                tickets[stage] = 0
        fence_mbarrier_init()
    sync_threads()


def _load(ring: Ring, slot: Any, tile: Any, source: Any, corner: Any) -> None:
    """The whole warp waits. After a loop in one lane, ptxas would not trust the warp to be converged again."""
    full = ring.full[ring.wait_until_empty(slot)]
    if warp.elect():
        full.arrive(expect_bytes=tile.nbytes)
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


def set_up(builder: Builder, streams: list[TmaStream]) -> None:
    """Initialise the barriers of a kernel's streams, before its own code."""
    with builder.in_prologue():
        builder.call(_set_up, [tuple(stream.parts for stream in streams), builder.threads // WARP])


class TmaStream(Stream):
    """Slots go on counting when it is opened again, as the phases of its barriers do."""

    def __init__(self, builder: Builder, opening: Operation, source: MappedView, buffer: View, stages: int) -> None:
        super().__init__(builder, opening, source.view, buffer, stages)
        self._mapped, self._map = source, source.tensor_map()
        builder.reserve(stages * _BARRIER_BYTES, f"a stream's barriers take {stages * _BARRIER_BYTES} bytes")
        tickets = builder.shared(stages * U32.size, "a stream's counters", U32.size)
        self._tickets = Array.contiguous(tickets, (stages,), U32.dtype)
        with builder.in_prologue():
            self._ring = builder.content(builder.call(Ring, [stages]))
        self.parts = self._ring, self._tickets, self._map
        self._lagging = builder.variable(_NO_SLOT)
        """The slot whose release has been put off."""
        self._slots: dict[Value, Value] = {}
        """That of each fetched tile."""

    def open(self) -> None:
        super().open()
        builder, steps = self._builder, self._order.steps
        self._is_reopened = builder.repeats
        self._is_reused = builder.repeats or isinstance(steps, Value) or steps > self.stages
        self._first, self._corner = self._slot.get(), self._mapped.corner(builder)
        self._end = builder.calculate(ops.ADD, self._first, steps)
        self._exact = self._mapped.exact_tiles(builder, self._corner)

        builder.branch(
            builder.is_first_warp(), lambda: builder.loop(self._first, self._horizon(self._first), self._start)
        )

    def _horizon(self, slot: Value) -> Value:
        """Return the first slot that has not been started when those before `slot` have been released."""
        horizon: Value = self._builder.calculate(
            ops.MINIMUM, self._builder.calculate(ops.ADD, slot, self.stages), self._end
        )
        return horizon

    def _start(self, slot: Value) -> list[Value]:
        builder = self._builder
        number = self._order.number(builder, builder.calculate(ops.SUBTRACT, slot, self._first))
        corner = self._mapped.coordinates(builder, self._corner, number)
        builder.call(_load, [self._ring, Scalar(slot), as_box(self._stage(slot)), self._map, corner])
        return []

    def fetch(self, operation: Operation) -> View:
        builder, number, slot = self._builder, operation.operands[-1], self._take_slot()
        builder.call(Ring.wait_until_full, [self._ring, Scalar(slot)])
        self._slots[operation.result], stage = slot, self._stage(slot)

        def copy_again() -> None:
            copy_in_a_loop(builder, self._tile(number), stage)
            builder.emit(async_copy.commit)
            builder.emit(async_copy.wait, pending=0)
            builder.emit(tma.fence)
            builder.barrier()

        builder.branch(builder.calculate(ops.LESS, builder.cast(number, I32), self._exact), list, copy_again)
        return stage

    def release(self, tile: Value | None, lags: bool) -> None:
        """Release a tile. If it `lags`, that is put off until the next such call, which may name no tile."""
        builder = self._builder
        if not self._is_reused:
            return
        if not lags:
            assert tile is not None
            return self._release(self._slots[tile], self._end)
        earlier = self._lagging.get()
        builder.branch(builder.compute(ops.NOT_EQUAL, earlier, _NO_SLOT), lambda: self._release(earlier, self._end))
        self._lagging.set(_NO_SLOT if tile is None else self._slots[tile])

    def _release(self, slot: Value, end: Int) -> None:
        """Release a slot in this warp. The last warp starts the next use of the stage, if that comes before `end`."""
        builder, later = self._builder, self._builder.calculate(ops.ADD, slot, self.stages)

        is_due = end != 0 and Scalar(builder.calculate(ops.LESS, later, end))
        is_last = builder.call(_release, [self._ring, Scalar(slot), self._tickets, is_due, builder.threads // WARP])
        builder.branch(end != 0 and builder.truth(is_last), lambda: self._start(later))

    def close(self) -> None:
        """Wait for the tiles that were started and not fetched, since no copy may outlive the block, and drop them."""
        builder, slot = self._builder, self._slot.get()

        def drop(slot: Value) -> list[Value]:
            builder.call(Ring.wait_until_full, [self._ring, Scalar(slot)])
            if self._is_reopened:
                self._release(slot, 0)
            return []

        builder.loop(slot, horizon := self._horizon(slot), drop, unroll=False)
        self._slot.set(horizon)
