"""Sums a float32 array at the speed of memory: wide loads, a block-wide sum, and one atomic for each block."""

import numpy as np

import bytewarp as bw

THREADS = 256
LOADS = 8
TILE = THREADS * LOADS * 4


@bw.kernel(block=THREADS)
def add_up(x, total):
    start, t = bw.block_idx.x * TILE, bw.thread_idx.x
    own = 0.0
    if start + TILE <= len(x):
        # All the loads come before the first addition, so that they are in flight together.
        quads = [bw.load(x, start + 4 * (k * THREADS + t), 4) for k in bw.unroll(LOADS)]
        for a, b, c, d in quads:
            own += (a + b) + (c + d)
    else:
        for i in range(start + t, len(x), THREADS):
            own += x[i]
    part = bw.block.sum(own)
    if t == 0:
        bw.atomic.add(total, 0, part)


def accumulate(x, total):
    """Add the sum of `x`, which starts at a 16-byte boundary, to `total[0]`."""
    add_up[len(x) // TILE + 1, THREADS](x, total)


if __name__ == "__main__":
    x, total = np.random.default_rng(0).random(1_000_003, np.float32), np.zeros(1)
    accumulate(x, total)
    print(f"bytewarp: {total[0]:.1f}, NumPy: {x.sum(dtype=np.float64):.1f}")
