"""Transforms or convolves device arrays along one axis, padding and cropping on the way, or along two at once."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

import bytewarp as bw
from bytewarp.core.library_call import LibraryCall
from bytewarp.kernels.algorithms.lines import as_batches, as_lines
from bytewarp.kernels.arrays import Shape, broadcast_to, ceil_divide, view, with_extent
from bytewarp.kernels.fourier import clusters
from bytewarp.kernels.fourier.access import Cropped, RealPart, Segmented, Weighted, Window, scaled
from bytewarp.kernels.fourier.passes import Passes, scratch_like

MAX_LINES = 2**31 - 1


class Axis(NamedTuple):
    """One axis of a call's arrays, along which transforms have length `n`, and are `real` on one side or complex.

    A source is cropped or padded with zeros, and broadcasts on the other axes. A target that is shorter than the result
    takes the part from `start` on. It is the source or does not overlap it.
    """

    call: LibraryCall
    dtype: type
    axis: int
    n: int
    real: bool = False

    @property
    def terms(self) -> int:
        """The length of a spectrum."""
        return self.n // 2 + 1 if self.real else self.n

    def scratch(self, like: bw.DeviceArray, extent: int) -> bw.DeviceArray:
        """Return a complex array like another, but for its extent on this axis."""
        return scratch_like(self.call, with_extent(like.shape, self.axis, extent), like.strides, self.dtype)

    def forward(
        self, source: bw.DeviceArray, target: bw.DeviceArray, factor: float = 1.0, conjugate: bool = False
    ) -> None:
        """Write `factor` times the transform of the source, or of its conjugate."""
        passes, (source, target) = self._lines(source, target)
        reader, writer = self._reader(source, self.n, conjugate), scaled(target, self.dtype, factor)
        if self.real:
            passes.transform_real(reader, writer, self.n)
        else:
            passes.transform(reader, writer, self.n, self._work(source, target))

    def inverse(
        self,
        source: bw.DeviceArray,
        target: bw.DeviceArray,
        factor: float,
        start: int = 0,
        weights: bw.DeviceArray | None = None,
    ) -> None:
        """Write `factor` times `n` times the inverse transform of the source, or of its product with `weights`."""
        passes, (source, *others, target) = self._lines(source, *(() if weights is None else (weights,)), target)
        reader = self._reader(source, self.terms, conjugate=True)
        for other in others:
            reader = Weighted(reader, scaled(other, self.dtype, conjugate=True))
        writer = self._writer(target, start)
        if self.real:
            passes.transform_hermitian(reader, scaled(RealPart(writer), self.dtype, factor), self.n)
        else:
            writer = scaled(writer, self.dtype, factor, conjugate=True)
            passes.transform(reader, writer, self.n, self._work(source, target))

    def convolve(
        self, source: bw.DeviceArray, spectrum: bw.DeviceArray, target: bw.DeviceArray, start: int = 0
    ) -> None:
        """Write the inverse transform of the source's transform times `spectrum`."""
        if self.real:
            terms = self.scratch(source, self.terms)
            self.forward(source, terms)
            self.inverse(terms, target, 1 / self.n, start, spectrum)
            return
        passes, (source, spectrum, target) = self._lines(source, spectrum, target)
        work = target if target.shape[-1] == self.n else None
        passes.convolve(self._reader(source, self.n), spectrum, self._writer(target, start), self.n, work)

    def convolve_segments(
        self, source: bw.DeviceArray, spectrum: bw.DeviceArray, target: bw.DeviceArray, start: int, overlap: int
    ) -> None:
        """Convolve long lines with `overlap + 1` weights that have this spectrum, by the overlap-save method.

        The target must not be the source.
        """
        passes, (source, spectrum, target) = self._lines(source, spectrum, target)
        step, kept = self.n - overlap, target.shape[-1]
        batch = (*passes.batch, ceil_divide(kept, step))
        reader = Window(scaled(source, self.dtype), self.dtype, np.uint32(source.shape[-1]))
        writer = Window(target if target.dtype.kind == "c" else RealPart(target), self.dtype, np.uint32(kept))
        Passes(self.call, batch, self.dtype).convolve(
            Segmented(reader, np.uint32(step), np.uint32(overlap - start), np.uint32(overlap)),
            view(spectrum, (*batch, self.n), (*spectrum.strides[:-1], 0, spectrum.strides[-1])),
            Segmented(writer, np.uint32(step), np.uint32(overlap), np.uint32(overlap)),
            self.n,
        )

    def _lines(self, *arrays: bw.DeviceArray) -> tuple[Passes, list[bw.DeviceArray]]:
        """View arrays as batches of lines, as many as the last has."""
        shapes = (with_extent(arrays[-1].shape, self.axis, array.shape[self.axis]) for array in arrays)
        sources = map(broadcast_to, arrays[:-1], shapes)
        lines = as_lines(self.axis, *sources, arrays[-1])
        batch = lines[0].shape[:-1]
        if (count := math.prod(batch)) > MAX_LINES:
            raise self.call.error(f"one call transforms at most {MAX_LINES} lines, not {count}; split the batch")
        return Passes(self.call, batch, self.dtype), lines

    def _reader(self, source: bw.DeviceArray, length: int, conjugate: bool = False) -> Any:
        reader, given = scaled(source, self.dtype, conjugate=conjugate), source.shape[-1]
        return reader if given >= length else Window(reader, self.dtype, np.uint32(given))

    def _writer(self, target: bw.DeviceArray, start: int) -> Any:
        kept = target.shape[-1]
        return target if kept == self.n else Cropped(target, np.uint32(start), np.uint32(start + kept))

    def _work(self, source: bw.DeviceArray, target: bw.DeviceArray) -> bw.DeviceArray | None:
        """Return the target, if it can hold the lines between two passes."""
        return target if target.shape[-1] == self.n and source.pointer != target.pointer else None


def transform_planes(
    call: LibraryCall, axes: Shape, source: bw.DeviceArray, target: bw.DeviceArray, factor: float, inverse: bool
) -> bool:
    """Write `factor` times the unscaled transform along two axes, if a cluster holds a plane. Return whether it did."""
    source, target = as_batches(axes, source, target)
    dtype: type = target.dtype.type
    plan = clusters.choose_plan(source.strides, target.strides, target.shape[-2:], dtype, call.device)
    if plan is not None:
        reader, writer = scaled(source, dtype, conjugate=inverse), scaled(target, dtype, factor, conjugate=inverse)
        plan.launch(target.shape[:-2], call.stream, reader, writer, None, real=False)
    return plan is not None
