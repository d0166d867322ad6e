"""`DeviceNDArray`: bytewarp's device array with Numba's methods."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from bytewarp import runtime
from bytewarp.cuda.cudadrv.driver import MemoryPointer, native_stream
from bytewarp.cuda.errors import both, refusals_as
from bytewarp.cuda.types import Type, as_dtype, from_dtype, typeof
from bytewarp.errors import LaunchError
from bytewarp.runtime import DeviceArray
from bytewarp.runtime.memory import layout
from bytewarp.runtime.memory.allocation import Borrowed
from bytewarp.runtime.memory.layout import HostArray, Shape
from bytewarp.runtime.streams.stream import allocation_stream


class DeviceNDArray(DeviceArray):
    """An array on a device. Slices, `reshape` and `view` share its memory."""

    _bound: runtime.Stream | None = None

    def __init__(self, shape: Any, strides: Any, dtype: Any, stream: Any = 0, gpu_data: Any = None) -> None:
        shape, dtype = as_shape(shape), layout.as_dtype(as_dtype(dtype))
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

    def copy(self, *, stream: Any = 0) -> DeviceNDArray:
        return self.of(super().copy(stream=self._stream_for(stream)))

    def view(self, dtype: Any) -> DeviceNDArray:
        with self._numpy_errors(lambda twin: twin.view(as_dtype(dtype))):
            return self.of(super().view(as_dtype(dtype)))

    def transpose(self, *axes: Any) -> DeviceNDArray:
        """Return a contiguous copy with its axes permuted, as Numba does."""
        with self._numpy_errors(lambda twin: twin.transpose(*axes)):
            view = self.of(super().transpose(*(axis for axis in axes if axis is not None)))
        return self if view.strides == self.strides and view.shape == self.shape else view.copy()

    def reshape(self, *shape: Any, order: str = "C") -> DeviceArray:
        order = "F" if order == "A" and self.is_f_contiguous() else order.replace("A", "C")
        with refusals_as(ValueError if self.is_contiguous(order) else NotImplementedError):
            return super().reshape(*shape, order=order)

    def ravel(self, order: str = "C", stream: Any = 0) -> DeviceArray:
        return super().ravel(order)

    @contextlib.contextmanager
    def _numpy_errors(self, operation: Callable[[HostArray], Any]) -> Iterator[None]:
        """Turn a refusal into the error that NumPy has for an operation, which must touch no element of its array."""
        try:
            yield
        except LaunchError:
            try:
                operation(np.lib.stride_tricks.as_strided(np.empty(1, self.dtype), self.shape, self.strides))
            except ValueError as error:
                raise both(LaunchError, ValueError)(str(error)) from None
            raise

    def squeeze(self, axis: Any = None, stream: Any = 0) -> DeviceNDArray:
        shape = np.broadcast_to(0, self.shape).squeeze(axis).shape
        strides = iter(stride for extent, stride in zip(self.shape, self.strides, strict=True) if extent != 1)
        return self._restrided(shape, tuple(self.itemsize if extent == 1 else next(strides) for extent in shape))

    def split(self, section: int, stream: Any = 0) -> Iterator[DeviceNDArray]:
        """Yield views of `section` elements each."""
        return (self[start : start + section] for start in range(0, len(self), section))

    def bind(self, stream: Any = 0) -> DeviceNDArray:
        """Return a view whose copies take this stream unless they name another."""
        view = self.of(self)
        if (native := native_stream(stream)) is not None:
            view._bound = runtime.as_stream(native)
        return view

    @property
    def stream(self) -> runtime.Stream:
        return self._bound or super().stream

    def _stream_for(self, stream: Any) -> Any:
        return native_stream(stream) or self._bound

    def getitem(self, item: Any, stream: Any = 0) -> Any:
        return self[item]

    def setitem(self, key: Any, value: Any, stream: Any = 0) -> None:
        view = self._select(key)
        source = auto_device(value)[0] if is_cuda_ndarray(value) else np.asarray(value).astype(view.dtype, copy=False)
        with self._numpy_errors(lambda _: _hollow(view.shape).__setitem__(..., _hollow(source.shape))):
            view.copy_from(source, stream=self._stream_for(stream))

    __setitem__ = setitem

    def copy_to_device(self, ary: Any, stream: Any = 0) -> None:
        """Copy from a host or device array of the same dtype and shape."""
        source = runtime.read_array(ary, "the source") if runtime.is_array(ary) else np.asarray(ary)
        self._like(source).copy_from(source, stream=self._stream_for(stream))

    def copy_to_host(self, ary: HostArray | None = None, stream: Any = 0) -> HostArray:
        """Return the elements as a NumPy array, or put them in `ary`."""
        return (self if ary is None else self._like(ary)).to_host(ary, stream=self._stream_for(stream))

    def _like(self, other: Any) -> DeviceNDArray:
        if other.dtype != self.dtype:
            raise TypeError(f"incompatible dtype: {self.dtype} vs. {other.dtype}")
        return self.with_unit_axes(other.shape)

    def with_unit_axes(self, shape: Shape) -> DeviceNDArray:
        """Return this array in a shape that may differ from its own only by axes of length 1."""
        if shape == self.shape:
            return self
        if [n for n in shape if n != 1] != [n for n in self.shape if n != 1]:
            raise ValueError(f"incompatible shape: {self.shape} vs. {shape}")
        return self.squeeze()._select(tuple(None if n == 1 else slice(None) for n in shape))  # type: ignore[return-value]

    @property
    def _numba_type_(self) -> Type:
        return typeof(self)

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


class DeviceRecord(DeviceNDArray):
    """One record on a device."""

    def __init__(self, dtype: Any, stream: Any = 0, gpu_data: Any = None) -> None:
        super().__init__((), (), dtype, stream, gpu_data)

    def copy_to_host(self, ary: Any = None, stream: Any = 0) -> Any:
        """Return the fields as a NumPy record, or put them in the record `ary`."""
        if not isinstance(ary, np.void):
            return super().copy_to_host(ary, stream)
        values = super().copy_to_host(np.empty((), ary.dtype), stream)
        for name in self.dtype.names or ():
            ary[name] = values[name]
        return ary

    @property
    def _numba_type_(self) -> Type:
        return from_dtype(self.dtype)


def from_record_like(rec: Any, stream: Any = 0, gpu_data: Any = None) -> DeviceRecord:
    return DeviceRecord(rec.dtype, stream, gpu_data)


def as_shape(shape: Any) -> Shape:
    """Read a shape, with NumPy's classes of error."""
    with refusals_as(ValueError if np.asarray(shape).dtype.kind in "iu" else TypeError):
        return layout.as_shape(shape)


def _hollow(shape: Shape) -> HostArray:
    """Return an array whose elements take no bytes."""
    return np.empty(shape, np.dtype([]))


def _restored(values: HostArray) -> DeviceNDArray:
    return DeviceNDArray.of(runtime.to_device(values))


def is_cuda_ndarray(obj: object) -> bool:
    """Say whether an object is a device array of any library."""
    return isinstance(obj, DeviceArray) or hasattr(obj, "__cuda_array_interface__")


def auto_device(obj: Any, stream: Any = 0, copy: bool = True) -> tuple[DeviceNDArray, bool]:
    """Return an object as a device array, and whether that had to be allocated."""
    if is_cuda_ndarray(obj):
        return obj if isinstance(obj, DeviceNDArray) else DeviceNDArray.of(runtime.asarray(obj)), False
    array = runtime.to_device(obj, stream=native_stream(stream)) if copy else from_array_like(np.asarray(obj), stream)
    return (DeviceRecord if isinstance(obj, np.void) else DeviceNDArray).of(array), True


def from_array_like(ary: Any, stream: Any = 0) -> DeviceNDArray:
    """Return a new array with the shape, dtype and order of another."""
    return DeviceNDArray.of(runtime.empty(ary.shape, ary.dtype, order_of(ary), stream=native_stream(stream)))


def order_of(ary: Any) -> str:
    """Return "F" if the strides ascend, as those of a Fortran array and of its slices do, and else "C"."""
    strides = [
        abs(stride) for extent, stride in zip(ary.shape, getattr(ary, "strides", ()), strict=False) if extent > 1
    ]
    return "F" if len(strides) > 1 and all(0 < low < high for low, high in itertools.pairwise(strides)) else "C"
