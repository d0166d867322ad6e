"""What a kernel tells the monitor. Each event comes with a site, the thread and two words.

Unless an event says otherwise, the words are an address and a number. One with more to tell gives the address of its
*details* as the second word.
"""

from __future__ import annotations

import enum
from typing import Any, NamedTuple

OBSERVER = "bytewarp_observe"
"""The symbol of `void observe(event, site, thread, first, second)`, whose parameters have 64 bits."""


class Event(enum.IntEnum):
    START = 0
    """The address is that of the block's record."""
    READ = enum.auto()
    """The number is the size in bytes, and above SIZE_BITS the low bits that must be 0 in the address."""
    WRITE = enum.auto()
    ATOMIC = enum.auto()
    """The number is the size, and the flags below."""
    FENCE = enum.auto()
    PROXY_FENCE = enum.auto()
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

    MBARRIER_INIT = enum.auto()
    MBARRIER_INIT_FENCE = enum.auto()
    MBARRIER_ARRIVE = enum.auto()
    """The number is the rank of the mbarrier's block, or OWN_BLOCK."""
    MBARRIER_UPDATE = enum.auto()
    """The emulation has counted an arrival or some bytes, which may have ended the phase."""
    MBARRIER_TEST = enum.auto()
    """The number is the outcome."""
    MBARRIER_WAIT = enum.auto()

    COPY_READ = enum.auto()
    """By `cp.async`. The number is the size in bytes."""
    COPY_WRITE = enum.auto()
    COPY_COMMIT = enum.auto()
    COPY_WAIT = enum.auto()
    """The number says how many groups may stay pending, as in the other waits."""
    COPY_ARRIVE = enum.auto()
    TMA_LOAD = enum.auto()
    """The address is the tile's. The details are the site that counts the bytes, the mbarrier, the set of blocks or 0,
    and a box: the site of the access to the array, the tensor map, the element's size, and each axis's corner and side.
    """
    TMA_STORE = enum.auto()
    """The details are whether it reduces, and a box."""
    TMA_COMMIT = enum.auto()
    TMA_WAIT = enum.auto()
    """The first word says whether it waits for the writes too."""

    PRODUCT_FENCE = enum.auto()
    PRODUCT = enum.auto()
    """The first word is the site of its reads. The details are a `ProductDetails`."""
    PRODUCT_COMMIT = enum.auto()
    PRODUCT_WAIT = enum.auto()
    REGISTERS = enum.auto()
    """Ordinary code reads or writes some of a product's registers. The number names their set."""


SIZE_BITS = 8
SIZE_MASK = (1 << SIZE_BITS) - 1
LOADS, STORES, ACQUIRES, RELEASES, BLOCK_ONLY, GRID = (1 << SIZE_BITS + bit for bit in range(6))
OWN_BLOCK = -1


class ProductDetails(NamedTuple):
    """One `wgmma` instruction. A probe holds MIR values or ints in these, and the monitor ints."""

    sums: Any
    """The set of the accumulator's registers."""
    fragment: Any
    """The set of A's registers, or -1 if A is in shared memory."""
    a: Any
    """A descriptor, or 0."""
    b: Any
    a_transposed: Any
    b_transposed: Any
    columns: Any
    element_size: Any
