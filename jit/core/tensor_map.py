"""Tensor maps: the host's description of an array and of the boxes that TMA copies from or to it."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from bytewarp import runtime
from bytewarp.core.arguments.annotations import Const
from bytewarp.errors import LaunchError
from bytewarp.lowering.intrinsics.tensor import tiles, tma
from bytewarp.tracer import types

Shape = tuple[int, ...]

_MOST_AXES = 5
_LONGEST_SIDE = 256
_L2_LINE = 256


def _refuse(rule: str) -> LaunchError:
    return LaunchError(f"cannot make a tensor map: {rule}")


class _Descriptor:
    """The 128 bytes that the hardware reads. They are made at launch, when the array's address is known."""

    blob_size, blob_alignment = 128, 64

    def __init__(self, array: Any, device: runtime.Device | None, panel: Shape, swizzle: int) -> None:
        self.array, self._device, self._panel, self._swizzle = array, device, panel, swizzle

    def __kernel_blob__(self, address: int, shape: Shape, strides: Shape, dtype: np.dtype[Any], target: str) -> bytes:
        device = None if target == "cpu" else self._device or runtime.current_device()
        return _encode(device, address, tuple(shape), tuple(strides), dtype, self._panel, self._swizzle)


@functools.lru_cache(maxsize=1024)
def _encode(
    device: Any, address: int, shape: Shape, strides: Shape, dtype: np.dtype[Any], panel: Shape, swizzle: int
) -> bytes:
    strides = _checked_strides(shape, strides, dtype)
    _check_address(address)
    if device is None:
        return tma.encode_for_cpu(address, shape, strides, _Descriptor.blob_size)
    return runtime.encode_tensor_map(
        device, address, dtype, shape, strides, panel, swizzle=swizzle, l2_promotion=_L2_LINE
    )


def _check_address(address: int) -> None:
    if address % tiles.CHUNK:
        raise _refuse(f"the array must start at a multiple of {tiles.CHUNK} bytes, and is {address % tiles.CHUNK} off")


@functools.lru_cache(maxsize=1024)
def _checked_strides(shape: Shape, strides: Shape, dtype: np.dtype[Any]) -> Shape:
    """Return the strides, with an acceptable one for each axis that has a single element."""
    if not all(0 < extent < 2**31 for extent in shape):
        raise _refuse(f"the array's extents must be from 1 to 2**31 - 1, not {shape}")
    if shape[-1] > 1 and strides[-1] != dtype.itemsize:
        raise _refuse(f"the array's last axis must be contiguous, and its stride is {strides[-1]} bytes")
    outer = [stride if extent > 1 else tiles.CHUNK for extent, stride in zip(shape[:-1], strides, strict=False)]
    if not all(stride % tiles.CHUNK == 0 and 0 <= stride < 2**40 for stride in outer):
        raise _refuse(
            f"all strides but the last must be multiples of {tiles.CHUNK} bytes and not negative, and they are "
            f"{strides[:-1]}; pad the rows"
        )
    return (*outer, dtype.itemsize)


@functools.lru_cache(maxsize=256)
def _boxes(box: Shape, rank: int, dtype: np.dtype[Any], swizzle: int | None) -> tuple[Shape, Shape]:
    """Return the box, as one object that launches recognise at once, and the part that one instruction copies."""
    if types.from_dtype(dtype) in (None, types.BOOL):
        raise _refuse(f"the array must hold real numbers in the machine's byte order, not {dtype}")
    if not 1 <= rank <= _MOST_AXES or len(box) != rank:
        raise _refuse(f"the array must have 1 to {_MOST_AXES} axes and the box as many, not {rank} and {len(box)}")
    row, unit = box[-1] * dtype.itemsize, swizzle or tiles.CHUNK
    if row <= 0 or row % unit:
        raise _refuse(f"a row of the box must be a multiple of {unit} bytes with swizzle={swizzle}, and takes {row}")
    panel = (*box[:-1], swizzle // dtype.itemsize) if swizzle else box
    if not all(0 < side <= _LONGEST_SIDE for side in panel):
        raise _refuse(f"the sides of the box must be from 1 to {_LONGEST_SIDE}, not {box}")
    planes = [side for side in box[:-1] if side > 1]
    if swizzle and (not planes or planes[-1] % tiles.ATOM_ROWS):
        raise _refuse(f"a swizzled box must have a multiple of {tiles.ATOM_ROWS} rows, and is {box}")
    if panel != box and math.prod(planes[:-1]) > 1:
        raise _refuse(f"a box with rows wider than its swizzle must be flat, with two sides above 1, and is {box}")
    return box, panel


class TensorMap:
    """An array of 1 to 5 axes, as a kernel argument that `tma.load` and `tma.store` copy boxes of.

    `box` is the shape of one copy, in the array's own order of axes. `swizzle` is that of the tiles at the other end.
    A kernel can read `shape`, and the constants `box`, `dtype` and `swizzle`.
    """

    box: Const[Shape]
    swizzle: Const[int | None]

    def __init__(self, array: Any, box: int | Iterable[int], swizzle: int | None = None) -> None:
        view = runtime.read_array(array, "a tensor map's array")
        try:
            self.box = tuple(map(operator.index, box if isinstance(box, (tuple, Iterable)) else (box,)))
        except TypeError:
            raise _refuse(f"the box must be integers, not {box!r}") from None
        if not isinstance(swizzle, int | None) or swizzle not in tiles.SWIZZLES:
            raise _refuse(f"the swizzle must be one of {tiles.SWIZZLES}, not {swizzle!r}")
        self.shape, self.dtype, self.swizzle = view.shape, view.dtype, swizzle
        self.box, panel = _boxes(self.box, view.ndim, view.dtype, swizzle)
        _checked_strides(view.shape, view.strides, view.dtype)
        on_host = isinstance(view, np.ndarray)
        _check_address(view.__array_interface__["data"][0] if isinstance(view, np.ndarray) else view.pointer)
        permuting = swizzle if swizzle and swizzle > tiles.CHUNK else 0
        self.descriptor = _Descriptor(array, None if on_host else view.device, panel, permuting)  # type: ignore[arg-type]

    def __repr__(self) -> str:
        return f"TensorMap(shape={self.shape}, dtype={self.dtype}, box={self.box}, swizzle={self.swizzle})"
