"""Takes apart the iterator of a `for` loop, so that a kernel can compute any iteration's item."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from bytewarp.acceleration.arrays.nodes import Unsupported
from bytewarp.acceleration.host.results import other_references

Item = tuple[Any, ...]
"""("count", part), ("stride", part), ("element", part) or ("tuple", *items)."""
_RANGE_ITERATOR, _ARRAY_ITERATOR = type(iter(range(0))), type(iter(np.empty(1)))


def take_apart(holder: Sequence[Any], place: int, values: dict[str, Any], owners: int = 1) -> tuple[Item, int]:
    """Describe what `holder[place]` yields, put its parts in `values`, and count its items.

    A kernel does not use the iterator up, so nothing may refer to it but `holder` and its known `owners`.
    """
    kind, number = type(holder[place]), len(values)
    if kind not in (_RANGE_ITERATOR, _ARRAY_ITERATOR, enumerate, zip):
        raise Unsupported("the loop is not over a range or an array")
    if other_references(holder, place) > owners:
        raise Unsupported("other code can use the iterator")
    _, parts, *state = holder[place].__reduce__()
    if any(state):
        raise Unsupported("the iterator is strict, or has been used")
    if kind is _RANGE_ITERATOR:
        values[f"$part{number}"], values[f"$step{number}"] = parts[0].start, parts[0].step
        return ("count" if parts[0].step == 1 else "stride", number), len(parts[0])
    if kind is _ARRAY_ITERATOR:
        if type(parts[0]) is not np.ndarray:
            raise Unsupported("the loop is not over a range or an array")
        values[f"$part{number}"] = parts[0]
        return ("element", number), len(parts[0])
    if kind is enumerate:
        values[f"$part{number}"] = parts[1]
        item, count = take_apart(parts, 0, values)
        return ("tuple", ("count", number), item), count
    items = [take_apart(parts, n, values, 0) for n in range(len(parts))]  # This tuple is the zip's own.
    return ("tuple", *(item for item, _ in items)), min((count for _, count in items), default=0)
