"""The functions of tiles that are device Python over NumPy's other calls: sorts, scans and products."""

from __future__ import annotations

from typing import Any

import numpy as np

from bytewarp.tracer.library import reduction_rules as rules
from bytewarp.tracer.library.compile_time import static_assert, unroll
from bytewarp.tracer.library.numeric import fold
from bytewarp.tracer.library.reductions import deliver
from bytewarp.tracer.library.sorting import precedes
from bytewarp.tracer.semantics.array_values import require
from bytewarp.tracer.semantics.broadcasting import broadcast_shapes, elementwise


def _positions(tile: Any) -> Any:
    """Return the positions along the last axis, as an array that any tile it meets takes in."""
    return np.arange(tile.shape[-1], dtype=np.int32)


def _takes_other(is_low: Any, key: Any, other: Any, place: Any = 0, other_place: Any = 0) -> Any:
    """Say whether one side of a comparator takes the other's element. Places break ties."""
    is_before, is_after = precedes(other, key), precedes(key, other)
    return (
        is_before | (~is_after & (other_place < place)) if is_low else is_after | (~is_before & (other_place > place))
    )


def _bitonic(keys: Any, places: Any) -> tuple[Any, Any]:
    """Sort along the last axis. Every comparator ascends, so those that reach beyond the end can be left out."""
    length, own, span = keys.shape[-1], _positions(keys), 2
    while span < 2 * length:
        mask, bit = span - 1, span >> 1
        while bit:
            partner = np.where(own ^ mask < length, own ^ mask, own)
            others = keys[..., partner]
            if places is None:
                takes = elementwise(_takes_other, own < partner, keys, others)
            else:
                other_places = places[..., partner]
                takes = elementwise(_takes_other, own < partner, keys, others, places, other_places)
                places = np.where(takes, other_places, places)
            keys = np.where(takes, others, keys)
            mask = bit = bit >> 1
        span *= 2
    return keys, places


def sort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    if axis is None:
        return sort(a.ravel())
    return np.moveaxis(_bitonic(np.moveaxis(a, axis, -1).copy(), None)[0], -1, axis)


def sort_in_place(self: Any, axis: int = -1, kind: Any = None, *, stable: Any = None) -> None:
    self[...] = sort(self, axis)


def argsort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    if axis is None:
        return argsort(a.ravel())
    keys = np.moveaxis(a, axis, -1).copy()
    places = np.zeros_like(keys, np.int32) + _positions(keys)
    return np.moveaxis(_bitonic(keys, places)[1].astype(np.int64), -1, axis)


def median(a: Any, axis: Any = None, out: Any = None, overwrite_input: bool = False, keepdims: bool = False) -> Any:
    static_assert(not isinstance(axis, tuple), "the median of a tile is taken along one axis, or of all its elements")
    values, along = (a.reshape(*[1] * (a.ndim - 1), -1), a.ndim - 1) if axis is None else (a, axis)
    ordered, length = sort(values, along), values.shape[along]
    last = np.take(ordered, [-1], along)
    middle = np.take(ordered, range((length - 1) // 2, length // 2 + 1), along).mean(along, keepdims=True)
    result = np.where(last == last, middle, fold(rules.inexact, a.dtype).type(np.nan))
    return deliver(result if keepdims else result.squeeze(axis), out)


def scan(function: Any, tiles: Any, axis: int) -> Any:
    """Combine each element with the one that is 1, 2, 4 and so on before it, as Hillis and Steele do."""
    count = len(tiles)
    static_assert(count, "tiles.scan needs at least one tile")

    def step(is_reached: Any, *numbers: Any) -> Any:
        earlier, later = numbers[:count], numbers[count:]
        merged = later
        if is_reached:
            merged = (function(earlier[0], later[0]),) if count == 1 else function(earlier, later)
            static_assert(len(merged) == count, "the function of tiles.scan returns a number for each tile")
            merged = tuple([later[place].dtype.type(merged[place]) for place in unroll(count)])
        return merged[0] if count == 1 else merged

    states = [np.moveaxis(tile, axis, -1).copy() for tile in np.broadcast_arrays(*tiles)]
    own = _positions(states[0])
    for power in unroll((len(own) - 1).bit_length()):
        before = [state[..., np.maximum(own - (1 << power), 0)] for state in states]
        merged = elementwise(step, own >= 1 << power, *before, *states)
        states = [merged] if count == 1 else [*merged]
    results = tuple([np.moveaxis(state, -1, axis) for state in states])
    return results[0] if count == 1 else results


def stacked_products(a: Any, b: Any) -> Any:
    """Return `a @ b` where one of them has more than two axes."""
    if b.ndim <= 2:
        product = a.reshape(-1, a.shape[-1]) @ b
        return product.reshape(*a.shape[:-1], *b.shape[1:])
    if a.ndim == 1:
        return b.mT @ a
    stack = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = np.broadcast_to(a, (*stack, *a.shape[-2:])), np.broadcast_to(b, (*stack, *b.shape[-2:]))
    return np.stack([a[place] @ b[place] for place in unroll(stack[0])])


def dot(a: Any, b: Any) -> Any:
    if not (np.ndim(a) and np.ndim(b)):
        return a * np.asarray(b) if np.ndim(a) else np.asarray(a) * b
    return a @ b if np.ndim(b) <= 2 else np.tensordot(a, b, (-1, -2))


def vecdot(x1: Any, x2: Any, /, *, axis: int = -1) -> Any:
    a, b = np.moveaxis(x1, axis, -1), np.moveaxis(x2, axis, -1)
    require(a.shape[-1] == b.shape[-1], f"shapes {a.shape} and {b.shape} are not aligned for a product")
    return np.einsum("...i,...i->...", a, b)


def cross(a: Any, b: Any, *, axis: int = -1) -> Any:
    a, b = np.moveaxis(a, axis, -1), np.moveaxis(b, axis, -1)
    require(a.shape[-1] == b.shape[-1] == 3, f"a cross product takes vectors of 3, not shapes {a.shape} and {b.shape}")
    following, last = [1, 2, 0], [2, 0, 1]
    return np.moveaxis(a[..., following] * b[..., last] - a[..., last] * b[..., following], -1, axis)
