"""The last step of the Hopper GEMM: sums pass through the epilogue and go to the result."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import bytewarp as bw
from bytewarp import tma, wgmma
from bytewarp.kernels.gemm.hopper_plans import CHUNK, SLAB, STRIP, SWIZZLE, WARPS, Plan

SHARE = STRIP * STRIP // 32
"""A thread's sums in one square of a strip."""
SQUARES = CHUNK // STRIP
"""In a chunk."""
MOST_LATE = 6
"""The squares of unrounded sums that fit beside the next tile's."""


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
    """Each warp writes its own strips of rows, a square at a time, and has the copy engine store them in chunks.

    All blocks finish their tiles at about the same time, and memory is slow to take that burst. So the squares for
    which there is no free buffer wait in registers, and trickle out while the next tile is being multiplied.
    """

    def __init__(self, output: Output, plan: Plan, consumer: Any, present: Any) -> None:
        self.target, self.epilogue, self.ragged = output.target, output.epilogue, output.ragged
        self.plan, self.warp, self.present, self.rolls = plan, bw.warp.index() % WARPS, present, np.uint32(0)
        self.staged = isinstance(output.target, bw.TensorMap)
        self.late = self.epilogue is not None
        waiting = SQUARES * (plan.chunks - plan.buffers) if self.staged else 0
        if (
            self.late
        ):  # The epilogue waits too, as far as registers allow, and runs beside the other consumer's products.
            waiting = min(waiting, MOST_LATE) if plan.consumers == 2 and not self.ragged else 0
        self.at_once = SQUARES * plan.chunks - waiting
        self.corner, self.any_waiting = Corner(np.uint32(0), np.uint32(0), np.uint32(0)), False
        blank: Any = (np.float32(0),) * SHARE
        if self.staged:
            shape = (plan.consumers, WARPS, plan.buffers, STRIP, CHUNK)
            self.buffers = bw.shared_tile(shape, self.target.dtype, swizzle=SWIZZLE)[consumer, self.warp]
            blank = blank if self.late else bw.Fragment.of(blank, self.target.dtype)
        self.waiting = (blank,) * waiting

    def square_corner(self, number: int) -> Corner:
        slab, across = divmod(number, self.plan.columns // STRIP)
        return Corner(self.corner.layer, self.corner.row + slab * SLAB, self.corner.column + across * STRIP)

    def holds(self, row: Any, column: Any) -> Any:
        return row < self.target.shape[1] and column < self.target.shape[2]

    def write(self, sums: Any, corner: Corner) -> None:
        self.corner, self.any_waiting = corner, True
        values, waiting = sum([total.values for total in sums], ()), []
        for number in bw.unroll(len(values) // SHARE):
            own = values[number * SHARE : (number + 1) * SHARE]
            if number >= self.at_once:
                waiting.append(own if self.late else self.finish(own, number))
            elif self.staged:
                self.send(self.finish(own, number), number)
            else:
                self.finish(own, number)
        self.waiting = tuple(waiting)
        self.call_roll()

    def trickle(self, step: Any, steps: Any) -> None:
        """Send the waiting squares that are due at this step. They are spread evenly over a tile's steps."""
        for index, square in enumerate(self.waiting):
            if self.any_waiting and step == steps * (index + 1) // (len(self.waiting) + 1):
                number = self.at_once + index
                if self.late:
                    wgmma.wait(0)  # A check must not end a thread whose products are in flight.
                    self.send(self.finish(square, number), number)
                    self.call_roll()
                else:
                    self.send(square, number)

    def close(self) -> None:
        self.trickle(0, 0)
        if self.staged:
            tma.wait(0, until="read")

    def finish(self, values: Any, number: int) -> Any:
        start = self.square_corner(number)
        if self.epilogue is not None:
            # This changes nothing, but keeps the optimiser from computing all the squares' indices ahead, in registers.
            start = start._replace(column=bw.warp.shuffle(start.column, 0))
        if not self.ragged or self.holds(start.row + SLAB - 1, start.column + STRIP - 1):
            return self.apply(values, start, at_edge=False)
        return self.apply(values, start, at_edge=True)

    def apply(self, values: Any, start: Corner, at_edge: bool) -> Any:
        """Pass a square through the epilogue. Return it packed for the copy engine, or else store it."""
        results = []
        for value, (down, across) in zip(values, wgmma.Accumulator(STRIP).positions(), strict=True):
            row, column = int(start.row) + down, int(start.column) + across
            if not at_edge or self.holds(row, column):
                if self.epilogue is not None:
                    value = np.float32(bw.checked(self.epilogue, value, row, column))
                if not self.staged:
                    self.target[start.layer, row, column] = value
            results.append(value)
        return bw.Fragment.of(results, self.target.dtype) if self.staged else None

    def send(self, square: Any, number: int) -> None:
        """Put a square in its chunk's buffer. With the last one, have the copy engine write the chunk."""
        lane, (chunk, place) = bw.warp.lane(), divmod(number, SQUARES)
        buffer = self.buffers[chunk % self.plan.buffers]
        if place == 0:
            tma.wait(self.plan.buffers - 1, until="read")
            bw.warp.sync()
        bw.store_matrix(buffer, (lane % STRIP, place * STRIP + lane // STRIP * 8), square)
        if place == SQUARES - 1:
            tma.fence()
            bw.warp.sync()
            if lane == 0:
                layer, row, column = self.square_corner(chunk * SQUARES)
                tma.store(self.target, (layer, row + self.warp * STRIP, column), buffer)
                tma.commit()

    def call_roll(self) -> None:
        """Keep a warpgroup from its next wgmma if the epilogue has failed a check in one of its threads."""
        if self.epilogue is not None:
            self.present.arrive()
            self.present.wait(self.rolls % 2)
            self.rolls += 1
