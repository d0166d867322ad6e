"""CuPy's arrays."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from bytewarp.runtime.devices.device import Device
from bytewarp.runtime.devices.selection import get_gpu
from bytewarp.runtime.exchange.adapters.base import Adapter, ArrayLayout
from bytewarp.runtime.memory.layout import Shape
from bytewarp.runtime.streams.stream import Stream, stream_from_handle


class CupyAdapter(Adapter):
    name = "cupy"
    pooled = True
    pointer = "{0}.data.ptr"
    key = ("{0}.dtype", "{0}.shape", "{0}.strides", "{0}.data.device_id")

    def is_plain(self, cls: type) -> bool:
        return cls is self.library.ndarray

    def describe(self, *key: Any) -> ArrayLayout:
        dtype, shape, strides, index = key
        return ArrayLayout(dtype, shape, strides, get_gpu(index))

    def stream_handle(self, device: Device) -> Callable[[], Hashable]:
        return functools.partial(self.library.cuda.get_current_stream, device.index)

    def current_stream(self, device: Device) -> Stream:
        stream = self.library.cuda.get_current_stream(device.index)
        return stream_from_handle(device, stream.ptr, stream)

    def empty_like(self, like: Any, shape: Shape, dtype: np.dtype[Any]) -> Any:
        with like.device:
            return self.library.empty(shape, dtype)

    def export(self, array: Any) -> Any:
        owner: Any = getattr(array.memory, "owner", None)
        if not isinstance(owner, self.library.ndarray):
            return self.library.asarray(array)  # This waits for the device.
        data = owner.data + (array.pointer - owner.data.ptr)
        return self.library.ndarray(array.shape, array.dtype, data, array.strides)
