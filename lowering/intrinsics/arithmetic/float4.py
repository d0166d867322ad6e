"""Pairs of 4-bit floats, as torch's `float4_e2m1fn_x2` holds them."""

from __future__ import annotations

from typing import Any

import numpy as np

from bytewarp.tracer.torch_names import FLOAT4_PAIR

_FIELD = "".join(FLOAT4_PAIR.names or ())


def unpack_float4(pair: Any) -> tuple[np.float32, np.float32]:
    """Return the two e2m1 numbers in an element of `torch.float4_e2m1fn_x2` or `uint8`, low bits first, as float32."""
    byte = np.uint32(pair if pair.dtype == np.uint8 else pair[_FIELD])
    return _widen(byte & 15), _widen(byte >> 4)


def _widen(bits: Any) -> Any:
    """Put the bits where a float16 has its sign and the ends of its exponent and fraction, and correct the bias."""
    return np.float32(np.uint16((bits & 8) << 12 | (bits & 7) << 9).view(np.float16)) * 2.0**14
