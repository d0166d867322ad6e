"""What an adapter says about its library's arrays, and the reader that is compiled from that."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from bytewarp.runtime.devices.device import Device
from bytewarp.runtime.memory import layout
from bytewarp.runtime.memory.allocation import Borrowed
from bytewarp.runtime.memory.layout import HostArray, Shape
from bytewarp.runtime.memory.view import View
from bytewarp.runtime.streams.stream import Stream

Key = tuple[Hashable, ...]


class ArrayLayout(NamedTuple):
    """All that a launch needs to know of an array, apart from its address. Strides are in bytes."""

    dtype: np.dtype[Any]
    shape: Shape
    strides: Shape
    device: Device
    readonly: bool = False


class Adapter:
    """Reads and makes one library's arrays.

    `pointer`, `key` and `storage_end` are Python expressions in which `{0}` is the array. The fast launch generates its
    code from them, and `identify` is compiled from them, so both read an array in the same way.
    """

    name: str
    """The library's package."""
    pooled = False
    """Whether the library reuses freed memory in the order of its current stream, without waiting for the device."""
    pointer = ""
    """The address of the element whose indices are all zero."""
    key: tuple[str, ...] = ()
    """Two arrays of one class for which these are equal differ only in their addresses."""
    storage_end: str | None = None
    """The address just past the array's storage, in a library where that can be smaller than the array."""

    def __init__(self) -> None:
        self.library: Any = sys.modules[self.name]

    def is_plain(self, cls: type) -> bool:
        """Return whether the expressions say everything about arrays of this class, as for a subclass they may not."""
        return False

    def describe(self, *key: Any) -> ArrayLayout:
        """Return the layout of an array with this key. Raises BufferError if kernels cannot use such an array."""
        raise NotImplementedError

    def stream_handle(self, device: Device) -> Callable[[], Hashable] | None:
        """Return a fast function whose result stays equal for as long as `current_stream(device)` stays the same."""
        return None

    def current_stream(self, device: Device) -> Stream | None:
        """Return the stream on which the library now queues its work for a device, if it has streams there."""
        return None

    def empty_like(self, like: Any, shape: Shape, dtype: np.dtype[Any]) -> Any:
        """Return a new array on the same device as `like`, or None if the library's arrays cannot be written."""
        return None

    def export(self, array: Any) -> Any:
        """Return a DeviceArray as one of the library's arrays, on the same memory where the library allows that."""
        raise NotImplementedError

    def owner(self, array: Any) -> object:
        """Return the object that keeps an array's memory valid."""
        return array

    def identify(self, array: Any) -> tuple[int, Key]:
        """Return an array's address and key. Raises BufferError if kernels cannot use the array."""
        pointer, key, end = self._evaluate(array)
        if end is not None and (span := self._span(key)) and not 0 < pointer <= end - span:
            raise BufferError("it has no memory behind its elements: its storage is missing, or was resized")
        return pointer, key

    def read(self, array: Any, stream: Stream | None) -> View | HostArray:
        """View an array's memory for work on `stream`: as a NumPy array if it is in host memory."""
        pointer, key = self.identify(array)
        dtype, shape, strides, device, readonly = self.describe(*key)
        producer = self.current_stream(device)
        if producer is None:
            return layout.host_view(pointer, shape, strides, dtype, self.owner(array), readonly)
        memory = Borrowed(self.owner(array), producer, producer, self.current_stream)
        return View(memory, pointer, shape, strides, dtype, readonly)

    @functools.cached_property
    def _evaluate(self) -> Callable[[Any], tuple[int, Key, int | None]]:
        source = f"lambda array: ({self.pointer}, ({', '.join(self.key)},), {self.storage_end})".format("array")
        function: Callable[[Any], tuple[int, Key, int | None]] = eval(source, {})
        return function

    @functools.cached_property
    def _span(self) -> Callable[[Key], int]:
        """A cached function that gives the bytes from an array's address to the end of its last element."""

        def span(key: Key) -> int:
            dtype, shape, strides, *_ = self.describe(*key)
            return layout.byte_range(0, shape, strides, dtype.itemsize)[1]

        return functools.lru_cache(maxsize=4096)(span)
