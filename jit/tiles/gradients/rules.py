"""The derivatives of the operations on whole tiles, in device Python. `g` is the gradient of the result."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from bytewarp.lowering.intrinsics.collectives.barriers import sync_all, sync_threads
from bytewarp.lowering.intrinsics.memory import atomic
from bytewarp.tiles import functions as tiles
from bytewarp.tiles.handles import Shape
from bytewarp.tracer import types
from bytewarp.tracer.context import Context
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.library.compile_time import unroll
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.values.abstract import Abstract, Array, Scalar

_HALF_EXPONENT = 15
"""A float16 holds numbers below 2 to this power."""


def same(value: Any) -> Any:
    return value


def all_threads(condition: Any) -> Any:
    return sync_all(condition)


def values(tile: Any, shape: Shape) -> Any:
    whole: Any = np.broadcast_to(tile, shape)
    return whole.values


def from_values(*arguments: Any) -> Any:
    return tiles.from_values(arguments[:-1], arguments[-1])


# A number that the block agrees on has a copy in each thread, and its gradient is the sum of the copies'.


def to_copies(g: Any, threads: int) -> Any:
    """Each copy gets the same part, so that the threads agree on those too."""
    return g.sum() / threads


def from_copies(g: Any, threads: int, are_equal: bool) -> Any:
    return g * threads if are_equal else tiles.from_values((g,), threads).sum()


# Broadcasting, and reductions.


def of_broadcast(g: Any, axes: Shape) -> Any:
    return g.sum(axes, keepdims=True)


def of_extreme(g: Any, x: Any, result: Any, axes: Shape) -> Any:
    """Elements that tie share the gradient."""
    is_chosen = (x == result) | ((x != x) & (result != result))
    return np.where(is_chosen, g / is_chosen.astype(g.dtype).sum(axes, keepdims=True), 0)


def of_prod(g: Any, x: Any, axes: Shape) -> Any:
    """Each element's slope is the product of the others, also where it is zero."""
    is_zero = x == 0
    factors, zeros = np.where(is_zero, 1, x), is_zero.astype(np.int32)
    others = factors.prod(axes, keepdims=True) / factors
    return np.where((zeros.sum(axes, keepdims=True) == zeros) & (g != 0), g * others, 0)


def _along(axis: int, bounds: slice) -> tuple[slice, ...]:
    return (slice(None),) * axis + (bounds,)


def of_cumsum(g: Any, axis: int) -> Any:
    backwards = _along(axis, slice(None, None, -1))
    return g[backwards].cumsum(axis)[backwards]


def _shifted(tile: Any, axis: int, distance: int, fill: int) -> Any:
    """Return the elements `distance` further on along an axis."""
    places, last = _positions(tile.shape, axis) + distance, tile.shape[axis] - 1
    places = places.reshape((1,) * axis + places.shape)
    return np.where((places >= 0) & (places <= last), np.take_along_axis(tile, places.clip(0, last), axis), fill)


def of_cumprod(g: Any, x: Any, axis: int) -> Any:
    """Solve `later[i] = g[i] + x[i + 1] * later[i + 1]` by doubling, which divides by no element."""
    later, factors = g, _shifted(x, axis, 1, 0)
    for power in unroll((x.shape[axis] - 1).bit_length()):
        further = _shifted(later, axis, 1 << power, 0)
        later, factors = (
            later + np.where(further != 0, factors * further, 0),
            factors * _shifted(factors, axis, 1 << power, 0),
        )
    return np.where(later != 0, later * _shifted(x, axis, -1, 1).cumprod(axis), 0)


# Products. Those of narrow floats stay on the tensor cores.


def half_scale(g: Any) -> Any:
    """Return the power of two that moves a gradient to the top of float16's range, so that it does not underflow."""
    return math.ldexp(np.float32(1), min(_HALF_EXPONENT - math.frexp(abs(g).max())[1], 100))


def times(tile: Any, scale: Any) -> Any:
    return tile * scale


def over(tile: Any, scale: Any) -> Any:
    return tile * (1 / scale)


def of_left(g: Any, right: Any) -> Any:
    return g @ right.T


def of_right(g: Any, left: Any) -> Any:
    return left.T @ g


# Gathers, and memory.


@Primitive
def _array_at(context: Context, pointer: Scalar, offset: Abstract, shape: Abstract, dtype: Abstract) -> Array:
    start = context.compute(ops.OFFSET, pointer.ssa, context.index(offset), scale=1)
    return Array.contiguous(start, context.static(shape, "a shape"), context.dtype(dtype))


def of_reshape(g: Any, shape: Shape) -> Any:
    return g.reshape(shape)


def of_part(g: Any, axis: int, start: int, stop: int) -> Any:
    """Return the gradient of one of the tiles that were concatenated."""
    return g[_along(axis, slice(start, stop))]


def of_slice(g: Any, corner: Shape, shape: Shape) -> Any:
    """Surround a box of elements with zeros."""
    for axis in unroll(len(shape)):
        before, after = corner[axis], shape[axis] - corner[axis] - g.shape[axis]
        if before:
            g = np.concatenate((tiles.zeros(g.shape[:axis] + (before,) + g.shape[axis + 1 :], g.dtype), g), axis)
        if after:
            g = np.concatenate((g, tiles.zeros(g.shape[:axis] + (after,) + g.shape[axis + 1 :], g.dtype)), axis)
    return g


def of_gather(buffer: Any, g: Any, places: Any, shape: Shape) -> Any:
    """Add up the elements at their places, in shared memory."""
    cells = _array_at(buffer, 0, (math.prod(shape),), g.dtype)
    terms, positions = g.values, places.values
    sync_threads()
    tiles.store(cells, tiles.zeros(len(cells), g.dtype))
    sync_threads()
    for term, position in zip(terms, positions, strict=True):
        if term != 0:
            atomic.add(cells, position, term, scope="block")
    sync_threads()
    return tiles.load(_array_at(buffer, 0, shape, g.dtype), shape)


def _positions(shape: Shape, axis: int) -> Any:
    return tiles.arange(shape[axis]).reshape(shape[axis : axis + 1] + (1,) * (len(shape) - 1 - axis))


def _is_in_view(shape: Shape, extents: Any) -> Any:
    inside = tiles.full(shape, True)
    for axis in unroll(len(shape)):
        inside = inside & (_positions(shape, axis) < extents[axis])
    return inside


def of_fill(g: Any, *extents: Any) -> Any:
    return np.where(_is_in_view(g.shape, extents), 0, g)


def take_atomically(pointer: Any, *arguments: Any) -> Any:
    """Load a view and zero it. Of several blocks that have stored one value there, one gets its gradient."""
    *view, shape, element = arguments
    dtype, offsets = _dtype_of(element), tiles.zeros(shape, np.int64)
    for axis in unroll(len(shape)):
        offsets = offsets + _positions(shape, axis) * view[len(shape) + axis]
    pairs = zip(offsets.values, _is_in_view(shape, view).values, strict=True)
    sync_threads()
    taken = [
        atomic.exchange(_array_at(pointer, at, (1,), dtype), 0, 0) if inside else dtype.type(0) for at, inside in pairs
    ]
    sync_threads()
    return tiles.from_values(taken, shape)


@Primitive
def _dtype_of(context: Context, name: Abstract) -> Any:
    return types.named(context.static(name, "a type")).dtype
