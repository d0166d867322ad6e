"""Views arrays as batches of lines along one axis, and launches the kernels that work on those."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import bytewarp as bw
from bytewarp.core.arguments.facts import VECTOR_BYTES
from bytewarp.kernels.arrays import Array, Shape, ceil_divide, merge_axes, view

WARP, BLOCK = 32, 256
Options = tuple[tuple[str, Any], ...]


def has_warps(device: bw.Device) -> bool:
    """Say whether threads should work together. On the CPU that is right but slow, so each takes a piece of its own."""
    return device.target != "cpu"


@functools.lru_cache(maxsize=256)
def _configured(body: Any, options: Options) -> bw.Kernel:
    settings: dict[str, Any] = {**dict(options), "boundscheck": False}
    kernel: bw.Kernel = bw.kernel(body, **settings)
    return kernel


def block_for(threads: int, warps: bool) -> int:
    """Return a block size for independent threads. On the CPU, there must be enough blocks for all the cores."""
    return BLOCK if warps else min(BLOCK, max(threads // 64, 1))


class Queue(NamedTuple):
    """The stream that an algorithm runs on, and the options of its kernels."""

    stream: bw.Stream
    options: Options = ()

    @property
    def warps(self) -> bool:
        return has_warps(self.stream.device)

    @property
    def overlaps(self) -> bool:
        """Whether a launch can start while the one before it ends."""
        device = self.stream.device
        return device.target != "cpu" and device.compute_capability >= (9, 0)

    def empty(self, shape: tuple[int, ...], dtype: Any) -> bw.DeviceArray:
        return bw.empty(shape, dtype, stream=self.stream)

    def zeros(self, count: int, dtype: Any) -> bw.DeviceArray:
        """Return a vector that a kernel clears, so that a replay clears it too."""
        array = self.empty((count,), dtype)
        self.threads(_clear, ceil_divide(count, _CLEARED))(array)
        return array

    def blocks(self, body: Any, count: int, block: int, **options: Any) -> Any:
        """Return the launcher of `count` blocks of a device function."""
        return _configured(body, (*self.options, ("block", block), *options.items()))[count, block, self.stream]

    def threads(self, body: Any, count: int, **options: Any) -> Any:
        """Return the launcher of at least `count` threads of a device function."""
        block = block_for(count, self.warps)
        return _configured(body, (*self.options, *options.items()))[ceil_divide(count, block), block, self.stream]


_CLEARED = 8


def _clear(array: Array) -> None:
    for i in range(bw.global_id(), len(array), bw.global_size()):
        array[i] = 0


def as_lines(axis: int, *arrays: bw.DeviceArray) -> list[bw.DeviceArray]:
    """View arrays as batches of lines along one axis."""
    return as_batches((axis,), *arrays)


def as_batches(axes: tuple[int, ...], *arrays: bw.DeviceArray) -> list[bw.DeviceArray]:
    """View arrays with `axes` last, after one or more axes into which the others are merged as far as they can be."""

    def pick(values: Shape, chosen: Iterable[int]) -> Shape:
        return tuple([values[axis] for axis in chosen])

    others = [axis for axis in range(arrays[0].ndim) if axis not in axes]
    batch, *merged = merge_axes(pick(arrays[0].shape, others), *(pick(array.strides, others) for array in arrays))
    return [
        view(array, (*batch, *pick(array.shape, axes)), (*steps, *pick(array.strides, axes)))
        for array, steps in zip(arrays, merged, strict=True)
    ]


def line_count(lines: Array) -> int:
    count = 1
    for extent in lines.shape[:-1]:
        count *= extent
    return count


def line_of(lines: Array, number: int) -> Array:
    """Return one line of a batch, counting in C's order."""
    index: tuple[int, ...] = ()
    for extent in lines.shape[1:-1][::-1]:
        number, place = divmod(number, max(extent, 1))
        index = (place, *index)
    return lines[(number, *index)]


def runs_along(lines: bw.DeviceArray) -> bool:
    """Say whether neighbouring threads should share a line, because neighbouring lines are few or lie further apart."""
    steps = [abs(step) or math.inf for extent, step in zip(lines.shape, lines.strides, strict=True) if extent > 1]
    return line_count(lines) < WARP or abs(lines.strides[-1]) <= min(steps)


def vector_width(dtype: Any) -> int:
    """Return how many neighbouring elements a thread takes at once."""
    return min(1 << max(VECTOR_BYTES // dtype.itemsize, 1).bit_length() - 1, 8)


def is_aligned(lines: bw.DeviceArray) -> bool:
    """Say whether every line holds adjacent numbers, from an address that suits the widest loads and stores."""
    dense = lines.dtype.names is None and lines.strides[-1] == lines.itemsize
    return dense and not math.gcd(lines.pointer, *lines.strides[:-1]) % VECTOR_BYTES


def take_ticket(tickets: Array) -> int:
    """Number the blocks in the order in which they start, so that a block may wait for any with a lower number."""
    ticket = bw.shared(1, tickets.dtype)
    if bw.thread_idx.x == 0:
        ticket[0] = bw.atomic.add(tickets, 0, 1)
    bw.sync_threads()
    return int(ticket[0]) & 0x7FFFFFFF
