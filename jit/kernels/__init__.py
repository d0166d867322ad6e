"""Matrix products and Fourier transforms, written in the kernel language that users write."""

from bytewarp.kernels.fourier import functions as _fourier
from bytewarp.kernels.fourier.block import BlockFFT
from bytewarp.kernels.gemm import dispatch as _gemm
from bytewarp.kernels.repeats import repeatable as _repeatable

fft = _repeatable(_fourier.fft)
fft_convolve = _repeatable(_fourier.fft_convolve)
ifft = _repeatable(_fourier.ifft)
irfft = _repeatable(_fourier.irfft)
matmul = _repeatable(_gemm.matmul)
rfft = _repeatable(_fourier.rfft)

__all__ = ["BlockFFT", "fft", "fft_convolve", "ifft", "irfft", "matmul", "rfft"]
