"""Stream compaction: counts the chosen elements of each piece, scans the counts, and then copies the elements."""

from __future__ import annotations

from typing import Any

import numpy as np

import bytewarp as bw
from bytewarp.core.replay import abort_recording
from bytewarp.kernels.algorithms.elements import Operator, value_of, write
from bytewarp.kernels.algorithms.lines import WARP, Queue
from bytewarp.kernels.algorithms.scanning import scan_lines
from bytewarp.kernels.arrays import Array, ceil_divide

_PIECE = 2048
_ROUNDS = 8


def _compact(chosen: Any, x: Array, ends: Array, out: Any, places: bw.Const[bool], lanes: bw.Const[int]) -> None:
    """With no `out`, count each piece's chosen elements into `ends`. Otherwise write them, or their `places`."""
    part, lane = divmod(bw.global_id(), lanes)
    if part >= len(ends):
        return
    found = ends[part - 1] if out is not None and part else np.uint64(0)
    stop, rounds = min((part + 1) * _PIECE, len(x)), _ROUNDS if lanes > 1 else 1
    for first in range(part * _PIECE, stop, lanes * rounds):
        indices = [first + n * lanes + lane for n in range(rounds)]
        for i, holds in [(i, bool(chosen(x, min(i, stop - 1))) & (i < stop)) for i in indices]:
            votes = bw.warp.ballot(holds) if lanes > 1 else np.uint32(holds)
            target = found + np.uint32(bw.bits.popcount(votes & bw.warp.lanes_below())) if lanes > 1 else found
            if out is not None and holds and target < len(out):
                write(out, target, i if places else value_of(x[i], x.dtype))
            found += np.uint32(bw.bits.popcount(votes))
    if out is None and lane == 0:
        ends[part] = found


class Selection:
    """The elements of a vector for which `chosen(x, i)` holds. Making it waits for their `count`."""

    def __init__(self, queue: Queue, chosen: Any, x: bw.DeviceArray) -> None:
        self.count, self._lanes = 0, WARP if queue.warps else 1
        if len(x):
            ends = queue.empty((1, ceil_divide(len(x), _PIECE)), np.uint64)
            self._launch, self._arguments = queue.threads(_compact, ends.size * self._lanes), (chosen, x, ends[0])
            self._launch(*self._arguments, None, False, self._lanes)
            scan_lines(queue, Operator(np.add, ends.dtype), ends, ends)
            abort_recording("the size of a result depends on the elements")
            self.count = int(ends[0, -1:].to_host(stream=queue.stream)[0])

    def write(self, out: bw.DeviceArray, places: bool = False) -> None:
        """Write the chosen elements in their order, or with `places` their indices."""
        if self.count:
            self._launch(*self._arguments, out, places, self._lanes)
