"""A hash table that all threads fill at once: open addressing, with a compare-and-swap to claim a slot."""

import numpy as np

import bytewarp as bw

FREE = np.uint32(0xFFFFFFFF)
"""Marks an unused slot, so it cannot be a key."""


def probes(key, slots):
    """Yield every slot once, starting at the key's own."""
    first = bw.bits.multiply_high(key * np.uint32(0x9E3779B1), slots)
    for step in range(slots):
        yield (int(first) + step) % slots


@bw.kernel
def tally(keys, table, counts):
    if (i := bw.global_id()) < len(keys):
        assert keys[i] != FREE, "that key is reserved"
        for slot in probes(keys[i], len(table)):
            if bw.atomic.compare_and_swap(table, slot, FREE, keys[i]) in (FREE, keys[i]):
                bw.atomic.add(counts, slot, 1)
                return
        raise OverflowError("the table is full")


@bw.kernel
def look_up(keys, table, counts, out):
    if (i := bw.global_id()) < len(keys):
        out[i] = 0
        for slot in probes(keys[i], len(table)):
            if table[slot] == keys[i]:
                out[i] = counts[slot]
            if table[slot] in (FREE, keys[i]):
                break


def occurrences(keys, wanted, slots):
    """Return how often each of `wanted` occurs among `keys`. Both hold uint32."""
    table, counts = bw.to_device(np.full(slots, FREE)), bw.zeros(slots, np.int32)
    out = np.empty(len(wanted), np.int32)
    tally.over(len(keys))(keys, table, counts)
    look_up.over(len(wanted))(wanted, table, counts, out)
    return out


if __name__ == "__main__":
    print(occurrences(np.array([7, 40, 7, 7, 12], np.uint32), np.array([7, 8, 12], np.uint32), slots=16))
