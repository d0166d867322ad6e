import numpy as np
import pytest

import bytewarp as bw
from tests.lowering.intrinsics.tensor.support import (
    BF16,
    E4M3,
    E5M2,
    drain,
    fill,
    product,
    refusal,
    require_hopper,
    small_numbers,
)


@pytest.mark.parametrize(("count", "transpose", "swizzle"), [(1, False, None), (2, True, 64), (4, False, 128)])
def test_load_matrix_gives_each_lane_its_pair(count, transpose, swizzle):
    @bw.kernel
    def load(x, out):
        tile, lane = bw.shared_tile((32, 64), np.uint16, swizzle), bw.thread_idx.x
        fill(tile, x)
        bw.sync_threads()
        for index, value in enumerate(bw.load_matrix(tile, (lane, 40), count, transpose).values):
            out[lane, index] = value

    x, out = np.arange(32 * 64, dtype=np.uint16).reshape(32, 64), np.zeros((32, 2 * count), np.uint16)
    load[1, 32](x, out)
    matrices = x[: 8 * count, 40:48].reshape(count, 8, 8)
    matrices = matrices.transpose(0, 2, 1) if transpose else matrices
    np.testing.assert_array_equal(out, matrices.reshape(count, 32, 2).transpose(1, 0, 2).reshape(32, -1))


@pytest.mark.parametrize(("count", "transpose", "dtype"), [(4, False, BF16), (2, True, np.float16), (1, False, BF16)])
def test_store_matrix_rounds_and_places_each_pair(count, transpose, dtype):
    require_hopper()

    @bw.kernel
    def store(x, out):
        rows, lane = bw.shared((32, 8), dtype), bw.thread_idx.x
        fragment = bw.Fragment.of([x[lane, index] for index in bw.unroll(2 * count)], dtype)
        bw.store_matrix(rows, (lane, 0), fragment, transpose)
        bw.sync_threads()
        drain(out, rows)

    x, out = np.random.default_rng(0).normal(size=(32, 2 * count)).astype(np.float32), np.zeros((8 * count, 8), dtype)
    store[1, 32](x, out)
    matrices = x.astype(dtype).reshape(32, count, 2).transpose(1, 0, 2).reshape(count, 8, 8)
    np.testing.assert_array_equal(out, (matrices.transpose(0, 2, 1) if transpose else matrices).reshape(-1, 8))


def test_fragments_slice_and_join_by_register():
    @bw.kernel
    def rearrange(x):
        whole = bw.Fragment.of([x[index] for index in bw.unroll(12)])
        for index, value in enumerate((whole[-1] + whole[: len(whole) - 1]).values):
            x[index] = value

    x = np.arange(-6, 6, dtype=np.int8)
    rearrange[1, 1](x)
    np.testing.assert_array_equal(x, np.roll(np.arange(-6, 6), 4))


@bw.kernel
def warp_product(a, b, c):
    """c += a @ b.T"""
    lane, depth = bw.thread_idx.x, 32 // a.itemsize
    a_tile, b_tile = bw.shared_tile((16, depth), a.dtype, 32), bw.shared_tile((8, depth), b.dtype)
    fill(a_tile, a)
    fill(b_tile, b)
    bw.sync_threads()
    left = bw.load_matrix(a_tile, (lane % 16, lane // 16 * depth // 2))
    right = bw.load_matrix(b_tile, (lane % 8, lane // 8 % 2 * depth // 2), 2)
    places = [(lane // 4 + down, lane % 4 * 2 + across) for down in (0, 8) for across in (0, 1)]
    for place, value in zip(places, bw.mma(left, right, [c[place] for place in places]), strict=True):
        c[place] = value


@pytest.mark.parametrize(
    "dtypes", [(np.float16,) * 2, (BF16,) * 2, (np.float32,) * 2, (np.int8, np.uint8), (E4M3, E5M2)], ids=str
)
def test_mma_multiplies(dtypes):
    if E4M3 in dtypes:
        require_hopper()
    depth = 32 // np.dtype(dtypes[0]).itemsize
    a, b = small_numbers((16, depth), dtypes[0], 1), small_numbers((8, depth), dtypes[1], 2)
    c = small_numbers((16, 8), np.int32 if np.int8 in dtypes else np.float32, 3)
    expected = product(a, b.T) + c
    warp_product[1, 32](a, b, c)
    np.testing.assert_array_equal(c, expected)


def test_tf32_drops_the_low_bits():
    a, b, c = np.zeros((16, 8), np.float32), np.eye(8, dtype=np.float32), np.zeros((16, 8), np.float32)
    a[0, 0] = 1 + 2**-10 + 2**-11 + 2**-12
    warp_product[1, 32](a, b, c)
    assert c[0, 0] == 1 + 2**-10


def test_mma_in_float64():
    @bw.kernel
    def multiply(a, b, c):
        row, k = divmod(bw.thread_idx.x, 4)
        c[row, 2 * k], c[row, 2 * k + 1] = bw.mma(a[row, k], b[k, row], (0.0, 0.0))

    random = np.random.default_rng(0)
    a, b, c = random.normal(size=(8, 4)), random.normal(size=(4, 8)), np.zeros((8, 8))
    multiply[1, 32](a, b, c)
    np.testing.assert_allclose(c, a @ b, atol=1e-14)


def test_mma_of_sixteen_rows_in_float64():
    @bw.kernel
    def multiply(a, b, c):
        row, k = divmod(bw.thread_idx.x, 4)
        sums = bw.mma((a[row, k], a[row + 8, k]), b[k, row], (0.0, 1.0, 2.0, 3.0))
        c[row, 2 * k], c[row, 2 * k + 1], c[row + 8, 2 * k], c[row + 8, 2 * k + 1] = sums

    random = np.random.default_rng(0)
    a, b, c = random.normal(size=(16, 4)), random.normal(size=(4, 8)), np.zeros((16, 8))
    multiply[1, 32](a, b, c)
    np.testing.assert_allclose(c, a @ b + np.tile([[0, 1], [2, 3]], 4).repeat(8, 0), atol=1e-14)
    assert [multiply.compile(a, b, c, arch=arch).ptx.count("mma.sync") for arch in ("sm_80", "sm_90")] == [2, 1]


def test_mma_of_depth_eight_in_float64():
    @bw.kernel
    def multiply(a, b, c):
        row, k = divmod(bw.thread_idx.x, 4)
        left = a[row, k], a[row + 8, k], a[row, k + 4], a[row + 8, k + 4]
        sums = bw.mma(left, (b[k, row], b[k + 4, row]), (0.0, 1.0, 2.0, 3.0))
        c[row, 2 * k], c[row, 2 * k + 1], c[row + 8, 2 * k], c[row + 8, 2 * k + 1] = sums

    random = np.random.default_rng(0)
    a, b, c = random.normal(size=(16, 8)), random.normal(size=(8, 8)), np.zeros((16, 8))
    multiply[1, 32](a, b, c)
    np.testing.assert_allclose(c, a @ b + np.tile([[0, 1], [2, 3]], 4).repeat(8, 0), atol=1e-14)
    assert [multiply.compile(a, b, c, arch=arch).ptx.count("mma.sync") for arch in ("sm_80", "sm_90")] == [4, 1]


def zeros(registers, dtype):
    return bw.Fragment.of((0,) * (registers * 4 // np.dtype(dtype).itemsize), dtype)


@pytest.mark.parametrize(
    ("kernel", "rule"),
    [
        (lambda x: bw.load_matrix(x, (0, 0)), "must be in shared memory, not in global"),
        (lambda x: bw.load_matrix(bw.shared_tile((8, 16), BF16), (0, 4)), "multiple of 8"),
        (lambda x: bw.load_matrix(bw.shared_tile((8, 12), BF16), (0, 0)), "runs of 16 aligned bytes"),
        (lambda x: bw.load_matrix(bw.shared_tile((8, 16), np.int8), (0, 0), transpose=True), "16-bit"),
        (lambda x: bw.store_matrix(bw.shared_tile((8, 8), BF16), (0, 0), zeros(1, np.float16)), "float16 as bfloat16"),
        (lambda x: bw.store_matrix(bw.shared_tile((8, 8), BF16), (0, 0), zeros(3, BF16)), "1, 2 or 4"),
        (lambda x: bw.Fragment.of((1, 2, 3), BF16), "holds 2"),
        (lambda x: zeros(2, BF16)[2], "of 2 registers"),
        (lambda x: bw.mma(zeros(4, BF16), zeros(2, np.float16), (0,) * 4), "bfloat16 by float16"),
        (lambda x: bw.mma(zeros(2, BF16), zeros(2, BF16), (0,) * 4), "4 and 2 registers"),
        (lambda x: bw.mma(zeros(4, BF16), zeros(2, BF16), (x[0, 0],) * 4), "are float32, not float16"),
    ],
)
def test_errors_state_the_rule(kernel, rule):
    assert rule in str(refusal(kernel, np.zeros((8, 8), np.float16)))


def test_an_older_architecture_is_named():
    def kernel():
        bw.store_matrix(bw.shared_tile((8, 8), BF16), (0, 0), zeros(1, BF16))

    error = refusal(kernel, arch="sm_80")
    assert "needs sm_90, compiling for sm_80" in error.cause and "bw.store_matrix(" in str(error)
