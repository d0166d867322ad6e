"""What cannot all be run is at least assembled: each width of wgmma, Blackwell, and the Hopper GEMM's variants."""

import math
import re
import runpy
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import bytewarp as bw
from bytewarp import tcgen05, wgmma
from bytewarp.kernels.gemm import hopper, tiles
from bytewarp.kernels.gemm.hopper_plans import NARROW_PLANS, PLANS, Choice, Problem, choose
from tests.lowering.intrinsics.tensor.support import BF16, E4M3, E5M2, refusal


@pytest.fixture
def assemble(tmp_path):
    if not shutil.which("ptxas"):
        pytest.skip("needs ptxas")

    def run(ptx, level=0):
        (tmp_path / "kernel.ptx").write_text(ptx)
        target = re.search(r"\.target (\w+)", ptx)[1]
        command = ["ptxas", "-v", f"-O{level}", f"-arch={target}", "kernel.ptx"]
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        return done.stderr

    return run


def tile(rows, dtype, swizzle=32):
    return bw.shared_tile((rows, swizzle // np.dtype(dtype).itemsize), dtype, swizzle)


@pytest.mark.parametrize(("dtype", "sums"), [(BF16, np.float32), (np.int8, np.int32)])
def test_every_width_of_wgmma(dtype, sums, assemble):
    widths = tuple(n for n in range(8, 257, 8) if sums is np.float32 or n < 32 or n % 16 == 0)

    @bw.kernel(opt=0)
    def every():
        a, b = tile(64, dtype), tile(256, dtype)
        for n in widths:
            wgmma.multiply(wgmma.Accumulator(n, sums), a, b[:n].T)

    ptx = every.compile(arch="sm_90").ptx
    assert tuple(map(int, re.findall(r"m64n(\d+)k", ptx))) == widths
    assemble(ptx)


def test_the_blackwell_example(assemble):
    example = runpy.run_path(str(Path(__file__).parents[4] / "examples" / "blackwell_gemm.py"))
    ptx = example["multiply"].compile(*example["arguments"](*np.zeros((3, 256, 256), BF16)), arch="sm_100a").ptx
    assert ptx.count("tcgen05.mma.cta_group::1.kind::f16") >= 4
    # float32 sums of bfloat16 by bfloat16, with B transposed, N = 256 and M = 128.
    assert str(1 << 4 | 1 << 7 | 1 << 10 | 1 << 16 | 256 // 8 << 17 | 128 // 16 << 24) in ptx
    assemble(ptx)


@pytest.mark.parametrize(
    ("a", "b", "kind"), [(np.float32, np.float32, "tf32"), (E4M3, E5M2, "f8f6f4"), (np.int8, np.uint8, "i8")]
)
def test_each_kind_of_tcgen05(a, b, kind, assemble):
    @bw.kernel
    def multiply(column):
        memory = tcgen05.tensor_memory(512, np.int32 if kind == "i8" else np.float32)
        memory.allocate()
        tcgen05.multiply(memory, tile(128, a), tile(48, b).T, column=column)
        memory.store(column, memory.load(0, 128))
        memory.free()

    ptx = multiply.compile(64, arch="sm_100").ptx
    assert f"kind::{kind} " in ptx
    assemble(ptx)


def allocated():
    memory = tcgen05.tensor_memory(32)
    memory.allocate()
    return memory


def used_after_free():
    memory = allocated()
    if bw.thread_idx.x < 32:
        memory.free()
    memory.load(0, 1)


def freed_twice():
    memory = allocated()
    memory.free()
    memory.free()


@pytest.mark.parametrize(
    ("kernel", "rule"),
    [
        (used_after_free, "used after it is freed"),
        (freed_twice, "used after it is freed"),
        (lambda: allocated().load(0, 1), "never freed"),
        (lambda: tcgen05.tensor_memory(32).load(0, 1), "before it is allocated"),
        (lambda: tcgen05.tensor_memory(48), "32, 64, 128, 256, 512"),
        (lambda: allocated().load(24, 16), "from 0 to 16"),
        (lambda: tcgen05.multiply(allocated(), tile(64, BF16), tile(32, BF16).T), "a is 128 x K"),
    ],
)
def test_tensor_memory_errors(kernel, rule):
    assert rule in str(refusal(kernel, arch="sm_100"))


def test_hopper_has_no_tensor_memory():
    assert "needs sm_100a" in refusal(lambda: allocated().free()).cause


@pytest.mark.parametrize("plan", NARROW_PLANS)
def test_sums_that_are_rounded_one_by_one_do_not_serialise(plan, assemble):
    a, vectors = bw.empty((1, 4096, 4096), BF16), tiles.transposed(bw.empty((1, plan.columns, 4096), BF16))
    launch = hopper.Launch(a, vectors, vectors, Choice(plan))
    compiled = launch.kernel.compile(*launch.arguments(a, vectors, vectors, None), arch="sm_90")
    assert "Performance Loss" not in assemble(compiled.ptx, level=3)


@pytest.mark.parametrize("with_epilogue", [False, True])
def test_the_hopper_gemm_neither_spills_nor_serialises(with_epilogue, assemble):
    a, bias = bw.empty((1, 4096, 4096), BF16), bw.empty(4096, BF16)
    epilogue = (lambda total, row, column: math.erf(total + bias[column])) if with_epilogue else None
    launch = hopper.Launch(a, a, a, choose(PLANS, Problem(1, 4096, 4096, 4096), 132))
    arguments = launch.arguments(a, a, a, tiles.checked_epilogue(epilogue))
    report = assemble(launch.kernel.compile(*arguments, arch="sm_90").ptx, level=3)
    assert "Performance Loss" not in report and " 0 bytes spill stores" in report
