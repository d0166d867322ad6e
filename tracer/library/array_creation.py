"""NumPy's functions that make a new array: from a shape, from other arrays, or by copying. Mostly device Python."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.library.array_members import in_byte_order_of, require_c_order
from bytewarp.tracer.library.compile_time import static_assert
from bytewarp.tracer.library.numeric import cast
from bytewarp.tracer.library.registry import METHODS, implements, member
from bytewarp.tracer.semantics import gathers, memory_order
from bytewarp.tracer.semantics.array_values import asarray, empty, keep, lazy, require
from bytewarp.tracer.semantics.broadcasting import broadcast_to, elementwise, one_axis
from bytewarp.tracer.semantics.elements import element
from bytewarp.tracer.semantics.slicing import count_steps
from bytewarp.tracer.values.block_array import BlockArray

axis_of = Primitive(lambda context, axis, ndim: one_axis(context, axis, context.static(ndim, "a number of axes")))
_dtype = Primitive(lambda context, dtype: context.dtype(dtype))


def extents_of(shape: Any) -> tuple[int, ...]:
    extents = tuple([operator.index(extent) for extent in (shape if isinstance(shape, (tuple, list)) else (shape,))])
    require(min((*extents, 0)) >= 0, f"an array cannot have the shape {extents}")
    return extents


def _converted(array: Any, dtype: Any) -> Any:
    """Return a new array with the elements of another, cast."""
    if dtype.names is not None:
        require(dtype == array.dtype, f"kernels cannot convert an array of {array.dtype} to records of {dtype}")
        return keep(array)
    return elementwise(lambda item: cast(dtype, item), array) if array.ndim else asarray(cast(dtype, array[()]))


@implements(np.copy)
@member(METHODS, "copy", np.ndarray, np.void)
def _copy(a: Any, order: str = "C") -> Any:
    return keep(a) if isinstance(a, np.void) else _array(a)


memory_order.C_ORDERED.append(_copy)  # The method. `np.copy` follows its operand.


@implements(getattr(np, "astype", None))
@member(METHODS, "astype", np.ndarray)
def _as_type(x: Any, dtype: Any, order: str = "C", *, copy: bool = True) -> Any:
    require_c_order(order)
    if not isinstance(x, np.ndarray):
        return x.astype(dtype)
    return x if not copy and x.dtype == _dtype(dtype) else _converted(x, _dtype(dtype))


@implements(np.array)
def _array(object: Any, dtype: Any = None, *, copy: bool | None = True, order: str = "C", ndmin: int = 0) -> Any:
    require_c_order(order)
    array = asarray(object, dtype)
    if isinstance(array, BlockArray):
        array = array.astype(array.dtype if dtype is None else dtype, copy=bool(copy))
    elif isinstance(object, np.ndarray):
        array = _as_type(array, array.dtype if dtype is None else dtype, copy=bool(copy))
        array = in_byte_order_of(array, object) if dtype is None else array
    return array[(None,) * (ndmin - array.ndim)] if ndmin > array.ndim else array


@implements(np.asarray, np.asanyarray)
def _as_array(a: Any, dtype: Any = None, *, copy: bool | None = None) -> Any:
    return _array(a, dtype, copy=copy)


@implements(np.full)
def _full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C") -> Any:
    require_c_order(order)
    value = asarray(fill_value, dtype)
    return _converted(broadcast_to(value, extents_of(shape)), value.dtype if dtype is None else _dtype(dtype))


@implements(np.zeros, np.empty)
def _zeros(shape: Any, dtype: Any = None, order: str = "C") -> Any:
    require_c_order(order)
    dtype = _dtype(float if dtype is None else dtype)
    return _full(shape, 0, dtype) if dtype.names is None else empty(extents_of(shape), dtype)


@implements(np.ones)
def _ones(shape: Any, dtype: Any = None, order: str = "C") -> Any:
    return _full(shape, 1, float if dtype is None else dtype, order)


def _like(model: Any, dtype: Any, shape: Any) -> tuple[Any, Any]:
    array = asarray(model)
    return array.shape if shape is None else shape, array.dtype if dtype is None else dtype


@implements(np.zeros_like, np.empty_like)
def _zeros_like(a: Any, dtype: Any = None, *, shape: Any = None) -> Any:
    return _zeros(*_like(a, dtype, shape))


@implements(np.ones_like)
def _ones_like(a: Any, dtype: Any = None, *, shape: Any = None) -> Any:
    return _ones(*_like(a, dtype, shape))


@implements(np.full_like)
def _full_like(a: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Any:
    shape, dtype = _like(a, dtype, shape)
    return _full(shape, fill_value, dtype)


@implements(np.eye)
def _eye(N: int, M: int | None = None, k: int = 0, dtype: Any = float) -> Any:  # noqa: N803
    return lazy(extents_of((N, N if M is None else M)), lambda row, column: cast(dtype, column - row == k))


implements(np.identity)(lambda n, dtype=None: _eye(n, dtype=float if dtype is None else dtype))


@implements(np.arange)
def _arange(start: Any = 0, stop: Any = None, step: Any = None, dtype: Any = None) -> Any:
    first, end = (0, start) if stop is None else (start, stop)
    step = 1 if step is None else step
    static_assert(not any([np.ndim(bound) for bound in (first, end, step)]), "np.arange() takes numbers, not arrays")
    require(step != 0, "the step of np.arange() cannot be zero")
    own = asarray([first, end, step, 0]).dtype
    dtype = own if dtype is None else _dtype(dtype)
    if own.kind == "f":
        count = max(math.ceil((float(end) - float(first)) / float(step)), 0)
    else:
        count = count_steps(int(first), int(end), int(step))
    if own.kind != "f" and dtype.kind != "f":
        return lazy((count,), lambda place: cast(dtype, np.int64(int(first) + place * int(step))))
    origin = cast(dtype, first)
    delta = cast(dtype, first + step) - origin  # NumPy steps by the difference of its first two elements.
    return lazy((count,), lambda place: origin + cast(dtype, place) * delta)


@implements(np.linspace)
def _linspace(start: Any, stop: Any, num: int = 50, endpoint: bool = True, *, dtype: Any = None) -> Any:
    start, stop = [float(end) if type(end) is int else end for end in (start, stop)]
    ends = np.multiply(np.add(start, stop), 1.0)
    own, intervals = ends.dtype, max(num - 1 if endpoint else num, 1)
    start, stop = [broadcast_to(cast(own, end), ends.shape) for end in (start, stop)]

    def item(place: int, *index: int) -> Any:
        first, last = element(start, index), element(stop, index)
        step = (last - first) / intervals
        value = last if endpoint and 0 < place == intervals else cast(own, place) * step + first
        if dtype is None:
            return value
        return cast(dtype, np.floor(value) if _dtype(dtype).kind in "iu" else value)

    return lazy((*extents_of(num), *ends.shape), item)


@implements(np.logspace)
def _logspace(start: Any, stop: Any, num: int = 50, endpoint: bool = True, base: Any = 10.0, dtype: Any = None) -> Any:
    static_assert(np.ndim(base) == 0, "in a kernel, logspace takes one base")
    powers = np.power(base, _linspace(start, stop, num, endpoint))
    return powers if dtype is None else powers.astype(dtype)


def _window(*weights: float) -> Any:
    """Return the function for a window that is a sum of cosines."""

    def window(M: int) -> Any:  # noqa: N803
        def item(place: int) -> Any:
            angle = math.pi * (2 * place + 1 - M) / max(M - 1, 1)
            return np.float64(sum([weight * math.cos(k * angle) for k, weight in enumerate(weights)]) if M > 1 else 1)

        return lazy((max(M, 0),), item)

    return window


implements(np.hanning)(_window(0.5, 0.5))
implements(np.hamming)(_window(0.54, 0.46))
implements(np.blackman)(_window(0.42, 0.5, 0.08))


@implements(np.fromfunction)
def _from_function(function: Any, shape: Any, *, dtype: Any = float) -> Any:
    return function(*_grids(extents_of(shape), dtype))


@implements(np.indices)
def _indices(dimensions: Any, dtype: Any = int) -> Any:
    return _array(_grids(extents_of(dimensions), dtype))


def _grids(shape: tuple[int, ...], dtype: Any) -> list[Any]:
    return [lazy(shape, _position_along(axis, dtype)) for axis in range(len(shape))]


def _position_along(axis: int, dtype: Any) -> Any:
    return lambda *index: cast(dtype, index[axis])


@implements(np.stack)
def _stack(arrays: Any, axis: int = 0, *, dtype: Any = None) -> Any:
    return np.moveaxis(_array([array for array in arrays], dtype), 0, axis)  # noqa: C416


@implements(np.concatenate)
def _concatenate(arrays: Any, axis: int | None = 0, *, dtype: Any = None) -> Any:
    parts = tuple([asarray(array).flatten() if axis is None else asarray(array) for array in arrays])
    shape = parts[0].shape
    along = axis_of(axis or 0, len(shape))
    for part in parts[1:]:
        others = part.shape[:along] + part.shape[along + 1 :]
        fits = part.ndim == len(shape) and others == shape[:along] + shape[along + 1 :]
        require(fits, f"cannot concatenate arrays of shapes {shape} and {part.shape} along axis {along}")
    dtype = np.result_type(*[part.dtype for part in parts]) if dtype is None else dtype

    def item(*index: int) -> Any:
        position = index[along]
        for part in parts[:-1]:
            if position < part.shape[along]:
                return cast(dtype, element(part, (*index[:along], position, *index[along + 1 :])))
            position -= part.shape[along]
        return cast(dtype, element(parts[-1], (*index[:along], position, *index[along + 1 :])))

    return lazy((*shape[:along], sum([part.shape[along] for part in parts]), *shape[along + 1 :]), item)


implements(np.nonzero)(member(METHODS, "nonzero", np.ndarray)(lambda a: gathers.nonzero(asarray(a))))
implements(np.flatnonzero)(lambda a: gathers.nonzero(asarray(a).flatten())[0])
