"""Record and replay: the launches that some host code made, as a list that runs again on other arrays.

A `Capture` notes each launch as it runs. A `Recording` holds those launches with every address as an offset into a
block: an argument, a result, or one block of temporaries. A `ReplayCache` keeps one function's recordings.
"""

from __future__ import annotations

import functools
import itertools
import os
import struct
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, Self

import numpy as np

from bytewarp import runtime
from bytewarp.core import reports
from bytewarp.core.arguments.facts import VECTOR_BYTES
from bytewarp.errors import LaunchError
from bytewarp.runtime import DeviceArray, Launcher, Stream, adapter_for, autograd, chosen_stream
from bytewarp.runtime.memory.allocation import Allocation, Borrowed, Memory
from bytewarp.tracer.reads import Guard
from bytewarp.tracer.values.abstract import constant_key

Bind = Callable[[Stream], Launcher]
Encode = Callable[[int], bytes]

capturing: ContextVar[Capture | None] = ContextVar("capturing", default=None)
"""While this is set, launches take the general path, which reports them to the capture."""

IMMUTABLE = frozenset(
    {bool, int, float, complex, str, bytes, range, type, type(None), type(...), np.ufunc, np.finfo, np.iinfo}
    | {np.dtype(code).type for code in "?bBhHiIlLqQefdFD"}
    | {type(np.dtype(code)) for code in np.typecodes["All"]}
)
"""The types of the values, other than arrays and tuples, on which a recording may depend."""

_ADDRESS = struct.Struct("=Q").pack
_BYTE = np.dtype(np.uint8)
_TEMPORARY_ALIGNMENT = 256
_MAX_LAUNCHES = 1 << 14
_MAX_UPLOADED_BYTES = 1 << 20
_MAX_RELOCATED_LAUNCHES = 1024
_MAX_KEYS = 256
_MAX_RECORDINGS_PER_KEY = 8


class NotReplayable(Exception):
    """A call cannot be recorded or replayed. The message says why."""


class Pointer(NamedTuple):
    """Where an array's address lies in a launch's parameters."""

    offset: int
    array: DeviceArray
    written: bool
    encode: Encode | None = None
    """Gives the bytes that stand for an address, if they are not just that address: a tensor map, say."""


class Capture:
    """Notes the launches of a `with` block. Aborting it changes nothing about how the block runs.

    It keeps every array of those launches alive, and aborts when the ones that bytewarp allocated exceed `max_bytes`.
    """

    def __init__(self, max_bytes: int) -> None:
        self.launches: list[tuple[Bind, bytes, Sequence[Pointer]]] = []
        self.guards: list[Guard] = []
        self.abort_reason: str | None = None
        self.uploaded_bytes = 0
        self._spare_bytes = max_bytes
        self._memories: set[Memory] = set()

    def __enter__(self) -> Self:
        self._token = capturing.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        capturing.reset(self._token)

    def exclude(self, arrays: Iterable[DeviceArray]) -> None:
        """Leave these arrays, which the caller holds anyway, out of `max_bytes`."""
        self._memories.update(array.memory for array in arrays)

    def abort(self, reason: str) -> None:
        self.abort_reason = self.abort_reason or reason
        self.launches.clear()
        self._memories.clear()
        capturing.set(None)

    def add_launch(self, bind: Bind, parameters: bytes, pointers: Sequence[Pointer], guards: Iterable[Guard]) -> None:
        """Note a launch, which `bind(stream)(parameters)` makes again."""
        self.launches.append((bind, parameters, pointers))
        # Only the library's kernels are captured, and their other guards watch the library's own globals.
        self.guards += [guard for guard in guards if guard.holder is os.environ and guard not in self.guards]
        for memory in {pointer.array.memory for pointer in pointers} - self._memories:
            self._memories.add(memory)
            self._spare_bytes -= memory.nbytes if isinstance(memory, Allocation) else 0
        if self._spare_bytes < 0 or len(self.launches) > _MAX_LAUNCHES:
            self.abort("the call is too large to record")


def abort_recording(reason: str) -> None:
    """Abort the current capture, if there is one."""
    if (capture := capturing.get()) is not None:
        capture.abort(reason)


def repeat(work: Callable[[], object], count: int) -> None:
    """Call `work`, which always makes the same launches, `count` times. A capture slows only the first."""
    if (capture := capturing.get()) is not None:
        start = len(capture.launches)
        work()
        count, launches = count - 1, capture.launches[start:]
        if len(capture.launches) + len(launches) * count > _MAX_LAUNCHES:
            capture.abort("the call is too large to record")
        else:
            capture.launches += launches * count
    token = capturing.set(None)
    try:
        for _ in range(count):
            work()
    finally:
        capturing.reset(token)


def copy(destination: DeviceArray, source: DeviceArray | np.ndarray[Any, Any], stream: Stream | None = None) -> None:
    """Do `destination.copy_from(source)` as a launch that a capture sees. A host array's elements become constants."""
    destination.copy_from(source, stream=stream)
    if (capture := capturing.get()) is None:
        return
    arrays, constants = [destination], []
    if isinstance(source, DeviceArray):
        arrays.append(source)
    else:
        capture.uploaded_bytes += source.nbytes
        if capture.uploaded_bytes > _MAX_UPLOADED_BYTES:
            return capture.abort("the host makes large arrays")
        constants.append(source.copy())
    layouts = [(array.shape, array.strides, array.dtype) for array in arrays]

    def run(stream: Stream, parameters: bytes) -> None:
        memory, pairs = Borrowed(None, stream), zip(memoryview(parameters).cast("Q"), layouts, strict=True)
        first, second = *(DeviceArray(memory, address, *layout) for address, layout in pairs), *constants
        first.copy_from(second, stream=stream)

    pointers = [Pointer(8 * n, array, array is destination) for n, array in enumerate(arrays)]
    capture.add_launch(lambda stream: functools.partial(run, stream), bytes(8 * len(arrays)), pointers, ())


def new_like(like: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    """Return a new array of the same library as `like` and on its device, or ours if that library's are immutable."""
    if isinstance(like, DeviceArray):
        return DeviceArray.allocate(shape, dtype, like.stream)
    adapter = adapter_for(like.__class__)
    array = None if adapter is None else adapter.empty_like(like, shape, dtype)
    return new_like(runtime.borrow(like), shape, dtype) if array is None else array


def identify_call(values: Iterable[Any]) -> tuple[Hashable, list[Any], list[int]]:
    """Return a call's key, its arrays and their addresses. Calls with one key differ only in those addresses."""
    key: list[Hashable] = []
    arrays, addresses = [], []
    for value in values:
        kind: type = type(value)
        if kind is DeviceArray:
            address, part = value.pointer, (value.shape, value.strides, value.dtype, value.readonly, value.device)
        elif kind is int or kind is str or value is None:
            key.append(value)
            continue
        elif (identify := _identifier(kind)) is not None:
            address, part = identify(value)
        elif _is_immutable(value):
            key.append(constant_key(value))
            continue
        else:
            raise NotReplayable(f"an argument is a {kind.__name__}, not a device array or an immutable value")
        key.append((kind, part))
        arrays.append(value)
        addresses.append(address)
    return tuple(key), arrays, addresses


def _is_immutable(value: Any) -> bool:
    return all(map(_is_immutable, value)) if type(value) is tuple else type(value) in IMMUTABLE


@functools.lru_cache(maxsize=256)
def _identifier(kind: type) -> Callable[[Any], tuple[int, Any]] | None:
    """Return the function that gives the address and the layout of an array of this class, if it is one."""

    def through_a_view(value: Any) -> tuple[int, Any]:
        key, _, (address,) = identify_call([DeviceArray.of(runtime.borrow(value))])
        return address, key

    if (adapter := adapter_for(kind)) is not None and adapter.key:
        return adapter.identify if adapter.is_plain(kind) else None
    is_array = hasattr(kind, "__dlpack__") or hasattr(kind, "__cuda_array_interface__")
    return through_a_view if is_array and not issubclass(kind, type) else None


class Recording:
    """The launches of one capture, for any arguments with the same layouts, alignments and overlaps.

    It keeps only read-only tables alive, and threads may share it. `results` has the new arrays that outlive the call.
    Each is a list of the dense arrays that held it in turn, of which a replay needs one. They, and the temporaries,
    are made by the library of `arguments[like]`.
    """

    def __init__(
        self, capture: Capture, arguments: Sequence[Any], results: Sequence[Sequence[DeviceArray]] = (), like: int = 0
    ) -> None:
        if capture.abort_reason is not None:
            raise NotReplayable(capture.abort_reason)
        views = [runtime.borrow(argument) for argument in arguments]
        self.guards, self._like, self._device = capture.guards, like, views[0].device
        self._extents = [(view.byte_range[0] - view.pointer, view.byte_range[1] - view.pointer) for view in views]
        self._placement = self._placement_of([view.pointer for view in views])
        self._new = [(copies[0].shape, copies[0].dtype) for copies in results]
        blocks = [*([view] for view in views), *results]
        self._spans = [(*view.byte_range, n, view.pointer) for n, copies in enumerate(blocks) for view in copies]
        self._tables: list[Memory] = []
        self._launches, written, temporary_bytes = self._relocatable(capture, len(blocks))
        self._new += [((temporary_bytes,), _BYTE)] if temporary_bytes else []
        self.written = [n for n, copies in enumerate(blocks) if n in written and not copies[0].readonly]
        """The numbers of the arguments and results that the launches write."""
        self._adapters = [a for a in {adapter_for(type(argument)) for argument in arguments} if a is not None]
        others = {type(argument) for argument in arguments} - {DeviceArray}
        self._is_plain = not others or (len(self._adapters) == 1 and all(map(self._adapters[0].is_plain, others)))
        self._default_stream = runtime.default_stream(self._device)
        self._launchers: dict[Stream, dict[Bind, Launcher]] = {}
        self._relocated: dict[tuple[Any, ...], list[tuple[Launcher, bytes]]] = {}

    def locate(self, array: DeviceArray) -> tuple[int, int] | None:
        """Return the block and the offset of an array of the captured call, if it lies in an argument or a result."""
        address = array.pointer
        return next(
            ((block, address - start) for low, high, block, start in self._spans if low <= address < high), None
        )

    def _relocatable(self, capture: Capture, last_block: int) -> tuple[list[Any], set[int], int]:
        """Return the launches with a block and an offset for each pointer, the written blocks, and the last's size."""
        starts: dict[Memory, int] = {}
        launches, written, size = {}, set(), 0
        for bind, parameters, pointers in {id(launch): launch for launch in capture.launches}.values():
            relocations = []
            for offset, array, writes, encode in sorted(pointers, key=lambda pointer: not pointer.written):
                if array.device is not self._device:
                    raise NotReplayable("its arrays are copied to another device")
                place, memory = self.locate(array), array.memory
                if not array.size or (place is None and array.readonly and memory not in starts):
                    self._tables += [memory] if array.size else []
                    continue
                if place is None and memory not in starts:
                    if not writes or not isinstance(memory, Allocation):
                        raise NotReplayable("a kernel uses memory from elsewhere")
                    starts[memory] = memory.pointer - size
                    size += -(-memory.nbytes // _TEMPORARY_ALIGNMENT) * _TEMPORARY_ALIGNMENT
                block, distance = place or (last_block, array.pointer - starts[memory])
                relocations.append((offset, block, distance, encode or _ADDRESS))
                if writes:  # Arguments that overlap are written together.
                    written |= {n for low, high, n, _ in self._spans if low <= array.pointer < high} | {block}
            launches[id(pointers)] = bind, parameters, relocations
        return [launches[id(pointers)] for _, _, pointers in capture.launches], written, size

    def _placement_of(self, addresses: Sequence[int]) -> list[int | None]:
        """Return all that the launches assume about the arguments' addresses: alignments, and distances in overlaps."""
        spans = [(at, at + low, at + high) for at, (low, high) in zip(addresses, self._extents, strict=False)]
        pairs = itertools.combinations(spans, 2)
        distances = [b - a if low < end and start < high else None for (a, low, high), (b, start, end) in pairs]
        return [*distances, *(address % VECTOR_BYTES for address, _, _ in spans)]

    def replay(self, name: str, arguments: list[Any], addresses: list[int]) -> list[Any] | None:
        """Queue the launches, and return the arguments and then the results; or return None, having done nothing."""
        for guard in self.guards:
            if not guard.holds():
                return None
        device, arrays, call = self._device, arguments, None
        if device is runtime.cpu_device and runtime.current_device() is not device:
            return None
        if self._new:
            try:
                new = [new_like(arguments[self._like], *layout) for layout in self._new]
            except (MemoryError, RuntimeError, LaunchError):  # The function itself needs fewer temporaries at once.
                return None
            arrays, addresses = arguments + new, addresses + identify_call(new)[2]
        stream = (self._adapters and self._adapters[0].current_stream(device)) or self._default_stream
        ordered = self._is_plain and chosen_stream.get() is None
        for array in arrays:
            if type(array) is DeviceArray and array.memory.synced_stream is not stream:
                ordered = False
        if not ordered:
            call = runtime.Call({f"array {n}": array for n, array in enumerate(arrays)}, name=name)
            stream = call.stream
        launches = self._relocated.get((stream, *addresses)) or self._relocate(stream, addresses)
        if launches is None or stream.recorded is not None:
            return None
        reports.raise_pending(stream)
        if call is None:
            autograd.record(name, arrays, [arrays[n] for n in self.written], stream)
        else:
            call.begin([f"array {n}" for n in self.written])
        for run, parameters in launches:
            run(parameters)
        if call is not None:
            call.finish()
        return arrays

    def _relocate(self, stream: Stream, addresses: list[int]) -> list[tuple[Launcher, bytes]] | None:
        """Return the launches for these blocks, ready to run on a stream, or None if the blocks lie differently."""
        if stream.recorded is not None or self._placement_of(addresses) != self._placement:
            return None
        if (launchers := self._launchers.get(stream)) is None:
            launchers = {bind: bind(stream) for bind in {bind for bind, _, _ in self._launches}}
            self._launchers = {stream: launchers}
            for table in self._tables:
                table.use(stream, named=True)
        launches = []
        for bind, parameters, relocations in self._launches:
            buffer = bytearray(parameters)
            for offset, block, distance, encode in relocations:
                encoded = encode(addresses[block] + distance)
                buffer[offset : offset + len(encoded)] = encoded
            launches.append((launchers[bind], bytes(buffer)))
        if len(self._relocated) * len(launches) >= _MAX_RELOCATED_LAUNCHES:
            self._relocated.clear()
        self._relocated[stream, *addresses] = launches
        return launches


class ReplayCache:
    """The recordings of one function, by the key from `identify_call`. Each has a note from whoever made it."""

    def __init__(self) -> None:
        self.recordings: dict[Hashable, list[tuple[Recording, Any]]] = {}
        self._call_counts: dict[Hashable, int] = {}

    def should_record(self, key: Hashable) -> bool:
        """Count a call that was not replayed. The second is recorded, and after failures ever fewer are."""
        if len(self._call_counts) >= _MAX_KEYS:
            self._call_counts.clear()
        count = self._call_counts[key] = self._call_counts.get(key, 0) + 1
        return count > 1 and count.bit_count() == 1

    def add(self, key: Hashable, recording: Recording, note: Any = None) -> None:
        kept = dict(list(self.recordings.items())[-_MAX_KEYS:])
        kept[key] = [(recording, note), *kept.pop(key, ())][:_MAX_RECORDINGS_PER_KEY]
        self.recordings = kept
