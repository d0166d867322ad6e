"""NumPy's order of real numbers, as the order of unsigned integers that are computed from their bits."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

DIGIT_BITS = 8
DIGITS = 1 << DIGIT_BITS


class KeyOrder(NamedTuple):
    """The order of one dtype. Kernels move bits unchanged, so nans keep their payloads and zeros their signs."""

    bits: Any
    """The unsigned type of the same size."""
    sign: int
    """The sign bit, or 0."""
    largest: int
    """For floats, the largest magnitude that is no nan. Otherwise 0."""

    def key(self, bits: Any) -> Any:
        """Return a number's key. The zeros share one, and so do all nans, which come last."""
        sign = self.bits(self.sign)
        if not self.largest:
            return bits ^ sign
        magnitude = bits & ~sign
        key = sign - magnitude if bits >= sign else sign | magnitude
        return ~self.bits(0) if magnitude > self.largest else key

    def digit(self, bits: Any, place: int) -> Any:
        return np.uint32(self.key(bits) >> self.bits(place % self.places * DIGIT_BITS) & self.bits(DIGITS - 1))

    @property
    def places(self) -> int:
        """The number of digits in a key."""
        return int(np.dtype(self.bits).itemsize)

    @property
    def last(self) -> Any:
        """The bits of a number that no other comes after."""
        return ~self.bits(self.sign)


@functools.cache
def order_of(dtype: np.dtype[Any]) -> KeyOrder:
    bits, sign = np.dtype(f"u{dtype.itemsize}").type, 1 << 8 * dtype.itemsize - 1
    if dtype.kind in "biu":
        return KeyOrder(bits, sign if dtype.kind == "i" else 0, 0)
    infinity = np.array(np.inf).astype(dtype)
    # A type with no infinity has one nan, just above its largest number.
    return KeyOrder(bits, sign, int(infinity.view(bits)) if np.isinf(infinity) else sign - 2)
