"""Binary search in a sorted table, and the interpolation that rests on it."""

from __future__ import annotations

from typing import Any

import numpy as np

import bytewarp as bw
from bytewarp.acceleration.arrays import nodes
from bytewarp.acceleration.arrays.buffers import Array
from bytewarp.acceleration.arrays.engine import Engine
from bytewarp.acceleration.arrays.nodes import INDEX, Unsupported
from bytewarp.acceleration.operations.elementwise import anywhere
from bytewarp.acceleration.operations.indexing import gathered, remember
from bytewarp.acceleration.operations.launching import flat, launch
from bytewarp.acceleration.operations.registry import HOST, NUMBERS, array_operand, handles, is_for_numpy, refuse

_FLOAT = np.dtype(np.float64)


def _precedes(a: Any, b: Any) -> Any:
    """NumPy's order, in which a nan comes last."""
    return (a < b) | ((b != b) & (a == a))


def _count_before(table: Any, key: Any, with_equals: bool) -> int:
    """Return how many elements of a sorted table come before a key."""
    low, high = 0, len(table)
    while low < high:
        middle = (low + high) >> 1
        element = table[middle]
        if not _precedes(key, element) if with_equals else _precedes(element, key):
            low = middle + 1
        else:
            high = middle
    return low


@bw.kernel(boundscheck=False)
def _search(table: Any, keys: Any, places: Any, with_equals: bool) -> None:
    i = bw.global_id()
    if i < len(keys):
        places[i] = _count_before(table, keys[i], with_equals)


def _descends(engine: Engine, table: Array) -> bool:
    if not engine.is_away(table) and table.size < engine.smallest:
        engine.expose(table)
        return not (table[:-1] <= table[1:]).all()
    return anywhere(engine, nodes.apply("not {0} <= {1}", nodes.BOOL, engine.load(table[:-1]), engine.load(table[1:])))


def places_in(engine: Engine, table: Array, keys: Array, with_equals: bool) -> Array:
    """Return where each key belongs. In a table that is out of order, NumPy's answer depends on the keys before."""
    dtype = np.promote_types(table.dtype, keys.dtype)
    if table.ndim != 1 or len(table) < 2 or dtype.kind not in "iuf":
        raise Unsupported("kernels search a vector of several real numbers")
    if remember(engine, table, "descends", lambda: _descends(engine, table)):
        raise Unsupported("the table is not in ascending order")
    places = engine.new(keys.shape, INDEX).root
    inputs = [flat(engine, table, dtype), flat(engine, keys, dtype)]
    launch(engine, _search, keys.size, inputs, [places.reshape(-1)], with_equals)
    return places


@handles(np.searchsorted, "searchsorted")
def _search_sorted(engine: Engine, a: Any, v: Any, side: str = "left", sorter: Any = None) -> Any:
    refuse(sorter=sorter)
    a, v = array_operand(a), array_operand(v)
    if is_for_numpy(engine, v, a):
        return HOST
    return places_in(engine, a, v, {"left": False, "right": True}[side])


@handles(np.digitize)
def _digitize(engine: Engine, x: Any, bins: Any, right: bool = False) -> Any:
    x, bins = array_operand(x), array_operand(bins)
    if is_for_numpy(engine, x, bins):
        return HOST
    return places_in(engine, bins, x, not right)


def _between(x: Any, x0: Any, x1: Any, y0: Any, y1: Any, left: Any, right: Any) -> Any:
    """Beyond the table, the two points are its first or its last. An infinite value is tried from both sides."""
    if x != x:
        return x
    if x >= x1:
        return y1 if x == x1 else right
    if x <= x0:
        return y0 if x == x0 else left
    slope = (y1 - y0) / (x1 - x0)
    y = slope * (x - x0) + y0
    if y != y:
        y = slope * (x - x1) + y1
    return y0 if y != y and y0 == y1 else y


@handles(np.interp)
def _interpolate(engine: Engine, x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    x, xp, fp = array_operand(x), array_operand(xp), array_operand(fp)
    if is_for_numpy(engine, x, xp, fp):
        return HOST
    if xp.shape != fp.shape or not (NUMBERS | {type(None)}).issuperset({type(left), type(right)}):
        raise Unsupported("the table has another shape, or a limit is not a number")
    keys = flat(engine, x, _FLOAT).reshape(x.shape)
    places = engine.load(places_in(engine, xp, keys, True))
    after = nodes.apply("min(max({0}, 1), {1})", INDEX, places, nodes.scalar(np.int64(len(xp) - 1)))
    points = [nodes.cast(gathered(engine, part, after, -1), _FLOAT) for t in (xp, fp) for part in (t[:-1], t[1:])]
    limits = [
        own if given is None else nodes.scalar(np.float64(float(given)))
        for given, own in ((left, points[2]), (right, points[3]))
    ]
    formula = "{function}({0}, {1}, {2}, {3}, {4}, {5}, {6})"
    return engine.result(nodes.apply(formula, _FLOAT, engine.load(keys), *points, *limits, function=_between))
