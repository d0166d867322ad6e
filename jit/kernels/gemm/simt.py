"""The register-tiled kernel: any shape, layout and floating-point type, with ordinary multiply-adds on any GPU.

A block computes one tile of the result, and each thread keeps a small tile of sums in registers. The block walks
along the depth (the K of M x K times K x N) a slab at a time. Three things overlap: the multiply-adds of one step,
the reads from shared memory for the next step, and the reads from global memory for a later slab.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

import bytewarp as bw
from bytewarp.kernels.arrays import Array
from bytewarp.kernels.gemm import tiles
from bytewarp.kernels.gemm.tiles import WARP, Epilogue

LANES_DOWN, LANES_ACROSS = 4, 8
"""How a warp's threads lie over its part of the tile."""
DEPTH_AT_ONCE = 8
"""Adjacent threads read no more depths than this, which keeps their transposed writes in different banks."""

Runs = list[tuple[Any, ...]]


class Tiling(NamedTuple):
    """The sizes of a block's tile, a slab and a thread's tile."""

    rows: int
    columns: int
    depth: int
    thread_rows: int
    thread_columns: int

    @property
    def threads(self) -> int:
        return (self.rows // self.thread_rows) * (self.columns // self.thread_columns)


class Reading(NamedTuple):
    """How an operand is read from global memory."""

    along_depth: bool
    """Its last axis is the depth."""
    run: int
    """The adjacent elements that one load takes."""


class SlabLoader:
    """A block's rows of `a` or columns of `b`, on their way from global memory through shared memory to registers.

    Both are laid out alike in shared memory, as `slabs[stage, depth, position]`, where a position is a row of `a`
    or a column of `b`. Each line there ends in one vector of padding, against bank conflicts.
    """

    def __init__(self, matrix: Array, first: int, slabs: Array, reading: Reading, threads: int, scale: Any) -> None:
        self.matrix, self.first, self.slabs, self.reading, self.scale = matrix, first, slabs, reading, scale
        self.vector = 16 // slabs.dtype.itemsize
        depth, width = slabs.shape[1], slabs.shape[2] - self.vector
        lines, length = (width, depth) if reading.along_depth else (depth, width)
        span = DEPTH_AT_ONCE if reading.along_depth else min(length, threads * reading.run)
        line, offset = divmod(bw.thread_idx.x * reading.run, span)
        places = [
            (line + i, offset + j)
            for i in bw.unroll(0, lines, threads * reading.run // span)
            for j in bw.unroll(0, length, span)
        ]
        # The depth and position, in a slab, of each run that this thread moves.
        self.places = tuple([(j, i) if reading.along_depth else (i, j) for i, j in places])

    def load(self, depth: int, position: int) -> tuple[Any, ...]:
        # Past the edge, any elements will do: the sums that they go into are never stored.
        if self.reading.along_depth:
            index = min(self.first + position, self.matrix.shape[0] - 1), depth
        else:
            index = depth, min(self.first + position, self.matrix.shape[1] - self.reading.run)
        run = (self.matrix[index],) if self.reading.run == 1 else bw.load(self.matrix, index, self.reading.run)
        if self.scale is None:
            return run
        positions = [index[0] if self.reading.along_depth else index[1] + n for n in bw.unroll(len(run))]
        block = depth // tiles.SCALE_BLOCK
        return tuple([np.float32(run[n]) * self.scale.at(positions[n], block) for n in bw.unroll(len(run))])

    def fetch(self, start: int) -> Runs:
        """Read this thread's share of the slab that begins at depth `start`."""
        return [self.load(start + depth, position) for depth, position in self.places]

    def fetch_first(self, stop: int) -> Runs:
        """Read this thread's share of the first slab, with zeros from depth `stop` on."""
        zeros = ((self.matrix if self.scale is None else self.slabs).dtype.type(0),) * self.reading.run
        return [self.load(depth, position) if depth < stop else zeros for depth, position in self.places]

    def share(self, stage: int, runs: Runs) -> None:
        """Write what was fetched to shared memory."""
        for n in bw.unroll(len(runs)):
            depth, position = self.places[n]
            run = tuple([self.slabs.dtype.type(value) for value in runs[n]])
            if self.reading.along_depth or len(run) == 1:
                for k in bw.unroll(len(run)):
                    self.slabs[stage, depth + k, position] = run[k]
            else:
                bw.store(self.slabs, (stage, depth, position), run)

    def read(self, stage: int, depth: int, first: int, count: int, lanes: int) -> tuple[Any, ...]:
        """Return a thread's `count` elements at one depth. The vectors of the `lanes` threads beside it interleave."""
        values: tuple[Any, ...] = ()
        for n in bw.unroll(0, count, self.vector):
            values += bw.load(self.slabs, (stage, depth, first + n * lanes), self.vector)
        return values


def add_outer_product(sums: list[list[Any]], left: tuple[Any, ...], right: tuple[Any, ...]) -> None:
    """Add one depth's products. Rows alternate in direction, so each multiply-add shares an operand with the last."""
    for i in bw.unroll(len(left)):
        for step in bw.unroll(len(right)):
            j = len(right) - 1 - step if i % 2 else step
            sums[i][j] = tiles.multiply_add(left[i], right[j], sums[i][j])


@bw.kernel(boundscheck=False)
def register_tiled(
    a: Array,
    b: Array,
    out: Array,
    epilogue: Epilogue,
    tiling: bw.Const[Tiling],
    a_reading: bw.Const[Reading],
    b_reading: bw.Const[Reading],
    whole_runs: bw.Const[bool],
    condition: Any = None,
    scales: Any = (None, None),
    strips: Any = None,
) -> None:
    if (condition is not None and not condition.holds()) or not tiles.has_tile(out, tiling.columns, strips):
        return
    number = tiles.sum_type(a.dtype)
    vector = 16 // np.dtype(number).itemsize
    rows, columns, slab, thread_rows, thread_columns = tiling
    along_depth = a_reading.along_depth, b_reading.along_depth
    a, b, out, top, left = tiles.own_matrices(a, b, out, tiling, along_depth, strips)
    a_part = SlabLoader(a, top, bw.shared((2, slab, rows + vector), number), a_reading, tiling.threads, scales[0])
    b_part = SlabLoader(b, left, bw.shared((2, slab, columns + vector), number), b_reading, tiling.threads, scales[1])

    warp, lane = divmod(bw.thread_idx.x, WARP)
    warp_row, warp_column = divmod(warp, columns // (LANES_ACROSS * thread_columns))
    row = warp_row * LANES_DOWN * thread_rows + lane // LANES_ACROSS * vector
    column = warp_column * LANES_ACROSS * thread_columns + lane % LANES_ACROSS * vector
    sums = [[number(0) for _ in bw.unroll(thread_columns)] for _ in bw.unroll(thread_rows)]

    # The short slab goes first, so that the loop reads only whole ones.
    depth = a.shape[1 if a_reading.along_depth else 0]
    short = (depth - 1) % slab + 1
    if strips is not None:
        short = min(short, depth)  # A group may be empty.
    a_runs, b_runs = a_part.fetch_first(short), b_part.fetch_first(short)
    a_part.share(0, a_runs)
    b_part.share(0, b_runs)
    if short < depth:
        a_runs, b_runs = a_part.fetch(short), b_part.fetch(short)
    bw.sync_threads()

    stage = 0
    a_next = a_part.read(stage, 0, row, thread_rows, LANES_DOWN)
    b_next = b_part.read(stage, 0, column, thread_columns, LANES_ACROSS)
    for ahead in range(short + slab, depth + 2 * slab, slab):
        for step in bw.unroll(slab):
            if step == slab - 1:  # This stage's last values are in registers, so move on to the other.
                stage ^= 1
                a_part.share(stage, a_runs)
                b_part.share(stage, b_runs)
                if ahead < depth:
                    a_runs, b_runs = a_part.fetch(ahead), b_part.fetch(ahead)
                bw.sync_threads()
            a_now, b_now = a_next, b_next
            a_next = a_part.read(stage, (step + 1) % slab, row, thread_rows, LANES_DOWN)
            b_next = b_part.read(stage, (step + 1) % slab, column, thread_columns, LANES_ACROSS)
            add_outer_product(sums, a_now, b_now)

    for i in bw.unroll(thread_rows):
        out_row = top + row + i // vector * vector * LANES_DOWN + i % vector
        for j in bw.unroll(0, thread_columns, vector):
            # A vector store needs adjacent registers. Adding zero keeps that constraint off the sums, whose
            # registers ptxas can then choose from banks that the loop's other operands are not in.
            run = tuple([sums[i][j + n] + number(0) for n in bw.unroll(vector)])
            tiles.store_run(out, out_row, left + column + j * LANES_ACROSS, run, epilogue, whole_runs)


TILINGS = {
    4: {Tiling(128, 256, 8, 16, 8): 1.0, Tiling(64, 128, 16, 8, 8): 0.93, Tiling(64, 64, 16, 8, 4): 0.73},
    8: {Tiling(128, 64, 8, 8, 8): 1.0, Tiling(64, 64, 8, 8, 4): 0.8},
    16: {Tiling(64, 64, 8, 4, 4): 1.0},
}
"""For each size of a sum in bytes, the tilings with their rough relative speeds on Hopper."""
FEW_ROWS = Tiling(16, 64, 16, 4, 8)
"""For float32 sums, where most rows of the others would be empty."""


# A launch recognises a constant soonest when it is the very object that was compiled for.
_reading = functools.cache(Reading)


def plan(
    a: bw.DeviceArray, b: bw.DeviceArray, out: bw.DeviceArray, tiling: Tiling | None = None, vectors: bool = True
) -> tiles.Launch:
    """Plan a product of batches of matrices, none of whose extents is zero. Without `vectors`, loads are scalar."""
    number = tiles.sum_type(a.dtype)
    vector = 16 // np.dtype(number).itemsize
    if tiling is None and number is np.float32 and out.shape[1] <= FEW_ROWS.rows:
        tiling = FEW_ROWS
    tiling = tiling or tiles.fastest(TILINGS[np.dtype(number).itemsize], out)
    a_lines, b_lines = tiles.in_memory_order(a), tiles.in_memory_order(b)
    a_reading = _reading(a_lines is a, vector if vectors and tiles.has_whole_runs(a_lines, vector) else 1)
    b_reading = _reading(b_lines is not b, vector if vectors and tiles.has_whole_runs(b_lines, vector) else 1)
    return tiles.Launch(
        tiles.with_block(register_tiled, tiling.threads),
        tiles.count_tiles(out, tiling.rows, tiling.columns),
        tiling.threads,
        (tiling, a_reading, b_reading, tiles.has_whole_runs(out, vector)),
        transpose_a=a_lines is not a,
        transpose_b=b_lines is not b,
    )
