"""Sorting, and the statistics of rank. On the CPU, NumPy does them."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np

import bytewarp as bw
from bytewarp.acceleration.arrays import nodes
from bytewarp.acceleration.arrays.buffers import Array
from bytewarp.acceleration.arrays.engine import Engine
from bytewarp.acceleration.arrays.nodes import BOOL, INDEX, Node, Unsupported
from bytewarp.acceleration.arrays.orders import miniature, order_like, order_of
from bytewarp.acceleration.operations.elementwise import anywhere, deliver
from bytewarp.acceleration.operations.launching import run_algorithm
from bytewarp.acceleration.operations.registry import HOST, array_operand, do, handles, is_for_numpy
from bytewarp.kernels.algorithms.lines import Queue, as_lines
from bytewarp.kernels.algorithms.sorting import sort_lines

_MAX_QUANTILES = 32


def _sort_rows(queue: Queue, *arrays: bw.DeviceArray) -> None:
    lines, keys, *origins = as_lines(arrays[0].ndim - 1, *arrays)
    sort_lines(queue, lines, keys, origins[0] if origins else None)


def sorted_rows(engine: Engine, a: Array, axis: Any, with_origins: bool = False) -> list[Array]:
    """Return the array with `axis` last and in stable order, and perhaps where along it each element came from."""
    if a.dtype.kind not in "iuf":
        raise Unsupported("kernels sort real numbers")
    rows = do(engine, np.ravel, a) if axis is None else np.moveaxis(a, operator.index(axis), -1)
    results = [engine.new(rows.shape, dtype).root for dtype in ((a.dtype, INDEX) if with_origins else (a.dtype,))]
    run_algorithm(engine, _sort_rows, [rows], results)
    return results


def _is_stable(kind: Any, stable: Any) -> bool:
    np.empty(0).sort(kind=kind, stable=stable)  # It refuses what NumPy does.
    return bool(stable) or kind in ("stable", "mergesort")


@handles(np.sort)
def _sort(engine: Engine, a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    a = array_operand(a)
    if is_for_numpy(engine, a):
        return HOST
    _is_stable(kind, stable)
    result = np.moveaxis(sorted_rows(engine, a, axis)[0], -1, axis or 0)
    return engine.result(engine.load(result), None if axis is None else order_like(a, "K"))


def _is_tie(earlier: Any, later: Any) -> Any:
    return (earlier == later) | (earlier != earlier)


@handles(np.argsort, "argsort")
def _argsort(engine: Engine, a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    a = array_operand(a)
    if is_for_numpy(engine, a):
        return HOST
    keys, origins = sorted_rows(engine, a, axis, with_origins=True)
    if not _is_stable(kind, stable) and keys.shape[-1] > 1:
        earlier, later = engine.load(keys[..., :-1]), engine.load(keys[..., 1:])
        if anywhere(engine, nodes.apply(_is_tie, BOOL, earlier, later)):
            raise Unsupported("NumPy has an order of its own for equal elements, unless the sort is stable")
    return engine.result(engine.load(np.moveaxis(origins, -1, axis or 0)))


def _or_nan(engine: Engine, rows: Array, value: Node) -> Node:
    """Return the statistic of each sorted row, or a nan for a row that holds one, which then comes last."""
    last = nodes.cast(engine.load(rows[..., -1]), value.dtype)
    return nodes.select(nodes.apply(np.isnan, BOOL, last), last, value)


def _modelled(function: Any, a: Array, *arguments: Any, **keywords: Any) -> Array:
    """Return what a function gives for a tiny array of the same dtype and layout."""
    model = function(np.zeros_like(miniature(a.shape, a.strides), a.dtype), *arguments, **keywords)
    if model.dtype not in (np.float32, np.float64):
        raise Unsupported(f"kernels take no statistics in {model.dtype}")
    return np.asarray(model)


def _shaped(engine: Engine, values: Array, a: Array, axis: Any, keepdims: bool, model: Array) -> Any:
    if keepdims:
        values = np.expand_dims(values, tuple(range(-a.ndim, 0)) if axis is None else axis % a.ndim - a.ndim)
    return deliver(engine, nodes.cast(engine.node(values), model.dtype), order_of(model))


@handles(np.median)
def _median(engine: Engine, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    a = array_operand(a)
    if is_for_numpy(engine, a):
        return HOST
    model = _modelled(np.median, a, axis, keepdims=keepdims)
    (rows,) = sorted_rows(engine, a, axis)
    length = rows.shape[-1]
    low, high = (nodes.cast(engine.load(rows[..., n]), model.dtype) for n in ((length - 1) // 2, length // 2))
    mean = nodes.apply(np.divide, model.dtype, nodes.joined(np.add, (low, high)), model.dtype.type(2))
    return _shaped(engine, engine.result(_or_nan(engine, rows, low if length % 2 else mean)), a, axis, keepdims, model)


def _quantile(
    function: Any, whole: int, engine: Engine, a: Any, q: Any, axis: Any = None, *, keepdims: bool = False
) -> Any:
    a, shares = array_operand(a), array_operand(q)
    if is_for_numpy(engine, a, shares):
        return HOST
    engine.expose(shares)
    exact = shares.dtype == np.float64 or (whole > 1 and shares.dtype.kind == "i")
    if (a.dtype.kind not in "fu" and a.dtype != np.int64) or not exact or not 0 < shares.size <= _MAX_QUANTILES:
        raise Unsupported("kernels find a few quantiles, of numbers whose differences cannot overflow")
    model = _modelled(function, a, q, axis, keepdims=keepdims)
    (rows,) = sorted_rows(engine, a, axis)
    last = rows.shape[-1] - 1
    values = engine.new((*shares.shape, *rows.shape[:-1]), model.dtype).root
    for index, share in np.ndenumerate(shares / whole):
        below, part = divmod(last * float(share), 1)
        low, high = (nodes.cast(engine.load(rows[..., min(int(below) + n, last)]), model.dtype) for n in (0, 1))
        # The value is reckoned from the nearer neighbour.
        near, weight = (low, part) if part < 0.5 else (high, part - 1)
        rise = nodes.apply(np.multiply, model.dtype, nodes.joined(np.subtract, (high, low)), model.dtype.type(weight))
        value = nodes.joined(np.add, (near, rise))
        engine.assign(values[(*index, ...)], _or_nan(engine, rows, value))
    return _shaped(engine, values, a, axis, keepdims, model)


handles(np.quantile)(functools.partial(_quantile, np.quantile, 1))
handles(np.percentile)(functools.partial(_quantile, np.percentile, 100))
