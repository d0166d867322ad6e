"""What gradient rules do to arrays, where torch and JAX spell it differently."""

import sys
from collections.abc import Sequence
from typing import Any

from bytewarp.kernels.arrays import with_extent


def _is_tensor(array: Any) -> bool:
    return hasattr(array, "resolve_conj")


def _namespace(array: Any) -> Any:
    return sys.modules["torch" if _is_tensor(array) else "jax.numpy"]


def conjugate(array: Any) -> Any:
    """torch's own `conj` only sets a flag, which kernels cannot read."""
    return array.conj().resolve_conj() if _is_tensor(array) else array.conj()


def astype(array: Any, dtype: Any) -> Any:
    return array.to(dtype) if _is_tensor(array) else array.astype(dtype)


def flip(array: Any, axes: Sequence[int]) -> Any:
    return _namespace(array).flip(array, axes)


def part(array: Any, axis: int, start: int, stop: int | None) -> Any:
    return array[(slice(None),) * axis + (slice(start, stop),)]


def concatenate(arrays: Sequence[Any], axis: int) -> Any:
    return _namespace(arrays[0]).concatenate(arrays, axis)


def padded(array: Any, axis: int, start: int, extent: int) -> Any:
    """Return zeros of this extent along an axis, with the array at `start`."""
    zeros = array.new_zeros if _is_tensor(array) else _namespace(array).zeros
    gaps = start, extent - start - array.shape[axis]
    before, after = (zeros(with_extent(array.shape, axis, gap), dtype=array.dtype) for gap in gaps)
    return concatenate([before, array, after], axis)
