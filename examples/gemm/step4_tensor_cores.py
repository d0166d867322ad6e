"""Step 4: tensor cores. One `mma` multiplies 16 x 16 by 16 x 8 for a whole warp. Needs compute capability 8.0."""

import numpy as np

import bytewarp as bw

TILE, DEPTH, THREADS = 128, 64, 128
PADDING = 8  # Moves each row to other banks than the last.


class WarpSums:
    """A warp's quarter of the block's tile, as 4 x 8 pieces of 16 x 8 sums. A lane holds four sums of each piece."""

    def __init__(self):
        warp, self.lane = divmod(bw.thread_idx.x, 32)
        self.row, self.column = warp // 2 * 64, warp % 2 * 64
        self.pieces = [[(np.float32(0),) * 4 for _ in bw.unroll(8)] for _ in bw.unroll(4)]

    def add_product(self, a_tile, b_tile):
        y, x = self.lane % 16, self.lane // 16 * 8  # The eight elements that this lane points at in a 16 x 16 square.
        for k in range(0, DEPTH, 16):
            a_squares = [bw.load_matrix(a_tile, (self.row + i + y, k + x)) for i in bw.unroll(0, 64, 16)]
            for j in bw.unroll(0, 8, 2):
                b_square = bw.load_matrix(b_tile, (k + y, self.column + j * 8 + x), transpose=True)
                for i in bw.unroll(4):
                    self.pieces[i][j] = bw.mma(a_squares[i], b_square[:2], self.pieces[i][j])
                    self.pieces[i][j + 1] = bw.mma(a_squares[i], b_square[2:], self.pieces[i][j + 1])

    def store(self, out, top, left):
        for i in bw.unroll(4):
            for j in bw.unroll(8):
                row, column = top + self.row + i * 16 + self.lane // 4, left + self.column + j * 8 + self.lane % 4 * 2
                values = tuple([out.dtype.type(total) for total in self.pieces[i][j]])
                bw.store(out, (row, column), values[:2])
                bw.store(out, (row + 8, column), values[2:])


def copy_tile(tile, matrix, top, left):
    rows, columns = tile.shape[0], tile.shape[1] - PADDING
    row, column = divmod(bw.thread_idx.x * 8, columns)
    for step in bw.unroll(0, rows, THREADS * 8 // columns):
        bw.store(tile, (row + step, column), bw.load(matrix, (top + row + step, left + column), 8))


@bw.kernel(boundscheck=False)
def tensor_cores(a, b, out):
    a_tile = bw.shared((TILE, DEPTH + PADDING), a.dtype)
    b_tile = bw.shared((DEPTH, TILE + PADDING), b.dtype)
    top, left = bw.block_idx.y * TILE, bw.block_idx.x * TILE

    sums = WarpSums()
    for start in range(0, a.shape[1], DEPTH):
        copy_tile(a_tile, a, top, start)
        copy_tile(b_tile, b, start, left)
        bw.sync_threads()
        sums.add_product(a_tile, b_tile)
        bw.sync_threads()
    sums.store(out, top, left)


def multiply(a, b, out):
    rows, columns = out.shape
    tensor_cores[(columns // TILE, rows // TILE), THREADS](a, b, out)
