"""NumPy's functions that scan, shift or repeat along an axis, and those of diagonals. Mostly device Python."""

from __future__ import annotations

from typing import Any

import numpy as np

from bytewarp.tracer import types
from bytewarp.tracer.context import Context
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.library.compile_time import static_assert, unroll
from bytewarp.tracer.library.products import flattened
from bytewarp.tracer.library.reductions import deliver, optional_dtype
from bytewarp.tracer.library.registry import METHODS, implements, member
from bytewarp.tracer.library.sorting import for_each_vector
from bytewarp.tracer.library.summation import positions
from bytewarp.tracer.mir.ir import Constant
from bytewarp.tracer.semantics import folding
from bytewarp.tracer.semantics.array_values import asarray, finished, lazy, require
from bytewarp.tracer.semantics.broadcasting import broadcast_to
from bytewarp.tracer.semantics.elements import distance
from bytewarp.tracer.values.abstract import Abstract, Array, Tuple, from_ssa


def _replaced(items: tuple[int, ...], axis: int, item: int) -> tuple[int, ...]:
    changed = list(items)
    changed[axis] = item
    return tuple(changed)


def _scan_in_place(ufunc: Any, vector: Any) -> None:
    if len(vector):
        total = vector[0]
        for position in positions(1, len(vector)):
            vector[position] = total = vector.dtype.type(ufunc(total, vector[position]))


@member(METHODS, "accumulate", np.ufunc)
def _accumulate(self: Any, array: Any, axis: int = 0, dtype: Any = None, out: Any = None) -> Any:
    a, dtype = asarray(array), out.dtype if dtype is None and out is not None else optional_dtype(dtype)

    def scan(copy: Any) -> None:
        for_each_vector(lambda vector: _scan_in_place(self, vector), axis, copy)

    a = a.astype(_scan_dtype(self, a.dtype, dtype))
    if out is None or out.dtype != a.dtype:
        return deliver(finished(a, scan), out)
    scan(deliver(a, out))
    return out


@Primitive
def _scan_dtype(context: Context, *given: Abstract) -> Abstract:
    ufunc, source, wanted = (context.static(value, "this") for value in given)
    return folding.evaluate(context, lambda: ufunc.accumulate(np.ones(1, source), dtype=wanted).dtype)


def _cumulative(ufunc: np.ufunc, skips_nan: bool) -> Any:
    identity = ufunc.identity

    def cumulative(a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
        a = flattened(a) if axis is None else asarray(a)
        return _accumulate(
            ufunc, np.where(a == a, a, a.dtype.type(identity)) if skips_nan else a, axis or 0, dtype, out
        )

    return cumulative


for _name, _ufunc in (("cumsum", np.add), ("cumprod", np.multiply)):
    member(METHODS, _name, np.ndarray)(implements(getattr(np, _name))(_cumulative(_ufunc, False)))
    implements(getattr(np, f"nan{_name}"))(_cumulative(_ufunc, True))


def _difference(a: Any, axis: int) -> Any:
    subtract = np.not_equal if a.dtype == np.bool_ else np.subtract
    shape = _replaced(a.shape, axis, max(a.shape[axis] - 1, 0))
    return lazy(shape, lambda *index: subtract(a[_replaced(index, axis, index[axis] + 1)], a[index]))


@implements(np.diff)
def _diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    a = asarray(a)
    static_assert(a.ndim and n >= 0, "diff takes an array, and an order that is not negative")
    if n and not (prepend is None and append is None):
        parts, edge = [asarray(part) for part in (prepend, a, append) if part is not None], _replaced(a.shape, axis, 1)
        a = np.concatenate([part if part.ndim else broadcast_to(part, edge) for part in parts], axis)
    for _ in unroll(n):
        a = _difference(a, axis)
    return a


@implements(np.trapezoid)
def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    y = np.moveaxis(asarray(y), axis, -1)
    if x is not None:
        x = asarray(x)
        dx = _diff(np.moveaxis(x, axis, -1) if x.ndim > 1 else x)
    return (dx * (y[..., 1:] + y[..., :-1]) / 2.0).sum(-1)


@implements(np.polyval)
def _polyval(p: Any, x: Any) -> Any:
    p, x = asarray(p), asarray(x)
    static_assert(p.ndim == 1, "the coefficients must be 1-D")

    def horner(*index: int) -> Any:
        at = x[index]
        total = at.dtype.type(0) * p.dtype.type(0)
        for position in positions(0, len(p)):
            total = total * at + p[position]
        return total

    return lazy(x.shape, horner)


def _rolled(a: Any, shift: int, axis: int) -> Any:
    length = a.shape[axis]
    steps = int(shift) % max(length, 1)

    def element(*index: int) -> Any:
        return a[_replaced(index, axis, index[axis] - steps)]  # A negative index counts from the end.

    return lazy(a.shape, element)


@implements(np.roll)
def _roll(a: Any, shift: Any, axis: Any = None) -> Any:
    a = asarray(a)
    if axis is None:
        return _rolled(flattened(a), sum(shift) if isinstance(shift, tuple) else shift, 0).reshape(a.shape)
    shifts, axes = (it if isinstance(it, tuple) else (it,) for it in (shift, axis))
    count = max(len(shifts), len(axes))
    static_assert(len(shifts) in (1, count) and len(axes) in (1, count), "roll needs one shift for each axis")
    for k in unroll(count):
        a = _rolled(a, shifts[k % len(shifts)], axes[k % len(axes)])
    return a


@implements(np.tile)
def _tile(A: Any, reps: Any) -> Any:
    a, counts = asarray(A), tuple(reps) if isinstance(reps, (tuple, list)) else (reps,)
    a = a[(*[None] * (len(counts) - a.ndim), ...)]
    counts = (1,) * (a.ndim - len(counts)) + counts
    require(min((*counts, 0)) >= 0, "negative dimensions are not allowed")
    shape = tuple([extent * int(counts[axis]) for axis, extent in enumerate(a.shape)])
    return lazy(shape, lambda *index: a[tuple([at % max(a.shape[axis], 1) for axis, at in enumerate(index)])])


@implements(np.repeat)
@member(METHODS, "repeat", np.ndarray)
def _repeat(a: Any, repeats: int, axis: Any = None) -> Any:
    static_assert(isinstance(repeats, (int, np.integer)), "in a kernel, every element is repeated equally often")
    require(repeats >= 0, "negative dimensions are not allowed")
    a, along, count = flattened(a) if axis is None else asarray(a), axis or 0, int(repeats)
    shape = _replaced(a.shape, along, a.shape[along] * count)
    return lazy(shape, lambda *index: a[_replaced(index, along, index[along] // max(count, 1))])


@implements(np.diagonal)
@member(METHODS, "diagonal", np.ndarray)
def _diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    a = asarray(a)
    static_assert(a.ndim >= 2, "a diagonal needs at least two dimensions")
    corner = np.moveaxis(a, (axis1, axis2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    return _merge_last_axes(corner, min(corner.shape[-2:]))


@Primitive
def _merge_last_axes(context: Context, array: Array, length: Abstract) -> Array:
    """Return the view whose last axis steps along both of the last two."""
    moves = [(Constant(types.I64, 1), stride) for stride in array.strides[-2:]]
    steps = [from_ssa(distance(context, moves, axis), True) for axis in range(len(array.starts) or 1)]
    stride = Tuple(steps) if len(steps) > 1 else steps[0]
    return array.restrided((*array.shape[:-2], length), (*array.strides[:-2], stride))


@implements(np.diag)
def _diag(v: Any, k: int = 0) -> Any:
    v = asarray(v)
    static_assert(v.ndim in (1, 2), "diag takes a 1-D or 2-D array")
    if v.ndim == 2:
        return _diagonal(v, k)
    order = len(v) + abs(k)
    return lazy((order, order), lambda row, column: v[min(row, column)] if column - row == k else v.dtype.type(0))


@implements(np.fill_diagonal)
def _fill_diagonal(a: Any, val: Any) -> None:
    static_assert(a.ndim == 2, "in a kernel, fill_diagonal takes a 2-D array")
    values = flattened(val) if isinstance(val, (np.ndarray, tuple, list)) else None
    for k in positions(0, min(a.shape)):
        a[k, k] = val if values is None else values[k % len(values)]


@implements(np.tril)
def _tril(m: Any, k: int = 0) -> Any:
    m = asarray(m)
    return lazy(m.shape, lambda *index: m[index] if index[-1] - index[-2] <= k else m.dtype.type(0))


@implements(np.triu)
def _triu(m: Any, k: int = 0) -> Any:
    return _tril(asarray(m).mT, -k).mT
