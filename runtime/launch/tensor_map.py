"""Encoding the descriptor through which Hopper's tensor memory accelerator copies tiles of an array."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bytewarp.errors import LaunchError
from bytewarp.runtime.devices import driver
from bytewarp.runtime.devices.device import Device
from bytewarp.runtime.devices.gpu import Gpu

ENCODER = "cuTensorMapEncodeTiled"
_BYTES = 128
# The driver's enumerations, in its order.
_TYPES = ("uint8", "uint16", "uint32", "int32", "uint64", "int64", "float16", "float32", "float64", "bfloat16")
_SWIZZLES = (0, 32, 64, 128)
_PROMOTIONS = (0, 64, 128, 256)
_VECTORS: dict[int, Any] = {4: ctypes.c_uint32 * 5, 8: ctypes.c_uint64 * 5}


class Vector(NamedTuple):
    """An argument of the driver that is a C array of unsigned integers."""

    items: Sequence[int]
    item_size: int


def encoder_arguments(
    device: Device,
    pointer: int,
    dtype: np.dtype[Any],
    shape: Sequence[int],
    strides: Sequence[int],
    box: Sequence[int],
    *,
    swizzle: int = 0,
    l2_promotion: int = 128,
    fill_nan: bool = False,
) -> list[int | Vector]:
    """Check a tensor map for tiles of shape `box`, and return the arguments of the encoder that follow its result.

    Axes are in NumPy's order, and strides in bytes. The array's own numbers pass unchecked, and may be symbolic.
    """
    if not isinstance(device, Gpu) or device.compute_capability < (9, 0):
        raise LaunchError(f"tensor maps need sm_90, and {device} is {device.arch}")
    rank, itemsize = len(shape), dtype.itemsize
    if not 1 <= rank <= 5 or not rank == len(strides) == len(box):
        raise LaunchError(f"a tensor map has 1 to 5 axes, and its box as many: the shape is {shape}, the box {box}")
    name = dtype.name if dtype.name in _TYPES else f"uint{8 * itemsize}"
    row = box[-1] * itemsize
    rules = (
        (name in _TYPES, f"its elements must have 1, 2, 4 or 8 bytes, not {itemsize}"),
        (all(1 <= extent <= 256 for extent in box), f"the box's extents must be from 1 to 256, not {box}"),
        (row % 16 == 0, f"a row of the box must be a multiple of 16 bytes, not {row}"),
        (swizzle in _SWIZZLES, f"the swizzle must be one of {_SWIZZLES}, not {swizzle}"),
        (not swizzle or row <= swizzle, f"a row of the box, {row} bytes, must fit in the {swizzle}-byte swizzle"),
        (l2_promotion in _PROMOTIONS, f"the L2 promotion must be one of {_PROMOTIONS}, not {l2_promotion}"),
        (not fill_nan or "float" in name, f"it cannot fill {dtype} with NaN"),
    )
    for holds, rule in rules:
        if not holds:
            raise LaunchError(f"cannot make a tensor map: {rule}")
    return [
        _TYPES.index(name),
        rank,
        pointer,
        Vector(shape[::-1], 8),
        Vector(strides[-2::-1], 8),
        Vector(box[::-1], 4),
        Vector([1] * rank, 4),
        0,
        _SWIZZLES.index(swizzle),
        _PROMOTIONS.index(l2_promotion),
        int(fill_nan),
    ]


def encode_tensor_map(device: Device, *layout: Any, **options: Any) -> bytes:
    """Return the 128 bytes of a CUtensorMap, given what `encoder_arguments` takes."""
    return run_encoder(device, encoder_arguments(device, *layout, **options))


def run_encoder(device: Device, arguments: Sequence[int | Vector]) -> bytes:
    """Return the CUtensorMap that the driver makes of the result of `encoder_arguments`."""
    assert isinstance(device, Gpu)
    room = ctypes.create_string_buffer(2 * _BYTES)
    result = -(-ctypes.addressof(room) // _BYTES) * _BYTES
    words = [
        _VECTORS[argument.item_size](*argument.items) if isinstance(argument, Vector) else ctypes.c_uint64(argument)
        for argument in (result, *arguments)
    ]
    with device.activated():
        if status := getattr(driver.library(), ENCODER)(*words):
            raise driver.failure(status, ENCODER)
    return ctypes.string_at(result, _BYTES)
