"""Finds the operations that NumPy does so much faster than CPU kernels that it pays not to fuse them."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.lib.introspect import opt_func_info

from bytewarp.acceleration.arrays.buffers import Array
from bytewarp.acceleration.arrays.engine import Engine

_VECTORISED = "expm1 log10 log1p tan sinh cosh arcsin arccos arctan arctan2 arcsinh arccosh arctanh cbrt power".split()
"""NumPy has AVX-512 loops for these, where kernels call the C library for each element."""
_VECTORISED_IN_FLOAT32 = ("sin", "cos")
_MIN_MASKED_BYTES = 24 << 20
"""The array size, times the number of cores, from which kernels apply a mask faster than NumPy."""
_SPARSE = 24
_LIBM_NANOSECONDS = 9
"""The extra nanoseconds that the C library takes for each element of those, on one core."""
_NANOSECONDS_PER_BYTE = 0.2
"""The cost of storing an operand and a result that fusion would have kept in registers."""


@functools.cache
def numpy_is_faster(ufunc: np.ufunc, dtype: np.dtype[Any], cores: int) -> bool:
    name = ufunc.__name__
    if dtype not in (np.float32, np.float64) or _LIBM_NANOSECONDS / cores < _NANOSECONDS_PER_BYTE * dtype.itemsize:
        return False
    loops: Any = opt_func_info(f"^{name}$").get(name, {})
    target = loops.get(dtype.char * ufunc.nargs, {}).get("current", "baseline")
    if name in _VECTORISED_IN_FLOAT32:
        return dtype == np.float32 and not target.startswith("baseline")
    return name in _VECTORISED and ("AVX512" in target or "X86_V4" in target)


def numpy_masks_faster(engine: Engine, array: Array) -> bool:
    """NumPy copies a mask's runs at once. Kernels list their places first, and then save passes over the memory."""
    return array.nbytes * engine.device.multiprocessors < _MIN_MASKED_BYTES


def numpy_selects_faster(engine: Engine, count: int, size: int) -> bool:
    """NumPy skips a sparse mask's gaps at once, and copies the runs of a full one, if a variable is to hold them."""
    return count * _SPARSE < size or (engine.report.site.named and (size - count) * _SPARSE < size)
