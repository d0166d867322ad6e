"""Viewing any library's array without a copy: torch and CuPy directly, the rest through the two protocols."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from bytewarp.errors import LaunchError
from bytewarp.runtime.devices.cpu import cpu_device
from bytewarp.runtime.devices.device import Device
from bytewarp.runtime.devices.selection import get_gpu
from bytewarp.runtime.exchange import cuda_interface, dlpack
from bytewarp.runtime.exchange.dtypes import dtype_named
from bytewarp.runtime.memory import layout
from bytewarp.runtime.memory.allocation import Borrowed
from bytewarp.runtime.memory.array import DeviceArray
from bytewarp.runtime.memory.layout import HostArray
from bytewarp.runtime.streams.stream import Stream, default_stream, stream_from_handle

Reader = Callable[[Any, Stream | None], DeviceArray | HostArray]


def is_array(value: object) -> bool:
    """Return whether `read_array` should be given this value."""
    kind: type = type(value)
    return _reader_for(kind) is not None or (
        # The interface may be an attribute of the instance alone.
        "__cuda_array_interface__" in getattr(value, "__dict__", ()) and not isinstance(value, type)
    )


def read_array(value: Any, name: str, stream: Stream | None = None) -> DeviceArray | HostArray:
    """View an array of any library: as a NumPy array if it is in host memory. Errors call it `name`."""
    kind: type = type(value)
    reader = _reader_for(kind)
    if reader is None and not is_array(value):
        raise LaunchError(f"{name} must be an array, not {kind.__name__}")
    try:
        return (reader or _read_interface)(value, stream)
    except (BufferError, LaunchError, RuntimeError, TypeError, ValueError, KeyError, AttributeError) as error:
        raise LaunchError(f"{name} ({type(value).__name__}) cannot be used: {error}") from None


def asarray(value: Any) -> DeviceArray:
    """View another library's array as a DeviceArray, without a copy. One in host memory is on the CPU device."""
    array = read_array(value, "the array")
    if isinstance(array, DeviceArray):
        return array
    if not array.dtype.isnative:
        raise LaunchError(f"an array of {array.dtype} is not in the machine's byte order; use to_device")
    memory = Borrowed(array, default_stream(cpu_device))
    dtype = layout.as_dtype(array.dtype)
    return DeviceArray(memory, layout.address_of(array), array.shape, array.strides, dtype, not array.flags.writeable)


@functools.lru_cache(maxsize=1024)
def _reader_for(kind: type) -> Reader | None:
    for base in kind.__mro__:
        if reader := _READERS.get((str(base.__module__).partition(".")[0], base.__name__)):
            return reader
    if hasattr(kind, "__dlpack__") and hasattr(kind, "__dlpack_device__"):
        return _read_jax if kind.__module__.startswith("jax") else _read_either
    return _read_interface if hasattr(kind, "__cuda_array_interface__") else None


def _read_own(array: DeviceArray, stream: Stream | None) -> DeviceArray:
    return array


def _read_numpy(array: HostArray, stream: Stream | None) -> HostArray:
    return np.asarray(array)


def _refuse_masked(array: HostArray, stream: Stream | None) -> HostArray:
    raise BufferError("it has a mask, which kernels would ignore; pass its `data` or `filled()`")


def _read_interface(array: Any, stream: Stream | None) -> DeviceArray:
    return cuda_interface.read(array, array.__cuda_array_interface__)


def _read_either(array: Any, stream: Stream | None) -> DeviceArray | HostArray:
    # Only the CUDA interface tells us the producer's stream, but only DLPack can name bfloat16.
    interface = getattr(array, "__cuda_array_interface__", None)
    if interface and interface.get("stream") is not None and "V" not in interface["typestr"]:
        return cuda_interface.read(array, interface)
    return dlpack.read(array, stream)


def _read_jax(array: Any, stream: Stream | None) -> DeviceArray | HostArray:
    # JAX's arrays are immutable, though its capsules do not say so.
    return dlpack.read(array, stream, readonly=True)


@functools.cache
def torch_stream(device: Device, handle: int) -> Stream:
    """Return the Stream for a handle of torch, which never destroys its streams."""
    return stream_from_handle(device, handle)


@functools.cache
def torch_dtype(dtype: Any) -> np.dtype[Any]:
    return dtype_named(str(dtype).removeprefix("torch."))


def _read_torch(tensor: Any, stream: Stream | None) -> DeviceArray | HostArray:
    torch = sys.modules["torch"]
    if tensor.layout is not torch.strided or not (tensor.is_cuda or tensor.is_cpu):
        raise BufferError(f"it is a {tensor.layout} tensor on {tensor.device}, not a dense one on the CPU or a GPU")
    if tensor.is_conj() or tensor.is_neg():
        raise BufferError("its memory lacks a pending conjugation or negation; call resolve_conj() or resolve_neg()")
    dtype = torch_dtype(tensor.dtype)
    pointer, shape = tensor.data_ptr(), tuple(tensor.shape)
    strides = tuple(stride * dtype.itemsize for stride in tensor.stride())
    if not pointer and 0 not in shape:
        raise BufferError("it has no memory")
    if tensor.is_cpu:
        return layout.host_view(pointer, shape, strides, dtype, tensor)
    device = get_gpu(tensor.get_device())
    producer = torch_stream(device, torch._C._cuda_getCurrentRawStream(device.index))
    return DeviceArray(Borrowed(tensor, producer, producer, pooled=True), pointer, shape, strides, dtype)


def _read_cupy(array: Any, stream: Stream | None) -> DeviceArray:
    device = get_gpu(array.device.id)
    current = sys.modules["cupy"].cuda.get_current_stream(device.index)
    producer = stream_from_handle(device, current.ptr, current)
    memory = Borrowed(array, producer, producer, pooled=True)
    return DeviceArray(memory, array.data.ptr, array.shape, array.strides, array.dtype)


# By package and class name, so that no library is imported to recognise its arrays.
_READERS: dict[tuple[str, str], Reader] = {
    ("bytewarp", "DeviceArray"): _read_own,
    ("numpy", "ndarray"): _read_numpy,
    ("numpy", "MaskedArray"): _refuse_masked,
    ("torch", "Tensor"): _read_torch,
    ("cupy", "ndarray"): _read_cupy,
}
