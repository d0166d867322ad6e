"""Host arrays as kernel arguments: used in place where the device can reach them, else copied there and back."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import numpy as np

from bytewarp.errors import LaunchError
from bytewarp.runtime.memory import layout
from bytewarp.runtime.memory.allocation import Allocation
from bytewarp.runtime.memory.copies import download, duplicate, map_pinned
from bytewarp.runtime.memory.layout import HostArray
from bytewarp.runtime.memory.pageable import Transfer
from bytewarp.runtime.memory.view import View
from bytewarp.runtime.streams.stream import Stream

_WIDEST_ACCESS = 16
_MIN_SKIPPED_BYTES = 1 << 20
"""A smaller array is uploaded in less time than it takes to prove that needless."""


class _Host(NamedTuple):
    """A host argument, at `pointer` and within the bytes [low, high)."""

    low: int
    high: int
    pointer: int
    name: str
    array: HostArray

    @property
    def addressable(self) -> bool:
        array = self.array
        return array.dtype.isnative and layout.is_aligned(self.pointer, array.shape, array.strides, array.dtype)


class Staging:
    """Makes named host arrays available to work on a stream, as `views`. They have their elements after `upload`."""

    def __init__(self, arrays: Mapping[str, HostArray], stream: Stream) -> None:
        self.views: dict[str, View] = {}
        self.copied: dict[str, HostArray] = {}
        self._stream = stream
        self._separated: list[tuple[_Host, _Host]] = []
        self._uploads: list[tuple[set[str], Transfer]] = []
        hosts = []
        for name, array in arrays.items():
            if array.dtype.hasobject or not array.itemsize:
                raise LaunchError(f"argument {name!r} has dtype {array.dtype}, which kernels cannot use")
            pointer = layout.address_of(array)
            hosts.append(
                _Host(*layout.byte_range(pointer, array.shape, array.strides, array.itemsize), pointer, name, array)
            )
        shareable = []
        for host in hosts:
            if not host.addressable:
                self._copy_elements(host)
                self._separated += [(host, other) for other in hosts if other is not host]
            elif (mapped := map_pinned(host.array, stream)) is not None:
                self.views[host.name] = mapped
            else:
                shareable.append(host)
        for group in _overlapping_groups(shareable):
            if len(group) == 1 and _is_sparse(group[0]):
                self._copy_elements(group[0])
            else:
                self._copy_bytes(group)

    def _note_copy(self, host: _Host) -> None:
        if self._stream.capturing:
            raise LaunchError(
                f"argument {host.name!r} is a host array that needs copying, which a graph cannot record; "
                "pass a device array or a pinned one"
            )
        self.copied[host.name] = host.array

    def _copy_elements(self, host: _Host) -> None:
        self._note_copy(host)
        view = self.views[host.name] = duplicate(host.array, None, self._stream)
        view.readonly = not host.array.flags.writeable

    def _copy_bytes(self, group: list[_Host]) -> None:
        """Mirror the range of bytes that the arrays span, so that they overlap on the device as on the host."""
        for host in group:
            self._note_copy(host)
        low, high = group[0].low, max(host.high for host in group)
        padding = low % _WIDEST_ACCESS if len(group) > 1 else 0
        memory = Allocation(padding + high - low, self._stream)
        start = memory.pointer + padding
        self._uploads.append(({host.name for host in group}, Transfer(low, start, high - low, True, (group, memory))))
        for _, _, pointer, name, array in group:
            readonly = not array.flags.writeable
            self.views[name] = View(memory, start + pointer - low, array.shape, array.strides, array.dtype, readonly)

    def upload(self, is_overwritten: Callable[[str], bool]) -> None:
        """Copy to the device, but for a large array that shares no memory, and that the work will overwrite unread."""
        for (name, *others), transfer in self._uploads:
            if others or transfer.nbytes < _MIN_SKIPPED_BYTES or not is_overwritten(name):
                transfer.run(self._stream)
        self._uploads.clear()

    def check(self, written: Collection[str]) -> None:
        """Refuse to write where two arguments that share memory on the host do not on the device."""
        for odd, other in self._separated:
            if (odd.name in written or other.name in written) and np.shares_memory(odd.array, other.array):
                raise LaunchError(
                    f"argument {odd.name!r} is unaligned or byte-swapped, and overlaps {other.name!r} while one of "
                    "them is written; pass a copy"
                )

    def copy_back(self, written: Collection[str]) -> None:
        """Copy the written arrays' own elements to the host."""
        for name, array in self.copied.items():
            if name in written:
                download(array, self.views[name], self._stream, True)


def _is_sparse(host: _Host) -> bool:
    """Return whether copying the elements alone moves fewer bytes, and keeps apart only what was apart."""
    if host.high - host.low <= host.array.nbytes:
        return False
    reach = host.array.itemsize
    for stride, extent in sorted(zip(map(abs, host.array.strides), host.array.shape, strict=True)):
        if extent > 1 and stride < reach:
            return False
        reach += (extent - 1) * stride
    return True


def _overlapping_groups(hosts: list[_Host]) -> list[list[_Host]]:
    groups: list[list[_Host]] = []
    end = 0
    for host in sorted(hosts, key=lambda host: host.low):
        if host.low >= end:
            groups.append([])
        groups[-1].append(host)
        end = max(end, host.high)
    return groups
