"""Which rows each block owns, and which tiles of columns it must visit."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

import bytewarp as bw
from bytewarp import tiles
from bytewarp.core.library_call import LibraryCall
from bytewarp.core.user_functions import arguments_used
from bytewarp.kernels.arrays import Array, ceil_divide
from bytewarp.kernels.attention.scores import Head, Rules, Tile
from bytewarp.kernels.attention.tilings import Tiling

_MAX_RUNS = 64
"""The last run of a row of tiles takes in any further gaps, so that the table grows only with the length."""
_CACHED_BYTES = 16 << 20
"""The streamed arrays of the heads that run together take about this much of the L2 cache."""


class Run(NamedTuple):
    """Successive tiles of columns, by their numbers. Those in the inner range need no mask."""

    start: int
    stop: int
    inner_start: int
    inner_stop: int

    def needs_mask(self, step: int) -> bool:
        return not self.inner_start <= self.start + step < self.inner_stop


@dataclasses.dataclass
class Schedule:
    """The division of one kernel's work. With `by_keys`, the rows are keys and the columns are queries."""

    tiling: bw.Const[Tiling]
    by_keys: bw.Const[bool]
    is_ragged: bw.Const[bool]
    """False only if the tiles divide the lengths. That is worth a variant where there is a `score` or a `mask`."""
    section: np.uint32
    """How many heads run together."""
    table: Array
    """With a mask, for each batch, query head and tile of rows: the number of runs, and then the runs."""

    def own_rows(self, array: Array) -> tuple[int, int, int]:
        """Return this block's batch, head and first row. Within a section, the longest causal rows start first."""
        batches, heads, length, _ = array.shape
        count = np.uint32(ceil_divide(length, self.tiling.rows))
        section, place = divmod(np.uint32(bw.block_idx.x), count * self.section)
        first = section * self.section
        rank, member = divmod(place, min(self.section, np.uint32(batches * heads) - first))
        batch, head = divmod(first + member, np.uint32(heads))
        return int(batch), int(head), int(rank if self.by_keys else count - 1 - rank) * self.tiling.rows

    def runs(self, head: Head, top: int) -> Iterable[Run]:
        """Return the tiles in which the rows from `top` on have anything to attend to."""
        if self.table is None:
            return (self.unmasked_run(head, top),)
        own = self.table[head.batch, head.index, top // self.tiling.rows]
        return (Run(*[int(own[1 + n, field]) for field in bw.unroll(4)]) for n in range(own[0, 0]))

    def unmasked_run(self, head: Head, top: int) -> Run:
        """Return the run that the lengths and `causal` leave."""
        rows, columns = self.tiling[:2]
        length = head.queries if self.by_keys else head.keys
        stop, inner_stop = ceil_divide(length, columns), length // columns
        if not head.rules.causal:
            return Run(0, stop, 0, inner_stop)
        if self.by_keys:
            return Run(min(top // columns, stop), stop, ceil_divide(top + rows - 1, columns), inner_stop)
        return Run(0, min(ceil_divide(top + rows, columns), stop), 0, min((top + 1) // columns, inner_stop))

    def load(self, view: Array, depth: int) -> Tile:
        """Return the block's own rows, as an operand."""
        tile = tiles.load(view, (self.tiling.rows, depth))
        return _widened(tile) if self.tiling.widens else tile

    def stream(self, array: Array, run: Run, *depth: int) -> Iterator[Tile]:
        """Return a run's tiles of a matrix or of a vector."""
        columns, stages = self.tiling.columns, self.tiling.stages
        found: Iterator[Tile] = tiles.stream(array, (columns, *depth), stages=stages, order=range(run.start, run.stop))
        return map(_widened, found) if self.tiling.widens else found


def _widened(tile: Tile) -> Tile:
    return tile.astype(np.float32)


def key_head(q: Array, k: Array, head: int) -> int:
    """Return the head of the keys for one of the queries. Unsigned 32-bit division is the cheapest."""
    return int(np.uint32(head) // group_size(q, k))


def group_size(q: Array, k: Array) -> Any:
    return np.uint32(q.shape[1]) // np.uint32(k.shape[1])


def _find_runs(schedule: Schedule, rules: Rules, queries: int, keys: int) -> None:
    """Fill the table. A block takes a tile of rows, once for all the heads that the mask does not tell apart."""
    table, number = schedule.table, bw.block_idx.x
    by_batch, by_head, _, _ = arguments_used(rules.mask, 0, 0, 0, 0)
    batches, heads = table.shape[0] if by_batch else 1, table.shape[1] if by_head else 1
    for pair in range(bw.block_idx.y, batches * heads, bw.grid_dim.y):
        batch, index = divmod(pair, heads)
        head = Head(rules, batch, index, queries, keys, False)
        alike = table[batch : batch + 1] if by_batch else table
        alike = alike[:, index : index + 1] if by_head else alike
        _scan_row(schedule, head, number * schedule.tiling.rows, alike[:, :, number])


def _scan_row(schedule: Schedule, head: Head, top: int, tables: Array) -> None:
    bounds = schedule.unmasked_run(head, top)
    count = start = stop = inner_start = inner_stop = 0
    for tile in range(bounds.start, bounds.stop):
        some, every = _survey(schedule, head, top, tile * schedule.tiling.columns)
        if not some:
            continue
        if count == 0 or (tile > stop and count + 1 < tables.shape[2]):
            count, start, inner_start, inner_stop = count + 1, tile, tile, tile
        if inner_start == inner_stop:
            inner_start = inner_stop = tile
        stop = tile + 1
        if every and inner_stop == tile < bounds.inner_stop:
            inner_stop = stop
        _publish(tables[:, :, count], (start, stop, inner_start, inner_stop))
    _publish(tables[:, :, 0], (count,))


def _survey(schedule: Schedule, head: Head, top: int, left: int) -> tuple[bool, bool]:
    """Return whether the masks allow any pair of positions in a tile, and whether they allow all."""
    rows, columns = schedule.tiling[:2]
    height, width = (head.keys, head.queries) if schedule.by_keys else (head.queries, head.keys)
    some, every = False, True
    for row in range(top + bw.thread_idx.x, min(top + rows, height), bw.block_dim.x):
        for column in range(left + bw.thread_idx.y, min(left + columns, width), bw.block_dim.y):
            pair = np.int32(row), np.int32(column)
            allowed = head.allows(*(pair[::-1] if schedule.by_keys else pair))
            some, every = some | allowed, every & allowed
    return bw.sync_any(some), bw.sync_all(every)


def _publish(entries: Array, fields: tuple[int, ...]) -> None:
    """Write the same fields for each batch and head."""
    batches, heads, _ = entries.shape
    for pair in range(
        bw.thread_idx.x + bw.block_dim.x * bw.thread_idx.y, batches * heads, bw.block_dim.x * bw.block_dim.y
    ):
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
        block = (1, 1) if call.device.target == "cpu" else (tiling.rows, 4)
        grid = count, min(batches * q.shape[1], ceil_divide(4 * call.device.multiprocessors, count))
        # The search needs neither of these, and would be compiled again for each.
        search, masks = dataclasses.replace(schedule, is_ragged=True), dataclasses.replace(rules, score=None)
        kernel_of(_find_runs, block)[grid, block, call.stream](search, masks, q.shape[2], k.shape[2])
    return schedule, batches * heads * count
