"""The libNVVM back end. `pytest --backend nvvm` on a GPU runs every other test through it as well."""

import math
import re

import numpy as np
import pytest

import bytewarp as bw
from bytewarp.lowering.backends import toolkit
from bytewarp.lowering.intrinsics import reference
from tests.jit.cpp.toolchain import needs

pytestmark = needs("nvvm")
X = np.zeros(64, np.float32)


@pytest.mark.skipif(not toolkit.find_ptxas(), reason="needs ptxas")
@pytest.mark.parametrize("declared", reference.declarations(), ids=str)
def test_every_intrinsic_assembles(declared):
    example = declared.example
    kernel = bw.kernel(example.kernel, backend="nvvm", **dict(example.options))
    compiled = kernel.compile(*example.arguments(), arch="sm_100" if declared.name.startswith("tcgen05") else "sm_90")
    assert "NVIDIA NVVM Compiler" in compiled.ptx and ".extern .func" not in compiled.ptx
    toolkit.assemble(compiled.ptx, compiled.arch)


def multiply_add(x):
    x[0] = x[1] * x[2] - x[3]


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_120"])
def test_launch_bounds_and_lines_reach_the_ptx(arch):
    cluster = None if arch == "sm_80" else (2, 1, 1)
    kernel = bw.kernel(multiply_add, backend="nvvm", block=(32, 2), min_blocks=3, cluster=cluster, lineinfo=True)
    ptx = kernel.compile(X, arch=arch).ptx
    assert ".reqntid 32, 2, 1" in ptx and ".minnctapersm 3" in ptx
    assert (".reqnctapercluster 2, 1, 1" in ptx) == bool(cluster)
    assert re.search(rf"\.loc\s+\d+ {multiply_add.__code__.co_firstlineno + 1} ", ptx)


def test_only_the_pass_fuses():
    kernel = bw.kernel(multiply_add, backend="nvvm", fastmath=True)
    fused, plain = (kernel.with_options(passes=passes).compile(X).ptx for passes in (None, []))
    assert "fma.rn.f32" in fused and "fma" not in plain and "mul.rn.f32" in plain


def test_math_is_exact_where_it_is_on_the_default_back_end():
    @bw.kernel(backend="nvvm")
    def kernel(x):
        x[0] = math.sqrt(x[1]) / x[2] + np.floor(x[3])

    ptx = kernel.compile(X).ptx
    assert "sqrt.rn.f32" in ptx and "div.rn.f32" in ptx and not re.search(r"approx|ftz", ptx)


@pytest.mark.gpu
def test_it_runs_and_reports_a_failed_check():
    @bw.kernel(backend="nvvm")
    def kernel(x, half, out):
        i = bw.thread_idx.x
        half[i] = -x[i]
        out[i] = bw.block.sum(math.sin(x[i])) + bw.sync_count(x[i] > 1) + half[63 - i]

    x, half, out = np.arange(64, dtype=np.float32), np.zeros(64, np.float16), np.zeros(64, np.float32)
    kernel[1, 64](x, half, out)
    np.testing.assert_allclose(out, np.sin(x).sum() + 62 - x[::-1], atol=1e-4)
    with pytest.raises(bw.KernelError, match="IndexError"):
        kernel[1, 64](x, half, out[:63])
