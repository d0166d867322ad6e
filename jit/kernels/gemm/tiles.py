"""What the tiled kernels share: which tile a block computes, and how sums become elements of the result."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

import bytewarp as bw
from bytewarp.kernels.arrays import Array, ceil_divide, view

Epilogue = Callable[[Any, int, int], Any] | None
"""`epilogue(sum, row, column)` gives the element to store."""
Multiply = Callable[[bw.DeviceArray, bw.DeviceArray, bw.DeviceArray, Epilogue, bw.Stream], None]
"""Queues the product of two batches of matrices into a third."""
AnyTiling = TypeVar("AnyTiling", bound=tuple[int, ...])

WARP = 32
BAND = 8
"""Blocks go down a band of this many tiles before they go across, so those that run together share operands in L2."""


def sum_type(dtype: np.dtype[Any]) -> Any:
    """Return the type in which products of `dtype` are added up."""
    return np.float64 if dtype == np.float64 else np.float32


def count_tiles(out: Array, rows: int, columns: int) -> int:
    """Return how many tiles of that size cover a batch of matrices."""
    batches, height, width = out.shape
    return int(batches * ceil_divide(height, rows) * ceil_divide(width, columns))


def fastest(speeds: Mapping[AnyTiling, float], out: bw.DeviceArray) -> AnyTiling:
    """Return the tiling whose busiest multiprocessor finishes first, given their speeds on a full device."""

    def cost(tiling: AnyTiling) -> float:
        rows, columns = tiling[:2]
        return (
            ceil_divide(count_tiles(out, rows, columns), out.device.multiprocessors) * rows * columns / speeds[tiling]
        )

    return min(speeds, key=cost)


def own_tile(out: Array, rows: int, columns: int) -> tuple[int, int, int]:
    """Return the batch, first row and first column of this block's tile."""
    down, across = ceil_divide(out.shape[1], rows), ceil_divide(out.shape[2], columns)
    # Unsigned 32-bit division is several times cheaper than that of Python's ints.
    batch, tile = divmod(np.uint32(bw.block_idx.x), np.uint32(down * across))
    band, place = divmod(tile, np.uint32(BAND * across))
    column, row = divmod(place, np.uint32(min(BAND, down - int(band) * BAND)))
    return int(batch), int(band * BAND + row) * rows, int(column) * columns


def element(out: Array, row: int, column: int, total: Any, epilogue: Epilogue) -> Any:
    """Return what a finished sum is stored as. The kernels' own indices need no checks, but a user's do."""
    return out.dtype.type(total if epilogue is None else bw.checked(epilogue, total, row, column))


def store_run(out: Array, row: int, column: int, sums: Sequence[Any], epilogue: Epilogue, whole: bool) -> None:
    """Store those of a row's adjacent sums that lie inside `out`. With `whole`, they are one aligned vector."""
    if row < out.shape[0] and column < out.shape[1]:
        if whole:
            run = [element(out, row, column + j, sums[j], epilogue) for j in bw.unroll(len(sums))]
            bw.store(out, (row, column), tuple(run))
        else:
            for j in bw.unroll(len(sums)):
                if column + j < out.shape[1]:
                    out[row, column + j] = element(out, row, column + j, sums[j], epilogue)


def in_memory_order(operand: bw.DeviceArray) -> bw.DeviceArray:
    """Return a batch of matrices itself or transposed, so that it is read fastest along its last axis."""
    _, row_stride, column_stride = operand.strides
    if column_stride == operand.dtype.itemsize and row_stride % 16 == 0:
        return operand
    if row_stride != operand.dtype.itemsize and abs(column_stride) <= abs(row_stride):
        return operand
    return transposed(operand)


def transposed(matrices: bw.DeviceArray) -> bw.DeviceArray:
    (batches, rows, columns), (batch_stride, row_stride, column_stride) = matrices.shape, matrices.strides
    return view(matrices, (batches, columns, rows), (batch_stride, column_stride, row_stride))


def is_aligned(array: bw.DeviceArray) -> bool:
    """Return whether each row of a batch of matrices is contiguous and starts on a 16-byte boundary."""
    batch_stride, row_stride, column_stride = array.strides
    return column_stride == array.dtype.itemsize and (array.pointer | batch_stride | row_stride) % 16 == 0


def has_whole_runs(array: bw.DeviceArray, length: int) -> bool:
    """Return whether the rows of a batch of matrices divide into aligned vectors of that many elements."""
    return array.shape[2] % length == 0 and is_aligned(array)


@functools.cache
def with_block(kernel: bw.Kernel, threads: int) -> bw.Kernel:
    """Return a kernel that is compiled for one block size."""
    return kernel.with_options(block=threads)


@dataclass(frozen=True)
class Launch:
    """A `Multiply` for all arrays of the layouts and alignments that it was planned for."""

    kernel: bw.Kernel
    blocks: int
    threads: int
    settings: tuple[Any, ...]
    """The kernel's arguments after the epilogue."""
    transpose_a: bool = False
    transpose_b: bool = False

    def __call__(
        self, a: bw.DeviceArray, b: bw.DeviceArray, out: bw.DeviceArray, epilogue: Epilogue, stream: bw.Stream
    ) -> None:
        a, b = transposed(a) if self.transpose_a else a, transposed(b) if self.transpose_b else b
        self.kernel[self.blocks, self.threads, stream](a, b, out, epilogue, *self.settings)
