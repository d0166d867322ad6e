"""A GEMM on Blackwell's tensor cores (sm_100a). It assembles, but has not been run on that hardware.

One thread loads tiles and another multiplies them. The sums stay in tensor memory until all four warps write them.
With no such GPU, the program compiles the kernel and prints its tcgen05 instructions.
"""

import ml_dtypes
import numpy as np

import bytewarp as bw
from bytewarp import tcgen05, tma

ROWS, COLUMNS, DEPTH, STAGES, RUN = 128, 256, 64, 4, 8


@bw.kernel(block=128)
def multiply(a, b, out):
    top, left = bw.block_idx.y * ROWS, bw.block_idx.x * COLUMNS
    steps = (a.shape[1] + DEPTH - 1) // DEPTH
    a_tiles = bw.shared_tile((STAGES, ROWS, DEPTH), a.dtype, swizzle=128)
    b_tiles = bw.shared_tile((STAGES, DEPTH, COLUMNS), b.dtype, swizzle=128)
    full, empty, done = bw.mbarriers(STAGES), bw.mbarriers(STAGES), bw.mbarrier()
    sums = tcgen05.tensor_memory(COLUMNS)

    warp = bw.warp.index()
    if warp == 0:
        sums.allocate()
    elif warp == 1 and bw.warp.elect():
        for stage in bw.unroll(STAGES):
            full[stage].init(1)
            empty[stage].init(1)
        done.init(1)
        bw.fence_mbarrier_init()
    tcgen05.fence_before_sync()
    bw.sync_threads()
    tcgen05.fence_after_sync()

    if warp == 0 and bw.warp.elect():
        for step in range(steps):
            lap, stage = divmod(step, STAGES)
            empty[stage].wait((lap + 1) % 2)
            full[stage].arrive(expect_bytes=a_tiles[stage].nbytes + b_tiles[stage].nbytes)
            tma.load(a_tiles[stage], a, (top, step * DEPTH), full[stage])
            tma.load(b_tiles[stage], b, (step * DEPTH, left), full[stage])
    elif warp == 1 and bw.warp.elect():
        for step in range(steps):
            lap, stage = divmod(step, STAGES)
            full[stage].wait(lap % 2)
            tcgen05.fence_after_sync()
            tcgen05.multiply(sums, a_tiles[stage], b_tiles[stage], accumulate=step > 0)
            tcgen05.commit(empty[stage])
        tcgen05.commit(done)
    bw.warp.sync()

    done.wait(0)
    tcgen05.fence_after_sync()
    for column in range(0, COLUMNS, RUN):
        run = tuple([out.dtype.type(value) for value in sums.load(column, RUN)])
        bw.store(out, (top + bw.thread_idx.x, left + column), run)
    tcgen05.fence_before_sync()
    bw.sync_threads()
    if warp == 0:
        sums.free()


def arguments(a, b, out):
    return bw.TensorMap(a, (ROWS, DEPTH), swizzle=128), bw.TensorMap(b, (DEPTH, COLUMNS), swizzle=128), out


def main():
    a, b, out = np.random.default_rng(0).normal(size=(3, 512, 512)).astype(ml_dtypes.bfloat16)
    if bw.current_device().arch in ("sm_100", "sm_103", "sm_110"):
        multiply[(out.shape[1] // COLUMNS, out.shape[0] // ROWS), 128](*arguments(a, b, out))
        np.testing.assert_allclose(out.astype(float), a.astype(float) @ b.astype(float), rtol=1e-2, atol=1e-2)
        print("the product is right")
    else:
        ptx = multiply.compile(*arguments(a, b, out), arch="sm_100a").ptx
        print(*sorted({word.rstrip(";") for word in ptx.split() if word.startswith("tcgen05")}), sep="\n")


if __name__ == "__main__":
    main()
