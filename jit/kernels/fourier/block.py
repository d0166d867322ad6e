"""The transform that a group of threads computes together, in registers and shared memory, by Stockham's method."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import bytewarp as bw
from bytewarp.kernels.fourier import factors, tables
from bytewarp.kernels.fourier.butterflies import PRIMES, Complex, dft, scale

BANK_ROW_BYTES = 128
"""Shared memory serves this many bytes at once, if they lie in different banks."""
MAX_THREADS = 1024
ROOMY_THREADS = 512
"""In a larger block, a thread has too few registers."""
VALUE_BYTES = 256
"""What a thread holds by default at most: half of its registers in such a block."""
MAX_POINTS = 64
TWIDDLE_SPLIT = 4


class Seat(NamedTuple):
    """A thread's rank among those that share a transform, and their shared memory."""

    thread: Any
    buffer: Any


class Stage(NamedTuple):
    """One round of butterflies, which joins each `radix` transforms of length `span` into one."""

    radix: int
    span: int
    butterflies: int
    threads: int
    gap: int
    """The unused elements after each joined transform in shared memory, which keep threads in different banks."""
    fine: tables.Table
    coarse: tables.Table

    @property
    def per_thread(self) -> int:
        """The butterflies that each thread computes."""
        return -(-self.butterflies // self.threads)

    def butterfly(self, thread: Any, number: int) -> Any:
        """Return the butterfly that a thread computes. One that has none left repeats the last."""
        j = thread + number * self.threads
        return j if (number + 1) * self.threads <= self.butterflies else min(j, self.butterflies - 1)

    def padded(self, index: Any) -> Any:
        """Return where an element of this stage's output lies in shared memory."""
        return index + index // (self.span * self.radix) * self.gap

    def gather(self, previous: Stage, seat: Seat, number: int) -> list[Complex]:
        """Read one butterfly's inputs from the previous stage's output, and apply their twiddle factors."""
        j = self.butterfly(seat.thread, number)
        first, step = previous.padded(j), previous.padded(self.butterflies)
        k = j % self.span
        return [self.twiddle(seat.buffer[first + power * step], power, k) for power in bw.unroll(self.radix)]

    def twiddle(self, value: Complex, power: int, k: Any) -> Complex:
        high, low = divmod(power, TWIDDLE_SPLIT)
        if high == 0:
            return value if low == 0 else value * self.fine[low, k]
        return value * (self.coarse[high, k] if low == 0 else self.coarse[high, k] * self.fine[low, k])

    def scatter(self, values: Sequence[Complex], seat: Seat, number: int) -> None:
        """Write one butterfly's outputs in their sorted places."""
        j = seat.thread + number * self.threads
        if (number + 1) * self.threads <= self.butterflies or j < self.butterflies:
            first = j // self.span * (self.span * self.radix + self.gap) + j % self.span
            for power in bw.unroll(self.radix):
                seat.buffer[first + power * self.span] = values[power]


class BlockFFT:
    """A transform of length `n` that `threads` threads compute together inside a kernel. Make it on the host.

    Thread `t` holds `points` values: its `i`th is element `t + i * threads`, before the transform and after it.
    The threads share a buffer of `shared_size` elements of `dtype` in shared memory. The prime factors of `n` must
    be at most 13, and `points`, if given, must divide `n`.
    """

    def __init__(self, n: int, dtype: Any = np.complex64, *, points: int | None = None) -> None:
        if not isinstance(n, int | np.integer) or n < 1 or not factors.is_smooth(n):
            raise bw.CompileError(
                f"BlockFFT needs a positive length with no prime factor above {PRIMES[-1]}, not {n!r}",
                "pad the data, or call bytewarp.kernels.fft, which takes any length",
            )
        if np.dtype(dtype) not in (np.complex64, np.complex128):
            raise bw.CompileError(f"BlockFFT computes in complex64 or complex128, not {np.dtype(dtype)}")
        self.n = int(n)
        self.dtype: type = np.dtype(dtype).type
        if points is None:
            points = default_points(self.n, self.dtype)
        if not isinstance(points, int | np.integer) or not 1 <= points <= MAX_POINTS or n % points:
            raise bw.CompileError(f"points must divide the length {n} and be at most {MAX_POINTS}, not {points!r}")
        self.points = int(points)
        self.threads = self.n // self.points
        if self.threads > MAX_THREADS:
            raise bw.CompileError(
                f"a BlockFFT of length {n} needs {self.threads} threads, and a block has at most {MAX_THREADS}",
                "give each thread more points, or call bytewarp.kernels.fft",
            )
        radices = _radices(self.n, self.points)
        self._stages = tuple(self._stage(radix, math.prod(radices[:index])) for index, radix in enumerate(radices))
        self.shared_size: int = max(stage.padded(self.n) for stage in self._stages[:-1]) if self.threads > 1 else 1

    def _stage(self, radix: int, span: int) -> Stage:
        clashes = radix % 2 == 0 and span * np.dtype(self.dtype).itemsize < BANK_ROW_BYTES and span * radix < self.n
        twiddles = tables.twiddles(radix, span, TWIDDLE_SPLIT, self.dtype)
        return Stage(radix, span, self.n // radix, self.threads, span if clashes else 0, *twiddles)

    def __repr__(self) -> str:
        return f"BlockFFT({self.n}, {self.dtype.__name__}, points={self.points})"

    @bw.fastmath
    def forward(self, values: Sequence[Complex], thread: Any, buffer: Any) -> list[Complex]:
        """Return this thread's part of the transform. Every thread of the block must call it, as it has barriers.

        It waits for the block before it first writes `buffer`. Call `sync_threads` before writing there yourself.
        """
        seat = Seat(thread, buffer)
        return self._forward(values, seat, seat)

    @bw.fastmath
    def inverse(self, values: Sequence[Complex], thread: Any, buffer: Any) -> list[Complex]:
        """Undo `forward`, with the factor 1 / n."""
        seat = Seat(thread, buffer)
        return self._inverse(values, seat, seat)

    def _forward(self, values: Sequence[Complex], seat: Seat, new_seat: Seat) -> list[Complex]:
        """Transform, and move the thread to `new_seat` at the first exchange, which transposes at no cost."""
        bw.static_assert(len(values) == self.points, "each thread must pass `points` values to a BlockFFT")
        outputs = [dft([self.dtype(values[i]) for i in bw.unroll(self.points)])]
        for index in bw.unroll(1, len(self._stages)):
            previous, stage = self._stages[index - 1], self._stages[index]
            bw.sync_threads()
            for number in bw.unroll(previous.per_thread):
                previous.scatter(outputs[number], seat if index == 1 else new_seat, number)
            bw.sync_threads()
            outputs = [dft(stage.gather(previous, new_seat, number)) for number in bw.unroll(stage.per_thread)]
        per_thread = len(outputs)
        return [outputs[i % per_thread][i // per_thread] for i in bw.unroll(self.points)]

    def _inverse(self, values: Sequence[Complex], seat: Seat, new_seat: Seat) -> list[Complex]:
        mirrored = self._forward([value.conjugate() for value in values], seat, new_seat)
        return [scale(value.conjugate(), 1 / self.n) for value in mirrored]


def _radices(n: int, points: int) -> list[int]:
    radices = [points, *factors.radices(n // points, points)]
    # A radix of 1 computes nothing, but hands each thread the elements that it is promised.
    return [*radices, 1] if points % radices[-1] else radices


def default_points(n: int, dtype: type) -> int:
    """Choose how many values a thread holds: more mean fewer exchanges, but more registers and fewer threads."""
    most = VALUE_BYTES // np.dtype(dtype).itemsize
    if n.bit_count() == 1:
        return min(n, 4 if n <= 64 else 8 if n == 128 else 16 if n <= 4096 else most)

    def cost(points: int) -> tuple[bool, bool, float]:
        handled = sum(math.ceil(points / radix) * radix for radix in _radices(n, points))
        threads = n // points  # With fewer than four, neighbouring threads do not fill a sector of memory.
        return threads > ROOMY_THREADS, threads < 4, handled / points + points / most

    return min((points for points in range(2, most + 1) if n % points == 0), key=cost)
