"""New arrays, on a device or pinned on the host."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from bytewarp.runtime.devices.driver import cuda
from bytewarp.runtime.devices.gpu import Gpu
from bytewarp.runtime.devices.selection import DeviceLike, current_device
from bytewarp.runtime.memory import layout
from bytewarp.runtime.memory.allocation import PinnedBuffer
from bytewarp.runtime.memory.array import DeviceArray
from bytewarp.runtime.memory.layout import HostArray
from bytewarp.runtime.streams.stream import allocation_stream


def empty(
    shape: int | Iterable[int],
    dtype: Any = np.float64,
    order: str = "C",
    *,
    device: DeviceLike = None,
    stream: object = None,
) -> DeviceArray:
    """Return a new array on a device, by default the current one, with arbitrary contents."""
    return DeviceArray.allocate(
        layout.as_shape(shape), layout.as_dtype(dtype), allocation_stream(device, stream)[0], order
    )


def zeros(
    shape: int | Iterable[int],
    dtype: Any = np.float64,
    order: str = "C",
    *,
    device: DeviceLike = None,
    stream: object = None,
) -> DeviceArray:
    """Return a new array of zeros on a device, by default the current one."""
    chosen, named = allocation_stream(device, stream)
    array = empty(shape, dtype, order, stream=chosen)
    if array.size:
        array.memory.use(chosen, named)
        array.device.clear(array.pointer, array.nbytes, chosen.handle)
    return array


def pinned(shape: int | Iterable[int], dtype: Any = np.float64, order: str = "C") -> HostArray:
    """Return a zeroed NumPy array in page-locked memory, which kernels and copies use in place."""
    extents, element = layout.as_shape(shape), layout.as_dtype(dtype)
    strides = layout.dense_strides(extents, element.itemsize, order)
    raw = np.asarray(PinnedBuffer(current_device(), math.prod(extents) * element.itemsize))
    raw.fill(0)
    return np.ndarray(extents, element, raw, 0, strides)


@contextlib.contextmanager
def pin(array: HostArray) -> Iterator[HostArray]:
    """Page-lock an existing NumPy array for a `with` block, whose end waits for the device."""
    device = current_device()
    if not isinstance(device, Gpu) or not array.size:
        yield array
        return
    low, high = layout.byte_range(layout.address_of(array), array.shape, array.strides, array.itemsize)
    with device.activated():
        cuda.cuMemHostRegister(low, high - low, cuda.CU_MEMHOSTREGISTER_PORTABLE | cuda.CU_MEMHOSTREGISTER_DEVICEMAP)
    try:
        yield array
    finally:
        device.wait_idle()
        with device.activated():
            cuda.cuMemHostUnregister(low)
