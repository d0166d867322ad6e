"""The descriptor of a tensor map: the rules for its array and box, and its encoding on each target.

Every launch imports this module, so it imports the intrinsics only when a tensor map is used.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from bytewarp.core.arguments.facts import Strided
from bytewarp.errors import LaunchError
from bytewarp.runtime import Device, get_device
from bytewarp.runtime.launch import tensor_map as encoding
from bytewarp.tracer import types

Shape = tuple[int, ...]

_MAX_AXES = 5
_MAX_SIDE = 256
_L2_LINE = 128
"""The L2 promotion. With 256, GEMMs that are bound by their loads lose up to a tenth."""


def refuse(rule: str) -> LaunchError:
    """Return the error for a tensor map that breaks a rule."""
    return LaunchError(f"cannot make a tensor map: {rule}")


class Tiling(NamedTuple):
    """A box, the part of it that one instruction copies, and the bytes over which its rows are permuted, or 0."""

    box: Shape
    panel: Shape
    swizzle: int
    axes: Shape | None = None
    """If not None, the box is one of `array.transpose(axes)`."""

    def arranged(self, shape: Shape, strides: Shape) -> tuple[Shape, Shape]:
        """Return an array's shape and strides in the box's order of axes."""
        axes = self.axes or range(len(shape))
        return tuple(shape[axis] for axis in axes), tuple(strides[axis] for axis in axes)


class Descriptor:
    """The 128 bytes that the hardware reads. They are made at launch, when the array's address is known."""

    __slots__ = ("array", "tiling")
    blob_size, blob_alignment = 128, 64

    def __init__(self, array: Any, tiling: Tiling) -> None:
        self.array, self.tiling = array, tiling

    def __kernel_blob__(self, address: int, shape: Shape, strides: Shape, dtype: np.dtype[Any], target: str) -> bytes:
        return encode(self.tiling, address, shape, strides, dtype, get_device(target))


@functools.lru_cache(maxsize=1024)
def encode(tiling: Tiling, address: int, shape: Shape, strides: Shape, dtype: np.dtype[Any], device: Device) -> bytes:
    """Return the descriptor of an array on a device."""
    if device.target != "cpu":
        return encoding.run_encoder(device, encoder_arguments(tiling, address, shape, strides, dtype, device))
    from bytewarp.lowering.intrinsics.tensor import tma

    shape, strides = tiling.arranged(shape, strides)
    strides = _checked_strides(address, shape, strides, dtype)
    return tma.encode_for_cpu(address, shape, strides, Descriptor.blob_size, tiling.panel, tiling.swizzle)


def encoder_arguments(
    tiling: Tiling, address: int, shape: Shape, strides: Shape, dtype: np.dtype[Any], device: Device
) -> list[int | encoding.Vector]:
    """Check an array on a GPU, and return what the driver encodes. Plans trace this on symbolic integers."""
    shape, strides = tiling.arranged(shape, strides)
    strides = _checked_strides(address, shape, strides, dtype)
    return encoding.encoder_arguments(
        device, address, dtype, shape, strides, tiling.panel, swizzle=tiling.swizzle, l2_promotion=_L2_LINE
    )


def _checked_strides(address: int, shape: Shape, strides: Shape, dtype: np.dtype[Any]) -> Shape:
    """Return the strides, with an acceptable one for each axis that has a single element."""
    from bytewarp.lowering.intrinsics.tensor import tiles

    if address % tiles.CHUNK:
        raise refuse(f"the array must start at a multiple of {tiles.CHUNK} bytes, and is {address % tiles.CHUNK} off")
    if not all(0 < extent < 2**31 for extent in shape):
        raise refuse(f"the array's extents must be from 1 to 2**31 - 1, not {shape}")
    if shape[-1] > 1 and strides[-1] != dtype.itemsize:
        raise refuse(f"the array's last axis must be contiguous, and its stride is {strides[-1]} bytes")
    outer = [stride if extent > 1 else tiles.CHUNK for extent, stride in zip(shape[:-1], strides, strict=False)]
    if not all(stride % tiles.CHUNK == 0 and 0 <= stride < 2**40 for stride in outer):
        raise refuse(
            f"all strides but the last must be multiples of {tiles.CHUNK} bytes and not negative, and they are "
            f"{strides[:-1]}; pad the rows"
        )
    return (*outer, dtype.itemsize)


@functools.lru_cache(maxsize=256)
def tiling_of(box: Shape, dtype: np.dtype[Any], swizzle: int | None, axes: Shape | None = None) -> Tiling:
    """Check a box, and return how it is copied."""
    from bytewarp.lowering.intrinsics.tensor import tiles

    if types.from_dtype(dtype) in (None, types.BOOL):
        raise refuse(f"the array must hold real numbers in the machine's byte order, not {dtype}")
    row, unit = box[-1] * dtype.itemsize, swizzle or tiles.CHUNK
    if row <= 0 or row % unit:
        raise refuse(f"a row of the box must be a multiple of {unit} bytes with swizzle={swizzle}, and takes {row}")
    panel = (*box[:-1], swizzle // dtype.itemsize) if swizzle else box
    if not all(0 < side <= _MAX_SIDE for side in panel):
        raise refuse(f"the sides of the box must be from 1 to {_MAX_SIDE}, not {box}")
    planes = [side for side in box[:-1] if side > 1]
    if swizzle and (not planes or planes[-1] % tiles.ATOM_ROWS):
        raise refuse(f"a swizzled box must have a multiple of {tiles.ATOM_ROWS} rows, and is {box}")
    if panel != box and math.prod(planes[:-1]) > 1:
        raise refuse(f"a box with rows wider than its swizzle must be flat, with two sides above 1, and is {box}")
    return Tiling(box, panel, swizzle if swizzle and swizzle > tiles.CHUNK else 0, axes)


def check_map(array: Strided, box: Shape, swizzle: int | None) -> Tiling:
    """Refuse an array or a box that TMA cannot use. Plans trace this on symbolic integers."""
    if not 1 <= (rank := len(array.shape)) <= _MAX_AXES or len(box) != rank:
        raise refuse(f"the array must have 1 to {_MAX_AXES} axes and the box as many, not {rank} and {len(box)}")
    tiling = tiling_of(box, array.dtype, swizzle)
    _checked_strides(*array)
    return tiling
