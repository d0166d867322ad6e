"""Writes to small arrays that a join has copied.

After `v = w if c else u`, the registers of `v` are a copy of those of `w` or of `u`: its twins. Code often writes `v`
and never reads its twins again. So the write is allowed, and it is reading a twin afterwards that is an error.
"""

from __future__ import annotations

from collections.abc import Collection

from bytewarp.errors import Location
from bytewarp.tracer.values.abstract import Conflict, Entry, Heap, Registers

_WRITTEN = frozenset({"written"})
"""A label that tells the caller, which may hold twins that the function cannot see."""


def write(heap: Heap, key: int, content: Registers, location: Location | None) -> None:
    """Give an array new elements."""
    labels = heap[key].ambiguous
    if labels:
        _invalidate_twins(heap, heap[key], {key}, location)
    heap[key] = Entry(content, labels and labels | _WRITTEN)


def pair(heap: Heap, first: int, second: int, location: Location | None) -> None:
    """Make twins of two arrays that NumPy may or may not hold in the same memory."""
    labels = heap[first].ambiguous | {location}
    heap[first], heap[second] = Entry(heap[first].content, labels), Entry(heap[second].content, labels - _WRITTEN)


def unwritten(heap: Heap) -> Heap:
    """Return the heap with which a called function starts."""
    return {key: Entry(content, labels - _WRITTEN) for key, (content, labels) in heap.items()}


def update_after_call(heap: Heap, returned: Heap, location: Location | None) -> None:
    """Take over the objects as a called function has left them."""
    for key, entry in returned.items():
        if entry.ambiguous >= _WRITTEN:
            _invalidate_twins(heap, entry, returned, location)
        heap[key] = Entry(entry.content, entry.ambiguous | heap.get(key, entry).ambiguous & _WRITTEN)


def _invalidate_twins(heap: Heap, written: Entry, spared: Collection[int], location: Location | None) -> None:
    stale = Conflict([("changed through another name", location), ("unchanged", None)])
    for key, (content, labels) in heap.items():
        if isinstance(content, Registers) and key not in spared and (labels & written.ambiguous) - _WRITTEN:
            heap[key] = Entry(Registers([stale] * len(content.items)), labels)
