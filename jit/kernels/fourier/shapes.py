"""The rules for the transforms' arguments and results. They need only shapes, which may be symbolic, and dtypes.

A bad argument raises ValueError.
"""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

import numpy as np

from bytewarp.kernels.arrays import Shape, axis_index, broadcast_shapes, with_extent

LONGEST = 2**30
"""Positions are 32-bit numbers in the kernel, and Bluestein's method pads a line to over twice its length."""
MODES = ("full", "same", "valid")


def complex_type(dtype: np.dtype[Any], argument: str = "x") -> Any:
    """Return the complex type in which NumPy transforms a dtype."""
    if dtype.kind in "biu" or dtype in (np.float64, np.complex128):
        return np.complex128
    if dtype in (np.float16, np.float32, np.complex64) or dtype.name == "bfloat16":
        return np.complex64
    raise ValueError(f"{argument} has dtype {dtype}; convert it to float32, float64, complex64 or complex128")


def checked_length(n: int) -> int:
    if not 1 <= n <= LONGEST:
        raise ValueError(f"the transform's length must be from 1 to {LONGEST}, not {n}")
    return n


class Step(NamedTuple):
    """The transform of length `n` along one axis, which turns an array of shape `before` into one of shape `after`."""

    axis: int
    n: int
    real: bool
    before: Shape
    after: Shape


class Transform(NamedTuple):
    """One of the four kinds of transform. If it is real, that concerns the last of its axes."""

    inverse: bool
    real: bool

    def steps(self, shape: Shape, s: Any, axes: Any) -> list[Step]:
        """Return the transforms along single axes, in NumPy's order."""
        axes = range(-len(shape if s is None else s), 0) if axes is None else axes
        axes = [axis_index(shape, axis) for axis in axes]
        if not axes:
            raise ValueError(f"there is no axis to transform; x has shape {shape}")
        if s is not None and len(s) != len(axes):
            raise ValueError(f"s has {len(s)} lengths for {len(axes)} axes")
        last, steps, before = len(axes) - 1, [], tuple(shape)
        for place in range(last + 1) if self.real and self.inverse else range(last, -1, -1):
            axis, real, n = axes[place], self.real and place == last, None if s is None else s[place]
            if n is None:
                given = (shape if s is None else before)[axis]
                n = 2 * (given - 1) if real and self.inverse else given
            elif n == -1:
                n = shape[axis]
            after = with_extent(before, axis, n // 2 + 1 if real and not self.inverse else n)
            steps.append(Step(axis, checked_length(n), real, before, after))
            before = after
        return steps

    def result(self, x: Any, s: Any, axes: Any) -> tuple[Shape, np.dtype[Any]]:
        """Return the shape and dtype of the transform of `x`."""
        dtype = np.dtype(complex_type(x.dtype))
        if self.real and not self.inverse and x.dtype.kind == "c":
            raise ValueError(f"x must be real, not {x.dtype}; call fft for complex numbers")
        return self.steps(x.shape, s, axes)[-1].after, np.finfo(dtype).dtype if self.real and self.inverse else dtype


def circular_result(x: Any, spectrum: Any) -> tuple[Shape, np.dtype[Any]]:
    """Return the shape and dtype of `fft_convolve`."""
    dtype = np.result_type(complex_type(x.dtype), complex_type(spectrum.dtype, "spectrum"))
    n = checked_length(x.shape[axis_index(x.shape, -1)])
    with contextlib.suppress(ValueError):
        if (shape := broadcast_shapes(x.shape, spectrum.shape))[-1] == n:
            return shape, dtype
    raise ValueError(
        f"spectrum has shape {spectrum.shape}, which does not broadcast against the lines of x, of shape {x.shape}"
    )


class Overlap(NamedTuple):
    """Along one axis, a convolution's result is `kept` elements from the middle of the `full` one."""

    full: int
    kept: int

    @property
    def start(self) -> int:
        return (self.full - self.kept) // 2


def convolved_axes(shape: Shape, axes: Any) -> list[int]:
    """Return the axes of a convolution in ascending order."""
    if axes is None:
        axes = range(len(shape))
    found = sorted(axis_index(shape, axis) for axis in (axes if np.iterable(axes) else (axes,)))
    if not found or len(set(found)) < len(found):
        raise ValueError(f"there must be one or more different axes, not {tuple(found)}; x has shape {shape}")
    return found


def overlaps(x: Shape, y: Shape, mode: Any, axes: Any) -> list[Overlap]:
    """Return, for each axis of two arrays, the part of their convolution that `mode` keeps."""
    if not isinstance(mode, str) or mode not in MODES:
        raise ValueError(f'mode must be "full", "same" or "valid", not {mode!r}')
    if len(x) != len(y) or 0 in x or 0 in y:
        raise ValueError(f"x and y must have elements, and equally many axes, not the shapes {x} and {y}")
    axes = convolved_axes(x, axes)
    excess = [x[axis] - y[axis] for axis in axes if x[axis] != 1 and y[axis] != 1]
    if mode == "valid" and any(each < 0 for each in excess) and any(each > 0 for each in excess):
        raise ValueError(f'in mode "valid", one of the shapes {x} and {y} must be at least the other on every axis')
    found = []
    for axis, (one, other) in enumerate(zip(x, y, strict=True)):
        if axis in axes:
            full, valid = one + other - 1, abs(one - other) + 1
        elif one == other or one == 1 or other == 1:
            full = valid = max(one, other)
        else:
            raise ValueError(f"the shapes {x} and {y} do not broadcast on axis {axis}, which is not among the axes")
        found.append(Overlap(full, {"full": full, "same": one, "valid": valid}[mode]))
    return found


def convolution_result(x: Any, y: Any, mode: Any, axes: Any) -> tuple[Shape, np.dtype[Any]]:
    """Return the shape and dtype of `convolve` or `correlate`."""
    dtype = np.result_type(complex_type(x.dtype), complex_type(y.dtype, "y"))
    shape = tuple(overlap.kept for overlap in overlaps(x.shape, y.shape, mode, axes))
    return shape, dtype if "c" in (x.dtype.kind, y.dtype.kind) else np.finfo(dtype).dtype
