"""Threads that wait in native code, for brief CPU launches. Waking Python threads would take longer than the launch."""

from __future__ import annotations

import ctypes
import itertools
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from bytewarp.runtime.devices.cpu import cpu_device

_STACK_BYTES = 64 << 20  # Shared memory, local arrays and recursion all live on the stack.
AVAILABLE = sys.platform == "linux" and ctypes.sizeof(ctypes.c_void_p) == 8
_CHUNKS_FOR_EACH_THREAD = 8
_Counter = ctypes.c_int64 * 16  # How many of a share's units are taken, on cache lines of its own.
_EAGER_SECONDS = 2e-2  # After this long, a watching thread sleeps between looks.

Interrupt = Callable[[Callable[[], None]], None]
"""Asks the kernel to stop, until the function that it is given has returned."""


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
        ("watching", ctypes.c_int64),
        ("owed", ctypes.c_int64),
        ("nanoseconds", ctypes.c_int64),
        ("unused", ctypes.c_int64 * 5),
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
        self.function = ctypes.CFUNCTYPE(None, ctypes.POINTER(_Job), ctypes.c_int64)(code.address)
        for semaphore in (self.job.wake, self.job.done):
            if ctypes.CDLL(None).sem_init(semaphore, 0, 0):
                raise OSError("cannot create a semaphore")
        members = itertools.count(1)
        start_threads(len(self.counters) - 1, "bytewarp-crew", lambda: self.function(self.job, -next(members)))

    def watch(self, helpers: int, interrupt: Interrupt) -> None:
        started = time.perf_counter()
        try:
            self.function(self.job, helpers)
            while self.job.owed:
                if time.perf_counter() - started > _EAGER_SECONDS:
                    time.sleep(1e-3)
                self.function(self.job, 0)
        except BaseException:
            self.job.watching = False
            interrupt(lambda: self.function(self.job, 0))
            raise


_crew: _Crew | None = None
_busy = threading.Lock()


def run(
    code: Callable[[], Any],
    entry: int,
    parameters: bytes,
    launch: bytes,
    units: int,
    helpers: int,
    interrupt: Interrupt | None = None,
) -> float | None:
    """Run every unit, on `helpers` other threads and on this one, which is deaf to Ctrl-C meanwhile.

    Given `interrupt`, this thread runs nothing and stays able to hear. Return about how long one thread would have
    taken. Return None, having run nothing, if another launch has the crew.
    """
    global _crew
    if _busy.locked():
        return None
    with _busy:
        crew = _crew = _crew or _Crew(code())
        job = crew.job
        job.entry, job.parameters, job.launch, job.units = entry, parameters, launch, units
        job.watching, job.nanoseconds = interrupt is not None, 0
        job.shares = shares = min(helpers + (interrupt is None), len(crew.counters))
        job.length = length = -(-units // shares)
        job.chunk = -(-length // _CHUNKS_FOR_EACH_THREAD)
        ctypes.memset(crew.counters, 0, shares * ctypes.sizeof(_Counter))
        if interrupt is None:
            crew.function(job, helpers)
        else:
            crew.watch(helpers, interrupt)
        return max(1e-9 * int(job.nanoseconds), 0.0)


def _forget_threads() -> None:
    global _crew, _busy
    _crew, _busy = None, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)
