"""Maps and reduces over a shape whose elements a function computes from strided operands, as a fused kernel does.

The host merges axes and plans the grid. Extents and strides are the numbers of a launch, so a kernel depends only on
its pattern: how many axes remain, and which strides are 0, 1 or equal.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import bytewarp as bw
from bytewarp.kernels.algorithms import reduction
from bytewarp.kernels.algorithms.lines import BLOCK, WARP, block_for
from bytewarp.kernels.arrays import Shape, ceil_divide, merge_axes

Layout = tuple[Shape, Shape, int]
"""An operand's shape, which broadcasts, its strides, and the unit of those strides."""
Slots = tuple[Shape, ...]
"""For each operand and axis, the place of the stride in `(0, 1, *numbers)`."""

_MIN_ROW_LENGTH = {True: 48, False: 8}
"""With warps and without, the shortest row that gets blocks of its own."""
_MAX_GRID_HEIGHT = 65535
_RUN = 64
"""How many adjacent elements of a line a CPU's thread takes at once."""
_RESULTS = 3
"""The slot of a reduction's count of results."""


class StridedLaunch(NamedTuple):
    pattern: MapPattern | FoldPattern
    shape: tuple[Any, ...]
    numbers: Shape


class MapPattern(NamedTuple):
    """The numbers are a count of rows or else of elements, the extents, and the strides."""

    slots: Slots
    by_rows: bool = False
    layered: bool = False
    """The rows take two axes of the grid."""
    ragged: bool = False
    """The last layer has fewer rows."""


class FoldPattern(NamedTuple):
    """The axes are the pieces, those that are kept, and those that are reduced.

    The numbers are the counts of teams, of results, and of elements in a line and in a piece; then the extents of the
    later axes, and the strides.
    """

    slots: Slots
    kept: int
    team: reduction.Team
    dtype: Any = None
    """That of the totals, if a thread keeps them in an array, so that a CPU's loops vectorise."""
    is_banded: bool = False
    """The array holds a total for each of some adjacent lines. Otherwise its totals take turns along one line."""


def _steps(layout: Layout, rank: int) -> Shape:
    """Return an operand's strides in elements, broadcast."""
    shape, strides, unit = layout
    own = (0 if extent == 1 else stride // unit for extent, stride in zip(shape, strides, strict=True))
    return (0,) * (rank - len(shape)) + tuple(own)


def _merged(shape: Shape, axes: Sequence[int], strides: Sequence[Shape], leader: Shape) -> list[Shape]:
    """Order some axes as the leader lies in memory, and merge them. Return an extent and all strides for each."""
    order = sorted(axes, key=lambda axis: -abs(leader[axis]) or -math.inf)
    return list(zip(*merge_axes(*(tuple(each[axis] for axis in order) for each in (shape, *strides))), strict=True))


def _pack(counts: Shape, axes: Sequence[Shape]) -> tuple[Slots, Shape]:
    """Return the slots and the numbers. Only on one axis do equal strides share a slot, since others match by luck."""
    numbers, slots = [*counts, *(axis[0] for axis in axes)], []
    for _, *strides in axes:
        distinct = [stride for stride in dict.fromkeys(strides) if stride not in (0, 1)]
        places = {0: 0, 1: 1} | {stride: place for place, stride in enumerate(distinct, 2 + len(numbers))}
        slots.append([places[stride] for stride in strides])
        numbers += distinct
    return tuple(zip(*slots, strict=True)), tuple(numbers)


def _row_block(width: int, warps: bool) -> int:
    if warps:
        return BLOCK if width > 3 * BLOCK else BLOCK // 2
    # The CPU vectorises only whole blocks. Starting one costs about as much as ten threads of a part block.
    fewest = ceil_divide(width, 1024)
    blocks = {width // count for count in range(fewest, min(fewest + 16, width + 1))}
    return min(blocks, key=lambda block: block * bool(width % block) + 10 * (width // block))


@functools.lru_cache(maxsize=4096)
def plan_map(shape: Shape, layouts: tuple[Layout, ...], leader: int, warps: bool) -> StridedLaunch:
    """Plan a thread for each element, in the order in which one of the operands lies in memory."""
    strides = [_steps(layout, len(shape)) for layout in layouts]
    axes = _merged(shape, range(len(shape)), strides, strides[leader])
    *outer, width = (axis[0] for axis in axes)
    rows = math.prod(outer)
    if not outer or width < _MIN_ROW_LENGTH[warps]:
        block = BLOCK if warps else 1024
        slots, numbers = _pack((rows * width,), axes)
        return StridedLaunch(MapPattern(slots), (ceil_divide(rows * width, block), block), numbers)
    block, fewest = _row_block(width, warps), ceil_divide(rows, _MAX_GRID_HEIGHT)
    layers = next((count for count in range(fewest, _MAX_GRID_HEIGHT) if not rows % count), fewest)
    grid, (slots, numbers) = (ceil_divide(width, block), ceil_divide(rows, layers), layers), _pack((rows,), axes)
    return StridedLaunch(MapPattern(slots, True, layers > 1, rows % layers > 0), (grid, block), numbers)


@functools.lru_cache(maxsize=4096)
def plan_team(
    device: bw.Device, warps: bool, shape: Shape, axes: Shape, largest: Layout, ordered: bool
) -> tuple[reduction.Team, int]:
    """Return the team and the piece for a reduction, given the largest operand that it reads."""
    length = math.prod(shape[axis] for axis in axes)
    if ordered:
        return reduction.Team(), length
    own = zip((1,) * (len(shape) - len(largest[0])) + largest[0], _steps(largest, len(shape)), strict=True)
    steps = [(abs(step) or math.inf, axis) for axis, (extent, step) in enumerate(own) if extent > 1]
    results = math.prod(shape) // length
    along = results < WARP or not steps or min(steps)[1] in axes
    team, piece = reduction.plan(device, warps, results, length, along, 1, commutes=True)
    # A CPU's thread has more totals than the plan reckons with, and so is as accurate over a longer piece.
    return team, piece if warps or team.width == 1 else piece * _RUN // (2 * team.width)


@functools.lru_cache(maxsize=4096)
def plan_fold(
    shape: Shape, axes: Shape, layouts: tuple[Layout, ...], inputs: int, team: reduction.Team, piece: int, dtype: Any,
    warps: bool,
) -> StridedLaunch:  # fmt: skip
    """Plan a team for each piece of each line. Operands past the `inputs` have a first axis for the pieces.

    `dtype` is that of the totals, or None if they are tuples.
    """
    strides = [_steps(layout, 1 + len(shape))[1:] for layout in layouts]
    leader = max(strides[:inputs] or strides, key=lambda steps: len(steps) - steps.count(0))
    kept = _merged(shape, [axis for axis in range(len(shape)) if axis not in axes], strides, leader)
    reduced = _merged(shape, axes, strides, leader)
    results, length = (math.prod(axis[0] for axis in some) for some in (kept, reduced))
    pieces = ceil_divide(length, piece)
    teams, width = results * pieces, kept[-1][0]
    is_across = team.width == 1 and abs(kept[-1][1 + strides.index(leader)]) == 1
    is_banded = not warps and dtype is not None and is_across and width >= _MIN_ROW_LENGTH[warps]
    teams = teams // width * ceil_divide(width, reduction.BAND) if is_banded else teams
    slots, numbers = _pack((teams, results, length, piece), [*kept, *reduced])
    # Pieces lie `results` apart even if that is 1 or there is one piece, so that all those launches share a kernel.
    slots = tuple((_RESULTS * (number >= inputs), *each) for number, each in enumerate(slots))
    has_runs = not warps and team.width > 1 and reduced[-1][0] >= (_MIN_ROW_LENGTH[warps] if reduced[1:] else _RUN)
    pattern = FoldPattern(slots, len(kept), team, dtype if is_banded or has_runs else None, is_banded)
    block = block_for(teams, warps)
    return StridedLaunch(pattern, (ceil_divide(teams * team.lanes, block), block), numbers)


def _unravel(number: int, extents: Shape) -> Shape:
    index: Shape = ()
    for extent in extents[:0:-1]:
        number, place = divmod(number, max(extent, 1))
        index = (place, *index)
    return (number, *index)


def map_elements(pattern: MapPattern, numbers: Shape, visit: Any) -> None:
    """Call `visit(index)` for this thread's element, in device code."""
    count, extents = numbers[0], numbers[1 : 1 + len(pattern.slots[0])]
    if pattern.by_rows:
        row = bw.block_idx.z * bw.grid_dim.y + bw.block_idx.y if pattern.layered else bw.block_idx.y
        if bw.global_id() < extents[-1] and (not pattern.ragged or row < count):  # LLVM vectorises past one test only.
            visit((*_unravel(row, extents[:-1]), bw.global_id()))
    elif bw.global_id() < count:
        visit(_unravel(bw.global_id(), extents))


def _fold_runs(element: Any, combine: Any, line: Shape, extents: Shape, start: int, stop: int, totals: Any) -> Any:
    """Fold part of a line in runs along its last axis. As in `fold_band`, a constant bound lets a loop vectorise."""
    used = 0
    while start < stop:
        *rest, first = _unravel(start, extents)
        count, n = min(stop - start, extents[-1] - first, _RUN), 0
        while n < _RUN and n < count:
            value = element((*line, *rest, first + n))
            totals[n] = combine(totals[n], value) if n < used else value
            n += 1
        start, used = start + count, max(used, count)
    while used > 1:
        half, n = used >> 1, 0
        while n < _RUN and n < half:
            totals[n] = combine(totals[n], totals[used - half + n])
            n += 1
        used -= half
    return totals[0]


def fold_elements(pattern: FoldPattern, numbers: Shape, element: Any, combine: Any, store: Any) -> None:
    """Combine `element(index)` over this team's piece, and call `store(index, total)` once, in device code."""
    teams, results, length, piece, *extents = numbers[: 3 + len(pattern.slots[0])]
    team, lane = divmod(bw.global_id(), pattern.team.lanes)
    kept, reduced = (*extents[: pattern.kept],), (*extents[pattern.kept :],)
    if team >= teams:
        return
    if not pattern.is_banded:
        part, result = divmod(team, max(results, 1))
        line, start, stop = (part, *_unravel(result, kept)), part * piece, min((part + 1) * piece, length)

        def read(first: int, count: int) -> Any:
            return tuple([element((*line, *_unravel(first + n, reduced))) for n in range(count)])

        if pattern.dtype is None:
            total = reduction.fold(read, combine, start, stop, pattern.team)
        else:
            total = _fold_runs(element, combine, line, reduced, start, stop, bw.local(_RUN, pattern.dtype))
        if lane == 0:
            store(line, total)
    else:
        *outer, band = _unravel(team, (0, *kept[:-1], ceil_divide(kept[-1], reduction.BAND)))
        start, first = outer[0] * piece, band * reduction.BAND

        def read_row(step: int) -> Any:
            rest = _unravel(start + step, reduced)
            return lambda n: element((*outer, first + n, *rest))

        width, running = min(kept[-1] - first, reduction.BAND), bw.local(reduction.BAND, pattern.dtype)
        reduction.fold_band(read_row, combine, min(piece, length - start), width, running)
        for n in range(width):
            store((*outer, first + n), running[n])
