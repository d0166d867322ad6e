"""NumPy's arrays."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from bytewarp.runtime.devices.cpu import cpu_device
from bytewarp.runtime.exchange.adapters.base import Adapter, ArrayLayout
from bytewarp.runtime.memory.layout import HostArray, Shape
from bytewarp.runtime.streams.stream import Stream


class NumpyAdapter(Adapter):
    name = "numpy"
    pointer = "{0}.ctypes.data"
    key = ("{0}.dtype", "{0}.shape", "{0}.strides", "{0}.flags.writeable")

    def is_plain(self, cls: type) -> bool:
        return cls is np.ndarray

    def describe(self, *key: Any) -> ArrayLayout:
        dtype, shape, strides, writable = key
        return ArrayLayout(dtype, shape, strides, cpu_device, not writable)

    def empty_like(self, like: Any, shape: Shape, dtype: np.dtype[Any]) -> HostArray:
        return np.empty(shape, dtype)

    def export(self, array: Any) -> HostArray:
        return np.asarray(array)

    def read(self, array: Any, stream: Stream | None) -> HostArray:
        if isinstance(array, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
            raise BufferError("it has a mask, which kernels would ignore; pass its `data` or `filled()`")
        return np.asarray(array)
