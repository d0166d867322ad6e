"""Conversions that NumPy has no spelling for."""

from __future__ import annotations

from bytewarp.errors import CompileError
from bytewarp.tracer import types
from bytewarp.tracer.context import Context
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Constant
from bytewarp.tracer.types import BOOL, F32, F64
from bytewarp.tracer.values.abstract import Abstract, from_ssa, number_type


@Primitive
def saturating_cast(context: Context, value: Abstract, dtype: Abstract) -> Abstract:
    """Convert a real number as `astype` does, but give the dtype's least or greatest finite value for one beyond it.

    A NaN stays a NaN, or becomes the integer 0. For fp8, this is the hardware's own conversion.
    """
    import ml_dtypes  # Slow to import.

    target, source = types.from_dtype(context.dtype(dtype)), number_type(context.number(value))
    if target is None or target is BOOL:
        raise CompileError(f"saturating_cast gives an integer or a float, not {context.dtype(dtype)}")
    if source is None or source.complex:
        raise CompileError(f"saturating_cast takes a real number, not {context.describe(value)}")
    number = context.scalar(value, source.type)
    low: float
    high: float
    if target.is_float:
        number = context.cast(number, F64 if F64 in (source.type, target) else F32)
        high = float(ml_dtypes.finfo(target.dtype).max)
        low = -high
    elif source.type.is_integer:
        low, high = max(source.type.minimum, target.minimum), min(source.type.maximum, target.maximum)
    else:
        return from_ssa(context.cast(number, target))  # The MIR's `convert` saturates.
    number = context.compute(ops.MAXIMUM, number, Constant(number.type, low))
    number = context.compute(ops.MINIMUM, number, Constant(number.type, high))
    return from_ssa(context.cast(number, target))
