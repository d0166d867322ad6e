"""Copies of short arrays in a thread's local memory, for operations that must not see later stores."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from bytewarp.tracer import types
from bytewarp.tracer.context import Context
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.semantics import arrays
from bytewarp.tracer.values.abstract import Abstract, Array, Static

MAX_ELEMENTS = 128


@Primitive
def _allocate_like(context: Context, array: Array) -> Abstract:
    """Return a 1-D local array with room for the elements of `array`, up to `MAX_ELEMENTS`."""
    extents = [extent.value if isinstance(extent, Static) else MAX_ELEMENTS for extent in array.shape]
    count, dtype = max(min(math.prod(extents), MAX_ELEMENTS), 1), array.dtype
    (pointer,) = context.emit(ops.LOCAL, [], [types.LOCAL], size=count * dtype.itemsize, alignment=16)
    copy = Array.contiguous(pointer, [count], dtype)
    return arrays.with_unit(context, copy, math.gcd(array.layout.unit, dtype.itemsize))


def flat_copy(array: Any) -> Any:
    """Device Python: the elements in C order, or the first `MAX_ELEMENTS` of them."""
    copy = _allocate_like(array)[: array.size]
    for position in range(len(copy)):
        copy[position] = array.flat[position]
    return copy


def _checksum(previous: Any, item: Any) -> Any:
    for part in (item.real, item.imag):
        bits = part.astype(np.int64) if item.dtype.kind in "biu" else np.float64(part).view(np.int64)
        previous = (previous ^ previous >> 29 ^ bits) * np.int64(0x2545F4914F6CDD1D)
    return previous


class Snapshot:
    """Device Python: iterates over the numbers that an array holds now, however it is written later.

    An array that is too long to copy is read in place, and a pass fails at its end if it has seen other numbers.
    """

    def __init__(self, array: Any) -> None:
        self.array, self.copy, self.checksum = array, flat_copy(array), np.int64(0)
        if array.size > MAX_ELEMENTS:
            for item in array.flat:
                self.checksum = _checksum(self.checksum, item)

    def __iter__(self) -> Iterator[Any]:
        size, seen = self.array.size, np.int64(0)
        for position in range(size):
            if size > MAX_ELEMENTS:
                item = self.array.flat[position]
                seen = _checksum(seen, item)
            else:
                item = self.copy[position]
            yield item
        if seen != self.checksum:
            raise ValueError(f"an array of {size} elements was written during a loop that needs its old elements")
