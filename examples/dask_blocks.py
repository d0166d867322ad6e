"""Runs a kernel over the blocks of a Dask array, in a cluster of worker processes on this machine."""

import math

import dask.array
import numpy as np
from dask.distributed import Client, LocalCluster

import bytewarp as bw


@bw.kernel
def gaussian(x, width, y):
    i = bw.global_id()
    if i < len(y):
        y[i] = math.exp(-((x[i] / width) ** 2))


def gaussian_block(x, width):
    """Runs in a worker, which is sent the kernel's code and compiles it once."""
    y = np.empty_like(x)
    gaussian.over(len(x))(x, width, y)
    return y


def main():
    x = dask.array.linspace(-20, 20, 1_000_001, chunks=100_000)
    # Dask spawns its workers, as CUDA needs. With several GPUs, dask-cuda's LocalCUDACluster gives each its own.
    cluster = LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
    with cluster, Client(cluster):
        area = x.map_blocks(gaussian_block, 2.0, meta=np.empty(0)).sum().compute() * 40 / 1_000_000
    np.testing.assert_allclose(area, 2 * math.sqrt(math.pi), rtol=1e-9)
    print(f"the area under the curve is {area:.9f}")


if __name__ == "__main__":
    main()
