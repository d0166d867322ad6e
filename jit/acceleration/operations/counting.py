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
from bytewarp.acceleration.operations.indexing import AdvancedIndex, arrays_in
from bytewarp.acceleration.operations.launching import flat, run_algorithm
from bytewarp.acceleration.operations.registry import HOST, array_operand, do, handles, is_for_numpy, on_host
from bytewarp.acceleration.operations.searching import places_in
from bytewarp.kernels.algorithms.histogram import add_to_bins, count_copies


def _tally(engine: Engine, places: Array, values: Array | None, shape: Shape, dtype: np.dtype[Any]) -> Array:
    """Return the sum of the values at each flat place, or how often it occurs. A negative place is left out."""
    copies = count_copies(engine.device, engine.on_gpu, places.size, math.prod(shape))
    if values is None or not values.ndim:
        one = nodes.scalar(dtype.type(1)) if values is None else nodes.cast(engine.node(values), dtype)
        values = engine.result(nodes.filled(one, (1,)))
    else:
        values = flat(engine, np.broadcast_to(values, places.shape), dtype)
    bins = engine.result(nodes.filled(nodes.scalar(dtype.type(0)), (copies, *shape)))
    work = functools.partial(add_to_bins, engine.on_gpu)
    run_algorithm(engine, work, [flat(engine, places, INDEX), values], [bins.reshape(copies, -1)])
    totals = engine.new(shape, dtype).root
    engine.reduce(engine.load(bins), (0,), totals, np.add)
    return totals


@handles(np.bincount)
def _bincount(engine: Engine, x: Any, /, weights: Any = None, minlength: int = 0) -> Any:
    x, weights = array_operand(x), None if weights is None else array_operand(weights)
    if is_for_numpy(engine, x, weights):
        return HOST
    if x.ndim != 1 or not np.can_cast(x.dtype, INDEX) or (weights is not None and weights.shape != x.shape):
        raise Unsupported("kernels count a vector of integers, with a weight for each or for none")
    size = max(int(do(engine, np.max, x)) + 1, range(minlength).stop)
    if minlength < 0 or (x.dtype.kind == "i" and do(engine, np.min, x) < 0):
        raise Unsupported("a bin is negative")
    return _tally(engine, x, weights, (size,), INDEX if weights is None else FLOAT)


def _guess(x: Any, first: Any, scale: Any, last_bin: Any) -> Any:
    place = (np.float64(x) - first) * scale
    return np.int64(min(place, np.float64(last_bin))) if place > 0 else np.int64(0)


def _corrected(guess: Any, x: Any, below: Any, above: Any) -> Any:
    return guess - np.int64(x < below) + np.int64(x >= above)


def _within(place: Any, x: Any, first: Any, last: Any, last_bin: Any) -> Any:
    return np.where((x >= first) & (x <= last), min(place, last_bin), -1)


def _even_places(engine: Engine, x: Node, edges: Array) -> Node:
    """Arithmetic finds the bin or its neighbour, and the edges decide between them."""
    count, width = len(edges) - 1, float(edges[-1]) - float(edges[0])
    scale = count / width
    if not 0 < scale < math.inf or np.abs((edges - edges[0]) / width * count - np.arange(count + 1)).max() > 0.25:
        raise Unsupported("the bins are too narrow or too wide for their dtype")
    guess = nodes.apply(_guess, INDEX, x, float(edges[0]), scale, count - 1)
    sides = [nodes.gathered(engine.load(part), guess) for part in (edges, edges[1:])]
    return nodes.apply(_corrected, INDEX, guess, x, *sides)


def _ends(engine: Engine, a: Array) -> tuple[Any, Any]:
    """Return the least element and the greatest, from one reduction and one wait."""
    reverse, x = np.negative if a.dtype.kind == "f" else np.invert, engine.load(a)
    is_second = nodes.cast(nodes.position((2, *[1] * a.ndim), 0), BOOL)
    found = engine.new((2,), a.dtype).root
    both = nodes.select(is_second, x, nodes.apply(reverse, a.dtype, x))
    engine.reduce(both, tuple(range(1, a.ndim + 1)), found, np.maximum)
    engine.expose(found)
    return reverse(found[0]), found[1]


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
    if even:
        ends = engine.remember(a, _ends, lambda: _ends(engine, a)) if range is None else []
        edges = np.histogram_bin_edges(np.array(ends, a.dtype), bins, range)
        if range is not None and np.result_type(a, 1.0) != edges.dtype:
            raise Unsupported("the range has another dtype")
    else:
        edges = array_operand(bins)
        engine.expose(edges)
        if weights is not None and not do(engine, np.all, do(engine, np.isfinite, weights)):
            raise Unsupported("NumPy carries a weight that is not finite into all later bins")
    dtype = np.promote_types(a.dtype, edges.dtype)
    x = nodes.cast(engine.node(a), dtype)
    if even:
        place = _even_places(engine, x, edges)
    else:
        place = nodes.apply(np.subtract, INDEX, engine.load(places_in(engine, edges, a, "right")), 1)
    places = engine.result(nodes.apply(_within, INDEX, place, x, *edges[[0, -1]].astype(dtype), len(edges) - 2))
    wanted = INDEX if weights is None else weights.dtype
    counts = _tally(engine, places, weights, (len(edges) - 1,), INDEX if wanted == INDEX else FLOAT)
    counts = do(engine, np.asarray, counts, wanted)
    if density:
        heights = do(engine, np.divide, counts, np.diff(edges).astype(float))
        counts = do(engine, np.divide, heights, do(engine, np.sum, counts))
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
