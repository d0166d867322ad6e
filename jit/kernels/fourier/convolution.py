"""The convolutions that users call: a circular one with a given spectrum, and linear ones under SciPy's conventions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

import bytewarp as bw
from bytewarp.core.library_call import LibraryCall
from bytewarp.kernels.arrays import broadcast_to, narrow, with_extent
from bytewarp.kernels.fourier import factors, shapes
from bytewarp.kernels.fourier.axes import Axis
from bytewarp.kernels.fourier.passes import scratch_like

SEGMENT_LENGTHS = (256, 512, 1024, 2048, 4096)
SEGMENT_OVERLAPS = 5
"""A segment is this many times as long as its overlap, if it can be, so that little work is repeated."""


def fft_convolve(x: Any, spectrum: Any, *, out: Any = None) -> Any:
    """Return `ifft(fft(x) * spectrum)` along the last axis: in one kernel, if a block can hold a line."""
    call = LibraryCall("fft_convolve", x=x, spectrum=spectrum, out=out)
    signal, weights = call.inputs["x"], call.inputs["spectrum"]
    shape, dtype = call.check(shapes.circular_result, signal, weights)
    result = call.output(shape, dtype, in_place=True)
    if result.size:
        axis = Axis(call, dtype.type, len(shape) - 1, shape[-1])
        axis.convolve(broadcast_to(signal, shape), broadcast_to(weights, shape), result)
    return call.finish()


def convolve(x: Any, y: Any, mode: str = "full", axes: int | Sequence[int] | None = None, *, out: Any = None) -> Any:
    """Return the linear convolution along `axes`, or along all, as `scipy.signal.fftconvolve` does.

    `mode` keeps the `"full"` result, its middle in the `"same"` shape as `x`, or the `"valid"` part that needs no
    padding. The other axes broadcast. The result is real if both inputs are.
    """
    return _linear(LibraryCall("convolve", x=x, y=y, out=out), mode, axes, correlates=False)


def correlate(x: Any, y: Any, mode: str = "full", axes: int | Sequence[int] | None = None, *, out: Any = None) -> Any:
    """Return `convolve` of `x` with `y` conjugated and reversed along `axes`, as `scipy.signal.correlate` does."""
    return _linear(LibraryCall("correlate", x=x, y=y, out=out), mode, axes, correlates=True)


def _linear(call: LibraryCall, mode: Any, axes: Any, correlates: bool) -> Any:
    """Transform along one axis after another. An axis is padded only when its turn comes, and cropped at once after."""
    x, y = call.inputs["x"], call.inputs["y"]
    shape, dtype = call.check(shapes.convolution_result, x, y, mode, axes)
    overlaps, chosen = shapes.overlaps(x.shape, y.shape, mode, axes), shapes.convolved_axes(x.shape, axes)
    for axis in chosen if correlates else ():
        y = narrow(y, axis, y.shape[axis] - 1, y.shape[axis], step=-1)
    # Where one array has a single element, the convolution is a product that broadcasts.
    chosen = [axis for axis in chosen if x.shape[axis] > 1 and y.shape[axis] > 1] or chosen[-1:]
    for axis, overlap in enumerate(overlaps):
        if axis not in chosen and y.shape[axis] > overlap.kept:
            y = narrow(y, axis, overlap.start, overlap.kept)
    precision, plan = np.result_type(dtype, np.complex64).type, []
    for axis in reversed(chosen):
        # What wraps around in a shorter transform falls only on the elements before `start`, which are dropped.
        n = call.check(shapes.checked_length, factors.fast_length(overlaps[axis].full - overlaps[axis].start))
        plan.append(Axis(call, precision, axis, n, real=dtype.kind != "c" and axis == chosen[-1]))
    result = call.output(shape, dtype)

    *inner, outer = plan
    reach, start = y.shape[outer.axis] - 1, overlaps[outer.axis].start
    if segment := _segment_length(outer.n, reach):
        outer = outer._replace(n=segment, real=False)
    spectrum, x = _spectrum(y, [*inner, outer], correlates), _spectrum(x, inner)
    target = result
    if inner:
        lines = with_extent(tuple(map(max, x.shape, spectrum.shape)), outer.axis, shape[outer.axis])
        target = x if lines == x.shape and not segment else scratch_like(call, lines, result.strides, precision)
    if segment:
        outer.convolve_segments(x, spectrum, target, start, reach)
    else:
        outer.convolve(x, spectrum, target, start)
    del x, spectrum
    for each in reversed(inner):
        source, target = target, result if each is inner[0] else each.scratch(target, shape[each.axis])
        each.inverse(source, target, 1 / each.n, overlaps[each.axis].start)
    return call.finish()


def _segment_length(whole: int, overlap: int) -> int | None:
    """Return the length of the overlapping segments in which to convolve a line, or None if it is best done whole."""
    length = next((n for n in SEGMENT_LENGTHS if n >= SEGMENT_OVERLAPS * overlap), SEGMENT_LENGTHS[-1])
    return length if 3 * overlap <= length <= whole // 2 else None


def _spectrum(array: bw.DeviceArray, axes: list[Axis], conjugate: bool = False) -> bw.DeviceArray:
    """Return the transform of an array, or of its conjugate, along some axes."""
    for axis in axes:
        source, array = array, axis.scratch(array, axis.terms)
        axis.forward(source, array, conjugate=conjugate and axis is axes[0])
    return array
