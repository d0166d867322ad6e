"""A captured list of launches, made relocatable."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bytewarp.core.arguments.facts import VECTOR_BYTES
from bytewarp.core.replay.capture import Bind, Capture
from bytewarp.runtime import DeviceArray, Launcher, Stream, borrow
from bytewarp.runtime.memory.allocation import Allocation, Memory

Builder = Callable[[Sequence[Any]], Any]
"""Makes a call's result from the arrays of a replay."""

_ADDRESS = struct.Struct("=Q").pack
_TEMPORARY_ALIGNMENT = 256
_MAX_RELOCATED_LAUNCHES = 1024


class NotReplayable(Exception):
    """A call cannot be recorded or replayed. The message says why."""


class Recording:
    """The launches of one capture, for any arguments with the same layouts, alignments and overlaps.

    Its blocks are the arguments, the results and the temporaries. Each of `results` is a new dense array, given as the
    copies that held it in turn. A recording keeps only read-only tables alive, and threads may share it.
    """

    def __init__(self, capture: Capture, arguments: Sequence[Any], results: Sequence[Sequence[DeviceArray]]) -> None:
        if capture.abort_reason is not None:
            raise NotReplayable(capture.abort_reason)
        views = [borrow(argument) for argument in arguments]
        blocks = [*([view] for view in views), *results]
        self.guards, self.device = capture.guards, views[0].device
        self.new_arrays = [(copies[0].shape, copies[0].dtype) for copies in results]
        """The shape and dtype of each block that a replay must allocate."""
        self._spans = [(*view.byte_range, n, view.pointer) for n, copies in enumerate(blocks) for view in copies]
        self._extents = [(low - start, high - start) for low, high, _, start in self._spans[: len(views)]]
        self._placement = self._placement_of([view.pointer for view in views])
        self._tables: set[Memory] = set()
        self._launches, writes = self._relocatable(capture, len(blocks))
        written = {n for low, high, n, _ in self._spans for at in writes if low <= at < high}
        self.written = [n for n in sorted(written) if not blocks[n][0].readonly]
        self._launchers: dict[tuple[Stream, Bind], Launcher] = {}
        self._relocated: dict[tuple[Stream, tuple[int, ...]], list[tuple[Launcher, bytes]]] = {}

    def locate(self, array: DeviceArray) -> tuple[int, int] | None:
        """Return the block and the offset of an array of the captured call, if it lies in an argument or a result."""
        at = array.pointer
        return next(((block, at - start) for low, high, block, start in self._spans if low <= at < high), None)

    def _relocatable(self, capture: Capture, last_block: int) -> tuple[list[Any], set[int]]:
        """Return the launches, with a block and an offset for each pointer, and the addresses of the written arrays."""
        starts: dict[Memory, int] = {}
        launches, writes, size = {}, set(), 0
        for bind, parameters, pointers in {id(launch): launch for launch in capture.launches}.values():
            relocations = []
            for offset, array, written, encode in sorted(pointers, key=lambda pointer: not pointer.written):
                place, memory = self.locate(array), array.memory
                if array.device is not self.device:
                    raise NotReplayable("its arrays are copied to another device")
                if not array.size:
                    continue
                if place is None and memory not in starts:
                    if array.readonly:
                        self._tables.add(memory)
                        continue
                    if not written or not isinstance(memory, Allocation):
                        raise NotReplayable("a kernel uses memory from elsewhere")
                    starts[memory] = memory.pointer - size
                    size += memory.nbytes + -memory.nbytes % _TEMPORARY_ALIGNMENT
                block, distance = place or (last_block, array.pointer - starts[memory])
                relocations.append((offset, block, distance, encode or _ADDRESS))
                writes |= {array.pointer} if written else set()
            launches[id(pointers)] = bind, parameters, relocations
        self.new_arrays += [((size,), np.dtype(np.uint8))] if size else []
        return [launches[id(pointers)] for _, _, pointers in capture.launches], writes

    def _placement_of(self, addresses: Sequence[int]) -> list[int | None]:
        spans = [(at, at + low, at + high) for at, (low, high) in zip(addresses, self._extents, strict=True)]
        pairs = itertools.combinations(spans, 2)
        distances = [b - a if low < end and start < high else None for (a, low, high), (b, start, end) in pairs]
        return [*distances, *(address % VECTOR_BYTES for address in addresses)]

    def accepts(self, addresses: Sequence[int]) -> bool:
        """Return whether arguments at these addresses are aligned, and overlap, as the captured ones did."""
        return self._placement_of(addresses) == self._placement

    def run(self, stream: Stream, addresses: tuple[int, ...], build: Builder, arrays: Sequence[Any]) -> Any:
        """Queue the launches on the blocks `arrays`, for which the stream is ready, and return the call's result."""
        for launch, parameters in self._relocated.get((stream, addresses)) or self._relocate(stream, addresses):
            launch(parameters)
        return build(arrays)

    def _relocate(self, stream: Stream, addresses: tuple[int, ...]) -> list[tuple[Launcher, bytes]]:
        if len(self._relocated) * len(self._launches) >= _MAX_RELOCATED_LAUNCHES:
            self._relocated = {}
            self._launchers = {key: launcher for key, launcher in self._launchers.copy().items() if key[0] is stream}
        for table in self._tables:
            table.use(stream, named=True)
        launches, launchers = [], self._launchers
        for bind, parameters, relocations in self._launches:
            buffer = bytearray(parameters)
            for offset, block, distance, encode in relocations:
                encoded = encode(addresses[block] + distance)
                buffer[offset : offset + len(encoded)] = encoded
            launcher = launchers.get((stream, bind)) or launchers.setdefault((stream, bind), bind(stream))
            launches.append((launcher, bytes(buffer)))
        self._relocated[stream, addresses] = launches
        return launches
