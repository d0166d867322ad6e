"""Scans lines: in one pass where blocks can share them, and otherwise piece by piece after a reduction.

The single pass is a decoupled look-back (Merrill and Garland, 2016) over a fixed tree, so that floats round alike in
every run. Level 0 has each tile's total, and each entry of a higher level covers 32 of the level below. A tile reads
one group of entries at each level, and the tile that completes a group publishes its total.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

import bytewarp as bw
from bytewarp.kernels.algorithms.elements import Operator, value_of, write
from bytewarp.kernels.algorithms.lines import (
    WARP,
    Queue,
    is_aligned,
    line_count,
    line_of,
    runs_along,
    take_ticket,
    vector_width,
)
from bytewarp.kernels.algorithms.reduction import Team, extend, plan_lines, reduce_pieces, scan_lanes, tree
from bytewarp.kernels.arrays import Array, ceil_divide

_WARPS, _ROUNDS = 7, 8
_MIN_TILED_LENGTH = 2 * WARP
_MAX_TILED_ITEMSIZE = 256
_LEVEL_BITS = 5
_READY = np.uint64(1 << 32)
"""Each 32 bits of an entry share a word with this flag, so a reader needs no fence."""


class Tiling(NamedTuple):
    """Each lane of `warps` warps holds `rounds` runs of `width` elements. One more warp looks back."""

    warps: int
    rounds: int
    width: int
    levels: int
    aligned: bool

    @property
    def size(self) -> int:
        return self.warps * self.rounds * WARP * self.width


def _word_count(dtype: np.dtype[Any]) -> int:
    return ceil_divide(dtype.itemsize, 4)


def _publish(entry: Array, value: Any, dtype: np.dtype[Any]) -> None:
    cell = bw.local(4, dtype)
    words = cell.view(np.uint32)
    for n in bw.unroll(_word_count(dtype)):
        words[n] = 0
    write(cell, 0, value)
    for n in bw.unroll(_word_count(dtype)):
        bw.atomic.store(entry, n, _READY | np.uint64(words[n]))


def _await(entry: Array, dtype: np.dtype[Any]) -> Any:
    cell = bw.local(4, dtype)
    for n in bw.unroll(_word_count(dtype)):
        word = bw.atomic.load(entry, n)
        while word < _READY:
            word = bw.atomic.load(entry, n)
        cell.view(np.uint32)[n] = np.uint32(word)
    return value_of(cell[0], dtype)


def _look_back(operator: Operator, entries: Array, tile: int, totals: Array, before: Array, tiling: Tiling) -> None:
    """Scan the warps' `totals`, and put in `before` the total of the earlier entries in the group at each level.

    Lane 0 publishes, and never calls the operator. So an operator that raises leaves no other block waiting for ever.
    """
    lane, dtype = bw.warp.lane(), operator.dtype
    running = scan_lanes(operator, value_of(totals[min(lane, tiling.warps - 1)], dtype), tiling.warps)
    if lane < tiling.warps:
        write(totals, lane, running)
    total, completes = bw.warp.shuffle(running, tiling.warps - 1), True
    for level in range(tiling.levels):
        entry = tile >> _LEVEL_BITS * level
        place = entry % WARP
        if completes and lane == 0:
            _publish(entries[level, entry], total, dtype)
        completes = completes and place == WARP - 1
        value = _await(entries[level, entry - place + lane], dtype) if lane < place else total
        running = scan_lanes(operator, value, WARP if completes else place)
        if lane == place - 1:
            write(before, level, running)
        total = bw.warp.shuffle(running, WARP - 1)


def _read_run(operator: Operator, line: Array, first: int, tiling: Tiling) -> Any:
    """Return the values of a run. Past the line's end, the last element stands in, which affects no result."""
    if first + tiling.width <= len(line):
        return operator.read(line, first, tiling.width, tiling.aligned)
    return tuple([operator.read(line, min(first + n, len(line) - 1), 1)[0] for n in range(tiling.width)])


def _write_run(line: Array, first: int, values: Any, tiling: Tiling) -> None:
    if tiling.aligned and first + tiling.width <= len(line):
        bw.store(line, first, values)
    else:
        for n, value in enumerate(values):
            if first + n < len(line):
                write(line, first + n, value)


def _scan_tiles(
    operator: Operator, lines: Array, out: Array, tickets: Any, entries: Any, tiling: bw.Const[Tiling]
) -> None:
    dtype, warp, lane = operator.dtype, bw.warp.index(), bw.warp.lane()
    totals, before = bw.shared(tiling.warps, dtype), bw.shared(max(tiling.levels, 1), dtype)
    number, tile = bw.block_idx.x, 0
    if tiling.levels:
        number, tile = divmod(take_ticket(tickets), max(entries.shape[2], 1))
    line, target = line_of(lines, number), line_of(out, number)
    start = tile * tiling.size + (warp * tiling.rounds * WARP + lane) * tiling.width
    starts = [start + n * WARP * tiling.width for n in range(tiling.rounds)]
    if warp == tiling.warps:
        bw.sync_threads()
        _look_back(operator, entries[number] if tiling.levels else None, tile, totals, before, tiling)
        bw.sync_threads()
        return
    runs, total = [], None
    for values in [_read_run(operator, line, first, tiling) for first in starts]:
        running = scan_lanes(operator, tree(operator, values))
        earlier = bw.warp.shuffle_up(running, 1)
        run = [extend(operator, total, operator(earlier, values[0]) if lane else values[0])]
        for value in values[1:]:
            run.append(operator(run[-1], value))
        runs.append(run)
        total = extend(operator, total, bw.warp.shuffle(running, WARP - 1))
    if lane == 0:
        write(totals, warp, total)
    bw.sync_threads()
    bw.sync_threads()
    carry = None
    for level in bw.unroll(tiling.levels - 1, -1, -1):
        if (tile >> _LEVEL_BITS * level) % WARP:
            carry = extend(operator, carry, value_of(before[level], dtype))
    if warp:
        carry = extend(operator, carry, value_of(totals[warp - 1], dtype))
    for first, run in zip(starts, runs, strict=True):
        _write_run(target, first, [extend(operator, carry, value) for value in run], tiling)


def _scan_in_tiles(queue: Queue, operator: Operator, lines: bw.DeviceArray, out: bw.DeviceArray) -> None:
    count, length, words = line_count(lines), lines.shape[-1], _word_count(operator.dtype)
    width = vector_width(max(lines.dtype, out.dtype, key=lambda dtype: dtype.itemsize))
    rounds = max(min(_ROUNDS, 4 * _ROUNDS // (width * words)), 1)
    tiling = Tiling(_WARPS, rounds, width, 0, is_aligned(lines) and is_aligned(out))
    smaller = tiling._replace(warps=1, rounds=min(rounds, 2)), tiling._replace(warps=4, rounds=min(rounds, 4))
    tiling = next((each for each in smaller if length <= each.size), tiling)
    tiles, tickets, entries = ceil_divide(length, tiling.size), None, None
    if tiles > 1:
        tiling = tiling._replace(levels=ceil_divide((tiles - 1).bit_length(), _LEVEL_BITS))
        state = queue.zeros(1 + count * tiling.levels * tiles * words, np.uint64)
        tickets, entries = state[:1], state[1:].reshape(count, tiling.levels, tiles, words)
    # Three blocks hide each other's waits. A Python function or a wide value may need more registers than that leaves.
    min_blocks = 3 if isinstance(operator.function, np.ufunc) and words <= 2 else 1
    launch = queue.blocks(_scan_tiles, count * tiles, (tiling.warps + 1) * WARP, min_blocks=min_blocks)
    launch(operator, lines, out, tickets, entries, tiling)


def _scan_pieces(operator: Operator, lines: Array, out: Array, carries: Any, piece: int) -> None:
    part, number = divmod(bw.global_id(), max(line_count(lines), 1))
    start = part * piece
    if start < lines.shape[-1]:
        line, target = line_of(lines, number), line_of(out, number)
        carry = operator.read(line_of(carries, number), part - 1, 1)[0] if carries is not None and part else None
        total = operator.read(line, start, 1)[0]
        write(target, start, extend(operator, carry, total))
        for i in range(start + 1, min(start + piece, len(line))):
            total = operator(total, operator.read(line, i, 1)[0])
            write(target, i, extend(operator, carry, total))


def scan_lines(
    queue: Queue, operator: Operator, lines: bw.DeviceArray, out: bw.DeviceArray, serial: bool = False
) -> None:
    """Write the running totals of each line to `out`, which may be `lines`. With `serial`, nothing is regrouped."""
    length, carries = lines.shape[-1], None
    tiled = queue.warps and length >= _MIN_TILED_LENGTH and operator.dtype.itemsize <= _MAX_TILED_ITEMSIZE
    if tiled and not serial and runs_along(lines):
        return _scan_in_tiles(queue, operator, lines, out)
    team, piece = (Team(), length) if serial else plan_lines(queue, operator, lines)
    if piece < length:
        carries = reduce_pieces(queue, operator, lines, team, piece)
        scan_lines(queue, operator, carries, carries)
    queue.threads(_scan_pieces, line_count(lines) * ceil_divide(length, piece))(operator, lines, out, carries, piece)
