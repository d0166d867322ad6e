"""Reductions that leave out nans, and the tests for infinities. Where nothing is left, NumPy gives its warning."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from bytewarp.acceleration.arrays.buffers import Array
from bytewarp.acceleration.arrays.engine import Engine
from bytewarp.acceleration.arrays.nodes import Unsupported
from bytewarp.acceleration.operations.reductions import reduce
from bytewarp.acceleration.operations.registry import HOST, array_operand, do, handles


def _filled(engine: Engine, a: Array, model: Array, value: int) -> Any:
    """Return `a` with a value wherever the model holds a nan."""
    return do(engine, np.where, do(engine, np.isnan, model), value, a) if model.dtype.kind in "fc" else a


def _of_numbers(function: Any, neutral: int, engine: Engine, a: Any, axis: Any = None, **keywords: Any) -> Any:
    a = array_operand(a)
    return do(engine, function, _filled(engine, a, a, neutral), axis, **keywords)


handles(np.nansum)(functools.partial(_of_numbers, np.sum, 0))
handles(np.nanprod)(functools.partial(_of_numbers, np.prod, 1))
handles(np.nancumsum)(functools.partial(_of_numbers, np.cumsum, 0))


def _average(engine: Engine, terms: Array, a: Array, axis: Any, keepdims: bool, ddof: int = 0) -> Any:
    """Return the mean of the terms at which `a` holds a number."""
    if a.dtype not in (np.float32, np.float64):
        raise Unsupported(f"kernels take no statistics of {a.dtype} with nans")
    counts = do(engine, np.subtract, do(engine, np.sum, do(engine, np.equal, a, a), axis, keepdims=keepdims), ddof)
    if do(engine, np.min, counts) <= 0:
        raise Unsupported("a slice holds too few numbers")
    total = do(engine, np.sum, _filled(engine, terms, a, 0), axis, keepdims=keepdims)
    return do(engine, np.divide, total, counts, dtype=a.dtype)


@handles(np.nanmean)
def _mean(engine: Engine, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    a = array_operand(a)
    if engine.leaves_to_numpy(a.size if a.ndim else 0, [a]):
        return HOST
    if a.dtype.kind in "biu":
        return do(engine, np.mean, a, axis, keepdims=keepdims)
    return _average(engine, a, a, axis, keepdims)


def _spread(plain: Any, engine: Engine, a: Any, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
    a = array_operand(a)
    if engine.leaves_to_numpy(a.size if a.ndim else 0, [a]):
        return HOST
    if a.dtype.kind in "biu":
        return do(engine, plain, a, axis, ddof=ddof, keepdims=keepdims)
    squares = do(engine, np.square, do(engine, np.subtract, a, _average(engine, a, a, axis, True)))
    variance = _average(engine, squares, a, axis, keepdims, ddof)
    return do(engine, np.sqrt, variance) if plain is np.std else variance


handles(np.nanvar)(functools.partial(_spread, np.var))
handles(np.nanstd)(functools.partial(_spread, np.std))


def _extreme(ufunc: np.ufunc, engine: Engine, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    result = reduce(engine, ufunc, a, axis, keepdims=keepdims)
    if result is not HOST and do(engine, np.any, do(engine, np.isnan, result)):
        raise Unsupported("a slice holds no number")
    return result


handles(np.nanmax)(functools.partial(_extreme, np.fmax))
handles(np.nanmin)(functools.partial(_extreme, np.fmin))


def _is_infinity(infinity: float, engine: Engine, x: Any) -> Any:
    if array_operand(x).dtype.kind not in "biuf":
        raise Unsupported("only a real number has a sign")
    return do(engine, np.equal, x, infinity)


handles(np.isposinf)(functools.partial(_is_infinity, np.inf))
handles(np.isneginf)(functools.partial(_is_infinity, -np.inf))
