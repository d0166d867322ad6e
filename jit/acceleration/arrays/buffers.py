"""A block of host memory, its mirror on the device, and which of the two is up to date."""

from __future__ import annotations

import ctypes
import math
import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from bytewarp import runtime
from bytewarp.acceleration.report import CallReport
from bytewarp.core.replay import abort_recording
from bytewarp.runtime import Device, DeviceArray
from bytewarp.runtime.memory import layout
from bytewarp.runtime.memory.allocation import Borrowed

Array = np.ndarray[Any, np.dtype[Any]]
Shape = tuple[int, ...]
Region = tuple[int, Shape, Shape, int]
"""A view's address, shape, strides and item size."""

BYTE = np.dtype(np.uint8)
_MAX_REGIONS = 256


def _address_reader() -> Callable[[Array], int]:
    """An array's data pointer follows its object header. Reading it there is five times faster than asking."""
    word, offset = ctypes.c_size_t.from_address, object.__basicsize__

    def read(array: Array) -> int:
        return word(id(array) + offset).value

    probe = np.empty(2)[1:]
    return read if read(probe) == layout.address_of(probe) else layout.address_of


address_of = _address_reader()


def range_of(array: Array) -> tuple[int, int]:
    return layout.byte_range(address_of(array), array.shape, array.strides, array.itemsize)


def region_of(array: Array) -> Region:
    return address_of(array), array.shape, array.strides, array.itemsize


def root_of(array: Array) -> Array:
    """Return the array whose memory this one views."""
    while (base := array.base) is not None:
        if type(base).__name__ == "DummyArray":  # What `as_strided` puts between a view and its source.
            base = base.base
        if not isinstance(base, np.ndarray):
            break
        array = base
    return array


class Mirror:
    """The memory of one root array, with all its views, on the host and on the device."""

    __slots__ = (
        *("root", "low", "high", "owns", "private", "external", "version", "reads"),
        *("touched", "storage", "flats", "sent", "written"),
    )

    def __init__(self, root: Array, private: bool = False) -> None:
        self.root = root
        self.low, self.high = (low := address_of(root), low + root.nbytes) if private else range_of(root)
        self.owns = root.flags.owndata
        self.private = private
        """The root was made in this call, so no other thread has it."""
        self.external = False
        """The storage is the caller's device array, and the root only stands in for it."""
        self.version = 0
        self.reads = 0
        """How many single elements the host has asked for since the last kernel wrote it."""
        self.touched = False
        """The host has used the root's memory."""
        self.storage: DeviceArray | None = None
        self.flats: dict[np.dtype[Any], DeviceArray] = {}
        self.sent = (self.low, self.low) if not private else (self.low, self.high)
        """The range of host addresses that is up to date on the device."""
        self.written: set[Region] = set()
        """The regions that are out of date on the host."""

    def is_dead(self) -> bool:
        """Say whether nothing else refers to the root or to a view of it."""
        return sys.getrefcount(self.root) == UNREFERENCED and self.owns and not self.external

    @property
    def whole(self) -> Region:
        return self.low, (self.high - self.low,), (1,), 1

    def flat(self, dtype: np.dtype[Any], device: Device, mirrored: bool) -> DeviceArray:
        """Return all the memory as one vector, which is how kernels take it."""
        if self.storage is None:
            size = self.high - self.low
            if mirrored:
                self.storage = DeviceArray.allocate((size,), BYTE, runtime.current_stream(device))
            else:
                self.storage = DeviceArray(
                    Borrowed(None, runtime.default_stream(device)), self.low, (size,), (1,), BYTE
                )
        shape = ((self.high - self.low) // dtype.itemsize,)
        self.flats[dtype] = flat = DeviceArray(
            self.storage.memory, self.storage.pointer, shape, (dtype.itemsize,), dtype
        )
        return flat

    def view(self, region: Region, dtype: np.dtype[Any]) -> DeviceArray:
        assert self.storage is not None
        address, shape, strides, _ = region
        return DeviceArray(self.storage.memory, self.storage.pointer + address - self.low, shape, strides, dtype)

    def send(self, low: int, high: int, report: CallReport, overwritten: bool = False) -> None:
        """Bring a range up to date on the device, unless it is about to be overwritten."""
        start, end = self.sent if self.sent[0] < self.sent[1] else (low, low)
        gaps = [(low, start), (end, high)]
        if overwritten:
            gaps = [(high, start), (end, low)]
        for first, last in gaps:
            if first < last:
                region = first, (last - first,), (1,), 1
                report.upload(self.view(region, BYTE), self._host(region, BYTE))
        self.sent = min(low, start), max(high, end)

    def mark(self, region: Region) -> int:
        """Note that a kernel writes a region. Return the bytes that were copied back to keep the notes short."""
        if self.private:
            self.written = {(self.sent[0], (self.sent[1] - self.sent[0],), (1,), 1)}
            return 0
        copied = self.fetch() if len(self.written) >= _MAX_REGIONS and region not in self.written else 0
        self.written.add(region)
        return copied

    def fetch(self) -> int:
        """Bring the host up to date, and return the bytes copied."""
        copied = sum(map(self.fetch_region, self._fewest_regions())) if self.written else 0
        self.written.clear()
        return copied

    def fetch_region(self, region: Region) -> int:
        abort_recording("the host reads elements from the device")
        self.touched = True
        dtype = np.dtype(np.complex128 if region[3] == 16 else f"u{region[3]}")
        return self.view(region, dtype).to_host(self._host(region, dtype)).nbytes

    def _fewest_regions(self) -> list[Region]:
        """Join the regions where that takes few more bytes, and no other thread or process can own those."""
        ranges = [layout.byte_range(*region) for region in self.written]
        low, high = min(low for low, _ in ranges), max(high for _, high in ranges)
        size = sum(math.prod(shape) * itemsize for _, shape, _, itemsize in self.written)
        alone = self.private or (self.owns and all(map(_is_ours, threading.enumerate())))
        return [(low, (high - low,), (1,), 1)] if alone and 10 * size >= 9 * (high - low) else list(self.written)

    def _host(self, region: Region, dtype: np.dtype[Any]) -> Array:
        return layout.host_view(*region[:3], dtype, None)


def _is_ours(thread: threading.Thread) -> bool:
    return thread is threading.current_thread() or thread.name.startswith("bytewarp-")


def _references_to_a_lone_root() -> int:
    buffer = Mirror(np.empty(1))
    return sys.getrefcount(buffer.root)


UNREFERENCED = _references_to_a_lone_root()
