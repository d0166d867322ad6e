"""The element types that other libraries name, as NumPy dtypes."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

_FLOAT8 = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")

DLPACK_NAMES: dict[tuple[int, int], str] = {
    **{(0, bits): f"int{bits}" for bits in (8, 16, 32, 64)},
    **{(1, bits): f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{(2, bits): f"float{bits}" for bits in (16, 32, 64)},
    (4, 16): "bfloat16",
    **{(5, bits): f"complex{bits}" for bits in (64, 128)},
    (6, 8): "bool",
    **{(code, 8): f"float8_{name}" for code, name in enumerate(_FLOAT8, start=7)},
}
"""For DLPack's type code and width, the name that NumPy, ml_dtypes and torch share."""
DLPACK_CODES = {name: code for code, name in DLPACK_NAMES.items()}


@functools.cache
def dtype_named(name: str) -> np.dtype[Any]:
    if name == "float4_e2m1fn_x2":  # NumPy has nothing like it. Kernels know this record as a pair of 4-bit floats.
        return np.dtype([(name, np.uint8)])
    if name not in DLPACK_CODES:
        raise BufferError(f"its element type, {name}, is not supported")
    if hasattr(np, name):
        return np.dtype(name)
    import ml_dtypes

    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return dtype
