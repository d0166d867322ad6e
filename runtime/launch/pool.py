"""Spreads the units of a CPU launch over the cores."""

from __future__ import annotations

import ctypes
import os
import queue
import threading
import time
from collections.abc import Callable

from bytewarp.errors import LaunchError
from bytewarp.runtime.devices.cpu import cpu_device

Entry = Callable[[int, int], None]

_INLINE_SECONDS = 1e-4  # About what it costs to wake the workers and hear back.
_BRIEF_SECONDS = 2e-2  # How long the launching thread may be deaf to Ctrl-C.
_CHUNK_SECONDS = 5e-5
_STACK_BYTES = 64 << 20  # Shared memory, local arrays and recursion all live on the stack.


class Pace:
    """How long a kernel's last launch took for each of its threads, on one core."""

    seconds_per_thread = float("inf")


class _Job:
    """The units of one launch, handed out in ascending chunks that shrink towards the end."""

    def __init__(self, entry: Entry, first: int, units: int, smallest: int, owner: object) -> None:
        self.entry = entry
        self.next = first
        self.units = units
        self.smallest = smallest
        self.owner = owner
        self.busy_seconds = 0.0
        self.workers: set[int] = set()
        self.lock = threading.Lock()
        self.finished = threading.Lock()
        self.finished.acquire()

    def work(self) -> None:
        """Run chunks until none is left. Whoever ends the last one releases `finished`."""
        worker = threading.get_ident()
        while True:
            with self.lock:
                first = self.next
                if first >= self.units:
                    return
                share = (self.units - first) // (2 * cpu_device.multiprocessors)
                last = self.next = min(first + max(share, self.smallest), self.units)
                self.workers.add(worker)
            started = time.perf_counter()
            self.entry(first, last)
            with self.lock:
                self.busy_seconds += time.perf_counter() - started
                self.workers.discard(worker)
                if self.next >= self.units and not self.workers:
                    self.finished.release()

    def cancel(self) -> None:
        """Hand out no more chunks, and wait for those that other threads have started."""
        while True:
            try:
                with self.lock:
                    self.next = self.units
                    self.workers.discard(threading.get_ident())
                    if not self.workers:
                        return
                time.sleep(1e-3)
            except KeyboardInterrupt:
                continue  # The arrays must outlive the native code that uses them.


class _Pool:
    """Threads that start on first use, one for each core."""

    def __init__(self) -> None:
        self.jobs: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        self.lock = threading.Lock()
        self.started = False
        self.interruptions = 0
        """Counts up as an interruption starts and again as it ends."""

    def offer(self, job: _Job, workers: int) -> None:
        if not self.started:
            self._start()
        for _ in range(workers):
            self.jobs.put(job)

    def _start(self) -> None:
        with self.lock:
            if not self.started:
                previous = threading.stack_size(_STACK_BYTES)
                try:
                    for index in range(cpu_device.multiprocessors):
                        threading.Thread(target=self._serve, name=f"bytewarp-{index}", daemon=True).start()
                finally:
                    threading.stack_size(previous)
                self.started = True

    def _serve(self) -> None:
        while True:
            self.jobs.get().work()


_pool = _Pool()


def run_units(entry: Entry, units: int, threads: int, pace: Pace, abort: ctypes.c_uint32, owner: object) -> None:
    """Call `entry(first, last)` on ranges that cover `units`, which hold `threads` in all, and return when done."""
    interruptions = _pool.interruptions
    expected = pace.seconds_per_thread * threads
    done = 0
    if expected < _INLINE_SECONDS:
        # The data may make this launch far longer than the last, so a part of it goes first.
        started = time.perf_counter()
        done = units if units < 4 else units // 4
        entry(0, done)
        if done < units and (time.perf_counter() - started) * 4 < 2 * _INLINE_SECONDS:
            entry(done, units)
            done = units
        expected = (time.perf_counter() - started) * units / done
        pace.seconds_per_thread = expected / threads
    if done < units:
        job = _Job(entry, done, units, int(units * min(_CHUNK_SECONDS / expected, 0.1)) or 1, owner)
        helping = expected < _BRIEF_SECONDS
        try:
            _pool.offer(job, min(cpu_device.multiprocessors, units - done) - helping)
            if helping:
                job.work()
            while not job.finished.acquire(timeout=0.1):  # On Windows only a wait with a timeout sees Ctrl-C.
                pass
        except BaseException:
            _interrupt(job, abort)
            pace.seconds_per_thread = float("inf")
            raise
        pace.seconds_per_thread = job.busy_seconds * units / (units - done) / threads
    if interruptions % 2 or interruptions != _pool.interruptions:
        raise LaunchError("the launch was cut short, because one in another thread was interrupted")


def _interrupt(job: _Job, abort: ctypes.c_uint32) -> None:
    _pool.interruptions += 1
    before, abort.value = abort.value, 1
    try:
        job.cancel()
    finally:
        abort.value = before
        _pool.interruptions += 1


def _forget_threads() -> None:
    global _pool
    _pool = _Pool()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)
