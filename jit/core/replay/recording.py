"""A captured list of launches, made relocatable."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bytewarp.core.arguments.facts import VECTOR_BYTES
from bytewarp.core.replay.capture import Bind, Capture, Temporary
from bytewarp.runtime import DeviceArray, Launcher, Stream, borrow
from bytewarp.runtime.memory.allocation import Memory

Builder = Callable[[Sequence[Any]], Any]
"""Makes a call's result from the arrays of a replay."""

_ADDRESS = struct.Struct("=Q").pack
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
        early = {it.array.pointer for *_, some in capture.launches[: capture.provisional] for it in some if it.written}
        if any(low <= at < high for low, high, *_ in self._spans[: len(views)] for at in early):
            raise NotReplayable("it checks its data after it has written an argument")
        starts = _lay_out(self._lifetimes(capture))
        self.scratch_bytes = max((start + temporary.nbytes for temporary, start in starts.items()), default=0)
        self.new_arrays += [((self.scratch_bytes,), np.dtype(np.uint8))] if self.scratch_bytes else []
        self._launches, writes = self._relocatable(capture, starts, len(blocks))
        written = {n for low, high, n, _ in self._spans for at in writes if low <= at < high}
        self.written = [n for n in sorted(written) if not blocks[n][0].readonly]
        self._launchers: dict[tuple[Stream, Bind], Launcher] = {}
        self._relocated: dict[tuple[Stream, tuple[int, ...]], list[tuple[Launcher, bytes]]] = {}

    def locate(self, array: DeviceArray) -> tuple[int, int] | None:
        """Return the block and the offset of an array of the captured call, if it lies in an argument or a result."""
        at, memory = array.pointer, array.memory
        if isinstance(memory, Temporary) and memory.allocation() is None:
            return None  # A result may have been given its address since.
        return next(((block, at - start) for low, high, block, start in self._spans if low <= at < high), None)

    def _lifetimes(self, capture: Capture) -> dict[Temporary, range]:
        """Return the launches from each temporary's first use to its last, in the order of the first."""
        lifetimes: dict[Temporary, range] = {}
        for number, (_, _, pointers) in enumerate(capture.launches):
            for array in (pointer.array for pointer in pointers):
                if isinstance(memory := array.memory, Temporary) and array.size:
                    if memory in lifetimes:
                        lifetimes[memory] = range(lifetimes[memory].start, number + 1)
                    elif self.locate(array) is None:
                        lifetimes[memory] = range(number, number + 1)
        return lifetimes

    def _relocatable(self, capture: Capture, starts: dict[Temporary, int], scratch: int) -> tuple[list[Any], set[int]]:
        """Return the launches, with a block and an offset for each pointer, and the addresses of the written arrays."""
        launches, writes = {}, set()
        for bind, parameters, pointers in {id(launch): launch for launch in capture.launches}.values():
            relocations = []
            for offset, array, written, encode in pointers:
                place, memory = self.locate(array), array.memory
                if array.device is not self.device:
                    raise NotReplayable("its arrays are copied to another device")
                if not array.size:
                    continue
                if place is not None:
                    writes |= {array.pointer} if written else set()
                elif isinstance(memory, Temporary):
                    place = scratch, starts[memory] + array.pointer - memory.pointer
                elif array.readonly:
                    self._tables.add(memory)
                    continue
                else:
                    raise NotReplayable("a kernel uses memory from elsewhere")
                relocations.append((offset, *place, encode or _ADDRESS))
            launches[id(pointers)] = bind, parameters, relocations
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


def _lay_out(lifetimes: dict[Temporary, range]) -> dict[Temporary, int]:
    """Place the temporaries in one block, the largest first. Those that are never in use together may share bytes."""
    conflicts: dict[Temporary, list[Temporary]] = {temporary: [] for temporary in lifetimes}
    live: list[Temporary] = []
    for temporary, lifetime in lifetimes.items():
        live = [other for other in live if lifetime.start in lifetimes[other]]
        for other in live:
            conflicts[other].append(temporary)
        conflicts[temporary] += live
        live.append(temporary)
    starts: dict[Temporary, int] = {}
    for temporary in sorted(lifetimes, key=lambda it: -it.nbytes):
        start = 0
        for low, size in sorted((starts[other], other.nbytes) for other in conflicts[temporary] if other in starts):
            if low < start + temporary.nbytes:
                start = max(start, low + size)
        starts[temporary] = start
    return starts
