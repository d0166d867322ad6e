"""Remembers the accesses to each word of memory that a later one could still race with."""

from __future__ import annotations

from collections.abc import Iterable

from bytewarp.lowering.sanitizer.clocks import ThreadState

PLAIN, ATOMIC_IN_BLOCK, ATOMIC = range(3)

Record = tuple[ThreadState, int, int, int, int]
"""Who made an access, at what time and site, to which bytes of the word, and how atomic it was."""


class Fault(Exception):
    """A thread's fault at a site, and the other thread that has a part in it."""

    def __init__(self, site: int, thread: ThreadState, other_site: int = -1, other: ThreadState | None = None) -> None:
        self.site, self.thread, self.other_site, self.other = site, thread, other_site, other


class _Word:
    __slots__ = ("narrow", "peeks", "reads", "updates", "writes", "written")

    def __init__(self) -> None:
        self.writes: list[Record] = []
        self.reads: dict[tuple[ThreadState, int, int], Record] = {}
        self.updates: dict[tuple[ThreadState, int, int], Record] = {}
        self.peeks: dict[tuple[ThreadState, int, int], Record] = {}
        """The atomic writes and the atomic reads, which are kept apart since they seldom need comparing."""
        self.narrow = False
        """Some access was atomic only within its block."""
        self.written = 0


class Shadow:
    def __init__(self) -> None:
        self._words: dict[int, _Word] = {}

    def access(self, thread: ThreadState, site: int, address: int, size: int, writes: bool, kind: int) -> bool:
        """Note an access, and raise `Fault` if it races. Say whether all its bytes had been written."""
        words, defined = self._words, True
        rest, index = ((1 << size) - 1) << (address & 3), address >> 2
        while rest:
            mask = rest & 15
            if (word := words.get(index)) is None:
                word = words[index] = _Word()
            record = thread, thread.time, site, mask, kind
            defined &= word.written & mask == mask
            word.narrow |= kind == ATOMIC_IN_BLOCK
            _compare(record, word.writes)
            if kind == PLAIN or word.narrow:
                if word.updates:
                    _compare(record, word.updates.values())
                if word.peeks and writes:
                    _compare(record, word.peeks.values())
            if not writes:
                (word.reads if kind == PLAIN else word.peeks)[thread, mask, kind] = record
            else:
                _compare(record, word.reads.values())
                word.written |= mask
                if kind != PLAIN:
                    word.updates[thread, mask, kind] = record
                else:
                    # All that it covers came before it, so whatever races with those races with this too.
                    word.writes = [record, *[old for old in word.writes if old[3] & ~mask]]
                    if mask == 15:
                        word.reads, word.updates, word.peeks = {}, {}, {}
            rest, index = rest >> 4, index + 1
        return defined


def _compare(record: Record, earlier: Iterable[Record]) -> None:
    thread, _, site, mask, kind = record
    for other, time, other_site, other_mask, other_kind in earlier:
        if other is thread or not mask & other_mask:
            continue
        times = thread.known.get(other.block)
        if times is not None and times[other.rank] >= time:
            continue
        if min(kind, other_kind) < (ATOMIC_IN_BLOCK if other.block is thread.block else ATOMIC):
            raise Fault(site, thread, other_site, other)
