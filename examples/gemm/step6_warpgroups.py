"""Step 6: warpgroup multiplies (wgmma). Four warps start a 64 x 256 product, which reads shared memory by itself.

Needs compute capability 9.0 exactly. `bytewarp.kernels.matmul` goes on from here, with a warp that only loads, blocks
that stay for many tiles and share their loads, and stores through the copy engine.
"""

import bytewarp as bw
from examples.gemm.step5_copy_engine import DEPTH, Pipeline

ROWS, COLUMNS, STAGES, THREADS = 128, 256, 4, 256


@bw.kernel(boundscheck=False)
def warpgroups(a, b, out):
    top, left = bw.block_idx.y * ROWS, bw.block_idx.x * COLUMNS
    pipeline = Pipeline(a, b, top, left, ROWS, COLUMNS, STAGES)
    group = bw.warpgroup.index()
    sums = bw.wgmma.Accumulator(COLUMNS)
    for step in range(pipeline.steps):
        a_tile, b_tile = pipeline.wait(step)
        bw.wgmma.fence(sums)
        bw.wgmma.multiply(sums, a_tile.split(2, axis=0)[group], b_tile)
        bw.wgmma.commit()
        bw.wgmma.wait(1)  # This step's product runs on. The last one has ended, so its stage is free.
        bw.sync_threads()
        if step > 0:
            pipeline.request(step - 1 + STAGES)
    bw.wgmma.wait(0, sums)

    positions, values = sums.positions(), sums.values
    for n in bw.unroll(0, len(values), 2):
        row, column = positions[n]
        pair = out.dtype.type(values[n]), out.dtype.type(values[n + 1])
        bw.store(out, (top + group * 64 + row, left + column), pair)


def multiply(a, b, out):
    rows, columns = out.shape
    a_map = bw.TensorMap(a, box=(ROWS, DEPTH), swizzle=128)
    b_map = bw.TensorMap(b, box=(DEPTH, COLUMNS), swizzle=128)
    warpgroups[(columns // COLUMNS, rows // ROWS), THREADS](a_map, b_map, out)
