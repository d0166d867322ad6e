"""Sums, extremes and statistics along axes, each fused with the expression that feeds it."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from bytewarp.acceleration.arrays import nodes
from bytewarp.acceleration.arrays.buffers import Array, Shape
from bytewarp.acceleration.arrays.engine import Engine
from bytewarp.acceleration.arrays.memory import Order
from bytewarp.acceleration.arrays.nodes import BOOL, INDEX, Node, Unsupported
from bytewarp.acceleration.operations.contractions import as_matrix_product
from bytewarp.acceleration.operations.elementwise import select
from bytewarp.acceleration.operations.registry import (
    HOST,
    array_operand,
    do,
    handles,
    miniature,
    on_host,
    order_of,
    refuse,
)

FOLDS = (np.add, np.multiply, np.maximum, np.minimum, np.fmax, np.fmin, np.logical_and, np.logical_or)


def axes_of(array: Array, axis: Any) -> Shape:
    if type(axis) is list:
        raise Unsupported("the axes are a list")
    return tuple(range(array.ndim)) if axis is None else tuple(sorted(normalize_axis_tuple(axis, array.ndim)))


@functools.lru_cache(maxsize=1024)
def _layout(shape: Shape, strides: Shape, axes: Shape, keepdims: bool) -> tuple[Shape, Order]:
    kept = tuple(1 if axis in axes else n for axis, n in enumerate(shape) if keepdims or axis not in axes)
    model: Any = miniature(shape, strides)
    return kept, order_of(np.asarray(model.any(axes, keepdims=keepdims)))


def total_dtype(ufunc: np.ufunc, dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the dtype in which totals are held. Long sums of narrow floats need more bits."""
    return np.promote_types(dtype, np.float64) if ufunc is np.add and dtype.kind in "fc" else dtype


@functools.lru_cache(maxsize=1024, typed=True)
def _dtypes(ufunc: np.ufunc, given: np.dtype[Any], wanted: Any) -> tuple[np.dtype[Any], np.dtype[Any]]:
    """Return the result's dtype, and that of the totals."""
    dtype = ufunc.reduce(np.zeros(1, given), dtype=wanted).dtype
    return dtype, total_dtype(ufunc, dtype)


def folded(
    engine: Engine, array: Array, node: Node, axes: Shape, keepdims: bool, dtype: np.dtype[Any], *how: Any
) -> Any:
    """Return the reduction of an expression over `array`, as an array or a scalar. `how` goes to `Engine.reduce`."""
    shape, order = _layout(array.shape, array.strides, axes, bool(keepdims))
    result = engine.new(shape, dtype, order).root
    engine.reduce(node, axes, result, *how)
    engine.report.deferred()
    if shape:
        return result
    engine.expose(result)
    return result[()]


def _stays_on_host(engine: Engine, array: Array) -> bool:
    if engine.leaves_to_numpy(array.size if array.ndim else 0, [array]):
        return True
    # With nothing to fuse, NumPy's vector loops are as fast as the memory.
    unfused = not engine.mirrored and (not engine.is_away(array) or engine.will_keep(array))
    return unfused and on_host(engine, array) is HOST


@handles("ufunc.reduce")
def reduce(
    engine: Engine, ufunc: np.ufunc, array: Any, axis: Any = 0, dtype: Any = None, out: Any = None,
    keepdims: bool = False,
) -> Any:  # fmt: skip
    refuse(out=out)
    array = array_operand(array)
    if _stays_on_host(engine, array):
        return HOST
    if ufunc not in FOLDS:
        raise Unsupported(f"kernels do not reduce with {ufunc.__name__}")
    dtype, wide = _dtypes(ufunc, array.dtype, dtype)
    if ufunc is np.add and dtype == array.dtype and not engine.mirrored:
        axes = axes_of(array, axis)
        if (product := as_matrix_product(engine, engine.node(array), axes)) is not None:
            order = _layout(array.shape, array.strides, axes, bool(keepdims))[1]
            return engine.result(engine.load(product if keepdims else product.squeeze(axes)), order)
    node = nodes.cast(nodes.cast(engine.node(array), dtype), wide)
    return folded(engine, array, node, axes_of(array, axis), keepdims, dtype, f"np.{ufunc.__name__}({{0}}, {{1}})")


def _total(
    ufunc: np.ufunc,
    engine: Engine,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
) -> Any:
    return reduce(engine, ufunc, a, axis, dtype, out, keepdims)


def _extreme(ufunc: np.ufunc, engine: Engine, a: Any, axis: Any = None, out: Any = None, keepdims: bool = False) -> Any:
    return reduce(engine, ufunc, a, axis, None, out, keepdims)


handles(np.sum, "sum")(functools.partial(_total, np.add))
handles(np.prod, "prod")(functools.partial(_total, np.multiply))
handles(np.max, np.amax, "max")(functools.partial(_extreme, np.maximum))
handles(np.min, np.amin, "min")(functools.partial(_extreme, np.minimum))
handles(np.all, "all")(functools.partial(_extreme, np.logical_and))
handles(np.any, "any")(functools.partial(_extreme, np.logical_or))


def _statistic_dtype(array: Array, dtype: Any) -> np.dtype[Any]:
    result = np.dtype(dtype) if dtype is not None or array.dtype.kind in "biu" else array.dtype
    if result.kind not in "fc" or result.itemsize < 4:
        raise Unsupported(f"kernels take no statistics in {result}")
    return result


@handles(np.mean, "mean")
def _mean(engine: Engine, a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False) -> Any:
    refuse(out=out)
    a = array_operand(a)
    if _stays_on_host(engine, a):
        return HOST
    total = do(engine, np.sum, a, axis, _statistic_dtype(a, dtype), keepdims=keepdims)
    return do(engine, np.divide, total, math.prod(a.shape[axis] for axis in axes_of(a, axis)))


def _squares(engine: Engine, a: Array) -> Any:
    if a.dtype.kind != "c":
        return do(engine, np.square, a)
    return engine.result(nodes.apply("{0}.real * {0}.real + {0}.imag * {0}.imag", a.real.dtype, engine.node(a)))


def _spread(
    root: bool, engine: Engine, a: Any, axis: Any = None, dtype: Any = None, out: Any = None, ddof: int = 0,
    keepdims: bool = False,
) -> Any:  # fmt: skip
    refuse(out=out, dtype=dtype)
    a = array_operand(a)
    count = math.prod(a.shape[axis] for axis in axes_of(a, axis)) - int(ddof)
    if engine.leaves_to_numpy(a.size if a.ndim and count > 0 and ddof == int(ddof) else 0, [a]):
        return HOST
    _statistic_dtype(a, None)
    squares = _squares(engine, do(engine, np.subtract, a, do(engine, np.mean, a, axis, keepdims=True)))
    variance = do(engine, np.divide, do(engine, np.sum, squares, axis, keepdims=keepdims), count)
    return do(engine, np.sqrt, variance) if root else variance


handles(np.var, "var")(functools.partial(_spread, False))
handles(np.std, "std")(functools.partial(_spread, True))


@handles(np.linalg.norm)
def _norm(engine: Engine, x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = array_operand(x)
    if _stays_on_host(engine, x):
        return HOST
    rank = len(axes_of(x, axis))
    if x.dtype != _statistic_dtype(x, None):
        x = do(engine, np.astype, x, np.float64)
    if (ord is None and (axis is None or rank <= 2)) or (ord, rank) in ((2, 1), ("fro", 2)):
        return do(engine, np.sqrt, do(engine, np.sum, _squares(engine, x), axis, keepdims=keepdims))
    if rank != 1 or ord not in (1, np.inf):
        raise Unsupported(f"kernels have no norm of order {ord}")
    return do(engine, np.sum if ord == 1 else np.max, do(engine, np.absolute, x), axis, keepdims=keepdims)


@handles(np.count_nonzero)
def _count(engine: Engine, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    a = array_operand(a)
    if _stays_on_host(engine, a):
        return HOST
    ones = nodes.cast(nodes.cast(engine.node(a), BOOL), INDEX)
    count = folded(engine, a, ones, axes_of(a, axis), keepdims, INDEX, "{0} + {1}")
    return type(np.count_nonzero(np.ones(1)))(count) if axis is None and not keepdims else count


def _place_of(
    extreme: Any, engine: Engine, a: Any, axis: Any = None, out: Any = None, *, keepdims: bool = False
) -> Any:
    """The least position that holds the extreme, or a nan."""
    refuse(out=out)
    a = array_operand(a)
    if not engine.mirrored:
        return on_host(engine, a)
    if _stays_on_host(engine, a):
        return HOST
    if type(axis) is tuple or a.dtype.kind == "c":
        raise Unsupported("kernels search real numbers along one axis or all")
    axes = axes_of(a, axis)
    steps = tuple(math.prod(a.shape[n + 1 :]) if axis is None else int(n in axes) for n in range(a.ndim))
    best = do(engine, extreme, a, axis, keepdims=True)
    found = nodes.apply("({0} == {1}) | ({0} != {0})", BOOL, engine.node(a), engine.node(best))
    places = select(found, nodes.position(a.shape, steps), nodes.scalar(np.int64(a.size)))
    dense = np.broadcast_to(False, a.shape)
    return folded(engine, dense, places, axes, keepdims, INDEX, "np.minimum({0}, {1})")


handles(np.argmax, "argmax")(functools.partial(_place_of, np.max))
handles(np.argmin, "argmin")(functools.partial(_place_of, np.min))


@handles(sum)
def _sum_of_arrays(engine: Engine, terms: Any, /, start: Any = 0) -> Any:
    if type(terms) not in (list, tuple) or not all(type(term) is np.ndarray for term in terms):
        raise Unsupported("the built-in sum takes an array's elements one by one")
    return functools.reduce(functools.partial(do, engine, operator.add), terms, start)


@handles(np.ptp)
def _peak_to_peak(engine: Engine, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return do(engine, np.subtract, *(do(engine, extreme, a, axis, keepdims=keepdims) for extreme in (np.max, np.min)))


@handles(np.trace, "trace")
def _trace(engine: Engine, a: Array, offset: int = 0) -> Any:
    return do(engine, np.sum, a.diagonal(offset), -1)


@handles(np.allclose)
def _all_close(engine: Engine, a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8) -> Any:
    return bool(do(engine, np.all, do(engine, np.isclose, a, b, rtol, atol)))


@handles(np.array_equal)
def _equal(engine: Engine, a1: Any, a2: Any) -> Any:
    a1, a2 = array_operand(a1), array_operand(a2)
    return a1.shape == a2.shape and bool(do(engine, np.all, do(engine, np.equal, a1, a2)))
