"""Kernels across pickling, fork and exit, and what they leave in memory."""

import copy
import gc
import os
import pickle
import tracemalloc
import weakref

import numpy as np
import pytest

import bytewarp as bw
from bytewarp import global_id, thread_idx
from tests.jit.support import run_script, start_script

OFFSET = 100


def make_kernel(scale):
    def helper(value):
        return value * scale + OFFSET

    @bw.kernel(boundscheck=False, block=4)
    def fill(out, n: bw.Const = 2):
        for _ in bw.unroll(n):
            out[global_id()] += helper(thread_idx.x)

    return fill


def test_a_launched_kernel_gives_the_same_result_in_a_worker(tmp_path):
    kernel, out = make_kernel(3), np.zeros(4, np.int64)
    kernel.over(4)(out)
    (tmp_path / "kernel.pickle").write_bytes(pickle.dumps(kernel))
    script = """
        import pickle
        kernel, out = pickle.load(open("kernel.pickle", "rb")), np.zeros(4, np.int64)
        kernel.over(4)(out)
        print(out.tolist())
    """
    assert run_script(tmp_path, script) == str(out.tolist()) == "[200, 206, 212, 218]"
    with pytest.raises(bw.LaunchError, match="block="):
        copy.deepcopy(kernel)[1, 2](out)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_children_launch(tmp_path, target):
    script = """
        import multiprocessing

        @bw.kernel
        def fill(out, value):
            out[bw.global_id()] = value

        def work(value):
            out = np.zeros(1 << 18)
            try:
                fill.over(out.size)(out, value)
            except bw.LaunchError as error:
                return "spawn" in str(error)
            return float(out.mean())

        for _ in range(2):
            with multiprocessing.get_context("fork").Pool(2) as pool:
                print(pool.map(work, [1.0, 2.0]), work(3.0), work(4.0))
    """
    before, after = run_script(tmp_path, script).splitlines()
    assert before == "[1.0, 2.0] 3.0 4.0"
    assert after == ("[True, True] 3.0 4.0" if target == "cuda" else before)


@pytest.mark.gpu
def test_an_error_that_nothing_waited_for_is_printed_at_exit_and_fails_the_process(tmp_path):
    script = """
        @bw.kernel
        def odd(n):
            assert n % 2 == 0, "odd size"

        odd[1, 1](3)
    """
    process = start_script(tmp_path, script)
    assert "odd size" in process.communicate(timeout=200)[1] and process.returncode != 0


def test_a_dropped_kernel_frees_its_code_and_keeps_no_argument():
    kernel, out = make_kernel(5), bw.zeros(4, np.int64)
    for _ in range(3):
        kernel.over(4)(out)
    array = weakref.ref(out)
    del out
    assert array() is None
    ((variant,),) = kernel._table._variants.values()
    watched = [weakref.ref(item) for item in (kernel, kernel.function, *variant.loaded.values())]
    del kernel, variant
    gc.collect()
    assert [item() for item in watched] == [None] * 3


def test_launches_of_ever_new_shapes_hold_bounded_memory():
    @bw.kernel
    def nothing(x, a): ...

    x = bw.zeros(4, np.float32)

    def launch(first):
        for n in range(first, first + 1536):
            nothing[1, 1, None, n](x, float(n))
        bw.synchronize()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    nothing[1, 1](x, 0.0)
    tracemalloc.start()
    try:
        before, after = launch(1), launch(2000)
    finally:
        tracemalloc.stop()
    assert after - before < 30_000


def test_defining_a_kernel_imports_no_intrinsics(tmp_path):
    script = """
        import sys

        bw.kernel(lambda: None)
        print([name for name in sys.modules if name.startswith("bytewarp.lowering.intrinsics.")])
    """
    assert run_script(tmp_path, script) == "[]"
