"""Turns a transform of any length into launches: one for a short line, and several for a long one."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import bytewarp as bw
from bytewarp.core.library_call import LibraryCall
from bytewarp.kernels.arrays import Shape, ceil_divide, view
from bytewarp.kernels.fourier import clusters, factors, tables, tiles
from bytewarp.kernels.fourier.access import (
    FINE_POWERS,
    FINE_ROOTS,
    Folded,
    Hermitian,
    Mirrored,
    Paired,
    PairedSpectrum,
    Twiddled,
    Weighted,
    Window,
    scaled,
)

KEPT_TABLES = 16
FEWEST_PRIME_BUTTERFLIES = 4
"""With fewer in a line, the threads of a prime stage have too little to share, and Bluestein's method is faster."""
ROW_ALIGNMENT = 4
"""The rows of scratch start at a multiple of this many elements, and so at the start of a sector of memory."""


@functools.lru_cache(maxsize=KEPT_TABLES)
def _on_device(device: Any, make: Any, *arguments: Any) -> tuple[bw.DeviceArray, ...]:
    """Return tables as read-only arrays, which a recording of the launches may keep."""
    arrays = [bw.to_device(table, device=device) for table in make(*arguments)]
    return tuple(bw.DeviceArray(a.memory, a.pointer, a.shape, a.strides, a.dtype, readonly=True) for a in arrays)


@dataclass(frozen=True)
class Passes:
    """The launches of one call. A source or a target is an array of shape `(*batch, n)` or a stand-in for one."""

    call: LibraryCall
    batch: tuple[int, ...]
    dtype: type

    def transform(self, source: Any, target: Any, n: int, work: bw.DeviceArray | None = None) -> None:
        """Write the forward transform of each line.

        `work` is an array that `source` does not read and that may be overwritten, such as the one behind `target`.
        """
        if not _has_butterflies(n):
            self._bluestein(source, target, n)
        elif not (self._launch(source, None, target, self.batch, n) or self._in_clusters(source, target, n)):
            self._in_passes(source, target, n, self._scratch(n, target) if work is None else work)

    def transform_real(self, source: Any, target: Any, n: int) -> None:
        """Write the first `n // 2 + 1` terms of the transform of each line of real numbers."""
        if n % 2 == 0 and _has_butterflies(n // 2):
            if self._launch(Paired(source), None, target, self.batch, n // 2, real=True):
                return
            if self._in_clusters(Paired(source), target, n // 2, real=True):
                return
        if _has_butterflies(n) and self._tiling(source, target, self.batch, n) is None:
            self._real_in_passes(source, target, n)
        else:
            self.transform(source, Window(target, self.dtype, np.uint32(n // 2 + 1)), n)

    def transform_hermitian(self, source: Any, target: Any, n: int) -> None:
        """Write the transform, which is real, of each Hermitian line, given its first `n // 2 + 1` terms."""
        if n % 2:
            self.transform(Hermitian(source, np.uint32(n)), target, n)
        else:
            roots = _on_device(self.call.device, tables.split_powers, n // 2, n, FINE_ROOTS, self.dtype)
            self.transform(PairedSpectrum(source, np.uint32(n // 2), *roots), Paired(target), n // 2)

    def convolve(self, source: Any, spectrum: Any, target: Any, n: int, work: bw.DeviceArray | None = None) -> None:
        """Write the inverse transform of each line's transform times `spectrum`. Here `work` may also be an input."""
        if _has_butterflies(n) and self._launch(source, spectrum, target, self.batch, n):
            return
        product = self._scratch(n, target)
        self.transform(source, Weighted(product, spectrum), n, product)
        self.transform(
            scaled(product, self.dtype, conjugate=True), scaled(target, self.dtype, 1 / n, conjugate=True), n, work
        )

    def _bluestein(self, source: Any, target: Any, n: int) -> None:
        """As jk = (j² + k² - (k - j)²) / 2, the transform is a convolution with a chirp, between two more chirps."""
        padded = 1 << (2 * n - 2).bit_length()
        chirp, spectrum = (
            table.as_strided((*self.batch, len(table)), (0,) * len(self.batch) + table.strides)
            for table in _on_device(self.call.device, tables.chirp, n, padded, self.dtype)
        )
        source, target = (Window(Weighted(side, chirp), self.dtype, np.uint32(n)) for side in (source, target))
        self.convolve(source, spectrum, target, padded)

    def _in_clusters(self, source: Any, target: Any, n: int, real: bool = False) -> bool:
        """Do the work in one kernel, if a cluster of blocks can hold a line. Return whether it could."""
        plan = clusters.choose_plan(source.strides, target.strides, (n,), self.dtype, self.call.device)
        if plan is None:
            return False
        first, second = plan.first.shape, plan.second.shape
        twiddles = _on_device(self.call.device, tables.twiddles, first.n, second.n, FINE_POWERS, self.dtype)
        plan.launch(self.batch, self.call.stream, source, target, twiddles, real)
        return True

    def _in_passes(self, source: Any, target: Any, n: int, work: bw.DeviceArray) -> None:
        """Cooley and Tukey's method, with a block's transform as the butterfly.

        The first pass transforms interleaved parts of a line and lays them end to end in `work`, in digit-reversed
        order. Each later pass then joins neighbouring parts in place, and the last writes to `target`.
        """
        lengths = self._pass_lengths(n)
        spans = [math.prod(lengths[:index]) for index in range(len(lengths))]
        steps = [n // (span * length) for span, length in zip(spans, lengths, strict=True)]
        parts = _split(work, (*lengths[1:], lengths[0]), (*spans[1:], 1))
        self._pass(_folded(source, (*steps[1:], steps[0])), parts, parts.shape)
        for length, span, groups in zip(lengths[1:], spans[1:], steps[1:], strict=True):
            twiddles = _on_device(self.call.device, tables.twiddles, length, span, FINE_POWERS, self.dtype)
            joined: Any
            if groups > 1:
                parts = joined = _split(work, (groups, span, length), (span * length, 1, span))
            else:
                parts, joined = _split(work, (span, length), (1, span)), _folded(target, (1, span))
            self._pass(Twiddled(parts, *twiddles), joined, parts.shape)

    def _real_in_passes(self, source: Any, target: Any, n: int) -> None:
        """Transform interleaved parts of a real line, and join only the first halves of their spectra."""
        width = max(self._pass_lengths(n), key=lambda length: (length % 2 == 0, length))
        parts, half = n // width, width // 2 + 1
        spectra = _folded(target, (half, 1))
        work = scratch_like(self.call, (*self.batch, parts, half), spectra.strides, self.dtype)
        Passes(self.call, (*self.batch, parts), self.dtype).transform_real(_folded(source, (1, parts)), work, width)
        twiddles = _on_device(self.call.device, tables.twiddles, parts, width, FINE_POWERS, self.dtype)
        *outer, row_stride, column_stride = work.strides
        columns = view(work, (*self.batch, half, parts), (*outer, column_stride, row_stride))
        joined = Mirrored(target, np.uint32(width), np.uint32(n))
        Passes(self.call, (*self.batch, half), self.dtype).transform(Twiddled(columns, *twiddles), joined, parts)

    def _pass_lengths(self, n: int) -> tuple[int, ...]:
        return factors.pass_lengths(n, tiles.longest_across(self.dtype, self.call.device.limits.shared_bytes))

    def _pass(self, source: Any, target: Any, shape: tuple[int, ...]) -> None:
        launched = self._launch(source, None, target, shape[:-1], shape[-1])
        assert launched, "pass_lengths gives only lengths that fit a block"

    def _tiling(self, source: Any, target: Any, batch: Shape, n: int, convolves: bool = False) -> tiles.Tiling | None:
        shared_limit = self.call.device.limits.shared_bytes
        return tiles.choose_tiling(source.strides, target.strides, batch, n, self.dtype, convolves, shared_limit)

    def _launch(self, source: Any, spectrum: Any, target: Any, batch: Shape, n: int, real: bool = False) -> bool:
        """Do the work in one kernel, if a block can hold a line. Return whether it could."""
        tiling = self._tiling(source, target, batch, n, convolves=spectrum is not None)
        if tiling is None:
            return False
        kernel, blocks = tiles.kernel_for(tiling), math.prod(tiling.extents(batch))
        launch = kernel[blocks, tiling.shape.threads, self.call.stream, tiling.shared_bytes]
        launch(source, spectrum, target, tuple(map(np.uint32, batch)), real)
        return True

    def _scratch(self, n: int, like: Any) -> bw.DeviceArray:
        return scratch_like(self.call, (*self.batch, n), like.strides, self.dtype)


def scratch_like(call: LibraryCall, shape: Shape, strides: Shape, dtype: type) -> bw.DeviceArray:
    """Return a temporary array whose axes lie in memory in the order that `strides` gives."""
    order = sorted(range(len(shape)), key=lambda axis: (shape[axis] > 1, -abs(strides[axis])))
    *outer, row = (shape[axis] for axis in order)
    pitch = ceil_divide(row, ROW_ALIGNMENT) * ROW_ALIGNMENT if row > 8 * ROW_ALIGNMENT else row
    dense = call.scratch((*outer, pitch), np.dtype(dtype))
    return view(dense, shape, tuple(dense.strides[order.index(axis)] for axis in range(len(shape))))


def _has_butterflies(n: int) -> bool:
    """Say whether a length is better split into its factors than transformed by Bluestein's method."""
    prime = factors.rough_part(n)
    return prime == 1 or (factors.is_smooth(n) and n >= FEWEST_PRIME_BUTTERFLIES * prime)


def _split(array: bw.DeviceArray, extents: Sequence[int], steps: Sequence[int]) -> bw.DeviceArray:
    """View the last axis as several, with these steps along it."""
    *outer, stride = array.strides
    return array.as_strided((*array.shape[:-1], *extents), (*outer, *(stride * step for step in steps)))


def _folded(inner: Any, steps: Sequence[int]) -> Folded:
    return Folded(inner, tuple(map(np.uint32, steps)))
