"""What extensions are worth: GEMM and FFT through libNVVM beside the default back end, and a pass from outside."""

import functools
import inspect
from unittest import mock

import pytest

import bytewarp as bw
from bench.harness import machine
from bytewarp import kernels
from examples.extending import factor_pass

pytestmark = pytest.mark.gpu
SECTION = "The libNVVM back end"
DEFAULT = "default back end"
# Without their wrappers, which would replay the launches of an earlier call on the same memory, whatever compiled it.
matmul, fft = inspect.unwrap(kernels.matmul), inspect.unwrap(kernels.fft)


def through_nvvm(call):
    """Return a side that has every kernel that the library launches compiled by libNVVM."""
    configure, launched = bw.Kernel.__getitem__, []

    @functools.cache
    def recompiled(kernel):
        launched.append(kernel)
        return kernel.with_options(backend="nvvm")

    def side():
        with mock.patch.object(bw.Kernel, "__getitem__", lambda kernel, launch: configure(recompiled(kernel), launch)):
            result = call()
        assert launched
        return result

    return side


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def bench_gemm(compare, dtype):
    n = 4096
    a, b, out = machine.random((n, n), dtype), machine.random((n, n), dtype), machine.empty((n, n), dtype)
    default = functools.partial(matmul, a, b, out=out)
    compare(
        SECTION,
        f"{dtype} GEMM {n}³",
        through_nvvm(default),
        {DEFAULT: default, "cuBLAS or cuFFT": lambda: a @ b},
        reference=machine.wide(a) @ machine.wide(b),
        tolerance=1e-5 if dtype == "float32" else 5e-3,
        outputs=[out],
        flops=2 * n**3,
    )


@pytest.mark.parametrize("n", [256, 4096])
def bench_fft(compare, n):
    shape = (2**26 // n, n)
    x, out = machine.random(shape, "complex64"), machine.empty(shape, "complex64")
    default = functools.partial(fft, x, out=out)
    compare(
        SECTION,
        f"FFT n = {n}",
        through_nvvm(default),
        {DEFAULT: default, "cuBLAS or cuFFT": lambda: machine.xp.fft.fft(x)},
        reference=machine.xp.fft.fft(machine.wide(x)),
        tolerance=2e-6,
        outputs=[out],
        bytes_moved=2 * x.nbytes,
    )


@pytest.mark.parametrize("repeats", [1, 33])
def bench_a_users_pass(compare, repeats):
    """Four unitary transforms are the identity, so 33 have the result of one."""
    shape = (2**14 if repeats == 1 else 2**11, factor_pass.PLAN.n)
    x, out = machine.random(shape, "complex64"), machine.empty(shape, "complex64")

    def side(kernel):
        return lambda: (kernel[len(x), factor_pass.PLAN.threads](x, out, repeats), out)[1]

    compare(
        "A pass from outside",
        f"FFT n = 4096, {repeats} in a row",
        side(factor_pass.factored),
        {"without the pass": side(factor_pass.transform)},
        reference=machine.xp.fft.fft(machine.wide(x), norm="ortho"),
        tolerance=1e-5,
        outputs=[out],
        flops=5 * 12 * shape[0] * shape[1] * repeats,
    )
