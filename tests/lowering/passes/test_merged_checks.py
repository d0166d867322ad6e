"""Checks that are merged across branches and unrolled loops fail where they would have failed one by one."""

import re

import numpy as np
import pytest

import bytewarp as bw
from bytewarp.lowering.passes import batch_loops, merge_checks, version_loops
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.flow import reverse_postorder

UNMERGED = [item for item in bw.DEFAULT_PASSES if item not in (version_loops, batch_loops, merge_checks)]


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


def scattered(x, y, width, loop: bw.Const):
    """The first index is neither the least nor the greatest, and a guard hides two of them."""
    for step in (0, 3, -41, 1, -2, 9):
        y[width // 2 + step] += x[width + step] + (x[width + 200] + x[width - 90] if width > 50 else 0)


def unsigned(x, y, width, loop: bw.Const):
    """An index wraps round below zero."""
    for step in loop(6):
        y[step] = x[np.uint32(width) + np.uint32(2) - np.uint32(step)]


def outcome(kernel, x_length, y_length, width, loop):
    x, y = np.arange(x_length, dtype=np.float32), np.zeros(y_length, np.float32)
    try:
        kernel[1, 1](x, y, width, loop)
    except bw.KernelError as error:
        return str(error), y.tolist()
    return "", y.tolist()


@pytest.mark.parametrize(
    ("function", "loop"),
    [
        (through_registers, bw.unroll),
        (through_registers, range),
        (winding, bw.unroll),
        (two_rows, bw.unroll),
        (scattered, None),
        (unsigned, bw.unroll),
    ],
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
    passes = [item for item in bw.DEFAULT_PASSES if item is not version_loops]
    bw.kernel(passes=[*passes, modules.append])(two_rows).compile(x, x.copy(), 9, bw.unroll, arch="sm_90")
    blocks = returning(modules[0])
    (test,) = (n for n, block in enumerate(blocks) if not set(block.successors) <= set(blocks))
    assert not any(it.opcode is ops.LOAD for block in blocks[: test + 1] for it in block.operations)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.uint32, np.int64, np.uint64])
@pytest.mark.parametrize("steps", [(0, 1, 2, 3, 4), (2, 0, 7, 3, 1), (0, 1, 2**31, 3), (0, 1, 2**32 + 2, 3)])
def test_a_span_of_indices_fails_like_its_checks(dtype, steps):
    limits = np.iinfo(dtype)
    steps = tuple(dtype(step % (limits.max + 1)) for step in steps)

    def gather(x, y, start, _):
        for position in bw.unroll(len(steps)):
            y[position] = x[np.uint64(start + steps[position])]

    merged, plain = bw.kernel(gather), bw.kernel(passes=UNMERGED)(gather)
    starts = [0, 3, 5, 6, 9, 10, -1, -3, 2**31 - 2, 2**32 - 2, 2**32 + 1, limits.min, limits.max, limits.max - 1]
    cases = [(10, 5, dtype(start), None) for start in starts if limits.min <= start <= limits.max]
    assert [outcome(merged, *case) for case in cases] == [outcome(plain, *case) for case in cases]


def test_neighbouring_indices_share_their_tests():
    def window(x, y):
        y[0] = sum([x[bw.global_id() + step] for step in bw.unroll(40)])

    x, modules = np.zeros(256, np.float32), []
    bw.kernel(passes=[*bw.DEFAULT_PASSES, modules.append])(window).compile(x, x.copy(), arch="sm_90")
    assert sum(it.opcode is ops.LESS for block in returning(modules[0]) for it in block.operations) <= 3


def test_each_of_many_checks_reports_its_own_numbers():
    @bw.kernel(passes=[], opt=0)
    def fill(x):
        for i in bw.unroll(300):
            x[i] = 1

    for length in (3, 290):
        with pytest.raises(bw.KernelError, match=rf"index {length} .* shape \({length},\)"):
            fill[1, 1](np.zeros(length, np.float32))
