"""The last step of the Hopper GEMM: sums pass through the epilogue and go to the result."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import bytewarp as bw
from bytewarp import tma
from bytewarp.kernels.gemm.hopper_plans import CHUNK, SLAB, STRIP, SWIZZLE, WARPS, Plan

SHARE = STRIP * CHUNK // 32
"""A thread's sums in one chunk. They lie in two rows, which take turns pair by pair."""


@dataclass
class Output:
    """Where the sums go."""

    target: Any
    """A tensor map whose box is one chunk, or an array if the copy engine cannot write the result."""
    epilogue: Any
    ragged: bw.Const[bool]
    """Some tiles reach beyond the result."""
    array: Any = None
    """In a grouped product, the result as an array. The copy engine cannot stop at the end of a group."""


class Corner(NamedTuple):
    """Where a tile, or a part of one, begins in the result."""

    layer: Any
    """Counts the partial sums of all the matrices in the batch."""
    row: Any
    column: Any
    group: Any = None
    bottom: Any = None
    """In a grouped product, the row at which the group ends."""


class Writer:
    """Each warp writes its own strips of rows, a chunk at a time, and so never waits for another warp.

    All blocks finish their tiles at about the same time, and memory is slow to take that burst. So the chunks for
    which there is no free buffer wait in registers, and trickle out while the next tile is being multiplied.
    """

    def __init__(self, output: Output, plan: Plan, consumer: Any, present: Any) -> None:
        self.target, self.epilogue, self.ragged = output.target, output.epilogue, output.ragged
        self.plan, self.warp, self.present, self.tiles = plan, bw.warp.index() % WARPS, present, np.uint32(0)
        self.staged = isinstance(output.target, bw.TensorMap)
        self.array = output.array
        self.corner = Corner(*(np.uint32(0),) * (3 if self.array is None else 5))
        self.waiting: tuple[Any, ...] = ()
        if self.staged:
            shape = (plan.consumers, WARPS, plan.buffers, STRIP, CHUNK)
            self.buffers = bw.shared_tile(shape, self.target.dtype, swizzle=SWIZZLE)[consumer, self.warp]
        # Tests at the edges leave no registers to wait in, nor does a large tile with a second set of sums.
        if self.staged and not self.ragged and (plan.summation == "direct" or plan.chunks <= 2):
            self.waiting = (bw.Fragment.of((0,) * SHARE, self.target.dtype),) * (plan.chunks - plan.buffers)

    def chunk_corner(self, number: int) -> Corner:
        slab, across = divmod(number, self.plan.columns // self.plan.chunk_columns)
        return Corner(self.corner.layer, self.corner.row + slab * SLAB, self.corner.column + across * CHUNK)

    def write(self, sums: Any, corner: Corner) -> None:
        self.corner, at_once = corner, self.plan.chunks - len(self.waiting)
        # Several chunks go through the epilogue together, so that the latencies of its loads overlap.
        together = self.plan.buffers if self.waiting else 1
        for first in bw.unroll(0, at_once, together):
            chunks = [self.finish(sums, first + number) for number in bw.unroll(together)]
            for number in bw.unroll(together if self.staged else 0):
                self.send(chunks[number], first + number)
        self.waiting = tuple([self.finish(sums, number) for number in bw.unroll(at_once, self.plan.chunks)])
        if self.epilogue is not None:  # If it failed a check in one thread, the others must not start a wgmma.
            self.present.arrive()
            self.present.wait(self.tiles % 2)
        self.tiles += 1

    def trickle(self, step: Any, steps: Any) -> None:
        """Send the waiting chunks that are due at this step. They are spread evenly over a tile's steps."""
        for index, chunk in enumerate(self.waiting):
            if self.tiles > 0 and step == steps * (index + 1) // (len(self.waiting) + 1):
                self.send(chunk, self.plan.buffers + index)

    def close(self) -> None:
        self.trickle(0, 0)
        if self.staged:
            tma.wait(0, until="read")

    def holds(self, row: int, column: int) -> Any:
        return (
            row < (self.target.shape[1] if self.array is None else self.corner.bottom) and column < self.target.shape[2]
        )

    def finish(self, sums: Any, number: int) -> Any:
        """Pass a chunk through the epilogue. Return it packed for the copy engine, or else store it."""
        slab, across = divmod(number, self.plan.columns // self.plan.chunk_columns)
        share = STRIP * self.plan.chunk_columns // 32
        values, start = list(sums[slab].values[across * share : (across + 1) * share]), self.chunk_corner(number)
        places = [(int(start.row) + down, int(start.column) + right) for down, right in sums[0].positions()[:share]]
        run = 2
        if self.target.dtype == np.complex64:  # A pair of sums is one element.
            values = [np.complex64(values[index], values[index + 1]) for index in bw.unroll(0, share, 2)]
            places, run = [(places[index][0], places[index][1] // 2) for index in bw.unroll(0, share, 2)], 1
        for half in bw.unroll(2):
            row = tuple([index for index in bw.unroll(len(values)) if index // run % 2 == half])
            if not self.ragged or self.holds(*places[row[-1]]):
                for index in row:
                    values[index] = self.apply(values[index], *places[index])
            elif self.holds(*places[row[0]]):
                for index in row:
                    if self.holds(*places[index]):
                        values[index] = self.apply(values[index], *places[index])
        return bw.Fragment.of(values, self.target.dtype) if self.staged else None

    def apply(self, value: Any, row: int, column: int) -> Any:
        result = value if self.epilogue is None else self.epilogue(value, row, column)
        if self.staged:
            return np.float32(result)
        self.target[self.corner.layer, row, column] = self.target.dtype.type(result)
        return value

    def send(self, chunk: Any, number: int) -> None:
        """Lay a chunk out in shared memory, and have the copy engine write whole rows of it."""
        lane, buffer = bw.warp.lane(), self.buffers[number % self.plan.buffers]
        tma.wait(self.plan.buffers - 1, until="read")
        bw.warp.sync()
        for square in bw.unroll(CHUNK // STRIP):
            place = (lane % STRIP, square * STRIP + lane // STRIP * 8)
            bw.store_matrix(buffer, place, chunk[4 * square : 4 * square + 4])
        tma.fence()
        bw.warp.sync()
        layer, top, column = self.chunk_corner(number)[:3]
        top += self.warp * STRIP
        whole = self.array is None or top + STRIP <= self.corner.bottom
        if self.array is not None and not whole:
            for row in range(int(self.corner.bottom) - int(top)):
                for offset in bw.unroll(0, CHUNK, 32):
                    if column + offset + lane < self.array.shape[2]:
                        self.array[0, top + row, column + offset + lane] = buffer[row, offset + lane]
        if lane == 0:
            if whole:
                tma.store(self.target, (layer, top, column), buffer)
            tma.commit()
