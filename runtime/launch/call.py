"""The array arguments of one launch: where it runs, on which stream, and what must happen before and after."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from bytewarp.errors import LaunchError
from bytewarp.runtime.devices.device import Device
from bytewarp.runtime.devices.selection import current_device
from bytewarp.runtime.exchange.reading import read_array
from bytewarp.runtime.exchange.staging import Staging
from bytewarp.runtime.memory import layout
from bytewarp.runtime.memory.array import DeviceArray
from bytewarp.runtime.memory.copies import hand_back, producer_of
from bytewarp.runtime.streams.stream import Stream, as_stream, choose_stream, chosen_stream


class Call:
    """Reads named arrays of any library into `arrays`, all on `device`. Queue work between `begin` and `finish`."""

    def __init__(self, arrays: Mapping[str, Any], stream: object = None) -> None:
        requested = chosen_stream.get() if stream is None else None if isinstance(stream, int) else as_stream(stream)
        read = {name: read_array(value, f"argument {name!r}", requested) for name, value in arrays.items()}
        resident = {name: array for name, array in read.items() if isinstance(array, DeviceArray)}
        hosts = {name: array for name, array in read.items() if not isinstance(array, DeviceArray)}
        device = _common_device(resident)
        if device is None:
            device = current_device() if stream is None or requested is None else requested.device
        self.device = device
        producer = next(filter(None, map(producer_of, resident.values())), None)
        self.stream: Stream
        self.stream, self.named = choose_stream(stream, device, producer)
        self._staging = Staging(hosts, self.stream) if hosts else None
        self._written: Collection[str] = ()
        if self._staging is not None:
            resident.update(self._staging.views)
        self.arrays = {name: resident[name] for name in arrays}

    def begin(self, written: Collection[str]) -> None:
        """Check that the arrays with these names may be written, and order the stream after earlier work on all."""
        for name in written:
            if self.arrays[name].readonly:
                raise LaunchError(f"argument {name!r} is read-only, but the kernel writes to it")
        if self._staging is not None:
            self._staging.check(written)
        self._written = written
        for array in self.arrays.values():
            if array.memory.settled is not self.stream:
                array.memory.use(self.stream, self.named)

    @property
    def waits(self) -> bool:
        """Whether `finish` waits for the work: on the CPU, or for host arrays (unless pinned, on a named stream)."""
        staging = self._staging
        needed = self.device.target == "cpu" or (staging is not None and (bool(staging.copied) or not self.named))
        return needed and not self.stream.capturing

    def finish(self) -> None:
        """If the call `waits`, update the host arrays that were written and raise any kernel's error."""
        hand_back(self.arrays.values(), self.stream, self.named)
        if self._staging is not None:
            self._staging.copy_back(self._written)
        if self.waits:
            self.stream.synchronize()


def _common_device(arrays: Mapping[str, DeviceArray]) -> Device | None:
    device, first = None, ""
    for name, array in arrays.items():
        if device is None:
            device, first = array.device, name
        elif array.device is not device:
            raise LaunchError(f"argument {first!r} is on {device}, but argument {name!r} is on {array.device}")
        if 0 not in array.shape and not layout.is_aligned(array.pointer, array.shape, array.strides, array.dtype):
            raise LaunchError(f"argument {name!r} is not aligned for its dtype, {array.dtype}; pass a copy")
    return device
