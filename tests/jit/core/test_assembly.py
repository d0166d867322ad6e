"""A kernel that just misses another block on a multiprocessor is assembled again."""

import re

import numpy as np
import pytest

import bytewarp as bw
from bytewarp.core.assembly import assemble_for_occupancy
from bytewarp.lowering.backends import toolkit
from bytewarp.runtime import Binary


def fill(x):
    x[bw.thread_idx.x] = 1


@pytest.mark.parametrize(
    ("options", "registers", "spills", "blocks"),
    [
        ({"block": 256}, 132, 0, "2"),
        ({"block": (16, 16)}, 81, 0, "3"),
        ({"block": 256}, 132, 8, None),
        ({"block": 256}, 128, 0, None),
        ({"block": 256}, 137, 0, None),
        ({"block": 64}, 132, 0, None),
        ({"block": 256, "min_blocks": 1}, 132, 0, "1"),
        ({}, 132, 0, None),
    ],
)
def test_which_assembly_is_kept(options, registers, spills, blocks):
    def assemble(ptx):
        toolkit.assemble(ptx, "sm_90")
        spilt = spills * ("minnctapersm" in ptx)
        return Binary(
            ptx.encode(), f"{spilt} bytes spill stores, {spilt} bytes spill loads\nUsed {registers} registers"
        )

    ptx = bw.kernel(fill, **options).compile(np.zeros(256), arch="sm_90").ptx
    found = re.findall(r"minnctapersm (\d+)", assemble_for_occupancy(ptx, assemble).cubin.decode())
    assert found == [blocks] * (blocks is not None)
