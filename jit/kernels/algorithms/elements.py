"""Numbers and records as values in registers, and the function that combines two of them.

A record's value is a tuple of its fields' values, and a sub-array's is a tuple of its rows' values.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

import bytewarp as bw
from bytewarp.kernels.arrays import Array


def value_of(item: Any, dtype: np.dtype[Any], shape: tuple[int, ...] = ()) -> Any:
    """Convert a number, a record or a sequence of fields to a value of `dtype`, on the host or in a kernel."""
    if shape:
        return tuple([value_of(item[n], dtype, shape[1:]) for n in range(shape[0])])
    if dtype.names is None:
        return dtype.type(item)
    if isinstance(item, tuple):
        assert len(item) == len(dtype.names), "a record needs one value for each field"
    return tuple([value_of(item[n], dtype[n].base, dtype[n].shape) for n in range(len(dtype.names))])


def write(array: Array, index: Any, value: Any) -> None:
    """Store a value as `array[index]`, which is a number, a record or a sub-array."""
    if isinstance(value, tuple):
        for n, part in enumerate(value):
            write(array[index], n, part)
    else:
        array[index] = value


def _as_element(value: Any, dtype: np.dtype[Any]) -> Any:
    """Return what indexing an array gives, so that a user's function can name a record's fields."""
    if dtype.names is None:
        return value
    cell = bw.local(1, dtype)
    write(cell, 0, value)
    return cell[0]


@dataclass(frozen=True)
class Operator:
    """An associative function on values of `dtype`."""

    function: Any
    dtype: np.dtype[Any]

    def __call__(self, left: Any, right: Any) -> Any:
        result = bw.checked(self.function, _as_element(left, self.dtype), _as_element(right, self.dtype))
        if self.dtype.kind in "biu":
            exact = not isinstance(result, (float, np.floating))
            bw.static_assert(exact, "the function makes a float of two integers; give a float type as `dtype`")
        return value_of(result, self.dtype)

    def read(self, line: Array, start: int, count: int, aligned: bool = False) -> Any:
        """Return the values of `count` elements. If they are `aligned`, one instruction loads them."""
        items = bw.load(line, start, count) if aligned else [line[start + n] for n in range(count)]
        return tuple([value_of(item, self.dtype) for item in items])
