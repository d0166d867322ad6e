"""Sums of floats whose error does not grow with their length. All of this is device Python."""

from __future__ import annotations

import math
import sys
from typing import Any

from bytewarp.tracer.context import Context
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.library.exact_math import two_sum
from bytewarp.tracer.library.numeric import is_constant
from bytewarp.tracer.library.registry import implements
from bytewarp.tracer.semantics.slicing import unravel
from bytewarp.tracer.values.abstract import Abstract, Range, Static

_LANES, _BLOCK = 8, 128
"""NumPy's pairwise sum adds a block of up to 128 elements in 8 interleaved running sums."""
_MAX_UNROLLED = 16


@Primitive
def positions(context: Context, start: Abstract, stop: Abstract, step: Any = 1) -> Range:
    """Return a range, which is unrolled if it is constant and short, so that it can index an array in registers."""
    is_short = isinstance(start, Static) and isinstance(stop, Static) and stop.value <= _MAX_UNROLLED
    return Range((start, stop, step), is_short)


def accurate_sum(term: Any, shape: tuple[int, ...], zero: Any) -> Any:
    """Return the sum of `term(index)` over the indices of a shape.

    A block is added as NumPy does. The sums of blocks are added with compensation, which unlike halving needs no stack.
    """
    size = math.prod(shape)
    total = lost = zero
    if len(shape) > 1 and not (is_constant(size) and 0 < size <= _BLOCK):
        for row in range(shape[0]):  # Row by row, so that no index needs a division.
            total, lost = _add(total, lost, accurate_sum(_within(term, row), shape[1:], zero))
        return total
    if size >= _LANES:
        end = size - (_LANES - 1)
        for first in positions(0, end, _BLOCK):
            lanes = [zero] * _LANES
            for start in positions(first, min(first + _BLOCK, end), _LANES):
                lanes = [part + term(unravel(start + lane, shape)) for lane, part in enumerate(lanes)]
            a, b, c, d, e, f, g, h = lanes
            total, lost = _add(total, lost, ((a + b) + (c + d)) + ((e + f) + (g + h)))
    for position in positions(size // _LANES * _LANES, size):
        total += term(unravel(position, shape))
    return total


def _within(term: Any, row: int) -> Any:
    return lambda index: term((row, *index))


def _add(total: Any, lost: Any, part: Any) -> tuple[Any, Any]:
    """Return the new total, and what its rounding lost. An infinite sum has lost nothing."""
    total, lost = two_sum(total, part + lost)
    return total, lost if lost == lost else type(lost)(0)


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
