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
SCALE_BLOCK = 128
"""The side of a block of elements that share a scale."""


@dataclass
class Scale:
    """The scales of `a`, or of the transpose of `b`."""

    values: Array
    """By position, and by block of the depth."""
    grain: bw.Const[int]
    """The positions that share a scale, or 0 if all do."""

    def at(self, position: Any, block: Any) -> Any:
        """Return a scale. Positions beyond the edge have the last one's."""
        return self.values[min(position // self.grain, len(self.values) - 1) if self.grain else 0, block]

    def inside(self, position: Any) -> Any:
        """Return the first scale of a position within the matrix. Neighbours' loads then share one address."""
        return self.values[position // self.grain if self.grain else 0, 0]


@dataclass
class Strips:
    """The strips into which a grouped product is cut."""

    table: Array
    """First their count, then for each its group, its first row and the end of its group."""
    cuts_depth: bw.Const[bool]
    """The groups lie along the depth, and each has one strip and its own matrix of the result."""

    def count(self) -> Any:
        return self.table[0, 0]

    def get(self, number: Any) -> tuple[Any, Any, Any]:
        return self.table[1 + number, 0], self.table[1 + number, 1], self.table[1 + number, 2]


def sum_type(dtype: np.dtype[Any]) -> Any:
    """Return the type in which products of `dtype` are added up."""
    return np.int32 if dtype == np.int8 else np.float32 if dtype.itemsize < 4 else dtype.type


@bw.fastmath
def multiply_add(left: Any, right: Any, total: Any) -> Any:
    """Return `total + left * right` with as few roundings and instructions as there can be."""
    if isinstance(total, np.complexfloating):
        real = total.real + left.real * right.real - left.imag * right.imag
        return type(total)(real, total.imag + left.real * right.imag + left.imag * right.real)
    return total + left * right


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


def has_tile(out: Array, columns: int, strips: Strips | None) -> bool:
    """Return whether this block has work. A grouped product is launched for the most strips that there can be."""
    if strips is None:
        return True
    return bool((0 if strips.cuts_depth else bw.block_idx.x // ceil_divide(out.shape[2], columns)) < strips.count())


def own_matrices(
    a: Array, b: Array, out: Array, tiling: Any, along_depth: tuple[bool, bool], strips: Strips | None
) -> tuple[Array, Array, Array, int, int]:
    """Return the matrices of this block's product, in memory order, and the first row and column of its tile."""
    rows, columns = tiling[:2]
    if strips is None:
        batch, top, left = own_tile(out, rows, columns)
        return a[batch], b[batch], out[batch], top, left
    if strips.cuts_depth:
        group, top, left = own_tile(out, rows, columns)
        _, start, stop = strips.get(group)
        a, b = _cut(a[0], start, stop, along_depth[0]), _cut(b[0], start, stop, along_depth[1])
        return a, b, out[group], top, left
    number, column = divmod(bw.block_idx.x, ceil_divide(out.shape[2], columns))
    group, start, stop = strips.get(number)
    return _cut(a[0], start, stop, not along_depth[0]), b[group], out[0, start:stop], 0, column * columns


def _cut(matrix: Array, start: int, stop: int, last_axis: bool) -> Array:
    return matrix[:, start:stop] if last_axis else matrix[start:stop]


def element(out: Array, row: int, column: int, total: Any, epilogue: Epilogue) -> Any:
    """Return what a finished sum is stored as."""
    return out.dtype.type(total if epilogue is None else epilogue(total, row, column))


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


def checked_epilogue(epilogue: Any) -> Epilogue:
    """The library's own indices need no checks, but a user's do."""
    return None if epilogue is None else lambda total, row, column: bw.checked(epilogue, total, row, column)


def transposed_epilogue(epilogue: Any) -> Epilogue:
    return None if epilogue is None else lambda total, row, column: epilogue(total, column, row)


def distinct(matrices: bw.DeviceArray) -> bw.DeviceArray:
    """Return a batch without the repeats that broadcasting made."""
    return matrices[:1] if matrices.shape[0] > 1 and matrices.strides[0] == 0 else matrices


def repeated(matrices: bw.DeviceArray, count: int) -> bw.DeviceArray:
    """Undo `distinct`: return a batch of `count` matrices."""
    return matrices if len(matrices) > 1 else view(matrices, (count, *matrices.shape[1:]), (0, *matrices.strides[1:]))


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
        self,
        a: bw.DeviceArray,
        b: bw.DeviceArray,
        out: bw.DeviceArray,
        epilogue: Epilogue,
        stream: bw.Stream,
        **options: Any,
    ) -> None:
        a, b = transposed(a) if self.transpose_a else a, transposed(b) if self.transpose_b else b
        self.kernel[self.blocks, self.threads, stream](a, b, out, epilogue, *self.settings, **options)
