"""Functions that are compiled apart: `compile` and its kin, and `declare_device`."""

import re

import numpy as np
import pytest

import bytewarp as bw
from bytewarp import cuda
from bytewarp.cuda import types
from bytewarp.lowering.backends import toolkit


@pytest.fixture
def nvvm():
    try:
        toolkit.library("nvvm")
    except bw.Error:
        pytest.skip("needs libNVVM")


def scaled(x, factor):
    return x * factor


def corner(matrix, pair):
    return matrix[-1, pair[0]] + pair[1].imag


CORNER = "float64(float32[:, :], Tuple((int64, complex128)))"


@pytest.mark.parametrize(
    ("signature", "abi", "result", "returned", "parameters"),
    [
        ("(int16, int16)", "c", types.int64, ".b64 func_retval0", 2),
        ("float32(float32, int64)", "c", types.float32, ".b32 func_retval0", 2),
        ("(complex128, float64)", "c", types.complex128, ".b8 func_retval0[16]", 3),
        ("(float64, float64)", "numba", types.float64, ".b32 func_retval0", 3),
    ],
)
def test_a_device_function_follows_its_abi(nvvm, signature, abi, result, returned, parameters):
    ptx, found = cuda.compile(scaled, signature, abi=abi, abi_info={"abi_name": "times"})
    assert found == result and ".entry" not in ptx
    assert re.search(rf"\.visible \.func .*{re.escape(returned)}\) times\(", ptx)
    assert len(set(re.findall(r"times_param_\d+", ptx))) == parameters


def test_kernels_and_what_is_refused():
    ptx, result = cuda.compile_ptx(lambda p: cuda.stwt(p, 0, cuda.ldca(p, 1)), "(CPointer(float32),)", cc=(8, 6))
    assert result == types.void and all(text in ptx for text in ("sm_86", "ld.global.ca.b32", "st.global.wt.b32"))
    with pytest.raises(TypeError, match="void"):
        cuda.compile_ptx(scaled, "(f4, f4)")
    for options in ({"abi": "pascal"}, {"output": "exe"}, {"device": False}):
        with pytest.raises(NotImplementedError):
            cuda.compile(scaled, "(f4, f4)", **options)
    with pytest.raises(TypeError, match="Return type"):
        cuda.declare_device("f", "(f4,)")


def calling_corner(abi):
    (code,), _ = cuda.compile_all(corner, CORNER, abi=abi)
    linked = cuda.declare_device("corner", CORNER, link=cuda.LTOIR(code), abi=abi)
    return cuda.jit(lambda out, matrix: out.fill(linked(matrix, (1, 0.5j))))


def test_compiled_code_links_with_its_declaration(nvvm):
    listing = calling_corner("numba").kernel.compile(np.zeros(1), np.zeros((2, 2), np.float32), arch="sm_90")
    assert "ld.global" in listing.ptx


@pytest.mark.gpu
@pytest.mark.parametrize("abi", ["c", "numba"])
def test_arrays_and_tuples_cross_to_compiled_code(nvvm, abi):
    out, matrix = np.zeros(1), cuda.to_device(np.arange(24, dtype=np.float32).reshape(4, 6))
    calling_corner(abi)[1, 1](out, matrix[::2, ::3])
    assert out[0] == 15.5
