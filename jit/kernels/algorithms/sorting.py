"""Sorts lines stably: short ones by ranking each element, and others by their digits, from the lowest up."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

import bytewarp as bw
from bytewarp.kernels.algorithms.elements import Operator
from bytewarp.kernels.algorithms.keys import DIGITS, KeyOrder, order_of
from bytewarp.kernels.algorithms.lines import Queue, line_count, line_of
from bytewarp.kernels.algorithms.onesweep import Sweeps
from bytewarp.kernels.algorithms.scanning import scan_lines
from bytewarp.kernels.arrays import Array, ceil_divide

_MAX_RANKED_LENGTH = 192
_PIECE = 1 << 16


def _rank(lines: Array, keys: Any, origins: Any, order: bw.Const[KeyOrder]) -> None:
    number, i = divmod(bw.global_id(), max(lines.shape[-1], 1))
    if number < line_count(lines):
        line = line_of(lines, number)
        key, rank = order.key(line[i]), np.uint32(0)
        for j in range(len(line)):
            other = order.key(line[j])
            rank += np.uint32((other < key) | (other == key) & (j < i))
        if keys is not None:
            line_of(keys, number)[rank] = line[i]
        if origins is not None:
            line_of(origins, number)[rank] = i


def _count_piece(keys: Array, counts: Array, place: int, order: bw.Const[KeyOrder]) -> None:
    number, part = divmod(bw.global_id(), counts.shape[2])
    if number < len(counts):
        own = bw.local(DIGITS, np.uint32)
        own[:] = 0
        for bits in line_of(keys, number)[part * _PIECE : (part + 1) * _PIECE]:
            own[order.digit(bits, place)] += 1
        counts[number, :, part] = own


def _move_piece(
    keys: Array, origins: Any, moved_keys: Any, moved_origins: Any, ends: Array, place: int, order: bw.Const[KeyOrder]
) -> None:
    """Fill each digit's stretch from its end, with the keys from last to first."""
    number, part = divmod(bw.global_id(), ends.shape[2])
    if number < len(ends):
        line, own = line_of(keys, number), bw.local(DIGITS, ends.dtype)
        own[:] = ends[number, :, part]
        for i in range(min((part + 1) * _PIECE, len(line)) - 1, part * _PIECE - 1, -1):
            digit = order.digit(line[i], place)
            target = own[digit] = own[digit] - 1
            if moved_keys is not None:
                line_of(moved_keys, number)[target] = line[i]
            if moved_origins is not None:
                line_of(moved_origins, number)[target] = i if origins is None else line_of(origins, number)[i]


def _pass_in_pieces(queue: Queue, order: KeyOrder, place: int, keys: bw.DeviceArray, *others: Any) -> None:
    """Do as `Sweeps` does, with a thread for each piece of a line."""
    count, pieces = line_count(keys), ceil_divide(keys.shape[-1], _PIECE)
    counts = queue.empty((count, DIGITS, pieces), _index_type(keys))
    queue.threads(_count_piece, count * pieces)(keys, counts, place, order)
    scan_lines(queue, Operator(np.add, counts.dtype), counts.reshape(count, -1), counts.reshape(count, -1))
    queue.threads(_move_piece, count * pieces)(keys, *others, counts, place, order)


def _index_type(lines: bw.DeviceArray) -> np.dtype[Any]:
    return np.dtype(np.uint32 if lines.shape[-1] < 1 << 32 else np.uint64)


def _stages(queue: Queue, like: bw.DeviceArray, dtype: Any, passes: int, final: bw.DeviceArray | None) -> list[Any]:
    """Return the array that each pass writes. Two take turns, and `final` is one of them if it is dense."""
    if passes == 1:
        return [final]
    reusable = final is not None and final.dtype == dtype and final.is_contiguous()
    pair = queue.empty(like.shape, dtype), final if reusable or passes == 2 else queue.empty(like.shape, dtype)
    return [*(pair[place % 2] for place in range(passes - 1)), final]


def sort_lines(
    queue: Queue, lines: bw.DeviceArray, keys: bw.DeviceArray | None, origins: bw.DeviceArray | None
) -> None:
    """Write the sorted lines to `keys`, and where each element was to `origins`. Either may be None."""
    order, index = order_of(lines.dtype), _index_type(lines)
    lines, keys = lines.view(order.bits), None if keys is None else keys.view(order.bits)
    if lines.shape[-1] <= _MAX_RANKED_LENGTH:
        queue.threads(_rank, lines.size)(lines, keys, origins, order)
        return
    move: Any = functools.partial(_pass_in_pieces, queue, order)
    if queue.warps:
        move = Sweeps(queue, lines, order, 0 if origins is None else index.itemsize)
    key_stages = _stages(queue, lines, lines.dtype, order.places, keys)
    origin_stages = [None] * order.places if origins is None else _stages(queue, lines, index, order.places, origins)
    sources = lines, None
    for place, targets in enumerate(zip(key_stages, origin_stages, strict=True)):
        move(place, *sources, *targets)
        sources = targets
