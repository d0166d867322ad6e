import numpy as np
import pytest

import bytewarp as bw
from tests.lowering.intrinsics.tensor.support import drain, fill, refusal


@pytest.mark.parametrize("swizzle", [None, 32, 128])
def test_views_agree_with_numpy(swizzle):
    @bw.kernel
    def views(x, sliced, turned, parted, part):
        tile = bw.shared_tile((2, 32, 64), np.float32, swizzle)[1]
        fill(tile, x)
        bw.sync_threads()
        drain(sliced, tile[8:24, 12:-4])
        drain(turned, tile.T[4:, 16:])
        drain(parted, tile.split(2, axis=1)[part].split(4)[part + 1])

    x = np.arange(32 * 64, dtype=np.float32).reshape(32, 64)
    expected = x[8:24, 12:-4], x.T[4:, 16:], x[16:24, 32:]
    results = [np.zeros(it.shape, np.float32) for it in expected]
    views[1, 64](x, *results, 1)
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result, wanted)


def test_a_run_time_index_is_checked():
    @bw.kernel
    def stray(row):
        bw.shared_tile((8, 32), np.float32, 128)[row, 0] = 1

    with pytest.raises(bw.KernelError, match="index 8 is out of bounds for axis 0 with size 8"):
        stray[1, 1](8)
        bw.synchronize()


def tile():
    return bw.shared_tile((16, 64), np.float16, 128)


@pytest.mark.parametrize(
    ("kernel", "rule"),
    [
        (lambda n: bw.shared_tile((12, 64), np.float16, 128), "multiple of 8 rows"),
        (lambda n: bw.shared_tile((8, 48), np.float16, 128), "multiple of the swizzle's 128 bytes"),
        (lambda n: bw.shared_tile((8, 64), np.float16, 48), "swizzle"),
        (lambda n: bw.shared_tile((8, 0), np.float16), "positive integers"),
        (lambda n: bw.shared_tile(8, np.complex64), "real numbers"),
        (lambda n: tile()[16, 0], "out of bounds"),
        (lambda n: tile()[4:], "multiple of 8 rows"),
        (lambda n: tile()[n:], "split"),
        (lambda n: tile()[::2], "no step"),
        (lambda n: tile()[n], "not a tile"),
        (lambda n: tile().split(3), "number of parts"),
        (lambda n: tile().split(2, axis=1), "whole panels"),
    ],
)
def test_errors_state_the_rule(kernel, rule):
    assert rule in str(refusal(kernel, 1))
