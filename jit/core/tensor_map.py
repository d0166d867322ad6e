"""Tensor maps: the host's description of an array and of the boxes that TMA copies from or to it."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from bytewarp.core.arguments.annotations import Const
from bytewarp.core.arguments.facts import Strided
from bytewarp.errors import LaunchError
from bytewarp.lowering.intrinsics.tensor import tiles, tma
from bytewarp.runtime import Adapter, Device, DeviceArray, adapter_for, get_device, read_array
from bytewarp.runtime.launch import tensor_map as encoding
from bytewarp.tracer import types

Shape = tuple[int, ...]

_MAX_AXES = 5
_MAX_SIDE = 256
_L2_LINE = 256


def _refuse(rule: str) -> LaunchError:
    return LaunchError(f"cannot make a tensor map: {rule}")


class Tiling(NamedTuple):
    """The part of a box that one instruction copies, and the bytes over which its rows are permuted, or 0."""

    panel: Shape
    swizzle: int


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
    _check_address(address)
    return tma.encode_for_cpu(address, shape, _checked_strides(shape, strides, dtype), Descriptor.blob_size)


def encoder_arguments(
    tiling: Tiling, address: int, shape: Shape, strides: Shape, dtype: np.dtype[Any], device: Device
) -> list[int | encoding.Vector]:
    """Check an array on a GPU, and return what the driver encodes. Plans trace this on symbolic integers."""
    _check_address(address)
    strides = _checked_strides(shape, strides, dtype)
    return encoding.encoder_arguments(
        device, address, dtype, shape, strides, tiling.panel, swizzle=tiling.swizzle, l2_promotion=_L2_LINE
    )


def _check_address(address: int) -> None:
    if address % tiles.CHUNK:
        raise _refuse(f"the array must start at a multiple of {tiles.CHUNK} bytes, and is {address % tiles.CHUNK} off")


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
def _interned(box: Shape) -> Shape:
    """Return equal boxes as one object, which a plan recognises at once."""
    return box


@functools.lru_cache(maxsize=256)
def tiling_of(box: Shape, dtype: np.dtype[Any], swizzle: int | None) -> Tiling:
    """Check a box, and return how it is copied."""
    if types.from_dtype(dtype) in (None, types.BOOL):
        raise _refuse(f"the array must hold real numbers in the machine's byte order, not {dtype}")
    row, unit = box[-1] * dtype.itemsize, swizzle or tiles.CHUNK
    if row <= 0 or row % unit:
        raise _refuse(f"a row of the box must be a multiple of {unit} bytes with swizzle={swizzle}, and takes {row}")
    panel = (*box[:-1], swizzle // dtype.itemsize) if swizzle else box
    if not all(0 < side <= _MAX_SIDE for side in panel):
        raise _refuse(f"the sides of the box must be from 1 to {_MAX_SIDE}, not {box}")
    planes = [side for side in box[:-1] if side > 1]
    if swizzle and (not planes or planes[-1] % tiles.ATOM_ROWS):
        raise _refuse(f"a swizzled box must have a multiple of {tiles.ATOM_ROWS} rows, and is {box}")
    if panel != box and math.prod(planes[:-1]) > 1:
        raise _refuse(f"a box with rows wider than its swizzle must be flat, with two sides above 1, and is {box}")
    return Tiling(panel, swizzle if swizzle and swizzle > tiles.CHUNK else 0)


@functools.lru_cache(maxsize=1024)
def _check_layout(adapter: Adapter | None, key: Any, box: Shape, swizzle: int | None) -> tuple[Any, ...]:
    """Return the shape, dtype, box and tiling of a map. `key` is the adapter's, or the dtype, shape and strides."""
    try:
        dtype, shape, strides = adapter.describe(*key)[:3] if adapter else key
    except BufferError as error:
        raise _refuse(f"the array cannot be used: {error}") from None
    if not 1 <= len(shape) <= _MAX_AXES or len(box) != len(shape):
        raise _refuse(f"the array must have 1 to {_MAX_AXES} axes and the box as many, not {len(shape)} and {len(box)}")
    tiling = tiling_of(box, dtype, swizzle)
    _checked_strides(shape, strides, dtype)
    return shape, dtype, _interned(box), tiling


def _identify(array: Any) -> tuple[int, Adapter | None, Any]:
    """Return an array's address, and the first two arguments of `_check_layout`."""
    adapter = adapter_for(cls := type(array))
    if adapter is not None and adapter.is_plain(cls):
        try:
            address, key = adapter.identify(array)
            return address, adapter, key
        except (BufferError, RuntimeError):
            pass  # `read_array` words the error.
    view = array if cls is DeviceArray else read_array(array, "a tensor map's array")
    address, shape, strides, dtype = Strided.of(view)
    return address, None, (dtype, shape, strides)


class TensorMap:
    """An array of 1 to 5 axes, as a kernel argument that `tma.load` and `tma.store` copy boxes of.

    `box` is the shape of one copy, in the array's own order of axes. `swizzle` is that of the tiles at the other end.
    A kernel can read `shape`, and the constants `box`, `dtype` and `swizzle`.
    """

    box: Const[Shape]
    swizzle: Const[int | None]

    def __init__(self, array: Any, box: int | Iterable[int], swizzle: int | None = None) -> None:
        address, adapter, key = _identify(array)
        try:
            sides = tuple(map(operator.index, box if isinstance(box, (tuple, Iterable)) else (box,)))
        except TypeError:
            raise _refuse(f"the box must be integers, not {box!r}") from None
        if not (swizzle is None or isinstance(swizzle, int)) or swizzle not in tiles.SWIZZLES:
            raise _refuse(f"the swizzle must be one of {tiles.SWIZZLES}, not {swizzle!r}")
        self.shape, self.dtype, self.box, tiling = _check_layout(adapter, key, sides, swizzle)
        _check_address(address)
        self.swizzle, self.descriptor = swizzle, Descriptor(array, tiling)

    def __repr__(self) -> str:
        return f"TensorMap(shape={self.shape}, dtype={self.dtype}, box={self.box}, swizzle={self.swizzle})"
