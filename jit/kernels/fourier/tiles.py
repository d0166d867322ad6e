"""The kernel behind every transform: each block reads a tile of lines, transforms them and writes them back."""

from __future__ import annotations

import functools
import sys
from typing import Any, NamedTuple

import numpy as np

import bytewarp as bw
from bytewarp.kernels.fourier.access import Index
from bytewarp.kernels.fourier.block import BANK_ROW_BYTES, ROOMY_THREADS, BlockFFT, Seat, default_points

FEWEST_THREADS = 128
TILE_BYTES = 64 * 1024
"""A tile of several lines is at most this large, so that one block can compute while another waits for memory.

It is twice as large where that saves a pass over memory.
"""
SECTOR_BYTES = 32
REGISTERS = 64 * 1024
RESIDENT_THREADS = 1536
"""The fewest threads that a multiprocessor of a current GPU can hold."""


class Shape(NamedTuple):
    """The size of a tile: `lines` lines of `n` elements, of which each thread holds `points`."""

    n: int
    dtype: type
    points: int
    lines: int
    resident_blocks: int
    """The blocks for which a multiprocessor should have registers."""

    @classmethod
    def choose(cls, n: int, dtype: type, across: bool, convolves: bool, shared_limit: int) -> Shape:
        """Choose a tile. Where neighbouring lines are adjacent in memory, it spans a cache line if it can."""
        size = np.dtype(dtype).itemsize
        fewest_lines = SECTOR_BYTES // size if across else 1
        points = default_points(n, dtype, ROOMY_THREADS // fewest_lines)
        if not across and dtype is np.complex64 and n == 32 * 32:
            points = 32  # Saves an exchange, but leaves too few threads to read across lines quickly.
        threads = n // points
        lines = max(FEWEST_THREADS // threads, 1)
        if across:
            room = max(min(TILE_BYTES, shared_limit * 3 // 4) // (n * size), fewest_lines)
            lines = max(min(max(lines, BANK_ROW_BYTES // size), ROOMY_THREADS // threads, room), 1)
            lines = 1 << lines.bit_length() - 1
        # A thread needs about as many registers again as its values take, and more to keep its twiddle factors
        # for a convolution's way back, or to share out butterflies unevenly.
        registers = max(points * size // 2, 40)
        if convolves or n.bit_count() > 1:
            registers = max(registers, 16 * size)
        resident = min(REGISTERS // registers, RESIDENT_THREADS) // (threads * lines)
        return cls(n, dtype, points, lines, min(max(resident, 1), 16))

    @property
    def threads(self) -> int:
        return self.n // self.points * self.lines


class Tiling(NamedTuple):
    """How the threads of a grid share out the lines of an array."""

    shape: Shape
    fft: BlockFFT
    pitch: int
    """The elements of shared memory for each line."""
    axis: int
    """The axis along which a tile's lines are neighbours."""
    reads_across: bool
    """Neighbouring threads read neighbouring lines, not neighbouring elements of one line."""
    writes_across: bool

    @property
    def shared_bytes(self) -> int:
        return self.shape.lines * self.pitch * np.dtype(self.shape.dtype).itemsize

    def extents(self, batch: Index) -> Index:
        """Return the grid's extents, with the tiled axis last."""
        tiles = (batch[self.axis] + (self.shape.lines - 1)) // self.shape.lines
        return (*batch[: self.axis], *batch[self.axis + 1 :], tiles)

    def seat(self, across: bool) -> tuple[Seat, Any]:
        """Return this thread's seat, and which of the tile's lines it works on."""
        if across:
            thread, column = divmod(bw.thread_idx.x, self.shape.lines)
        else:
            column, thread = divmod(bw.thread_idx.x, self.fft.threads)
        return Seat(thread, _Row(bw.dynamic_shared(self.shape.dtype), column * self.pitch)), column

    def place(self, batch: Index, across: bool) -> tuple[Seat, Index, Any]:
        """Return this thread's seat, its line, and whether that exists. Past the end, threads get the last line."""
        seat, column = self.seat(across)
        tile = unravel(np.uint32(bw.block_idx.x), self.extents(batch))
        wanted = tile[-1] * self.shape.lines + column
        line = (*tile[: self.axis], min(wanted, batch[self.axis] - 1), *tile[self.axis : -1])
        return seat, line, wanted < batch[self.axis]


class _Row(NamedTuple):
    """One line's part of shared memory."""

    memory: Any
    start: Any

    def __getitem__(self, index: Any) -> Any:
        return self.memory[self.start + index]

    def __setitem__(self, index: Any, value: Any) -> None:
        self.memory[self.start + index] = value


def unravel(flat: Any, extents: Index) -> Index:
    if len(extents) == 1:
        return (flat,)
    rest, last = divmod(flat, extents[-1])
    return (*unravel(rest, extents[:-1]), last)


@functools.cache
def tiling_for(shape: Shape, axis: int, reads_across: bool, writes_across: bool) -> Tiling:
    fft = BlockFFT(shape.n, shape.dtype, points=shape.points)
    # Threads that are served together but work on different lines must start in different banks.
    banks = BANK_ROW_BYTES // np.dtype(shape.dtype).itemsize
    offset = max(banks // shape.lines, 1) if reads_across or writes_across else min(fft.threads, banks)
    return Tiling(shape, fft, fft.shared_size + (offset - fft.shared_size) % banks, axis, reads_across, writes_across)


@functools.cache
def kernel_for(tiling: Tiling) -> Any:
    fft = tiling.fft

    # At `opt=3`, LLVM takes longer and finds nothing more in this straight code.
    @bw.kernel(
        opt=2, boundscheck=False, fastmath=True, block=tiling.shape.threads, min_blocks=tiling.shape.resident_blocks
    )
    def transform_lines(source: Any, spectrum: Any, target: Any, batch: Index, real: bw.Const[bool]) -> None:
        """Write each line's transform: that of the `real` numbers that it pairs, or with a spectrum its convolution."""
        reader, line, _ = tiling.place(batch, tiling.reads_across)
        values = [source[(*line, reader.thread + i * fft.threads)] for i in bw.unroll(fft.points)]
        writer, line, exists = tiling.place(batch, tiling.writes_across)
        values = fft._forward(values, reader, writer)
        if spectrum is not None:
            values = [values[i] * spectrum[(*line, writer.thread + i * fft.threads)] for i in bw.unroll(fft.points)]
            values = fft._inverse(values, writer, writer)
        if real:
            values = fft._unpair(values, writer)
            if exists and writer.thread == 0:
                target[(*line, writer.thread + fft.n)] = values[-1]
        if exists:
            for i in bw.unroll(fft.points):
                target[(*line, writer.thread + i * fft.threads)] = values[i]

    return transform_lines


@functools.lru_cache(maxsize=256)
def choose_tiling(
    source: Index, target: Index, batch: Index, n: int, dtype: type, convolves: bool, shared_limit: int
) -> Tiling | None:
    """Choose a tiling under which accesses with these strides coalesce. Return None if no block can hold a line."""
    axes = [axis for axis, extent in enumerate(batch) if extent > 1] or [len(batch) - 1]
    reads, writes = ([abs(stride) or sys.maxsize for stride in side] for side in (source, target))
    axis = min(reversed(axes), key=lambda axis: min(reads[axis] / reads[-1], writes[axis] / writes[-1]))
    reads_across, writes_across = (batch[axis] > 1 and side[axis] < side[-1] for side in (reads, writes))
    across = reads_across or writes_across
    shape = Shape.choose(n, dtype, across, convolves, shared_limit)
    if shape.threads > ROOMY_THREADS:
        return None
    fills_sectors = shape.lines * np.dtype(dtype).itemsize >= SECTOR_BYTES
    if across and n > longest_across(dtype, shared_limit) * (2 if fills_sectors else 1):
        return None
    tiling = tiling_for(shape, axis, reads_across, writes_across)
    return tiling if tiling.shared_bytes <= shared_limit else None


def longest_across(dtype: type, shared_limit: int) -> int:
    """Return the longest line of which a tile holds enough to use all of each sector of memory."""
    return min(TILE_BYTES, shared_limit * 3 // 4) // SECTOR_BYTES
