"""A running sum in a single pass. Each block looks back at the blocks before it (Merrill and Garland, 2016)."""

import numpy as np

import bytewarp as bw

THREADS = 256
EMPTY, OWN_SUM, RUNNING_SUM = range(3)


def publish(states, tile, kind, value):
    """The kind and the value share one word, so that a reader sees both or neither."""
    bw.atomic.store(states, tile, int(value) << 2 | kind)


def sum_before(states, tile):
    total = 0
    while tile > 0:
        state = bw.atomic.load(states, tile - 1)
        if state & 3 != EMPTY:
            total += state >> 2
            tile = 0 if state & 3 == RUNNING_SUM else tile - 1
    return total


@bw.kernel(block=THREADS)
def scan_tiles(x, out, tickets, states):
    notes, t = bw.shared(2, np.int64), bw.thread_idx.x
    if t == 0:
        # Tiles go out in the order in which blocks start, so a block only ever waits for one that is running.
        notes[0] = bw.atomic.add(tickets, 0, 1)
    bw.sync_threads()
    tile = notes[0]
    i = tile * THREADS + t
    within = bw.block.scan(int(x[i]) if i < len(x) else 0)
    if t == THREADS - 1:
        publish(states, tile, OWN_SUM, within)
        notes[1] = sum_before(states, tile)
        publish(states, tile, RUNNING_SUM, notes[1] + within)
    bw.sync_threads()
    if i < len(x):
        out[i] = notes[1] + within


def cumulative_sum(x):
    """Return the running sum of int32 values, as int64."""
    tiles, out = len(x) // THREADS + 1, np.empty(len(x), np.int64)
    scan_tiles[tiles, THREADS](x, out, np.zeros(1, np.int32), np.zeros(tiles, np.int64))
    return out


if __name__ == "__main__":
    print(cumulative_sum(np.arange(100_000, dtype=np.int32)))
