"""Copies between a GPU and ordinary, pageable host memory, at the speed of the link.

The link reaches only pinned memory. The driver stages other memory on the calling thread, and one core copies far more
slowly than the link, so a large copy is cut into pieces that a few threads stage at once.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import threading
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from bytewarp.runtime.devices.cpu import cpu_device
from bytewarp.runtime.devices.driver import DriverError, cuda
from bytewarp.runtime.devices.gpu import Gpu
from bytewarp.runtime.memory import layout
from bytewarp.runtime.memory.allocation import PinnedBuffer
from bytewarp.runtime.streams.stream import Stream

if TYPE_CHECKING:
    from concurrent.futures import Executor, Future

T = TypeVar("T")

_PIECE_BYTES = 4 << 20
"""With smaller pieces, the threads spend their time passing the GIL around."""
_MIN_STAGED_BYTES = 16 << 20
_THREADS = min(8, cpu_device.multiprocessors)


class _Buffer:
    """Pinned memory for one piece, and the stream that carries it over the link."""

    def __init__(self, device: Gpu) -> None:
        self._bytes = np.asarray(PinnedBuffer(device, _PIECE_BYTES))
        self.address = layout.address_of(self._bytes)
        self.stream = Stream(device)


_idle_buffers: defaultdict[Gpu, deque[list[_Buffer]]] = defaultdict(deque)
"""At most one pair for each staging thread, which copies one buffer while the other crosses the link."""


@functools.cache
def _executor() -> Executor:
    from concurrent.futures import ThreadPoolExecutor  # Slow to import, and refuses once Python is exiting.

    return ThreadPoolExecutor(_THREADS, "bytewarp-copy")


class Transfer(NamedTuple):
    """A copy of contiguous bytes between the host's `address` and the device's `pointer`."""

    address: int
    pointer: int
    nbytes: int
    to_device: bool
    owners: object
    """Keeps both ends alive while any thread has the transfer, even if the caller is interrupted."""

    def run(self, stream: Stream) -> None:
        """Copy in the order of `stream`. On return, pageable memory has been read or written."""
        device, end = stream.device, self.address + self.nbytes
        start = 0
        if self.nbytes >= _MIN_STAGED_BYTES and isinstance(device, Gpu) and device.map_host(self.address, end) is None:
            # The staging threads serve every stream, so they must never wait for one's kernels.
            device.wait_stream(stream.handle)
            starts = deque(range(0, self.nbytes, _PIECE_BYTES))
            self._stage_on_threads(device, starts)
            if not starts:
                return
            start = starts[0]  # No thread could start, as while Python exits, or none could get pinned memory.
        device.copy(*self._ends(start, self.address + start), self.nbytes - start, stream.handle)

    def _ends(self, start: int, address: int) -> tuple[int, int]:
        """Return the destination and the source of a copy between the host's `address` and the device's `start`."""
        return (self.pointer + start, address) if self.to_device else (address, self.pointer + start)

    def _stage_on_threads(self, device: Gpu, starts: deque[int]) -> None:
        tasks: list[Future[None]] = []
        submitting = threading.Lock()

        def stage(index: int) -> None:
            with submitting:
                if index == len(tasks):
                    return  # `submit` queued this and then failed to start a thread, so nothing would wait for it.
            self._stage(device, starts)

        try:
            with submitting, contextlib.suppress(RuntimeError):
                for index in range(min(_THREADS, len(starts))):
                    tasks.append(_executor().submit(stage, index))
            for task in tasks:
                task.result()
        except BaseException:
            starts.clear()
            for task in tasks:
                if not task.cancel():
                    task.exception()  # This waits for the pieces in flight.
            raise

    def _stage(self, device: Gpu, starts: deque[int]) -> None:
        """Copy pieces on this thread until none is left. Each is begun before the one before it is awaited."""
        try:
            buffers = next(_drain(_idle_buffers[device]), None) or [_Buffer(device), _Buffer(device)]
        except DriverError:
            return
        in_flight: deque[tuple[int, int, _Buffer]] = deque()
        # Each call of the driver gives up the GIL, so the context is made current once and not for every call.
        with device.activated():
            try:
                for start, buffer in zip(_drain(starts), itertools.cycle(buffers)):
                    nbytes = min(_PIECE_BYTES, self.nbytes - start)
                    if self.to_device:
                        ctypes.memmove(buffer.address, self.address + start, nbytes)
                    cuda.cuMemcpyAsync(*self._ends(start, buffer.address), nbytes, buffer.stream.handle)
                    in_flight.append((start, nbytes, buffer))
                    if len(in_flight) == len(buffers):
                        self._finish(*in_flight.popleft())
            finally:
                for piece in in_flight:
                    self._finish(*piece)
                _idle_buffers[device].append(buffers)

    def _finish(self, start: int, nbytes: int, buffer: _Buffer) -> None:
        cuda.cuStreamSynchronize(buffer.stream.handle)
        if not self.to_device:
            ctypes.memmove(self.address + start, buffer.address, nbytes)


def _drain(queue: deque[T]) -> Iterator[T]:
    """Yield items from a queue that other threads empty too."""
    with contextlib.suppress(IndexError):
        while True:
            yield queue.popleft()
