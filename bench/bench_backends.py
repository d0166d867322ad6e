"""The library's GEMM and FFT compiled through libNVVM, beside the default back end and NVIDIA's libraries."""

import functools
from unittest import mock

import pytest

import bytewarp as bw
from bench.harness import machine
from bytewarp import kernels

pytestmark = pytest.mark.gpu
SECTION = "The libNVVM back end"
DEFAULT = "default back end"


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
    default = functools.partial(kernels.matmul, a, b, out=out)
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
    default = functools.partial(kernels.fft, x, out=out)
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
