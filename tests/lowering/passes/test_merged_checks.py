"""Checks that are merged across branches and unrolled loops fail where they would have failed one by one."""

import re

import numpy as np
import pytest

import bytewarp as bw
from bytewarp.lowering.passes import batch_loops, merge_checks
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.flow import reverse_postorder

UNMERGED = [item for item in bw.DEFAULT_PASSES if item not in (batch_loops, merge_checks)]


def through_registers(x, y, width, loop: bw.Const):
    held = bw.local(8, x.dtype)
    for step in loop(8):
        column = step * 32 + bw.thread_idx.x
        held[step] = x[column] if column < width else 0
    for step in loop(8):
        column = step * 32 + bw.thread_idx.x
        if column < width:
            y[column] = held[7 - step]


def winding(x, y, width, loop: bw.Const):
    total = x[0]
    for step in loop(3):
        if step * 40 >= width:
            return
        if x[step] > 1:
            total += 1
        if width > 100 or step == 2:
            y[step * 40] = total
        else:
            y[step * 30 + 1] = x[step * 50]
        total += x[int(total) % 7]


def two_rows(x, y, width, loop: bw.Const):
    """The loads of `x` need no check. Those of `y` have one that the loop changes, and one that it does not."""
    total = np.float32(0)
    for row in range(width // 20):
        columns = [step * 8 + bw.thread_idx.x for step in loop(12)]
        terms = [x[column] if column < len(x) else np.float32(0) for column in columns]
        terms += [y[column] + y[row * 9] if column < len(x) else np.float32(0) for column in columns]
        total += sum(terms)
        y[0] = total


def outcome(kernel, x_length, y_length, width, loop):
    x, y = np.arange(x_length, dtype=np.float32), np.zeros(y_length, np.float32)
    try:
        kernel[1, 1](x, y, width, loop)
    except bw.KernelError as error:
        return str(error), y.tolist()
    return "", y.tolist()


@pytest.mark.parametrize(
    ("function", "loop"),
    [(through_registers, bw.unroll), (through_registers, range), (winding, bw.unroll), (two_rows, bw.unroll)],
)
def test_the_same_check_fails_after_the_same_writes(function, loop):
    merged, plain = bw.kernel(function), bw.kernel(passes=UNMERGED)(function)
    cases = [(x, y, width, loop) for x in (2, 45, 100, 256) for y in (2, 35, 70, 256) for width in (0, 40, 90, 256)]
    expected = [outcome(plain, *case) for case in cases]
    assert [outcome(merged, *case) for case in cases] == expected
    assert len({error for error, _ in expected}) > 3


@pytest.mark.parametrize("loop", [bw.unroll, range])
def test_no_check_stands_between_guarded_loads(loop):
    x, modules = np.zeros(256, np.float32), []
    text = (
        bw.kernel(passes=[*bw.DEFAULT_PASSES, modules.append])(through_registers)
        .compile(x, x.copy(), 9, loop, arch="sm_90")
        .ptx
    )
    assert ".local" not in text and len(re.findall("ld.global.nc", text)) >= 8
    # Checks are left only on slow paths, from which the kernel never returns.
    assert not any(it.opcode is ops.CHECK for block in returning(modules[0]) for it in block.operations)


def returning(module):
    """Return, in order, the blocks from which the kernel may return."""
    blocks = reverse_postorder(module.kernel)
    found = {block for block in blocks if block.terminator.opcode is ops.RETURN}
    while more := {block for block in blocks if not found.isdisjoint(block.successors)} - found:
        found |= more
    return [block for block in blocks if block in found]


def test_the_test_comes_before_loads_that_need_no_check():
    x, modules = np.zeros(256, np.float32), []
    bw.kernel(passes=[*bw.DEFAULT_PASSES, modules.append])(two_rows).compile(x, x.copy(), 9, bw.unroll, arch="sm_90")
    blocks = returning(modules[0])
    (test,) = (n for n, block in enumerate(blocks) if not set(block.successors) <= set(blocks))
    assert not any(it.opcode is ops.LOAD for block in blocks[: test + 1] for it in block.operations)


def test_each_of_many_checks_reports_its_own_numbers():
    @bw.kernel(passes=[], opt=0)
    def fill(x):
        for i in bw.unroll(300):
            x[i] = 1

    for length in (3, 290):
        with pytest.raises(bw.KernelError, match=rf"index {length} .* shape \({length},\)"):
            fill[1, 1](np.zeros(length, np.float32))
