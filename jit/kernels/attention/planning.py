"""Makes a kernel's schedule. With a mask, a short kernel first finds the runs of tiles that it leaves."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

import bytewarp as bw
from bytewarp.core.intervals import constant_over
from bytewarp.core.library_call import LibraryCall
from bytewarp.core.user_functions import arguments_used
from bytewarp.kernels.arrays import Array, ceil_divide
from bytewarp.kernels.attention.schedule import Run, Schedule
from bytewarp.kernels.attention.scores import Head, Rules
from bytewarp.kernels.attention.tilings import Tiling

_MAX_RUNS = 64
"""The last run of a row of tiles takes in any further gaps, so that the table grows only with the length."""
_CACHED_BYTES = 16 << 20
"""The streamed arrays of the heads that run together take about this much of the L2 cache."""
_EMPTY, _PARTIAL, _WHOLE = range(3)
"""How much of a tile the masks allow."""
_MAX_THREADS = 1024


def _find_runs(schedule: Schedule, rules: Rules, queries: int, keys: int) -> None:
    """Fill the table. A block takes a tile of rows, once for all the heads that the mask does not tell apart."""
    table, number, verdicts = schedule.table, bw.block_idx.x, bw.shared(_MAX_THREADS, np.uint8)
    by_batch, by_head, _, _ = arguments_used(rules.mask, 0, 0, 0, 0)
    batches, heads = table.shape[0] if by_batch else 1, table.shape[1] if by_head else 1
    for pair in range(bw.block_idx.y, batches * heads, bw.grid_dim.y):
        batch, index = divmod(pair, heads)
        alike = table[batch : batch + 1] if by_batch else table
        alike = alike[:, index : index + 1] if by_head else alike
        row = _Row(schedule, Head(rules, batch, index, queries, keys, False), number * schedule.tiling.rows)
        _write_runs(row, verdicts, alike[:, :, number])


@dataclasses.dataclass
class _Row:
    """The tiles whose rows start at `top`."""

    schedule: Schedule
    head: Head
    top: int

    def allows(self, row: int, column: int) -> Any:
        pair = np.int32(row), np.int32(column)
        return self.head.allows(*(pair[::-1] if self.schedule.by_keys else pair))

    def box(self, tile: int) -> list[tuple[int, int]]:
        """Return a tile's first and last row, and its first and last column."""
        sizes, lengths = self.schedule.tiling[:2], (self.head.queries, self.head.keys)
        axes = zip((self.top, tile * sizes[1]), sizes, lengths[::-1] if self.schedule.by_keys else lengths, strict=True)
        return [(start, min(start + size, length) - 1) for start, size, length in axes]

    def estimate(self, tile: int) -> int:
        """Judge a tile in one thread, from the bounds of its positions. One that seems partial may not be."""
        allowed, is_constant = constant_over(self.allows, *self.box(tile))
        return _PARTIAL if not is_constant else _WHOLE if allowed else _EMPTY

    def survey(self, tile: int) -> int:
        """Judge a tile in the whole block, by each of its pairs of positions."""
        (top, bottom), (left, right) = self.box(tile)
        some, every = False, True
        for row in range(top + bw.thread_idx.x, bottom + 1, bw.block_dim.x):
            for column in range(left + bw.thread_idx.y, right + 1, bw.block_dim.y):
                allowed = self.allows(row, column)
                some, every = some | allowed, every & allowed
        return _EMPTY if not bw.sync_any(some) else _WHOLE if bw.sync_all(every) else _PARTIAL


def _rank() -> tuple[int, int]:
    """Return the thread's place in its block, and the block's size."""
    return bw.thread_idx.x + bw.block_dim.x * bw.thread_idx.y, bw.block_dim.x * bw.block_dim.y


def _tiles_with_work(row: _Row, verdicts: Array, bounds: Run) -> Iterator[tuple[int, int]]:
    """Yield each tile that is not empty, and its verdict. The block estimates a tile for each thread at once."""
    rank, threads = _rank()
    for first in range(bounds.start, bounds.stop, threads):
        verdict = row.estimate(first + rank) if first + rank < bounds.stop else _EMPTY
        bw.sync_threads()
        verdicts[rank] = verdict
        low = bw.block.reduce(np.int32(threads if verdict == _EMPTY else rank), min)
        high = bw.block.reduce(np.int32(-1 if verdict == _EMPTY else rank), max)
        bw.sync_threads()
        for place in range(low, high + 1):
            verdict = row.survey(first + place) if verdicts[place] == _PARTIAL else int(verdicts[place])
            if verdict != _EMPTY:
                yield first + place, verdict


def _write_runs(row: _Row, verdicts: Array, tables: Array) -> None:
    bounds = row.schedule.unmasked_run(row.head, row.top)
    count = start = stop = inner_start = inner_stop = 0
    for tile, verdict in _tiles_with_work(row, verdicts, bounds):
        if count == 0 or (tile > stop and count + 1 < tables.shape[2]):
            _publish(tables[:, :, count], (start, stop, inner_start, inner_stop))
            count, start, inner_start, inner_stop = count + 1, tile, tile, tile
        if inner_start == inner_stop:
            inner_start = inner_stop = tile
        stop = tile + 1
        if verdict == _WHOLE and inner_stop == tile < bounds.inner_stop:
            inner_stop = stop
    _publish(tables[:, :, count], (start, stop, inner_start, inner_stop))
    _publish(tables[:, :, 0], (count,))


def _publish(entries: Array, fields: tuple[int, ...]) -> None:
    """Write the same fields for each batch and head."""
    (batches, heads, _), (rank, threads) = entries.shape, _rank()
    for pair in range(rank, batches * heads, threads):
        for at in bw.unroll(len(fields)):
            entries[pair // heads, pair % heads, at] = fields[at]


@functools.cache
def kernel_of(body: Any, block: int | tuple[int, int], blocks: int | None = None) -> bw.Kernel:
    kernel: bw.Kernel = bw.kernel(body, block=block, min_blocks=blocks, boundscheck=False)
    return kernel


def plan(call: LibraryCall, rules: Rules, tiling: Tiling, by_keys: bool, q: Array, k: Array) -> tuple[Schedule, int]:
    """Return a schedule and its number of blocks. With a mask, queue the search for the runs."""
    own, other = (k, q) if by_keys else (q, k)
    batches, heads, length, depth = own.shape
    count = ceil_divide(length, tiling.rows)
    streamed = 2 * other.shape[2] * depth * other.itemsize * other.shape[1] // heads
    section = min(max(_CACHED_BYTES // max(streamed, 1), 1), batches * heads) if rules.causal else 1
    is_plain = rules.score is None and rules.mask is None
    is_ragged = is_plain or length % tiling.rows > 0 or other.shape[2] % tiling.columns > 0
    schedule = Schedule(tiling, by_keys, is_ragged, np.uint32(section), None)
    if rules.mask is not None:
        capacity = min(ceil_divide(other.shape[2], 2 * tiling.columns), _MAX_RUNS)
        schedule.table = call.scratch((batches, q.shape[1], count, 1 + capacity, 4), np.int32)
        block = tiling.rows, 4
        grid = count, min(batches * q.shape[1], ceil_divide(4 * call.device.multiprocessors, count))
        # The search needs neither of these, and would be compiled again for each.
        search, masks = dataclasses.replace(schedule, is_ragged=True), dataclasses.replace(rules, score=None)
        kernel_of(_find_runs, block)[grid, block, call.stream](search, masks, q.shape[2], k.shape[2])
    return schedule, batches * heads * count
