"""Warpgroups may trade only the registers that their block has."""

import re

import numpy as np
import pytest

import bytewarp as bw
from bytewarp import warpgroup
from bytewarp.lowering.backends import toolkit
from tests.lowering.intrinsics.tensor.support import refusal

X = np.zeros(1, np.int32)
PRODUCERS = {
    "first": lambda x: warpgroup.index() == 0,
    "last": lambda x: bw.thread_idx.x // 128 == bw.block_dim.x // 128 - 1,
    "by_warp": lambda x: bw.warp.index() % 32 < 4,
}


def trade(released, claimed, is_producer=PRODUCERS["first"]):
    def kernel(x):
        if x[0] < 0:
            return
        if is_producer(x):
            warpgroup.release_registers(released)
        else:
            warpgroup.claim_registers(claimed)
        x[0] = 1

    return kernel


@pytest.mark.parametrize("arch", ["sm_90", "cpu"])
def test_claims_beyond_the_share_are_refused_with_the_sizes(arch):
    error = refusal(trade(56, 240), X, arch=arch, block=384, min_blocks=1)
    assert error.cause == (
        "the warpgroups take 56, 240, 240 registers for each thread, or 68608 in all, "
        "and the block has 64512: 168 for each of 384 threads"
    )
    assert "claim_registers(claimed)" in error.location.render()


@pytest.mark.parametrize(
    ("options", "released", "claimed", "producer"),
    [
        ({"block": 384, "min_blocks": 1}, 24, 240, "first"),
        ({"max_threads": 384, "min_blocks": 1}, 40, 232, "last"),
        ({"block": (32, 8), "min_blocks": 2}, 24, 232, "by_warp"),
        ({"block": 640, "min_blocks": 1}, 32, 112, "last"),
        ({"block": 384, "max_registers": 128}, 32, 176, "first"),
    ],
)
def test_the_share_is_what_the_assembler_gives(options, released, claimed, producer):
    ptx = bw.kernel(trade(released, claimed, PRODUCERS[producer]), **options).compile(X, arch="sm_90").ptx
    cause = refusal(trade(released + 8, claimed, PRODUCERS[producer]), X, **options).cause
    (used,) = re.findall(r"Used (\d+) registers", toolkit.assemble(ptx, "sm_90a")[1])
    assert f": {used} for each" in cause


def test_a_role_that_data_chooses_is_trusted():
    kernel = bw.kernel(trade(24, 240, lambda x: x[0] == warpgroup.index()), block=384, min_blocks=1)
    assert "setmaxnreg.inc" in kernel.compile(X, arch="sm_90").ptx


def release_then_claim(x):
    warpgroup.release_registers(56)
    for _ in range(x[0]):
        bw.sync_threads()
    if warpgroup.index() > 0:
        warpgroup.claim_registers(240)


def claim_too_few(x):
    warpgroup.claim_registers(160)
    warpgroup.claim_registers(168)


@pytest.mark.parametrize(
    ("kernel", "rule"),
    [
        (release_then_claim, "take 56, 240, 240"),
        (trade(24, 240, lambda x: False), "take 240, 240, 240"),
        (trade(24, 240, lambda x: bw.warp.index() == 0), "all four must trade"),
        (trade(176, 240), "from 168 to 176"),
        (claim_too_few, "from 168 to 160"),
    ],
)
def test_other_misuses(kernel, rule):
    assert rule in refusal(kernel, X, block=384, min_blocks=1).cause
