"""Device functions for complex products, whose loops over arrays round otherwise than NumPy's scalars do."""

from __future__ import annotations

from typing import Any

import numpy as np

from bytewarp.tracer.context import Context
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.semantics.conversion import from_parts, to_parts
from bytewarp.tracer.values.abstract import Abstract, number_type


@Primitive
def fused_product(context: Context, left: Abstract, right: Abstract) -> Abstract:
    """Multiply as NumPy's vector loops do, which round only the products of the left factor's imaginary part."""
    number, compute = number_type(left), context.compute
    assert number is not None
    (a, b), (c, d) = (to_parts(context, side, number) for side in (left, right))
    real = compute(ops.FMA, a, c, compute(ops.NEGATE, compute(ops.MULTIPLY, b, d)))
    return from_parts([real, compute(ops.FMA, a, d, compute(ops.MULTIPLY, b, c))], False)


def fused_square(z: Any) -> Any:
    return fused_product(z, z)


def _numpy_fuses(dtype: np.dtype[Any]) -> bool:
    """Say whether NumPy's product is fused on this machine. If so, this square's real part is a rounding error."""
    z = np.full(64, 0.1 + 0.1j, dtype)
    return bool((z * z.copy()).real[0])


COMPLEX_LOOPS: dict[tuple[Any, Any], Any] = {}
for _dtype in map(np.dtype, "FD"):
    if _numpy_fuses(_dtype):
        COMPLEX_LOOPS |= {(np.multiply, _dtype): fused_product, (np.square, _dtype): fused_square}
