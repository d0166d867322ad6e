"""Matrix products, attention, Fourier transforms and device-wide algorithms, in the language that users write."""

from bytewarp.kernels.algorithms.declarations import argsort, reduce, scan, segmented_reduce, select, sort, unique
from bytewarp.kernels.attention.declarations import attention, attention_backward, attention_forward
from bytewarp.kernels.fourier.block import BlockFFT
from bytewarp.kernels.fourier.declarations import (
    convolve,
    correlate,
    fft,
    fft2,
    fft_convolve,
    fftn,
    ifft,
    ifft2,
    ifftn,
    irfft,
    irfft2,
    irfftn,
    rfft,
    rfft2,
    rfftn,
)
from bytewarp.kernels.gemm.declarations import grouped_matmul, matmul, scaled_matmul

__all__ = ["BlockFFT", "fft", "fft_convolve", "ifft", "irfft", "rfft"]
__all__ += ["grouped_matmul", "matmul", "scaled_matmul"]
__all__ += ["attention", "attention_backward", "attention_forward"]
__all__ += ["convolve", "correlate", "fft2", "fftn", "ifft2", "ifftn", "irfft2", "irfftn", "rfft2", "rfftn"]
__all__ += ["argsort", "reduce", "scan", "segmented_reduce", "select", "sort", "unique"]
