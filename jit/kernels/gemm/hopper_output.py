"""The last step of the Hopper GEMM: sums pass through the epilogue and go to the result."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import bytewarp as bw
from bytewarp import tma
from bytewarp.kernels.gemm.hopper_plans import CHUNK, SLAB, STRIP, SWIZZLE, WARPS, Plan


@dataclass
class Output:
    """Where the sums go."""

    target: Any
    """A tensor map whose box is one chunk, or an array if the copy engine cannot write the result."""
    epilogue: Any
    ragged: bw.Const[bool]
    """Some tiles reach beyond the result."""


class Corner(NamedTuple):
    """Where a tile, or a part of one, begins in the result."""

    layer: Any
    """Counts the partial sums of all the matrices in the batch."""
    row: Any
    column: Any


class Writer:
    """Each warp writes its own strips of rows, a chunk at a time, and so never waits for another warp.

    All blocks finish their tiles at about the same time, and memory is slow to take that burst. So the chunks for
    which there is no free buffer wait in registers, and trickle out while the next tile is being multiplied.
    """

    def __init__(self, output: Output, plan: Plan) -> None:
        self.target, self.epilogue, self.ragged = output.target, output.epilogue, output.ragged
        self.plan, self.warp = plan, bw.warp.index()
        self.staged = isinstance(output.target, bw.TensorMap)
        self.waiting: tuple[Any, ...] = ()
        self.corner, self.any_waiting = Corner(np.uint32(0), np.uint32(0), np.uint32(0)), False
        if self.staged:
            shape = (plan.consumers * WARPS, plan.buffers, STRIP, CHUNK)
            self.buffers = bw.shared_tile(shape, output.target.dtype, swizzle=SWIZZLE)
            blank = bw.Fragment.of((0,) * (STRIP * CHUNK // 32), output.target.dtype)
            self.waiting = (blank,) * (plan.chunks - plan.buffers)
        if self.epilogue is not None:
            self.present = bw.mbarriers(plan.consumers)

    def init(self) -> None:
        if self.staged:
            tma.prefetch(self.target)
        if self.epilogue is not None:
            for consumer in bw.unroll(self.plan.consumers):
                self.present[consumer].init(WARPS * 32)

    def chunk_corner(self, number: int) -> Corner:
        slab, across = divmod(number, self.plan.columns // CHUNK)
        return Corner(self.corner.layer, self.corner.row + slab * SLAB, self.corner.column + across * CHUNK)

    def holds(self, row: Any, column: Any) -> Any:
        return row < self.target.shape[1] and column < self.target.shape[2]

    def write(self, sums: Any, corner: Corner) -> None:
        self.corner, self.any_waiting = corner, True
        share = STRIP * CHUNK // 32
        values, places = sum([total.values for total in sums], ()), sums[0].positions()[:share]
        waiting = []
        for number in bw.unroll(self.plan.chunks):
            own, start = values[number * share : (number + 1) * share], self.chunk_corner(number)
            if not self.ragged or self.holds(start.row + SLAB - 1, start.column + CHUNK - 1):
                results = self.finish(own, start, places, at_edge=False)
            else:
                results = self.finish(own, start, places, at_edge=True)
            if self.staged and number < self.plan.buffers:
                self.send(bw.Fragment.of(results, self.target.dtype), number)
            elif self.staged:
                waiting.append(bw.Fragment.of(results, self.target.dtype))
        self.waiting = tuple(waiting)

    def finish(self, values: Any, start: Corner, places: Any, at_edge: bool) -> Any:
        """Return a chunk's values after the epilogue. Store them too, unless the copy engine will."""
        results = []
        for value, (down, across) in zip(values, places, strict=True):
            row, column = int(start.row) + down, int(start.column) + across
            if not at_edge or self.holds(row, column):
                if self.epilogue is not None:
                    value = np.float32(bw.checked(self.epilogue, value, row, column))
                if not self.staged:
                    self.target[start.layer, row, column] = value
            results.append(value)
        return tuple(results)

    def send(self, chunk: Any, number: int) -> None:
        """Lay a chunk out in shared memory, and have the copy engine write whole rows of it."""
        lane, start = bw.warp.lane(), self.chunk_corner(number)
        buffer = self.buffers[self.warp - WARPS][number % self.plan.buffers]
        tma.wait(self.plan.buffers - 1, until="read")
        bw.warp.sync()
        for square in bw.unroll(CHUNK // STRIP):
            place = (lane % STRIP, square * STRIP + lane // STRIP * 8)
            bw.store_matrix(buffer, place, chunk[4 * square : 4 * square + 4])
        tma.fence()
        bw.warp.sync()
        if lane == 0:
            tma.store(self.target, (start.layer, start.row + self.warp % WARPS * STRIP, start.column), buffer)
            tma.commit()

    def trickle(self, step: Any, steps: Any) -> None:
        """Send the waiting chunks that are due at this step. They are spread evenly over a tile's steps."""
        for index, chunk in enumerate(self.waiting):
            if self.any_waiting and step == steps * (index + 1) // (len(self.waiting) + 1):
                self.send(chunk, self.plan.buffers + index)

    def call_roll(self, consumer: Any, finished: Any) -> None:
        """Keep a warpgroup from its next wgmma if the epilogue has failed a check in one of its threads."""
        if self.epilogue is not None:
            self.present[consumer].arrive()
            self.present[consumer].wait(finished % 2)

    def close(self) -> None:
        self.trickle(0, 0)
        if self.staged:
            tma.wait(0, until="read")
