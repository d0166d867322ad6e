"""Step 3: registers. A thread keeps 8 x 8 sums, so four vector loads from shared memory feed 64 multiply-adds."""

import numpy as np

import bytewarp as bw

TILE, DEPTH, THREADS = 128, 16, 256
HALF = TILE // 2


def eight(tile, k, first):
    """Read four elements from each half of a line. Adjacent threads then read adjacent vectors."""
    return bw.load(tile, (k, first), 4) + bw.load(tile, (k, first + HALF), 4)


@bw.kernel(boundscheck=False)
def registers(a, b, out):
    a_tile = bw.shared((DEPTH, TILE), np.float32)  # Transposed, so that a thread's rows are adjacent too.
    b_tile = bw.shared((DEPTH, TILE), np.float32)
    top, left = bw.block_idx.y * TILE, bw.block_idx.x * TILE
    thread = bw.thread_idx.x
    y, x = thread // 16 * 4, thread % 16 * 4

    sums = [[np.float32(0) for _ in bw.unroll(8)] for _ in bw.unroll(8)]
    for start in range(0, a.shape[1], DEPTH):
        a_row, a_column = divmod(thread * 8, DEPTH)
        b_row, b_column = divmod(thread * 8, TILE)
        for n, value in enumerate(bw.load(a, (top + a_row, start + a_column), 8)):
            a_tile[a_column + n, a_row] = value
        for n, value in enumerate(bw.load(b, (start + b_row, left + b_column), 8)):
            b_tile[b_row, b_column + n] = value
        bw.sync_threads()
        for k in bw.unroll(DEPTH):
            a_values, b_values = eight(a_tile, k, y), eight(b_tile, k, x)
            for i in bw.unroll(8):
                for j in bw.unroll(8):
                    sums[i][j] += a_values[i] * b_values[j]
        bw.sync_threads()

    for i in bw.unroll(8):
        for j in bw.unroll(8):
            out[top + y + i // 4 * HALF + i % 4, left + x + j // 4 * HALF + j % 4] = sums[i][j]


def multiply(a, b, out):
    rows, columns = out.shape
    registers[(columns // TILE, rows // TILE), THREADS](a, b, out)
