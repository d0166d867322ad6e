"""Turns operands of any rank, under NumPy's rules for `matmul`, into batches of matrices that the kernels take."""

import functools
import itertools
import operator
from collections.abc import Iterator
from typing import NamedTuple

from bytewarp.kernels.arrays import Shape, broadcast_shapes, merge_axes


class Layout(NamedTuple):
    """A shape, and strides in bytes."""

    shape: Shape
    strides: Shape

    def with_axis(self, axis: int) -> "Layout":
        """Insert an axis of one element."""
        return Layout((*self.shape[:axis], 1, *self.shape[axis:]), (*self.strides[:axis], 0, *self.strides[axis:]))

    def batch_strides(self, rank: int) -> Shape:
        """Return the strides of all axes but the last two, broadcast to `rank` axes."""
        own = [stride if extent > 1 else 0 for extent, stride in zip(self.shape[:-2], self.strides, strict=False)]
        return (0,) * (rank - len(own)) + tuple(own)

    def transposed(self) -> "Layout":
        return Layout(*((batch, columns, rows) for batch, rows, columns in self))


class Batches(NamedTuple):
    """A product as three-axis views: (batch, M, K) times (batch, K, N) into (batch, M, N), at a series of offsets."""

    a: Layout
    b: Layout
    out: Layout
    outer: tuple[Shape, ...]
    """The extent and the three strides of each batch axis that the views could not take in."""
    rows: int | None
    """If the matrices of `a` are stacked into a tall one, the rows of each."""
    swapped: bool
    """The views are those of the transposed product, in which `b` comes first."""

    def offsets(self) -> Iterator[list[int]]:
        """Yield the bytes by which to shift the three views for each launch."""
        for index in itertools.product(*(range(axis[0]) for axis in self.outer)):
            yield [sum(map(operator.mul, index, (axis[view] for axis in self.outer))) for view in (1, 2, 3)]


@functools.lru_cache(maxsize=1024)
def result_shape(a: Shape, b: Shape) -> Shape:
    """Return the shape of a product. Raises ValueError, with the cause, if there is none."""
    if not a or not b:
        raise ValueError(f"an operand needs at least one axis, but the shapes are {a} and {b}")
    columns, rows = a[-1], b[max(len(b) - 2, 0)]
    if columns != rows:
        raise ValueError(f"`a` of shape {a} has {columns} columns, but `b` of shape {b} has {rows} rows")
    try:
        batch = broadcast_shapes(a[:-2], b[:-2])
    except ValueError:
        raise ValueError(f"the batch axes of `a` of shape {a} and `b` of shape {b} do not broadcast") from None
    return (*batch, *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


def _tidy(layout: Layout, batches: int, batch_stride: int, itemsize: int) -> Layout:
    """Return three axes in which those of one element have fixed strides, so that equal layouts compile once."""
    (rows, columns), (row_stride, column_stride) = layout.shape[-2:], layout.strides[-2:]
    strides = batch_stride if batches > 1 else 0, row_stride if rows > 1 else 0, column_stride
    return Layout((batches, rows, columns), strides if columns > 1 else (*strides[:2], itemsize))


@functools.lru_cache(maxsize=1024)
def as_batches(
    a_given: tuple[Shape, Shape], b_given: tuple[Shape, Shape], out_given: tuple[Shape, Shape], sizes: tuple[int, int]
) -> Batches:
    """Plan a product that is not empty. `sizes` are the bytes in an operand's element and in the result's."""
    a, b, out = Layout(*a_given), Layout(*b_given), Layout(*out_given)
    if len(b.shape) == 1:
        b, out = b.with_axis(1), out.with_axis(len(out.shape))
    if len(a.shape) == 1:
        a, out = a.with_axis(0), out.with_axis(len(out.shape) - 1)

    merged = merge_axes(out.shape[:-2], *(view.batch_strides(len(out.shape) - 2) for view in (a, b, out)))
    *outer, (batches, a_stride, b_stride, out_stride) = sorted(zip(*merged, strict=True))

    # Stacking a batch that shares `b` fills more of each tile, and reads `b` less often.
    rows = out.shape[-2]
    a_step, out_step = (a_stride, out_stride) if rows == 1 else (a.strides[-2], out.strides[-2])
    stacked = batches > 1 and b_stride == 0 and (a_stride, out_stride) == (rows * a_step, rows * out_step)
    if stacked:
        a = Layout((batches * rows, a.shape[-1]), (a_step, a.strides[-1]))
        out = Layout((batches * rows, out.shape[-1]), (out_step, out.strides[-1]))
        batches = 1

    a, b = _tidy(a, batches, a_stride, sizes[0]), _tidy(b, batches, b_stride, sizes[0])
    out = _tidy(out, batches, out_stride, sizes[1])
    # The kernels write along rows.
    swapped = min(out.shape[1:]) > 1 and abs(out.strides[1]) < abs(out.strides[2])
    if swapped:
        a, b, out = b.transposed(), a.transposed(), out.transposed()
        outer = [(extent, b_step, a_step, out_step) for extent, a_step, b_step, out_step in outer]
    return Batches(a, b, out, tuple(outer), rows if stacked else None, swapped)
