"""Rearranges tiles without shared memory, where their layouts allow: in each thread's registers, or by shuffles."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bytewarp.lowering.requests import VECTOR_BYTES
from bytewarp.tiles.lower.builder import Builder, Share
from bytewarp.tiles.lower.layouts import WARP, Digit, Layout, Shape, divisors, strides_of
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Operation, Value, zero

_MAX_COPIED = 32
"""The most registers that a tile which fewer threads than a warp share may take, in order to save a move."""


class Affine(NamedTuple):
    """A gather whose element at an index is the source's at `start + index @ strides` in C order."""

    source: Shape
    shape: Shape
    start: int
    strides: Shape
    window: tuple[int, int, int] | None
    """An axis, and the range along it outside of which the elements do not matter."""

    @classmethod
    def of(cls, gather: Operation, source: Shape) -> Affine | None:
        if (affine := gather.attributes.get("affine")) is None:
            return None
        return cls(source, gather.attributes["shape"], affine[0], affine[1], gather.attributes.get("window"))

    def forward(self, source: Layout) -> Layout | None:
        """Return a layout for the result in which each thread has only elements that it already holds."""
        result = _carried(source, strides_of(self.source), self.shape, self.strides)
        return result if result and self.registers(source, result) is not None else None

    def backward(self, result: Layout) -> Layout | None:
        source = _carried(result, self.strides, self.source, strides_of(self.source))
        # A small slice that many threads hold copies of would give each of them a copy of most of its source.
        if source and source.registers > _MAX_COPIED and math.prod(it.size for it in source.thread_digits) < WARP:
            return None
        return source if source and self.registers(source, result) is not None else None

    def registers(self, source: Layout, result: Layout) -> dict[Shape, Shape] | None:
        """Return the source's register for each of the result's that matters, if that is the same in all threads."""
        threads = math.lcm(*(it.size * it.step for it in (*source.thread_digits, *result.thread_digits)))
        held, (before, after), found = set(source.offsets()), (_corners(it, threads) for it in (source, result)), {}
        low, high = np.zeros(len(self.shape), int), np.array(self.shape, int)
        if self.window:
            low[self.window[0]], high[self.window[0]] = self.window[1:]
        for offset in result.offsets():
            index = after + np.array(offset, int)
            if (matters := ((low <= index) & (index < high)).all(1)).any():
                places = np.unravel_index(self.start + index[matters] @ np.array(self.strides, int), self.source)
                distances = np.transpose(places) - before[matters]
                found[offset] = tuple(distances[0].tolist())
                if found[offset] not in held or (distances != distances[0]).any():
                    return None
        return found


def _corners(layout: Layout, threads: int) -> np.ndarray[tuple[int, ...], np.dtype[np.int64]]:
    """Return each thread's first position, as a row."""
    ranks, corners = np.arange(threads), np.zeros((threads, len(layout.shape)), np.int64)
    for axis in range(len(layout.shape)):
        for (size, step), weight in layout.weighted(axis):
            corners[:, axis] += ranks // step % size * weight if step else 0
    return corners


def _prime_digits(layout: Layout, strides: Sequence[int]) -> Iterator[tuple[Digit, int]]:
    """Yield the prime factors of the threads' digits, each with the distance in C order for which it stands."""
    for axis, stride in enumerate(strides):
        for (size, step), weight in layout.weighted(axis):
            while step and size > 1:
                prime = divisors(size)[1]
                yield Digit(prime, step), weight * stride
                size, step, weight = size // prime, step * prime, weight * prime


def _carried(layout: Layout, strides: Sequence[int], shape: Shape, new_strides: Sequence[int]) -> Layout | None:
    """Return the layout of another shape in which each of the threads' digits stands for the same distance."""
    placed: list[list[tuple[int, Digit]]] = [[] for _ in shape]
    for digit, distance in _prime_digits(layout, strides):
        fits = (n for n, it in enumerate(new_strides) if 0 < it <= distance < it * shape[n] and distance % it == 0)
        if (axis := next(fits, None)) is None:
            return None
        placed[axis].append((distance // new_strides[axis], digit))
    axes = []
    for extent, found in zip(shape, placed, strict=True):
        digits, reached = list[Digit](), 1
        for weight, digit in sorted(found):
            if weight % reached:
                return None
            digits, reached = [*digits, Digit(weight // reached), digit], weight * digit.size
        axes.append([*digits, Digit(-(-extent // reached))])
    return Layout.of(shape, axes)


def gather(affine: Affine, source: Share, layout: Layout) -> Share | None:
    """Return the result of a gather if every thread already holds its share."""
    if (registers := affine.registers(source.layout, layout)) is None:
        return None
    values = {at: source.values[registers[at]] if at in registers else zero(source.type) for at in layout.offsets()}
    return Share(layout, source.type, values)


def widened(builder: Builder, share: Share, axis: int) -> Share:
    """Return a product's sums with 16 bytes of neighbours in each thread, and any other share as it is.

    Four lanes hold a run of each row. Each step exchanges one bit of the lane for one bit of the register.
    """
    layout, type = share.layout, share.type
    run, lanes, repeats, *rest = layout.axes[axis] + (Digit(1),) * 3
    factor, per_word = VECTOR_BYTES // (run.size * type.size), max(4 // type.size, 1)
    if run.step or repeats.step or lanes != Digit(4, 1) or factor not in (2, 4) or repeats.size % factor:
        return share
    if layout.capacity(axis) != layout.shape[axis] or run.size * type.size * factor != VECTOR_BYTES:
        return share

    def moved(offset: Shape, distance: int) -> Shape:
        return (*offset[:axis], offset[axis] + distance, *offset[axis + 1 :])

    firsts, span = [it for it in layout.offsets() if it[axis] % per_word == 0], run.size * lanes.size
    runs = {at: [share.values[moved(at, step)] for step in range(per_word)] for at in firsts}
    words = {at: builder.pack(values) if per_word > 1 else values[0] for at, values in runs.items()}
    for bit in (1, 2)[: factor // 2]:
        is_upper = builder.calculate(ops.EQUAL, builder.digit(2, bit), 1)
        for low in (it for it in firsts if not it[axis] // span & bit):
            high = moved(low, bit * span)
            (other,) = builder.shuffle([builder.select(is_upper, words[low], words[high])], bit)
            words[low] = builder.select(is_upper, other, words[low])
            words[high] = builder.select(is_upper, words[high], other)
    values: dict[Shape, Value] = {}
    for at, word in words.items():
        start = moved(at, at[axis] // span % factor * (run.size - span))
        elements = builder.unpack_word(word, type) if per_word > 1 else [word]
        values |= {moved(start, step): element for step, element in enumerate(elements)}
    digits = [Digit(run.size * factor), Digit(4 // factor, factor), Digit(factor, 1), Digit(repeats.size // factor)]
    axes = [[*digits, *rest] if each == axis else it for each, it in enumerate(layout.axes)]
    return Share(Layout.of(layout.shape, axes), type, values)
