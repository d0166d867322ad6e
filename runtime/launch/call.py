"""The array arguments of one launch: where it runs, on which stream, and what must happen before and after."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any

from bytewarp.errors import LaunchError
from bytewarp.runtime.devices.device import Device
from bytewarp.runtime.devices.selection import current_device
from bytewarp.runtime.exchange import autograd
from bytewarp.runtime.exchange.staging import Staging
from bytewarp.runtime.memory import layout
from bytewarp.runtime.memory.array import DeviceArray, borrow, read_array
from bytewarp.runtime.memory.copies import hand_back
from bytewarp.runtime.streams.stream import Stream, as_stream, choose_stream, chosen_stream


class Call:
    """Reads named arrays of any library into `arrays`, all on `device`. Queue work between `begin` and `finish`.

    `name` is what autograd's errors call the work. With `upload=False`, host arrays have their elements only after
    `upload`.
    """

    def __init__(
        self, arrays: Mapping[str, Any], stream: object = None, name: str = "a launch", *, upload: bool = True
    ) -> None:
        self._name, self._given = name, arrays
        requested = chosen_stream.get() if stream is None else None if isinstance(stream, int) else as_stream(stream)
        self.arrays: dict[str, DeviceArray] = {}
        self._written: Collection[str] = ()
        hosts = {}
        device: Device | None = None
        producer = None
        for key, array in arrays.items():
            if type(array) is not DeviceArray:
                array = read_array(array, f"argument {key!r}", requested)
            self.arrays[key] = array  # A host array only holds its place in the order.
            if not isinstance(array, DeviceArray):
                hosts[key] = array
                continue
            if device is None:
                device, first = array.device, key
            elif array.device is not device:
                raise LaunchError(f"argument {first!r} is on {device}, but argument {key!r} is on {array.device}")
            if not layout.is_aligned(array.pointer, array.shape, array.strides, array.dtype) and array.size:
                raise LaunchError(f"argument {key!r} is not aligned for its dtype, {array.dtype}; pass a copy")
            producer = producer or array.memory.producer
        if device is None:
            device = current_device() if stream is None or requested is None else requested.device
        self.device = device
        self.stream: Stream
        self.stream, self.named = choose_stream(stream, device, producer)
        self._staging = Staging(hosts, self.stream) if hosts else None
        if self._staging is not None:
            self.arrays.update((key, DeviceArray.of(view)) for key, view in self._staging.views.items())
        if upload:
            self.upload()

    def upload(self, is_overwritten: Callable[[str], bool] = lambda name: False) -> None:
        """Copy the host arrays to the device. One whose every byte the work writes, and never reads, may be skipped."""
        if self._staging is not None:
            self._staging.upload(is_overwritten)

    def include(self, key: str, array: Any) -> None:
        """Add an array that must be used where it is, before `begin`."""
        self._given, self.arrays[key] = {**self._given, key: array}, borrow(array)
        if self.arrays[key].device is not self.device:
            raise LaunchError(f"{key} is on {self.arrays[key].device}, but {self._name} runs on {self.device}")

    def begin(self, written: Collection[str], restores: bool = False) -> None:
        """Check that the arrays with these names may be written, and order the stream after earlier work on all.

        Autograd is not told of work that `restores` what it has written.
        """
        for name in written:
            if self.arrays[name].readonly:
                raise LaunchError(f"argument {name!r} is read-only, but the kernel writes to it")
        if self._staging is not None:
            self._staging.check(written)
        self._written = written
        if not restores:
            autograd.record(self._name, self._given.values(), [self._given[name] for name in written], self.stream)
        for array in self.arrays.values():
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
