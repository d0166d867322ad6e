"""What differs between the libraries whose arrays live on a device."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from bytewarp import runtime
from bytewarp.acceleration.arrays.buffers import BYTE
from bytewarp.runtime import Device, DeviceArray

POOLED = ("cupy", "torch")
"""These lend memory from pools of their own, which they can reuse without waiting for the device."""


def library_of(value: Any) -> str | None:
    """Return the package of an array that is on a device, or None for anything else."""
    kind = type(value)
    if issubclass(kind, DeviceArray):
        return "bytewarp"
    if isinstance(value, np.ndarray) or not runtime.is_array(value):
        return None
    if kind.__module__ == "cupy":
        return "cupy"
    try:
        on_device = hasattr(value, "__cuda_array_interface__")
    except Exception:  # torch refuses the interface of a tensor that needs gradients.
        on_device = True
    return str(kind.__module__).partition(".")[0] if on_device else None


def allocate(library: str | None, like: Any, device: Device, count: int) -> DeviceArray:
    """Return some bytes beside one of a library's arrays."""
    if library == "cupy":
        with like.device:
            return runtime.asarray(sys.modules["cupy"].empty(count, BYTE))
    if library == "torch":
        return runtime.asarray(like.new_empty(count, dtype=sys.modules["torch"].uint8))
    return DeviceArray.allocate((count,), BYTE, runtime.current_stream(device))


def export(library: str | None, array: DeviceArray) -> Any:
    """Return an array as one of a library's."""
    if library == "cupy":
        cupy = sys.modules["cupy"]
        owner: Any = getattr(array.memory, "owner", None)
        if library_of(owner) != "cupy":
            return cupy.asarray(array)  # This waits for the device.
        return cupy.ndarray(array.shape, array.dtype, owner.data + (array.pointer - owner.data.ptr), array.strides)
    if library == "torch":
        return sys.modules["torch"].from_dlpack(array.copy() if min((0, *array.strides)) < 0 else array)
    return sys.modules["jax"].numpy.from_dlpack(array.copy()) if library == "jaxlib" else array
