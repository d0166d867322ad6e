"""Stand-ins for arrays that do some work as each element is read or written.

They nest, and the compiler fuses them into the transform, so that padding, scaling, real data and Bluestein's chirp
cost no pass over memory. Each is indexed by a tuple whose last item is the position along the transform.
"""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from bytewarp.kernels.fourier.butterflies import Complex, rotate

Index: TypeAlias = tuple[Any, ...]
FINE_POWERS = 16
FINE_ROOTS = 1024


@dataclass(frozen=True)
class Access:
    inner: Any

    @property
    def strides(self) -> tuple[int, ...]:
        """The bytes between neighbours on each axis, from which the host chooses a coalescing layout."""
        return tuple(self.inner.strides)


@dataclass(frozen=True)
class Scaled(Access):
    """Converts to `dtype` and scales each part. Negating the imaginary part on both sides inverts a transform."""

    dtype: Any
    real: Any
    imag: Any

    def __getitem__(self, index: Index) -> Complex:
        value = self.dtype(self.inner[index])
        return self.dtype(value.real * self.real, value.imag * self.imag)

    def __setitem__(self, index: Index, value: Complex) -> None:
        self.inner[index] = self.dtype(value.real * self.real, value.imag * self.imag)


def scaled(inner: Any, dtype: type, factor: float = 1.0, conjugate: bool = False) -> Scaled:
    real = dtype(factor).real
    return Scaled(inner, dtype, real, -real if conjugate else real)


@dataclass(frozen=True)
class Window(Access):
    """Reads zeros and drops writes from `length` on, which is at least 1."""

    dtype: Any
    length: Any

    def __getitem__(self, index: Index) -> Complex:
        # Loads that no branch guards are all in flight at once.
        value = self.inner[(*index[:-1], min(index[-1], self.length - 1))]
        return value if index[-1] < self.length else self.dtype(0)

    def __setitem__(self, index: Index, value: Complex) -> None:
        if index[-1] < self.length:
            self.inner[index] = value


@dataclass(frozen=True)
class Cropped(Access):
    """Writes only the positions from `start` up to `stop`, to the beginning of the line."""

    start: Any
    stop: Any

    def __setitem__(self, index: Index, value: Complex) -> None:
        if self.start <= index[-1] < self.stop:
            self.inner[(*index[:-1], index[-1] - self.start)] = value


@dataclass(frozen=True)
class Segmented(Access):
    """Shows a line as overlapping segments, `step` apart, of which the first starts `lead` before the line does.

    Positions before the line wrap around to large ones, which a `Window` inside takes for padding. Of each segment,
    only what follows its first `overlap` elements is written.
    """

    step: Any
    lead: Any
    overlap: Any

    @property
    def strides(self) -> tuple[int, ...]:
        *batch, stride = self.inner.strides
        return (*batch, stride * int(self.step), stride)

    def unfold(self, index: Index) -> Index:
        return (*index[:-2], np.uint32(index[-2] * self.step + np.uint32(index[-1]) - self.lead))

    def __getitem__(self, index: Index) -> Complex:
        return self.inner[self.unfold(index)]

    def __setitem__(self, index: Index, value: Complex) -> None:
        if index[-1] >= self.overlap:
            self.inner[self.unfold(index)] = value


@dataclass(frozen=True)
class Weighted(Access):
    """Multiplies by an array of the same shape."""

    weights: Any

    def __getitem__(self, index: Index) -> Complex:
        return self.inner[index] * self.weights[index]

    def __setitem__(self, index: Index, value: Complex) -> None:
        self.inner[index] = value * self.weights[index]


@dataclass(frozen=True)
class Hermitian(Access):
    """Reads the whole spectrum of `n` real numbers from its first half."""

    n: Any

    def __getitem__(self, index: Index) -> Complex:
        k = index[-1]
        mirror = self.n - k
        value = self.inner[(*index[:-1], min(k, mirror))]
        imag = 0.0 if k == 0 or k == mirror else value.imag if k < mirror else -value.imag
        return type(value)(value.real, imag)


@dataclass(frozen=True)
class Paired(Access):
    """Shows each two neighbouring real numbers as the parts of one complex number."""

    @property
    def strides(self) -> tuple[int, ...]:
        *batch, stride = self.inner.strides
        return (*batch, 2 * stride)

    def __getitem__(self, index: Index) -> Complex:
        even, odd = self.inner[(*index[:-1], 2 * index[-1])], self.inner[(*index[:-1], 2 * index[-1] + 1)]
        return type(even)(even.real, odd.real)

    def __setitem__(self, index: Index, value: Complex) -> None:
        self.inner[(*index[:-1], 2 * index[-1])] = type(value)(value.real, 0.0)
        self.inner[(*index[:-1], 2 * index[-1] + 1)] = type(value)(value.imag, 0.0)


@dataclass(frozen=True)
class PairedSpectrum(Access):
    """Reads, from the first `half + 1` terms of a Hermitian line, the `half` terms whose transform is `Paired`."""

    half: Any
    fine: Any
    coarse: Any

    def __getitem__(self, index: Index) -> Complex:
        k = index[-1]
        low, high = self.inner[index], self.inner[(*index[:-1], self.half - k)]
        low = type(low)(low.real, 0.0 if k == 0 else low.imag)
        high = type(high)(high.real, 0.0 if k == 0 else -high.imag)
        root = self.fine[k % FINE_ROOTS] * self.coarse[k // FINE_ROOTS]
        return low + high + rotate((low - high) * root, 3, 4)


@dataclass(frozen=True)
class Mirrored(Access):
    """Writes term `column + row * width` of the spectrum of `n` real numbers, or its conjugate, to the first half.

    It is indexed by the column, which is at most `width // 2`, and then the row.
    """

    width: Any
    n: Any

    @property
    def strides(self) -> tuple[int, ...]:
        *batch, stride = self.inner.strides
        return (*batch, stride, stride * int(self.width))

    def __setitem__(self, index: Index, value: Complex) -> None:
        column, row = index[-2:]
        k = column + row * self.width
        mirror = self.n - k
        if k <= mirror or 0 < 2 * column < self.width:  # The two outer columns hold their own conjugates.
            imag = 0.0 if k == 0 or k == mirror else value.imag if k < mirror else -value.imag
            self.inner[(*index[:-2], min(k, mirror))] = type(value)(value.real, imag)


@dataclass(frozen=True)
class RealPart(Access):
    """Writes the real part alone."""

    def __setitem__(self, index: Index, value: Complex) -> None:
        self.inner[index] = value.real


@dataclass(frozen=True)
class Folded(Access):
    """Shows the last axis as several, with these steps along it."""

    steps: tuple[Any, ...]

    @property
    def strides(self) -> tuple[int, ...]:
        *batch, stride = self.inner.strides
        return (*batch, *(stride * int(step) for step in self.steps))

    def unfold(self, index: Index) -> Index:
        batch = len(index) - len(self.steps)
        position = sum([digit * step for digit, step in zip(index[batch:], self.steps, strict=True)])
        return (*index[:batch], position)

    def __getitem__(self, index: Index) -> Complex:
        return self.inner[self.unfold(index)]

    def __setitem__(self, index: Index, value: Complex) -> None:
        self.inner[self.unfold(index)] = value


@dataclass(frozen=True)
class Twiddled(Access):
    """Applies the twiddle factors between two passes to what it reads."""

    fine: Any
    coarse: Any

    def __getitem__(self, index: Index) -> Complex:
        k, power = index[-2:]
        return self.inner[index] * twiddle(self.fine, self.coarse, power, k)


def twiddle(fine: Any, coarse: Any, power: Any, k: Any) -> Complex:
    """Look up a factor between two passes, in the tables that `tables.twiddles` makes."""
    return fine[power % FINE_POWERS, k] * coarse[power // FINE_POWERS, k]
