"""Matrix products and Fourier transforms, written in the kernel language that users write."""

from bytewarp.kernels.fourier.block import BlockFFT
from bytewarp.kernels.fourier.functions import fft, fft_convolve, ifft, irfft, rfft

__all__ = ["BlockFFT", "fft", "fft_convolve", "ifft", "irfft", "rfft"]
