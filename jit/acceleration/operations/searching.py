"""Binary search in a sorted table, and the interpolation that rests on it."""

from __future__ import annotations

from typing import Any

import numpy as np

import bytewarp as bw
from bytewarp.acceleration.arrays import nodes
from bytewarp.acceleration.arrays.buffers import Array
from bytewarp.acceleration.arrays.engine import Engine
from bytewarp.acceleration.arrays.fusion import PASSES
from bytewarp.acceleration.arrays.nodes import BOOL, FLOAT, INDEX, Unsupported
from bytewarp.acceleration.operations.elementwise import anywhere
from bytewarp.acceleration.operations.launching import flat, launch
from bytewarp.acceleration.operations.registry import HOST, NUMBERS, array_operand, handles, is_for_numpy, refuse


@bw.kernel(boundscheck=False)
def _search(table: Any, keys: Any, places: Any, side: Any) -> None:
    if (i := bw.global_id()) < len(keys):
        places[i] = np.searchsorted(table, keys[i], side)


@bw.kernel(boundscheck=False, passes=PASSES)
def _interpolate_each(x: Any, xp: Any, fp: Any, out: Any, left: Any, right: Any) -> None:
    if (i := bw.global_id()) < len(x):
        out[i] = np.interp(x[i], xp, fp, left, right)


def _descends(engine: Engine, table: Array) -> bool:
    if not engine.is_away(table) and table.size < engine.smallest:
        engine.expose(table)
        return not (table[:-1] <= table[1:]).all()
    ascends = nodes.apply(np.less_equal, BOOL, engine.load(table[:-1]), engine.load(table[1:]))
    return anywhere(engine, nodes.apply(np.logical_not, BOOL, ascends))


def _checked_dtype(engine: Engine, table: Array, keys: Array) -> np.dtype[Any]:
    """Return the dtype of a search. In a table that is out of order, NumPy's answer depends on the keys before."""
    dtype = np.promote_types(table.dtype, keys.dtype)
    if table.ndim != 1 or len(table) < 2 or dtype.kind not in "iuf":
        raise Unsupported("kernels search a vector of several real numbers")
    if engine.remember(table, "descends", lambda: _descends(engine, table)):
        raise Unsupported("the table is not in ascending order")
    return dtype


def places_in(engine: Engine, table: Array, keys: Array, side: str) -> Array:
    """Return where each key belongs."""
    dtype, places = _checked_dtype(engine, table, keys), engine.new(keys.shape, INDEX).root
    inputs = [flat(engine, table, dtype), flat(engine, keys, dtype)]
    launch(engine, _search, keys.size, inputs, [places.reshape(-1)], side)
    return places


@handles(np.searchsorted, "searchsorted")
def _search_sorted(engine: Engine, a: Any, v: Any, side: str = "left", sorter: Any = None) -> Any:
    refuse(sorter=sorter)
    a, v, side = array_operand(a), array_operand(v), {"left": "left", "right": "right"}[side]
    return HOST if is_for_numpy(engine, v, a) else places_in(engine, a, v, side)


@handles(np.digitize)
def _digitize(engine: Engine, x: Any, bins: Any, right: bool = False) -> Any:
    return _search_sorted(engine, bins, x, "left" if right else "right")


@handles(np.interp)
def _interpolate(engine: Engine, x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    x, xp, fp = array_operand(x), array_operand(xp), array_operand(fp)
    if is_for_numpy(engine, x, xp, fp):
        return HOST
    if (
        xp.shape != fp.shape
        or fp.dtype.kind == "c"
        or not (NUMBERS | {type(None)}).issuperset({type(left), type(right)})
    ):
        raise Unsupported("the table has another shape or is complex, or a limit is not a number")
    _checked_dtype(engine, xp, x)
    result, limits = engine.new(x.shape, FLOAT).root, [each if each is None else float(each) for each in (left, right)]
    inputs = [flat(engine, each, FLOAT) for each in (x, xp, fp)]
    launch(engine, _interpolate_each, x.size, inputs, [result.reshape(-1)], *limits)
    return result
