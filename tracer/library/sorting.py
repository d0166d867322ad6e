"""Sorting, medians, searching and interpolation in one thread. Mostly device Python."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from bytewarp.tracer.library import reduction_rules as rules
from bytewarp.tracer.library.compile_time import static_assert, unroll
from bytewarp.tracer.library.iterables import first_position
from bytewarp.tracer.library.numeric import fold, is_constant
from bytewarp.tracer.library.products import flattened
from bytewarp.tracer.library.reductions import deliver
from bytewarp.tracer.library.registry import METHODS, composite, implements, member
from bytewarp.tracer.semantics.array_values import asarray, constant_shape, finished, finished_copy, keep, lazy, require
from bytewarp.tracer.semantics.broadcasting import elementwise, reduce_axes
from bytewarp.tracer.values.block_array import BlockArray

_MAX_UNROLLED_NETWORK = 32


def precedes(x: Any, y: Any) -> Any:
    """NumPy's order, in which a nan comes last."""
    return np.less(x, y) | ((y != y) & (x == x))


def _merge_exchange(length: int) -> Iterator[tuple[int, int]]:
    """Yield the pairs that Batcher's sorting network compares (Knuth's algorithm 5.2.2M).

    It needs no stack, and its steps do not depend on the elements, so the threads of a warp stay together.
    """
    top = 1 << max(length - 1, 0).bit_length() >> 1
    bit = top
    while bit:
        limit, wanted, distance = top, 0, bit
        while distance > 0:
            for low in range(length - distance):
                if low & bit == wanted:
                    yield low, low + distance
            limit, wanted, distance = limit >> 1, bit, limit - bit
        bit >>= 1


def _listed_network(length: int) -> tuple[tuple[int, int], ...]:
    return tuple(_merge_exchange(length))


def _network(length: int) -> Any:
    """A short network is a tuple of constants, so that the loop over it is unrolled and works in registers."""
    is_short = is_constant(length) and length <= _MAX_UNROLLED_NETWORK
    return fold(_listed_network, length) if is_short else _merge_exchange(length)


def _sort_vector(keys: Any, places: Any = None) -> None:
    """Sort in place. `places` is permuted alike and breaks ties, which makes the sort stable."""
    for low, high in _network(len(keys)):
        x, y = keys[low], keys[high]
        swaps = precedes(y, x)
        if places is not None:
            i, j = places[low], places[high]
            swaps |= ~precedes(x, y) & (j < i)
            places[low], places[high] = np.where(swaps, j, i), np.where(swaps, i, j)
        keys[low], keys[high] = np.where(swaps, y, x), np.where(swaps, x, y)


def _sort_places(keys: Any, places: Any) -> None:
    """Sort positions stably by the keys that are at them."""
    for low, high in _network(len(places)):
        i, j = places[low], places[high]
        swaps = precedes(keys[j], keys[i]) | (~precedes(keys[i], keys[j]) & (j < i))
        places[low], places[high] = np.where(swaps, j, i), np.where(swaps, i, j)


def for_each_vector(function: Any, axis: int, *arrays: Any) -> None:
    """Call a function on the 1-D views along an axis of some arrays of one shape."""
    moved = [np.moveaxis(array, axis, -1) for array in arrays]
    if moved[0].ndim == 1:
        function(*moved)
    else:
        for row in range(len(moved[0])):
            for_each_vector(function, -1, *[array[row] for array in moved])


@member(METHODS, "sort", np.ndarray)
def _sort_in_place(self: Any, axis: int = -1, kind: Any = None, *, stable: Any = None) -> None:
    for_each_vector(_sort_vector, axis, self)


@implements(np.sort)
def _sort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    return _sort(flattened(a)) if axis is None else finished(asarray(a), lambda copy: copy.sort(axis))


@implements(np.argsort)
@member(METHODS, "argsort", np.ndarray)
def _argsort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    if axis is None:
        return _argsort(flattened(a))
    a = asarray(a)
    if not (is_constant(a.size) and a.size <= _MAX_UNROLLED_NETWORK):
        places = lazy(a.shape, lambda *index: np.int64(index[axis]))
        return finished(places, lambda copy: for_each_vector(_sort_places, axis, a, copy))
    places = keep(lazy(a.shape, lambda *index: np.int32(index[axis])))
    for_each_vector(_sort_vector, axis, keep(a), places)  # Registers take no run-time index, so the keys move too.
    return places.astype(np.int64)


@composite(np.partition)
def _partition(a: Any, kth: Any, axis: Any = -1) -> Any:
    _require_rank(a, kth, axis)
    return np.sort(a, axis)


@composite(np.argpartition)
@member(METHODS, "argpartition", np.ndarray)
def _argpartition(a: Any, kth: Any, axis: Any = -1) -> Any:
    _require_rank(a, kth, axis)
    return np.argsort(a, axis)


def _require_rank(a: Any, kth: Any, axis: Any) -> None:
    length = np.size(a, axis)
    require(-length <= np.min(kth) and np.max(kth) < length, f"kth is out of bounds for an axis of {length}")


def _unsigned(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(f"u{dtype.itemsize}")


def _select(values: Any, rank: int) -> Any:
    """Return the float that sorting would put at `rank`, with no memory. Each pass decides one of its bits."""
    unsigned = fold(_unsigned, values.dtype).type
    sign = unsigned(1 << 8 * values.itemsize - 1)

    def number(key: Any) -> Any:
        """Keys ascend as their floats do. Those beyond the infinities stand for nans."""
        return (key ^ sign if key & sign else ~key).view(values.dtype)

    key, bit = unsigned(0), sign
    while bit:
        trial = number(key | bit)
        if np.count_nonzero(values < trial) <= rank and (trial == trial or key | bit < sign):
            key |= bit
        bit >>= 1
    return number(key)


def _neighbours(values: Any, low: int, high: int) -> tuple[Any, Any]:
    """Return the floats of two ranks that are equal or adjacent."""
    if is_constant(values.size) and values.size <= _MAX_UNROLLED_NETWORK:
        ordered = finished_copy(flattened(values), _sort_vector)
        return ordered[low], ordered[high]
    first = _select(values, low)
    if np.count_nonzero(values <= first) > high:
        return first, first
    return first, values.min(initial=math.inf, where=values > first)


def _median_of(values: Any, skips_nan: bool) -> Any:
    static_assert(values.dtype.kind != "c", "kernels take the median of real numbers only")
    result = fold(rules.inexact, values.dtype)
    values = values.astype(fold(rules.widened, result))
    count = int(np.count_nonzero(values == values)) if skips_nan else values.size
    if count == 0:
        return result.type(math.nan)
    low, high = _neighbours(values, (count - 1) // 2, count // 2)
    middle = low if count % 2 else (low + high) / 2
    return result.type(middle if skips_nan else np.where(np.isnan(values).sum(dtype=bool), math.nan, middle))


@implements(np.median)
def _median(a: Any, axis: Any = None, out: Any = None, overwrite_input: bool = False, keepdims: bool = False) -> Any:
    return deliver(reduce_axes(lambda values: _median_of(values, False), asarray(a), axis, keepdims), out)


@implements(np.nanmedian)
def _nanmedian(a: Any, axis: Any = None, out: Any = None, overwrite_input: bool = False, keepdims: bool = False) -> Any:
    return deliver(reduce_axes(lambda values: _median_of(values, True), asarray(a), axis, keepdims), out)


def _quantile_of(values: Any, q: Any) -> Any:
    """Interpolate linearly between two ranks, from the nearer one, as NumPy does."""
    static_assert(values.dtype.kind not in "bc", "a quantile is taken of real numbers")
    require(values.size > 0, "cannot take a quantile of no elements")
    require(0 <= q <= 1, "a quantile must be from 0 to 1, and a percentile from 0 to 100")
    if isinstance(q, (int, np.integer)):
        return values.max() if q else values.min()
    result = fold(rules.inexact, values.dtype).type
    values, place = values.astype(fold(rules.widened, np.dtype(result))), q * (values.size - 1)
    rank = int(place)
    (low, high), share = _neighbours(values, rank, min(rank + 1, values.size - 1)), place - rank
    between = low + (high - low) * share if share < 0.5 else high - (high - low) * (1 - share)
    return type(result(0) * q)(math.nan if np.isnan(values).any() else between)


@implements(np.quantile)
def _quantile(a: Any, q: Any, axis: Any = None, out: Any = None, *, keepdims: bool = False) -> Any:
    a = asarray(a)
    if isinstance(q, (tuple, list, np.ndarray)):
        q = asarray(q)
        each = [_quantile(a, q[position], axis, keepdims=keepdims) for position in unroll(constant_shape(q)[0])]
        return deliver(np.array(each), out)
    return deliver(reduce_axes(lambda values: _quantile_of(values, q), a, axis, keepdims), out)


@implements(np.percentile)
def _percentile(a: Any, q: Any, axis: Any = None, out: Any = None, *, keepdims: bool = False) -> Any:
    return _quantile(a, (asarray(q) if isinstance(q, (tuple, list)) else q) / 100, axis, out, keepdims=keepdims)


@composite(np.searchsorted)
@member(METHODS, "searchsorted", np.ndarray)
def _searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Any:
    a = asarray(a) if sorter is None else asarray(a)[sorter]
    static_assert(a.ndim == 1, "searchsorted searches a 1-D array")
    static_assert(side in ("left", "right"), "side must be 'left' or 'right'")
    if isinstance(a, BlockArray):
        values = asarray(v)[..., None]
        return (precedes(a, values) if side == "left" else ~precedes(values, a)).sum(-1)

    def search(value: Any) -> Any:
        if side == "left":
            return np.int64(first_position(0, len(a), lambda position: precedes(a[position], value)))
        return np.int64(first_position(0, len(a), lambda position: not precedes(value, a[position])))

    return elementwise(search, asarray(v))


@composite(np.digitize)
def _digitize(x: Any, bins: Any, right: bool = False) -> Any:
    bins, side = asarray(bins), "left" if right else "right"
    rises = np.all(bins[:-1] <= bins[1:])
    require(rises or np.all(bins[:-1] >= bins[1:]), "bins must be monotonically increasing or decreasing")
    found = _searchsorted(bins[:: 1 if rises else -1], x, side)
    return np.where(rises, found, len(bins) - found)


@composite(np.interp)
def _interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    xp, fp = asarray(xp), asarray(fp)
    static_assert(xp.ndim == 1 and fp.ndim == 1, "interp takes 1-D tables")
    static_assert(not any([isinstance(it, BlockArray) for it in (xp, fp)]), "interp's tables are arrays, not tiles")
    require((len(xp) == len(fp)) & (len(xp) > 0), f"interp needs tables of one length, not {len(xp)} and {len(fp)}")
    number = np.complex128 if fp.dtype.kind == "c" else np.float64

    def interpolate(given: Any) -> Any:
        at = np.float64(given)
        if at != at and len(xp) > 1:
            return number(at)
        above = first_position(0, len(xp), lambda position: not at < xp[position])
        if above == 0:
            return number(fp[0] if left is None else left)
        x0, y0 = np.float64(xp[above - 1]), number(fp[above - 1])
        if above == len(xp) or at == x0:
            return number(right) if right is not None and at > x0 else y0
        x1, y1 = np.float64(xp[above]), number(fp[above])
        slope = (y1 - y0) / (x1 - x0)
        y = slope * (at - x0) + y0
        if y != y:  # One end is infinite, so the other may still give a number.
            y = slope * (at - x1) + y1
        return y0 if y != y and y0 == y1 else y

    return elementwise(interpolate, asarray(x))
