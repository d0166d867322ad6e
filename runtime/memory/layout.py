"""Arithmetic on shapes and strides. Strides are in bytes, as in NumPy."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from bytewarp.errors import LaunchError

Shape = tuple[int, ...]
HostArray = np.ndarray[Any, np.dtype[Any]]


def as_shape(shape: int | Iterable[int]) -> Shape:
    try:
        extents = tuple(map(operator.index, shape)) if hasattr(shape, "__iter__") else (operator.index(shape),)
    except TypeError:
        raise LaunchError(f"a shape is an integer or a tuple of integers, not {shape!r}") from None
    if extents and min(extents) < 0:
        raise LaunchError(f"the shape {extents} has a negative extent")
    return extents


def as_dtype(dtype: Any) -> np.dtype[Any]:
    """Return the dtype, in the machine's byte order, that device memory holds for `dtype`."""
    try:
        result: np.dtype[Any] = np.dtype(dtype)
    except TypeError:
        raise LaunchError(f"{dtype!r} is not a NumPy dtype") from None
    if result.hasobject or not result.itemsize or result.subdtype:
        raise LaunchError(f"device memory cannot hold elements of dtype {result}")
    return result if result.isnative else result.newbyteorder("=")


@functools.lru_cache(maxsize=1024)
def dense_strides(shape: Shape, itemsize: int, order: str = "C") -> Shape:
    if order not in ("C", "F"):
        raise LaunchError(f"order must be 'C' or 'F', not {order!r}")
    step = -1 if order == "C" else 1
    strides = []
    for extent in shape[::step]:
        strides.append(itemsize)
        itemsize *= max(extent, 1)
    return tuple(strides[::step])


def same_strides(shape: Shape, first: Shape, second: Shape) -> bool:
    """Return whether two layouts put every element at the same offset."""
    return first == second or all(extent == 1 or a == b for extent, a, b in zip(shape, first, second, strict=True))


def is_dense(shape: Shape, strides: Shape, itemsize: int) -> bool:
    """Return whether the elements fill a range of bytes exactly once, with the axes in any order and direction."""
    for stride, extent in sorted(zip(map(abs, strides), shape, strict=True)):
        if extent != 1 and stride != itemsize:
            return False
        itemsize *= extent
    return True


def overlaps_itself(shape: Shape, strides: Shape, itemsize: int) -> bool:
    """Return False if each axis steps over all of the finer ones, as in any slice or transpose."""
    reach = itemsize
    for stride, extent in sorted(zip(map(abs, strides), shape, strict=True)):
        if extent > 1 and stride < reach:
            return 0 not in shape
        reach += stride * max(extent - 1, 0)
    return False


def byte_range(pointer: int, shape: Shape, strides: Shape, itemsize: int) -> tuple[int, int]:
    """Return the address of an array's lowest byte, and that just past its highest."""
    if 0 in shape:
        return pointer, pointer
    low, high = pointer, pointer + itemsize
    for extent, stride in zip(shape, strides, strict=True):
        if stride < 0:
            low += (extent - 1) * stride
        else:
            high += (extent - 1) * stride
    return low, high


def is_aligned(pointer: int, shape: Shape, strides: Shape, dtype: np.dtype[Any]) -> bool:
    """Return whether kernels can address the elements: each naturally aligned, and whole elements apart."""
    itemsize = dtype.itemsize
    alignment = dtype.alignment if dtype.names else min(itemsize & -itemsize, 16)
    return not pointer % alignment and not any(
        stride % itemsize for extent, stride in zip(shape, strides, strict=True) if extent > 1
    )


def broadcast_strides(shape: Shape, strides: Shape, target: Shape) -> Shape:
    """Return the strides with which an array of `shape` reads as one of the `target` shape."""
    extra = len(target) - len(shape)
    if extra < 0 or any(extent not in (1, wanted) for extent, wanted in zip(shape, target[extra:], strict=True)):
        raise LaunchError(f"cannot copy an array of shape {shape} into one of shape {target}")
    return (0,) * extra + tuple(0 if extent == 1 else stride for extent, stride in zip(shape, strides, strict=True))


def select(shape: Shape, strides: Shape, index: Any) -> tuple[int, Shape, Shape]:
    """Apply NumPy's basic indexing, and return the view's byte offset, shape and strides."""
    items = list(index) if isinstance(index, tuple) else [index]
    ellipses = [position for position, item in enumerate(items) if item is ...]
    unindexed = len(shape) - sum(item is not None and item is not ... for item in items)
    if len(ellipses) > 1:
        raise IndexError("an index can have only one ellipsis")
    if unindexed < 0:
        raise IndexError(f"too many indices for an array of shape {shape}")
    rest = ellipses[0] if ellipses else len(items)
    items[rest : rest + 1] = [slice(None)] * unindexed
    offset = 0
    axes: list[tuple[int, int]] = []
    remaining = enumerate(zip(shape, strides, strict=True))
    for item in items:
        if item is None:
            axes.append((1, 0))
            continue
        axis, (extent, stride) = next(remaining)
        if isinstance(item, slice):
            chosen = range(extent)[item]
            offset += chosen.start * stride if chosen else 0
            axes.append((len(chosen), stride * chosen.step if len(chosen) > 1 else stride))
        elif isinstance(item, int | np.integer) and not isinstance(item, bool):
            if not -extent <= item < extent:
                raise IndexError(f"index {item} is out of bounds for axis {axis} with size {extent}")
            offset += int(item) % extent * stride
        else:
            raise IndexError(f"a DeviceArray is indexed by integers, slices, ... and None, not {type(item).__name__}")
    return offset, tuple(extent for extent, _ in axes), tuple(stride for _, stride in axes)


@functools.lru_cache(maxsize=1024)
def locate(
    offset: int, view: tuple[Shape, Shape], whole: tuple[Shape, Shape]
) -> tuple[Shape, tuple[Shape, ...]] | None:
    """Undo `select`, given the shapes and strides of a view and of a dense array with no negative stride.

    Return the index of the view's first element, and how each of its axes moves that index. A view that runs on from
    one of the array's axes into another gives None.
    """
    axes = sorted((axis for axis, extent in enumerate(whole[0]) if extent > 1), key=lambda axis: -whole[1][axis])

    def index(distance: int) -> Shape:
        """The last item is the bytes that are left over."""
        steps, rest = [0] * len(whole[0]), abs(distance)
        for axis in axes:
            steps[axis], rest = divmod(rest, whole[1][axis])
        return tuple(-step if distance < 0 else step for step in (*steps, rest))

    start, moves = index(offset), [index(stride * (extent > 1)) for extent, stride in zip(*view, strict=True)]
    for first, extent, *steps in zip(start, (*whole[0], 1), *moves, strict=True):
        low, high = byte_range(first, view[0], tuple(steps), 1)
        if low < 0 or high > extent:
            return None
    return start[:-1], tuple(move[:-1] for move in moves)


class _Bytes:
    """Memory described to NumPy."""

    def __init__(self, interface: dict[str, Any], owner: object) -> None:
        self.__array_interface__ = interface
        self._owner = owner


def host_view(
    pointer: int, shape: Shape, strides: Shape, dtype: np.dtype[Any], owner: object, readonly: bool = False
) -> HostArray:
    """Return a NumPy array over the memory at `pointer`, which `owner` keeps valid."""
    if 0 in shape:
        return np.empty(shape, dtype)
    opaque = f"|V{dtype.itemsize}"
    # `descr` is optional, but NumPy 2.1 crashes on an opaque type without it.
    interface = {"version": 3, "shape": shape, "strides": strides, "typestr": opaque, "descr": [("", opaque)]}
    return np.asarray(_Bytes({**interface, "data": (pointer, readonly)}, owner)).view(dtype)


@functools.lru_cache(maxsize=4096)
def may_overlap(distance: int, first: tuple[Shape, Shape, int], second: tuple[Shape, Shape, int], effort: Any) -> bool:
    """Return whether two layouts, of which the first starts `distance` bytes later, may share a byte.

    Each is a shape, strides and an item size. Past `effort` steps of its search, NumPy assumes that they do.
    """
    one, other = (
        host_view((1 << 46) + offset, shape, strides, np.dtype(f"V{itemsize}"), None)
        for offset, (shape, strides, itemsize) in ((distance, first), (0, second))
    )
    return bool(np.may_share_memory(one, other, effort))


def address_of(array: HostArray) -> int:
    pointer: int = array.ctypes.data
    return pointer
