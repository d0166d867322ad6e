"""The last step of the Hopper GEMM: sums pass through the epilogue and go to the result."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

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


class Writer:
    """Each warp writes its own strips of rows, a chunk at a time, and so never waits for another warp."""

    def __init__(self, output: Output, plan: Plan) -> None:
        self.target, self.epilogue, self.ragged = output.target, output.epilogue, output.ragged
        self.plan, self.warp = plan, bw.warp.index()
        self.staged = isinstance(output.target, bw.TensorMap)
        if self.staged:
            shape = (plan.consumers * WARPS, plan.buffers, STRIP, CHUNK)
            self.buffers = bw.shared_tile(shape, output.target.dtype, swizzle=SWIZZLE)
        if self.epilogue is not None:
            self.present = bw.mbarriers(plan.consumers)

    def init(self) -> None:
        if self.staged:
            tma.prefetch(self.target)
        if self.epilogue is not None:
            for consumer in bw.unroll(self.plan.consumers):
                self.present[consumer].init(WARPS * 32)

    def holds(self, row: int, column: int) -> bool:
        return not self.ragged or (row < self.target.shape[1] and column < self.target.shape[2])

    def apply(self, value: Any, row: int, column: int) -> Any:
        if self.epilogue is not None and self.holds(row, column):
            return np.float32(bw.checked(self.epilogue, value, row, column))
        return value

    def write(self, sums: Any, layer: Any, top: Any, left: Any) -> None:
        chunks = self.plan.columns // CHUNK
        for slab, total in enumerate(sums):
            places = [(int(top) + slab * SLAB + row, int(left) + column) for row, column in total.positions()]
            values = total.values
            share = len(values) // chunks
            for chunk in bw.unroll(chunks):
                own = slice(chunk * share, (chunk + 1) * share)
                results = tuple([self.apply(value, *place) for value, place in zip(values[own], places[own])])  # noqa: B905
                if self.staged:
                    self.stage(results, slab * chunks + chunk, layer, top + slab * SLAB, left + chunk * CHUNK)
                else:
                    self.store(results, layer, tuple(places[own]))

    def stage(self, results: Any, number: int, layer: Any, top: Any, left: Any) -> None:
        """Lay a chunk out in shared memory, and have the copy engine write whole rows of it."""
        warp, lane = self.warp, bw.warp.lane()
        buffer = self.buffers[warp - WARPS][number % self.plan.buffers]
        packed = bw.Fragment.of(results, self.target.dtype)
        tma.wait(self.plan.buffers - 1, until="read")
        bw.warp.sync()
        for square in bw.unroll(CHUNK // STRIP):
            place = (lane % STRIP, square * STRIP + lane // STRIP * 8)
            bw.store_matrix(buffer, place, packed[4 * square : 4 * square + 4])
        tma.fence()
        bw.warp.sync()
        if lane == 0:
            tma.store(self.target, (layer, top + warp % WARPS * STRIP, left), buffer)
            tma.commit()

    def store(self, results: Any, layer: Any, places: Any) -> None:
        for index in bw.unroll(len(results)):
            row, column = places[index]
            if self.holds(row, column):
                self.target[layer, row, column] = results[index]

    def call_roll(self, consumer: Any, finished: Any) -> None:
        """Keep a warpgroup from its next wgmma if the epilogue has failed a check in one of its threads."""
        if self.epilogue is not None:
            self.present[consumer].arrive()
            self.present[consumer].wait(finished % 2)

    def finish(self) -> None:
        if self.staged:
            tma.wait(0, until="read")
