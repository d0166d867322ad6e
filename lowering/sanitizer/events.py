"""What a kernel tells the monitor. Each event comes with a site, the thread, an address and a number."""

from __future__ import annotations

import enum

OBSERVER = "bytewarp_observe"
"""The symbol of `void observe(event, site, thread, address, number)`, whose parameters have 64 bits."""


class Event(enum.IntEnum):
    START = 0
    """The address is that of the block's record."""
    READ = enum.auto()
    """The number is the size in bytes."""
    WRITE = enum.auto()
    ATOMIC = enum.auto()
    """The number is the size, and the flags below."""
    FENCE = enum.auto()
    ARRIVE = enum.auto()
    """At the barrier in the thread's record. The number says whether the thread will wait."""
    RESUME = enum.auto()
    PASS = enum.auto()
    """The thread has left behind the barrier whose site is the number, whether or not it waited there."""
    WARP_SYNC = enum.auto()
    """It has met the lanes in its record. With the number 0, it is about to."""
    WIDE_ARRIVE = enum.auto()
    """At the barrier of the cluster, or with GRID of the grid."""
    WIDE_WAIT = enum.auto()
    MBARRIER_UPDATE = enum.auto()
    MBARRIER_TEST = enum.auto()
    """The number is the outcome."""


SIZE_MASK = 0xFF
LOADS, STORES, ACQUIRES, RELEASES, BLOCK_ONLY, GRID = (0x100 << bit for bit in range(6))

CONFLICT, OTHER_SIDE, ALONE = range(3)
"""An event's site is the first of three: the error when it meets another event, its line in that other's error, and
the error that it makes by itself."""
