"""Reduces lines and segments. No operator needs an identity, and the shape alone decides how elements are grouped."""

from __future__ import annotations

import operator as operators
from typing import Any, NamedTuple

import numpy as np

import bytewarp as bw
from bytewarp.kernels.algorithms.elements import Operator, value_of, write
from bytewarp.kernels.algorithms.lines import (
    BLOCK,
    WARP,
    Queue,
    is_aligned,
    line_count,
    line_of,
    runs_along,
    vector_width,
)
from bytewarp.kernels.arrays import Array, ceil_divide, view

_COMMUTATIVE = (np.add, np.multiply, np.maximum, np.minimum, np.logical_and, np.logical_or, operators.add)
_THREADS_PER_MULTIPROCESSOR = 2048
_ROUNDS = 4
_MAX_SERIAL_STEPS = 256
"""A longer run of additions to one float total would lose accuracy."""
_SEGMENT_CHUNK = 512
BAND = 256


class Team(NamedTuple):
    """The threads that fold one piece of a line. In a step, each reads `rounds` runs of `width` adjacent elements."""

    lanes: int = 1
    """One thread, a warp or a block."""
    width: int = 1
    rounds: int = 1
    commutes: bool = False

    @property
    def step(self) -> int:
        return self.lanes * self.width * self.rounds


def plan(
    device: bw.Device, warps: bool, lines: int, length: int, along: bool, width: int, commutes: bool
) -> tuple[Team, int]:
    """Return a team, and the length of the piece of a line that it folds. `along` is as `runs_along` gives it."""
    if not warps:
        team = Team(1, max(2 * width, 4), 1, commutes) if along and length >= 32 else Team()
        # Across lines, a short piece keeps the rows that neighbouring threads share in the cache.
        return team, team.step * _MAX_SERIAL_STEPS if along else 32
    # With wide loads and no shuffles in the loop, half as many threads keep the memory busy.
    wanted = device.multiprocessors * _THREADS_PER_MULTIPROCESSOR // (2 if along and commutes and width > 1 else 1)
    if along and length >= 2 * WARP:
        team = Team(BLOCK if length >= 4 * BLOCK and lines * WARP < wanted else WARP, width, _ROUNDS, commutes)
    else:
        team = Team(1, _ROUNDS, 1, commutes)
    steps = ceil_divide(length, team.step * ceil_divide(wanted, lines * team.lanes))
    return team, team.step * min(max(steps, 16 if team.lanes == 1 else 4), _MAX_SERIAL_STEPS)


def tree(combine: Any, values: Any) -> Any:
    """Combine a tuple of values pairwise."""
    if len(values) == 1:
        return values[0]
    return combine(tree(combine, values[: len(values) // 2]), tree(combine, values[len(values) // 2 :]))


def extend(combine: Any, total: Any, value: Any) -> Any:
    """Combine a value with the total of those before it, which is None if there are none."""
    return value if total is None else combine(total, value)


def scan_lanes(combine: Any, value: Any, count: int = WARP) -> Any:
    """Return the running totals of a warp's first `count` lanes. Lane 0 and the later lanes never call `combine`."""
    lane = bw.warp.lane()
    for distance in (1, 2, 4, 8, 16):
        other = bw.warp.shuffle_up(value, distance)
        if distance <= lane < count:
            value = combine(other, value)
    return value


def _fold_lanes(combine: Any, value: Any, count: int = WARP) -> Any:
    return bw.warp.shuffle(scan_lanes(combine, value, count), count - 1)


def _fold_serially(read: Any, combine: Any, start: int, stop: int) -> Any:
    total = read(start, 1)[0]
    for i in range(start + 1, stop):
        total = combine(total, read(i, 1)[0])
    return total


def _fold_in_thread(read: Any, combine: Any, start: int, stop: int, team: Team) -> Any:
    def step(first: int) -> Any:
        values = read(first, team.width)
        return values if team.commutes else (tree(combine, values),)

    total, rest = None, start
    if team.width > 1 and stop - start >= team.width:
        totals, rest = step(start), stop - (stop - start) % team.width
        for first in range(start + team.width, rest, team.width):
            totals = tuple([combine(each, value) for each, value in zip(totals, step(first), strict=True)])
        total = tree(combine, totals)
    return extend(combine, total, _fold_serially(read, combine, rest, stop)) if total is None or rest < stop else total


def _fold_in_warp(read: Any, combine: Any, start: int, stop: int, team: Team, jump: int = 1, tail: bool = True) -> Any:
    """Fold one in every `jump` of a warp's steps and, with `tail`, the elements after the last whole step."""
    lane, stride, total = bw.warp.lane(), WARP * team.width * team.rounds, None
    rest = stop - (stop - start) % stride
    for first in range(start, rest, stride * jump):
        runs = [read(first + (n * WARP + lane) * team.width, team.width) for n in range(team.rounds)]
        parts = [tree(combine, run) for run in runs]
        if not team.commutes:
            parts = [_fold_lanes(combine, part) for part in parts]
        total = extend(combine, total, tree(combine, parts))
    if team.commutes and total is not None:
        total = _fold_lanes(combine, total)
    if tail and rest < stop:
        share = ceil_divide(stop - rest, WARP)
        first = min(rest + lane * share, stop - 1)
        part = _fold_serially(read, combine, first, min(first + share, stop))
        total = extend(combine, total, _fold_lanes(combine, part, ceil_divide(stop - rest, max(share, 1))))
    return total


def fold(read: Any, combine: Any, start: int, stop: int, team: Team) -> Any:
    """Combine one or more elements, in device code. Each thread of the team gets the result.

    `read(i, count)` gives a tuple of values. `count` is 1, or it is `team.width` and then divides `i - start`.
    """
    if team.lanes == 1:
        return _fold_in_thread(read, combine, start, stop, team)
    if team.lanes == WARP:
        return _fold_in_warp(read, combine, start, stop, team)
    warp, warps = bw.warp.index(), team.lanes // WARP
    if team.commutes:  # The warps take turns, which suits the memory better.
        stride = team.step // warps
        first = start + warp * stride
        tail = first >= stop or (stop - start) // stride % warps == warp
        total = _fold_in_warp(read, combine, min(first, stop - 1), stop, team, warps, tail)
    else:
        share = ceil_divide(stop - start, team.lanes * team.width) * WARP * team.width
        first = start + warp * share
        total = _fold_in_warp(read, combine, min(first, stop - 1), min(first + share, stop), team)

    def combine_counted(left: Any, right: Any) -> Any:
        return (combine(left[0], right[0]), True) if left[1] and right[1] else left if left[1] else right

    return bw.block.reduce((total, first < stop and bw.warp.lane() == 0), combine_counted)[0]


def _reduce_pieces(
    operator: Operator, lines: Array, totals: Array, initial: Any, piece: int, team: bw.Const[Team],
    aligned: bw.Const[bool], early: bw.Const[bool],
) -> None:  # fmt: skip
    if early:
        bw.grid.wait_for_dependencies()
        bw.grid.launch_dependents()
    worker, lane = divmod(bw.global_id(), team.lanes)
    part, number = divmod(worker, max(line_count(lines), 1))
    if part < totals.shape[-1]:
        line = line_of(lines, number)

        def read(i: int, count: int) -> Any:
            return operator.read(line, i, count, aligned)

        total = fold(read, operator, part * piece, min((part + 1) * piece, len(line)), team)
        if lane == 0:
            write(line_of(totals, number), part, extend(operator, initial, total))


def fold_band(read_row: Any, combine: Any, steps: int, width: int, running: Array) -> Array:
    """Fold up to BAND adjacent lines into `running`, as a CPU can vectorise. An element is `read_row(step)(n)`."""
    for step in range(steps):
        read, n = read_row(step), 0
        while n < BAND and n < width:  # Only a loop with a constant bound is vectorised.
            value = read(n)
            write(running, n, combine(value_of(running[n], running.dtype), value) if step else value)
            n += 1
    return running


def _reduce_bands(operator: Operator, rows: Array, totals: Array, initial: Any, piece: int) -> None:
    """Fold along the last axis but one. A thread takes a band of adjacent lines."""
    number, band = divmod(bw.global_id(), ceil_divide(rows.shape[-1], BAND))
    if number < line_count(totals):
        (plane, part), length, dtype = divmod(number, totals.shape[-2]), rows.shape[-2], operator.dtype
        first, columns = plane * length + part * piece, slice(band * BAND, (band + 1) * BAND)
        target = line_of(totals, number)[columns]

        def read_row(step: int) -> Any:
            row = line_of(rows, first + step)[columns]
            return lambda n: value_of(row[n], dtype)

        running = fold_band(read_row, operator, min(piece, length - part * piece), len(target), bw.local(BAND, dtype))
        for n in range(len(target)):
            write(target, n, extend(operator, initial, value_of(running[n], dtype)))


def _commutes(operator: Operator) -> bool:
    return any(operator.function is known for known in _COMMUTATIVE)


def plan_lines(queue: Queue, operator: Operator, lines: bw.DeviceArray) -> tuple[Team, int]:
    shape = line_count(lines), lines.shape[-1], runs_along(lines), vector_width(lines.dtype)
    return plan(queue.stream.device, queue.warps, *shape, _commutes(operator))


def reduce_pieces(
    queue: Queue, operator: Operator, lines: bw.DeviceArray, team: Team, piece: int,
    totals: bw.DeviceArray | None = None, initial: Any = None,
) -> bw.DeviceArray:  # fmt: skip
    """Return lines of the totals of each `piece` elements."""
    batch, pieces = lines.shape[:-1], ceil_divide(lines.shape[-1], piece)
    if totals is None and runs_along(lines):
        totals = queue.empty((*batch, pieces), operator.dtype)
    elif totals is None:
        totals = queue.empty((pieces, *batch), operator.dtype).transpose(*range(1, lines.ndim), 0)
    if queue.warps or runs_along(lines):
        early = queue.overlaps
        launch = queue.threads(_reduce_pieces, totals.size * team.lanes, dependent=early)
        launch(operator, lines, totals, initial, piece, team, team.lanes > 1 and is_aligned(lines), early)
    else:
        rows, targets = (each.transpose(*range(lines.ndim - 2), -1, -2) for each in (lines, totals))
        launch = queue.threads(_reduce_bands, line_count(targets) * ceil_divide(batch[-1], BAND))
        launch(operator, rows, targets, initial, piece)
    return totals


def reduce_lines(queue: Queue, operator: Operator, lines: bw.DeviceArray, out: bw.DeviceArray, initial: Any) -> None:
    """Write the total of `initial`, unless that is None, and each line, to lines of one element."""
    team, piece = plan_lines(queue, operator, lines)
    while piece < lines.shape[-1]:
        lines = reduce_pieces(queue, operator, lines, team, piece)
        team, piece = plan_lines(queue, operator, lines)
    reduce_pieces(queue, operator, lines, team, piece, out, initial)


def _reduce_segments(
    operator: Operator, x: Array, chunks: Array, offsets: Array, out: Array, initial: Any, if_empty: Any,
    team: bw.Const[Team],
) -> None:  # fmt: skip
    """A long segment takes the totals of the chunks that lie within it, so that it holds up no team for long."""
    segment, lane = divmod(bw.global_id(), team.lanes)
    if segment >= len(out):
        return
    assert 0 <= offsets[segment] <= offsets[segment + 1] <= len(x), "the offsets must ascend, from 0 to len(x) at most"
    start, stop = int(offsets[segment]), int(offsets[segment + 1])

    def extended(total: Any, line: Array, first: int, last: int) -> Any:
        if first >= last:
            return total
        return extend(operator, total, fold(lambda i, n: operator.read(line, i, n), operator, first, last, team))

    head = min(ceil_divide(start, _SEGMENT_CHUNK) * _SEGMENT_CHUNK, stop)
    tail = max(stop - stop % _SEGMENT_CHUNK, head)
    total = extended(initial, x, start, head)
    total = extended(total, chunks, head // _SEGMENT_CHUNK, tail // _SEGMENT_CHUNK)
    total = extended(total, x, tail, stop)
    total = if_empty if total is None else total
    assert total is not None, "a segment is empty, and the function has no identity; give `initial`"
    if lane == 0:
        write(out, segment, total)


def reduce_segments(
    queue: Queue, operator: Operator, x: bw.DeviceArray, offsets: bw.DeviceArray, out: bw.DeviceArray, initial: Any,
    if_empty: Any,
) -> None:  # fmt: skip
    """Write the total of `initial`, unless that is None, and each `x[offsets[i] : offsets[i + 1]]`."""
    alone = Team(1, 4, 1, _commutes(operator))
    team = alone._replace(lanes=WARP, width=min(vector_width(x.dtype), 4), rounds=_ROUNDS) if queue.warps else alone
    chunks = queue.empty((1, len(x) // _SEGMENT_CHUNK), operator.dtype)
    if chunks.size:
        whole = view(x, (1, chunks.size * _SEGMENT_CHUNK), (0, *x.strides))
        reduce_pieces(queue, operator, whole, team, _SEGMENT_CHUNK, chunks)
    team = team if len(x) >= WARP * len(out) else alone
    launch = queue.threads(_reduce_segments, len(out) * team.lanes)
    launch(operator, x, chunks[0], offsets, out, initial, if_empty, team)
