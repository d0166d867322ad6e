"""The facts about arrays that a kernel is specialised on, and the parameters that carry an array."""

from __future__ import annotations

import functools
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from bytewarp.runtime.memory.layout import byte_range
from bytewarp.tracer import types
from bytewarp.tracer.signature import ArrayType
from bytewarp.tracer.values.abstract import Layout, natural_alignment

VECTOR_BYTES = 16

_interned: dict[ArrayType, ArrayType] = {}


@dataclass(frozen=True)
class RecordType(ArrayType):
    """One element of a structured array. As in NumPy, it is a view, so the kernel can assign to its fields."""

    def _layout(self) -> Layout:
        return super()._layout()._replace(record=True)


class Facts(NamedTuple):
    """All that a launch needs to know of an array but its address."""

    type: ArrayType
    """Equal types are one object."""
    dimensions: bytes
    """The parameters that follow the pointer."""
    low: int
    high: int
    """Its bytes lie from `pointer + low` up to `pointer + high`."""


@functools.lru_cache(maxsize=4096)
def facts_of(dtype: np.dtype[Any], misalignment: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Facts:
    """Describe an array whose strides are in bytes, and whose address modulo `VECTOR_BYTES` is `misalignment`."""
    size = dtype.itemsize
    # A stride that no index multiplies can be any number.
    idle = [extent <= 1 or 0 in shape for extent in shape]
    strides = tuple(0 if unused and stride % size else stride for stride, unused in zip(strides, idle, strict=True))
    packed = misalignment % natural_alignment(dtype) != 0 or any(stride % size for stride in strides)
    unit = 1 if packed else size
    candidates = [axis for axis, stride in enumerate(strides) if stride == size and not idle[axis]]
    unit_axis = len(shape) - 1 if shape and idle[-1] else candidates[-1] if candidates else None
    passed = [stride for axis, stride in enumerate(strides) if axis != unit_axis]
    aligned = not packed and not any(number % VECTOR_BYTES for number in (misalignment, *passed))
    low, high = byte_range(0, shape, strides, size)
    numbers = [*shape, *(stride // unit for stride in passed)]
    small = max(map(abs, ((high - low) // unit, *numbers))) <= types.I32.maximum
    kind = ArrayType(dtype, len(shape), unit_axis, aligned, small, packed)
    dimensions = struct.pack(f"={len(numbers)}{'i' if small else 'q'}", *numbers)
    return Facts(_interned.setdefault(kind, kind), dimensions, low, high)


def overlapping(ranges: Sequence[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """Yield the positions of each pair of address ranges that share a byte."""
    for second, (low, high) in enumerate(ranges):
        for first in range(second):
            if max(low, ranges[first][0]) < min(high, ranges[first][1]):
                yield first, second
