"""Code for machines other than this one."""

import math
import re

import numpy as np
import pytest

import bytewarp as bw


@bw.kernel
def double(x):
    x[0] *= 2


@pytest.mark.parametrize(("arch", "nearest"), [("sm_107", 103), ("sm_101a", 100), ("sm_91", 90), ("sm_119", 110)])
def test_an_unknown_architecture_runs_the_nearest_lower_ones_ptx(arch, nearest):
    assert f".target sm_{nearest}\n" in double.compile(np.zeros(1), arch=arch).ptx


def test_an_unknown_architecture_gets_no_instruction_that_is_specific_to_another():
    @bw.kernel
    def wait():
        bw.wgmma.commit()

    assert ".target sm_90a" in wait.compile(arch="sm_90").ptx
    with pytest.raises(bw.CompileError, match="needs sm_90a, compiling for sm_91"):
        wait.compile(arch="sm_91")


def test_float32_math_calls_only_what_every_c_library_exports():
    @bw.kernel(backend="cpu")
    def compute(x, n):
        x[3], x[4], x[5] = math.hypot(x[0], x[1]), math.ldexp(x[2], n), math.frexp(x[2])[0]

    x = np.float32([3e30, 4e30, 3, 0, 0, 0])
    text = compute.compile(x, -150, arch="cpu").stages["optimised llvm"]
    assert "@hypot(" in text and not re.search(r"@(hypot|ldexp|frexp)f\b", text)
    compute[1, 1](x, -150)
    assert x[3:].tolist() == [np.hypot(x[0], x[1]), np.ldexp(x[2], -150), 0.75]
