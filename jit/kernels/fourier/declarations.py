"""The public transforms, with their results' shapes and their gradients.

Each is linear, so its gradient is its conjugate transpose: the opposite transform, with the opposite `norm`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from bytewarp.kernels.arrays import Shape, broadcast_shapes
from bytewarp.kernels.declaration import Function, declare
from bytewarp.kernels.fourier import functions
from bytewarp.kernels.repeats import repeatable

_OPPOSITE_NORMS = {None: "forward", "backward": "forward", "ortho": "ortho", "forward": "backward"}


def _transform(function: Function, adjoint: Callable[..., Any], *, inverse: bool, real: bool) -> Function:
    """Declare a transform whose conjugate transpose is `adjoint(grad, length, axis, opposite_norm)`."""

    def result(x: Any, n: int | None, axis: int) -> tuple[Shape, Any]:
        length = functions.transform_length(x.shape[axis], n, inverse and real)
        return functions.transform_result(x, length, axis, inverse, real)

    def gradient(grad: Any, x_shape: Shape, n: int | None, axis: int, norm: str | None) -> Any:
        length = functions.transform_length(x_shape[axis], n, inverse and real)
        terms = adjoint(grad, length, axis, _OPPOSITE_NORMS[norm])
        if terms.shape[axis] >= x_shape[axis]:
            return terms.narrow(axis, 0, x_shape[axis])
        padded = terms.new_zeros(x_shape)  # The transform cropped its input.
        padded.narrow(axis, 0, terms.shape[axis]).copy_(terms)
        return padded

    return declare(repeatable(function), result=result, gradients={"x": gradient})


def _adjoint_of_fft(grad: Any, n: int, axis: int, norm: str) -> Any:
    return ifft(grad, n, axis, norm)


def _adjoint_of_convolution(grad: Any, spectrum: Any) -> Any:
    return fft_convolve(grad, spectrum.conj_physical())


def _adjoint_of_irfft(grad: Any, n: int, axis: int, norm: str) -> Any:
    terms = rfft(grad, n, axis, norm)
    terms.narrow(axis, 1, (n - 1) // 2).mul_(2)  # Each of these also stands for its conjugate.
    return terms


def _convolution_result(x: Any, spectrum: Any) -> tuple[Shape, Any]:
    dtype = np.result_type(functions.complex_type(x.dtype), functions.complex_type(spectrum.dtype))
    return broadcast_shapes(x.shape, spectrum.shape), dtype


fft = _transform(functions.fft, _adjoint_of_fft, inverse=False, real=False)
ifft = _transform(functions.ifft, fft, inverse=True, real=False)
rfft = _transform(functions.rfft, _adjoint_of_fft, inverse=False, real=True)
irfft = _transform(functions.irfft, _adjoint_of_irfft, inverse=True, real=True)
fft_convolve = declare(
    repeatable(functions.fft_convolve),
    result=_convolution_result,
    gradients={
        "x": _adjoint_of_convolution,
        "spectrum": lambda grad, x: fft(grad, norm="forward") * fft(x.to(grad.dtype)).conj_physical(),
    },
)
