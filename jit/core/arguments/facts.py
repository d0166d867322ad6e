"""The facts about arrays that a kernel is specialised on, and the parameters that carry an array."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from bytewarp.errors import LaunchError
from bytewarp.runtime import DeviceArray
from bytewarp.runtime.memory.layout import address_of, byte_range
from bytewarp.tracer import types
from bytewarp.tracer.signature import ArrayType
from bytewarp.tracer.values.abstract import Layout, natural_alignment

VECTOR_BYTES = 16


@dataclass(frozen=True)
class RecordType(ArrayType):
    """One element of a structured array. As in NumPy, it is a view, so the kernel can assign to its fields."""

    def _layout(self) -> Layout:
        return super()._layout()._replace(record=True)


class Strided(NamedTuple):
    """Where an array's elements are. Strides are in bytes."""

    pointer: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]

    @classmethod
    def of(cls, array: DeviceArray | np.ndarray[Any, Any]) -> Strided:
        pointer = address_of(array) if isinstance(array, np.ndarray) else array.pointer
        return cls(pointer, array.shape, array.strides, array.dtype)

    @property
    def byte_range(self) -> tuple[int, int]:
        return byte_range(self.pointer, self.shape, self.strides, self.dtype.itemsize)


class Facts(NamedTuple):
    """All that a launch needs to know of an array but its address."""

    type: ArrayType
    dimensions: tuple[int, ...]
    """The parameters that follow the pointer."""
    low: int
    high: int
    """Its bytes lie from `pointer + low` up to `pointer + high`."""


def derive_facts(pointer: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype[Any]) -> Facts:
    """Describe an array whose strides are in bytes. Plans trace this on symbolic integers."""
    size = dtype.itemsize
    # A stride that no index multiplies can be any number.
    idle = [extent <= 1 for extent in shape]
    if 0 in shape:
        idle = [True] * len(shape)
    candidates = [axis for axis, stride in enumerate(strides) if not idle[axis] and stride == size]
    strides = tuple(0 if unused and stride % size else stride for stride, unused in zip(strides, idle, strict=True))
    unit_axis = len(shape) - 1 if shape and idle[-1] else candidates[-1] if candidates else None
    passed = [stride for axis, stride in enumerate(strides) if axis != unit_axis]
    packed = pointer % natural_alignment(dtype) != 0 or any(stride % size for stride in strides)
    aligned = not packed and not any(number % VECTOR_BYTES for number in (pointer, *passed))
    unit = 1 if packed else size
    low, high = byte_range(0, shape, strides, size)
    steps, limit = [stride // unit for stride in passed], types.I32.maximum
    small = all(number <= limit for number in (*shape, (high - low) // unit)) and all(abs(it) <= limit for it in steps)
    return Facts(ArrayType(dtype, len(shape), unit_axis, aligned, small, packed), (*shape, *steps), low, high)


_cached_facts = functools.lru_cache(maxsize=4096)(derive_facts)


def array_facts(name: str, array: DeviceArray) -> Facts:
    """Describe the array argument `name`, or refuse its dtype."""
    if not types.is_supported(array.dtype):
        raise LaunchError(f"argument {name!r} has dtype {array.dtype}, which kernels cannot use")
    return _cached_facts(array.pointer % VECTOR_BYTES, tuple(array.shape), tuple(array.strides), array.dtype)


def overlaps(first: tuple[int, int], second: tuple[int, int]) -> bool:
    """Return whether two address ranges share a byte."""
    (low, high), (start, end) = first, second
    # Both differences are negative. As one comparison, it leaves a plan free to take the arrays in either order.
    return (low - end) & (start - high) < 0 and low < high and start < end


def overlapping(ranges: Sequence[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """Yield the positions of each pair of address ranges that share a byte."""
    for first, second in itertools.combinations(range(len(ranges)), 2):
        if overlaps(ranges[first], ranges[second]):
            yield first, second
