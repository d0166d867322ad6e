"""NumPy's functions that pick, place or count elements by their values or by indices. All of this is device Python."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from bytewarp.tracer.library import reduction_rules as rules
from bytewarp.tracer.library.array_creation import axis_of, extents_of
from bytewarp.tracer.library.compile_time import static_assert, unroll
from bytewarp.tracer.library.numeric import fold
from bytewarp.tracer.library.products import flattened
from bytewarp.tracer.library.registry import METHODS, composite, implements, member
from bytewarp.tracer.semantics.array_values import asarray, empty, lazy, require
from bytewarp.tracer.semantics.broadcasting import elementwise
from bytewarp.tracer.semantics.slicing import unravel


def _in_range(indices: Any, length: int, mode: str) -> Any:
    static_assert(mode in ("raise", "wrap", "clip"), "mode must be 'raise', 'wrap' or 'clip'")
    if mode == "raise":
        return indices
    return np.int64(indices) % length if mode == "wrap" else np.clip(np.int64(indices), 0, length - 1)


@composite(np.take)
@member(METHODS, "take", np.ndarray)
def _take(a: Any, indices: Any, axis: int | None = None, *, mode: str = "raise") -> Any:
    array = flattened(a) if axis is None else asarray(a)
    along, given = axis_of(axis or 0, array.ndim), asarray(indices)
    static_assert(given.dtype.kind in "iu", "take needs indices that are integers")
    taken = array[(*[slice(None)] * along, _in_range(given if given.ndim else indices, array.shape[along], mode))]
    return taken if given.ndim or array.ndim == 1 else taken.copy()


def _index_along(shape: tuple[int, ...], indices: Any, axis: int) -> tuple[Any, ...]:
    """Return the index that has `indices` on one axis, and every position on the others."""
    fits = indices.ndim == len(shape) and indices.dtype.kind in "iu"
    static_assert(fits, "the indices must be integers, with as many axes as the array")
    lines = [np.arange(extent)[(..., *[None] * (len(shape) - 1 - each))] for each, extent in enumerate(shape)]
    lines[axis_of(axis, len(shape))] = indices
    return tuple(lines)


@implements(np.take_along_axis)
def _take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Any:
    array = flattened(arr) if axis is None else asarray(arr)
    return array[_index_along(array.shape, asarray(indices), axis or 0)]


@implements(np.put_along_axis)
def _put_along_axis(arr: Any, indices: Any, values: Any, axis: int) -> None:
    arr[_index_along(arr.shape, asarray(indices), axis)] = values


@composite(np.copyto)
def _copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    is_weak = type(src) in (bool, int, float, complex)
    source = asarray(src, np.result_type(dst.dtype, type(src)(0)) if is_weak else None)
    fits = np.can_cast(source.dtype, dst.dtype, casting)
    static_assert(fits, f"cannot copy {source.dtype} to {dst.dtype} under the rule {casting!r}")
    if where is True:
        dst[...] = source
    else:
        static_assert(asarray(where).dtype == np.bool_, "`where` must hold bools")
        dst[...] = np.where(where, source.astype(dst.dtype), dst)


@composite(np.select)
def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    static_assert(0 < len(condlist) == len(choicelist), "select needs one choice for each condition")
    static_assert(all([asarray(it).dtype == np.bool_ for it in condlist]), "select's conditions must hold bools")
    choices = [asarray(it) if isinstance(it, (tuple, list)) else it for it in (*choicelist, default)]
    number = np.result_type(*choices).type
    result = number(choices[-1])
    for place in unroll(len(condlist) - 1, -1, -1):
        result = np.where(condlist[place], number(choices[place]), result)
    return result


@composite(np.isin)
def _isin(element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False) -> Any:
    return (asarray(element)[..., None] == flattened(test_elements)).any(-1) != invert


implements(np.argwhere)(lambda a: np.stack(np.nonzero(a), -1))


def _require_within(position: Any, length: int) -> int:
    require(0 <= position < length, f"index {position} is out of bounds for size {length}")
    return operator.index(position)


@composite(np.unravel_index)
def _unravel_index(indices: Any, shape: Any) -> Any:
    extents = extents_of(shape)

    def coordinate(axis: int) -> Any:
        return lambda position: np.int64(unravel(_require_within(position, math.prod(extents)), extents)[axis])

    return tuple([elementwise(coordinate(axis), indices) for axis in range(len(extents))])


@composite(np.ravel_multi_index)
def _ravel_multi_index(multi_index: Any, dims: Any, mode: str = "raise") -> Any:
    extents = extents_of(dims)

    def position(*index: Any) -> Any:
        static_assert(len(index) == len(extents), "ravel_multi_index needs one index for each axis")
        total = 0
        for axis, at in enumerate(index):
            total = total * extents[axis] + _require_within(_in_range(at, extents[axis], mode), extents[axis])
        return np.int64(total)

    return elementwise(position, *multi_index)


def _tally(length: int, bin_of: Any, values: Any, weights: Any, dtype: Any) -> Any:
    """Count the elements in each bin, or add their weights. A bin beyond the range takes nothing."""
    totals, values = empty(length, dtype), flattened(values)
    terms = lazy(values.shape, lambda position: 1) if weights is None else flattened(weights)
    for position in range(len(values)):
        if 0 <= (place := bin_of(values[position])) < length:
            totals[place] += terms[position]
    return totals


@implements(np.bincount)
def _bincount(x: Any, /, weights: Any = None, minlength: int = 0) -> Any:
    x = asarray(x)
    static_assert(x.ndim == 1 and x.dtype.kind in "biu", "bincount takes a 1-D array of integers")
    require(weights is None or np.shape(weights) == x.shape, "the weights must have the shape of the array")
    require(x.min(initial=0) >= 0 and minlength >= 0, "bincount takes no negative numbers")
    length = max(int(x.max()) + 1 if x.size else 0, minlength)
    return _tally(length, int, x, weights, np.int64 if weights is None else np.float64)


def _even_edges(a: Any, bins: int, limits: Any) -> Any:
    require(bins > 0, "a histogram has at least one bin")
    low, high = (a.min(), a.max()) if limits is None else limits
    require(low <= high and np.isfinite(low) and np.isfinite(high), "a histogram's range must be finite and ascend")
    dtype, margin = fold(rules.inexact, np.result_type(low, high, a)), 0.5 * bool(low == high)
    return np.linspace(low - margin, high + margin, bins + 1, dtype=dtype)


@implements(np.histogram)
def _histogram(a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None) -> Any:
    static_assert(not isinstance(bins, str), "in a kernel, `bins` is a number or the edges")
    a = asarray(a)
    require(weights is None or np.shape(weights) == a.shape, "the weights must have the shape of the array")
    edges = asarray(bins) if np.ndim(bins) else _even_edges(a, bins, range)
    require(np.all(edges[:-1] <= edges[1:]), "bins must increase monotonically")

    def bin_of(value: Any) -> Any:
        return np.searchsorted(edges, value, "right") - 1 if value != edges[-1] else np.int64(len(edges) - 2)

    dtype = np.dtype(np.int64) if weights is None else asarray(weights).dtype
    totals = _tally(len(edges) - 1, bin_of, a, weights, dtype)
    return totals / np.diff(edges).astype(np.float64) / totals.sum() if density else totals, edges
