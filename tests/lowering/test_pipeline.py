"""The pipeline from a user's side: their own passes, the bare pipeline, recursion, and failures at run time."""

import copy
import gc

import numpy as np
import pytest

import bytewarp as bw
from bytewarp.lowering import status
from bytewarp.lowering.passes import rewrite
from bytewarp.tracer.mir import operations as ops

PIPELINES = [{}, {"passes": [], "opt": 0}]


def shift(x):
    tile = bw.shared(64, np.float32)
    t = bw.thread_idx.x
    tile[t] = x[t]
    bw.sync_threads()
    if t > 0:
        x[t] = tile[t - 1] + tile[t]


def test_a_users_pass_changes_the_kernel():
    def subtract_instead(module):
        for at in rewrite(module):
            if at.operation.opcode is ops.ADD and at.operation.result.type.is_float:
                at.replace(at.emit(ops.SUBTRACT, *at.operation.operands))

    x = np.arange(64, dtype=np.float32)
    bw.kernel(passes=[subtract_instead, *bw.DEFAULT_PASSES])(shift)[1, 64](x)
    assert x.tolist() == [0] + [-1] * 63


def find_barrier(module):
    return next((b, it) for b in module.kernel.blocks for it in b.operations if it.opcode.convergent)


def drop_definitions(module):
    del module.kernel.blocks[0].operations[:-1]


def copy_barrier(module):
    block, barrier = find_barrier(module)
    block.successors[0].operations.insert(0, copy.copy(barrier))


def sink_barrier(module):
    block, barrier = find_barrier(module)
    block.operations.remove(barrier)
    block.successors[0].operations.insert(0, barrier)


def divide_by_zero(module):
    return 1 / 0


@pytest.mark.parametrize(
    ("item", "complaint"),
    [
        (drop_definitions, "not defined on every path"),
        (copy_barrier, "copied the convergent"),
        (sink_barrier, "moved the convergent .* across control flow"),
        (divide_by_zero, "ZeroDivisionError"),
    ],
)
def test_a_faulty_pass_is_named(item, complaint):
    with pytest.raises(bw.CompileError, match=f"the pass {item.__name__} .*{complaint}"):
        bw.kernel(passes=[*bw.DEFAULT_PASSES, item])(shift).compile(np.zeros(64, np.float32), arch="sm_90")


def depth(n):
    return 0 if n == 0 else depth(n - 1) + 1


@pytest.mark.parametrize("options", PIPELINES)
def test_recursion_is_checked(options):
    @bw.kernel(max_depth=20, **options)
    def kernel(out, n):
        out[0] = depth(n)

    out = np.zeros(1, np.int64)
    with pytest.raises(bw.KernelError, match="RecursionError.*max_depth=20"):
        kernel[1, 1](out, 10**6)
    assert out[0] == 0
    kernel[1, 1](out, 19)
    assert out[0] == 19


@pytest.mark.parametrize("options", PIPELINES)
def test_a_failed_thread_hangs_neither_a_barrier_nor_a_spin_wait(options):
    @bw.kernel(**options)
    def kernel(flag, where):
        if bw.thread_idx.x == 70:
            flag[where] = 0
        bw.sync_threads()
        if bw.global_id() == 70:
            bw.atomic.store(flag, 0, 1)
        while bw.atomic.load(flag, 0) == 0:
            pass

    with pytest.raises(bw.KernelError, match="IndexError") as caught:
        kernel[1, 128](np.zeros(2, np.int32), 2)
    assert caught.value.thread == (70, 0, 0)
    flag = np.zeros(2, np.int32)
    kernel[1, 128](flag, 1)
    assert flag[0] == 1


def test_shared_arrays_above_48_kilobytes():
    @bw.kernel
    def kernel(out):
        large, small, rest = bw.shared(14_000, np.int32), bw.shared(3, np.int8), bw.dynamic_shared(np.int32)
        for i in range(bw.thread_idx.x, len(large), 64):
            large[i], small[i % 3], rest[i % 64] = i, 5, 7
        bw.sync_threads()
        for i in range(bw.thread_idx.x, len(large), 64):
            out[i] = large[len(large) - 1 - i] + small[i % 3] + rest[i % 64]

    out = np.zeros(14_000, np.int32)
    kernel[1, 64, None, 256](out)
    np.testing.assert_array_equal(out, np.arange(14_000)[::-1] + 12)


def test_only_arrays_that_may_be_written_must_be_writable():
    @bw.kernel
    def kernel(source, first, second, choose):
        target = first if choose else second
        bw.atomic.add(target[1:], 0, source[0])

    source, first, second = (np.full(2, 3, np.int64) for _ in range(3))
    source.flags.writeable = False
    kernel[1, 1](source, first, second, False)
    assert (first.tolist(), second.tolist()) == ([3, 3], [3, 6])
    with pytest.raises(bw.Error, match="first"):
        kernel[1, 1](second, source, first, False)


def test_printing_more_than_the_buffer_holds_says_so(capsys):
    @bw.kernel
    def kernel():
        print(bw.global_id())

    kernel[256, 256]()
    bw.synchronize()
    *numbers, last = capsys.readouterr().out.splitlines()
    assert len(set(numbers)) == (status.SIZE - status.LOG) // 24 and "the rest is lost" in last


@pytest.mark.parametrize("enabled", [True, False])
def test_compiling_leaves_the_garbage_collector_as_it_was(enabled):
    seen = []

    def failing(module):
        seen.append(gc.isenabled())
        raise ValueError

    gc.enable() if enabled else gc.disable()
    try:
        with pytest.raises(bw.CompileError):
            bw.kernel(lambda: None, passes=[failing]).compile()
        assert (seen, gc.isenabled()) == ([False], enabled)
    finally:
        gc.enable()
