"""Finds the arrays that a step on the host has just made, which `strict` refuses and `explain` lists."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

_MAX_ITEMS = 64


def _reference_count(holder: Sequence[Any], index: int) -> int:
    return sys.getrefcount(holder[index])


_UNSHARED = _reference_count([object()], 0)


def other_references(holder: Sequence[Any], index: int) -> int:
    """Return how many references there are to an item, apart from the holder's."""
    return _reference_count(holder, index) - _UNSHARED


def _has_own_memory(array: np.ndarray[Any, Any]) -> bool:
    """An array that was unpickled with protocol 5 views a bytearray which nothing else holds."""
    base: object = array.base
    return base is None or (isinstance(base, memoryview) and other_references([base.obj], 0) <= 1)


def largest_new_array(holder: Sequence[Any], owners: int) -> int:
    """Return the size of the largest array among some values that nothing refers to but this many known `owners`."""
    largest = 0
    for index in range(min(len(holder), _MAX_ITEMS)):
        if other_references(holder, index) <= owners:
            value = holder[index]
            if isinstance(value, np.ndarray):
                largest = max(largest, value.size if _has_own_memory(value) else largest_new_array([value.base], 1))
            elif isinstance(value, (tuple, list)):
                largest = max(largest, largest_new_array(value, 0))
            elif isinstance(value, dict):
                largest = max(largest, largest_new_array([*value.values()], 1))
    return largest
