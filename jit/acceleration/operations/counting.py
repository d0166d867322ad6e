"""Sums into bins that indices choose: `bincount`, `histogram` and `add.at`."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from bytewarp.acceleration.arrays import nodes
from bytewarp.acceleration.arrays.buffers import Array, Shape
from bytewarp.acceleration.arrays.engine import Engine
from bytewarp.acceleration.arrays.nodes import BOOL, FLOAT, INDEX, Node, Unsupported
from bytewarp.acceleration.operations.elementwise import anywhere
from bytewarp.acceleration.operations.indexing import AdvancedIndex, arrays_in
from bytewarp.acceleration.operations.launching import flat, run_algorithm
from bytewarp.acceleration.operations.registry import HOST, array_operand, do, handles, is_for_numpy, on_host
from bytewarp.acceleration.operations.searching import places_in
from bytewarp.kernels.algorithms.histogram import add_to_bins


def _tally(engine: Engine, places: Array, values: Array | None, shape: Shape, dtype: np.dtype[Any]) -> Array:
    """Return the sum of the values at each flat place, or how often it occurs. A negative place is left out."""
    totals, inputs = engine.new(shape, dtype).root, [flat(engine, places, INDEX)]
    if values is not None:
        inputs.append(flat(engine, np.broadcast_to(values, places.shape) if values.ndim else values, dtype))
    run_algorithm(engine, functools.partial(add_to_bins, engine.on_gpu), inputs, [totals.reshape(-1)])
    return totals


def _has_no_bin(place: Any, size: Any) -> Any:
    return (place < 0) | (place >= size)


@handles(np.bincount)
def _bincount(engine: Engine, x: Any, /, weights: Any = None, minlength: int = 0) -> Any:
    x, weights = array_operand(x), None if weights is None else array_operand(weights)
    if is_for_numpy(engine, x, weights):
        return HOST
    if x.ndim != 1 or not np.can_cast(x.dtype, INDEX) or (weights is not None and weights.shape != x.shape):
        raise Unsupported("kernels count a vector of integers, with a weight for each or for none")
    size = range(minlength).stop
    if size <= 0 or anywhere(engine, nodes.apply(_has_no_bin, BOOL, engine.node(x), size)):
        size = max(int(do(engine, np.max, x)) + 1, size)
        if minlength < 0 or (x.dtype.kind == "i" and do(engine, np.min, x) < 0):
            raise Unsupported("a bin is negative")
    return _tally(engine, x, weights, (size,), INDEX if weights is None else FLOAT)


def _in_bins(x: Any, first: Any, last: Any, count: Any) -> Any:
    """Return how many bins' widths a number lies past the first edge."""
    return (np.float64(x) - first) * (count / (np.float64(last) - first))


def _guess(x: Any, first: Any, last: Any, count: Any) -> Any:
    place = _in_bins(x, first, last, count)
    return np.int64(min(place, np.float64(count - 1))) if place > 0 else np.int64(0)


def _corrected(guess: Any, x: Any, below: Any, above: Any) -> Any:
    return guess - np.int64(x < below) + np.int64(x >= above)


def _within(place: Any, x: Any, first: Any, last: Any, last_bin: Any) -> Any:
    return np.where((x >= first) & (x <= last), min(place, last_bin), -1)


def _edge(index: Any, low: Any, high: Any, count: Any) -> Any:
    """Space the edges as `np.linspace` does. NumPy widens a range that holds only one number."""
    first, last = (low - 0.5, high + 0.5) if low == high else (low * 1.0, high * 1.0)
    return last if index == count else type(last)(index) * ((last - first) / type(last)(count)) + first


def _is_astray(edge: Any, index: Any, first: Any, last: Any, count: Any) -> Any:
    return np.logical_not(abs(_in_bins(edge, first, last, count) - index) <= 0.25)


def _spanning_edges(engine: Engine, a: Array, count: int) -> Array:
    """Return edges from the least element to the greatest, which one reduction finds, and the host never sees."""
    reverse, x = np.negative if a.dtype.kind == "f" else np.invert, engine.load(a)
    is_second = nodes.cast(nodes.position((2, *[1] * a.ndim), 0), BOOL)
    ends = engine.new((2,), a.dtype).root
    both = nodes.select(is_second, x, nodes.apply(reverse, a.dtype, x))
    engine.reduce(both, tuple(range(1, a.ndim + 1)), ends, np.maximum)
    low, high = nodes.apply(reverse, a.dtype, engine.load(ends[:1])), engine.load(ends[1:])
    return engine.result(nodes.apply(_edge, np.result_type(a, 1.0), nodes.position((count + 1,)), low, high, count))


def _even_bins(engine: Engine, a: Array, count: int, limits: Any) -> tuple[Array, Array]:
    """Return the edges, and each element's bin. Arithmetic finds that or its neighbour, and the edges decide."""
    if limits is None and count > 0:
        edges = _spanning_edges(engine, a, count)
        given = engine.load(edges), nodes.position(edges.shape), *_ends(engine, edges), count
        is_astray = anywhere(engine, nodes.apply(_is_astray, BOOL, *given))
    else:
        edges = np.histogram_bin_edges(np.empty(0, a.dtype), count, limits)
        with np.errstate(all="ignore"):
            is_astray = _is_astray(edges, np.arange(count + 1), edges[0], edges[-1], count).any()
    if is_astray or edges.dtype != np.result_type(a, 1.0):
        raise Unsupported("the bins are too narrow or too wide for the data's dtype, or of another")
    x = nodes.cast(engine.node(a), edges.dtype)
    guess = nodes.apply(_guess, INDEX, x, *_ends(engine, edges), count)
    sides = [nodes.gathered(engine.load(part), guess) for part in (edges, edges[1:])]
    return edges, _bins(engine, nodes.apply(_corrected, INDEX, guess, x, *sides), x, edges)


def _ends(engine: Engine, edges: Array) -> list[Node]:
    return [engine.load(edges[at, ...]) for at in (0, -1)]


def _bins(engine: Engine, place: Node, x: Node, edges: Array) -> Array:
    ends = [nodes.cast(end, x.dtype) for end in _ends(engine, edges)]
    return engine.result(nodes.apply(_within, INDEX, place, x, *ends, len(edges) - 2))


@handles(np.histogram)
def _histogram(
    engine: Engine, a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> Any:
    a, weights = array_operand(a), None if weights is None else array_operand(weights)
    even = isinstance(bins, (int, np.integer))
    if engine.leaves_to_numpy(a.size if a.ndim else 0, [a]) or not (even or engine.on_gpu):
        return on_host(engine, a, weights, bins, range)
    if type(range) is np.ndarray or isinstance(bins, str) or a.dtype.kind not in "iuf" or a.dtype == np.float16:
        raise Unsupported("kernels count real numbers, in bins that are given")
    if weights is not None and (weights.shape != a.shape or weights.dtype not in (np.float32, np.float64, INDEX)):
        raise Unsupported("the weights have another shape, or an unusual dtype")
    if even:  # A mean in each bin takes two histograms of the same numbers.
        find = functools.partial(_even_bins, engine, a, int(bins), range)
        edges, places = engine.remember(a, (_even_bins, bins), find) if range is None else find()
        edges = do(engine, np.copy, edges)
    else:
        engine.expose(edges := array_operand(bins))
        if weights is not None and not do(engine, np.all, do(engine, np.isfinite, weights)):
            raise Unsupported("NumPy carries a weight that is not finite into all later bins")
        x = nodes.cast(engine.node(a), np.promote_types(a.dtype, edges.dtype))
        place = nodes.apply(np.subtract, INDEX, engine.load(places_in(engine, edges, a, "right")), 1)
        places = _bins(engine, place, x, edges)
    wanted = INDEX if weights is None else weights.dtype
    counts = _tally(engine, places, weights, (len(edges) - 1,), INDEX if wanted == INDEX else FLOAT)
    counts = do(engine, np.asarray, counts, wanted)
    if density:
        widths = do(engine, np.asarray, do(engine, np.subtract, edges[1:], edges[:-1]), float)
        counts = do(engine, np.divide, do(engine, np.divide, counts, widths), do(engine, np.sum, counts, keepdims=True))
    return counts, edges


@handles("ufunc.at")
def _at(engine: Engine, ufunc: np.ufunc, a: Array, indices: Any, b: Any, /) -> Any:
    values, picks = array_operand(b), arrays_in(indices)
    if type(a) is not np.ndarray or not picks:
        raise Unsupported("no index is an array")
    count = max(pick.size for pick in picks) * math.prod(a.shape[len(picks) :])
    if engine.leaves_to_numpy(count, [*picks, values], a):
        return HOST
    # NumPy has a fast loop for vectors alone, and the kernels go over every element of the target.
    if not engine.on_gpu and (a.ndim == 1 or a.size > count):
        return on_host(engine, *picks, values, written=a)
    wide = {"i": INDEX, "u": INDEX, "f": FLOAT, "c": np.dtype(complex)}[np.result_type(a, values).kind]
    if ufunc not in (np.add, np.subtract) or a.dtype == np.float16 or a.dtype.kind.replace("u", "i") != wide.kind:
        raise Unsupported(f"kernels have no {ufunc.__name__}.at for {a.dtype} and {values.dtype}")
    engine.target(a)
    places = AdvancedIndex(engine, engine.new(a.shape, INDEX).root, indices).places(engine)
    if np.broadcast_shapes(places.shape, values.shape) != places.shape:
        raise Unsupported("the values have another shape")
    totals = engine.load(_tally(engine, places, values, a.shape, wide))
    changed = nodes.apply(ufunc, wide, nodes.cast(engine.node(a), wide), totals)
    engine.assign(a, nodes.cast(changed, a.dtype))
    return None
