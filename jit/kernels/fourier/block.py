"""The transform that a group of threads computes together, in registers and shared memory, by Stockham's method."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

import bytewarp as bw
from bytewarp.kernels.algorithms.lines import WARP
from bytewarp.kernels.fourier import factors, tables
from bytewarp.kernels.fourier.butterflies import PRIMES, Complex, dft, rotate, scale

BANK_ROW_BYTES = 128
"""Shared memory serves this many bytes at once, if they lie in different banks."""
MAX_THREADS = 1024
ROOMY_THREADS = 512
"""In a larger block, a thread has too few registers."""
VALUE_BYTES = 256
"""What a thread holds by default at most: half of its registers in such a block."""
MAX_POINTS = 64
TWIDDLE_SPLIT = 4
UNCOALESCED_COST = 4
"""What loads and stores that do not fill their sectors cost, counted in stages."""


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

    def compute(self, previous: Stage, seat: Seat, number: int, zero: Complex) -> list[Complex]:
        """Return one butterfly's outputs. If whole warps have none left, they skip the work."""
        busy = (number + 1) * self.threads - self.butterflies < WARP
        outputs = [zero] * self.radix
        if busy or seat.thread + number * self.threads < self.butterflies:
            outputs = dft(self.gather(previous, seat, number))
        return outputs

    def gather(self, previous: Stage | PrimeStage, seat: Seat, number: int) -> list[Complex]:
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


class PrimeStage(NamedTuple):
    """A first stage whose radix is a prime too large for one thread, so that several threads share each butterfly.

    Each sums the definition for `pairs` pairs of outputs, k and `radix - k`, which share their products.
    """

    radix: int
    butterflies: int
    pairs: int
    roots: tables.Table

    @classmethod
    def plan(cls, radix: int, butterflies: int, threads: int, dtype: type) -> PrimeStage:
        half = radix // 2 + 1
        pairs = -(-half // (threads // butterflies))
        return cls(radix, butterflies, pairs, tables.dft_matrix(half, -(-half // pairs) * pairs, radix, dtype))

    def run(self, seat: Seat) -> None:
        """Replace the line in shared memory by its butterflies' outputs."""
        group, j = divmod(seat.thread, self.butterflies)
        first = group * self.pairs
        start = seat.buffer[j]
        even, odd = [start] * self.pairs, [type(start)(0)] * self.pairs
        if first <= self.radix // 2:
            for power in range(1, self.radix // 2 + 1):
                low = seat.buffer[j + power * self.butterflies]
                high = seat.buffer[j + (self.radix - power) * self.butterflies]
                roots = [self.roots[power, first + i] for i in bw.unroll(self.pairs)]
                even = [even[i] + scale(low + high, roots[i].real) for i in bw.unroll(self.pairs)]
                odd = [odd[i] + scale(low - high, roots[i].imag) for i in bw.unroll(self.pairs)]
        bw.sync_threads()
        for i in bw.unroll(self.pairs):
            k, turned = first + i, rotate(odd[i], 1, 4)
            if k <= self.radix // 2:
                seat.buffer[j * self.radix + k] = even[i] - turned
            if 0 < k <= self.radix // 2:
                seat.buffer[(j + 1) * self.radix - k] = even[i] + turned

    def padded(self, index: Any) -> Any:
        """An odd radix keeps threads in different banks with no gaps."""
        return index


class BlockFFT:
    """A transform of length `n` that `threads` threads compute together inside a kernel. Make it on the host.

    Thread `t` holds `points` values: its `i`th is element `t + i * threads`, before the transform and after it.
    The threads share a buffer of `shared_size` elements of `dtype` in shared memory. The prime factors of `n` must
    be at most 31, but for one of up to 127. `points`, if given, must divide `n` without that one.
    """

    def __init__(self, n: int, dtype: Any = np.complex64, *, points: int | None = None) -> None:
        if not isinstance(n, int | np.integer) or n < 1 or not factors.is_smooth(n):
            raise bw.CompileError(
                f"BlockFFT needs a positive length with no prime factor above {factors.MAX_PRIME} "
                f"and at most one above {PRIMES[-1]}, not {n!r}",
                "pad the data, or call bytewarp.kernels.fft, which takes any length",
            )
        if np.dtype(dtype) not in (np.complex64, np.complex128):
            raise bw.CompileError(f"BlockFFT computes in complex64 or complex128, not {np.dtype(dtype)}")
        self.n = int(n)
        self.dtype: type = np.dtype(dtype).type
        if points is None:
            points = default_points(self.n, self.dtype)
        prime = factors.rough_part(self.n)
        most = MAX_POINTS if prime == 1 else min(prime, MAX_POINTS)
        if not isinstance(points, int | np.integer) or not 1 <= points <= most or n // prime % points:
            raise bw.CompileError(f"points must divide {n // prime} and be at most {most}, not {points!r}")
        self.points = int(points)
        self.threads = self.n // self.points
        if self.threads > MAX_THREADS:
            raise bw.CompileError(
                f"a BlockFFT of length {n} needs {self.threads} threads, and a block has at most {MAX_THREADS}",
                "give each thread more points, or call bytewarp.kernels.fft",
            )
        radices = _radices(self.n, self.points)
        spans = [prime * math.prod(radices[:index]) for index in range(len(radices))]
        self._stages = tuple(map(self._stage, radices, spans))
        self._prime_stage = PrimeStage.plan(prime, self.n // prime, self.threads, self.dtype) if prime > 1 else None
        self._half_turn = tables.powers(self.threads, 2 * self.n, self.dtype)
        self.shared_size: int = max((stage.padded(self.n) for stage in self._stages[:-1]), default=self.n)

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
        values = [self.dtype(values[i]) for i in bw.unroll(self.points)]
        if self._prime_stage is not None:
            self._share(values, seat)
            self._prime_stage.run(new_seat)
            bw.sync_threads()
            values, seat = self._stages[0].gather(self._prime_stage, new_seat, 0), new_seat
        outputs = [dft(values)]
        for index in bw.unroll(1, len(self._stages)):
            previous, stage = self._stages[index - 1], self._stages[index]
            bw.sync_threads()
            for number in bw.unroll(previous.per_thread):
                previous.scatter(outputs[number], seat if index == 1 else new_seat, number)
            bw.sync_threads()
            outputs = [
                stage.compute(previous, new_seat, number, self.dtype(0)) for number in bw.unroll(stage.per_thread)
            ]
        per_thread = len(outputs)
        return [outputs[i % per_thread][i // per_thread] for i in bw.unroll(self.points)]

    def _share(self, values: Sequence[Complex], seat: Seat) -> None:
        """Lay the line out in order in shared memory."""
        bw.sync_threads()
        for i in bw.unroll(self.points):
            seat.buffer[seat.thread + i * self.threads] = values[i]
        bw.sync_threads()

    def _unpair(self, values: Sequence[Complex], seat: Seat) -> list[Complex]:
        """Turn the transform of `Paired` real numbers into theirs. In thread 0, one more value is term `n`."""
        self._share(values, seat)

        def mirror(i: int) -> Complex:
            place = self.n - seat.thread - i * self.threads
            return seat.buffer[place % self.n if i == 0 else place]

        return [*unpaired(values, mirror, self._half_turn[seat.thread]), last_term(values[0])]

    def _inverse(self, values: Sequence[Complex], seat: Seat, new_seat: Seat) -> list[Complex]:
        mirrored = self._forward([value.conjugate() for value in values], seat, new_seat)
        return [scale(value.conjugate(), 1 / self.n) for value in mirrored]


def unpaired(values: Sequence[Complex], mirror: Callable[[int], Complex], root: Complex) -> Iterator[Complex]:
    """Yield terms of a real transform, from evenly spaced terms `k` of that of its `Paired` numbers.

    `mirror(i)` is term `n - k` for the `i`th, and `root` is exp(-πi k / n) for the first.
    """
    root = scale(rotate(root, 1, 4), 0.5)
    for i in bw.unroll(len(values)):
        other = mirror(i).conjugate()
        yield scale(values[i] + other, 0.5) + (values[i] - other) * rotate(root, i, 2 * len(values))


def last_term(first: Complex) -> Complex:
    """Return term `n` of a real transform, from term 0 of that of its `Paired` numbers."""
    return type(first)(first.real - first.imag, 0.0)


def _radices(n: int, points: int) -> list[int]:
    """Return the radices of the stages that follow the prime stage, if there is one."""
    later = factors.radices(n // factors.rough_part(n) // points, points)
    if later and points % later[-1]:
        later.sort(key=lambda radix: points % radix == 0)
    radices = [points, *later]
    # A radix of 1 computes nothing, but hands each thread the elements that it is promised.
    return [*radices, 1] if points % radices[-1] else radices


def default_points(n: int, dtype: type, max_threads: int = ROOMY_THREADS) -> int:
    """Choose how many values a thread holds: more mean fewer exchanges, but more registers and fewer threads."""
    most = VALUE_BYTES // np.dtype(dtype).itemsize
    if n.bit_count() == 1:
        return min(n, 4 if n <= 64 else 8 if n == 128 else 16 if n <= min(4096, 16 * max_threads) else most)

    prime = factors.rough_part(n)

    def cost(points: int) -> tuple[bool, float]:
        handled = sum(math.ceil(points / radix) * radix for radix in _radices(n, points))
        threads = n // points  # With fewer than four, neighbouring threads do not fill a sector of memory.
        if prime > 1:  # A thread's share of that stage: the products for its pairs, and the loads that they share.
            pairs = -(-(prime // 2 + 1) // max(threads // (n // prime), 1))
            handled += (pairs + 3) * prime // 16 + (n if 2 * pairs > most else 0)
        return threads > max_threads, handled / points + points / most + (UNCOALESCED_COST if threads < 4 else 0)

    divisors = [points for points in (*range(2, most + 1), *PRIMES) if n // prime % points == 0]
    return min(divisors, key=cost, default=1)
