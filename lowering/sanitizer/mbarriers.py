"""Follows the phases of mbarriers.

The CPU runs threads in one order, and ends a copy at once. These checks hold for every order: that each arrival and
each byte counts in the phase that it does here, and that each wait finds the phase that it does here.
"""

from __future__ import annotations

import collections
from dataclasses import dataclass, field

from bytewarp.lowering.backends.cpu import records
from bytewarp.lowering.sanitizer import events
from bytewarp.lowering.sanitizer.clocks import (
    BlockState,
    Clock,
    Completion,
    Stamp,
    ThreadState,
    as_elapsed,
    gather,
    has_elapsed,
    join,
    words,
)
from bytewarp.lowering.sanitizer.problems import Fault, MBarrierProblem

_Actor = tuple[int, ThreadState]
"""A site, and a thread that was there."""


@dataclass
class _Phase:
    last: _Actor
    """What ended it."""
    done: Completion = field(default_factory=Completion)
    releases: list[Stamp] = field(default_factory=list)
    causes: list[Stamp] = field(default_factory=list)
    """Of the threads that started copies, which come before its end, but publish nothing else."""
    waits: dict[int, dict[ThreadState, tuple[int, int]]] = field(default_factory=dict)
    """By warp and thread, the time and the site of the last wait for it."""


class _MBarrier:
    """Its init stands for phase -1."""

    def __init__(self, site: int, thread: ThreadState) -> None:
        self.init = self.earlier = self.ended = _Phase((site, thread))
        self.init.done.observe(thread)
        self.current, self.parity = _Phase((site, thread)), 0
        self.published: Clock = {}
        self.is_fenced = False

    def require_init(self, site: int, thread: ThreadState) -> None:
        if not self.init.done.precedes(thread):
            raise Fault(MBarrierProblem.UNINITIALISED, site, thread, *self.init.last)

    def count(self, site: int, thread: ThreadState) -> _Phase:
        """Return the phase towards which an arrival or a copy counts."""
        self.require_init(site, thread)
        if not self.ended.done.is_past(thread):
            raise Fault(MBarrierProblem.OVERRUN, site, thread, *self.ended.last)
        self.current.last = site, thread
        return self.current

    def end_phase(self) -> None:
        phase = self.current
        self.published = gather(phase.releases, join(self.published, as_elapsed(gather(phase.causes))))
        for lanes in self.ended.waits.values():
            # The lanes of a warp wait together, so one of them may answer for all.
            if not any(has_elapsed(self.published, it, time) for it, (time, _) in lanes.items()):
                thread, (_, site) = next(iter(lanes.items()))
                raise Fault(MBarrierProblem.LATE, site, thread, *phase.last)
        self.earlier, self.ended, self.current, self.parity = self.ended, phase, _Phase(phase.last), 1 - self.parity


class MBarriers:
    """An mbarrier that is not initialised, or not in the cluster, is left for the emulation to refuse."""

    def __init__(self) -> None:
        self._barriers: dict[int, _MBarrier] = {}
        self._unfenced: dict[ThreadState, list[_MBarrier]] = collections.defaultdict(list)
        self._unpublished: dict[ThreadState, list[_MBarrier]] = collections.defaultdict(list)
        self._for_cluster: dict[ThreadState, list[Completion]] = collections.defaultdict(list)
        self._remote: dict[ThreadState, dict[BlockState, tuple[int, int]]] = collections.defaultdict(dict)
        """The time and the site of each thread's last arrival in each other block."""

    def on_mbarrier_init(self, site: int, thread: ThreadState, address: int, number: int) -> None:
        barrier = self._barriers[address] = _MBarrier(site, thread)
        self._unfenced[thread].append(barrier)
        self._unpublished[thread].append(barrier)

    def on_proxy_fence(self, site: int, thread: ThreadState, address: int, number: int) -> None:
        thread.fence_proxies()
        for barrier in self._unfenced.pop(thread, ()):
            barrier.is_fenced = True

    def on_mbarrier_init_fence(self, site: int, thread: ThreadState, address: int, number: int) -> None:
        self.on_proxy_fence(site, thread, address, number)
        self._for_cluster[thread] += [barrier.init.done for barrier in self._unpublished.pop(thread, ())]

    def arrive_at_cluster(self, thread: ThreadState) -> list[Completion]:
        """Return the inits that a thread's arrival at its cluster's barrier publishes."""
        self._remote.pop(thread, None)
        return self._for_cluster.pop(thread, [])

    def on_mbarrier_arrive(self, site: int, thread: ThreadState, address: int, rank: int) -> None:
        if barrier := self._barriers.get(address if rank == events.OWN_BLOCK else thread.block.in_peer(address, rank)):
            if (block := barrier.init.last[1].block) is not thread.block:
                self._remote[thread][block] = thread.time, site
            barrier.count(site, thread).releases.append(thread.stamp())

    def count_copy(self, site: int, thread: ThreadState, address: int, by_tma: bool) -> Completion | None:
        """Return the end of the phase towards which a copy counts."""
        if (barrier := self._barriers.get(address)) is None:
            return None
        phase = barrier.count(site, thread)
        if by_tma and not (barrier.is_fenced or thread.knows_across_proxies(*next(barrier.init.done.witnesses()))):
            raise Fault(MBarrierProblem.UNFENCED, site, thread, *barrier.init.last)
        phase.causes.append(thread.stamp())
        return phase.done

    def on_mbarrier_update(self, site: int, thread: ThreadState, address: int, number: int) -> None:
        if words(address, 1)[0] & 1 != (barrier := self._barriers[address]).parity:
            barrier.end_phase()

    def on_mbarrier_test(self, site: int, thread: ThreadState, address: int, has_ended: int) -> None:
        barrier = self._barriers[address]
        barrier.require_init(site, thread)
        if has_ended:
            barrier.ended.done.observe(thread)
            thread.learn(barrier.published)

    def on_mbarrier_wait(self, site: int, thread: ThreadState, address: int, number: int) -> None:
        barrier = self._barriers[address]
        barrier.require_init(site, thread)
        if not barrier.earlier.done.is_past(thread):
            raise Fault(MBarrierProblem.EARLY, site, thread, *barrier.earlier.last)
        barrier.ended.waits.setdefault(thread.rank // records.WARP_SIZE, {})[thread] = thread.time, site
        self.on_mbarrier_test(site, thread, address, True)

    def check_end(self) -> None:
        """A block must outlive the arrivals at its mbarriers."""
        for thread, arrivals in self._remote.items():
            for block, (time, site) in arrivals.items():
                if not any(has_elapsed(other.known, thread, time) for other in block.threads.values()):
                    raise Fault(MBarrierProblem.ABANDONED, site, thread)
