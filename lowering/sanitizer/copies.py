"""Follows `cp.async` and TMA. A copy uses its memory from its start until a wait that covers it."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence

import numpy as np

from bytewarp.lowering.intrinsics.tensor.tma import MAX_BLOCKS
from bytewarp.lowering.sanitizer.clocks import Completion, ThreadState, details, words
from bytewarp.lowering.sanitizer.mbarriers import MBarriers
from bytewarp.lowering.sanitizer.memory import Memory
from bytewarp.lowering.sanitizer.shadow import ATOMIC, CHUNK_BITS, PLAIN, BulkAccess


class Groups:
    """A thread's groups of one kind of copy, which end in order."""

    def __init__(self) -> None:
        self._pending: collections.deque[list[Completion]] = collections.deque()
        self._open = [Completion()]
        """The group that is not yet committed. An arrival at an mbarrier cuts it into parts."""

    @property
    def current(self) -> Completion:
        return self._open[-1]

    def commit(self) -> None:
        self._pending.append(self._open)
        self._open = [Completion()]

    def wait(self, thread: ThreadState, pending: int) -> None:
        while len(self._pending) > pending:
            for part in self._pending.popleft():
                part.observe(thread)

    def end_before(self, thread: ThreadState, phase: Completion) -> None:
        """Make the end of a phase wait for all the copies so far."""
        for group in (*self._pending, self._open):
            group[:] = [part for part in group if not part.precedes(thread)]
            for part in group:
                part.implied_by.append(phase)
        self._open.append(Completion())


class _Box:
    """The memory at the two ends of one TMA instruction, in chunks."""

    def __init__(self, array_site: int, tensor_map: int, element_size: int, *axes: int) -> None:
        self.array_site, self._map, self._element_size = array_site, tensor_map, element_size
        self._corner, self._sides = axes[::2], axes[1::2]

    def in_tile(self, tile: int) -> range:
        return range(tile >> CHUNK_BITS, tile + math.prod(self._sides) * self._element_size >> CHUNK_BITS)

    def in_array(self) -> Sequence[int]:
        """A row's last chunk is left out if it is not whole, since the rest of it belongs to something else."""
        address, *layout = words(self._map, 1 + 2 * len(self._sides))
        *outer, (left, right) = [
            (max(start, 0), min(start + side, extent))
            for start, side, extent in zip(self._corner, self._sides, layout[::2], strict=True)
        ]
        chunks = np.arange(*(address + it * self._element_size >> CHUNK_BITS for it in (left, right)))
        for span, stride in zip(outer, layout[1::2], strict=False):
            chunks = np.add.outer(np.arange(*span) * (stride >> CHUNK_BITS), chunks)
        return list(chunks.ravel().tolist())


class Copies:
    def __init__(self, memory: Memory, mbarriers: MBarriers) -> None:
        self._memory, self._mbarriers = memory, mbarriers
        self._copies: dict[ThreadState, Groups] = collections.defaultdict(Groups)
        self._store_reads: dict[ThreadState, Groups] = collections.defaultdict(Groups)
        self._store_writes: dict[ThreadState, Groups] = collections.defaultdict(Groups)

    def on_copy_read(self, site: int, thread: ThreadState, address: int, size: int) -> None:
        self._memory.access(site, thread, address, size, True, False, done=self._copies[thread].current)

    def on_copy_write(self, site: int, thread: ThreadState, address: int, size: int) -> None:
        self._memory.access(site, thread, address, size, False, True, done=self._copies[thread].current)

    def on_copy_commit(self, site: int, thread: ThreadState, address: int, number: int) -> None:
        self._copies[thread].commit()

    def on_copy_wait(self, site: int, thread: ThreadState, address: int, pending: int) -> None:
        self._copies[thread].wait(thread, pending)

    def on_copy_arrive(self, site: int, thread: ThreadState, address: int, number: int) -> None:
        if phase := self._mbarriers.count_copy(site, thread, address, by_tma=False):
            self._copies[thread].end_before(thread, phase)

    def on_tma_load(self, site: int, thread: ThreadState, tile: int, address: int) -> None:
        barrier_site, barrier, blocks, *rest = details(address)
        box, ranks = _Box(*rest), [rank for rank in range(MAX_BLOCKS) if blocks >> rank & 1]
        targets = [(thread.block.in_peer(tile, rank), thread.block.in_peer(barrier, rank)) for rank in ranks]
        read = Completion()
        for into, counted_by in targets or [(tile, barrier)]:
            if done := self._mbarriers.count_copy(barrier_site, thread, counted_by, by_tma=True):
                self._memory.bulk_access(BulkAccess(thread, site, True, done), box.in_tile(into))
                read.implied_by.append(done)
        self._memory.bulk_access(BulkAccess(thread, box.array_site, False, read), box.in_array())

    def on_tma_store(self, site: int, thread: ThreadState, tile: int, address: int) -> None:
        reduces, *rest = details(address)
        box, read, written = _Box(*rest), self._store_reads[thread].current, self._store_writes[thread].current
        self._memory.bulk_access(BulkAccess(thread, site, False, read), box.in_tile(tile))
        write = BulkAccess(thread, box.array_site, True, written, ATOMIC if reduces else PLAIN)
        self._memory.bulk_access(write, box.in_array())

    def on_tma_commit(self, site: int, thread: ThreadState, address: int, number: int) -> None:
        self._store_reads[thread].commit()
        self._store_writes[thread].commit()

    def on_tma_wait(self, site: int, thread: ThreadState, until_written: int, pending: int) -> None:
        self._store_reads[thread].wait(thread, pending)
        if until_written:
            self._store_writes[thread].wait(thread, pending)
