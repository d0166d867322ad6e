"""Encoding the descriptor through which Hopper's tensor memory accelerator copies tiles of an array."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from bytewarp.errors import LaunchError
from bytewarp.runtime.devices import driver
from bytewarp.runtime.devices.device import Device
from bytewarp.runtime.devices.gpu import Gpu

_BYTES = 128
# The driver's enumerations, in its order.
_TYPES = ("uint8", "uint16", "uint32", "int32", "uint64", "int64", "float16", "float32", "float64", "bfloat16")
_SWIZZLES = (0, 32, 64, 128)
_PROMOTIONS = (0, 64, 128, 256)


def encode_tensor_map(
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
) -> bytes:
    """Return the 128 bytes of a CUtensorMap for tiles of shape `box`. Axes are in NumPy's order, strides in bytes."""
    if not isinstance(device, Gpu) or device.compute_capability < (9, 0):
        raise LaunchError(f"tensor maps need sm_90, and {device} is {device.arch}")
    rank, itemsize = len(shape), dtype.itemsize
    if not 1 <= rank <= 5 or not rank == len(strides) == len(box):
        raise LaunchError(f"a tensor map has 1 to 5 axes, and its box as many: the shape is {shape}, the box {box}")
    name = dtype.name if dtype.name in _TYPES else f"uint{8 * itemsize}"
    row = box[-1] * itemsize
    rules = (
        (name in _TYPES, f"its elements must have 1, 2, 4 or 8 bytes, not {itemsize}"),
        (pointer % 16 == 0, "its array must start at a multiple of 16 bytes"),
        (all(1 <= extent <= 2**32 for extent in shape), f"its extents must be from 1 to 2**32, not {shape}"),
        (strides[-1] == itemsize or shape[-1] == 1, "its last axis must be contiguous"),
        (
            all(stride % 16 == 0 and 0 <= stride < 2**40 for stride in strides[:-1]),
            f"its other strides must be positive multiples of 16 bytes, not {strides[:-1]}",
        ),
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
    room = ctypes.create_string_buffer(2 * _BYTES)
    result = -(-ctypes.addressof(room) // _BYTES) * _BYTES
    with device.activated():
        status = driver.library().cuTensorMapEncodeTiled(
            ctypes.c_void_p(result),
            _TYPES.index(name),
            rank,
            ctypes.c_void_p(pointer),
            (ctypes.c_uint64 * 5)(*reversed(shape)),
            (ctypes.c_uint64 * 5)(*reversed(strides[:-1])),
            (ctypes.c_uint32 * 5)(*reversed(box)),
            (ctypes.c_uint32 * 5)(1, 1, 1, 1, 1),
            0,
            _SWIZZLES.index(swizzle),
            _PROMOTIONS.index(l2_promotion),
            int(fill_nan),
        )
    if status:
        raise driver.failure(status, "cuTensorMapEncodeTiled")
    return ctypes.string_at(result, _BYTES)
