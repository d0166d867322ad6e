"""Adds values into the bins that their places choose: first into several copies of the bins, which are then summed."""

from __future__ import annotations

from typing import Any

import bytewarp as bw
from bytewarp.kernels.algorithms.lines import BLOCK, Queue
from bytewarp.kernels.arrays import Array, ceil_divide

_MAX_COPIES = 256
_MIN_VALUES_PER_BIN = 8


def _value_at(values: tuple[Array, ...], i: int) -> Any:
    return values[0][min(i, len(values[0]) - 1)] if values else 1


def _add_each(places: Array, values: Any, bins: Array, size: int, copies: int) -> None:
    """Neighbouring threads add to different copies of the bins, so that few wait for each other."""
    i = bw.global_id()
    if i < len(places) and places[i] >= 0:
        bw.atomic.add(bins, i % copies * size + places[i], _value_at(values, i))


def _add_share(places: Array, values: Any, bins: Array, size: int, copies: int) -> None:
    """Each thread has a copy of the bins to itself."""
    copy, share = bw.global_id(), ceil_divide(len(places), copies)
    for i in range(copy * share, min((copy + 1) * share, len(places))):
        if places[i] >= 0:
            bins[copy * size + places[i]] += _value_at(values, i)


def _sum_copies(bins: Array, totals: Array) -> None:
    if (i := bw.global_id()) < len(totals):
        totals[i] = bins[i :: len(totals)].sum()


def add_to_bins(warps: bool, queue: Queue, places: Array, *arrays: Array) -> None:
    """Fill the last array with the count of each place, or the sum of its values. A negative place is left out.

    The values, if given, are one for each place or one for all.
    """
    values, totals = arrays[:-1], arrays[-1]
    size, most = len(totals), _MAX_COPIES if warps else queue.stream.device.multiprocessors
    copies = max(min(most, len(places) // (_MIN_VALUES_PER_BIN * size)), 1)
    bins = queue.zeros(copies * size, totals.dtype)
    if warps:
        queue.blocks(_add_each, ceil_divide(len(places), BLOCK), BLOCK)(places, values, bins, size, copies)
    else:
        queue.blocks(_add_share, copies, 1)(places, values, bins, size, copies)
    queue.threads(_sum_copies, size)(bins, totals)
