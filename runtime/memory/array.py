"""DeviceArray: a strided view of a device's memory."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from bytewarp.errors import Error, LaunchError
from bytewarp.runtime.devices.cpu import cpu_device
from bytewarp.runtime.devices.selection import DeviceLike
from bytewarp.runtime.exchange import autograd, cuda_interface, dlpack
from bytewarp.runtime.exchange.reading import read_view
from bytewarp.runtime.memory import copies, layout
from bytewarp.runtime.memory.layout import HostArray, Shape
from bytewarp.runtime.memory.record import DeviceRecord
from bytewarp.runtime.memory.view import View
from bytewarp.runtime.streams.stream import Stream, default_stream

_SHOWN_ELEMENTS = 1000


class DeviceArray(View):
    """An n-dimensional array on a device. Made by `to_device`, `empty`, `zeros` and `asarray`.

    Indexing, `T`, `reshape` and `view` give views of the same memory, as in NumPy. No attribute ever changes.
    """

    __slots__ = ()

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d array has no length")
        return self.shape[0]

    def __bool__(self) -> bool:
        return bool(self.to_host())

    def __contains__(self, value: Any) -> bool:
        return value in self.to_host()

    def __eq__(self, other: object) -> bool:
        if isinstance(other, (int, float, complex)):
            raise TypeError("a DeviceArray cannot be compared with a number; compare its to_host()")
        return self is other or NotImplemented

    __hash__ = object.__hash__

    def __iter__(self) -> Iterator[Any]:
        if self.ndim != 1:
            return (self[row] for row in range(len(self)))
        host = self.to_host()
        if self.dtype.names:
            return (DeviceRecord.of(self._select(at), host[at, ...]) for at in range(len(host)))
        return iter(host)

    def __repr__(self) -> str:
        description = f"shape={self.shape}, dtype={self.dtype}, device='{self.device}'"
        if self.size > _SHOWN_ELEMENTS:
            return f"DeviceArray({description})"
        try:
            values = copies.peek(self)
        except Error:
            return f"DeviceArray({description})"
        return f"DeviceArray({np.array2string(values, separator=', ', prefix='DeviceArray(')}, {description})"

    # Views.

    def as_strided(self, shape: Shape, strides: Shape, offset: int = 0, dtype: Any = None) -> DeviceArray:
        """Return a view with any layout inside this array's range of bytes. `strides` and `offset` are in bytes."""
        new = self.dtype if dtype is None else layout.as_dtype(dtype)
        shape, strides = layout.as_shape(shape), tuple(map(operator.index, strides))
        if len(shape) != len(strides):
            raise LaunchError(f"the shape {shape} and the strides {strides} differ in length")
        pointer = self.pointer + operator.index(offset)
        (low, high), (least, most) = layout.byte_range(pointer, shape, strides, new.itemsize), self.byte_range
        if low < high and not least <= low < high <= most:
            raise LaunchError(f"a view of shape {shape}, strides {strides} and offset {offset} leaves the array")
        return DeviceArray(self.memory, pointer, shape, strides, new, self.readonly)

    def _restrided(self, shape: Shape, strides: Shape, offset: int = 0) -> DeviceArray:
        return DeviceArray(self.memory, self.pointer + offset, shape, strides, self.dtype, self.readonly)

    def _select(self, index: Any) -> DeviceArray:
        if isinstance(index, str):
            return self._field(index)
        offset, shape, strides = layout.select(self.shape, self.strides, index)
        return self._restrided(shape, strides, offset)

    def _field(self, name: str) -> DeviceArray:
        fields = self.dtype.fields
        if fields is None or name not in fields:
            raise IndexError(f"an array of {self.dtype} has no field {name!r}")
        dtype, offset = fields[name][:2]
        shape, strides = self.shape + dtype.shape, self.strides + layout.dense_strides(dtype.shape, dtype.base.itemsize)
        return self.of(View(self.memory, self.pointer + offset, shape, strides, dtype.base, self.readonly))

    def __getitem__(self, index: Any) -> Any:
        """Return a view or, for one integer on each axis, the element as a NumPy scalar."""
        view = self._select(index)
        items = index if isinstance(index, tuple) else (index,)
        if view.shape or isinstance(index, str) or any(item is ... for item in items):
            return view
        return DeviceRecord.of(view, view.to_host()) if self.dtype.names else view.to_host()[()]

    def __setitem__(self, index: Any, value: Any) -> None:
        self._select(index).copy_from(value)

    def transpose(self, *axes: Any) -> DeviceArray:
        listed = axes[0] if len(axes) == 1 and isinstance(axes[0], Iterable) else axes
        order = [axis + self.ndim if axis < 0 else axis for axis in listed] or list(range(self.ndim))[::-1]
        if sorted(order) != list(range(self.ndim)):
            raise LaunchError(f"{tuple(listed)} is not an order of the axes of an array of shape {self.shape}")
        return self._restrided(tuple(self.shape[axis] for axis in order), tuple(self.strides[axis] for axis in order))

    @property
    def T(self) -> DeviceArray:
        return self.transpose()

    def reshape(self, *shape: Any, order: str = "C") -> DeviceArray:
        """Return a view of a contiguous array with another shape, in which one extent may be -1."""
        extents = list(map(operator.index, shape[0] if len(shape) == 1 and isinstance(shape[0], Iterable) else shape))
        wanted = tuple(extents)
        if extents.count(-1) == 1 and (known := -math.prod(extents)) > 0:
            extents[extents.index(-1)] = self.size // known
        if min(extents, default=0) < 0 or math.prod(extents) != self.size:
            raise LaunchError(f"cannot reshape an array of shape {self.shape} to {wanted}")
        if tuple(extents) == self.shape:
            return self
        if not self.is_contiguous(order):
            raise LaunchError("only a contiguous array can be reshaped; call copy() first")
        return self._restrided(tuple(extents), layout.dense_strides(tuple(extents), self.itemsize, order))

    def ravel(self, order: str = "C") -> DeviceArray:
        return self.reshape(self.size, order=order)

    def view(self, dtype: Any) -> DeviceArray:
        """Return the same bytes as another dtype. One of another size changes the last axis, which must be dense."""
        new = layout.as_dtype(dtype)
        shape, strides = self.shape, self.strides
        if new.itemsize != self.itemsize:
            if (
                not shape
                or (shape[-1] > 1 and strides[-1] != self.itemsize)
                or shape[-1] * self.itemsize % new.itemsize
            ):
                raise LaunchError(f"a view as {new} needs a contiguous last axis that holds whole {new} elements")
            shape, strides = (*shape[:-1], shape[-1] * self.itemsize // new.itemsize), (*strides[:-1], new.itemsize)
        return DeviceArray(self.memory, self.pointer, shape, strides, new, self.readonly)

    # Copies.

    def to_host(self, out: HostArray | None = None, *, stream: object = None) -> HostArray:
        """Return the elements as a NumPy array, or put them in `out`, and raise the error of any kernel that failed.

        It waits for the copy, unless `out` is pinned and a stream is named.
        """
        return copies.to_host(self, out, stream)

    def copy_from(self, source: Any, *, stream: object = None) -> None:
        """Queue a copy into this array from a scalar or from an array anywhere, which is broadcast as in NumPy."""
        copies.assign(self, source, stream)

    def fill(self, value: Any, *, stream: object = None) -> None:
        """Set every element to `value`."""
        self.copy_from(value, stream=stream)

    def copy(self, *, stream: object = None) -> DeviceArray:
        """Return a contiguous copy on the same device."""
        return to_device(self, device=self.device, stream=stream)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        if copy is False:
            raise ValueError("a DeviceArray becomes a NumPy array only by a copy")
        return np.asarray(self.to_host(), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return to_device, (self.to_host(),)

    # Exchange.

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.device_of(self)

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        here = dlpack.device_of(self)
        wanted = here if dl_device is None else tuple(dl_device)
        if wanted == here:
            return dlpack.export(self.copy() if copy else self, stream, max_version, copied=bool(copy))
        if wanted != (dlpack.CPU, 0) or copy is False:
            raise BufferError(f"an array on {self.device} cannot be exported to DLPack device {wanted}")
        return dlpack.export(to_device(self, device=cpu_device), None, max_version, copied=True)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return cuda_interface.export(self)


def to_device(source: Any, *, device: DeviceLike = None, stream: object = None) -> DeviceArray:
    """Return a new array on a device, by default the current one, with the elements of any array or nested list."""
    return DeviceArray.of(copies.duplicate(source, device, stream))


def read_array(value: Any, name: str, stream: Stream | None = None) -> DeviceArray | HostArray:
    """View an array of any library: as a NumPy array if it is in host memory. Errors call it `name`."""
    view = read_view(value, name, stream)
    return view if isinstance(view, (DeviceArray, np.ndarray)) else DeviceArray.of(view)


def borrow(value: Any) -> DeviceArray:
    """View an array as `asarray` does, but hidden from autograd, which the caller tells about its whole operation."""
    array = read_array(value, "the array")
    if isinstance(array, DeviceArray):
        return array
    if not array.dtype.isnative:
        raise LaunchError(f"an array of {array.dtype} is not in the machine's byte order; use to_device")
    layout.as_dtype(array.dtype)
    return DeviceArray.of(copies.borrow_host(array, default_stream(cpu_device)))


def asarray(value: Any) -> DeviceArray:
    """View another library's array as a DeviceArray, without a copy. One in host memory is on the CPU device."""
    array = borrow(value)
    array.memory.tensor = autograd.tensor_of(value)
    return array
