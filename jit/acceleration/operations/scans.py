"""Running sums, products and extremes. On the CPU, NumPy does them."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numpy as np

import bytewarp as bw
from bytewarp.acceleration.arrays.buffers import Array
from bytewarp.acceleration.arrays.engine import Engine
from bytewarp.acceleration.arrays.nodes import Unsupported
from bytewarp.acceleration.operations.launching import flat, launch
from bytewarp.acceleration.operations.reductions import FOLDS
from bytewarp.acceleration.operations.registry import (
    HOST,
    array_operand,
    do,
    handles,
    is_for_numpy,
    miniature,
    order_of,
    refuse,
)
from bytewarp.kernels.arrays import ceil_divide

_STRETCH = 32
_ENOUGH_LINES = 1 << 15
_MIN_LINES = 256


@functools.cache
def _kernels(ufunc: np.ufunc, dtype: np.dtype[Any]) -> tuple[bw.Kernel, bw.Kernel]:
    """The arrays have the shape (any, length, inner). Each thread takes one stretch of one line along the middle."""
    wide = dtype.type

    def stretch(length: int, inner: int, share: int) -> tuple[int, int, int]:
        rest, column = divmod(bw.global_id(), inner)
        row, part = divmod(rest, (length + share - 1) // share)
        return part, (row * length + part * share) * inner + column, min(share, length - part * share)

    @bw.kernel(boundscheck=False)
    def total_stretches(source: Any, totals: Any, length: int, inner: int, share: int) -> None:
        if bw.global_id() < len(totals):
            _, first, count = stretch(length, inner, share)
            total = wide(source[first])
            for step in range(1, count):
                total = ufunc(total, wide(source[first + step * inner]))
            totals[bw.global_id()] = total

    @bw.kernel(boundscheck=False)
    def scan_stretches(source: Any, totals: Any, out: Any, length: int, inner: int, share: int, threads: int) -> None:
        if bw.global_id() < threads:
            part, first, count = stretch(length, inner, share)
            total = wide(source[first])
            if part > 0:
                total = ufunc(wide(totals[bw.global_id() - inner]), total)
            out[first] = total
            for step in range(1, count):
                total = ufunc(total, wide(source[first + step * inner]))
                out[first + step * inner] = total

    return total_stretches, scan_stretches


def _scan(engine: Engine, ufunc: np.ufunc, source: Array, out: Array, length: int, inner: int) -> None:
    lines, inexact = source.size // length, source.dtype.kind in "fc"
    # The product of a stretch may overflow where the running product does not.
    ordered = ufunc is np.multiply and inexact
    if ordered and lines < _MIN_LINES and length > _MIN_LINES:
        raise Unsupported("a few long running products leave nothing to do in parallel")
    if ordered or lines >= _ENOUGH_LINES or length <= 2 * _STRETCH:
        launch(engine, _kernels(ufunc, source.dtype)[1], lines, [source, source], [out], length, inner, length, lines)
        return
    wide = np.promote_types(source.dtype, np.float64) if ufunc is np.add and inexact else source.dtype
    total_stretches, scan_stretches = _kernels(ufunc, wide)
    parts = ceil_divide(length, _STRETCH)
    threads = lines * parts
    totals, running = engine.new((threads,), wide).root, engine.new((threads,), wide).root
    launch(engine, total_stretches, threads, [source], [totals], length, inner, _STRETCH)
    _scan(engine, ufunc, totals, running, parts, inner)
    launch(engine, scan_stretches, threads, [source, running], [out], length, inner, _STRETCH, threads)


@handles("ufunc.accumulate")
def _accumulate(engine: Engine, ufunc: np.ufunc, array: Any, axis: int = 0, dtype: Any = None, out: Any = None) -> Any:
    refuse(out=out)
    array = array_operand(array)
    if is_for_numpy(engine, array):
        return HOST
    dtype = ufunc.accumulate(np.zeros(1, array.dtype), dtype=dtype).dtype
    if ufunc not in FOLDS or dtype == np.float16:
        raise Unsupported(f"kernels do not accumulate {dtype} with {ufunc.__name__}")
    axis = range(array.ndim)[operator.index(axis)]
    order = order_of(np.logical_or.accumulate(miniature(array.shape, array.strides), axis))
    result, axes = engine.new(array.shape, dtype, order).root, order or range(array.ndim)
    inner = math.prod(array.shape[each] for each in axes[axes.index(axis) + 1 :])
    source = flat(engine, array.transpose(axes), dtype)
    _scan(engine, ufunc, source, result.transpose(axes).reshape(-1), array.shape[axis], inner)
    return result


def _running(ufunc: np.ufunc, engine: Engine, a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
    refuse(out=out)
    a = array_operand(a)
    if is_for_numpy(engine, a):
        return HOST
    return _accumulate(engine, ufunc, do(engine, np.ravel, a) if axis is None else a, axis or 0, dtype)


handles(np.cumsum, "cumsum")(functools.partial(_running, np.add))
handles(np.cumprod, "cumprod")(functools.partial(_running, np.multiply))
