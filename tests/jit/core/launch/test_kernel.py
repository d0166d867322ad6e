"""Launch shapes, options, errors, guards and `compile`."""

import math
import sys
import threading
import traceback
import warnings

import ml_dtypes
import numpy as np
import pytest

import bytewarp as bw
from bytewarp.core.assembly import assembler_warnings
from tests.jit.support import builds, evaluate

GAIN = 2
TABLE = np.arange(4.0)


def saxpy(a, x, y):
    i = bw.global_id()
    if i < len(y):
        y[i] += a * x[i]


@bw.kernel
def shape(out):
    if bw.global_id(0) + bw.global_id(1) + bw.global_id(2) == 0:
        out[0], out[1], out[2] = bw.grid_dim.x, bw.grid_dim.y, bw.grid_dim.z
        out[3], out[4], out[5] = bw.block_dim.x, bw.block_dim.y, bw.block_dim.z


@bw.kernel
def poke(x, i):
    x[i] = 1


def shape_of(launch):
    out = np.zeros(6, np.int64)
    launch(out)
    return out[:3].tolist(), out[3:].tolist()


def test_saxpy_and_its_counts(cache):
    kernel, x, y = bw.kernel(saxpy), np.arange(1000, dtype=np.float32), np.zeros(1000, np.float32)
    for _ in range(4):
        kernel[4, 256](2.0, x, y)
    np.testing.assert_array_equal(y, 8 * x)
    assert kernel.cache_info()._asdict() == {"hits": 3, "disk_hits": 0, "compiles": 1}
    assert (kernel.__name__, kernel.function) == ("saxpy", saxpy)


def test_forms_of_a_shape():
    assert shape_of(shape[(2, 3), (4, 2, 5)]) == ([2, 3, 1], [4, 2, 5])
    assert shape_of(shape[[2], np.int64(7), None, 0]) == ([2, 1, 1], [7, 1, 1])


def test_a_mutable_extent_is_read_at_each_launch():
    class Count:
        def __index__(self):
            return self.value

    count = Count()
    for count.value in (2, 3):
        assert shape_of(shape[count, 1])[0] == [count.value, 1, 1]


@pytest.mark.parametrize("threads", [1, 33, 1000, (100, 100), (3, 500), (5, 6, 7), (1, 1, 300)])
def test_over_covers_every_axis_with_whole_warps(threads):
    grid, block = shape_of(shape.over(threads))
    wanted = (*np.atleast_1d(threads), 1, 1)
    assert all((blocks - 1) * size < n <= blocks * size for blocks, size, n in zip(grid, block, wanted, strict=False))
    assert math.prod(block) % 32 == 0


def test_over_follows_the_options():
    assert shape_of(shape.with_options(block=96).over(100)) == ([2, 1, 1], [96, 1, 1])
    assert shape_of(shape.with_options(max_threads=100).over(1000))[1] == [64, 1, 1]
    assert shape_of(shape.with_options(block=32, cluster=2).over(65)) == ([4, 1, 1], [32, 1, 1])
    assert shape_of(shape.over(0)) == ([0] * 3, [0] * 3)


@pytest.mark.parametrize(
    ("configuration", "message"),
    [
        (4, r"kernel\[grid, block\]"),
        ((1, 1, None, 0, 0), r"kernel\[grid, block\]"),
        ((0, 32), "must be positive.*over"),
        ((1, -1), "must be positive"),
        ((2.5, 32), "grid must be an integer"),
        ((1, (1, 1, 1, 1)), "block must be an integer"),
        ((1, 1025), "1025"),
        ((1, (64, 64)), "4096 threads"),
        (((1, 65536), 1), "y extent is 65536"),
        ((1, 1, None, -1), "shared memory"),
        ((1, 1, None, 1 << 20), "shared memory"),
        ((1, 1, "fast"), "expected a stream"),
        ((1, 1, 128), "not a stream"),
    ],
)
def test_an_impossible_shape_runs_nothing(configuration, message):
    out = bw.zeros(6, np.int64)
    for _ in range(2):
        shape[1, 1](bw.zeros(6, np.int64))
    with pytest.raises(bw.LaunchError, match=message):
        shape[configuration](out)
    assert not out.to_host().any()


@pytest.mark.parametrize("options", [{"block": 64}, {"max_threads": 64}])
def test_launch_bounds_are_enforced(options):
    with pytest.raises(bw.LaunchError, match="declared with"):
        shape_of(shape.with_options(**options)[1, 128])


def test_a_call_needs_a_shape():
    with pytest.raises(bw.LaunchError, match=r"shape\[grid, block\]"):
        shape(np.zeros(6))
    with pytest.raises(bw.CompileError, match="cannot call a kernel"):
        bw.kernel(lambda out: shape(out))[1, 1](np.zeros(6))
    assert shape_of(bw.kernel(lambda out: shape.function(out))[2, 3]) == ([2, 1, 1], [3, 1, 1])


@pytest.mark.parametrize(
    "options",
    [{"bounds": False}, {"boundscheck": "no"}, {"opt": 4}, {"passes": 3}, {"block": "x"}, {"max_registers": 2}],
)
def test_a_wrong_option_is_refused_at_once(options):
    with pytest.raises(bw.CompileError, match=next(iter(options))):
        bw.kernel(**options)


@pytest.mark.parametrize("function", [len, "void(int32)", None, lambda: (yield)])
def test_only_plain_functions_are_kernels(function):
    with pytest.raises(bw.CompileError):
        bw.kernel(function)


@pytest.mark.gpu
def test_a_grid_past_31_bits_after_a_small_one():
    @bw.kernel
    def last(out):
        if bw.global_id() == bw.global_size() - 1:
            out[0] = bw.global_id()

    out = bw.zeros(1, np.int64)
    for blocks in (4, 4, 4, 2**23 + 1):
        last[blocks, 256](out)
        assert out.to_host()[0] == blocks * 256 - 1


def test_globals_cells_and_code_guard_each_launch(monkeypatch):
    offset = 0

    def helper():
        return 100

    @bw.kernel
    def total(out):
        out[0] = GAIN + TABLE[3] + offset + helper() + abs(-1000)

    assert evaluate(total) == 1105
    monkeypatch.setattr(sys.modules[__name__], "GAIN", 5)
    assert evaluate(total) == 1108
    monkeypatch.setattr(sys.modules[__name__], "TABLE", TABLE.copy())
    assert evaluate(total) == 1108
    TABLE[3] = 13
    assert evaluate(total) == 1118
    offset = 20
    assert evaluate(total) == 1138
    helper.__code__ = (lambda: 200).__code__
    assert evaluate(total) == 1238
    monkeypatch.setitem(globals(), "abs", lambda value: 0)
    assert evaluate(total) == 238


def test_an_earlier_value_finds_its_variant_again():
    @bw.kernel
    def read(out):
        out[0] = gain

    for gain in (0.5, 1.5, 0.25 * len("ab"), 1.5):
        assert evaluate(read) == gain
    assert builds(read) == 2


def test_a_compile_error_has_no_compiler_frames_and_leaves_nothing(cache):
    @bw.kernel
    def broken(out):
        out[0] = not_yet_defined  # noqa: F821

    with pytest.raises(bw.CompileError, match="not_yet_defined") as caught:
        broken[1, 1](np.zeros(1))
    text = "".join(traceback.format_exception(caught.value))
    assert "tracer" not in text and "lowering" not in text and text.count('File "') <= 4
    assert broken.cache_info() == (0, 0, 0) and not cache.exists()


def test_a_kernel_error_with_host_arrays_is_raised_by_its_launch():
    x = np.zeros(4)
    for _ in range(3):
        with pytest.raises(bw.KernelError, match=r"(?s)9.*x\[i\] = 1"):
            poke[1, 1](x, 9)
        poke[1, 1](x, 2)
    assert x.tolist() == [0, 0, 1, 0]


@pytest.mark.parametrize("wait", [lambda x: bw.synchronize(), lambda x: x.to_host()])
def test_a_kernel_error_with_device_arrays_is_raised_once(wait):
    x = bw.zeros(4, np.float64)
    for _ in range(3):
        with pytest.raises(bw.KernelError):
            poke[1, 1](x, 9)
            wait(x)
        poke[1, 1](x, 2)
        assert x.to_host().tolist() == [0, 0, 1, 0]


@pytest.mark.gpu
def test_a_kernel_error_is_raised_by_the_next_launch():
    x = bw.zeros(4, np.float64)
    for _ in range(3):
        poke[1, 1](x, 9)
        x.device.wait_idle()
        with pytest.raises(bw.KernelError):
            poke[1, 1](x, 0)
    assert not x.to_host().any()


def test_an_error_reaches_only_the_thread_that_launched():
    failures = dict.fromkeys((1, 2, 9), 0)

    def work(index):
        for _ in range(100):
            try:
                poke[1, 1](np.zeros(4), index)
            except bw.KernelError:
                failures[index] += 1

    threads = [threading.Thread(target=work, args=(index,)) for index in failures]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert failures == {1: 0, 2: 0, 9: 100}


def test_threads_compile_once(cache):
    kernel, gate = bw.kernel(saxpy), threading.Barrier(8)
    outputs = [bw.zeros(64, np.float64) for _ in range(8)]

    def work(index):
        x = bw.to_device(np.ones(64))
        gate.wait()
        for _ in range(200):
            kernel[1, 64](float(index), x, outputs[index])

    threads = [threading.Thread(target=work, args=(index,)) for index in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [set(out.to_host()) for out in outputs] == [{200 * index} for index in range(8)]
    assert kernel.cache_info().compiles == 1


def test_printing(capsys):
    @bw.kernel
    def say(x):
        print("x is", x[0])

    for value in (1, 2, 3):
        say[1, 1](bw.to_device(np.array([value])))
    bw.synchronize()
    assert capsys.readouterr().out == "x is 1\nx is 2\nx is 3\n"


def test_a_warning_points_at_the_kernel_even_from_the_disk(cache):
    def total(x, out):
        acc = 0.0
        for j in range(len(x)):
            acc += x[j]
        out[0] = acc

    for disk_hits in (0, 1):
        kernel = bw.kernel(total)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            kernel[1, 1](np.ones(4, ml_dtypes.bfloat16), np.zeros(1))
        assert [(item.category, item.filename) for item in caught] == [(bw.PrecisionWarning, __file__)]
        assert kernel.cache_info().disk_hits == disk_hits


def test_what_ptxas_says_of_speed_is_found():
    quiet = "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads\nptxas info    : Used 32 registers"
    assert assembler_warnings(quiet) == []
    loud = "ptxas info    : (C7510) wgmma serialized\n40 bytes stack frame, 40 bytes spill stores, 48 bytes spill loads"
    advice, spills = assembler_warnings(loud)
    assert advice == "ptxas: (C7510) wgmma serialized" and "40 bytes stored and 48 loaded" in spills


@pytest.mark.gpu
def test_spills_are_warned_of():
    salt = np.random.default_rng().random()  # The driver says nothing of code that is in its own cache.

    @bw.kernel(max_registers=24)
    def hungry(x):
        values = [x[i] for i in range(64)]
        bw.sync_threads()
        for i in bw.unroll(64):
            x[i] = values[63 - i] * x[i + 64] + salt

    with pytest.warns(bw.PerformanceWarning, match="spill"):
        hungry[1, 1](np.zeros(128))


def test_compile_gives_text_for_examples_and_for_types(cache):
    x = np.zeros(8, np.float32)
    compiled = bw.kernel(saxpy).compile(2.0, x, y=x.copy(), arch="sm_80")
    assert ".target sm_80" in compiled.ptx and "nvptx" in compiled.llvm and "saxpy" in compiled.mir

    again, vector = bw.kernel(saxpy), bw.argument_type("float32[::1]")
    from_disk = again.compile(bw.argument_type("float"), vector, vector, arch="sm_80")
    assert again.cache_info() == (0, 1, 0)
    assert (from_disk.ptx, from_disk.llvm, from_disk.mir) == (compiled.ptx, compiled.llvm, compiled.mir)


def test_compile_warms_the_launch():
    kernel, x, y = bw.kernel(saxpy), np.ones(8), np.zeros(8)
    kernel.compile(2.0, x, y, arch=bw.current_device().arch)
    assert not y.any()
    kernel[1, 8](2.0, x, y)
    assert builds(kernel) == 1 and y.tolist() == [2] * 8


def test_compile_refuses_what_it_does_not_know():
    with pytest.raises(bw.CompileError, match="sm_12"):
        poke.compile(np.zeros(1), 0, arch="sm_12")
    for text in ("float33", "float32[:", "float32[::1, ::1]", "str"):
        with pytest.raises(bw.LaunchError, match="not an argument type"):
            bw.argument_type(text)


def test_every_public_name_resolves():
    assert [name for name in bw.__all__ if getattr(bw, name) is None] == []
    assert {"kernel", "shared", "to_device", "unroll"} <= set(dir(bw))
    assert not hasattr(bw, "kernal")
