"""The tensor-core kernel for float16, bfloat16, float64 and complex128 on compute capability 8.0 and later.

Asynchronous copies fill a ring of slabs in shared memory, a few slabs ahead of their use. Each warp reads its
operands from there as fragments, and multiplies them 16 x 8 x 16 at a time into sums that stay in its registers.
In float64 the depth of a step is 4, and the fragments are plain numbers. A complex product is four such.
"""

from typing import Any, NamedTuple

import numpy as np

import bytewarp as bw
from bytewarp.kernels.arrays import Array, ceil_divide
from bytewarp.kernels.gemm import tiles
from bytewarp.kernels.gemm.tiles import WARP, Epilogue

RUN = 8
"""The elements in 16 bytes: one copy, or one row of the 8 x 8 matrices that fragments are made of."""
PIECE = 16
"""The side of the square that one `load_matrix` reads."""
DOUBLES = np.dtype(np.float64), np.dtype(np.complex128)
DOUBLE_STEP = 4
"""The depth of one product in float64. As padding, it also puts the lines that a warp reads in different banks."""


class Tiling(NamedTuple):
    """The sizes of a block's tile, a slab, a warp's tile and the ring."""

    rows: int
    columns: int
    depth: int
    warp_rows: int
    warp_columns: int
    stages: int
    double_steps: int = 1
    """How many steps in float64 make one instruction."""

    @property
    def threads(self) -> int:
        return (self.rows // self.warp_rows) * (self.columns // self.warp_columns) * WARP


def ring(width: int, along_depth: bool, tiling: Tiling, dtype: np.dtype[Any]) -> Any:
    """Allocate an operand's slabs, in the order that it has in global memory."""
    lines, length = (width, tiling.depth) if along_depth else (tiling.depth, width)
    if dtype in DOUBLES:
        return bw.shared((tiling.stages, lines, length + DOUBLE_STEP), dtype)[:, :, :length]
    return bw.shared_tile((tiling.stages, lines, length), dtype, swizzle=min(length * dtype.itemsize, 128))


class FragmentLoader(NamedTuple):
    """A block's rows of `a` or columns of `b`, which are both called positions here."""

    matrix: Array
    first: int
    slabs: Any
    along_depth: bool
    run: int
    """The adjacent elements that one copy takes."""

    def start_copy(self, stage: int, depth: int, threads: int) -> None:
        """Start to copy the slab that begins at `depth`. What lies outside the matrix becomes zero."""
        slab = self.slabs[stage]
        top, left = (self.first, depth) if self.along_depth else (depth, self.first)
        lines, length = slab.shape
        line, offset = divmod(bw.thread_idx.x * self.run, length)
        inside = self.matrix.shape[1] - (left + offset)
        for step in bw.unroll(0, lines, threads * self.run // length):
            row = top + line + step
            valid = inside if row < self.matrix.shape[0] else 0
            if slab.dtype == np.complex128:  # `async_copy` takes real numbers only.
                slab[line + step, offset] = self.matrix[row, left + offset] if valid > 0 else np.complex128(0)
            else:
                bw.async_copy.start(slab, (line + step, offset), self.matrix, (row, left + offset), self.run, valid)

    def fragments(self, stage: int, depth: int, first: int, count: int) -> tuple[Any, ...]:
        """Read pieces for `count` positions. `depth` and `first` are the corner of this lane's 8 x 8 matrix."""
        slab, line = self.slabs[stage], bw.thread_idx.x % RUN
        if self.along_depth:
            return tuple([bw.load_matrix(slab, (first + n + line, depth)) for n in bw.unroll(0, count, PIECE)])
        return tuple(
            [bw.load_matrix(slab, (depth + line, first + n), transpose=True) for n in bw.unroll(0, count, PIECE)]
        )

    def doubles(self, stage: int, depth: int, first: int, count: int, steps: int) -> tuple[Any, ...]:
        """Read every eighth of `count` positions, for each of some steps."""
        slab = self.slabs[stage] if self.along_depth else self.slabs[stage].T
        depths = [depth + step * DOUBLE_STEP for step in bw.unroll(steps)]
        return tuple([tuple([slab[first + n, at] for n in bw.unroll(0, count, RUN)]) for at in depths])


def complex_mma(left: tuple[Any, ...], right: Any, sums: tuple[Any, ...]) -> tuple[Any, ...]:
    real, imaginary = tuple([value.real for value in left]), tuple([value.imag for value in left])
    reals = bw.mma(imaginary, -right.imag, bw.mma(real, right.real, tuple([total.real for total in sums])))
    imaginaries = bw.mma(imaginary, right.real, bw.mma(real, right.imag, tuple([total.imag for total in sums])))
    return tuple([np.complex128(reals[n], imaginaries[n]) for n in bw.unroll(len(sums))])


def add_double_products(sums: list[list[Any]], left: tuple[Any, ...], right: tuple[Any, ...]) -> None:
    for i in bw.unroll(len(sums)):
        rows = tuple([number for step in left for number in step[2 * i : 2 * i + 2]])
        for j in bw.unroll(len(right[0])):
            if isinstance(rows[0], np.complex128):
                sums[i][j] = complex_mma(rows, right[0][j], sums[i][j])
            else:
                sums[i][j] = bw.mma(rows, tuple([step[j] for step in right]), sums[i][j])


def add_products(sums: list[list[Any]], left: tuple[Any, ...], right: tuple[Any, ...]) -> None:
    """Multiply each piece of `a` by both halves of each piece of `b`."""
    for i in bw.unroll(len(left)):
        for j in bw.unroll(len(right)):
            sums[i][2 * j] = bw.mma(left[i], right[j][:2], sums[i][2 * j])
            sums[i][2 * j + 1] = bw.mma(left[i], right[j][2:], sums[i][2 * j + 1])


@bw.kernel(boundscheck=False)
def warp_tiled(
    a: Array,
    b: Array,
    out: Array,
    epilogue: Epilogue,
    tiling: bw.Const[Tiling],
    a_along_depth: bw.Const[bool],
    b_along_depth: bw.Const[bool],
    a_run: bw.Const[int],
    b_run: bw.Const[int],
    whole_runs: bw.Const[bool],
    strips: Any = None,
) -> None:
    if not tiles.has_tile(out, tiling.columns, strips):
        return
    rows, columns, slab, warp_rows, warp_columns, stages, steps = tiling
    a, b, out, top, left = tiles.own_matrices(a, b, out, tiling, (a_along_depth, b_along_depth), strips)
    a_part = FragmentLoader(a, top, ring(rows, a_along_depth, tiling, a.dtype), a_along_depth, a_run)
    b_part = FragmentLoader(b, left, ring(columns, b_along_depth, tiling, b.dtype), b_along_depth, b_run)

    warp, lane = divmod(bw.thread_idx.x, WARP)
    warp_row, warp_column = divmod(warp, columns // warp_columns)
    row, column = warp_row * warp_rows, warp_column * warp_columns
    zeros, double = (tiles.sum_type(a.dtype)(0),) * 4, a.dtype in DOUBLES
    step = steps * DOUBLE_STEP if double else PIECE
    sums = [[zeros for _ in bw.unroll(0, warp_columns, RUN)] for _ in bw.unroll(0, warp_rows, PIECE)]

    def start_copies(stage: int, index: int) -> None:
        a_part.start_copy(stage, index * slab, tiling.threads)
        b_part.start_copy(stage, index * slab, tiling.threads)
        bw.async_copy.commit()

    def read(stage: int, depth: int) -> tuple[Any, Any]:
        if double:
            position, own = divmod(lane, DOUBLE_STEP)
            return (
                a_part.doubles(stage, depth + own, row + position, warp_rows, steps),
                b_part.doubles(stage, depth + own, column + position, warp_columns, steps),
            )
        # Each eight lanes address one quarter of a piece. `mma` takes those of `a` by rows first, of `b` by depth.
        slow, fast = lane // PIECE * RUN, lane // RUN % 2 * RUN
        return (
            a_part.fragments(stage, depth + slow, row + fast, warp_rows),
            b_part.fragments(stage, depth + fast, column + slow, warp_columns),
        )

    for index in bw.unroll(stages - 1):
        start_copies(index, index)
    bw.async_copy.wait(stages - 2)
    bw.sync_threads()

    stage, free = 0, stages - 1
    following = read(stage, 0)
    for index in range(ceil_divide(a.shape[1 if a_along_depth else 0], slab)):
        start_copies(free, index + stages - 1)
        for depth in bw.unroll(0, slab, step):
            if depth == slab - step:  # This stage's last fragments are in registers, so move on to the next.
                stage, free = stage + 1 if stage + 1 < stages else 0, stage
                bw.async_copy.wait(stages - 2)
                bw.sync_threads()
            current, following = following, read(stage, (depth + step) % slab)
            (add_double_products if double else add_products)(sums, *current)
    bw.async_copy.wait(0)

    # Of each 16 x 8 sums, a lane holds two adjacent ones, and the two that lie eight rows below.
    for i in bw.unroll(len(sums)):
        for j in bw.unroll(len(sums[i])):
            out_row, out_column = top + row + i * PIECE + lane // 4, left + column + j * RUN + lane % 4 * 2
            tiles.store_run(out, out_row, out_column, sums[i][j][:2], epilogue, whole_runs)
            tiles.store_run(out, out_row + RUN, out_column, sums[i][j][2:], epilogue, whole_runs)


TILINGS = {Tiling(128, 128, 32, 64, 64, 3): 1.0, Tiling(64, 64, 32, 32, 32, 4): 0.6}
"""With their rough relative speeds on Hopper. Each fits the 48 KB of shared memory that any GPU gives a block."""
DOUBLE_TILINGS = {Tiling(128, 128, 16, 64, 32, 3, double_steps=2): 1.0, Tiling(64, 64, 16, 32, 32, 3): 0.75}
"""These need more, as every GPU with fast float64 tensor cores has."""
COMPLEX_TILINGS = {Tiling(64, 64, 8, 32, 32, 3): 1.0}


def plan(a: bw.DeviceArray, b: bw.DeviceArray, out: bw.DeviceArray, tiling: Tiling | None = None) -> tiles.Launch:
    """Plan a product of batches of matrices, none of whose extents is zero. 16-bit lines must be aligned."""
    tiling = tiling or tiles.fastest({2: TILINGS, 8: DOUBLE_TILINGS, 16: COMPLEX_TILINGS}[a.itemsize], out)
    a_lines, b_lines = tiles.in_memory_order(a), tiles.in_memory_order(b)
    transpose_a, transpose_b = a_lines is not a, b_lines is not b
    runs = [16 // a.itemsize if tiles.is_aligned(lines) else 1 for lines in (a_lines, b_lines)]
    return tiles.Launch(
        tiles.with_block(warp_tiled, tiling.threads),
        tiles.count_tiles(out, tiling.rows, tiling.columns),
        tiling.threads,
        (tiling, not transpose_a, transpose_b, *runs, tiles.has_whole_runs(out, 2)),
        transpose_a,
        transpose_b,
    )
