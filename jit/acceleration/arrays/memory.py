"""The buffers that one call knows, with the reuse of dead ones and the copies between host and device."""

from __future__ import annotations

import functools
import mmap
import os
import sys
from typing import Any

import numpy as np

from bytewarp.acceleration.arrays.buffers import UNREFERENCED, Array, Shape, range_of, region_of, root_of
from bytewarp.acceleration.arrays.nodes import Buffer, Node
from bytewarp.acceleration.arrays.orders import Order
from bytewarp.acceleration.report import CallReport
from bytewarp.runtime import Device, DeviceArray
from bytewarp.runtime.memory import layout

_spare_roots: dict[Any, list[Array]] = {}
"""Arrays that only ever stood for elements on a device. They hold no pages, and save mapping and unmapping others."""

_RECENT = 24
_MAX_SPARE_LAYOUTS = 64
_MAX_STEADY_LAYOUTS = 4
"""With more layouts than this, a new one suggests that sizes are changing, so that dead buffers will not be reused."""
_SWEEP_BYTES, _SWEEP_COUNT = 256 << 20, 64


@functools.lru_cache(maxsize=256)
def _pattern(order: tuple[int, ...]) -> Array:
    return np.empty((2,) * len(order), bool).transpose(np.argsort(order))


def _empty(key: tuple[Shape, np.dtype[Any], Order]) -> Array:
    shape, dtype, order = key
    try:
        return _spare_roots[key].pop()
    except LookupError:
        return np.empty(shape, dtype) if order is None else np.empty_like(_pattern(order), dtype, shape=shape)


def may_alias(one: Array, other: Array) -> bool:
    """Say whether a write to one of two root arrays may show in the other, as it does in two maps of a file."""
    if np.may_share_memory(one, other):
        return True
    roots = one, other
    maps = [root.base.obj if isinstance(root.base, memoryview) else root.base for root in roots]
    if not all(isinstance(each, mmap.mmap) for each in maps) or maps[0] is maps[1]:
        return False
    if not any(root.flags.writeable for root in roots):
        return False
    try:
        return os.path.samefile(*(root.filename for root in roots))  # type: ignore[attr-defined]
    except (AttributeError, OSError, TypeError):  # Only a `numpy.memmap` knows its file, and that may be gone.
        return True


class BufferTable:
    """One call's buffers. With `mirrored`, the device has memory of its own; otherwise kernels use the host's."""

    def __init__(self, device: Device, mirrored: bool, report: CallReport) -> None:
        self.device = device
        self.mirrored = mirrored
        self.report = report
        self.buffers: dict[int, Buffer] = {}
        """The buffers, by the identity of the root."""
        self.waiting: dict[Buffer, None] = {}
        """The buffers that have a pending expression."""
        self._recent: dict[tuple[Any, ...], list[Buffer]] = {}
        self._layouts: set[tuple[Any, ...]] = set()
        self._latest: list[Buffer] = []
        self.has_borrowed_memory = False
        """Some root does not own its memory, which other arrays, or a file, may therefore share."""
        self._spare_bytes, self._spare_count = _SWEEP_BYTES, _SWEEP_COUNT

    def find(self, array: Array) -> Buffer | None:
        return self.buffers.get(id(array if array.base is None else root_of(array)))

    def escape(self, array: Array) -> None:
        if (buffer := self.find(array)) is not None:
            buffer.escape()

    def aliases(self, array: Array) -> bool:
        """Say whether an array that has no buffer may share memory with one."""
        root = root_of(array)
        if root.flags.owndata and not self.has_borrowed_memory:
            return False
        return any(may_alias(root, buffer.root) for buffer in self.buffers.values())

    def register(self, root: Array, private: bool = False) -> Buffer:
        if self._spare_bytes < 0 or self._spare_count < 0:
            self._sweep()
        if not private:
            self.report.effect()  # The host may have just filled it.
        buffer = self.buffers[id(root)] = Buffer(root, private)
        self.has_borrowed_memory |= not buffer.owns
        self._spare_count -= 1
        if not private:
            self.charge(buffer)
            self._release_dead(buffer)
        return buffer

    def _release_dead(self, newest: Buffer) -> None:
        """Free what NumPy made lately and has died. Its next result then gets the same pages, and not fresh ones."""
        for buffer in self._latest:
            if buffer.is_dead():
                self.buffers.pop(id(buffer.root), None)
        self._latest = [*(each for each in self._latest[-_RECENT:] if id(each.root) in self.buffers), newest]

    def charge(self, buffer: Buffer) -> None:
        """Count a buffer's memory as in use. One that is only ever fused into others takes none."""
        self._spare_bytes -= buffer.high - buffer.low

    def new(self, shape: Shape, dtype: np.dtype[Any], order: Order = None) -> Buffer:
        """Return the buffer of an array with arbitrary elements. One that has died saves two allocations."""
        key = shape, dtype, order
        for buffer in self._recent.get(key, ()):
            if sys.getrefcount(buffer.root) == UNREFERENCED:
                buffer.version += 1
                buffer.sent = buffer.low, buffer.high
                buffer.written.clear()
                buffer.keeper = []
                self.forget_expression(buffer)
                return buffer
        if not self.mirrored and key not in self._layouts:
            self._layouts.add(key)
            if len(self._layouts) > _MAX_STEADY_LAYOUTS:  # Freed pages suit any size, and fresh ones fault.
                self._spare_count -= 2 * _SWEEP_COUNT
        buffer = self.register(_empty(key), private=True)
        recent = self._recent.setdefault(key, [])
        recent.append(buffer)
        del recent[:-_RECENT]
        return buffer

    def forget_expression(self, buffer: Buffer) -> None:
        if buffer.pending is not None:
            buffer.pending.buffer = None
            buffer.pending = None
            del self.waiting[buffer]

    def living(self) -> list[Buffer]:
        """Return the buffers that still wait for their elements, after dropping those that have died."""
        for buffer in list(self.waiting):
            if buffer.is_dead():
                self.forget_expression(buffer)
        return list(self.waiting)

    def spare_roots(self) -> None:
        """Leave the dead arrays that the host never used to later calls."""
        for key, some in self._recent.items() if self.mirrored else ():
            if dead := [buffer for buffer in some if buffer.is_dead() and not buffer.touched]:
                if len(_spare_roots) >= _MAX_SPARE_LAYOUTS:
                    _spare_roots.clear()
                some[:] = [buffer for buffer in some if buffer not in dead]
                roots = [self.buffers.pop(id(buffer.root)).root for buffer in dead]
                _spare_roots[key] = [*_spare_roots.pop(key, ()), *roots][:_RECENT]

    def _sweep(self) -> None:
        self.report.effect()
        self.living()
        self.spare_roots()
        self._latest.clear()
        self.buffers = {key: buffer for key, buffer in self.buffers.items() if not buffer.is_dead()}
        kept = {key: [each for each in some if id(each.root) in self.buffers] for key, some in self._recent.items()}
        self._recent = {key: some for key, some in kept.items() if some}
        self._spare_bytes = _SWEEP_BYTES + sum(
            each.high - each.low for each in self.buffers.values() if each.storage is not None
        )
        self._spare_count = _SWEEP_COUNT + len(self.buffers)

    def forget(self) -> None:
        """Drop every buffer but those of the caller's device arrays. The host must be up to date."""
        self.buffers = {key: buffer for key, buffer in self.buffers.items() if buffer.external}
        self._recent.clear()
        self._latest.clear()
        self.has_borrowed_memory = False

    def vector(self, node: Node, overwritten: bool = False) -> DeviceArray:
        """Return the flat vector that a LOAD indexes, with the elements that it needs on the device."""
        buffer = node.buffer
        assert buffer is not None
        flat = buffer.flats.get(node.dtype)
        if flat is None:
            if buffer.storage is None and buffer.private:
                self.charge(buffer)
            flat = buffer.flat(node.dtype, self.device, self.mirrored)
        if self.mirrored and buffer.sent != (buffer.low, buffer.high):
            array = node.array
            whole = overwritten and not node.arguments and layout.is_dense(array.shape, array.strides, array.itemsize)
            buffer.send(*range_of(array), self.report, whole)
        return flat

    def view(self, node: Node, overwritten: bool = False) -> DeviceArray:
        """Return a LOAD's array on the device."""
        self.vector(node, overwritten)
        assert node.buffer is not None
        return node.buffer.view(region_of(node.array), node.dtype)

    def wrote(self, node: Node) -> None:
        """Note that a kernel writes a LOAD's array."""
        buffer = node.buffer
        assert buffer is not None
        buffer.version += 1
        buffer.reads = 0
        if self.mirrored:
            array = node.array
            self.report.fetched += buffer.mark((node.address, array.shape, array.strides, array.itemsize))
