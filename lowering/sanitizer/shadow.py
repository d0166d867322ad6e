"""Remembers the accesses to memory that a later one could still race with.

Ordinary accesses and `cp.async` are kept by word. TMA and `wgmma`, which make up the *async proxy*, touch thousands of
bytes at once, and are kept by 16-byte chunk.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from bytewarp.lowering.sanitizer.clocks import Completion, ThreadState
from bytewarp.lowering.sanitizer.problems import AccessProblem, Fault

PLAIN, ATOMIC_IN_BLOCK, ATOMIC = range(3)
CHUNK_BITS = 4
_CHUNK_WORDS = 4
_WHOLE_WORD = 15

Record = tuple[ThreadState, int, int, int, int, Completion | None]
"""Who made an access, at what time and site, to which bytes of the word, how atomic it was, and when a copy ends."""
_Records = dict[tuple[ThreadState, int, int, Completion | None], Record]


class BulkAccess(NamedTuple):
    """An access by the async proxy."""

    thread: ThreadState
    site: int
    writes: bool
    done: Completion
    kind: int = PLAIN


class _Word:
    __slots__ = ("narrow", "peeks", "reads", "updates", "writes", "written")

    def __init__(self) -> None:
        self.writes: list[Record] = []
        self.reads: _Records = {}
        self.updates: _Records = {}
        self.peeks: _Records = {}
        """The atomic writes and the atomic reads, which are kept apart since they seldom need comparing."""
        self.narrow = False
        """Some access was atomic only within its block."""
        self.written = 0


class _History:
    """The bulk accesses to a chunk. It never changes, and chunks share one, so that it is compared once for all."""

    __slots__ = ("accesses",)

    def __init__(self, accesses: list[BulkAccess]) -> None:
        self.accesses = accesses

    def compare(self, thread: ThreadState, site: int, writes: bool, kind: int) -> None:
        for old in self.accesses:
            if (writes or old.writes) and min(kind, old.kind) < ATOMIC and not old.done.precedes(thread):
                raise Fault(AccessProblem.IN_FLIGHT, site, thread, old.site, old.thread)

    def then(self, access: BulkAccess) -> _History:
        """A write covers all before it. Any other access covers its like, as a thread's groups end in order."""
        self.compare(access.thread, access.site, access.writes, access.kind)
        if access.writes and access.kind == PLAIN:
            return _History([access])
        return _History([old for old in self.accesses if old[:3] != access[:3]] + [access])


_NO_HISTORY = _History([])


class Shadow:
    def __init__(self, is_shared: bool) -> None:
        self._is_shared = is_shared
        self._words: dict[int, _Word] = {}
        self._chunks_with_words: set[int] = set()
        self._histories: dict[int, _History] = {}

    def access(
        self,
        thread: ThreadState,
        site: int,
        address: int,
        size: int,
        writes: bool,
        kind: int,
        done: Completion | None = None,
    ) -> bool:
        """Note an access, and raise `Fault` if it races. Say whether all its bytes had been written."""
        words, histories, defined, compared = self._words, self._histories, True, None
        rest, index = ((1 << size) - 1) << (address & 3), address >> 2
        while rest:
            mask = rest & _WHOLE_WORD
            if (word := words.get(index)) is None:
                word = words[index] = _Word()
                self._chunks_with_words.add(index // _CHUNK_WORDS)
            if (history := histories.get(index // _CHUNK_WORDS)) is None:
                defined &= word.written & mask == mask
            elif history is not compared:
                history.compare(thread, site, writes, kind)
                compared = history
            record = thread, thread.time, site, mask, kind, done
            word.narrow |= kind == ATOMIC_IN_BLOCK
            _compare(record, word.writes)
            if kind == PLAIN or word.narrow:
                if word.updates:
                    _compare(record, word.updates.values())
                if word.peeks and writes:
                    _compare(record, word.peeks.values())
            if not writes:
                (word.reads if kind == PLAIN else word.peeks)[thread, mask, kind, done] = record
            else:
                _compare(record, word.reads.values())
                word.written |= mask
                if kind != PLAIN:
                    word.updates[thread, mask, kind, done] = record
                else:
                    # All that it covers came before it, so whatever races with those races with this too.
                    word.writes = [record, *[old for old in word.writes if old[3] & ~mask]]
                    if mask == _WHOLE_WORD:
                        word.reads, word.updates, word.peeks = {}, {}, {}
            rest, index = rest >> 4, index + 1
        return defined

    def bulk_access(self, access: BulkAccess, chunks: Sequence[int]) -> bool:
        """Do as `access` does, for some chunks."""
        before = list(map(self._histories.get, chunks))
        after = {old: (old or _NO_HISTORY).then(access) for old in dict.fromkeys(before)}
        touched = sorted(self._chunks_with_words.intersection(chunks))
        indices = [index for chunk in touched for index in _word_indices(chunk) if index in self._words]
        self._compare_words(access, [self._words[index] for index in indices])
        if access.writes and access.kind == PLAIN:
            self._chunks_with_words.difference_update(touched)
            for index in indices:
                del self._words[index]
        fresh = (chunk for chunk, old in zip(chunks, before, strict=True) if old is None)
        defined = None not in after or all(map(self._is_written, fresh))
        self._histories.update(zip(chunks, map(after.__getitem__, before), strict=True))
        return defined

    def _is_written(self, chunk: int) -> bool:
        return all((word := self._words.get(it)) and word.written == _WHOLE_WORD for it in _word_indices(chunk))

    def _compare_words(self, access: BulkAccess, words: list[_Word]) -> None:
        thread = access.thread
        record = thread, thread.time, access.site, _WHOLE_WORD, access.kind, None
        writes = dict.fromkeys(old for word in words for old in (*word.writes, *word.updates.values()))
        _compare(record, writes)
        if access.writes:
            _compare(
                record, dict.fromkeys(old for word in words for old in (*word.reads.values(), *word.peeks.values()))
            )
        for other, time, site, _, _, done in writes if self._is_shared else ():
            if not any(thread.knows_across_proxies(*it) for it in (done.witnesses() if done else [(other, time)])):
                raise Fault(AccessProblem.UNFENCED, access.site, thread, site, other)

    def unawaited(self) -> Iterable[BulkAccess]:
        """Yield the bulk accesses for which no thread has waited."""
        histories = dict.fromkeys(self._histories.values())
        return (access for history in histories for access in history.accesses if not access.done.seen)


def _word_indices(chunk: int) -> range:
    return range(chunk * _CHUNK_WORDS, (chunk + 1) * _CHUNK_WORDS)


def _compare(record: Record, earlier: Iterable[Record]) -> None:
    thread, _, site, mask, kind, _ = record
    for other, time, other_site, other_mask, other_kind, done in earlier:
        if not mask & other_mask:
            continue
        if done is not None:
            if not done.precedes(thread):
                raise Fault(AccessProblem.IN_FLIGHT, site, thread, other_site, other)
        elif other is not thread and not thread.knows(other, time):
            if min(kind, other_kind) < (ATOMIC_IN_BLOCK if other.block is thread.block else ATOMIC):
                raise Fault(AccessProblem.RACE, site, thread, other_site, other)
