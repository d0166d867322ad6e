"""Follows the accesses to shared and global memory, and the order that atomics and fences give."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from bytewarp.lowering.sanitizer import events
from bytewarp.lowering.sanitizer.clocks import BlockState, Clock, Completion, ThreadState, gather, join
from bytewarp.lowering.sanitizer.problems import AccessProblem, Fault
from bytewarp.lowering.sanitizer.shadow import ATOMIC, ATOMIC_IN_BLOCK, CHUNK_BITS, PLAIN, BulkAccess, Shadow


class Space:
    """Global memory, or the shared memory of the blocks that run together."""

    def __init__(self, is_shared: bool) -> None:
        self.shadow = Shadow(is_shared)
        self.released: dict[int, dict[BlockState | None, Clock]] = {}
        """By address and scope, what a thread learns when it acquires the value that is there now."""


class Memory:
    """The memory that some resident blocks see."""

    def __init__(self, global_space: Space, shared_addresses: range, may_read_unwritten: Callable[[], bool]) -> None:
        self._global, self._shared, self._shared_addresses = global_space, Space(True), shared_addresses
        self._may_read_unwritten = may_read_unwritten
        self.unwritten: Fault | None = None
        """The first read of unwritten shared memory. It waits, since a later write would make it a race."""

    def access(
        self,
        site: int,
        thread: ThreadState,
        address: int,
        size: int,
        reads: bool,
        writes: bool,
        kind: int = PLAIN,
        done: Completion | None = None,
    ) -> None:
        if address not in self._shared_addresses:
            self._global.shadow.access(thread, site, address, size, writes, kind, done)
        elif not self._shared.shadow.access(thread, site, address, size, writes, kind and ATOMIC, done) and reads:
            self._note_unwritten(site, thread)

    def bulk_access(self, access: BulkAccess, chunks: Sequence[int]) -> None:
        if not chunks or chunks[0] << CHUNK_BITS not in self._shared_addresses:
            self._global.shadow.bulk_access(access, chunks)
        elif not self._shared.shadow.bulk_access(access, chunks) and not access.writes:
            self._note_unwritten(access.site, access.thread)

    def _note_unwritten(self, site: int, thread: ThreadState) -> None:
        if self.unwritten is None and not self._may_read_unwritten():
            self.unwritten = Fault(AccessProblem.UNWRITTEN, site, thread)

    def check_end(self) -> None:
        """The next block gets this shared memory, so no copy or product may be using it."""
        for access in self._shared.shadow.unawaited():
            raise Fault(AccessProblem.ABANDONED, access.site, access.thread)

    def on_read(self, site: int, thread: ThreadState, address: int, number: int) -> None:
        self.access(site, thread, address, _aligned_size(site, thread, address, number), True, False)

    def on_write(self, site: int, thread: ThreadState, address: int, number: int) -> None:
        self.access(site, thread, address, _aligned_size(site, thread, address, number), False, True)

    def on_atomic(self, site: int, thread: ThreadState, address: int, flags: int) -> None:
        loads, stores, scopes = bool(flags & events.LOADS), bool(flags & events.STORES), _scopes(thread, flags)
        released = (self._shared if address in self._shared_addresses else self._global).released
        for scope in scopes if loads and address in released else ():
            if clock := released[address].get(scope):
                if flags & events.ACQUIRES:
                    thread.learn(clock)
                else:
                    thread.glimpsed[scope] = join(thread.glimpsed.get(scope, {}), clock)
        kind = ATOMIC_IN_BLOCK if flags & events.BLOCK_ONLY else ATOMIC
        self.access(site, thread, address, flags & events.SIZE_MASK, loads, stores, kind)
        if stores and not loads:
            released.pop(address, None)  # Only a read-modify-write carries earlier releases on.
        for scope in scopes if stores else ():
            if stamp := thread.stamp() if flags & events.RELEASES else thread.fenced.get(scope):
                clocks = released.setdefault(address, {})
                clocks[scope] = gather([stamp], clocks.get(scope))

    def on_fence(self, site: int, thread: ThreadState, address: int, flags: int) -> None:
        for scope in _scopes(thread, flags):
            thread.learn(thread.glimpsed.pop(scope, None))
        thread.fenced.update(dict.fromkeys(_scopes(thread, flags), thread.stamp()))


def _aligned_size(site: int, thread: ThreadState, address: int, number: int) -> int:
    if address & number >> events.SIZE_BITS:
        raise Fault(AccessProblem.MISALIGNED, site, thread)
    return number & events.SIZE_MASK


def _scopes(thread: ThreadState, flags: int) -> tuple[BlockState | None, ...]:
    return (thread.block,) if flags & events.BLOCK_ONLY else (thread.block, None)
