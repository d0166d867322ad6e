"""Matrix products, Fourier transforms and device-wide algorithms, written in the kernel language that users write."""

from bytewarp.kernels.algorithms import functions as _algorithms
from bytewarp.kernels.algorithms.functions import select, unique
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
argsort = _repeatable(_algorithms.argsort)
reduce = _repeatable(_algorithms.reduce)
scan = _repeatable(_algorithms.scan)
segmented_reduce = _repeatable(_algorithms.segmented_reduce)
sort = _repeatable(_algorithms.sort)

__all__ = ["BlockFFT", "fft", "fft_convolve", "ifft", "irfft", "matmul", "rfft"]
__all__ += ["argsort", "reduce", "scan", "segmented_reduce", "select", "sort", "unique"]
