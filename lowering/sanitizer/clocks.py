"""Vector clocks, which say what happens before what, and the threads that carry them."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable
from typing import Any

import numpy as np

from bytewarp.lowering.backends.cpu import records

Clock = dict["BlockState", np.ndarray[Any, Any]]
"""By block and rank, the last time of each thread that is known. A clock is never changed, so threads can share one."""
Stamp = tuple["ThreadState", int, Clock]
"""A thread, a time of its own, and what it knew then."""


def _words(address: int, count: int) -> Any:
    return (ctypes.c_int64 * count).from_address(address)


class BlockState:
    def __init__(self, address: int) -> None:
        self.record = _words(address, records.BlockField.WORDS)
        self.position = self.current_position()
        self.size = int(np.prod(self.record[records.BlockField.SIZE_X : records.BlockField.SIZE_Z + 1]))
        self.cluster: int = self.record[records.BlockField.CLUSTER_SHARED]
        """Tells its cluster from the others that run at the same time."""
        self.threads: dict[int, ThreadState] = {}

    def current_position(self) -> tuple[int, ...]:
        """Return the position in its record, which a later block takes over."""
        return tuple(self.record[records.BlockField.X : records.BlockField.Z + 1])


class ThreadState:
    __slots__ = ("block", "fenced", "glimpsed", "known", "passed", "position", "rank", "record", "time", "waiting")

    def __init__(self, address: int, block: BlockState) -> None:
        self.record = _words(address, records.ThreadField.WORDS)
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
