"""The CPU as a device: its memory is the host's, and its streams finish each piece of work as they receive it."""

from __future__ import annotations

import ctypes
import functools
import itertools
import os
import platform
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from bytewarp.errors import LaunchError
from bytewarp.runtime.devices.device import Device, Limits, MemoryInfo

_ALIGNMENT = 256  # As on the GPU, so that an array selects the same kernel variant on both.

Work = Callable[[], object]


class CpuDevice(Device):
    """The host's cores and memory."""

    target = "cpu"
    index = 0
    compute_capability = (9, 0)
    limits = Limits()

    def __init__(self) -> None:
        super().__init__()
        self.name = f"{platform.machine()} CPU"
        self.multiprocessors = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self._buffers: dict[int, np.ndarray[Any, Any]] = {}
        self._stream_handles = itertools.count(16)
        self._recordings: dict[int, list[Work]] = {}

    def submit(self, stream: int, work: Work) -> None:
        """Do `work` now, or add it to the graph that `stream` is recording."""
        if stream in self._recordings:
            self._recordings[stream].append(work)
        else:
            work()

    def memory_info(self) -> MemoryInfo:
        allocated = sum(buffer.size - _ALIGNMENT for buffer in list(self._buffers.values()))
        pages = getattr(os, "sysconf_names", {})
        total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if "SC_PHYS_PAGES" in pages else 0
        free = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_AVPHYS_PAGES") if "SC_AVPHYS_PAGES" in pages else total
        return MemoryInfo(free, total, allocated)

    def allocate(self, nbytes: int, stream: int) -> int:
        try:
            buffer = np.empty(nbytes + _ALIGNMENT, np.uint8)
        except (MemoryError, ValueError):
            raise LaunchError(f"the host is out of memory: cannot allocate {nbytes:,} bytes") from None
        pointer: int = -(-buffer.ctypes.data // _ALIGNMENT) * _ALIGNMENT
        self._buffers[pointer] = buffer
        return pointer

    def free(self, pointer: int, nbytes: int, stream: int | None) -> None:
        del self._buffers[pointer]

    def allocate_pinned(self, nbytes: int) -> int:
        return self.allocate(nbytes, 0)

    def free_pinned(self, pointer: int) -> None:
        del self._buffers[pointer]

    def copy(self, destination: int, source: int, nbytes: int, stream: int) -> None:
        self.submit(stream, functools.partial(ctypes.memmove, destination, source, nbytes))

    def clear(self, pointer: int, nbytes: int, stream: int) -> None:
        self.submit(stream, functools.partial(ctypes.memset, pointer, 0, nbytes))

    def create_stream(self, priority: int, blocking: bool) -> int:
        return next(self._stream_handles)

    def capturing(self, stream: int) -> bool:
        return stream in self._recordings

    def is_live(self, stream: int) -> bool:
        return stream not in self._recordings

    def create_event(self, timing: bool) -> list[float]:
        return [0.0]

    def record_event(self, event: list[float], stream: int) -> None:
        event[0] = time.perf_counter()

    def elapsed_milliseconds(self, start: list[float], end: list[float]) -> float:
        return (end[0] - start[0]) * 1e3

    def begin_graph(self, stream: int) -> None:
        self._recordings[stream] = []

    def end_graph(self, stream: int) -> list[Work]:
        return self._recordings.pop(stream)

    def launch_graph(self, graph: list[Work], stream: int) -> None:
        for work in graph:
            self.submit(stream, work)

    def _done(self, *handles: Any, **named: Any) -> bool:
        return True

    def _nothing(self, *handles: Any, **named: Any) -> None:
        """No work is ever pending, and handles own nothing."""

    stream_done = event_done = _done
    hold = trim = reclaim = wait_idle = wait_stream = wait_event = follow_event = _nothing
    destroy_stream = destroy_event = destroy_graph = grant_peer_access = _nothing


cpu_device = CpuDevice()
