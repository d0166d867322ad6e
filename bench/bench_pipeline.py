"""What the optimiser is worth: the library's GEMM and FFT compiled with none of it, with fusion alone, and with all."""

import functools
import inspect

import pytest

import bytewarp as bw
from bench.harness import machine
from bytewarp import kernels
from bytewarp.lowering.passes import fuse_multiply_add

PIPELINES = {
    "bare": {"passes": (), "opt": 0},
    "fusion": {"passes": (fuse_multiply_add,), "opt": 0},
    "everything": {},
}
SECTION = "The optimiser's share"
PEER = machine.choose("cuBLAS or cuFFT", "NumPy")
# Without their wrappers, which would replay the launches of an earlier call on the same memory, whatever compiled it.
matmul, fft = inspect.unwrap(kernels.matmul), inspect.unwrap(kernels.fft)


@pytest.fixture(params=PIPELINES)
def pipeline(request, monkeypatch):
    """Have every kernel that the library launches compiled with one pipeline."""
    configure = bw.Kernel.__getitem__
    recompiled = functools.cache(lambda kernel: kernel.with_options(**PIPELINES[request.param]))
    monkeypatch.setattr(bw.Kernel, "__getitem__", lambda kernel, launch: configure(recompiled(kernel), launch))
    return request.param


@pytest.mark.parametrize("dtype", [pytest.param("bfloat16", marks=pytest.mark.gpu), "float32"])
def bench_gemm(compare, dtype, pipeline):
    n = machine.choose(4096, 256)
    a, b, out = machine.random((n, n), dtype), machine.random((n, n), dtype), machine.empty((n, n), dtype)
    compare(
        SECTION,
        f"{dtype} GEMM {n}³, {pipeline}",
        lambda: matmul(a, b, out=out),
        {PEER: lambda: a @ b},
        reference=machine.wide(a) @ machine.wide(b),
        tolerance=1e-5 if dtype == "float32" else 5e-3,
        outputs=[out],
        flops=2 * n**3,
    )


def bench_fft(compare, pipeline):
    shape = (machine.choose(2**14, 2**6), 4096)
    x, out = machine.random(shape, "complex64"), machine.empty(shape, "complex64")
    compare(
        SECTION,
        f"FFT n = 4096, {pipeline}",
        lambda: fft(x, out=out),
        {PEER: lambda: machine.xp.fft.fft(x)},
        reference=machine.xp.fft.fft(machine.wide(x)),
        tolerance=2e-6,
        outputs=[out],
        bytes_moved=2 * x.nbytes,
    )
