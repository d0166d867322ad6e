"""Adds values into the bins that their places choose, in several copies of the bins, which the caller then sums."""

from __future__ import annotations

import bytewarp as bw
from bytewarp.kernels.algorithms.lines import BLOCK, Queue
from bytewarp.kernels.arrays import Array, ceil_divide

_MAX_COPIES = 256
_MIN_VALUES_PER_BIN = 8


def count_copies(device: bw.Device, warps: bool, values: int, bins: int) -> int:
    return max(min(_MAX_COPIES if warps else device.multiprocessors, values // (_MIN_VALUES_PER_BIN * bins)), 1)


def _add_each(places: Array, values: Array, bins: Array, step: int, size: int, copies: int) -> None:
    """Neighbouring threads add to different copies of the bins, so that few wait for each other."""
    i = bw.global_id()
    if i < len(places) and places[i] >= 0:
        bw.atomic.add(bins, i % copies * size + places[i], values[i * step])


def _add_share(places: Array, values: Array, bins: Array, step: int, size: int, copies: int) -> None:
    """Each thread has a copy of the bins to itself."""
    copy, share = bw.global_id(), ceil_divide(len(places), copies)
    for i in range(copy * share, min((copy + 1) * share, len(places))):
        if places[i] >= 0:
            bins[copy * size + places[i]] += values[i * step]


def add_to_bins(
    warps: bool, queue: Queue, places: bw.DeviceArray, values: bw.DeviceArray, bins: bw.DeviceArray
) -> None:
    """Add a value for each place, or one for all, to bins with a row for each copy. A negative place is left out."""
    copies, size = bins.shape
    if warps:
        launch = queue.blocks(_add_each, ceil_divide(len(places), BLOCK), BLOCK)
    else:
        launch = queue.blocks(_add_share, copies, 1)
    launch(places, values, bins.reshape(-1), int(len(values) > 1), size, copies)
