"""The transforms take and return torch and CuPy arrays, and are as accurate as cuFFT."""

import numpy as np
import pytest

from bytewarp.kernels import fft, fft_convolve, irfft, rfft
from tests.jit.kernels.fourier.signals import assert_close, convolution, error, signal, wide

pytestmark = pytest.mark.gpu


def test_torch_on_a_side_stream():
    torch = pytest.importorskip("torch")
    x, spectrum = signal((3, 2**16)), signal(2**16)
    with torch.cuda.stream(torch.cuda.Stream()):
        result = fft_convolve(torch.from_numpy(x).cuda() * 2, torch.from_numpy(spectrum).cuda())
        assert result.is_cuda
        assert_close(result.cpu().numpy(), convolution(2 * x, spectrum))


def test_cupy():
    cupy = pytest.importorskip("cupy")
    x = signal((3, 16), np.float32)
    result = irfft(rfft(cupy.asarray(x)))
    assert isinstance(result, cupy.ndarray)
    assert_close(result.get(), x)


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
@pytest.mark.parametrize("n", [64, 360, 1009, 1024, 4096, 2**16])
def test_error_is_within_twice_cuffts(n, dtype):
    torch = pytest.importorskip("torch")
    x = signal((2**18 // n, n), dtype)
    reference = np.fft.fft(x.astype(np.clongdouble) if dtype is np.complex128 else wide(x))
    theirs = torch.fft.fft(torch.from_numpy(x).cuda()).cpu().numpy()
    assert error(fft(x), reference) <= 2 * error(theirs, reference)
