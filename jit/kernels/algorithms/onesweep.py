"""The passes of a radix sort on a GPU: one sweep over the keys for each digit (Adinets and Merrill, 2022).

One kernel first counts every digit of every key. In a pass, a block sorts a tile in shared memory, and learns by
decoupled look-back how many keys with each digit the tiles before it hold.
"""

from __future__ import annotations

from typing import Any

import numpy as np

import bytewarp as bw
from bytewarp.kernels.algorithms.keys import DIGITS, KeyOrder
from bytewarp.kernels.algorithms.lines import WARP, Queue, line_count, line_of, take_ticket
from bytewarp.kernels.arrays import Array, ceil_divide

_OWN_COUNT, _RUNNING_COUNT, _FLAG_BITS = 1, 2, 2
_COUNTED_AT_ONCE = 8
_COUNTING_BLOCKS_PER_MULTIPROCESSOR = 8
_THREADS, _WARPS = DIGITS, DIGITS // WARP
"""A block has a thread for each digit."""
_MIN_BLOCKS = 3
_ITEM_COUNTS = 2, 8, 24
_MAX_TILE_BYTES = 29 << 10
"""With the counters, that stays within the 48 KB of shared memory that every card gives a block."""
_LOOK_BACK_WINDOW = 8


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


def _lanes_with(digit: Any, masks: Array) -> Any:
    """Return the lanes that have the same digit. `masks` starts and ends as zeros. `warp.match_any` is far slower."""
    bw.atomic.or_(masks, digit, np.uint32(1) << np.uint32(bw.warp.lane()), scope="block")
    bw.warp.sync()
    lanes = masks[digit]
    bw.warp.sync()
    masks[digit] = 0
    bw.warp.sync()
    return lanes


def _count_before(states: Array, tile: int) -> Any:
    """Add up one digit's counts in the earlier tiles, as far back as one that has its running count."""
    total = states.dtype.type(0)
    while True:
        for state in [bw.atomic.load(states, max(tile - 1 - n, 0)) for n in range(_LOOK_BACK_WINDOW)]:
            if not state:
                break
            total, tile = total + (state >> _FLAG_BITS), tile - 1
            if state & _RUNNING_COUNT:
                return total


def _read_tile(line: Array, first: int, items: int, whole: bool, padding: Any) -> Any:
    """Return every 32nd element from `first` on."""
    places = [first + n * WARP for n in range(items)]
    if whole:
        return tuple([line[i] for i in places])
    return tuple([line[i] if i < len(line) else padding for i in places])


def _count_in_tile(slots: Array, digits: Any) -> Any:
    """Count each warp's digits into its row of `slots`, and return the tile's count of this thread's digit."""
    warp, count = bw.warp.index(), np.uint32(0)
    for digit in digits:
        bw.atomic.add(slots, (warp, digit), 1, scope="block")
    bw.sync_threads()
    for other in bw.unroll(_WARPS):
        count += slots[other, bw.thread_idx.x]
    return count


def _take_slot(slots: Array, masks: Array, digit: Any) -> Any:
    """Return the next free slot for a digit in a warp's row. Lanes with one digit take theirs in order."""
    lanes = _lanes_with(digit, masks)
    leader, rank = 31 - bw.bits.leading_zeros(lanes), np.uint32(bw.bits.popcount(lanes & bw.warp.lanes_below()))
    first = bw.atomic.add(slots, digit, rank + 1, scope="block") if bw.warp.lane() == leader else rank
    return bw.warp.shuffle(first, leader) + rank


def _sweep(
    keys: Array, origins: Any, moved_keys: Any, moved_origins: Any, progress: Any, place: int,
    order: bw.Const[KeyOrder], items: bw.Const[int],
) -> None:  # fmt: skip
    """Move keys and their origins into the stable order of one digit. With no `progress`, each line is one tile."""
    thread, warp, size = bw.thread_idx.x, bw.warp.index(), _THREADS * items
    slots, masks = bw.shared((_WARPS, DIGITS), np.uint32), bw.shared((_WARPS, DIGITS), np.uint32)
    for other in bw.unroll(_WARPS):
        slots[other, thread] = masks[other, thread] = 0
    if progress is None:
        number, tile, index = bw.block_idx.x, 0, np.uint32
        bw.sync_threads()
    else:
        tickets, counts, states = progress
        (number, tile), index = divmod(take_ticket(tickets), max(states.shape[1], 1)), states.dtype.type
    start, first = tile * size, warp * items * WARP + bw.warp.lane()
    present = np.int32(min(keys.shape[-1] - start, size))
    held = _read_tile(line_of(keys, number), start + first, items, present == size, order.last)
    digits = [order.digit(bits, place) for bits in held]

    # Each thread publishes the count of one digit, and turns the warps' counts into their first slots for it.
    count = _count_in_tile(slots, digits)
    if progress is not None and tile:
        bw.atomic.store(states, (number, tile, thread), index(count) << _FLAG_BITS | _OWN_COUNT)
    slot = first_slot = bw.block.scan(count) - count
    for other in bw.unroll(_WARPS):
        slots[other, thread], slot = slot, slot + slots[other, thread]
    before = index(first_slot)
    if progress is not None and not tile:
        before = bw.block.scan(counts[number, thread]) - counts[number, thread]
    bw.sync_threads()

    # Sort the tile in shared memory. In the first pass, an origin is for now a place in the tile.
    sorted_keys, sources = bw.shared(size, order.bits), [np.uint32(first + n * WARP) for n in range(items)]
    if origins is not None:
        sources = _read_tile(line_of(origins, number), start + first, items, present == size, origins.dtype.type(0))
    sorted_origins = None if moved_origins is None else bw.shared(size, type(sources[0]))
    for bits, source, digit in zip(held, sources, digits, strict=True):
        slot = _take_slot(slots[warp], masks[warp], digit)
        sorted_keys[slot] = bits
        if sorted_origins is not None:
            sorted_origins[slot] = source

    # Find how far each digit's stretch of the sorted tile moves.
    if progress is not None:
        if tile:
            before = _count_before(states[number, :, thread], tile)
        bw.atomic.store(states, (number, tile, thread), (before + count) << _FLAG_BITS | _RUNNING_COUNT)
    shifts = bw.shared(DIGITS, index)
    shifts[thread] = before - first_slot
    bw.sync_threads()

    key_line = None if moved_keys is None else line_of(moved_keys, number)
    origin_line = None if moved_origins is None else line_of(moved_origins, number)

    def move(slot: int) -> None:
        bits = sorted_keys[slot]
        target = shifts[order.digit(bits, place)] + index(slot)
        if key_line is not None:
            key_line[target] = bits
        if origin_line is not None and sorted_origins is not None:
            origin_line[target] = int(sorted_origins[slot]) + (start if origins is None else 0)

    if present == size:
        for n in bw.unroll(items):
            move(n * _THREADS + thread)
    else:
        for slot in range(thread, present, _THREADS):
            move(slot)


class Sweeps:
    """The passes over one batch of lines. Making it counts their digits."""

    def __init__(self, queue: Queue, lines: bw.DeviceArray, order: KeyOrder, origin_bytes: int) -> None:
        count, length = line_count(lines), lines.shape[-1]
        items = next((each for each in _ITEM_COUNTS if length <= each * _THREADS), _ITEM_COUNTS[-1])
        self._items = items = min(items, _MAX_TILE_BYTES // (_THREADS * (max(lines.itemsize, 4) + origin_bytes)))
        tiles, self._order = ceil_divide(length, items * _THREADS), order
        self._launch = queue.blocks(_sweep, count * tiles, _THREADS, min_blocks=_MIN_BLOCKS)
        self._progress: list[Any] = [None] * order.places
        if tiles == 1:
            return
        # The last tile counts its padding too.
        index = np.uint32 if tiles * items * _THREADS < 1 << 32 - _FLAG_BITS else np.uint64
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
        self._launch(*arrays, self._progress[place], place, self._order, self._items)
