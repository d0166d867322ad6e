"""Threads that wait in native code, for brief CPU launches. Waking Python threads would take longer than the launch."""

from __future__ import annotations

import ctypes
import itertools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from bytewarp.runtime.devices.cpu import cpu_device

_STACK_BYTES = 64 << 20  # Shared memory, local arrays and recursion all live on the stack.
AVAILABLE = sys.platform == "linux" and ctypes.sizeof(ctypes.c_void_p) == 8
_CHUNKS_FOR_EACH_THREAD = 8
_Counter = ctypes.c_int64 * 16  # How many of a share's units are taken, on cache lines of its own.


class _Job(ctypes.Structure):
    _fields_ = [
        ("entry", ctypes.c_void_p),
        ("parameters", ctypes.c_char_p),
        ("launch", ctypes.c_char_p),
        ("counters", ctypes.c_void_p),
        ("units", ctypes.c_int64),
        ("chunk", ctypes.c_int64),
        ("shares", ctypes.c_int64),
        ("length", ctypes.c_int64),
        ("times", ctypes.c_int64 * 8),  # Two timespecs: when the launching thread began its share, and ended it.
        ("wake", ctypes.c_int64 * 16),
        ("done", ctypes.c_int64 * 16),
    ]


def start_threads(count: int, name: str, target: Callable[[], Any]) -> None:
    previous = threading.stack_size(_STACK_BYTES)
    try:
        for index in range(count):
            threading.Thread(target=target, name=f"{name}-{index}", daemon=True).start()
    finally:
        threading.stack_size(previous)


class _Crew:
    def __init__(self, code: Any) -> None:
        self.counters = (_Counter * cpu_device.multiprocessors)()
        self.code, self.job = code, _Job(counters=ctypes.addressof(self.counters))
        self.function = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.POINTER(_Job), ctypes.c_int64)(code.address)
        for semaphore in (self.job.wake, self.job.done):
            if ctypes.CDLL(None).sem_init(semaphore, 0, 0):
                raise OSError("cannot create a semaphore")
        members = itertools.count(1)
        start_threads(len(self.counters) - 1, "bytewarp-crew", lambda: self.function(self.job, -next(members)))


_crew: _Crew | None = None
_busy = threading.Lock()


def run(
    code: Callable[[], Any], entry: int, parameters: bytes, launch: bytes, units: int, helpers: int
) -> float | None:
    """Run every unit, on this thread and `helpers` others. Only the kernel's abort word can interrupt it.

    Return about how long one thread would have taken, or 0 if that is not known. Return None, having run nothing, if
    another launch has the crew.
    """
    global _crew
    if _busy.locked():
        return None
    with _busy:
        crew = _crew = _crew or _Crew(code())
        job = crew.job
        job.entry, job.parameters, job.launch, job.units = entry, parameters, launch, units
        job.shares = shares = min(helpers + 1, len(crew.counters))
        job.length = length = -(-units // shares)
        job.chunk = -(-length // _CHUNKS_FOR_EACH_THREAD)
        ctypes.memset(crew.counters, 0, shares * ctypes.sizeof(_Counter))
        ran = crew.function(job, helpers)
        seconds = job.times[2] - job.times[0] + 1e-9 * (job.times[3] - job.times[1])
    return max(float(seconds), 0.0) * units / ran if ran else 0.0


def _forget_threads() -> None:
    global _crew, _busy
    _crew, _busy = None, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)
