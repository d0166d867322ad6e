"""The order in memory of a result's axes, which NumPy shows on tiny arrays that lie as the operands do."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from bytewarp.acceleration.arrays.buffers import Array, Shape

Order = tuple[int, ...] | None
"""An array's axes from the largest stride to the smallest, or None for C's order."""


@functools.lru_cache(maxsize=1024)
def miniature(shape: Shape, strides: Shape) -> Array:
    """Return a tiny array whose axes lie in the same order."""
    ranks = sorted({0, *map(abs, strides)})
    small = tuple(stride and 1 << ranks.index(abs(stride)) - 1 for stride in strides)
    return np.ndarray(tuple(min(extent, 2) for extent in shape), bool, np.zeros(sum(small) + 1, bool), 0, small)


def order_of(result: Array) -> Order:
    if result.flags.c_contiguous:
        return None
    return tuple(sorted(range(result.ndim), key=lambda axis: -result.strides[axis]))


def order_like(array: Array, order: Any) -> Order:
    if order == "C" or (array.flags.c_contiguous and order == "K"):
        return None
    return order_of(np.empty_like(miniature(array.shape, array.strides), order=order))


@functools.lru_cache(maxsize=4096)
def joint_layout(*layouts: tuple[Shape, Shape]) -> tuple[Shape, Order]:
    """Return the shape and order of an elementwise result, given each array's shape and strides."""
    shape = np.broadcast_shapes(*(shape for shape, _ in layouts))
    if len(shape) < 2 or 0 in shape:
        return shape, None
    return shape, order_of(np.nditer([*(miniature(*layout) for layout in layouts), None]).operands[-1])
