"""Layouts: which thread holds which element of a tile, and in which register."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

Shape = tuple[int, ...]
WARP = 32
_COALESCED = 8
"""Fewer neighbouring elements than this waste most of a memory transaction."""


class Digit(NamedTuple):
    """One mixed-radix digit of a position. A thread's is `rank // step % size`; with no step, it counts registers."""

    size: int
    step: int = 0


class Layout(NamedTuple):
    """The digits of each axis, least significant first.

    They may cover more than the shape: such *padding* holds arbitrary values. Threads that agree in every digit hold
    copies. A digit lies either within a warp, where its size is a power of two, or across warps.
    """

    shape: Shape
    axes: tuple[tuple[Digit, ...], ...]

    @classmethod
    def of(cls, shape: Shape, axes: Iterable[Iterable[Digit]]) -> Layout:
        """Return the layout in its normal form, so that equal layouts compare equal."""
        normal = []
        for extent, digits in zip(shape, axes, strict=True):
            kept: list[Digit] = []
            for digit in (digit for digit in digits if digit.size > 1 and extent > 1):
                follows = kept and digit.step == kept[-1].step * kept[-1].size and digit.step != WARP
                kept.append(Digit(kept[-1].size * digit.size, kept.pop().step) if follows else digit)
            normal.append(tuple(kept))
        return cls(shape, tuple(normal))

    def projected(self, shape: Shape) -> Layout:
        """Return the layout of a tile that broadcasts to this one with no exchange between threads."""
        return Layout.of(shape, self.axes)

    def transposed(self, axes: Sequence[int | None]) -> Layout:
        shape = tuple(1 if axis is None else self.shape[axis] for axis in axes)
        return Layout(shape, tuple(() if axis is None else self.axes[axis] for axis in axes))

    def weighted(self, axis: int) -> Iterator[tuple[Digit, int]]:
        """Yield each digit of an axis, with its place value."""
        weight = 1
        for digit in self.axes[axis]:
            yield digit, weight
            weight *= digit.size

    def offsets_along(self, axis: int) -> list[int]:
        """Return how far a thread's elements lie from its first along an axis."""
        terms = [range(0, digit.size * weight, weight) for digit, weight in self.weighted(axis) if not digit.step]
        return sorted(offset for offset in map(sum, itertools.product(*terms)) if offset < self.shape[axis])

    def offsets(self) -> list[Shape]:
        """Return where each of a thread's registers lies, relative to its first."""
        return list(itertools.product(*map(self.offsets_along, range(len(self.shape)))))

    @property
    def registers(self) -> int:
        return math.prod(len(self.offsets_along(axis)) for axis in range(len(self.shape)))

    @property
    def thread_digits(self) -> list[Digit]:
        return [digit for digits in self.axes for digit in digits if digit.step]

    def reach(self, axis: int) -> int:
        """Return the greatest position of any thread's first element along an axis."""
        return sum((digit.size - 1) * weight for digit, weight in self.weighted(axis) if digit.step)

    def capacity(self, axis: int) -> int:
        return math.prod(digit.size for digit in self.axes[axis])

    def run(self, axis: int) -> int:
        """Return a number of neighbours along an axis that a thread always holds together, from a multiple of it."""
        digits = self.axes[axis]
        return math.gcd(digits[0].size, self.shape[axis]) if digits and not digits[0].step else 1

    @property
    def fastest_axis(self) -> int:
        """The axis along which a thread's elements, or else those of neighbouring lanes, are neighbours."""
        return max(reversed(range(len(self.shape))), key=lambda axis: (self.run(axis), self._starts_with_lanes(axis)))

    def _starts_with_lanes(self, axis: int) -> bool:
        return any(digit.step == 1 for digit in self.axes[axis])


def strides_of(shape: Shape) -> Shape:
    """Return those of C order, in elements."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]


def _splits(number: int, parts: int) -> Iterator[tuple[int, ...]]:
    """Yield each tuple of `parts` factors whose product divides a number."""
    if not parts:
        yield ()
        return
    for first in divisors(number):
        yield from ((first, *rest) for rest in _splits(number // first, parts - 1))


@functools.lru_cache(maxsize=256)
def coalesced(shape: Shape, threads: int, axis: int = -1, vector: int = 1) -> Layout:
    """Return the layout with the fewest registers in which warps move runs of `vector` elements along `axis`."""
    if math.prod(shape) == 1:
        return Layout(shape, ((),) * len(shape))
    others = [each for each in reversed(range(len(shape))) if shape[each] > 1 and each != axis % len(shape)]
    order = [axis % len(shape), *others]
    vector = math.gcd(vector, shape[axis])
    runs = [shape[axis] // vector, *(shape[each] for each in others)]

    def repeats(lanes: Shape, warps: Shape) -> list[int]:
        return [-(-run // (lane * warp)) for run, lane, warp in zip(runs, lanes, warps, strict=True)]

    def cost(split: tuple[Shape, Shape]) -> tuple[int, ...]:
        lanes, warps = split
        is_scattered = lanes[0] * vector < min(_COALESCED, shape[axis])
        return math.prod(repeats(*split)) << is_scattered, math.prod(lanes + warps), -lanes[0], warps[0]

    lanes, warps = min(itertools.product(_splits(WARP, len(runs)), _splits(threads // WARP, len(runs))), key=cost)
    axes: list[list[Digit]] = [[] for _ in shape]
    for place, (each, repeat) in enumerate(zip(order, repeats(lanes, warps), strict=True)):
        across = Digit(lanes[place], math.prod(lanes[:place])), Digit(warps[place], WARP * math.prod(warps[:place]))
        axes[each] = [Digit(1 if place else vector), *across, Digit(repeat)]
    return Layout.of(shape, axes)


def striped(shape: Shape, threads: int) -> Layout:
    """Return the layout in which element `n` of a 1-D tile belongs to thread `n % threads`."""
    (size,) = shape
    return Layout.of(shape, [[Digit(WARP, 1), Digit(threads // WARP, WARP), Digit(-(-size // threads))]])
