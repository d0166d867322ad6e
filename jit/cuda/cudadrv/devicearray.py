"""`DeviceNDArray`: bytewarp's device array with Numba's methods."""

from __future__ import annotations

import copy
import ctypes
from collections.abc import Iterator
from typing import Any

import numpy as np

from bytewarp import runtime
from bytewarp.cuda.cudadrv.driver import MemoryPointer, native_stream
from bytewarp.cuda.types import as_dtype
from bytewarp.runtime import DeviceArray
from bytewarp.runtime.memory import layout
from bytewarp.runtime.memory.allocation import Borrowed
from bytewarp.runtime.memory.layout import HostArray, Shape
from bytewarp.runtime.streams.stream import allocation_stream


class DeviceNDArray(DeviceArray):
    """An array on a device. Slices, `reshape` and `view` share its memory."""

    def __init__(self, shape: Any, strides: Any, dtype: Any, stream: Any = 0, gpu_data: Any = None) -> None:
        shape, dtype = layout.as_shape(shape), layout.as_dtype(as_dtype(dtype))
        strides = tuple(map(int, np.atleast_1d(strides)))
        chosen = allocation_stream(None, native_stream(stream))[0]
        if len(strides) != len(shape):
            raise ValueError(f"the shape {shape} and the strides {strides} differ in length")
        if gpu_data is None:
            low, high = layout.byte_range(0, shape, strides, dtype.itemsize)
            block = runtime.empty(high - low, np.uint8, stream=chosen)
            super().__init__(block.memory, block.pointer - low, shape, strides, dtype)
        else:
            memory = gpu_data.owner.memory if isinstance(gpu_data.owner, DeviceArray) else Borrowed(gpu_data, chosen)
            super().__init__(memory, gpu_data.device_pointer_value, shape, strides, dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (self.to_host(),)

    def __copy__(self) -> DeviceNDArray:
        return self.of(self)

    def _restrided(self, shape: Shape, strides: Shape, offset: int = 0) -> DeviceNDArray:
        return self.of(super()._restrided(shape, strides, offset))

    def view(self, dtype: Any) -> DeviceNDArray:
        return self.of(super().view(as_dtype(dtype)))

    def transpose(self, *axes: Any) -> DeviceNDArray:
        """Return a contiguous copy with its axes permuted, as Numba does."""
        view = super().transpose(*(axis for axis in axes if axis is not None))
        return self if view.strides == self.strides and view.shape == self.shape else self.of(view.copy())

    def ravel(self, order: str = "C", stream: Any = 0) -> DeviceArray:
        return super().ravel("F" if order == "A" and self.is_f_contiguous() else order.replace("A", "C"))

    def squeeze(self, axis: Any = None, stream: Any = 0) -> DeviceNDArray:
        shape = np.broadcast_to(0, self.shape).squeeze(axis).shape
        strides = iter(stride for extent, stride in zip(self.shape, self.strides, strict=True) if extent != 1)
        return self._restrided(shape, tuple(self.itemsize if extent == 1 else next(strides) for extent in shape))

    def split(self, section: int, stream: Any = 0) -> Iterator[DeviceNDArray]:
        """Yield views of `section` elements each."""
        return (self[start : start + section] for start in range(0, len(self), section))

    def bind(self, stream: Any = 0) -> DeviceNDArray:
        """Return a view. Work that names no stream follows all earlier work on the array, so there is none to bind."""
        return copy.copy(self)

    def getitem(self, item: Any, stream: Any = 0) -> Any:
        return self[item]

    def setitem(self, key: Any, value: Any, stream: Any = 0) -> None:
        view = self._select(key)
        view.copy_from(value if isinstance(value, DeviceArray) else _stored(value, self), stream=native_stream(stream))

    __setitem__ = setitem

    def copy_to_device(self, ary: Any, stream: Any = 0) -> None:
        """Copy from a host or device array of the same dtype and shape."""
        source = runtime.read_array(ary, "the source") if runtime.is_array(ary) else np.asarray(ary)
        self._like(source).copy_from(source, stream=native_stream(stream))

    def copy_to_host(self, ary: HostArray | None = None, stream: Any = 0) -> HostArray:
        """Return the elements as a NumPy array, or put them in `ary`."""
        return (self if ary is None else self._like(ary)).to_host(ary, stream=native_stream(stream))

    def _like(self, other: Any) -> DeviceNDArray:
        """Return this array in another's shape, from which it may differ only by axes of length 1."""
        if other.dtype != self.dtype:
            raise TypeError(f"incompatible dtype: {self.dtype} vs. {other.dtype}")
        if other.shape == self.shape:
            return self
        if [n for n in other.shape if n != 1] != [n for n in self.shape if n != 1]:
            raise ValueError(f"incompatible shape: {self.shape} vs. {other.shape}")
        return self.squeeze()._select(tuple(None if n == 1 else slice(None) for n in other.shape))  # type: ignore[return-value]

    def is_c_contiguous(self) -> bool:
        return self.is_contiguous("C")

    def is_f_contiguous(self) -> bool:
        return self.is_contiguous("F")

    @property
    def flags(self) -> dict[str, bool]:
        return {"C_CONTIGUOUS": self.is_c_contiguous(), "F_CONTIGUOUS": self.is_f_contiguous()}

    @property
    def alloc_size(self) -> int:
        low, high = self.byte_range
        return high - low

    @property
    def device_ctypes_pointer(self) -> ctypes.c_void_p:
        return ctypes.c_void_p(self.pointer)

    @property
    def gpu_data(self) -> MemoryPointer:
        return MemoryPointer(None, self.pointer, self.alloc_size, self)


DeviceNDArrayBase = DeviceNDArray


def _stored(value: Any, array: DeviceArray) -> Any:
    return value if is_cuda_ndarray(value) else np.asarray(value).astype(array.dtype, copy=False)


def _restored(values: HostArray) -> DeviceNDArray:
    return DeviceNDArray.of(runtime.to_device(values))


def is_cuda_ndarray(obj: object) -> bool:
    """Say whether an object is a device array of any library."""
    return isinstance(obj, DeviceArray) or hasattr(obj, "__cuda_array_interface__")


def auto_device(obj: Any, stream: Any = 0, copy: bool = True) -> tuple[DeviceNDArray, bool]:
    """Return an object as a device array, and whether that had to be allocated."""
    if is_cuda_ndarray(obj):
        return obj if isinstance(obj, DeviceNDArray) else DeviceNDArray.of(runtime.asarray(obj)), False
    if copy:
        return DeviceNDArray.of(runtime.to_device(obj, stream=native_stream(stream))), True
    return from_array_like(np.asarray(obj), stream), True


def from_array_like(ary: Any, stream: Any = 0) -> DeviceNDArray:
    """Return a new array with the shape, dtype and order of another."""
    return DeviceNDArray.of(runtime.empty(ary.shape, ary.dtype, order_of(ary), stream=native_stream(stream)))


def order_of(ary: Any) -> str:
    return "F" if hasattr(ary, "flags") and ary.flags["F_CONTIGUOUS"] and not ary.flags["C_CONTIGUOUS"] else "C"
