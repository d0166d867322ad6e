"""The CPU worker pool: threads that wait in native code, and share out the units of a launch."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import itertools
import math
import os
import threading
import time
from collections.abc import Callable
from ctypes import c_char_p, c_int64, c_void_p
from typing import Any

from bytewarp.errors import LaunchError
from bytewarp.runtime.devices.cpu import cpu_device

_STACK_BYTES = 64 << 20  # Local arrays and recursion live on the stack.
_INLINE_SECONDS = 1e-4  # About what it costs to wake the workers and hear back.
_BRIEF_SECONDS = 2e-2  # How long the launching thread may be deaf to Ctrl-C.
_MIN_SHARE_SECONDS = 5e-5
_BRIEF_CHUNKS, _LONG_CHUNKS = 8, 64  # In each share.
_CORES_TO_SPARE_ONE = 4
_WORKER_SPINS = 8192  # Some hundreds of microseconds, so that launches in a row wake no thread through the system.
_LAUNCHER_SPINS = 16 * _WORKER_SPINS

_Entry = ctypes.CFUNCTYPE(None, c_char_p, c_char_p, c_int64, c_int64)
_allocate_lock = ctypes.PYFUNCTYPE(c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire_lock = ctypes.PYFUNCTYPE(ctypes.c_int, c_void_p, ctypes.c_int)(("PyThread_acquire_lock", ctypes.pythonapi))


class Member(ctypes.Structure):
    """What a team keeps for one of its threads, on cache lines of its own."""

    _fields_ = [
        ("taken", c_int64),  # How many units of its share have been handed out.
        ("wake", c_void_p),  # A lock, which is released to call the thread to a launch.
        ("padding", c_int64 * 14),
    ]


class Job(ctypes.Structure):
    """The launch that a team runs."""

    _fields_ = [
        ("members", ctypes.POINTER(Member)),
        ("done", c_void_p),  # A lock, which is released when the launch ends.
        ("entry", _Entry),
        ("parameters", c_char_p),
        ("launch", c_char_p),
        ("units", c_int64),
        ("shares", c_int64),  # How many members take part.
        ("share_length", c_int64),
        ("chunk", c_int64),  # How many units a member takes at once.
        ("helping", c_int64),  # 1 if the launching thread stands in for member 0.
        ("spins", c_int64),  # How often a member looks for the next launch before it sleeps.
        ("running", c_int64),
        ("pending", c_int64),  # How many members have not left yet.
        ("exhausted", c_int64),  # 1 once a member has found no unit left.
        ("nanoseconds", c_int64),  # The sum of the members' times.
    ]


WorkerCode = Callable[[type[Job], type[Member]], Any]
"""Loads the pool's native code for these records: `lowering.backends.cpu.workers.load`."""


def _held_lock() -> int:
    lock: int = _allocate_lock()
    _acquire_lock(lock, 0)
    return lock


class _Team:
    """Workers that run one launch at a time. Each starts when a launch first needs it."""

    def __init__(self, worker_code: WorkerCode, size: int) -> None:
        self.size, self._started = size, 0
        members = (Member * size)(*(Member(wake=_held_lock()) for _ in range(size)))
        self._members, self.job = list(members), Job(members, _held_lock())
        self._code = code = worker_code(Job, Member)
        prototype = ctypes.CFUNCTYPE(None, ctypes.POINTER(Job), c_int64)
        self._serve, self.finish = prototype(code["serve"]), prototype(code["finish"])
        self.start = ctypes.CFUNCTYPE(None, ctypes.POINTER(Job))(code["start"])

    def share_out(self, units: int, shares: int, chunks: int) -> None:
        """Cut the job's units into `shares` of about `chunks` chunks each."""
        job, length = self.job, -(-units // shares)
        job.units, job.shares, job.share_length, job.chunk = units, shares, length, -(-length // chunks)
        job.pending, job.exhausted, job.nanoseconds = shares, 0, 0
        for member in self._members[:shares]:
            member.taken = 0
        while self._started < shares:
            with _pool.lock:
                previous = threading.stack_size(_STACK_BYTES)
                try:
                    threading.Thread(target=self._run, args=[self._started], name="bytewarp", daemon=True).start()
                finally:
                    threading.stack_size(previous)
            self._started += 1

    def _run(self, index: int) -> None:
        self._serve(self.job, index)  # This frame keeps the team and its code alive while Python exits.


class WorkerPool:
    """Gives each of the launches that run at the same time a team, so that none waits for another.

    The first team has a thread for each core, the second half as many, the third a third, and so on.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._teams: dict[int, _Team] = {}
        self._owners: dict[int, object] = {}

    def take(self, owner: object, worker_code: WorkerCode) -> _Team:
        rank = next(rank for rank in itertools.count(1) if self._owners.setdefault(rank, owner) is owner)
        if rank not in self._teams:
            self._teams[rank] = _Team(worker_code, max(cpu_device.multiprocessors // rank, 1))
        return self._teams[rank]

    def release(self, owner: object) -> None:
        """Free the team of `owner`, if it got one before it was interrupted."""
        for rank, holder in self._owners.copy().items():
            if holder is owner:
                del self._owners[rank]


_pool = WorkerPool()
_interruptions: collections.Counter[int] = collections.Counter()
"""For the address of each abort word: a count that goes up as Ctrl-C sets the word, and again as it is cleared."""


class Runner:
    """Runs one kernel's launches, each on as many threads as suit the time that the last one took."""

    def __init__(self, address: int, abort: ctypes.c_uint32, loops: bool, worker_code: WorkerCode) -> None:
        self._entry = _Entry(address)
        self._abort, self._abort_address = abort, ctypes.addressof(abort)
        self._loops = loops
        self._worker_code = worker_code
        self._seconds_per_thread = math.inf

    def run(self, launch: bytes, units: int, threads: int, parameters: bytes) -> None:
        """Call the entry on ranges that cover `units`, which hold `threads` in all, and return when done."""
        interruptions = _interruptions.get(self._abort_address, 0)
        expected = self._seconds_per_thread * threads
        if not self._loops and expected < _INLINE_SECONDS:
            started = time.perf_counter()
            self._entry(parameters, launch, 0, units)
            seconds = time.perf_counter() - started
        else:
            owner = object()
            try:
                team = _pool.take(owner, self._worker_code)
                team.job.entry, team.job.parameters, team.job.launch = self._entry, parameters, launch
                seconds = self._run_on(team, units, expected)
            finally:
                _pool.release(owner)
        self._seconds_per_thread = seconds / threads
        if interruptions % 2 or interruptions != _interruptions.get(self._abort_address, 0):
            raise LaunchError("the launch was cut short, because one in another thread was interrupted")

    def _run_on(self, team: _Team, units: int, expected: float) -> float:
        """Run a launch that may take `expected` seconds on one core, and return how long it would have taken."""
        job, shares = team.job, min(team.size, units)
        brief = expected < _BRIEF_SECONDS * shares
        # Only the main thread hears Ctrl-C, and only in Python, so it never runs what might not end.
        job.helping = helping = brief and not (self._loops and threading.current_thread() is threading.main_thread())
        # Spinning pays only while each thread has a core, the launching one too.
        spins = brief and expected >= _INLINE_SECONDS and (helping or team.size >= _CORES_TO_SPARE_ONE)
        if spins and not helping:
            shares = min(shares, team.size - 1)
        if brief and not self._loops:  # With loops, new data may make the launch far longer than the last.
            shares = min(shares, int(expected / _MIN_SHARE_SECONDS) + 1)
        job.spins = _WORKER_SPINS * spins
        team.share_out(units, shares, _BRIEF_CHUNKS if brief else _LONG_CHUNKS)
        try:
            team.start(job)
            team.finish(job, _LAUNCHER_SPINS * spins)
            while job.running:
                team.finish(job, 0)
        except BaseException:
            self._stop(team)
            raise
        return max(1e-9 * int(job.nanoseconds), 0.0)

    def _stop(self, team: _Team) -> None:
        _interruptions[self._abort_address] += 1
        before, self._abort.value = self._abort.value, 1
        while team.job.running:
            with contextlib.suppress(KeyboardInterrupt):  # The arrays must outlive the native code that uses them.
                while team.job.running:
                    team.finish(team.job, 0)
        self._abort.value = before
        _interruptions[self._abort_address] += 1


def _forget_threads() -> None:
    global _pool
    _pool = WorkerPool()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)
