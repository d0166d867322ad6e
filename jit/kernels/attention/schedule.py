"""Which rows each block owns, and which tiles of columns it must visit."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

import bytewarp as bw
from bytewarp import tiles
from bytewarp.kernels.arrays import Array, ceil_divide
from bytewarp.kernels.attention.scores import MAX_LENGTH, Head, Tile
from bytewarp.kernels.attention.tilings import Tiling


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
        # As in `positions`, the `&` only keeps the counters in 32 bits.
        return (Run(*[int(own[1 + n, field]) & (MAX_LENGTH - 1) for field in bw.unroll(4)]) for n in range(own[0, 0]))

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
