"""Transforms a plane, or a line that is too long for one block, in a cluster, with one pass over memory.

Each block transforms some of the columns, the blocks exchange the results, and each then transforms some of the rows.
A line is read as a matrix. It needs twiddle factors before the exchange, and its result is written transposed.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

import bytewarp as bw
from bytewarp.kernels.fourier import tables
from bytewarp.kernels.fourier.access import Index, twiddle
from bytewarp.kernels.fourier.block import BANK_ROW_BYTES, last_term, unpaired
from bytewarp.kernels.fourier.tiles import SECTOR_BYTES, TILE_BYTES, Shape, Tiling, tiling_for, unravel

COLUMN_LENGTH = 256
POINTS = 16
RESIDENT_BLOCKS = 2
MOST_BLOCKS = 8
MIRRORS_IN_FLIGHT = 4
"""A real transform reads so many terms from another block before it stores any. More would spill."""


class ClusterPlan(NamedTuple):
    blocks: int
    first: Tiling
    second: Tiling

    @property
    def is_plane(self) -> bool:
        return not self.second.writes_across

    @property
    def pitch(self) -> int:
        """The elements for each column in a block's inbox. A gap keeps the senders of short columns in other banks."""
        senders = self.first.fft.threads
        is_short = senders * np.dtype(self.first.shape.dtype).itemsize < BANK_ROW_BYTES
        return self.second.shape.lines + senders * is_short

    @property
    def shared_bytes(self) -> int:
        inbox = self.second.shape.n * self.pitch * np.dtype(self.first.shape.dtype).itemsize
        return max(self.first.shared_bytes, self.second.shared_bytes, inbox)

    def launch(self, batch: Index, stream: bw.Stream, source: Any, target: Any, twiddles: Any, real: bool) -> None:
        run = _kernel_for(self)[math.prod(batch) * self.blocks, self.first.shape.threads, stream, self.shared_bytes]
        run(source, target, twiddles, tuple(map(np.uint32, batch)), real)


@functools.lru_cache(maxsize=256)
def choose_plan(source: Index, target: Index, lengths: Index, dtype: type, device: bw.Device) -> ClusterPlan | None:
    """Return a plan for one or two lengths, if the device has clusters that hold them and the accesses coalesce."""
    size, n, is_plane = np.dtype(dtype).itemsize, math.prod(lengths), len(lengths) == 2
    height, width = lengths if is_plane else (COLUMN_LENGTH, n // COLUMN_LENGTH)
    blocks = max(n * size // TILE_BYTES, 1)
    if n.bit_count() > 1 or not (1 if is_plane else 2) <= blocks <= MOST_BLOCKS:
        return None
    if min(height, width) * size < POINTS * SECTOR_BYTES or max(abs(source[-1]), abs(target[-1])) > size:
        return None
    if device.compute_capability < (9, 0) or device.limits.shared_bytes < RESIDENT_BLOCKS * TILE_BYTES:
        return None
    resident = RESIDENT_BLOCKS * TILE_BYTES * blocks // (n * size)
    first, second = (Shape(length, dtype, POINTS, n // blocks // length, resident) for length in (height, width))
    return ClusterPlan(blocks, tiling_for(first, 0, True, False), tiling_for(second, 0, True, not is_plane))


@functools.cache
def _kernel_for(plan: ClusterPlan) -> Any:
    blocks, first, second = plan
    is_plane, pitch = plan.is_plane, plan.pitch
    height, width = first.shape.n, second.shape.n
    rows_each, points = second.shape.lines, first.shape.points
    n = height * width
    row_roots, column_roots = tables.split_powers(n // points, 2 * n, height, first.shape.dtype)

    def unpair(values: Any, inbox: Any, columns: Any, row: Any) -> Any:
        """Turn the transform of `Paired` real numbers into theirs. Each term's mirror lies in some block's rows."""
        bw.sync_threads()
        for i in bw.unroll(points):
            inbox[columns[i] * rows_each + row % rows_each] = values[i]
        bw.cluster.sync()
        owner, place = divmod(-row % height, rows_each)
        theirs, last = bw.cluster.map(inbox, owner), width - (row > 0)

        def mirror(i: int) -> Any:
            column = last - columns[i]
            return theirs[(column % width if i == 0 else column) * rows_each + place]

        return unpaired(values, mirror, row_roots[row] * column_roots[columns[0]])

    @bw.kernel(
        boundscheck=False,
        fastmath=True,
        block=first.shape.threads,
        min_blocks=first.shape.resident_blocks,
        cluster=blocks,
    )
    def transform_in_cluster(source: Any, target: Any, twiddles: Any, batch: Index, real: bw.Const[bool]) -> None:
        line = unravel(np.uint32(bw.cluster.index()), batch)
        rank = bw.cluster.rank() % blocks
        inbox = bw.dynamic_shared(first.shape.dtype)

        reader, place = first.seat(across=True)
        column = rank * first.shape.lines + place
        rows = [reader.thread + i * first.fft.threads for i in bw.unroll(points)]
        values = [source[(*line, row, column) if is_plane else (*line, row * width + column)] for row in rows]
        sender, place = first.seat(across=False)
        column = rank * first.shape.lines + place
        values = first.fft._forward(values, reader, sender)

        bw.cluster.arrive()  # This thread has done with its block's shared memory, which now becomes the inbox.
        rows = [sender.thread + i * first.fft.threads for i in bw.unroll(points)]
        if not is_plane:
            values = [values[i] * twiddle(twiddles[0], twiddles[1], rows[i], column) for i in bw.unroll(points)]
        bw.cluster.wait()
        for i in bw.unroll(points):
            owner, place = divmod(rows[i], rows_each)
            bw.cluster.map(inbox, owner)[column * pitch + place] = values[i]
        bw.cluster.sync()

        seat, place = second.seat(across=True)
        columns = [seat.thread + i * second.fft.threads for i in bw.unroll(points)]
        values = [inbox[column * pitch + place] for column in columns]
        writer, place = second.seat(second.writes_across)
        values = second.fft._forward(values, seat, writer)
        row, columns = rank * rows_each + place, [writer.thread + i * second.fft.threads for i in bw.unroll(points)]
        terms = unpair(values, inbox, columns, row) if real else iter(values)
        for start in bw.unroll(0, points, MIRRORS_IN_FLIGHT):
            for i, term in [(start + i, next(terms)) for i in bw.unroll(MIRRORS_IN_FLIGHT)]:
                target[(*line, row, columns[i]) if is_plane else (*line, columns[i] * height + row)] = term
        if real:
            if row == 0 and seat.thread == 0:
                target[(*line, row + n)] = last_term(inbox[0])
            bw.cluster.sync()  # A block must outlive the others' reads of its memory.

    return transform_in_cluster
