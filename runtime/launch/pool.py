"""Spreads the units of a CPU launch over the cores."""

from __future__ import annotations

import ctypes
import math
import os
import queue
import threading
import time
from collections.abc import Callable

from bytewarp.errors import LaunchError
from bytewarp.runtime.devices.cpu import cpu_device
from bytewarp.runtime.launch.crew import Interrupt, start_threads

Entry = Callable[[int, int], None]
Together = Callable[[int, Interrupt | None], float | None]
"""Runs a whole launch with this many native helpers, as `crew.run` does."""

_INLINE_SECONDS = 1e-4  # About what it costs to wake the workers and hear back.
_BRIEF_SECONDS = 2e-2  # How long the launching thread may be deaf to Ctrl-C.
_WORKER_SECONDS = 2e-4  # What each worker adds to a launch, as they take turns with the GIL.
_CORES_TO_SPARE_ONE = 4
_CHUNK_SECONDS = 5e-5
_CHUNK_THREADS = 1 << 22  # A kernel with no loop does not look at the abort word, so a chunk must end soon by itself.


class _Job:
    """The units of one launch, handed out in ascending chunks that shrink towards the end."""

    def __init__(self, entry: Entry, first: int, units: int, smallest: int, largest: int) -> None:
        self.entry = entry
        self.next = first
        self.units = units
        self.smallest = max(smallest, 1)
        self.largest = largest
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
                share = min((self.units - first) // (2 * cpu_device.multiprocessors), self.largest)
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

    def offer(self, job: _Job, workers: int) -> None:
        if not self.started:
            self._start()
        for _ in range(workers):
            self.jobs.put(job)

    def _start(self) -> None:
        with self.lock:
            if not self.started:
                start_threads(cpu_device.multiprocessors, "bytewarp", self._serve)
                self.started = True

    def _serve(self) -> None:
        while True:
            self.jobs.get().work()


_pool = _Pool()
# For each abort word that Ctrl-C has set: a count that goes up as it is set, and again as it is cleared.
_interruptions: dict[int, int] = {}


class Runner:
    """Runs one kernel's launches, each in the way that suits the time that the last one took."""

    def __init__(self, abort: ctypes.c_uint32, loops: bool) -> None:
        self._abort = abort
        self._abort_address = ctypes.addressof(abort)
        self._loops = loops
        self._seconds_per_thread = math.inf

    def run(self, entry: Entry, units: int, threads: int, together: Together | None = None) -> None:
        """Call `entry(first, last)` on ranges that cover `units`, which hold `threads` in all, and return when done."""
        interruptions = _interruptions.get(self._abort_address, 0)
        expected = self._seconds_per_thread * threads
        # Only the main thread hears Ctrl-C, and only in Python, so it never runs what might not end.
        here = not self._loops or threading.current_thread() is not threading.main_thread()
        done = 0
        if here and expected < _INLINE_SECONDS:
            # The data may make this launch far longer than the last, so a part of it goes first.
            started = time.perf_counter()
            done = units // 4 if self._loops and units >= 4 else units
            entry(0, done)
            if done < units and time.perf_counter() - started < _INLINE_SECONDS / 2:
                entry(done, units)
                done = units
            expected = (time.perf_counter() - started) * units / done
            self._seconds_per_thread = expected / threads
        elif together and units > 1 and _INLINE_SECONDS <= expected < _BRIEF_SECONDS * cpu_device.multiprocessors:
            seconds = self._natively(together, units, expected, here)
            if seconds is not None:
                done, self._seconds_per_thread = units, (seconds or expected) / threads
        if done < units:
            smallest = int(units * _CHUNK_SECONDS / max(expected, 10 * _CHUNK_SECONDS))
            job = _Job(entry, done, units, smallest, units * _CHUNK_THREADS // threads)
            self._seconds_per_thread = math.inf
            self._spread(job, expected, helping=here and expected < _BRIEF_SECONDS)
            self._seconds_per_thread = job.busy_seconds * units / (units - done) / threads
        if interruptions % 2 or interruptions != _interruptions.get(self._abort_address, 0):
            raise LaunchError("the launch was cut short, because one in another thread was interrupted")

    def _natively(self, together: Together, units: int, expected: float, here: bool) -> float | None:
        """Return the time that the crew spent on the launch, or None if the workers must run it."""
        cores = cpu_device.multiprocessors
        helpers = min(cores, units) - 1
        if not self._loops:
            return together(min(helpers, int(expected / _CHUNK_SECONDS)), None)
        # All are called: the data may make the launch longer, and its blocks may wait for one another.
        if here:
            return together(helpers, None)
        if units > cores >= _CORES_TO_SPARE_ONE and expected / helpers - expected / cores < _WORKER_SECONDS * cores:
            return together(helpers, self._interrupt)
        return None

    def _spread(self, job: _Job, expected: float, helping: bool) -> None:
        workers = min(cpu_device.multiprocessors, job.units - job.next) - helping
        at_once = workers if expected >= _INLINE_SECONDS else min(workers, 1)
        try:
            _pool.offer(job, at_once)
            if helping:
                job.work()
            if not job.finished.acquire(timeout=10 * _INLINE_SECONDS):
                _pool.offer(job, workers - at_once)
                while not job.finished.acquire(timeout=0.1):  # On Windows only a wait with a timeout sees Ctrl-C.
                    pass
        except BaseException:
            self._interrupt(job.cancel)
            raise

    def _interrupt(self, wait: Callable[[], None]) -> None:
        _interruptions[self._abort_address] = _interruptions.get(self._abort_address, 0) + 1
        before, self._abort.value = self._abort.value, 1
        try:
            wait()
        finally:
            self._abort.value = before
            _interruptions[self._abort_address] += 1


def _forget_threads() -> None:
    global _pool
    _pool = _Pool()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)
