"""Work on runs of elements: `unique`, `reduceat` and products with a CSR matrix. On the CPU, the library does them."""

from __future__ import annotations

import operator
import sys
from typing import Any

import numpy as np

import bytewarp as bw
from bytewarp import kernels
from bytewarp.acceleration.arrays.buffers import Array, Shape
from bytewarp.acceleration.arrays.engine import Engine
from bytewarp.acceleration.arrays.nodes import INDEX, Unsupported, total_dtype
from bytewarp.acceleration.operations.launching import launch
from bytewarp.acceleration.operations.linear import library
from bytewarp.acceleration.operations.registry import HOST, array_operand, do, handles, is_for_numpy, on_host, refuse
from bytewarp.acceleration.operations.sorting import sorted_rows

CSR_METADATA = frozenset({"shape", "ndim", "dtype"})
"""The properties of a CSR matrix that read no element."""
_CSR_PASSES = 2
"""SciPy's product runs on one core, and takes as long as this many passes of a threaded BLAS."""


@handles(np.unique)
def _unique(
    engine: Engine, ar: Any, return_index: bool = False, return_inverse: bool = False, return_counts: bool = False
) -> Any:
    array = array_operand(ar)
    if is_for_numpy(engine, array):
        return HOST
    keys, *origins = sorted_rows(engine, array, None, with_origins=bool(return_index or return_inverse))
    if array.dtype.kind == "f" and np.isnan(do(engine, operator.getitem, keys, -1)):
        raise Unsupported("the array holds a nan")
    is_first = do(engine, np.concatenate, [np.ones(1, bool), do(engine, np.not_equal, keys[1:], keys[:-1])])
    starts = do(engine, np.flatnonzero, is_first)
    results = [do(engine, np.take, keys, starts)]
    if return_index:
        results.append(do(engine, np.take, origins[0], starts))
    if return_inverse:
        inverse = engine.new(keys.shape, INDEX).root
        do(engine, operator.setitem, inverse, origins[0], do(engine, np.subtract, do(engine, np.cumsum, is_first), 1))
        results.append(inverse.reshape(array.shape))
    if return_counts:
        results.append(do(engine, np.subtract, do(engine, np.concatenate, [starts[1:], [array.size]]), starts))
    return tuple(results) if len(results) > 1 else results[0]


def segmented_reduce(x: Any, offsets: Any, ufunc: np.ufunc, *, out: Any) -> None:
    kernels.segmented_reduce(ufunc, x, offsets, dtype=out.dtype, out=out)


def _reduce_segments(engine: Engine, ufunc: np.ufunc, x: Array, offsets: Array, dtype: np.dtype[Any]) -> Any:
    totals = engine.new((len(offsets) - 1,), total_dtype(ufunc, dtype)).root
    library(engine, segmented_reduce, [x, offsets], totals, 10 + 2 * len(x) / len(totals), ufunc)
    return do(engine, np.asarray, totals, dtype)


@handles("ufunc.reduceat")
def _reduce_at(engine: Engine, ufunc: np.ufunc, array: Any, indices: Any, axis: int = 0, *, out: Any = None) -> Any:
    refuse(out=out)
    array, indices = array_operand(array), array_operand(indices)
    if is_for_numpy(engine, array, indices):
        return HOST
    if ufunc not in (np.add, np.maximum, np.minimum) or array.dtype.kind not in "biuf" or array.dtype == np.float16:
        raise Unsupported(f"kernels have no {ufunc.__name__}.reduceat for {array.dtype}")
    if array.ndim != 1 or axis not in (0, -1) or indices.ndim != 1 or indices.dtype.kind != "i" or not indices.size:
        raise Unsupported("kernels reduce the segments of a vector")
    bounds = do(engine, np.concatenate, [[-1], indices, [len(array)]])
    if not do(engine, np.all, do(engine, np.less, bounds[:-1], bounds[1:])):
        raise Unsupported("the indices do not ascend within the array")
    return _reduce_segments(engine, ufunc, array, bounds[1:], ufunc.reduceat(np.zeros(1, array.dtype), [0]).dtype)


def is_csr(value: Any) -> bool:
    sparse = sys.modules.get("scipy.sparse")
    return type(value) in (getattr(sparse, "csr_matrix", None), getattr(sparse, "csr_array", None))


@bw.kernel
def _csr_times_matrix(data: Any, columns: Any, starts: Any, x: Any, out: Any) -> None:
    row, column = divmod(bw.global_id(), out.shape[1])
    if row < len(out):
        total = out.dtype.type(0)
        for n in range(starts[row], starts[row + 1]):
            total += data[n] * x[columns[n], column]
        out[row, column] = total


def csr_product(shape: Shape, engine: Engine, data: Array, columns: Array, starts: Array, x: Array) -> Any:
    """Return the product of a CSR matrix, given as its shape and its three arrays, and a dense vector or matrix."""
    if len(shape) != 2 or x.ndim not in (1, 2) or len(x) != shape[1] or len(data) != len(columns):
        raise Unsupported("the shapes do not match")
    width = x.size // max(len(x), 1)
    if not engine.on_gpu or data.size * width < engine.smallest:
        return on_host(engine, data, columns, starts, x)
    if not engine.is_away(x) and engine.is_cheaper_on_host(_CSR_PASSES * width, data):
        return on_host(engine, data, columns, starts, x)
    dtype = np.result_type(data, x)
    if not {dtype, x.dtype} <= {np.dtype(code) for code in "fdFDl"}:
        raise Unsupported(f"kernels have no sparse product in {dtype}")
    if x.ndim == 1:
        terms = do(engine, np.multiply, data, do(engine, operator.getitem, x, columns))
        return _reduce_segments(engine, np.add, terms, starts, dtype)
    result = engine.new((shape[0], width), dtype).root
    inputs = [do(engine, np.asarray, data, dtype), columns, starts, do(engine, np.asarray, x, dtype)]
    launch(engine, _csr_times_matrix, result.size, inputs, [result])
    return result
