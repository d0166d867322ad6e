"""Follows one launch, event by event, and keeps each thread's knowledge of what the others have done."""

from __future__ import annotations

import collections
import ctypes
from collections.abc import Callable
from dataclasses import dataclass, field

from bytewarp.lowering.backends.cpu import records
from bytewarp.lowering.sanitizer import events
from bytewarp.lowering.sanitizer.clocks import BlockState, Clock, Stamp, ThreadState, gather, join
from bytewarp.lowering.sanitizer.events import ALONE, Event
from bytewarp.lowering.sanitizer.shadow import ATOMIC, ATOMIC_IN_BLOCK, PLAIN, Fault, Shadow


@dataclass
class _Meeting:
    """One round of a barrier."""

    stamps: list[Stamp] = field(default_factory=list)
    waiters: list[ThreadState] = field(default_factory=list)
    warps: set[int] = field(default_factory=set)
    site: int = 0
    count: int = 0
    clock: Clock | None = None


@dataclass
class _MBarrier:
    phase: int = 0
    stamps: list[Stamp] = field(default_factory=list)
    completed: Clock | None = None


class _Memory:
    def __init__(self) -> None:
        self.shadow = Shadow()
        self.released: dict[int, dict[BlockState | None, Clock]] = {}
        """By address and scope, what a thread learns when it acquires the value that is there now."""


class Monitor:
    """`handlers[event](site, thread, address, number)` raises `Fault` for a race or a divergent barrier."""

    def __init__(self, has_failed: Callable[[], bool], may_read_zeros: bool) -> None:
        self._may_read_zeros = may_read_zeros
        self._has_failed = has_failed
        self.threads: dict[int, ThreadState] = {}
        self.unwritten: Fault | None = None
        """The first read of unwritten shared memory. It waits, since a later write would make it a race."""
        self.handlers: dict[int, Callable[[int, ThreadState, int, int], None]] = {
            event.value: getattr(self, f"_{event.name.lower()}") for event in Event if event is not Event.START
        }
        self._global = _Memory()
        self._begin_unit(range(0))

    def _begin_unit(self, shared: range) -> None:
        """Forget the blocks that have ended, whose memory the next ones reuse."""
        self._shared_addresses, self._shared = shared, _Memory()
        self._blocks: dict[int, BlockState] = {}
        self._meetings: dict[tuple[object, ...], _Meeting] = collections.defaultdict(_Meeting)
        self._rounds: collections.Counter[tuple[ThreadState, int]] = collections.Counter()
        self._mbarriers: dict[int, _MBarrier] = collections.defaultdict(_MBarrier)

    def start(self, thread: int, address: int) -> None:
        block = self._blocks.get(address)
        if block is None or block.position != block.current_position():
            block = BlockState(address)
            # The shared memory of all the resident blocks lies just below the first one's record.
            if address == block.record[records.BlockField.FIRST]:
                if self.unwritten is not None:
                    raise self.unwritten
                self._begin_unit(range(block.record[records.BlockField.SHARED], address))
            self._blocks[address] = block
        self.threads[thread] = ThreadState(thread, block)

    # Memory.

    def _access(
        self, site: int, thread: ThreadState, address: int, size: int, reads: bool, writes: bool, kind: int
    ) -> None:
        if address not in self._shared_addresses:
            self._global.shadow.access(thread, site, address, size, writes, kind)
        elif not self._shared.shadow.access(thread, site, address, size, writes, kind and ATOMIC) and reads:
            if self.unwritten is None and not (self._may_read_zeros or self._has_failed()):
                self.unwritten = Fault(site + ALONE, thread)

    def _read(self, site: int, thread: ThreadState, address: int, size: int) -> None:
        self._access(site, thread, address, size, True, False, PLAIN)

    def _write(self, site: int, thread: ThreadState, address: int, size: int) -> None:
        self._access(site, thread, address, size, False, True, PLAIN)

    def _atomic(self, site: int, thread: ThreadState, address: int, flags: int) -> None:
        loads, stores, scopes = bool(flags & events.LOADS), bool(flags & events.STORES), _scopes(thread, flags)
        released = (self._shared if address in self._shared_addresses else self._global).released
        for scope in scopes if loads and address in released else ():
            if clock := released[address].get(scope):
                if flags & events.ACQUIRES:
                    thread.learn(clock)
                else:
                    thread.glimpsed[scope] = join(thread.glimpsed.get(scope, {}), clock)
        kind = ATOMIC_IN_BLOCK if flags & events.BLOCK_ONLY else ATOMIC
        self._access(site, thread, address, flags & events.SIZE_MASK, loads, stores, kind)
        if stores and not loads:
            released.pop(address, None)  # Only a read-modify-write carries earlier releases on.
        for scope in scopes if stores else ():
            if stamp := thread.stamp() if flags & events.RELEASES else thread.fenced.get(scope):
                clocks = released.setdefault(address, {})
                clocks[scope] = gather([stamp], clocks.get(scope))

    def _fence(self, site: int, thread: ThreadState, address: int, flags: int) -> None:
        for scope in _scopes(thread, flags):
            thread.learn(thread.glimpsed.pop(scope, None))
        thread.fenced.update(dict.fromkeys(_scopes(thread, flags), thread.stamp()))

    # The barriers of a block and of a warp. The first thread to go on from one brings all the others up to date.

    def _arrive(self, site: int, thread: ThreadState, address: int, waits: int) -> None:
        key, warp = (thread.block, thread.record[records.ThreadField.BARRIER]), thread.rank >> 5
        meeting = self._meetings[key]
        if meeting.count and warp not in meeting.warps and len(meeting.warps) * records.WARP_SIZE >= meeting.count:
            self._release(key, thread.block)
            meeting = self._meetings[key]
        meeting.count = thread.record[records.ThreadField.COUNT]
        if meeting.waiters and not meeting.count and site != meeting.site:
            raise Fault(site, thread, meeting.site, meeting.waiters[0])
        meeting.site, thread.waiting = site, bool(waits)
        meeting.stamps.append(thread.stamp())
        meeting.warps.add(warp)
        meeting.waiters += [thread] * waits

    def _resume(self, site: int, thread: ThreadState, address: int, number: int) -> None:
        if thread.waiting:
            self._release((thread.block, thread.record[records.ThreadField.BARRIER]), thread.block)

    def _release(self, key: tuple[object, ...], block: BlockState) -> None:
        meeting = self._meetings.pop(key)
        # Whoever is missing from the whole block's barrier has ended, and counts as arrived.
        for other in () if meeting.count else [it for it in block.threads.values() if not it.waiting]:
            if meeting.site in other.passed:
                raise Fault(meeting.site + ALONE, meeting.waiters[0], other.passed[meeting.site], other)
            meeting.stamps.append(other.stamp())
        _wake(meeting.waiters, gather(meeting.stamps))

    def _pass(self, site: int, thread: ThreadState, address: int, barrier: int) -> None:
        thread.passed[barrier] = site

    def _warp_sync(self, site: int, thread: ThreadState, address: int, met: int) -> None:
        if not met:
            thread.waiting = True
        elif thread.waiting:
            group, first = thread.record[records.ThreadField.GROUP], thread.rank & -records.WARP_SIZE
            lanes = [thread.block.threads[first + lane] for lane in range(records.WARP_SIZE) if group >> lane & 1]
            _wake(lanes, gather([lane.stamp() for lane in lanes]))

    # The barriers of a cluster and of the grid, and mbarriers.

    def _wide_meeting(self, thread: ThreadState, grid: int) -> _Meeting:
        return self._meetings[grid, 0 if grid else thread.block.cluster, self._rounds[thread, grid]]

    def _wide_arrive(self, site: int, thread: ThreadState, address: int, flags: int) -> None:
        self._rounds[thread, flags & events.GRID] += 1
        if stamp := thread.stamp() if flags & events.RELEASES else thread.fenced.get(None):
            self._wide_meeting(thread, flags & events.GRID).stamps.append(stamp)

    def _wide_wait(self, site: int, thread: ThreadState, address: int, flags: int) -> None:
        meeting = self._wide_meeting(thread, flags & events.GRID)
        if meeting.clock is None:
            meeting.clock = gather(meeting.stamps)
        thread.learn(meeting.clock)

    def _mbarrier_update(self, site: int, thread: ThreadState, address: int, number: int) -> None:
        barrier, phase = self._mbarriers[address], ctypes.c_int64.from_address(address).value & 1
        barrier.stamps.append(thread.stamp())
        if phase != barrier.phase:
            self._mbarriers[address] = _MBarrier(phase, [], gather(barrier.stamps, barrier.completed))

    def _mbarrier_test(self, site: int, thread: ThreadState, address: int, done: int) -> None:
        if done:
            thread.learn(self._mbarriers[address].completed)


def _scopes(thread: ThreadState, flags: int) -> tuple[BlockState | None, ...]:
    return (thread.block,) if flags & events.BLOCK_ONLY else (thread.block, None)


def _wake(threads: list[ThreadState], clock: Clock) -> None:
    for thread in threads:
        thread.known, thread.waiting = clock, False
