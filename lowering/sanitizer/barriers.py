"""Follows the barriers of a warp, a block, a cluster and the grid."""

from __future__ import annotations

import collections
from dataclasses import dataclass, field

from bytewarp.lowering.backends.cpu import records
from bytewarp.lowering.sanitizer import events
from bytewarp.lowering.sanitizer.clocks import BlockState, Clock, Completion, Stamp, ThreadState, gather
from bytewarp.lowering.sanitizer.mbarriers import MBarriers
from bytewarp.lowering.sanitizer.problems import BarrierProblem, Fault


@dataclass
class _Meeting:
    """One round of a barrier."""

    stamps: list[Stamp] = field(default_factory=list)
    waiters: list[ThreadState] = field(default_factory=list)
    arrivals: collections.Counter[ThreadState] = field(default_factory=collections.Counter)
    warps: set[tuple[int, int]] = field(default_factory=set)
    """Each warp that has arrived, with the number of times that it had before."""
    site: int = 0
    count: int = 0
    clock: Clock | None = None
    inits: list[Completion] = field(default_factory=list)
    """Of the mbarriers that it publishes, even if its order is relaxed."""


class Barriers:
    """The first thread to go on from a barrier of a block or a warp brings all the others up to date."""

    def __init__(self, mbarriers: MBarriers) -> None:
        self._mbarriers = mbarriers
        self._meetings: dict[tuple[object, ...], _Meeting] = collections.defaultdict(_Meeting)
        self._rounds: collections.Counter[tuple[ThreadState, int]] = collections.Counter()

    def on_arrive(self, site: int, thread: ThreadState, address: int, waits: int) -> None:
        key, count = (
            (thread.block, thread.record[records.ThreadField.BARRIER]),
            thread.record[records.ThreadField.COUNT],
        )
        meeting, warp = self._meetings[key], thread.rank // records.WARP_SIZE
        is_full = 0 < meeting.count <= len(meeting.warps) * records.WARP_SIZE
        if is_full and (warp, meeting.arrivals[thread]) not in meeting.warps:
            self._release(key, thread.block)
            meeting = self._meetings[key]
        if meeting.stamps and (count or thread.block.size) != (meeting.count or thread.block.size):
            raise Fault(BarrierProblem.COUNT, site, thread, meeting.site, meeting.stamps[-1][0])
        if meeting.waiters and not count and site != meeting.site:
            raise Fault(BarrierProblem.ELSEWHERE, site, thread, meeting.site, meeting.waiters[0])
        meeting.site, meeting.count, thread.waiting = site, count, bool(waits)
        meeting.stamps.append(thread.stamp())
        meeting.warps.add((warp, meeting.arrivals[thread]))
        meeting.arrivals[thread] += 1
        meeting.waiters += [thread] * waits

    def on_resume(self, site: int, thread: ThreadState, address: int, number: int) -> None:
        if thread.waiting:
            self._release((thread.block, thread.record[records.ThreadField.BARRIER]), thread.block)

    def _release(self, key: tuple[object, ...], block: BlockState) -> None:
        meeting = self._meetings.pop(key)
        # Whoever is missing from the whole block's barrier has ended, and counts as arrived.
        for other in () if meeting.count else [it for it in block.threads.values() if not it.waiting]:
            if meeting.site in other.passed:
                raise Fault(BarrierProblem.PASSED, meeting.site, meeting.waiters[0], other.passed[meeting.site], other)
            meeting.stamps.append(other.stamp())
        _wake(meeting.waiters, gather(meeting.stamps))

    def on_pass(self, site: int, thread: ThreadState, address: int, barrier: int) -> None:
        thread.passed[barrier] = site

    def on_warp_sync(self, site: int, thread: ThreadState, address: int, met: int) -> None:
        if not met:
            thread.waiting = True
        elif thread.waiting:
            group, first = thread.record[records.ThreadField.GROUP], thread.rank & -records.WARP_SIZE
            lanes = [thread.block.threads[first + lane] for lane in range(records.WARP_SIZE) if group >> lane & 1]
            _wake(lanes, gather([lane.stamp() for lane in lanes]))

    def _wide_meeting(self, thread: ThreadState, grid: int) -> _Meeting:
        return self._meetings[grid, 0 if grid else thread.block.cluster, self._rounds[thread, grid]]

    def on_wide_arrive(self, site: int, thread: ThreadState, address: int, flags: int) -> None:
        self._rounds[thread, flags & events.GRID] += 1
        meeting = self._wide_meeting(thread, flags & events.GRID)
        meeting.inits += self._mbarriers.arrive_at_cluster(thread)
        if stamp := thread.stamp() if flags & events.RELEASES else thread.fenced.get(None):
            meeting.stamps.append(stamp)

    def on_wide_wait(self, site: int, thread: ThreadState, address: int, flags: int) -> None:
        meeting = self._wide_meeting(thread, flags & events.GRID)
        if meeting.clock is None:
            meeting.clock = gather(meeting.stamps)
        thread.learn(meeting.clock)
        for init in meeting.inits:
            init.observe(thread)


def _wake(threads: list[ThreadState], clock: Clock) -> None:
    for thread in threads:
        thread.known, thread.waiting = clock, False
