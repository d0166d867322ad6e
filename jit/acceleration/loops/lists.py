"""The lists that a loop only appends to. Each iteration fills slots of its own, and the host then makes the items."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from bytewarp.acceleration.host.results import other_references
from bytewarp.acceleration.loops import outputs
from bytewarp.acceleration.loops.nest import Nest
from bytewarp.tracer.exact.containers import StandIn

_WORDS = 3
"""A number's slot holds the code of its kind, and the bits of its real and imaginary parts."""
_FILLED = 3
"""This is added to a code, so that only an empty slot has 0."""


def private_lists(nest: Nest, given: Sequence[Any]) -> dict[str, list[Any]]:
    """Return the lists that the loop appends to, if nothing else could see them grow."""
    places = {name: nest.inputs.index(name) for name in nest.appended}
    return {
        name: given[at] for name, at in places.items() if type(given[at]) is list and other_references(given, at) < 2
    }


def new_slots(iterations: int, room: int, shape: tuple[int, ...]) -> Any:
    """Return `room` empty slots for each iteration. The shape is () for numbers, or else a tuple's length."""
    return np.zeros((iterations, room, *shape, _WORDS), np.int64)


class Appender(StandIn):
    """Stands for a list during one iteration. Device Python."""

    methods = ("append",)
    __bool__ = StandIn._refuse

    def __init__(self, slots: Any, iteration: int) -> None:
        self.slots, self.count = slots[iteration], 0

    def append(self, item: Any) -> None:
        slot = self.slots[self.count]
        if slot.ndim == 1:
            _store(slot, item)
        else:
            assert isinstance(item, tuple) and len(item) == len(slot)
            for place, number in enumerate(item):
                _store(slot[place], number)
        self.count += 1


def _store(slot: Any, number: Any) -> None:
    code, whole, inexact = outputs.encode(number)
    slot[0], slot[1], slot[2] = code + _FILLED, whole | inexact.real.view(np.int64), inexact.imag.view(np.int64)


def items_in(slots: Any) -> list[Any]:
    """Return what was appended, in order."""
    rows = slots.reshape(-1, *slots.shape[2:])
    if not (filled := rows.reshape(len(rows), -1)[:, 0] != 0).all():
        rows = rows[filled]
    return _numbers(rows) if rows.ndim == 2 else list(zip(*map(_numbers, rows.swapaxes(0, 1)), strict=True))


def _numbers(rows: Any) -> list[Any]:
    return outputs.Left(rows[:, 1:].view(np.complex128)[:, 0], rows[:, 0] - _FILLED, rows[:, 1], None).each()
