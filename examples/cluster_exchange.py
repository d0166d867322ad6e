"""Reverses runs that span a cluster of blocks. Each block writes straight into another's shared memory (sm_90)."""

import numpy as np

import bytewarp as bw

THREADS = 128
BLOCKS = 4
RUN = BLOCKS * THREADS


@bw.kernel(block=THREADS, cluster=BLOCKS)
def reverse_runs(x):
    inbox, t = bw.shared(THREADS, x.dtype), bw.thread_idx.x
    # No block's memory may be touched before the block has started.
    bw.cluster.sync()
    mirror = bw.cluster.map(inbox, BLOCKS - 1 - bw.cluster.rank())
    mirror[THREADS - 1 - t] = x[bw.global_id()]
    bw.cluster.sync()
    x[bw.global_id()] = inbox[t]


def reverse_each_run(x):
    """Reverse, in place, each run of 512 elements. The length must be a multiple of that."""
    reverse_runs[len(x) // THREADS, THREADS](x)


if __name__ == "__main__":
    x = np.arange(2 * RUN)
    reverse_each_run(x)
    print(x.reshape(2, RUN))
