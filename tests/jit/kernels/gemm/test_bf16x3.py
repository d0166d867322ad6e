"""float32 and complex64 products through split bfloat16 parts lose nothing against ordinary multiply-adds."""

import numpy as np
import pytest

import bytewarp as bw
from bytewarp.kernels import matmul
from bytewarp.kernels.gemm import bf16x3, simt, tiles
from bytewarp.kernels.repeats import repeatable
from tests.jit.kernels.gemm.products import assert_product, column_major, random
from tests.lowering.intrinsics.tensor.support import require_hopper

rng = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def hopper_only():
    require_hopper(exactly=True)


@pytest.fixture
def n(target):
    return 24 if target == "cpu" else 520


def on_device(matrix):
    return (bw.to_device(matrix) if matrix.flags.c_contiguous else bw.to_device(matrix.T).T)[None]


def run(plan, a, b, epilogue=None):
    arrays = on_device(a), on_device(b), on_device(np.full((len(a), b.shape[1]), 77, a.dtype))
    plan(*arrays)(*arrays, tiles.checked_epilogue(epilogue), bw.current_stream())
    return arrays[2].to_host()[0]


def split(a, b, epilogue=None):
    return run(lambda *_: bf16x3.Panels(256, 256), a, b, epilogue)


def spread(shape, bits):
    return np.ldexp(random(shape), rng.integers(-bits, bits + 1, shape))


def cancelling(n, depth):
    a, b = random((n, depth // 2)), random((depth // 2, n))
    return np.hstack([a, -a]), np.vstack([b, b * (1 + random(b.shape) / 4096)])


DATA = {
    "normal": lambda n, depth: (random((n, depth)), random((depth, n))),
    "positive": lambda n, depth: (abs(random((n, depth))), abs(random((depth, n)))),
    "wide exponents": lambda n, depth: (spread((n, depth), 24), spread((depth, n), 24)),
    "cancelling": cancelling,
}


@pytest.mark.parametrize("depth", [bf16x3.MIN_DEPTH, pytest.param(16384, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", DATA)
def test_the_error_is_less_than_that_of_multiply_adds(kind, depth, n):
    a, b = DATA[kind](n, depth)
    exact = a.astype(np.float64) @ b
    assert np.linalg.norm(split(a, b) - exact) < np.linalg.norm(run(simt.plan, a, b) - exact)


def test_a_permutation_is_exact(n):
    x, order = spread((n, n), 60), rng.permutation(n)
    x[0, :2] = np.nextafter(np.float32([2, -1]), 0)
    permutation = np.eye(n, dtype=np.float32)[order]
    np.testing.assert_array_equal(split(permutation, x), x[order])
    np.testing.assert_array_equal(split(x, permutation.T.copy()), x[:, order])


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan, np.finfo(np.float32).max, 1e-45, 1.2345678e-36])
def test_numbers_that_do_not_split_give_what_multiply_adds_give(value, n):
    for operand in range(2):
        operands = random((n, 72)), random((72, n))
        operands[operand][-1, -1] = value
        last = slice(n // 256 * 256, n)  # The panel that holds it.
        np.testing.assert_array_equal(split(*operands)[last, last], run(simt.plan, *operands)[last, last])


@pytest.mark.parametrize("scale", [2.0**-68, 2.0**63])
def test_products_that_underflow_or_overflow_give_what_multiply_adds_give(scale, n):
    a, b = random((n, 72)) * scale, random((72, n)) * scale
    np.testing.assert_array_equal(split(a, b), run(simt.plan, a, b))


def test_results_repeat(n):
    a, b = random((n, 200)), random((200, n))
    np.testing.assert_array_equal(split(a, b), split(a, b))


@pytest.mark.parametrize(
    ("dtype", "order"),
    [
        pytest.param(np.float32, column_major, marks=pytest.mark.gpu),
        (np.complex64, np.array),
        pytest.param(np.complex64, column_major, marks=pytest.mark.gpu),
    ],
)
def test_panels_with_an_epilogue(dtype, order, n):
    a, b = order(random((259, 67), dtype)), order(random((67, n + 1), dtype))
    result = split(a, b, lambda total, row, column: -total if (row // 3 + column // 5) % 2 else total)
    signs = 1 - (np.arange(259)[:, None] // 3 + np.arange(n + 1) // 5) % 2 * 2
    assert_product(result, a, b, lambda product: product * signs)


def test_a_depth_at_which_corrections_are_promoted():
    a, b = random((8, 2100)), random((2100, 24))
    assert_product(split(a, b), a, b)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_scratch_stays_within_one_copy(dtype):
    a, b, out = arrays = [bw.zeros((1, 4096, 4096), dtype) for _ in range(3)]
    bound = sum(array.nbytes for array in arrays)
    assert bf16x3.plan(a, b, out, bound).scratch_bytes(a, b) <= bound
    assert bf16x3.plan(a, b, out, bound // 100) is None


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_matmul_splits_a_large_batch(dtype, monkeypatch):
    a, b, bias = random((3, 3100, 2051), dtype), random((2051, 3000), dtype), random(3000, dtype)
    a[1, 5, 7] = np.nan
    splits, original = [], bf16x3._split
    monkeypatch.setattr(bf16x3, "_split", lambda *arguments: splits.append(1) or original(*arguments))
    result = matmul(a[::2], b, epilogue=lambda total, row, column: total + bias[column])
    assert splits
    assert_product(result[:, -9:], a[::2, -9:], b, lambda product: product + bias)
    assert (np.isnan(matmul(a[:2], b)).any(-1) == np.isnan(a[:2]).any(-1)).all()


def test_a_split_product_is_replayed(n):
    calls = []

    @repeatable
    def product(a, b, *, out):
        calls.append(1)
        bf16x3.Panels(256, 256)(a, b, out, None, bw.current_stream())
        return out

    for special in (1, 1, 1, np.inf):
        a, b = (rng.integers(1, 4, shape).astype(np.float32) for shape in ((n, 512), (512, n)))
        a[0, 0] = special
        out = product(on_device(a), on_device(b), out=bw.zeros((1, n, n), np.float32))
        np.testing.assert_array_equal(out.to_host()[0], a @ b)
    assert len(calls) == 2
