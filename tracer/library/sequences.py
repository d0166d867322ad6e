"""NumPy's functions that scan, shift or repeat along an axis, and those of diagonals. Mostly device Python."""

from __future__ import annotations

from typing import Any

import numpy as np

from bytewarp.tracer import types
from bytewarp.tracer.context import Context
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.library.array_creation import axis_of, extents_of
from bytewarp.tracer.library.compile_time import static_assert, unroll
from bytewarp.tracer.library.numeric import cast
from bytewarp.tracer.library.products import flattened
from bytewarp.tracer.library.reductions import deliver, optional_dtype
from bytewarp.tracer.library.registry import METHODS, composite, implements, member
from bytewarp.tracer.library.sorting import for_each_vector
from bytewarp.tracer.library.summation import positions
from bytewarp.tracer.mir.ir import Constant
from bytewarp.tracer.semantics import folding
from bytewarp.tracer.semantics.array_values import asarray, finished, lazy, rearranged, require
from bytewarp.tracer.semantics.broadcasting import elementwise, normalised_axes
from bytewarp.tracer.semantics.elements import distance
from bytewarp.tracer.values.abstract import Abstract, Array, Tuple, from_ssa
from bytewarp.tracer.values.block_array import BlockArray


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
    if isinstance(a, BlockArray):
        return deliver(a.__kernel_accumulate__(self, axis, _scan_dtype(self, a.dtype, dtype)), out)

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
    member(METHODS, _name, np.ndarray)(composite(getattr(np, _name))(_cumulative(_ufunc, False)))
    composite(getattr(np, f"nan{_name}"))(_cumulative(_ufunc, True))


def _difference(a: Any, axis: int) -> Any:
    subtract = np.not_equal if a.dtype == np.bool_ else np.subtract
    whole = (slice(None),) * axis
    return subtract(a[(*whole, slice(1, None))], a[(*whole, slice(-1))])


@composite(np.diff)
def _diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    a = asarray(a)
    static_assert(a.ndim and n >= 0, "diff takes an array, and an order that is not negative")
    axis = axis_of(axis, a.ndim)
    if n and not (prepend is None and append is None):
        parts, edge = [asarray(part) for part in (prepend, a, append) if part is not None], _replaced(a.shape, axis, 1)
        a = np.concatenate([part if part.ndim else np.broadcast_to(part, edge) for part in parts], axis)
    for _ in unroll(n):
        a = _difference(a, axis)
    return a


@composite(np.trapezoid)
def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    y = np.moveaxis(asarray(y), axis, -1)
    if x is not None:
        x = asarray(x)
        dx = _diff(np.moveaxis(x, axis, -1) if x.ndim > 1 else x)
    return (dx * (y[..., 1:] + y[..., :-1]) / 2.0).sum(-1)


@composite(np.polyval)
def _polyval(p: Any, x: Any) -> Any:
    p, x = asarray(p), asarray(x)
    static_assert(p.ndim == 1, "the coefficients must be 1-D")

    def horner(at: Any) -> Any:
        total = at.dtype.type(0) * p.dtype.type(0)
        for position in positions(0, len(p)):
            total = total * at + p[position]
        return total

    return elementwise(horner, x)


def _rolled(a: Any, shift: int, axis: int) -> Any:
    length = a.shape[axis]
    steps = int(shift) % max(length, 1)
    # A negative index counts from the end.
    return rearranged(a, a.shape, lambda *index: _replaced(index, axis, index[axis] - steps))


@composite(np.roll)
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


@composite(np.tile)
def _tile(A: Any, reps: Any) -> Any:
    a, counts = asarray(A), tuple(reps) if isinstance(reps, (tuple, list)) else (reps,)
    a = a[(*[None] * (len(counts) - a.ndim), ...)]
    counts = (1,) * (a.ndim - len(counts)) + counts
    require(min((*counts, 0)) >= 0, "negative dimensions are not allowed")
    shape = tuple([extent * int(counts[axis]) for axis, extent in enumerate(a.shape)])
    return rearranged(a, shape, lambda *index: tuple([at % max(a.shape[axis], 1) for axis, at in enumerate(index)]))


@composite(np.repeat)
@member(METHODS, "repeat", np.ndarray)
def _repeat(a: Any, repeats: int, axis: Any = None) -> Any:
    static_assert(isinstance(repeats, (int, np.integer)), "in a kernel, every element is repeated equally often")
    require(repeats >= 0, "negative dimensions are not allowed")
    a, along, count = flattened(a) if axis is None else asarray(a), axis or 0, int(repeats)
    shape = _replaced(a.shape, along, a.shape[along] * count)
    return rearranged(a, shape, lambda *index: _replaced(index, along, index[along] // max(count, 1)))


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


@composite(np.diag)
def _diag(v: Any, k: int = 0) -> Any:
    v = asarray(v)
    static_assert(v.ndim in (1, 2), "diag takes a 1-D or 2-D array")
    if v.ndim == 2:
        return np.diagonal(v, k)
    order = len(v) + abs(k)
    spread = rearranged(v, (order, order), lambda row, column: (min(row, column, len(v) - 1),))
    return np.where(np.eye(order, k=k, dtype=bool), spread, v.dtype.type(0))


@implements(np.fill_diagonal)
def _fill_diagonal(a: Any, val: Any) -> None:
    static_assert(a.ndim == 2, "in a kernel, fill_diagonal takes a 2-D array")
    values = flattened(val) if isinstance(val, (np.ndarray, tuple, list)) else None
    for k in positions(0, min(a.shape)):
        a[k, k] = val if values is None else values[k % len(values)]


@implements(np.tri)
def _tri(N: int, M: Any = None, k: int = 0, dtype: Any = float) -> Any:
    shape = extents_of((N, N if M is None else M))
    return lazy(shape, lambda row, column: cast(dtype, column - row <= k))


def _triangle(m: Any, is_inside: Any) -> Any:
    m = asarray(m)
    static_assert(m.ndim, "a triangle is cut from an array")
    inside = lazy(m.shape[-2:] if m.ndim > 1 else m.shape * 2, lambda row, column: is_inside(column - row))
    return np.where(inside, m, m.dtype.type(0))


composite(np.tril)(lambda m, k=0: _triangle(m, lambda offset: offset <= k))
composite(np.triu)(lambda m, k=0: _triangle(m, lambda offset: offset >= k))


def _padded_position(mode: str, position: int, length: int) -> int:
    """Return the element that a position before or beyond an axis stands for."""
    if mode in ("constant", "edge"):
        return min(max(position, 0), length - 1)
    if mode == "wrap":
        return position % length
    period = 2 * length if mode == "symmetric" else max(2 * length - 2, 1)
    position %= period
    return position if position < length else period - position - (mode == "symmetric")


@composite(np.pad)
def _pad(array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Any:
    modes = "constant", "edge", "reflect", "symmetric", "wrap"
    static_assert(mode in modes, f"in a kernel, the mode of pad is one of {modes}")
    static_assert(np.ndim(constant_values) == 0, "in a kernel, pad takes one constant")
    a, given = asarray(array), np.broadcast_to(pad_width, (np.ndim(array), 2))
    static_assert(given.dtype.kind in "iu", "pad_width must hold integers")
    widths = [(int(given[axis, 0]), int(given[axis, 1])) for axis in range(a.ndim)]
    require(min([min(pair) for pair in widths]) >= 0 and a.size > 0, "pad takes some elements, and no negative width")
    shape = tuple([extent + sum(widths[axis]) for axis, extent in enumerate(a.shape)])

    def locate(*index: int) -> Any:
        return tuple([_padded_position(mode, at - widths[axis][0], a.shape[axis]) for axis, at in enumerate(index)])

    def is_inside(*index: int) -> bool:
        return all([0 <= at - widths[axis][0] < a.shape[axis] for axis, at in enumerate(index)])

    padded = rearranged(a, shape, locate)
    return np.where(lazy(shape, is_inside), padded, a.dtype.type(constant_values)) if mode == "constant" else padded


def _slopes(f: Any, spacing: Any, axis: int) -> Any:
    static_assert(np.ndim(spacing) == 0, "in a kernel, gradient takes one spacing for each axis, and no coordinates")
    last = f.shape[axis] - 1
    require(last > 0, "a gradient needs at least two elements along its axis")
    ahead = rearranged(f, f.shape, lambda *index: _replaced(index, axis, min(index[axis] + 1, last)))
    behind = rearranged(f, f.shape, lambda *index: _replaced(index, axis, max(index[axis] - 1, 0)))
    is_end = lazy(f.shape, lambda *index: index[axis] in (0, last))
    return elementwise(
        lambda step, end: cast(step.dtype, step / (spacing * (1.0 if end else 2.0))), ahead - behind, is_end
    )


@composite(np.gradient)
def _gradient(f: Any, *spacings: Any, axis: Any = None) -> Any:
    f = asarray(f)
    f, axes = f.astype(np.float64) if f.dtype.kind in "iu" else f, _axes(axis, f.ndim)
    static_assert(len(spacings) in (0, 1, len(axes)), "gradient takes one spacing, or one for each axis")
    spacings = spacings or (1.0,)
    slopes = tuple([_slopes(f, spacings[place % len(spacings)], along) for place, along in enumerate(axes)])
    return slopes if len(axes) > 1 else slopes[0]


_axes = Primitive(lambda context, axis, ndim: tuple(normalised_axes(context, axis, ndim.value)))
