"""Matrix products and Fourier transforms, written in the kernel language that users write."""

from bytewarp.kernels.fourier.block import BlockFFT
from bytewarp.kernels.fourier.functions import fft, fft_convolve, ifft, irfft, rfft
from bytewarp.kernels.gemm.dispatch import matmul

__all__ = ["BlockFFT", "fft", "fft_convolve", "ifft", "irfft", "matmul", "rfft"]
