"""Step 5: the copy engine (TMA). It loads later tiles while the warps multiply. Needs compute capability 9.0."""

import bytewarp as bw
from examples.gemm.step4_tensor_cores import DEPTH, THREADS, TILE, WarpSums

STAGES = 3


class Pipeline:
    """A ring of tiles in shared memory. Each stage has a barrier, which completes when its bytes have arrived."""

    def __init__(self, a, b, top, left, rows, columns, stages):
        self.a, self.b, self.top, self.left, self.stages = a, b, top, left, stages
        self.steps = a.shape[1] // DEPTH
        self.a_tiles = bw.shared_tile((stages, rows, DEPTH), a.dtype, swizzle=128)
        self.b_tiles = bw.shared_tile((stages, DEPTH, columns), b.dtype, swizzle=128)
        self.full = bw.mbarriers(stages)
        if bw.thread_idx.x == 0:
            for stage in bw.unroll(stages):
                self.full[stage].init(1)
            bw.fence_mbarrier_init()
        bw.sync_threads()
        for step in bw.unroll(stages):
            self.request(step)

    def request(self, step):
        """Start to load the tiles of a step, into a stage that no thread reads any more."""
        if bw.thread_idx.x == 0 and step < self.steps:
            stage = step % self.stages
            a_tile, b_tile, full = self.a_tiles[stage], self.b_tiles[stage], self.full[stage]
            full.arrive(expect_bytes=a_tile.nbytes + b_tile.nbytes)
            bw.tma.load(a_tile, self.a, (self.top, step * DEPTH), full)
            bw.tma.load(b_tile, self.b, (step * DEPTH, self.left), full)

    def wait(self, step):
        """Return the tiles of a step, once they are there."""
        lap, stage = divmod(step, self.stages)
        self.full[stage].wait(lap % 2)
        return self.a_tiles[stage], self.b_tiles[stage]


@bw.kernel(boundscheck=False)
def copy_engine(a, b, out):
    top, left = bw.block_idx.y * TILE, bw.block_idx.x * TILE
    pipeline = Pipeline(a, b, top, left, TILE, TILE, STAGES)
    sums = WarpSums()
    for step in range(pipeline.steps):
        sums.add_product(*pipeline.wait(step))
        bw.sync_threads()
        pipeline.request(step + STAGES)
    sums.store(out, top, left)


def multiply(a, b, out):
    rows, columns = out.shape
    a_map = bw.TensorMap(a, box=(TILE, DEPTH), swizzle=128)
    b_map = bw.TensorMap(b, box=(DEPTH, TILE), swizzle=128)
    copy_engine[(columns // TILE, rows // TILE), THREADS](a_map, b_map, out)
