"""What a compiled kernel says of the resources that it takes."""

import numpy as np
import pytest

import bytewarp as bw


@bw.kernel(max_threads=256)
def reverse(x, size: bw.Const):
    tile = bw.shared(size, np.float32)
    tile[bw.thread_idx.x] = x[bw.thread_idx.x]
    bw.sync_threads()
    x[bw.thread_idx.x] = tile[len(x) - 1 - bw.thread_idx.x]


def compiled_here(size):
    return reverse.compile(np.zeros(256, np.float32), size, arch=bw.current_device().arch)


@pytest.mark.parametrize("size", [256, 15_000])
def test_resources_and_occupancy(size, target):
    compiled = compiled_here(size)
    assert 4 * size <= compiled.resources.shared_bytes <= 4 * size + 2048
    assert compiled.resources.max_threads == 256
    assert (compiled.resources.registers > 0) == (target == "cuda")
    assert compiled.occupancy(32) >= compiled.occupancy((16, 16)) >= 1
    assert compiled.occupancy(512) == compiled.occupancy(32, bw.current_device().limits.shared_bytes) == 0


@pytest.mark.parametrize("shape", [(0,), ("wide",), (32, -1), (32, 1.5)])
def test_an_impossible_block_is_an_error(shape):
    with pytest.raises(bw.LaunchError, match="block"):
        compiled_here(256).occupancy(*shape)


@pytest.mark.cpu
def test_code_for_a_gpu_needs_one():
    with pytest.raises(bw.LaunchError, match="only a GPU"):
        reverse.compile(np.zeros(256, np.float32), 256, arch="sm_90").occupancy(32)
