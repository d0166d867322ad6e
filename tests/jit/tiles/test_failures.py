"""No `wgmma` starts in a warpgroup that has lost threads to a failed check."""

import re

import numpy as np
import pytest

import bytewarp as bw
from bytewarp import tiles
from bytewarp.lowering.backends import toolkit


@bw.kernel(block=256)
def biased(a, b, bias, out, place: bw.Const):
    left, total = tiles.load(a, (128, 16)), tiles.zeros((128, 16), np.float32)
    for step, right in enumerate(tiles.stream(b, (16, 16))):
        scores = tiles.map(lambda it, row: it + bias[row], left @ right, place(step))
        total += scores.astype(a.dtype) @ right
    tiles.store(out, total)


def by_row(step):
    return tiles.arange(128)[:, None]


def arguments(biases):
    a, b = (bw.to_device(np.ones((rows, 16), np.float16)) for rows in (128, 160))
    return a, b, bw.to_device(np.ones(biases, np.float32)), bw.zeros((128, 16), np.float32)


def test_the_block_counts_its_threads_between_a_check_and_a_product():
    ptx = biased.compile(*arguments(128), by_row, arch="sm_90").ptx
    assert re.findall(r"bar\.red\.popc|wgmma\.fence", ptx) == ["wgmma.fence", "bar.red.popc", "wgmma.fence"]
    assert "serialized" not in toolkit.assemble(ptx, "sm_90a")[1]


def test_a_check_on_which_all_threads_agree_needs_no_count():
    ptx = biased.compile(*arguments(128), lambda step: step, arch="sm_90").ptx
    assert "wgmma.fence" in ptx and "bar.red" not in ptx


@pytest.mark.parametrize("biases", [96, 101], ids=["whole warps", "some lanes"])
def test_the_failure_is_reported_and_the_next_launch_is_right(biases):
    with pytest.raises(bw.KernelError, match=f"out of bounds for axis 0 of shape .{biases},"):
        biased[1, 256](*arguments(biases), by_row)
        bw.synchronize()
    *given, out = arguments(128)
    biased[1, 256](*given, out, by_row)
    assert (out.to_host() == 10 * 16 * 17).all()
