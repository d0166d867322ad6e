"""Scans a tile one digit of its layout at a time: in registers, by shuffles, and across warps in shared memory."""

from __future__ import annotations

import itertools

from bytewarp.tiles.lower import memory
from bytewarp.tiles.lower.builder import Builder, Share
from bytewarp.tiles.lower.layouts import WARP, Digit, Layout, Shape
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Function, Value


class Scanner:
    """Padding comes after the elements along the axis, so it reaches none of their results."""

    def __init__(self, builder: Builder, combine: Function, identity: Value, axis: int) -> None:
        self._builder, self._region, self._identity, self._axis = builder, combine, identity, axis

    def inclusive(self, share: Share) -> Share:
        before = self._exclusive(share)
        return share._replace(values={at: self._combine(before[at], value) for at, value in share.values.items()})

    def _combine(self, earlier: Value, later: Value) -> Value:
        if earlier is self._identity or later is self._identity:
            return later if earlier is self._identity else earlier
        return self._builder.paste(self._region, [earlier, later])[0]

    def _with_digits(self, layout: Layout, extent: int, digits: list[Digit]) -> Layout:
        axes = [digits if axis == self._axis else it for axis, it in enumerate(layout.axes)]
        return Layout.of(self._at(layout.shape, extent), axes)

    def _at(self, offset: Shape, place: int) -> Shape:
        return (*offset[: self._axis], place, *offset[self._axis + 1 :])

    def _exclusive(self, share: Share) -> dict[Shape, Value]:
        """Scan the groups that the lowest digit counts through, and then their totals."""
        layout, axis = share.layout, self._axis
        if not layout.axes[axis]:
            return dict.fromkeys(share.values, self._identity)
        digit, *higher = layout.axes[axis]
        before, totals = (self._across_lanes if 0 < digit.step < WARP else self._in_turn)(share, digit)
        coarse = self._with_digits(layout, -(-layout.shape[axis] // digit.size), higher)
        carries = self._exclusive(Share(coarse, share.type, totals))
        return {at: self._combine(carries[self._at(at, at[axis] // digit.size)], it) for at, it in before.items()}

    def _across_lanes(self, share: Share, digit: Digit) -> tuple[dict[Shape, Value], dict[Shape, Value]]:
        builder, before, totals = self._builder, dict.fromkeys(share.values, self._identity), dict(share.values)
        for step in (digit.step << bit for bit in range(digit.size.bit_length() - 1)):
            is_upper = builder.calculate(ops.EQUAL, builder.digit(2, step), 1)
            for at, total in totals.items():
                (other,) = builder.shuffle([total], step)
                before[at] = builder.select(is_upper, self._combine(other, before[at]), before[at])
                totals[at] = self._combine(total, other)
        return before, {self._at(at, at[self._axis] // digit.size): total for at, total in totals.items()}

    def _in_turn(self, share: Share, digit: Digit) -> tuple[dict[Shape, Value], dict[Shape, Value]]:
        """Scan a digit of registers. One of warps becomes such a digit in every warp, which then picks its own."""
        builder, layout, axis, whole = self._builder, share.layout, self._axis, share
        if digit.step:
            digits = [Digit(digit.size), *layout.axes[axis][1:]]
            whole = memory.exchange(builder, share, self._with_digits(layout, layout.shape[axis], digits))
        before, totals = dict[Shape, Value](), {}
        for first in (at for at in whole.values if at[axis] % digit.size == 0):
            members = (self._at(first, first[axis] + place) for place in range(digit.size))
            group, total = list(itertools.takewhile(whole.values.__contains__, members)), self._identity
            for place, at in enumerate(group):
                if digit.step and place:
                    is_later = builder.calculate(ops.LESS, place - 1, builder.digit(*digit))
                    before[first] = builder.select(is_later, total, before[first])
                else:
                    before[at] = total
                total = self._combine(total, whole.values[at])
            totals[self._at(first, first[axis] // digit.size)] = total
        return before, totals
