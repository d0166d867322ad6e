"""Fourier transforms against cuFFT (through torch), or against NumPy without a GPU."""

import os
import subprocess
import sys

import pytest

from bench.harness import machine
from bench.harness.clocks import Timed
from bytewarp import kernels

POINTS = machine.choose(2**26, 2**18)
PEER = machine.choose("cuFFT", "NumPy")
library = machine.xp.fft


def transform(compare, section, name, x, function="fft", axis=-1, **targets):
    theirs = getattr(library, function)
    reference = theirs(machine.wide(x), None, axis)
    out = machine.empty(tuple(reference.shape), str(theirs(x, None, axis).dtype).removeprefix("torch."))
    row = compare(
        section,
        name,
        lambda: getattr(kernels, function)(x, axis=axis, out=out),
        {PEER: lambda: theirs(x, None, axis)},
        reference=reference,
        tolerance=1e-14 if reference.dtype == out.dtype or "float64" in str(out.dtype) else 2e-6,
        outputs=[out],
        bytes_moved=x.nbytes + out.nbytes,
        **targets,
    )
    if machine.gpu and row.errors[PEER]:  # In complex128 the peer is the reference.
        assert row.errors["bytewarp"] <= 2 * row.errors[PEER]


def lines(n, dtype="complex64"):
    return machine.random((max(POINTS // n, 1), n), dtype)


@pytest.mark.parametrize("n", [2**power for power in range(6, 13)])
def bench_short(compare, n):
    transform(compare, "FFT", f"n = {n}", lines(n), target=0.97)


@pytest.mark.parametrize("power", range(13, 21))
def bench_long(compare, power):
    transform(compare, "Long FFT", f"n = 2^{power}", lines(2**power), mean_target=0.85)


OTHERS = {
    "mixed": ("n = 1000", 1000, "complex64", "fft", -1),
    "mixed_long": ("n = 10^5", 10**5, "complex64", "fft", -1),
    "prime": ("n = 1009, a prime", 1009, "complex64", "fft", -1),
    "double": ("complex128, n = 1024", 1024, "complex128", "fft", -1),
    "real": ("rfft, n = 1024", 1024, "float32", "rfft", -1),
    "from_half": ("irfft, n = 1024", 513, "complex64", "irfft", -1),
    "columns": ("axis 0, n = 256", POINTS // 256, "complex64", "fft", 0),
}


@pytest.mark.parametrize("case", OTHERS)
def bench_other(compare, case):
    name, width, dtype, function, axis = OTHERS[case]
    x = lines(width, dtype)
    if function == "irfft":  # cuFFT needs these to be real, as a real signal's are.
        x.imag[:, 0] = x.imag[:, -1] = 0
    transform(compare, "Other transforms", name, x, function, axis)


@pytest.mark.parametrize("power", range(10, 21))
def bench_real(compare, power):
    n = min(2**power, POINTS)
    transform(compare, "Real FFT", f"n = 2^{power}", lines(n, "float32"), "rfft", target=0.97)


@pytest.mark.parametrize(("prime", "rest"), [(17, 256), (31, 128), (61, 64), (127, 32)])
def bench_prime_factor(compare, prime, rest):
    transform(compare, "FFT with a large prime factor", f"n = {prime} × {rest}", lines(prime * rest), mean_target=0.9)


VOLUMES = [(1, 4096, 4096), (1, 4092, 5760), (2048, 128, 128), (256, 360, 360), (1, 256, 256, 256), (1, 384, 384, 384)]


@pytest.mark.parametrize("shape", machine.choose(VOLUMES, [(4, 128, 128), (1, 32, 32, 32)]), ids=str)
def bench_several_axes(compare, shape):
    x, out, axes = machine.random(shape, "complex64"), machine.empty(shape, "complex64"), tuple(range(1, len(shape)))
    compare(
        "2-D and 3-D FFT",
        " × ".join(map(str, shape[1:])) + (f", {shape[0]} of them" if shape[0] > 1 else ""),
        lambda: kernels.fftn(x, None, axes, out=out),
        {PEER: lambda: library.fftn(x, None, axes)},
        reference=library.fftn(machine.wide(x), None, axes),
        tolerance=2e-6,
        outputs=[out],
        bytes_moved=2 * x.nbytes,
        target=0.95,
        mean_target=1.15,
    )


@pytest.mark.parametrize(("size", "width", "ndim"), machine.choose([(2048, 65, 2), (256, 33, 3)], [(200, 17, 2)]))
def bench_linear_convolution(compare, size, width, ndim):
    peer = pytest.importorskip(machine.choose("cupyx.scipy.signal", "scipy.signal"))
    as_peers = pytest.importorskip(machine.choose("cupy", "numpy")).asarray
    x, y, out = machine.random((size,) * ndim), machine.random((width,) * ndim), machine.empty((size,) * ndim)
    theirs, wide = [as_peers(x), as_peers(y)], [as_peers(machine.wide(x)), as_peers(machine.wide(y))]
    compare(
        "Linear convolution",
        f'{size}^{ndim} with {width}^{ndim}, "same"',
        lambda: kernels.convolve(x, y, "same", out=out),
        {"fftconvolve": lambda: peer.fftconvolve(*theirs, "same")},
        reference=machine.xp.from_dlpack(peer.fftconvolve(*wide, "same")),
        tolerance=2e-6,
        outputs=[out],
        bytes_moved=2 * x.nbytes,
        target=1.8,
    )


@pytest.mark.parametrize("n", [1024, 4096])
def bench_convolve(compare, n):
    x, spectrum = lines(n), machine.random(n, "complex64")
    out, scaled = machine.empty(tuple(x.shape), "complex64"), spectrum / n

    def three_kernels():
        product = library.fft(x)
        product *= scaled
        return library.ifft(product, norm="forward")  # The spectrum holds the 1 / n, which would be a fourth kernel.

    compare(
        "FFT convolution",
        f"n = {n}",
        lambda: kernels.fft_convolve(x, spectrum, out=out),
        {f"{PEER}, multiply, inverse": three_kernels},
        reference=library.ifft(library.fft(machine.wide(x)) * machine.wide(spectrum)),
        tolerance=2e-6,
        outputs=[out],
        bytes_moved=2 * x.nbytes,
        target=2.0,
    )


FIRST_CALL_SECONDS = 2.0
FIRST_CALL = """
import time
import numpy as np
import scipy.signal
import bytewarp as bw
from bytewarp import kernels

inputs = [np.random.default_rng(0).standard_normal(shape, np.float32) for shape in {shapes}]
arrays = [bw.to_device(array) for array in inputs]
bw.synchronize()
start = time.perf_counter()
result = kernels.{function}(*arrays)
bw.synchronize()
seconds = time.perf_counter() - start
expected = getattr(np.fft, "{function}", scipy.signal.fftconvolve)(*[array.astype(float) for array in inputs])
print(seconds, np.linalg.norm(result.to_host() - expected) / np.linalg.norm(expected))
"""
FIRST_CALLS = [
    ("fft2", [(1024, 1024)]),
    ("fft", [(1_000_003,)]),
    ("fft2", [(4099, 4111)]),
    ("rfftn", [(248, 232, 184)]),
    ("convolve", [(2048, 2048), (65, 65)]),
    ("convolve", [(200, 300, 400), (33, 65, 17)]),
]


@pytest.mark.parametrize(("function", "shapes"), machine.choose(FIRST_CALLS, FIRST_CALLS[:1]), ids=str)
def bench_first_call(compare, function, shapes):
    """In a new process with no cache, so that every kernel is compiled and assembled."""
    pytest.importorskip("scipy")
    command = [sys.executable, "-c", FIRST_CALL.format(function=function, shapes=shapes)]
    environment = os.environ | {"BYTEWARP_CACHE_SIZE": "0", "CUDA_CACHE_DISABLE": "1"}

    def is_accurate(error):
        assert error < 2e-6

    compare(
        "First call of a transform",
        f"{function} of {' with '.join(' × '.join(map(str, shape)) for shape in shapes)}",
        lambda: Timed(*map(float, subprocess.check_output(command, env=environment).split())),
        {f"{FIRST_CALL_SECONDS:g} s": lambda: Timed(FIRST_CALL_SECONDS, 0.0)},
        check=is_accurate,
        target=1.0,
        clock="own",
        rounds=1,
    )
