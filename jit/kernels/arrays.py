"""Shapes, strides and views, as the library's host code needs them."""

import itertools
import operator
from typing import Any

import bytewarp as bw

Array = Any
"""An array as a kernel sees it."""
Shape = tuple[int, ...]


def ceil_divide(count: int, size: int) -> int:
    return (count + size - 1) // size


def axis_index(shape: Shape, axis: Any) -> int:
    """Return the place in the shape of `x` of an axis that may count from the end."""
    try:
        return range(len(shape))[operator.index(axis)]
    except TypeError:
        raise ValueError(f"axis must be an integer, not {axis!r}") from None
    except IndexError:
        raise ValueError(f"x has shape {shape}, and so no axis {axis!r}") from None


def with_extent(shape: Shape, axis: int, extent: int) -> Shape:
    return (*shape[:axis], extent, *shape[axis + 1 :])


def broadcast_shapes(first: Shape, second: Shape) -> Shape:
    """Do as `np.broadcast_shapes` does, for extents that may be symbolic."""
    pairs = list(itertools.zip_longest(reversed(first), reversed(second), fillvalue=1))
    if any(one != 1 and other != 1 and one != other for one, other in pairs):
        raise ValueError(f"the shapes {first} and {second} do not broadcast")
    return tuple(other if one == 1 else one for one, other in reversed(pairs))


def view(array: bw.DeviceArray, shape: Shape, strides: Shape, offset: int = 0) -> bw.DeviceArray:
    """Do as `as_strided` does, in a tenth of the time, for a layout that is known to lie inside the array."""
    return bw.DeviceArray(array.memory, array.pointer + offset, shape, strides, array.dtype, array.readonly)


def narrow(array: bw.DeviceArray, axis: int, start: int, count: int, step: int = 1) -> bw.DeviceArray:
    """View `count` elements of one axis."""
    stride = array.strides[axis]
    shape, strides = with_extent(array.shape, axis, count), with_extent(array.strides, axis, stride * step)
    return view(array, shape, strides, start * stride)


def broadcast_to(array: bw.DeviceArray, shape: Shape) -> bw.DeviceArray:
    strides = [0 if extent == 1 else stride for extent, stride in zip(array.shape, array.strides, strict=True)]
    return view(array, shape, (0,) * (len(shape) - array.ndim) + tuple(strides))


def merge_axes(shape: Shape, *strides: Shape) -> list[Shape]:
    """Return a shape and each array's strides with the fewest axes, at least one, that visit the same elements."""
    axes: list[Shape] = []
    for extent, *steps in zip(shape, *strides, strict=True):
        if extent == 1:
            continue
        if axes and axes[-1][1:] == tuple(step * extent for step in steps):
            extent *= axes.pop()[0]
        axes.append((extent, *steps))
    return list(zip(*(axes or [(1,) + (0,) * len(strides)]), strict=True))
