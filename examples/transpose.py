"""Transposes a matrix through a tile in shared memory, so that both the reads and the writes run along rows."""

import numpy as np

import bytewarp as bw

TILE = 64
ROWS = 8
"""The rows of a tile that a block moves at once."""


@bw.kernel(block=(TILE, ROWS))
def transpose_tiles(a, out):
    # With the extra column, the elements of a column lie in different banks.
    tile = bw.shared((TILE, TILE + 1), a.dtype)
    x, y = bw.thread_idx.x, bw.thread_idx.y
    top, left = bw.block_idx.x * TILE, bw.block_idx.y * TILE
    height, width = a.shape

    # A thread beyond the edge reads the edge again. With no branch between them, the loads are in flight together.
    values = [a[min(top + y + k, height - 1), min(left + x, width - 1)] for k in bw.unroll(0, TILE, ROWS)]
    for k in bw.unroll(0, TILE, ROWS):
        tile[y + k, x] = values[k // ROWS]
    bw.sync_threads()
    for k in bw.unroll(0, TILE, ROWS):
        if left + y + k < out.shape[0] and top + x < out.shape[1]:
            out[left + y + k, top + x] = tile[x, y + k]


def transpose(a, out):
    """Write the transpose of `a`, which is not empty, to `out`, which has the reverse shape."""
    grid = tuple(-(-extent // TILE) for extent in a.shape)
    transpose_tiles[grid, (TILE, ROWS)](a, out)
    return out


if __name__ == "__main__":
    print(transpose(np.arange(6, dtype=np.float32).reshape(2, 3), np.empty((3, 2), np.float32)))
