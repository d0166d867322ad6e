"""The passes of a radix sort on a GPU: one sweep over the keys for each digit (Adinets and Merrill, 2022).

One kernel first counts every digit of every key. In a pass, a block sorts a tile in shared memory, and learns by
decoupled look-back how many keys with each digit the tiles before it hold.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

import bytewarp as bw
from bytewarp.kernels.algorithms.keys import DIGIT_BITS, DIGITS, KeyOrder
from bytewarp.kernels.algorithms.lines import WARP, Queue, line_count, line_of, take_ticket
from bytewarp.kernels.arrays import Array, ceil_divide

_OWN_COUNT, _RUNNING_COUNT, _FLAG_BITS = 1, 2, 2
_COUNTED_AT_ONCE = 8
_COUNTING_BLOCKS_PER_MULTIPROCESSOR = 8


class Tiling(NamedTuple):
    threads: int
    items: int
    min_blocks: int
    match: str = "ballot"
    window: int = 1

    @property
    def size(self) -> int:
        return self.threads * self.items


_TILINGS = {4: Tiling(384, 20, 2), 8: Tiling(256, 16, 3), 12: Tiling(256, 12, 3), 16: Tiling(256, 8, 3)}
"""By the bytes of a key and its origin. Each needs under 48 KB of shared memory."""
_SMALL_TILINGS = Tiling(256, 2, 4), Tiling(256, 8, 3)


def _count_digits(lines: Array, counts: Array, share: int, order: bw.Const[KeyOrder]) -> None:
    part, number = divmod(bw.block_idx.x, max(line_count(lines), 1))
    line, thread, own = line_of(lines, number), bw.thread_idx.x, bw.shared((order.places, DIGITS), np.uint32)

    def count(bits: Any) -> None:
        for place in bw.unroll(order.places):
            bw.atomic.add(own, (place, order.digit(bits, place)), 1, scope="block")

    for place in bw.unroll(order.places):
        own[place, thread] = 0
    bw.sync_threads()
    start, stop, step = part * share, min((part + 1) * share, len(line)), _COUNTED_AT_ONCE * DIGITS
    rest = stop - (stop - start) % step
    for first in range(start + thread, rest, step):
        for bits in [line[first + n * DIGITS] for n in range(_COUNTED_AT_ONCE)]:
            count(bits)
    for i in range(rest + thread, stop, DIGITS):
        count(line[i])
    bw.sync_threads()
    for place in bw.unroll(order.places):
        bw.atomic.add(counts, (place, number, thread), own[place, thread])


def _lanes_with(digit: Any, masks: Any, tiling: Tiling) -> Any:
    """Return the lanes that have the same digit."""
    if tiling.match == "any":
        return bw.warp.match_any(digit)
    if tiling.match == "or":
        bw.atomic.or_(masks, digit, np.uint32(1) << np.uint32(bw.warp.lane()), scope="block")
        bw.warp.sync()
        lanes = masks[digit]
        bw.warp.sync()
        masks[digit] = 0
        bw.warp.sync()
        return lanes
    lanes = ~np.uint32(0)
    for bit in bw.unroll(DIGIT_BITS):
        if tiling.match == "ptx":
            lanes &= bw.inline_ptx(
                "{ .reg .pred p; and.b32 $0, $1, $2; setp.ne.u32 p, $0, 0;"
                "vote.sync.ballot.b32 $0, p, 0xffffffff; @!p not.b32 $0, $0; }",
                np.uint32,
                digit,
                np.uint32(1 << bit),
            )
        else:
            is_set = digit & (1 << bit) != 0
            votes = bw.warp.ballot(is_set)
            lanes &= votes if is_set else ~votes
    return lanes


def _count_before(states: Array, tile: int, window: int) -> Any:
    """Add up one digit's counts in the earlier tiles, as far back as one that has its running count."""
    total = states.dtype.type(0)
    while True:
        for state in [bw.atomic.load(states, max(tile - 1 - n, 0)) for n in range(window)]:
            if not state:
                break
            total, tile = total + (state >> _FLAG_BITS), tile - 1
            if state & _RUNNING_COUNT:
                return total


def _sweep(
    keys: Array, origins: Any, moved_keys: Any, moved_origins: Any, progress: Any, place: int,
    order: bw.Const[KeyOrder], tiling: bw.Const[Tiling],
) -> None:  # fmt: skip
    """Move keys and their origins into the stable order of one digit. With no `progress`, each line is one tile."""
    thread, warp, lane, warps = bw.thread_idx.x, bw.warp.index(), bw.warp.lane(), tiling.threads // WARP
    number, tile, index = bw.block_idx.x, 0, np.uint32
    slots, sorted_keys = bw.shared((warps, DIGITS), np.uint32), bw.shared(tiling.size, order.bits)
    masks = bw.shared((warps, DIGITS), np.uint32)[warp] if tiling.match == "or" else None
    for n in bw.unroll(DIGITS // WARP):
        slots[warp, n * WARP + lane] = 0
        if masks is not None:
            masks[n * WARP + lane] = 0
    bw.warp.sync()
    if progress is not None:
        tickets, counts, states = progress
        number, tile = divmod(take_ticket(tickets), max(states.shape[1], 1))
        index = states.dtype.type
    start, first = tile * tiling.size, warp * tiling.items * WARP + lane
    present = np.int32(min(keys.shape[-1] - start, tiling.size))

    def read(lines: Array, padding: Any) -> Any:
        line = line_of(lines, number)
        if present == tiling.size:
            return tuple([line[start + first + n * WARP] for n in range(tiling.items)])
        return tuple(
            [line[start + first + n * WARP] if first + n * WARP < present else padding for n in range(tiling.items)]
        )

    held = read(keys, order.last)
    digits = [order.digit(bits, place) for bits in held]
    for digit in digits:
        bw.atomic.add(slots, (warp, digit), 1, scope="block")
    bw.sync_threads()

    # A thread for each digit turns the warps' counts into their first slots in the sorted tile.
    count = np.uint32(0)
    if thread < DIGITS:
        for other in bw.unroll(warps):
            count += slots[other, thread]
        if progress is not None and tile:
            bw.atomic.store(states, (number, tile, thread), index(count) << _FLAG_BITS | _OWN_COUNT)
    slot = first_slot = bw.block.scan(count) - count
    if thread < DIGITS:
        for other in bw.unroll(warps):
            slots[other, thread], slot = slot, slot + slots[other, thread]
    before = index(first_slot)
    if progress is not None and not tile:
        in_line = counts[number, thread] if thread < DIGITS else index(0)
        before = bw.block.scan(in_line) - in_line
    bw.sync_threads()

    if moved_origins is not None:
        sorted_origins = bw.shared(tiling.size, np.uint32 if origins is None else origins.dtype)
        sources = (
            [first + n * WARP for n in range(tiling.items)] if origins is None else read(origins, origins.dtype.type(0))
        )
    for n, digit in enumerate(digits):
        lanes = _lanes_with(digit, masks, tiling)
        leader, rank = 31 - bw.bits.leading_zeros(lanes), np.uint32(bw.bits.popcount(lanes & bw.warp.lanes_below()))
        slot = bw.atomic.add(slots, (warp, digit), rank + 1, scope="block") if lane == leader else rank
        slot = bw.warp.shuffle(slot, leader) + rank
        sorted_keys[slot] = held[n]
        if moved_origins is not None:
            sorted_origins[slot] = sources[n]

    shifts = bw.shared(DIGITS, index)
    if thread < DIGITS:
        if progress is not None:
            if tile:
                before = _count_before(states[number, :, thread], tile, tiling.window)
            bw.atomic.store(states, (number, tile, thread), (before + count) << _FLAG_BITS | _RUNNING_COUNT)
        shifts[thread] = before - first_slot
    bw.sync_threads()

    key_line = None if moved_keys is None else line_of(moved_keys, number)
    origin_line = None if moved_origins is None else line_of(moved_origins, number)

    def move(slot: int) -> None:
        bits = sorted_keys[slot]
        target = shifts[order.digit(bits, place)] + index(slot)
        if key_line is not None:
            key_line[target] = bits
        if origin_line is not None:
            origin_line[target] = int(sorted_origins[slot]) + (start if origins is None else 0)

    if present == tiling.size:
        for n in bw.unroll(tiling.items):
            move(n * tiling.threads + thread)
    else:
        for slot in range(thread, present, tiling.threads):
            move(slot)


class Sweeps:
    """The passes over one batch of lines. Making it counts their digits."""

    def __init__(self, queue: Queue, lines: bw.DeviceArray, order: KeyOrder, origin_bytes: int) -> None:
        count, length = line_count(lines), lines.shape[-1]
        largest = _TILINGS[max(lines.itemsize, 4) + origin_bytes]
        self._tiling = tiling = next((each for each in _SMALL_TILINGS if length <= each.size), largest)
        tiles, self._order = ceil_divide(length, tiling.size), order
        self._launch = queue.blocks(_sweep, count * tiles, tiling.threads, min_blocks=tiling.min_blocks)
        self._progress: list[Any] = [None] * order.places
        if tiles == 1:
            return
        # The last tile counts its padding too.
        index = np.uint32 if tiles * tiling.size < 1 << 32 - _FLAG_BITS else np.uint64
        state = queue.zeros(order.places * (1 + count + count * tiles) * DIGITS, index).reshape(
            order.places, -1, DIGITS
        )
        counts = state[:, 1 : 1 + count]
        self._progress = [
            (state[place, 0], counts[place], state[place, 1 + count :].reshape(count, tiles, DIGITS))
            for place in range(order.places)
        ]
        parts = ceil_divide(queue.stream.device.multiprocessors * _COUNTING_BLOCKS_PER_MULTIPROCESSOR, count)
        share = ceil_divide(length, parts * _COUNTED_AT_ONCE * DIGITS) * _COUNTED_AT_ONCE * DIGITS
        queue.blocks(_count_digits, count * ceil_divide(length, share), DIGITS)(lines, counts, share, order)

    def __call__(self, place: int, *arrays: bw.DeviceArray | None) -> None:
        self._launch(*arrays, self._progress[place], place, self._order, self._tiling)
