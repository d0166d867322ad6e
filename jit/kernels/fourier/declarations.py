"""The public transforms and convolutions, with their results' shapes and their gradients.

A transform is linear, so its gradient is its conjugate transpose: the opposite transform, with the opposite `norm`.
"""

from typing import Any

from bytewarp.kernels.arrays import Shape
from bytewarp.kernels.declaration import Function, declare
from bytewarp.kernels.fourier import convolution, functions, shapes
from bytewarp.kernels.fourier.functions import FFT, IFFT, IRFFT, RFFT
from bytewarp.kernels.fourier.shapes import Transform
from bytewarp.kernels.portable import astype, concatenate, conjugate, flip, padded, part
from bytewarp.kernels.repeats import repeatable

_OPPOSITE_NORMS = {None: "forward", "backward": "forward", "ortho": "ortho", "forward": "backward"}


def _along_axis(function: Function, kind: Transform) -> Function:
    return declare(
        repeatable(function),
        result=lambda x, n, axis: kind.result(x, (n,), (axis,)),
        gradients={"x": lambda grad, x_shape, n, axis, norm: _adjoint(kind, grad, x_shape, (n,), (axis,), norm)},
    )


def _along_axes(function: Function, kind: Transform) -> Function:
    return declare(
        repeatable(function),
        result=kind.result,
        gradients={"x": lambda grad, x_shape, s, axes, norm: _adjoint(kind, grad, x_shape, s, axes, norm)},
    )


def _adjoint(kind: Transform, grad: Any, shape: Shape, s: Any, axes: Any, norm: str | None) -> Any:
    for axis, n, real, before, _ in reversed(kind.steps(shape, s, axes)):
        opposite = (rfft if real else fft) if kind.inverse else ifft
        grad = opposite(grad, n, axis, _OPPOSITE_NORMS[norm])
        if real and kind.inverse:  # Each element between the ends also stands for its conjugate.
            stop = (n + 1) // 2
            grad = concatenate(
                [part(grad, axis, 0, 1), 2 * part(grad, axis, 1, stop), part(grad, axis, stop, None)], axis
            )
        if grad.shape[axis] >= before[axis]:
            grad = part(grad, axis, 0, before[axis])
        else:  # The transform cropped its input.
            grad = padded(grad, axis, 0, before[axis])
    return grad


def _full(grad: Any, x_shape: Shape, y_shape: Shape, mode: str, axes: Any) -> Any:
    """Return the gradient of the full convolution, from that of the part that `mode` keeps."""
    for axis, overlap in enumerate(shapes.overlaps(x_shape, y_shape, mode, axes)):
        if overlap.kept != overlap.full:
            grad = padded(grad, axis, overlap.start, overlap.full)
    return grad


def _linear(function: Function, correlates: bool) -> Function:
    def of_x(grad: Any, x_shape: Shape, y: Any, mode: str, axes: Any) -> Any:
        return (convolve if correlates else correlate)(_full(grad, x_shape, y.shape, mode, axes), y, "valid", axes)

    def of_y(grad: Any, x: Any, y_shape: Shape, mode: str, axes: Any) -> Any:
        found = correlate(_full(grad, x.shape, y_shape, mode, axes), x, "valid", axes)
        return conjugate(flip(found, shapes.convolved_axes(y_shape, axes))) if correlates else found

    return declare(repeatable(function), result=shapes.convolution_result, gradients={"x": of_x, "y": of_y})


def _adjoint_of_circular(grad: Any, spectrum: Any) -> Any:
    return fft_convolve(grad, conjugate(spectrum))


fft, ifft = _along_axis(functions.fft, FFT), _along_axis(functions.ifft, IFFT)
rfft, irfft = _along_axis(functions.rfft, RFFT), _along_axis(functions.irfft, IRFFT)
fft2, ifft2 = _along_axes(functions.fft2, FFT), _along_axes(functions.ifft2, IFFT)
rfft2, irfft2 = _along_axes(functions.rfft2, RFFT), _along_axes(functions.irfft2, IRFFT)
fftn, ifftn = _along_axes(functions.fftn, FFT), _along_axes(functions.ifftn, IFFT)
rfftn, irfftn = _along_axes(functions.rfftn, RFFT), _along_axes(functions.irfftn, IRFFT)
convolve, correlate = _linear(convolution.convolve, correlates=False), _linear(convolution.correlate, correlates=True)
fft_convolve = declare(
    repeatable(convolution.fft_convolve),
    result=shapes.circular_result,
    gradients={
        "x": _adjoint_of_circular,
        "spectrum": lambda grad, x: fft(grad, norm="forward") * conjugate(fft(astype(x, grad.dtype))),
    },
)
