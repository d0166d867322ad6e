"""The transforms that users call, under NumPy's conventions."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

import bytewarp as bw
from bytewarp.core.library_call import LibraryCall
from bytewarp.kernels.arrays import narrow, with_extent
from bytewarp.kernels.fourier import shapes
from bytewarp.kernels.fourier.axes import Axis, transform_planes
from bytewarp.kernels.fourier.shapes import Step, Transform

FFT, IFFT = Transform(inverse=False, real=False), Transform(inverse=True, real=False)
RFFT, IRFFT = Transform(inverse=False, real=True), Transform(inverse=True, real=True)
Integers = Sequence[int] | None

_FORWARD_POWERS = {None: 0.0, "backward": 0.0, "ortho": 0.5, "forward": 1.0}
"""The power of n by which each `norm` divides the forward transform. The inverse takes the rest of n."""


def fft(x: Any, n: int | None = None, axis: int = -1, norm: str | None = None, *, out: Any = None) -> Any:
    """Return the discrete Fourier transform along `axis`, as `numpy.fft.fft` does.

    `n` crops the input or pads it with zeros. The result is the same kind of array as `x`, or `out`, which may be `x`.
    """
    return _along_axis("fft", FFT, x, n, axis, norm, out)


def ifft(x: Any, n: int | None = None, axis: int = -1, norm: str | None = None, *, out: Any = None) -> Any:
    """Return the inverse of `fft`, as `numpy.fft.ifft` does."""
    return _along_axis("ifft", IFFT, x, n, axis, norm, out)


def rfft(x: Any, n: int | None = None, axis: int = -1, norm: str | None = None, *, out: Any = None) -> Any:
    """Return the first `n // 2 + 1` terms of the transform of real numbers, as `numpy.fft.rfft` does."""
    return _along_axis("rfft", RFFT, x, n, axis, norm, out)


def irfft(x: Any, n: int | None = None, axis: int = -1, norm: str | None = None, *, out: Any = None) -> Any:
    """Return the inverse of `rfft`, as `numpy.fft.irfft` does. From m terms it makes 2 (m - 1) numbers, or `n`."""
    return _along_axis("irfft", IRFFT, x, n, axis, norm, out)


def fftn(x: Any, s: Integers = None, axes: Integers = None, norm: str | None = None, *, out: Any = None) -> Any:
    """Return the transform along each of `axes`, or along all, as `numpy.fft.fftn` does.

    `s` has the length for each axis, to which the input is cropped or padded with zeros. `out` may be `x`.
    """
    return _transform(LibraryCall("fftn", x=x, out=out), FFT, s, axes, norm)


def ifftn(x: Any, s: Integers = None, axes: Integers = None, norm: str | None = None, *, out: Any = None) -> Any:
    """Return the inverse of `fftn`, as `numpy.fft.ifftn` does."""
    return _transform(LibraryCall("ifftn", x=x, out=out), IFFT, s, axes, norm)


def rfftn(x: Any, s: Integers = None, axes: Integers = None, norm: str | None = None, *, out: Any = None) -> Any:
    """Return `fftn` of real numbers, with only `n // 2 + 1` terms on the last of `axes`, as `numpy.fft.rfftn` does."""
    return _transform(LibraryCall("rfftn", x=x, out=out), RFFT, s, axes, norm)


def irfftn(x: Any, s: Integers = None, axes: Integers = None, norm: str | None = None, *, out: Any = None) -> Any:
    """Return the inverse of `rfftn`, as `numpy.fft.irfftn` does. An odd last length must be given in `s`."""
    return _transform(LibraryCall("irfftn", x=x, out=out), IRFFT, s, axes, norm)


def fft2(x: Any, s: Integers = None, axes: Integers = (-2, -1), norm: str | None = None, *, out: Any = None) -> Any:
    """Return `fftn` along the last two axes, as `numpy.fft.fft2` does."""
    return _transform(LibraryCall("fft2", x=x, out=out), FFT, s, axes, norm)


def ifft2(x: Any, s: Integers = None, axes: Integers = (-2, -1), norm: str | None = None, *, out: Any = None) -> Any:
    """Return `ifftn` along the last two axes, as `numpy.fft.ifft2` does."""
    return _transform(LibraryCall("ifft2", x=x, out=out), IFFT, s, axes, norm)


def rfft2(x: Any, s: Integers = None, axes: Integers = (-2, -1), norm: str | None = None, *, out: Any = None) -> Any:
    """Return `rfftn` along the last two axes, as `numpy.fft.rfft2` does."""
    return _transform(LibraryCall("rfft2", x=x, out=out), RFFT, s, axes, norm)


def irfft2(x: Any, s: Integers = None, axes: Integers = (-2, -1), norm: str | None = None, *, out: Any = None) -> Any:
    """Return `irfftn` along the last two axes, as `numpy.fft.irfft2` does."""
    return _transform(LibraryCall("irfft2", x=x, out=out), IRFFT, s, axes, norm)


def _along_axis(name: str, kind: Transform, x: Any, n: Any, axis: Any, norm: Any, out: Any) -> Any:
    call = LibraryCall(name, x=x, out=out)
    if n is not None:
        call.check(shapes.checked_length, _integer(call, "n", n))
    return _transform(call, kind, (n,), (axis,), norm)


def _transform(call: LibraryCall, kind: Transform, s: Any, axes: Any, norm: Any) -> Any:
    source = call.inputs["x"]
    if not isinstance(norm, str | None) or norm not in _FORWARD_POWERS:
        raise call.error(f'norm must be "backward", "ortho", "forward" or None, not {norm!r}')
    for name, values in (("s", s), ("axes", axes)):
        if values is not None and not np.iterable(values):
            raise call.error(f"{name} must be a sequence of integers, not {values!r}")
    s = None if s is None else [None if n is None else _integer(call, "each of s", n) for n in s]
    axes = None if axes is None else tuple(axes)
    result = call.output(*call.check(kind.result, source, s, axes), in_place=True)
    if not source.size:
        result.fill(0, stream=call.stream)
        return call.finish()
    steps, dtype = kind.steps(source.shape, s, axes), shapes.complex_type(source.dtype)
    source, overwritable = _cropped(source, steps), False
    power = _FORWARD_POWERS[norm] - 1 if kind.inverse else -_FORWARD_POWERS[norm]
    is_each_once = len({step.axis for step in steps}) == len(steps)
    if len(steps) > 1 and is_each_once and not kind.real and source.shape == result.shape:
        rows, columns, *others = steps
        if transform_planes(
            call, (columns.axis, rows.axis), source, result, (rows.n * columns.n) ** power, kind.inverse
        ):
            steps, source = others, result
    for step in steps:
        axis = Axis(call, dtype, step.axis, step.n, step.real)
        extent = step.after[step.axis]
        fits = result.dtype == dtype and result.shape == with_extent(source.shape, step.axis, extent)
        if step is steps[-1] or (fits and is_each_once):
            target = result
        else:
            target = source if overwritable and source.shape[step.axis] == extent else axis.scratch(source, extent)
        (axis.inverse if kind.inverse else axis.forward)(source, target, step.n**power)
        source, overwritable = target, True
    return call.finish()


def _integer(call: LibraryCall, argument: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise call.error(f"{argument} must be an integer, not {value!r}") from None


def _cropped(source: bw.DeviceArray, steps: list[Step]) -> bw.DeviceArray:
    """Leave out what the first step on each axis would crop, so that the steps before it need not transform that."""
    for axis, n in {step.axis: step.n for step in reversed(steps)}.items():
        source = narrow(source, axis, 0, min(n, source.shape[axis]))
    return source
