"""NumPy's functions that turn, split and join arrays, in terms of its others. Mostly device Python."""

from __future__ import annotations

from typing import Any

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.tracer.context import Context
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.library.array_creation import axis_of
from bytewarp.tracer.library.compile_time import static_assert
from bytewarp.tracer.library.products import flattened
from bytewarp.tracer.library.registry import METHODS, composite, implements, member
from bytewarp.tracer.semantics.array_values import asarray, require
from bytewarp.tracer.semantics.broadcasting import broadcast_shapes, normalised_axes
from bytewarp.tracer.values.abstract import Abstract, Array


def _with_ndim(context: Context, value: Abstract) -> tuple[Abstract, int]:
    array = asarray.apply(context, [value], {})
    return array, context.static(context.attribute(array, "ndim"), "a number of axes")


@composite(np.flip)
@Primitive
def _flip(context: Context, m: Abstract, axis: Any = None) -> Abstract:
    m, ndim = _with_ndim(context, m)
    axes = normalised_axes(context, axis, ndim)
    return context.operate("getitem", m, tuple(slice(None, None, -1 if each in axes else None) for each in range(ndim)))


composite(np.flipud)(lambda m: np.flip(m, 0))
composite(np.fliplr)(lambda m: np.flip(m, 1))
composite(np.matrix_transpose, np.linalg.matrix_transpose)(lambda x, /: asarray(x).mT)


@composite(np.moveaxis)
@Primitive
def _move_axis(context: Context, a: Abstract, source: Abstract, destination: Abstract) -> Abstract:
    a, ndim = _with_ndim(context, a)
    moved, places = normalised_axes(context, source, ndim), normalised_axes(context, destination, ndim)
    if len(moved) != len(places):
        raise CompileError("np.moveaxis() needs one destination for each source")
    order = [axis for axis in range(ndim) if axis not in moved]
    for place, axis in sorted(zip(places, moved, strict=True)):
        order.insert(place, axis)
    return a.permuted(order) if isinstance(a, Array) else context.call(np.transpose, [a, tuple(order)])


@composite(np.rot90)
def _rot90(m: Any, k: int = 1, axes: Any = (0, 1)) -> Any:
    first, second = axes
    if k % 2 == 0:
        return np.flip(m, (first, second)) if k % 4 else asarray(m)[...]
    return (np.flip(m, second) if k % 4 == 1 else np.flip(m, first)).swapaxes(first, second)


def _at_least(*new_axes: Any) -> Any:
    """Return the function that indexes an array of `n` axes with `new_axes[n]`, if there is such an item."""

    def raised(array: Any) -> Any:
        return array[new_axes[array.ndim]] if array.ndim < len(new_axes) else array

    def at_least(*arys: Any) -> Any:
        return raised(asarray(arys[0])) if len(arys) == 1 else tuple([raised(asarray(array)) for array in arys])

    return at_least


composite(np.atleast_1d)(_at_least(None))
composite(np.atleast_2d)(_at_least((None, None), None))
composite(np.atleast_3d)(_at_least((None, None, None), (None, ..., None), (..., None)))


@composite(np.hstack)
def _hstack(tup: Any) -> Any:
    parts = [np.atleast_1d(array) for array in tup]
    return np.concatenate(parts, 0 if parts[0].ndim == 1 else 1)


composite(np.vstack)(lambda tup: np.concatenate([np.atleast_2d(array) for array in tup]))
composite(np.dstack)(lambda tup: np.concatenate([np.atleast_3d(array) for array in tup], 2))
composite(np.column_stack)(lambda tup: np.concatenate([a if np.ndim(a) > 1 else np.atleast_2d(a).T for a in tup], 1))
composite(np.append)(lambda arr, values, axis=None: np.concatenate((arr, values), axis))


@composite(np.array_split)
def _array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> Any:
    a, cuts = asarray(ary), indices_or_sections
    whole = (slice(None),) * axis_of(axis, a.ndim)
    if isinstance(cuts, (int, np.integer)):
        require(cuts > 0, "an array is split into at least one part")
        size, longer = divmod(a.shape[axis], cuts)
        cuts = [part * size + min(part, longer) for part in range(1, cuts)]
    edges = [None, *cuts, None]
    return [a[(*whole, slice(edges[part], edges[part + 1]))] for part in range(len(edges) - 1)]


@composite(np.split)
def _split(ary: Any, indices_or_sections: Any, axis: int = 0) -> Any:
    parts, length = _array_split(ary, indices_or_sections, axis), np.size(ary, axis)
    if isinstance(indices_or_sections, (int, np.integer)):
        require(length % len(parts) == 0, f"an axis of {length} does not split into {len(parts)} equal parts")
    return parts


@composite(np.vsplit)
def _vsplit(ary: Any, indices_or_sections: Any) -> Any:
    static_assert(np.ndim(ary) > 1, "vsplit takes an array of two or more dimensions")
    return _split(ary, indices_or_sections)


composite(np.hsplit)(lambda ary, indices_or_sections: _split(ary, indices_or_sections, int(np.ndim(ary) > 1)))
composite(np.dsplit)(lambda ary, indices_or_sections: _split(ary, indices_or_sections, 2))
composite(np.unstack)(lambda x, /, *, axis=0: tuple([*np.moveaxis(x, axis, 0)]))


@composite(np.broadcast_arrays)
def _broadcast_arrays(*args: Any) -> Any:
    shape = broadcast_shapes(*[np.shape(array) for array in args])
    return tuple([np.broadcast_to(array, shape) for array in args])


@composite(np.meshgrid)
def _meshgrid(*xi: Any, sparse: bool = False, indexing: str = "xy") -> Any:
    static_assert(indexing in ("xy", "ij"), "indexing must be 'xy' or 'ij'")
    axes = [1 - axis if axis < 2 <= len(xi) and indexing == "xy" else axis for axis in range(len(xi))]
    lines = [_along(flattened(x), axes[place], len(xi)) for place, x in enumerate(xi)]
    return tuple([grid.copy() for grid in (lines if sparse else _broadcast_arrays(*lines))])


def _along(line: Any, axis: int, ndim: int) -> Any:
    return line[(*[None] * axis, ..., *[None] * (ndim - 1 - axis))]


@implements(np.ix_)
def _open_mesh(*args: Any) -> Any:
    lines = [asarray(line) for line in args]
    static_assert(all([line.ndim == 1 for line in lines]), "ix_ takes 1-D arrays")
    lines = [np.flatnonzero(it) if it.dtype == np.bool_ else it for it in lines]
    return tuple([line[(None,) * n + (...,) + (None,) * (len(lines) - 1 - n)] for n, line in enumerate(lines)])


def _range_of(bounds: slice) -> Any:
    """Return the numbers that a slice stands for in `np.mgrid`, `np.ogrid` and `np.r_`."""
    start, step = 0 if bounds.start is None else bounds.start, 1 if bounds.step is None else bounds.step
    if isinstance(step, complex):
        return np.linspace(start, bounds.stop, int(abs(step)))
    return np.arange(start, bounds.stop, step)


@member(METHODS, "__getitem__", type(np.mgrid), type(np.ogrid))
def _grid(self: Any, key: Any) -> Any:
    if isinstance(key, slice):
        return _range_of(key)
    lines = [_range_of(bounds) for bounds in key]
    given = [abs(it) for bounds in key for it in (bounds.start, bounds.stop, bounds.step) if it is not None]
    dtype = np.result_type(0, *given)
    grids = _meshgrid(*[line.astype(dtype) for line in lines], sparse=self is np.ogrid, indexing="ij")
    return grids if self is np.ogrid else np.stack(grids)


@member(METHODS, "__getitem__", type(np.r_))
def _row(self: Any, key: Any) -> Any:
    parts = [_range_of(it) if isinstance(it, slice) else it for it in (key if isinstance(key, tuple) else (key,))]
    dtype = np.result_type(*[asarray(it) if isinstance(it, (tuple, list)) else it for it in parts])
    return np.concatenate([np.atleast_1d(it).astype(dtype) for it in parts])
