"""Transforms a line that is too long for one block in the shared memory of a cluster, with one pass over memory.

The line is read as a matrix. Each block transforms some of its columns, the blocks exchange the results, and each then
transforms some of the rows.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

import bytewarp as bw
from bytewarp.kernels.fourier import tables
from bytewarp.kernels.fourier.access import Index, twiddle
from bytewarp.kernels.fourier.block import last_term, unpaired
from bytewarp.kernels.fourier.tiles import TILE_BYTES, Shape, Tiling, tiling_for, unravel

COLUMN_LENGTH = 256
POINTS = 16
RESIDENT_BLOCKS = 2
CLUSTER_SIZES = (2, 4, 8)
MIRRORS_IN_FLIGHT = 4
"""A real transform reads so many terms from another block before it stores any. More would spill."""


class ClusterPlan(NamedTuple):
    blocks: int
    first: Tiling
    second: Tiling

    @property
    def shared_bytes(self) -> int:
        return max(self.first.shared_bytes, self.second.shared_bytes)


@functools.lru_cache(maxsize=256)
def choose_plan(source: Index, target: Index, n: int, dtype: type, device: bw.Device) -> ClusterPlan | None:
    """Return a plan if the device has clusters, the line fills one, and these strides let its accesses coalesce."""
    size = np.dtype(dtype).itemsize
    blocks, rest = divmod(n * size, TILE_BYTES)
    if rest or blocks not in CLUSTER_SIZES or max(abs(source[-1]), abs(target[-1])) > size:
        return None
    if device.compute_capability < (9, 0) or device.limits.shared_bytes < RESIDENT_BLOCKS * TILE_BYTES:
        return None
    first, second = (
        Shape(length, dtype, POINTS, n // blocks // length, RESIDENT_BLOCKS)
        for length in (COLUMN_LENGTH, n // COLUMN_LENGTH)
    )
    return ClusterPlan(blocks, tiling_for(first, 0, True, False), tiling_for(second, 0, True, True))


@functools.cache
def kernel_for(plan: ClusterPlan) -> Any:
    blocks, first, second = plan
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
    def transform_in_cluster(
        source: Any, target: Any, fine: Any, coarse: Any, batch: Index, real: bw.Const[bool]
    ) -> None:
        line = unravel(np.uint32(bw.cluster.index()), batch)
        rank = bw.cluster.rank() % blocks
        inbox = bw.dynamic_shared(first.shape.dtype)

        reader, place = first.seat(across=True)
        column = rank * first.shape.lines + place
        values = [source[(*line, (reader.thread + i * first.fft.threads) * width + column)] for i in bw.unroll(points)]
        sender, place = first.seat(across=False)
        column = rank * first.shape.lines + place
        values = first.fft._forward(values, reader, sender)

        bw.cluster.arrive()  # This thread has done with its block's shared memory, which now becomes the inbox.
        rows = [sender.thread + i * first.fft.threads for i in bw.unroll(points)]
        values = [values[i] * twiddle(fine, coarse, rows[i], column) for i in bw.unroll(points)]
        bw.cluster.wait()
        for i in bw.unroll(points):
            owner, place = divmod(rows[i], rows_each)
            bw.cluster.map(inbox, owner)[column * rows_each + place] = values[i]
        bw.cluster.sync()

        seat, place = second.seat(across=True)
        columns = [seat.thread + i * second.fft.threads for i in bw.unroll(points)]
        values = second.fft._forward([inbox[column * rows_each + place] for column in columns], seat, seat)
        row = rank * rows_each + place
        terms = unpair(values, inbox, columns, row) if real else iter(values)
        for start in bw.unroll(0, points, MIRRORS_IN_FLIGHT):
            for i, term in [(start + i, next(terms)) for i in bw.unroll(MIRRORS_IN_FLIGHT)]:
                target[(*line, columns[i] * height + row)] = term
        if real:
            if row == 0 and seat.thread == 0:
                target[(*line, row + n)] = last_term(inbox[0])
            bw.cluster.sync()  # A block must outlive the others' reads of its memory.

    return transform_in_cluster
