"""Running sums, products and extremes. On the CPU, NumPy does them."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np

import bytewarp as bw
from bytewarp.acceleration.arrays.buffers import Array
from bytewarp.acceleration.arrays.engine import Engine
from bytewarp.acceleration.arrays.nodes import Unsupported, total_dtype
from bytewarp.acceleration.arrays.orders import miniature, order_of
from bytewarp.acceleration.operations.launching import run_algorithm
from bytewarp.acceleration.operations.registry import HOST, array_operand, do, handles, is_for_numpy, refuse
from bytewarp.kernels.algorithms.elements import Operator
from bytewarp.kernels.algorithms.lines import Queue, as_lines
from bytewarp.kernels.algorithms.scanning import scan_lines
from bytewarp.tracer.library.reduction_rules import OF_UFUNCS

_MIN_LINES = 256


def scan(engine: Engine, combine: Operator, source: Array, out: Array, axis: int, serial: bool) -> None:
    """Write the running totals along an axis to a new array, which may be `source`."""

    def work(queue: Queue, *arrays: bw.DeviceArray) -> None:
        lines, totals = as_lines(axis, *arrays)
        scan_lines(queue, combine, lines, totals, serial)

    run_algorithm(engine, work, [source], [out])


@handles("ufunc.accumulate")
def _accumulate(engine: Engine, ufunc: np.ufunc, array: Any, axis: int = 0, dtype: Any = None, out: Any = None) -> Any:
    refuse(out=out)
    array = array_operand(array)
    if is_for_numpy(engine, array):
        return HOST
    dtype = ufunc.accumulate(np.zeros(1, array.dtype), dtype=dtype).dtype
    if ufunc not in OF_UFUNCS or dtype == np.float16:
        raise Unsupported(f"kernels do not accumulate {dtype} with {ufunc.__name__}")
    axis = range(array.ndim)[operator.index(axis)]
    order = order_of(np.logical_or.accumulate(miniature(array.shape, array.strides), axis))
    # The product of a piece may overflow where the running product does not.
    serial, length = ufunc is np.multiply and dtype.kind in "fc", array.shape[axis]
    if serial and array.size // length < _MIN_LINES < length:
        raise Unsupported("a few long running products leave nothing to do in parallel")
    if not np.can_cast(array.dtype, dtype):
        array = do(engine, np.asarray, array, dtype)
    result = engine.new(array.shape, dtype, order).root
    scan(engine, Operator(ufunc, total_dtype(ufunc, dtype)), array, result, axis, serial)
    return result


def _running(ufunc: np.ufunc, engine: Engine, a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
    refuse(out=out)
    a = array_operand(a)
    if is_for_numpy(engine, a):
        return HOST
    return _accumulate(engine, ufunc, do(engine, np.ravel, a) if axis is None else a, axis or 0, dtype)


handles(np.cumsum, "cumsum")(functools.partial(_running, np.add))
handles(np.cumprod, "cumprod")(functools.partial(_running, np.multiply))


@handles(np.nancumsum)
def _running_sum_of_numbers(engine: Engine, a: Any, *rest: Any, **keywords: Any) -> Any:
    a = array_operand(a)
    numbers = do(engine, np.where, do(engine, np.isnan, a), 0, a) if a.dtype.kind in "fc" else a
    return do(engine, np.cumsum, numbers, *rest, **keywords)
