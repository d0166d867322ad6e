"""Step 1: one thread for each element of the result, reading straight from global memory.

Adjacent threads take adjacent columns, so a warp's reads of `b` coalesce. Each multiply-add still needs two loads.
"""

import numpy as np

import bytewarp as bw

SIDE = 16


@bw.kernel(boundscheck=False)
def naive(a, b, out):
    row, column = bw.global_id(1), bw.global_id(0)
    total = np.float32(0)
    for k in range(a.shape[1]):
        total += np.float32(a[row, k]) * np.float32(b[k, column])
    out[row, column] = total


def multiply(a, b, out):
    rows, columns = out.shape
    naive[(columns // SIDE, rows // SIDE), (SIDE, SIDE)](a, b, out)
