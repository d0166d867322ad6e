"""Making arrays, on the device and pinned on the host."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from bytewarp import runtime
from bytewarp.cuda.cudadrv.devicearray import (
    DeviceNDArray,
    as_shape,
    auto_device,
    from_array_like,
    is_cuda_ndarray,
    order_of,
)
from bytewarp.cuda.cudadrv.driver import native_stream
from bytewarp.cuda.types import as_dtype
from bytewarp.runtime.memory import layout


def to_device(obj: Any, stream: Any = 0, copy: bool = True, to: Any = None) -> Any:
    """Copy to a new device array, or to the array `to`. A device array is returned as it is."""
    if to is None:
        return auto_device(obj, stream, copy)[0]
    if copy:
        as_cuda_array(to).copy_to_device(obj, stream)
    return to


def device_array(
    shape: Any, dtype: Any = np.float64, strides: Any = None, order: str = "C", stream: Any = 0
) -> DeviceNDArray:
    """Return a new device array with arbitrary contents."""
    if strides is not None:
        return DeviceNDArray(shape, strides, dtype, stream)
    array = runtime.empty(as_shape(shape), as_dtype(dtype), order, stream=native_stream(stream))
    return DeviceNDArray.of(array).bind(stream)


device_array_like = from_array_like
is_cuda_array = is_cuda_ndarray


def as_cuda_array(obj: Any, sync: bool = True) -> DeviceNDArray:
    """View another library's device array. Work on it follows that library's stream, whatever `sync` says.

    On the CPU target, a tensor in host memory counts as a device array.
    """
    if is_cuda_array(obj):
        return auto_device(obj)[0]
    if runtime.current_device().target == "cpu" and runtime.is_array(obj) and not isinstance(obj, np.ndarray):
        return DeviceNDArray.of(runtime.asarray(obj))
    raise TypeError(f"a {type(obj).__name__} does not have the CUDA array interface")


def from_cuda_array_interface(desc: dict[str, Any], owner: object = None, sync: bool = True) -> DeviceNDArray:
    """View the memory that an interface describes, and keep `owner` alive meanwhile."""
    if desc.get("mask") is not None:
        raise NotImplementedError("Masked arrays are not supported")
    return as_cuda_array(types.SimpleNamespace(__cuda_array_interface__=desc, owner=owner))


def transpose(a: Any, b: Any = None) -> Any:
    """Copy the transpose of a device matrix into `b`, or into a new array."""
    view = runtime.DeviceArray.of(as_cuda_array(a)).T
    return to_device(view, to=device_array(view.shape, view.dtype) if b is None else b)


def pinned_array(shape: Any, dtype: Any = np.float64, strides: Any = None, order: str = "C") -> Any:
    """Return a NumPy array in page-locked memory."""
    if strides is None:
        return runtime.pinned(as_shape(shape), as_dtype(dtype), order)
    shape, dtype = as_shape(shape), as_dtype(dtype)
    low, high = layout.byte_range(0, shape, tuple(strides), dtype.itemsize)
    return np.ndarray(shape, dtype, runtime.pinned(high - low, np.uint8), -low, strides)


class MappedNDArray(np.ndarray[Any, Any]):
    """A NumPy array that kernels use in place."""

    def copy_to_host(self, ary: Any = None, stream: Any = 0) -> Any:
        runtime.synchronize()
        ary = np.empty_like(self, subok=False) if ary is None else ary
        ary[...] = self
        return ary

    def copy_to_device(self, ary: Any, stream: Any = 0) -> None:
        runtime.synchronize()
        self[...] = ary


def mapped_array(
    shape: Any,
    dtype: Any = np.float64,
    strides: Any = None,
    order: str = "C",
    stream: Any = 0,
    portable: bool = False,
    wc: bool = False,
) -> Any:
    """Return a NumPy array that kernels use in place."""
    return pinned_array(shape, dtype, strides, order).view(MappedNDArray)


def managed_array(
    shape: Any,
    dtype: Any = np.float64,
    strides: Any = None,
    order: str = "C",
    stream: Any = 0,
    attach_global: bool = True,
) -> Any:
    """Return a mapped array. Unlike managed memory, it never moves to the device."""
    return mapped_array(shape, dtype, strides, order)


def pinned_array_like(ary: Any) -> Any:
    return pinned_array(ary.shape, ary.dtype, order=order_of(ary))


def mapped_array_like(ary: Any, stream: Any = 0, portable: bool = False, wc: bool = False) -> Any:
    return mapped_array(ary.shape, ary.dtype, order=order_of(ary))


@contextlib.contextmanager
def pinned(*arylist: Any) -> Iterator[None]:
    """Page-lock NumPy arrays for a `with` block."""
    with contextlib.ExitStack() as stack:
        for array in arylist:
            stack.enter_context(runtime.pin(array))
        yield


@contextlib.contextmanager
def mapped(*arylist: Any, stream: Any = 0) -> Iterator[Any]:
    """Let kernels use NumPy arrays in place for a `with` block."""
    with pinned(*arylist):
        views = [array.view(MappedNDArray) for array in arylist]
        yield views[0] if len(views) == 1 else views
