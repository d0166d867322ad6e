"""Reduces tiles within each thread, then across lanes by shuffles, then across warps through shared memory."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence

from bytewarp.tiles.lower import memory
from bytewarp.tiles.lower.builder import Builder, Share
from bytewarp.tiles.lower.layouts import WARP, Digit, Layout, Shape
from bytewarp.tracer.mir.ir import Function, Value

States = dict[Shape, list[Value]]
"""The numbers of each partial result that a thread holds, by its offset."""
_SHUFFLED_WARPS = 16, 32
"""So many partial results are read one by each lane. Every thread reads all of any other number."""


def _within_thread(
    builder: Builder, combine: Function, shares: Sequence[Share], identities: Sequence[Value], axes: Sequence[int]
) -> States:
    """Merge pairwise, which keeps sums accurate and chains of dependent instructions short."""
    layout = shares[0].layout
    is_inside = builder.bounds_test(layout, [it if axis in axes else None for axis, it in enumerate(layout.shape)])
    groups = collections.defaultdict(list)
    for offset in layout.offsets():
        inside = is_inside(offset)
        state = [builder.select(inside, it.values[offset], none) for it, none in zip(shares, identities, strict=True)]
        groups[tuple(0 if axis in axes else place for axis, place in enumerate(offset))].append(state)

    def merged(states: list[list[Value]]) -> list[Value]:
        half = len(states) // 2
        return builder.paste(combine, [*merged(states[:half]), *merged(states[half:])]) if half else states[0]

    return {offset: merged(states) for offset, states in groups.items()}


def _shares(layout: Layout, like: Sequence[Share], states: States) -> list[Share]:
    return [Share(layout, it.type, {at: state[n] for at, state in states.items()}) for n, it in enumerate(like)]


def reduce(
    builder: Builder, combine: Function, shares: Sequence[Share], identities: Sequence[Value], axes: Sequence[int]
) -> list[Share]:
    """Merge states along some axes, which keep an extent of 1. Each tile holds one number of the states."""
    layout = shares[0].layout
    states = _within_thread(builder, combine, shares, identities, axes)
    for digit in (digit for axis in axes for digit in layout.axes[axis] if 0 < digit.step < WARP):
        for bit in range(digit.size.bit_length() - 1):
            for offset, state in states.items():
                states[offset] = builder.paste(combine, [*state, *builder.shuffle(state, digit.step << bit)])

    result = layout.projected(tuple(1 if axis in axes else extent for axis, extent in enumerate(layout.shape)))
    warps = {axis: [digit for digit in layout.axes[axis] if digit.step >= WARP] for axis in axes}
    if any(warps.values()):
        shape = tuple(
            math.prod(it.size for it in warps[n]) if n in axes else size for n, size in enumerate(layout.shape)
        )
        written = Layout.of(shape, [warps.get(axis, digits) for axis, digits in enumerate(layout.axes)])
        gathered = [[Digit(shape[n])] if n in axes else it for n, it in enumerate(layout.axes)]
        widest, has_lanes = max(axes, key=shape.__getitem__), any(it.step < WARP for it in result.thread_digits)
        if shape[widest] in _SHUFFLED_WARPS and not has_lanes:
            gathered[widest] = [Digit(shape[widest], 1)]
        partial = Layout.of(shape, gathered)
        views = memory.stage(builder, _shares(written, shares, states), [partial.fastest_axis] * len(shares))
        return reduce(builder, combine, [memory.read(builder, it, partial) for it in views], identities, axes)
    return _shares(result, shares, states)
