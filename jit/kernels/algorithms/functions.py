"""The algorithms that users call, under NumPy's conventions."""

from __future__ import annotations

import operator as operators
from dataclasses import dataclass
from typing import Any

import numpy as np

import bytewarp as bw
from bytewarp.core import replay
from bytewarp.core.library_call import LibraryCall
from bytewarp.kernels.algorithms import reduction
from bytewarp.kernels.algorithms.elements import Operator, value_of, write
from bytewarp.kernels.algorithms.keys import KeyOrder, order_of
from bytewarp.kernels.algorithms.lines import Queue, as_lines, line_count, line_of
from bytewarp.kernels.algorithms.scanning import scan_lines
from bytewarp.kernels.algorithms.selection import Selection
from bytewarp.kernels.algorithms.sorting import sort_lines
from bytewarp.kernels.arrays import Array, axis_index, merge_axes, view

_FLOATS = ("float8_e4m3fn", "float8_e5m2", "bfloat16", "float16", "float32", "float64")


def reduce(
    function: Any, x: Any, axis: int | None = None, *, initial: Any = None, dtype: Any = None, out: Any = None
) -> Any:
    """Combine the elements along `axis`, or all of them in C's order, with an associative function or ufunc.

    The function need not commute. `initial` comes before the first element. The result has `dtype`, which defaults to
    NumPy's for a ufunc and otherwise to that of `x`. It is the same kind of array as `x`, even if it has no axes.
    """
    call = LibraryCall("reduce", x=x, out=out)
    source, queue = call.inputs["x"], Queue(call.stream)
    operator, dtype = _operator(call, function, dtype)
    along = None if axis is None else call.check(axis_index, call.inputs["x"].shape, axis)
    shape = () if along is None else source.shape[:along] + source.shape[along + 1 :]
    empty = not (source.size if along is None else source.shape[along])
    initial = _initial(call, operator, initial, empty)
    if empty and initial is None:
        raise call.error("there are no elements to combine, and the function has no identity; give `initial`")
    result = call.output(shape, dtype)
    if result.size:
        source, along = (_flat(call, source), 0) if along is None else (source, along)
        strides = (*result.strides[:along], 0, *result.strides[along:])
        lines, totals = as_lines(along, source, view(result, (*shape[:along], 1, *shape[along:]), strides))
        if empty:
            queue.threads(_fill, totals.size)(totals, initial)
        else:
            reduction.reduce_lines(queue, operator, lines, totals, initial)
    return call.finish()


def segmented_reduce(
    function: Any, x: Any, offsets: Any, *, initial: Any = None, dtype: Any = None, out: Any = None
) -> Any:
    """Return `reduce` of each `x[offsets[i] : offsets[i + 1]]`, for a vector `x` and ascending integer `offsets`.

    An empty segment gives `initial`, or the ufunc's identity. With neither it is a `KernelError`, as are offsets that
    descend or lie outside `x`.
    """
    call = LibraryCall("segmented_reduce", x=x, offsets=offsets, out=out)
    source, bounds = call.inputs["x"], call.inputs["offsets"]
    operator, dtype = _operator(call, function, dtype)
    if source.ndim != 1:
        raise call.error(f"x must have one axis, not the shape {source.shape}")
    if bounds.ndim != 1 or not bounds.size or bounds.dtype.kind not in "iu":
        raise call.error(
            f"offsets must be a vector of one or more integers, not {bounds.dtype} of shape {bounds.shape}"
        )
    first, fallback = _initial(call, operator, initial, False), _initial(call, operator, initial, True)
    result = call.output((len(bounds) - 1,), dtype)
    if result.size:
        reduction.reduce_segments(Queue(call.stream), operator, source, bounds, result, first, fallback)
    return call.finish()


def scan(function: Any, x: Any, axis: int | None = -1, *, dtype: Any = None, out: Any = None) -> Any:
    """Return the running results of `reduce` along `axis`, as `ufunc.accumulate` does. `out` may be `x`.

    With `axis=None`, the result is a vector that runs over all the elements in C's order.
    """
    call = LibraryCall("scan", x=x, out=out)
    operator, dtype = _operator(call, function, dtype)
    lines = _input_and_output(call, axis, dtype, in_place=True)
    if lines:
        scan_lines(Queue(call.stream), operator, lines[0], lines[1])
    return call.finish()


def sort(x: Any, axis: int | None = -1, *, out: Any = None) -> Any:
    """Return real numbers in ascending order along `axis`, as `numpy.sort(x, axis, stable=True)` does.

    Nans come last. The two zeros count as equal, and so keep their order. `out` may be `x`.
    """
    call = LibraryCall("sort", x=x, out=out)
    lines = _input_and_output(call, axis, _real_dtype(call))
    if lines:
        sort_lines(Queue(call.stream), lines[0], lines[1], None)
    return call.finish()


def argsort(x: Any, axis: int | None = -1, *, out: Any = None) -> Any:
    """Return the int64 indices that sort `x` along `axis`, as `numpy.argsort(x, axis, stable=True)` does."""
    call = LibraryCall("argsort", x=x, out=out)
    _real_dtype(call)
    lines = _input_and_output(call, axis, np.int64)
    if lines:
        sort_lines(Queue(call.stream), lines[0], None, lines[1])
    return call.finish()


def select(predicate: Any, x: Any) -> Any:
    """Return a vector of the numbers or records for which `predicate(element)` is true, in C's order.

    The call waits for the device, since the result's length depends on the elements.
    """
    call = LibraryCall("select", x=x)
    _check_callable(call, "predicate", predicate)
    _check_elements(call, "x", call.inputs["x"].dtype)
    call.begin()
    source = _flat(call, call.inputs["x"])
    selection = Selection(Queue(call.stream), _Satisfies(predicate), source)
    selection.write(call.output((selection.count,), source.dtype))
    return call.finish()


def unique(x: Any) -> Any:
    """Return the distinct real numbers in ascending order, as `numpy.unique` does. All nans count as one.

    The call waits for the device, since the result's length depends on the elements.
    """
    call = LibraryCall("unique", x=x)
    dtype, queue = _real_dtype(call), Queue(call.stream)
    call.begin()
    source, order = _flat(call, call.inputs["x"]), order_of(dtype)
    ordered = queue.empty(source.shape, dtype)
    if source.size:
        lines, keys = as_lines(0, source, ordered)
        sort_lines(queue, lines, keys, None)
    selection = Selection(queue, _StartsRun(order), ordered.view(order.bits))
    selection.write(call.output((selection.count,), dtype).view(order.bits))
    return call.finish()


@dataclass(frozen=True)
class _Satisfies:
    predicate: Any

    def __call__(self, x: Array, i: int) -> Any:
        return bw.checked(self.predicate, x[i])


@dataclass(frozen=True)
class _StartsRun:
    order: bw.Const[KeyOrder]

    def __call__(self, x: Array, i: int) -> Any:
        return (i == 0) | (self.order.key(x[max(i - 1, 0)]) != self.order.key(x[i]))


def _fill(totals: Array, value: Any) -> None:
    if bw.global_id() < line_count(totals):
        write(line_of(totals, bw.global_id()), 0, value)


def _check_callable(call: LibraryCall, argument: str, function: Any) -> None:
    if not callable(function):
        raise call.error(f"{argument} must be callable, not a {type(function).__name__}")


def _is_real(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biu" or dtype.name in _FLOATS


def _check_elements(call: LibraryCall, argument: str, dtype: np.dtype[Any]) -> None:
    for name in dtype.names or ():
        _check_elements(call, argument, dtype[name].base)
    if not dtype.names and not _is_real(dtype) and dtype not in (np.complex64, np.complex128):
        raise call.error(f"{argument} must have numbers or records of numbers, not {dtype}")


def _real_dtype(call: LibraryCall) -> np.dtype[Any]:
    dtype = call.inputs["x"].dtype
    if not _is_real(dtype):
        raise call.error(f"x must have real numbers, not {dtype}")
    return dtype


def result_dtype(function: Any, given: np.dtype[Any], wanted: Any) -> np.dtype[Any]:
    """Return the dtype of a reduction or a scan."""
    if not isinstance(function, np.ufunc):
        return given if wanted is None else np.dtype(wanted)
    # NumPy reduces several axes at once only with its associative ufuncs, and so refuses the others here.
    total: np.ndarray[Any, np.dtype[Any]] = function.reduce(np.zeros((1, 1), given), None, wanted, keepdims=True)
    return total.dtype


def _operator(call: LibraryCall, function: Any, wanted: Any) -> tuple[Operator, np.dtype[Any]]:
    """Return the operator and the result's dtype. Sums and products of narrow floats are held in float32."""
    given = call.inputs["x"].dtype
    _check_callable(call, "function", function)
    _check_elements(call, "x", given)
    try:
        dtype = result_dtype(function, given, wanted)
    except (TypeError, ValueError) as error:
        raise call.error(f"cannot combine elements of {given}: {error}") from None
    _check_elements(call, "dtype", dtype)
    if dtype != given and (dtype.names or given.names or (given.kind == "c" and dtype.kind not in "bc")):
        raise call.error(f"cannot convert elements of {given} to {dtype}")
    narrow = dtype.itemsize < 4 and dtype.kind not in "biu" and not dtype.names
    widened = narrow and any(function is each for each in (np.add, np.multiply, operators.add, operators.mul))
    return Operator(function, np.dtype(np.float32) if widened else dtype), dtype


def _initial(call: LibraryCall, operator: Operator, initial: Any, empty: bool) -> Any:
    """Return `initial` as a value. If there is none, a reduction that is `empty` takes its ufunc's identity."""
    dtype = operator.dtype
    if initial is None:
        has_identity = isinstance(operator.function, np.ufunc) and operator.function.identity is not None
        return np.array(operator.function.identity).astype(dtype)[()] if empty and has_identity else None
    try:
        return value_of(np.array(initial, dtype).reshape(())[()], dtype)
    except (TypeError, ValueError, OverflowError):
        raise call.error(f"initial must be one element of {dtype}, not {initial!r}") from None


def _flat(call: LibraryCall, array: bw.DeviceArray) -> bw.DeviceArray:
    """Return the elements in C's order as a vector, which is a copy if no view has them."""
    shape, strides = merge_axes(array.shape, array.strides)
    if len(shape) == 1 or not array.size:
        return view(array, (array.size,), strides[-1:])
    dense = call.scratch(array.shape, array.dtype)
    replay.copy(dense, array, call.stream)
    return dense.ravel()


def _input_and_output(call: LibraryCall, axis: Any, dtype: Any, in_place: bool = False) -> list[bw.DeviceArray]:
    """Return the lines of `x` and of a result with as many elements, or nothing if there are none."""
    source, along = call.inputs["x"], 0 if axis is None else call.check(axis_index, call.inputs["x"].shape, axis)
    result = call.output((source.size,) if axis is None else source.shape, dtype, in_place)
    return as_lines(along, _flat(call, source) if axis is None else source, result) if result.size else []
