"""What the PTX holds, for kernels compiled with no GPU."""

import math
import re
import shutil
import subprocess

import numpy as np
import pytest

import bytewarp as bw
from bytewarp import tiles
from bytewarp.lowering.intrinsic import Needs, intrinsic
from bytewarp.tracer.mir.operations import MATH_FUNCTIONS
from bytewarp.tracer.semantics.formulas import c_math
from bytewarp.tracer.types import I32, NUMBERS
from bytewarp.tracer.values.abstract import Scalar
from tests.listings import opcodes


def floats(*shape):
    return bw.argument_type(f"float32[{':, ' * (len(shape) - 1)}::1]")


def ptx(function, *arguments, arch="sm_90", **options):
    return bw.kernel(**options)(function).compile(*arguments, arch=arch).ptx


def assemble(text, folder):
    if shutil.which("ptxas") is None:
        pytest.skip("needs ptxas")
    (folder / "kernel.ptx").write_text(text)
    arch = re.search(r"\.target (\w+)", text)[1]
    result = subprocess.run(["ptxas", f"-arch={arch}", "kernel.ptx"], cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def axpy(a, x, y):
    i = bw.global_id()
    if i < len(x) and i < len(y):
        y[i] += a * x[i]


def test_guarded_indexing_needs_no_check_and_no_wide_arithmetic():
    text = ptx(axpy, 2.0, floats(1), floats(1), fastmath=True)
    assert "ld.global.nc" in text and "fma.rn.f32" in text
    assert not re.search(r"selp|atom|setp\.\w+\.[sub]64", text)


def test_the_bare_pipeline_does_not_fuse():
    assert "fma" not in ptx(axpy, 2.0, floats(1), floats(1), fastmath=True, passes=[])


def test_the_output_is_the_same_every_time():
    def recursive(n):
        return n if n < 2 else recursive(n - 1) + recursive(n - 2)

    def kernel(x):
        x[0] = math.sin(x[1]) + recursive(len(x))

    from bytewarp.lowering.options import CompileOptions
    from bytewarp.lowering.pipeline import compile_module
    from bytewarp.tracer.trace import trace_kernel

    options = CompileOptions()
    first, second = (compile_module(trace_kernel(kernel, [floats(1)], options.trace).module, options) for _ in "12")
    assert first == second and first.stack_bytes


@pytest.mark.parametrize("options", [{"opt": 0, "passes": []}, {"opt": 1}, {"opt": 2}, {"opt": 3}])
def test_barriers_are_not_threaded(options):
    def kernel(x):
        boss = bw.thread_idx.x == 0
        if boss:
            x[0] = 1
        bw.sync_threads()
        if boss:
            x[1] = 2
        bw.sync_threads()

    assert len(re.findall(r"\bbar(rier)?(\.cta)?\.sync", ptx(kernel, floats(1), **options))) == 2


def test_aligned_rows_are_moved_as_vectors():
    def kernel(x, y):
        i = bw.global_id()
        for j in range(4):
            y[i, j] = x[i, j]

    text = ptx(kernel, floats(1, 1), floats(1, 1), boundscheck=False)
    assert re.search(r"ld\.global\.nc\.v(4\..32|2\..64)", text) and re.search(r"st\.global\.v(4\..32|2\..64)", text)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_math_function_assembles(dtype, tmp_path):
    functions = tuple(MATH_FUNCTIONS.items())

    def kernel(x):
        for place, (name, count) in enumerate(functions):
            x[place] = c_math(name, *(x[place], len(x) if name == "ldexp" else x[0])[:count])

    text = ptx(kernel, bw.argument_type(f"{dtype}[::1]"), boundscheck=False)
    assert ".extern .func" not in text
    assemble(text, tmp_path)


def test_square_roots_are_correctly_rounded():
    def kernel(x):
        x[0] = math.sqrt(x[1]) + math.hypot(x[2], x[3])

    assert "sqrt.approx" not in ptx(kernel, floats(1))


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_89", "sm_90a", "sm_100a", "sm_120"])
def test_narrow_floats_and_launch_bounds_assemble(arch, tmp_path):
    def kernel(x, a, b, c, d):
        x[0] = np.float32(a[0]) + np.float32(b[0]) + np.float32(c[0]) + np.float32(d[0])
        a[1] = b[1] = c[1] = d[1] = x[1]
        print(x[2], a[2])

    narrow = [bw.argument_type(f"{name}[:]") for name in ("float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")]
    text = ptx(kernel, floats(1), *narrow, arch=arch, max_threads=128, min_blocks=2, lineinfo=True)
    assert ".maxntid 128" in text and ".minnctapersm 2" in text
    assert "test_ptx.py" in text and re.search(rf"\.loc\s+\d+ {kernel.__code__.co_firstlineno + 2} ", text)
    assemble(text, tmp_path)


@pytest.mark.parametrize("name", ["f.<locals>.k", "größe", "_", "42", "call_f", "WARP_SZ"])
def test_any_name_will_do(name, tmp_path):
    def kernel(x):
        x[0] = 1

    kernel.__code__ = kernel.__code__.replace(co_name=name, co_qualname=name)
    kernel.__name__ = kernel.__qualname__ = name
    assemble(ptx(kernel, floats(1)), tmp_path)


def test_too_much_shared_memory_is_refused():
    def kernel(x):
        tile = bw.shared(50_000, np.float32)
        tile[bw.thread_idx.x] = 1
        x[0] = tile[len(x)]

    assert ".extern .shared" in ptx(kernel, floats(1))
    with pytest.raises(bw.CompileError, match=r"(?s)take 200000 bytes.*sm_80 has 166912.*bw.shared"):
        ptx(kernel, floats(1), arch="sm_80")


def declare(**properties):
    def rule(context):
        return Scalar(*context.emit(declared, [], [I32]))

    declared = intrinsic(name="under_test", **properties)(rule)

    def kernel(x):
        x[0] = declared()

    return kernel


def test_an_intrinsic_raises_the_architecture_or_is_refused():
    kernel = declare(nvptx="mov.u32 $0, %clusterid.x;", needs=Needs(ptx=83, only=(90,)))
    assert re.search(r"\.version 8\.3\s+\.target sm_90a", ptx(kernel, floats(1)))
    with pytest.raises(bw.CompileError, match=r"(?s)needs sm_90a, compiling for sm_80.*x\[0\] = declared\(\)"):
        ptx(kernel, floats(1), arch="sm_80")


@pytest.mark.parametrize(
    ("lowering", "complaint"),
    [
        ("mov.u32 $0, $1;", r"names \$1"),
        ("mov.u32 $0, é;", "ASCII"),
        (lambda emitter, _: emitter.call("i32", "llvm.nvvm.misspelt"), "LLVM does not have"),
        (lambda emitter, _: emitter.let("i32", "frobnicate"), "LLVM rejected"),
        (lambda emitter, _: emitter.let("i64", "add i64 1, 1"), "was expected"),
    ],
)
def test_a_faulty_lowering_is_an_error(lowering, complaint):
    with pytest.raises(bw.CompileError, match=complaint):
        ptx(declare(nvptx=lowering), floats(1))


@pytest.mark.parametrize("arch", ["sm_50", "sm_80a", "hopper"])
def test_an_unknown_architecture_is_an_error(arch):
    with pytest.raises(bw.CompileError, match="not a supported architecture"):
        ptx(axpy, 2.0, floats(1), floats(1), arch=arch)


@pytest.mark.parametrize(
    "sm", [75, 80, 86, 87, 88, 89, 90, "90a", 100, "100a", 103, "103a", 110, "110a", 120, 121, 130]
)
def test_every_architecture_compiles_quietly(sm, capfd):
    assert f".target sm_{120 if sm == 130 else sm}\n" in ptx(axpy, 2.0, floats(1), floats(1), arch=f"sm_{sm}")
    assert capfd.readouterr().err == ""


def test_long_parameter_lists(tmp_path):
    def kernel(x, numbers):
        x[0] = numbers[-1]

    assemble(ptx(kernel, floats(1), (1.0,) * 600), tmp_path)
    with pytest.raises(bw.Error, match="32764"):
        ptx(kernel, floats(1), (1.0,) * 4200)


def test_a_huge_local_array_is_refused():
    def kernel(x):
        scratch = bw.local(2**20, np.float32)
        scratch[len(x)] = 1
        x[0] = scratch[bw.thread_idx.x]

    with pytest.raises(bw.CompileError, match="(?i)local"):
        ptx(kernel, floats(1))


@pytest.mark.parametrize("boundscheck", [False, True])
def test_local_arrays_in_constant_loops_live_in_registers(boundscheck, capfd):
    def kernel(a, b, out):
        sums = bw.local((12, 12), np.float32)
        for i in range(12):
            for j in range(12):
                sums[i, j] = 0
        for k in range(len(a)):
            for i in range(12):
                for j in range(i, 12):
                    sums[i, j] += a[k, i] * b[k, j]
        for i in range(12):
            for j in range(12):
                out[i, j] = sums[i, j]

    assert ".local" not in ptx(kernel, floats(1, 1), floats(1, 1), floats(1, 1), boundscheck=boundscheck)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("boundscheck", [False, True])
def test_a_strided_loop_has_four_loads_in_flight(boundscheck):
    def kernel(x, y, out):
        total = 0.0
        for i in range(bw.block_idx.x * bw.block_dim.x + bw.thread_idx.x, len(x), bw.global_size()):
            total += y[i]
        out[0] = total

    text = ptx(kernel, floats(1), floats(1), floats(1), boundscheck=boundscheck)
    assert max(run.count("ld.global.nc") for run in text.split("bra")) == 4
    assert not re.search(r"setp\.\w+\.[sub]64", text)


@pytest.mark.parametrize("options", [{"opt": 0, "passes": []}, {}])
def test_every_conversion_assembles(options, tmp_path):
    def kernel(arrays):
        for row, source in enumerate(arrays):
            for target in arrays:
                target[row] = target.dtype.type(source[bw.thread_idx.x])

    arrays = tuple(np.zeros(16, type.dtype) for type in NUMBERS)
    text = ptx(kernel, arrays, boundscheck=False, **options)
    assert ".extern .func" not in text
    assemble(text, tmp_path)


def test_lanes_that_part_at_the_end_of_a_loop_meet_at_one_barrier():
    """LLVM may peel the first iteration, but must not give the lanes that skip the last load a loop of their own."""

    def doubles(x):
        tile, previous = tiles.load(x, (9, 9)), None
        while tile.max() < 50:
            tile, previous = (tile.T if previous is None else tile + abs(previous)) + 1, tile
        tiles.store(x, tile)

    compiled = bw.kernel(doubles, block=64).compile(np.zeros((9, 9), np.float32), arch="sm_90")
    assert compiled.ptx.count("bar.sync") <= 2 * opcodes(compiled)["sync_threads"]
