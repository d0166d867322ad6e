"""The transforms that users call, under NumPy's conventions."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

import bytewarp as bw
from bytewarp.core.library_call import LibraryCall
from bytewarp.kernels.arrays import Shape, merge_axes
from bytewarp.kernels.fourier.access import Hermitian, RealPart, Window, scaled
from bytewarp.kernels.fourier.passes import LONGEST, MAX_LINES, Passes

_FORWARD_POWERS = {None: 0.0, "backward": 0.0, "ortho": 0.5, "forward": 1.0}
"""The power of n by which each `norm` divides the forward transform. The inverse takes the rest of n."""


def fft(x: Any, n: int | None = None, axis: int = -1, norm: str | None = None, *, out: Any = None) -> Any:
    """Return the discrete Fourier transform along `axis`, as `numpy.fft.fft` does.

    `n` crops the input or pads it with zeros. The result is the same kind of array as `x`, or `out`, which may be `x`.
    """
    return _transform("fft", x, n, axis, norm, out, inverse=False, real=False)


def ifft(x: Any, n: int | None = None, axis: int = -1, norm: str | None = None, *, out: Any = None) -> Any:
    """Return the inverse of `fft`, as `numpy.fft.ifft` does."""
    return _transform("ifft", x, n, axis, norm, out, inverse=True, real=False)


def rfft(x: Any, n: int | None = None, axis: int = -1, norm: str | None = None, *, out: Any = None) -> Any:
    """Return the first `n // 2 + 1` terms of the transform of real numbers, as `numpy.fft.rfft` does."""
    return _transform("rfft", x, n, axis, norm, out, inverse=False, real=True)


def irfft(x: Any, n: int | None = None, axis: int = -1, norm: str | None = None, *, out: Any = None) -> Any:
    """Return the inverse of `rfft`, as `numpy.fft.irfft` does. From m terms it makes 2 (m - 1) numbers, or `n`."""
    return _transform("irfft", x, n, axis, norm, out, inverse=True, real=True)


def fft_convolve(x: Any, spectrum: Any, *, out: Any = None) -> Any:
    """Return `ifft(fft(x) * spectrum)` along the last axis: in one kernel, if a block can hold a line."""
    call = LibraryCall("fft_convolve", x=x, spectrum=spectrum, out=out)
    signal, weights = call.inputs["x"], call.inputs["spectrum"]
    dtype = np.result_type(_precision(call, "x"), _precision(call, "spectrum")).type
    _axis(call, signal, -1)
    n = _length(call, signal.shape[-1])
    try:
        shape = np.broadcast_shapes(signal.shape, weights.shape)
    except ValueError:
        shape = ()
    if shape[-1:] != (n,):
        raise call.error(
            f"spectrum has shape {weights.shape}, which does not broadcast against the lines of x, "
            f"of shape {signal.shape}"
        )
    result = call.output(shape, np.dtype(dtype), in_place=True)
    if result.size:
        signal, weights = _broadcast(signal, shape), _broadcast(weights, shape)
        signal, weights, result = _as_lines(call, len(shape) - 1, signal, weights, result)
        Passes(call, result.shape[:-1], dtype).convolve(scaled(signal, dtype), weights, result, n, result)
    return call.finish()


def _transform(name: str, x: Any, n: Any, axis: Any, norm: Any, out: Any, *, inverse: bool, real: bool) -> Any:
    call = LibraryCall(name, x=x, out=out)
    signal = call.inputs["x"]
    dtype, axis = _precision(call, "x"), _axis(call, signal, axis)
    to_half, from_half = real and not inverse, real and inverse
    if to_half and signal.dtype.kind == "c":
        raise call.error(f"x must be real, not {signal.dtype}; call fft for complex numbers")
    if not isinstance(norm, str | None) or norm not in _FORWARD_POWERS:
        raise call.error(f'norm must be "backward", "ortho", "forward" or None, not {norm!r}')
    given = signal.shape[axis]
    n = _length(call, transform_length(given, None if n is None else _integer(call, "n", n), from_half))
    half = n // 2 + 1
    result = call.output(*transform_result(signal, n, axis, inverse, real), in_place=True)
    if not given:
        result.fill(0, stream=call.stream)
    elif result.size:
        work = not real and signal.pointer != result.pointer
        signal, result = _as_lines(call, axis, signal, result)
        source: Any = scaled(signal, dtype, conjugate=inverse)
        if given < (half if from_half else n):
            source = Window(source, dtype, np.uint32(given))
        if from_half:
            source = Hermitian(source, np.uint32(n))
        target = RealPart(result) if from_half else Window(result, dtype, np.uint32(half)) if to_half else result
        factor = n ** -(1 - _FORWARD_POWERS[norm] if inverse else _FORWARD_POWERS[norm])
        passes = Passes(call, result.shape[:-1], dtype)
        passes.transform(source, scaled(target, dtype, factor, conjugate=inverse), n, result if work else None)
    return call.finish()


def _precision(call: LibraryCall, argument: str) -> Any:
    dtype = call.inputs[argument].dtype
    if (precision := complex_type(dtype)) is None:
        raise call.error(f"{argument} has dtype {dtype}; convert it to float32, float64, complex64 or complex128")
    return precision


def complex_type(dtype: np.dtype[Any]) -> Any:
    """Return the complex type in which NumPy transforms a dtype, or None if there is no transform of it."""
    if dtype.kind in "biu" or dtype in (np.float64, np.complex128):
        return np.complex128
    return np.complex64 if dtype in (np.float16, np.float32, np.complex64) or dtype.name == "bfloat16" else None


def transform_length(given: int, n: int | None, from_half: bool) -> int:
    """Return the length of the transform of `given` terms."""
    return n if n is not None else 2 * (given - 1) if from_half else given


def transform_result(x: Any, n: int, axis: int, inverse: bool, real: bool) -> tuple[Shape, np.dtype[Any]]:
    """Return the shape and dtype of a transform of length `n`."""
    shape, dtype = list(x.shape), np.dtype(complex_type(x.dtype))
    shape[axis] = n // 2 + 1 if real and not inverse else n
    return tuple(shape), np.finfo(dtype).dtype if real and inverse else dtype


def _integer(call: LibraryCall, argument: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise call.error(f"{argument} must be an integer, not {value!r}") from None


def _axis(call: LibraryCall, array: bw.DeviceArray, axis: Any) -> int:
    index = _integer(call, "axis", axis)
    if not -array.ndim <= index < array.ndim:
        raise call.error(f"x has shape {array.shape}, and so no axis {index}")
    return index % array.ndim


def _length(call: LibraryCall, n: int) -> int:
    if not 1 <= n <= LONGEST:
        raise call.error(f"the transform's length must be from 1 to {LONGEST}, not {n}")
    return n


def _broadcast(array: bw.DeviceArray, shape: tuple[int, ...]) -> bw.DeviceArray:
    strides = [0 if extent == 1 else stride for extent, stride in zip(array.shape, array.strides, strict=True)]
    return array.as_strided(shape, (0,) * (len(shape) - array.ndim) + tuple(strides))


def _as_lines(call: LibraryCall, axis: int, *arrays: bw.DeviceArray) -> list[bw.DeviceArray]:
    """View arrays with `axis` last, after one or more axes into which the others are merged as far as they can be."""
    if arrays[0].ndim == 2 and axis == 1 and len(arrays[0]) <= MAX_LINES:
        return list(arrays)
    others = [other for other in range(arrays[0].ndim) if other != axis]
    batch, *strides = merge_axes(
        tuple(arrays[0].shape[other] for other in others),
        *(tuple(array.strides[other] for other in others) for array in arrays),
    )
    if math.prod(batch) > MAX_LINES:
        raise call.error(f"one call transforms at most {MAX_LINES} lines, not {math.prod(batch)}; split the batch")
    return [
        array.as_strided((*batch, array.shape[axis]), (*steps, array.strides[axis]))
        for array, steps in zip(arrays, strides, strict=True)
    ]
