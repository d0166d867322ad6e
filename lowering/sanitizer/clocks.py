"""Vector clocks, which say what happens before what, and the threads that carry them."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from bytewarp.lowering.backends.cpu import records

Clock = dict[object, np.ndarray[Any, Any]]
"""By block and rank, the last time of each thread that is known. A clock is never changed, so threads can share one.

Under a block's `async_proxy` are the times that are known by way of a proxy fence. Under its `elapsed` are those that
are known to be past, though what was written then may not be visible.
"""
Stamp = tuple["ThreadState", int, Clock]
"""A thread, a time of its own, and what it knew then."""


def words(address: int, count: int) -> Any:
    return (ctypes.c_int64 * count).from_address(address)


def details(address: int) -> list[int]:
    """Return an event's details, which follow their number."""
    return list(words(address + 8, words(address, 1)[0]))


class BlockState:
    def __init__(self, address: int) -> None:
        self.record = words(address, records.BlockField.WORDS)
        self.position = self.current_position()
        self.size = int(np.prod(self.record[records.BlockField.SIZE_X : records.BlockField.SIZE_Z + 1]))
        self.cluster: int = self.record[records.BlockField.CLUSTER_SHARED]
        """Tells its cluster from the others that run at the same time."""
        self.threads: dict[int, ThreadState] = {}
        self.async_proxy, self.elapsed = object(), object()

    def current_position(self) -> tuple[int, ...]:
        """Return the position in its record, which a later block takes over."""
        return tuple(self.record[records.BlockField.X : records.BlockField.Z + 1])

    def in_peer(self, address: int, rank: int) -> int:
        """Return an address of its shared memory, moved to the block of this rank in its cluster."""
        own: int = self.record[records.BlockField.CLUSTER_RANK]
        return address + (rank - own) * records.SHARED_WINDOW


class ThreadState:
    __slots__ = ("block", "fenced", "glimpsed", "known", "passed", "position", "rank", "record", "time", "waiting")

    def __init__(self, address: int, block: BlockState) -> None:
        self.record = words(address, records.ThreadField.WORDS)
        self.block = block
        self.position = tuple(self.record[records.ThreadField.X : records.ThreadField.Z + 1])
        self.rank: int = self.record[records.ThreadField.RANK]
        self.time = 1
        self.known: Clock = {}
        self.fenced: dict[BlockState | None, Stamp] = {}
        """By scope, its last fence, which a later atomic write publishes. None is the whole device."""
        self.glimpsed: dict[BlockState | None, Clock] = {}
        """By scope, what its relaxed atomic reads have found, which a later fence acquires."""
        self.passed: dict[int, int] = {}
        """The sites of the barriers that it has left behind, and of where it went on."""
        self.waiting = False
        block.threads[self.rank] = self

    def stamp(self) -> Stamp:
        """Describe all that it has done and seen so far. What it does from here on is later."""
        self.time += 1
        return self, self.time - 1, self.known

    def learn(self, clock: Clock | None) -> None:
        if clock:
            self.known = join(self.known, clock)

    def knows(self, other: ThreadState, time: int) -> bool:
        """Say whether what a thread did at some time comes before what this one does now."""
        return other is self or _reaches(self.known, other.block, other.rank, time)

    def knows_across_proxies(self, other: ThreadState, time: int) -> bool:
        """Say that too, and that a proxy fence lies on the way, in any thread."""
        return _reaches(self.known, other.block.async_proxy, other.rank, time)

    def fence_proxies(self) -> None:
        known = gather([self.stamp()])
        self.known = known | {it.async_proxy: times for it, times in known.items() if isinstance(it, BlockState)}


class Completion:
    """The end of some asynchronous work. It comes before each wait for it, and so before all that follows one."""

    __slots__ = ("implied_by", "seen")

    def __init__(self) -> None:
        self.seen: dict[ThreadState, int] = {}
        """The threads that are known to have found it complete, and when each did."""
        self.implied_by: list[Completion] = []

    def observe(self, thread: ThreadState) -> None:
        self.seen.setdefault(thread, thread.time)

    def witnesses(self) -> Iterator[tuple[ThreadState, int]]:
        for completion in (self, *self.implied_by):
            yield from completion.seen.items()

    def precedes(self, thread: ThreadState) -> bool:
        if thread not in self.seen and any(thread.knows(*witness) for witness in self.witnesses()):
            self.observe(thread)
        return thread in self.seen

    def is_past(self, thread: ThreadState) -> bool:
        return thread in self.seen or any(has_elapsed(thread.known, *witness) for witness in self.witnesses())


def _reaches(clock: Clock, key: object, rank: int, time: int) -> bool:
    times = clock.get(key)
    return times is not None and times[rank] >= time


def has_elapsed(clock: Clock, thread: ThreadState, time: int) -> bool:
    return any(_reaches(clock, key, thread.rank, time) for key in (thread.block, thread.block.elapsed))


def as_elapsed(clock: Clock) -> Clock:
    """Return a clock that says what is past, and orders no access."""
    elapsed: Clock = {}
    for block, times in clock.items():
        if isinstance(block, BlockState):
            elapsed[block.elapsed] = np.maximum(times, clock.get(block.elapsed, times))
    return elapsed


def join(one: Clock, other: Clock) -> Clock:
    if one is other or not one or not other:
        return one or other
    joined = dict(one)
    for block, times in other.items():
        mine = joined.get(block, times)
        joined[block] = times if mine is times else np.maximum(mine, times)
    return joined


def gather(stamps: Iterable[Stamp], clock: Clock | None = None) -> Clock:
    """Return a clock that is later than all the stamps, and than another."""
    clock, seen = clock or {}, set()
    own: Clock = {}
    for thread, time, known in stamps:
        if id(known) not in seen:
            seen.add(id(known))
            clock = join(clock, known)
        if thread.block not in own:
            own[thread.block] = np.zeros(thread.block.size, np.int64)
        times = own[thread.block]
        times[thread.rank] = max(time, times[thread.rank])
    return join(clock, own)
