"""`jit`: signatures, options, launches, caching and linked code."""

import pickle

import numpy as np
import pytest

import bytewarp as bw
from bytewarp import cuda
from bytewarp.cuda.types import float32, float64, int32, void
from tests.jit.cpp.toolchain import needs_linking


def fill(value, out):
    i = cuda.grid(1)
    if i < len(out):
        out[i] = value


@pytest.mark.parametrize("signature", ["(i4, f8[:])", "void(int32, float64[::1])", void(int32, float64[:])])
def test_a_signature_converts_numbers_and_checks_arrays(signature):
    kernel, out = cuda.jit(signature)(fill), cuda.device_array(4)
    for value in (2.9, 2**32 + 2, np.float32(2.5), 2, 2, 2):
        kernel[1, 4](value, out)
        assert out.copy_to_host().tolist() == [2] * 4
    with pytest.raises(bw.CompileError, match=r"no signature of fill\(\) matches .*1-D float32"):
        kernel[1, 4](1, np.zeros(4, np.float32))


def test_a_device_function_takes_its_nearest_signature():
    @cuda.jit([int32(int32, int32), float32(float32, float32), float64(float64, float64)], device=True)
    def divide(x, y):
        return x / y

    @cuda.jit
    def call(out):
        out[0], out[1], out[2] = divide(int32(1), int32(3)), divide(float32(1), y=float32(3)), divide(1.0, float32(3))

    out = np.ones(3)
    call[1, 1](out)
    assert out.tolist() == [0, float(np.float32(1 / 3)), 1 / 3]


def test_kernels_call_numbas_own_functions_and_types():
    numba = pytest.importorskip("numba")

    @numba.njit
    def total(x):
        result = numba.float32(0)
        for i in numba.prange(len(x)):
            result += x[i]
        return result

    @cuda.jit(numba.void(numba.float32[:, ::1], numba.types.UniTuple(numba.int16, 2)))
    def call(x, places):
        own = cuda.local.array(2, numba.float32)
        own[0], own[1] = x[0, places[0]], x[0, places[1]]
        x[0, 0] = total(own)

    x = np.array([[1, 2, 4]], np.float32)
    call[1, 1](x, (1, 2))
    assert x[0, 0] == 6


def test_the_signatures_of_numbas_own_functions_are_not_ignored():
    numba = pytest.importorskip("numba")
    third = numba.vectorize(["int32(int32)", "float32(float64)"])(lambda x: x / 3)
    on_host = numba.njit("int32(int32)")(lambda x: x / 3)

    out = np.zeros(1)
    for x, expected in (np.int16(7), 2), (7.0, float(np.float32(7 / 3))):
        cuda.jit(lambda x, out: out.fill(third(x)))[1, 1](x, out)
        assert out[0] == expected
    with pytest.raises(bw.CompileError, match="no signature"):
        cuda.jit(lambda out: out.fill(third(1j)))[1, 1](out)
    with pytest.raises(bw.CompileError, match="with a signature"):
        cuda.jit(lambda out: out.fill(on_host(1)))[1, 1](out)


def test_an_overload_replaces_its_function():
    numba = pytest.importorskip("numba")
    extending = pytest.importorskip("numba.extending")

    def halve(x):
        return 100

    @extending.overload(halve)
    def _(x):
        if isinstance(x, numba.types.Number):
            return (lambda x: x // 2) if isinstance(x, numba.types.Integer) else (lambda x: x / 2)

    both, out = extending.register_jitable(lambda x: halve(x) + halve(int(x))), np.array([7.0])
    cuda.jit(lambda x: x.fill(both(x[0])))[1, 1](out)
    assert out[0] == 6.5
    with pytest.raises(bw.CompileError, match="no overload of halve"):
        cuda.jit(lambda x: halve(x))[1, 1](out)


def test_the_disk_cache_tells_types_and_signatures_apart():
    def launch(cast, signature):
        helper = cuda.jit(signature, device=True)(lambda x: x)
        kernel, out = cuda.jit(lambda out: out.fill(cast(helper(out[0])))), np.array([300.5])
        kernel[1, 1](out)
        return out[0], kernel.kernel.cache_info().disk_hits

    assert launch(float32, "f8(f8)")[0] == launch(float32, "(f4,)")[0] == 300.5
    assert launch(int32, "f8(f8)")[0] == launch(float32, "i4(f8)")[0] == 300
    assert launch(float32, "f8(f8)") == (300.5, 1)


def test_forall_and_a_pickled_kernel():
    kernel = pickle.loads(pickle.dumps(cuda.jit("(f4, f8[:])", max_registers=32, cache=True, lineinfo=True)(fill)))
    out = cuda.to_device(np.zeros(1000))
    kernel.forall(0)(1, out)
    kernel.forall(1000)(0.1, out)
    kernel.forall(10, tpb=4)(3, out)
    assert out.copy_to_host().tolist() == [3] * 12 + [float(np.float32(0.1))] * 988


def test_debug_raises_the_class_that_the_kernel_raised():
    @cuda.jit(debug=True, opt=False)
    def fail(x, i):
        assert i != 5, "five"
        x[0] = 1 / x[i]

    for i, cls in ((5, AssertionError), (2, IndexError), (1, ZeroDivisionError)):
        with pytest.raises(cls):
            fail[1, 1](cuda.to_device(np.zeros(2)), i)


def test_a_kernel_describes_its_compiled_forms():
    kernel = cuda.jit(fill)
    kernel[1, 1](1.0, np.zeros(1, np.float32))
    assert kernel.signatures == [(float64, float32[::1])]
    assert "st.global" in kernel.inspect_asm(kernel.signatures[0])
    assert kernel.get_shared_mem_per_block() == {(float64, float32[::1]): 0}


def test_what_is_not_supported_is_named():
    with pytest.raises(NotImplementedError, match="colour"):
        cuda.jit(colour="red")
    with pytest.raises(AttributeError, match="open_ipc_array"):
        cuda.open_ipc_array  # noqa: B018
    with pytest.raises(TypeError, match="f5"):
        cuda.jit("(f5[:],)")
    with pytest.raises(ValueError, match="launch configuration"):
        cuda.jit(fill)(1, np.zeros(1))
    with pytest.raises(bw.CompileError, match=r"shared.array\(0, dtype\)"):
        cuda.jit(lambda n: cuda.shared.array(n, float32).fill(0))[1, 1](3)


def test_reduce():
    values, total = np.arange(300_000), cuda.reduce(lambda a, b: a + b)
    assert total(values, init=5) == values.sum() + 5
    assert total(values, size=0, init=5) == 5
    result = cuda.device_array(1, np.int64)
    assert total(cuda.to_device(values), size=37, res=result) is None and result[0] == 666


@pytest.fixture
def linked(tmp_path):
    path = tmp_path / "scale.cu"
    path.write_text('extern "C" __device__ int scale(float& result, float x, int* n) { result = x * *n; return 0; }')
    scale = cuda.declare_device("scale", "float32(float32, CPointer(int32))")
    twice = cuda.declare_device(
        "twice", "f8(f8)", link=cuda.CUSource('extern "C" __device__ double twice(double x) { return 2 * x; }'), abi="c"
    )
    return cuda.jit(link=[path])(lambda x, n: x.fill(twice(scale(x[0], n))))


@needs_linking
def test_linked_code_compiles(linked):
    assert linked.kernel.compile(np.ones(1), np.ones(1, np.int32), arch="sm_90").arch.startswith("sm_90")


@pytest.mark.gpu
@needs_linking
def test_linked_code_runs(linked):
    x = np.array([1.5])
    linked[1, 1](x, np.array([3], np.int32))
    assert x[0] == 9
