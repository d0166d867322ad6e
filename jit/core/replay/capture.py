"""Notes launches and copies as they run."""

from __future__ import annotations

import functools
import math
import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, Self

import numpy as np

from bytewarp.runtime import DeviceArray, Launcher, Stream
from bytewarp.runtime.memory.allocation import Allocation, Borrowed, Memory
from bytewarp.tracer.reads import Guard

Bind = Callable[[Stream], Launcher]
Encode = Callable[[int], bytes]

capturing: ContextVar[Capture | None] = ContextVar("capturing", default=None)
"""While this is set, launches take the general path, which reports them to the capture."""

_TEMPORARY_ALIGNMENT = 256
_MAX_LAUNCHES = 1 << 14
_MAX_UPLOADED_BYTES = 1 << 20


class Diverged(Exception):
    """A replay found a flag set that was clear when it was recorded. It has written none of its arguments."""


class Pointer(NamedTuple):
    """Where an array's address lies in a launch's parameters."""

    offset: int
    array: DeviceArray
    written: bool
    encode: Encode | None = None
    """Gives the bytes that stand for an address, if they are not just that address: a tensor map, say."""


class Temporary(Memory):
    """Stands in a capture for an allocation that a launch wrote, and lets that be freed when it otherwise would."""

    def __init__(self, allocation: Allocation) -> None:
        super().__init__(allocation.owner_stream)
        self.allocation = weakref.ref(allocation)
        self.pointer = allocation.pointer
        self.nbytes = allocation.nbytes + -allocation.nbytes % _TEMPORARY_ALIGNMENT

    def _release(self) -> None:
        pass


class Capture:
    """Notes the launches of a `with` block. Aborting it changes nothing about how the block runs.

    It aborts when the arrays of those launches that bytewarp allocated add up to more than `max_bytes`. With
    `user_code`, the kernels call a user's function, so all their guards are kept.
    """

    def __init__(self, max_bytes: float = math.inf, user_code: bool = False) -> None:
        self.launches: list[tuple[Bind, bytes, Sequence[Pointer]]] = []
        self.guards: list[Guard] = []
        self.provisional = 0
        """How many launches come before the last check, which may find that they were made in vain."""
        self.abort_reason: str | None = None
        self.uploaded_bytes = 0
        self.peak_bytes = 0
        """The most that the temporaries took at one time."""
        self._spare_bytes, self._user_code = max_bytes, user_code
        self._memories: set[Memory] = set()
        self._temporaries: weakref.WeakKeyDictionary[Memory, Temporary] = weakref.WeakKeyDictionary()

    def __enter__(self) -> Self:
        self._token = capturing.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        capturing.reset(self._token)

    def exclude(self, arrays: Iterable[Any]) -> None:
        """Leave these arrays, which the caller holds anyway, out of `max_bytes`."""
        self._memories.update(array.memory for array in arrays if isinstance(array, DeviceArray))

    def abort(self, reason: str) -> None:
        self.abort_reason = self.abort_reason or reason
        self.launches.clear()
        self._memories.clear()
        capturing.set(None)

    def add_launch(self, bind: Bind, parameters: bytes, pointers: Sequence[Pointer], guards: Iterable[Guard]) -> None:
        """Note a launch, which `bind(stream)(parameters)` makes again."""
        for pointer in sorted(pointers, key=lambda it: not it.written):
            memory = pointer.array.memory
            if isinstance(memory, Allocation) and memory not in self._memories and memory not in self._temporaries:
                self._spare_bytes -= memory.nbytes
                if pointer.written:
                    self._temporaries[memory] = Temporary(memory)
                else:
                    self._memories.add(memory)
        self.peak_bytes = max(self.peak_bytes, sum(it.nbytes for it in self._temporaries.values()))
        self.launches.append((bind, parameters, [it._replace(array=self._stand_in(it.array)) for it in pointers]))
        # In the library's own kernels, the other guards watch only the library's globals.
        kept = [guard for guard in guards if self._user_code or guard.holder is os.environ]
        known = {(id(guard.holder), guard.kind, id(guard.key)) for guard in self.guards} if kept else ()
        self.guards += [guard for guard in kept if (id(guard.holder), guard.kind, id(guard.key)) not in known]
        if self._spare_bytes < 0 or len(self.launches) > _MAX_LAUNCHES:
            self.abort("the call is too large to record")

    def _stand_in(self, array: DeviceArray) -> DeviceArray:
        if array.memory not in self._temporaries:
            return array
        return DeviceArray(self._temporaries[array.memory], array.pointer, array.shape, array.strides, array.dtype)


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


def is_set(flag: DeviceArray) -> bool:
    """Wait for one bool on the device. If it is clear, a replay reads it too, and raises Diverged unless it is."""
    found = bool(flag.to_host())
    if found:
        abort_recording("its data is unusual")
    elif (capture := capturing.get()) is not None:

        def check(stream: Stream, parameters: bytes) -> None:
            (address,) = memoryview(parameters).cast("Q")
            if DeviceArray(Borrowed(None, stream), address, (), (), np.dtype(bool)).to_host(stream=stream):
                raise Diverged

        capture.provisional = len(capture.launches)
        capture.add_launch(lambda stream: functools.partial(check, stream), bytes(8), [Pointer(0, flag, False)], ())
    return found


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
        views = [DeviceArray(memory, address, *layout) for address, layout in pairs]
        views[0].copy_from((constants or views)[-1], stream=stream)

    pointers = [Pointer(8 * n, array, array is destination) for n, array in enumerate(arrays)]
    capture.add_launch(lambda stream: functools.partial(run, stream), bytes(8 * len(arrays)), pointers, ())
