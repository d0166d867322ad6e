import numpy as np
import pytest

import bytewarp as bw
from tests.lowering.intrinsics.tensor.support import drain, refusal


@pytest.mark.parametrize("count", [2, 4, 8])
def test_copies_whole_runs(count):
    @bw.kernel
    def copy(x, out):
        tile = bw.shared_tile((8, 64), x.dtype, 128)
        for index in range(bw.thread_idx.x * count, x.size, 32 * count):
            bw.async_copy.start(tile, divmod(index, 64), x, divmod(index, 64), count)
        bw.async_copy.commit()
        bw.async_copy.wait()
        bw.sync_threads()
        drain(out, tile)

    x = np.arange(512, dtype=np.int16).reshape(8, 64)
    out = np.zeros_like(x)
    copy[1, 32](x, out)
    np.testing.assert_array_equal(out, x)


@bw.kernel
def copy_ragged(x, out, extra):
    staged, done, lane = bw.shared((8, 16), x.dtype), bw.mbarrier(), bw.thread_idx.x
    if lane == 0:
        done.init(32)
    bw.sync_threads()
    row, column = lane // 4, lane % 4 * 4
    valid = x.shape[1] + extra - column if row < len(x) else 0
    bw.async_copy.start(staged, (row, column), x, (row, column), 4, valid)
    bw.async_copy.arrive(done)
    done.wait(0)
    drain(out, staged)


def test_zeros_fill_what_is_not_valid():
    x = bw.to_device(np.arange(1, 81, dtype=np.float32).reshape(5, 16))[:, :10]
    out, expected = bw.to_device(np.ones((8, 16), np.float32)), np.zeros((8, 16))
    copy_ragged[1, 32](x, out, 0)
    expected[:5, :10] = x.to_host()
    np.testing.assert_array_equal(out.to_host(), expected)


@pytest.mark.parametrize(
    ("columns", "extra", "message"),
    [(slice(10), 1, "out of bounds"), (slice(1, 9), 0, "aligned to 16"), (slice(0, 16, 2), 0, "gaps")],
)
def test_a_bad_source_fails_a_check(columns, extra, message):
    with pytest.raises(bw.KernelError, match=message):
        copy_ragged[1, 32](bw.zeros((5, 16), np.float32)[:, columns], bw.zeros((8, 16), np.float32), extra)
        bw.synchronize()


@pytest.mark.parametrize(
    ("kernel", "rule"),
    [
        (lambda x: bw.async_copy.start(x, 0, x, 0, 4), "destination must be in shared memory"),
        (lambda x: bw.async_copy.start(bw.shared(4, x.dtype), 0, bw.shared(4, x.dtype), 0, 4), "in global memory"),
        (lambda x: bw.async_copy.start(bw.shared(4, np.int32), 0, x, 0, 4), "cannot convert"),
        (lambda x: bw.async_copy.start(bw.shared(4, x.dtype), 0, x, 0, 3), "1, 2, 4"),
    ],
)
def test_errors_state_the_rule(kernel, rule):
    assert rule in str(refusal(kernel, np.zeros(8, np.float32)))
