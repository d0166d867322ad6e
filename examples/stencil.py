"""Steps the heat equation on a plate. Each block keeps its tile, and the ring of cells around it, in shared memory."""

import numpy as np

import bytewarp as bw

TILE = 16


@bw.kernel(block=(TILE, TILE))
def diffuse(plate, out, rate):
    cells = bw.shared((TILE + 2, TILE + 2), plate.dtype)
    height, width = plate.shape
    top, left = bw.block_idx.y * TILE, bw.block_idx.x * TILE
    for cell in range(bw.block.rank(), cells.size, TILE * TILE):
        i, j = divmod(cell, TILE + 2)
        # The edges are insulated: a cell beyond one is as warm as its neighbour within.
        cells[i, j] = plate[min(max(top + i - 1, 0), height - 1), min(max(left + j - 1, 0), width - 1)]
    bw.sync_threads()

    y, x = bw.thread_idx.y, bw.thread_idx.x
    if top + y < height and left + x < width:
        centre = cells[y + 1, x + 1]
        around = cells[y, x + 1] + cells[y + 2, x + 1] + cells[y + 1, x] + cells[y + 1, x + 2]
        out[top + y, left + x] = centre + rate * (around - 4 * centre)


def heat(plate, steps, rate=0.2):
    """Return the temperatures after some steps. They stay on the device in between."""
    current, spare = bw.to_device(plate), bw.empty(plate.shape, plate.dtype)
    grid = tuple(-(-extent // TILE) for extent in reversed(plate.shape))
    for _ in range(steps):
        diffuse[grid, (TILE, TILE)](current, spare, rate)
        current, spare = spare, current
    return current.to_host()


if __name__ == "__main__":
    plate = np.zeros((5, 5), np.float32)
    plate[2, 2] = 100
    print(heat(plate, 3).round(1))
