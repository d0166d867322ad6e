"""Sums of floats whose error does not grow with their length. All of this is device Python."""

from __future__ import annotations

import math
import sys
from typing import Any

import numpy as np

from bytewarp.tracer.library.exact_math import two_sum
from bytewarp.tracer.library.registry import implements
from bytewarp.tracer.semantics.slicing import unravel

_LANES, _BLOCK = 8, 128
"""NumPy's pairwise sum adds a block of up to 128 elements in 8 interleaved running sums."""


def array_sum(array: Any) -> Any:
    """Add blocks as NumPy does. Their sums are then added with compensation, which unlike halving needs no stack."""
    if array.dtype.kind in "biu":
        return sum(array.flat, np.uint64(0) if array.dtype.kind == "u" else np.int64(0))
    size, shape = array.size, array.shape
    total = lost = zero = np.float32(0) + array.dtype.type(0)
    end = size - (_LANES - 1)
    for first in range(0, end, _BLOCK):
        lanes = [zero] * _LANES
        for start in range(first, min(first + _BLOCK, end), _LANES):
            lanes = [part + array[unravel(start + lane, shape)] for lane, part in enumerate(lanes)]
        a, b, c, d, e, f, g, h = lanes
        total, lost = two_sum(total, ((a + b) + (c + d)) + ((e + f) + (g + h)) + lost)
        lost = lost if lost == lost else zero  # An infinite sum has lost nothing.
    for position in range(size // _LANES * _LANES, size):
        total += array[unravel(position, shape)]
    return array.dtype.type(total)


def plain_sum(iterable: Any, /, start: Any = 0) -> Any:
    total = start
    for item in iterable:
        total = total + item
    return total


def compensated_sum(iterable: Any, /, start: Any = 0) -> Any:
    """Neumaier's sum, which `sum` uses for Python's own floats from 3.12 on."""
    total, lost = start, 0.0
    for item in iterable:
        if type(item) is float and type(total) is float:
            total, error = two_sum(total, item)
            lost += error
        else:
            total = total + item
    return total + lost if lost and math.isfinite(lost) else total


implements(sum)(compensated_sum if sys.version_info >= (3, 12) else plain_sum)
