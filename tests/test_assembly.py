"""ptxas accepts the PTX of the shipped kernels. This stands in for loading them where there is no GPU."""

import shutil
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import bytewarp as bw
from bytewarp.kernels import fft, fft_convolve, irfft, matmul, rfft
from bytewarp.kernels.gemm import ampere, hopper

pytestmark = [pytest.mark.cpu, pytest.mark.skipif(not shutil.which("ptxas"), reason="needs ptxas")]


def product(dtype=ml_dtypes.bfloat16):
    """Return two operands, a result, no epilogue and a stream: the CPU's `matmul` would not pick tensor cores."""
    return *(bw.empty((1, 2048, 2048), dtype) for _ in range(3)), None, bw.current_stream()


def signal(length):
    return bw.empty((4, length), np.complex64)


CALLS = {
    "float32 GEMM": ("sm_80", lambda: matmul(*(bw.empty((2048, 2048), np.float32) for _ in range(2)))),
    "float16 GEMM without tensor cores": ("sm_75", lambda: matmul(*[bw.empty((300, 300), np.float16)] * 2)),
    "float64 GEMM": ("sm_120", lambda: matmul(bw.empty((100, 70), np.float64), bw.empty((70, 90), np.float64))),
    "matrix by vector": ("sm_90", lambda: matmul(bw.empty((500, 300), np.float32), bw.empty(300, np.float32))),
    "Ampere GEMM": ("sm_80", lambda: ampere.plan(*product()[:3])(*product())),
    "float64 tensor cores": ("sm_80", lambda: ampere.plan(*product(float)[:3])(*product(float))),
    "Hopper GEMM": ("sm_90a", lambda: hopper.plan(*product()[:3], 0)(*product())),
    "FFT in one block": ("sm_75", lambda: fft(signal(1024))),
    "FFT in passes": ("sm_100", lambda: fft(signal(1 << 18))),
    "FFT of a prime length": ("sm_90", lambda: fft(signal(37))),
    "real FFT": ("sm_90", lambda: irfft(rfft(bw.empty((4, 64), np.float64)))),
    "convolution": ("sm_90", lambda: fft_convolve(signal(256), signal(256)[0])),
}


def write_listings(folder):
    """Make each call with every launch replaced by a compilation to PTX."""
    for name, (arch, call) in CALLS.items():
        kernels = []

        def compile_instead(kernel, *configuration, arch=arch, kernels=kernels, **options):
            return lambda *arguments, **keywords: kernels.append(kernel.compile(*arguments, arch=arch, **keywords))

        bw.Kernel.__getitem__ = bw.Kernel.over = compile_instead
        call()
        for number, kernel in enumerate(kernels):
            Path(folder, f"{name}-{number}.ptx").write_text(kernel.ptx)


@pytest.mark.slow
def test_the_shipped_kernels_assemble(tmp_path):
    # In another process, because the library keeps plans and tables, which skipped launches would spoil.
    subprocess.run([sys.executable, "-P", __file__, tmp_path], check=True)
    for name, (arch, _) in CALLS.items():
        listings = list(tmp_path.glob(f"{name}-*.ptx"))
        assert listings, name
        for listing in listings:
            subprocess.run(["ptxas", f"-arch={arch}", listing], cwd=tmp_path, check=True)


if __name__ == "__main__":
    write_listings(sys.argv[1])
