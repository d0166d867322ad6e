"""Counts bytes. Each block counts in shared memory, and adds its counts to the result once."""

import numpy as np

import bytewarp as bw

BINS = 256


@bw.kernel(block=BINS)
def count_bytes(data, counts):
    own, t = bw.shared(BINS, np.uint32), bw.thread_idx.x
    own[t] = 0
    bw.sync_threads()
    for i in range(bw.global_id(), len(data), bw.global_size()):
        bw.atomic.add(own, data[i], 1, scope="block")
    bw.sync_threads()
    if own[t]:
        bw.atomic.add(counts, t, own[t])


def histogram(data):
    """Return how often each value occurs in a uint8 array."""
    counts = np.zeros(BINS, np.int64)
    count_bytes[len(data) // (64 * BINS) + 1, BINS](data, counts)
    return counts


if __name__ == "__main__":
    counts = histogram(np.frombuffer(b"abracadabra" * 10_000, np.uint8))
    print({chr(byte): int(counts[byte]) for byte in counts.nonzero()[0]})
