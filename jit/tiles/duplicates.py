"""Finds the last of a tile's equal keys, so that an assignment which names an element twice ends as NumPy's does."""

from __future__ import annotations

from typing import Any

import numpy as np

from bytewarp.lowering.intrinsics.memory import atomic
from bytewarp.lowering.intrinsics.memory.spaces import shared
from bytewarp.lowering.intrinsics.position import thread_rank
from bytewarp.tracer.library.compile_time import unroll

_KEY_BITS = 47
"""No array has more elements. The bits above a key hold its position in the tile."""
_KEY_MASK = (1 << _KEY_BITS) - 1
_MAX_SLOTS = 512
"""The size of a block's hash table. More keys take more rounds."""
_GOLDEN_RATIO = 0x9E3779B97F4A7C15
"""Fibonacci hashing spreads keys that are evenly spaced, as most are."""


def element_number(extents: Any, *index: Any) -> Any:
    """Return the position in C order of an array's element, where a negative index counts from the end."""
    number = np.int64(0)
    for extent, position in zip(extents, index, strict=True):
        number = number * extent + np.int64(position) + (extent if position < 0 else 0)
    return np.uint64(number & _KEY_MASK)


def are_last(keys: Any, size: int, threads: int, owners: int, wait: Any, vote: Any) -> Any:
    """Say for each of this thread's share of `size` keys whether no later one is equal.

    In each round, the latest key that hashes to a slot takes it, which settles all the keys that equal it.
    """
    bits = min((2 * size).bit_length(), (_MAX_SLOTS // owners).bit_length() - 1)
    table, rank = shared((owners, 1 << bits), np.uint64)[thread_rank() // threads], thread_rank() % threads
    places = unroll(len(keys))
    slots = [np.int32(key * np.uint64(_GOLDEN_RATIO) >> 64 - bits) for key in keys]
    entries = [np.uint64(rank + threads * place) << _KEY_BITS | keys[place] for place in places]
    is_open, is_last = [rank + threads * place < size for place in places], [False] * len(keys)
    while True:
        for slot in range(rank, len(table), threads):
            table[slot] = 0
        wait()
        for place in places:
            if is_open[place]:
                atomic.max(table, slots[place], entries[place], scope="block")
        wait()
        for place in places:
            if is_open[place]:
                latest = table[slots[place]]
                is_last[place] = bool(latest == entries[place])
                is_open[place] = bool(latest & _KEY_MASK != keys[place])
        if not vote(any(is_open)):
            return is_last
