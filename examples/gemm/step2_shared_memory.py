"""Step 2: shared memory. A block copies a square of each operand there, and its threads use each element 32 times."""

import numpy as np

import bytewarp as bw

SIDE = 32


@bw.kernel(boundscheck=False)
def shared_memory(a, b, out):
    a_tile = bw.shared((SIDE, SIDE), np.float32)
    b_tile = bw.shared((SIDE, SIDE), np.float32)
    y, x = bw.thread_idx.y, bw.thread_idx.x
    row, column = bw.global_id(1), bw.global_id(0)

    total = np.float32(0)
    for start in range(0, a.shape[1], SIDE):
        a_tile[y, x] = a[row, start + x]
        b_tile[y, x] = b[start + y, column]
        bw.sync_threads()
        for k in bw.unroll(SIDE):
            total += a_tile[y, k] * b_tile[k, x]
        bw.sync_threads()
    out[row, column] = total


def multiply(a, b, out):
    rows, columns = out.shape
    shared_memory[(columns // SIDE, rows // SIDE), (SIDE, SIDE)](a, b, out)
