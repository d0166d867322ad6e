import numpy as np
import pytest

import bytewarp as bw
from bytewarp.kernels.arrays import view
from bytewarp.kernels.gemm import hopper, tiles
from bytewarp.kernels.gemm.hopper_plans import PLANS, Choice, Plan
from tests.lowering.intrinsics.tensor.support import BF16, product, require_hopper, small_numbers

PAIR_DOWN = Plan(128, 128, 6, cluster=(2, 1))
PAIR_ACROSS = Plan(128, 64, 3, cluster=(1, 2))
LATE = Plan(128, 192, 5)
SINGLE = Plan(64, 64, 2, consumers=1)


@pytest.fixture(autouse=True)
def hopper_only():
    require_hopper(exactly=True)


def placed(matrices, transposed):
    """Put matrices on the device, inside rows that are padded with NaN."""
    lines = matrices.transpose(0, 2, 1) if transposed else matrices
    padded = np.full((*lines.shape[:2], lines.shape[2] // 8 * 8 + 8), np.nan, lines.dtype)
    padded[:, :, : lines.shape[2]] = lines
    inside = bw.to_device(padded)[:, :, : lines.shape[2]]
    return inside.transpose(0, 2, 1) if transposed else inside


def run(choice, shape, transposed=(False, False), dtype=BF16, result=None, epilogue=None, broadcast=False):
    batches, m, n, k = shape
    a, b = small_numbers((batches, m, k), dtype, 1), small_numbers((1 if broadcast else batches, k, n), dtype, 2)
    left, right = map(placed, (a, b), transposed)
    if broadcast:
        right = view(right, (batches, k, n), (0, *right.strides[1:]))
    whole = bw.to_device(np.full((batches, m + 1, n + 8), 77, result or dtype))
    assert hopper.accepts(left, right)
    out = whole[:, :m, :n]
    hopper.Launch(left, right, out, choice)(left, right, out, tiles.checked_epilogue(epilogue), bw.current_stream())
    whole = whole.to_host()
    assert (whole[:, m:] == 77).all() and (whole[:, :, n:] == 77).all()
    return whole[:, :m, :n], product(a, b)


def check(*arguments, **options):
    result, expected = run(*arguments, **options)
    np.testing.assert_array_equal(result, expected.astype(np.float32).astype(result.dtype))


def test_a_cluster_shares_b():
    check(Choice(PAIR_DOWN), (1, 520, 136, 130))


def test_a_cluster_shares_a_transposed_a():
    check(Choice(PAIR_ACROSS), (3, 100, 200, 200), (True, True), np.float16, broadcast=True)


@pytest.mark.parametrize("k", [8, 200])
def test_chunks_that_wait_for_the_next_tile(k):
    assert LATE.chunks > LATE.buffers
    check(Choice(LATE), (bw.current_device().multiprocessors + 1, 72, 184, k))


def test_split_depth_with_an_epilogue():
    result, expected = run(Choice(SINGLE, splits=3), (1, 50, 67, 300), epilogue=lambda total, row, _: total + row)
    np.testing.assert_array_equal(result, (expected + np.arange(50)[:, None]).astype(np.float32).astype(BF16))


@pytest.mark.parametrize(
    ("plan", "splits"), [(Plan(128, 128, 5, paired=True), 1), (Plan(64, 16, 4, consumers=1, paired=True), 2)], ids=str
)
def test_a_pair_of_blocks_shares_the_depth(plan, splits):
    result, expected = run(
        Choice(plan, splits),
        (1, 150, 136 // plan.columns * 8, 330),
        (False, True),
        epilogue=lambda total, row, _: total + row,
    )
    np.testing.assert_array_equal(result, (expected + np.arange(150)[:, None]).astype(np.float32).astype(BF16))


@pytest.mark.parametrize("k", [8, 330])
def test_one_consumer_lags(k):
    check(Choice(Plan(128, 64, 4, cluster=(2, 1), lag=2)), (bw.current_device().multiprocessors + 1, 200, 64, k))


def add_bias(bias):
    return lambda total, row, column: total + bias[column] - row


def test_the_epilogue_sees_only_the_result():
    bias = np.arange(72, dtype=np.float32)
    result, expected = run(Choice(SINGLE), (2, 70, 72, 16), epilogue=add_bias(bw.to_device(bias)))
    np.testing.assert_array_equal(result, (expected + bias - np.arange(70)[:, None]).astype(np.float32).astype(BF16))


def test_an_epilogue_over_several_whole_tiles():
    bias, shape = np.arange(192, dtype=np.float32), (bw.current_device().multiprocessors + 1, 128, 192, 200)
    result, expected = run(Choice(LATE), shape, epilogue=add_bias(bw.to_device(bias)))
    np.testing.assert_array_equal(result, (expected + bias - np.arange(128)[:, None]).astype(np.float32).astype(BF16))
    with pytest.raises(bw.KernelError, match="index 19[01] is out of bounds"):
        run(Choice(LATE), shape, epilogue=add_bias(bw.zeros(190, np.float32)))


def test_a_failing_epilogue_is_reported(target):
    cases = [(SINGLE, 70)] if target == "cpu" else [(SINGLE, 70), (PAIR_DOWN, 30000), (PAIR_ACROSS, 30000)]
    for plan, m in cases:
        with pytest.raises(bw.KernelError, match="index 7[01] is out of bounds"):
            run(Choice(plan), (2, m, 72, 16), epilogue=add_bias(bw.zeros(70, np.float32)))
    check(Choice(SINGLE, splits=2), (1, 50, 67, 300))


@pytest.mark.gpu
@pytest.mark.parametrize("plan", PLANS, ids=str)
def test_each_shipped_plan(plan):
    index = list(PLANS).index(plan)
    check(Choice(plan), (2, 2100, 2056, 330), (bool(index & 1), bool(index & 2)))


@pytest.mark.gpu
@pytest.mark.parametrize("result", [BF16, np.float32])
def test_a_result_that_the_copy_engine_cannot_write(result):
    check(Choice(next(iter(PLANS))), (1, 300, 515, 100), result=result)
