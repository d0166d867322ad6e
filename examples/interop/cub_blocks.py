"""A kernel that calls CUB's block radix sort and block reduce. Link-time optimisation inlines both."""

import numpy as np

import bytewarp as bw
from bytewarp import cpp

THREADS, ITEMS = 128, 4
ROW = THREADS * ITEMS

cub = cpp.Library(
    source="""
    #include <cub/block/block_radix_sort.cuh>
    #include <cub/block/block_reduce.cuh>

    __device__ void block_sort(float* keys) {
        using Sort = cub::BlockRadixSort<float, THREADS, ITEMS>;
        __shared__ Sort::TempStorage storage;
        Sort(storage).Sort(*reinterpret_cast<float(*)[ITEMS]>(keys));
    }

    __device__ float block_sum(float value) {
        using Reduce = cub::BlockReduce<float, THREADS>;
        __shared__ Reduce::TempStorage storage;
        return Reduce(storage).Sum(value);
    }
    """,
    options=[f"-DTHREADS={THREADS}", f"-DITEMS={ITEMS}"],
)


@cub.function
def block_sort(keys: cpp.Pointer[np.float32]) -> None:
    """Sort the block's keys, of which each thread holds ITEMS in a row."""


@cub.function
def block_sum(value: np.float32) -> np.float32:
    """Give thread 0 the sum over the block."""


@bw.kernel(block=THREADS)
def sort_and_sum(rows, totals):
    row, first = bw.block_idx.x, ITEMS * bw.thread_idx.x
    keys = bw.local(ITEMS, np.float32)
    for k in bw.unroll(ITEMS):
        keys[k] = rows[row, first + k]
    block_sort(keys)
    for k in bw.unroll(ITEMS):
        rows[row, first + k] = keys[k]
    total = block_sum(sum(keys))
    if first == 0:
        totals[row] = total


def main():
    rows = np.random.default_rng(0).standard_normal((1000, ROW), np.float32)
    expected, totals = np.sort(rows), np.zeros(len(rows), np.float32)
    sort_and_sum[len(rows), THREADS](rows, totals)
    np.testing.assert_array_equal(rows, expected)
    np.testing.assert_allclose(totals, expected.sum(axis=1, dtype=np.float64), atol=1e-3)
    print(f"sorted and summed {len(rows)} rows of {ROW}")


if __name__ == "__main__":
    main()
