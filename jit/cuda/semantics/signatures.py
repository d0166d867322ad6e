"""Picks the declared signature that suits a call, and converts the arguments and the result to it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from bytewarp.cuda import types
from bytewarp.cuda.semantics.numbers import cast, type_of
from bytewarp.errors import CompileError
from bytewarp.tracer.context import Context
from bytewarp.tracer.values.abstract import Abstract, Array, NumberType, Static, Tuple

_IMPOSSIBLE = float("inf")
_UNSAFE, _SAFE, _WIDER = 1e6, 1e3, 1.0


def _cost(context: Context, value: Abstract, declared: types.Type) -> float:
    """Rate a conversion. One unsafe conversion is worse than any number of safe ones."""
    value = context.plain(value)
    if isinstance(declared, types.Tuple):
        return _total(context, value.items, declared.types) if isinstance(value, Tuple) else _IMPOSSIBLE
    if isinstance(declared, types.Void):
        return 0 if isinstance(value, Static) and value.value is None else _IMPOSSIBLE
    dtype = types.as_dtype(declared if isinstance(declared, types.Number) else declared.dtype)  # type: ignore[attr-defined]
    if isinstance(value, Array):
        ndim = declared.ndim if isinstance(declared, types.Array) else int(isinstance(declared, types.CPointer))
        return 0 if (value.dtype, value.ndim) == (dtype, ndim) else _IMPOSSIBLE
    number = type_of(context.number(value))
    if number is None or not isinstance(declared, types.Number) or dtype.names or number.complex > (dtype.kind == "c"):
        return _IMPOSSIBLE
    if number.dtype == dtype:
        return 0
    return _UNSAFE if not np.can_cast(number.dtype, dtype) else _WIDER if number.dtype.kind == dtype.kind else _SAFE


def _total(context: Context, values: Sequence[Abstract], declared: Sequence[types.Type]) -> float:
    if len(values) != len(declared):
        return _IMPOSSIBLE
    return sum(_cost(context, *pair) for pair in zip(values, declared, strict=True))


def choose(
    context: Context, name: str, signatures: Sequence[types.Signature], arguments: Sequence[Abstract]
) -> types.Signature:
    """Return the signature that needs the mildest conversions."""
    best = min(signatures, key=lambda signature: _total(context, arguments, signature.args))
    if _total(context, arguments, best.args) == _IMPOSSIBLE:
        given = ", ".join(map(context.describe, arguments))
        declared = " or ".join(str(signature.args) for signature in signatures)
        raise CompileError(f"no signature of {name}() matches the arguments ({given})", f"it takes {declared}")
    return best


def converted(context: Context, value: Abstract, declared: types.Type | None) -> Abstract:
    """Return a value as its declared type."""
    if declared is None:
        return value
    if _cost(context, value, declared) == _IMPOSSIBLE:
        raise CompileError(f"the signature says {declared}, but this is {context.describe(value)}")
    value = context.plain(value)
    if isinstance(declared, types.Tuple) and isinstance(value, Tuple):
        return value.with_items(converted(context, *pair) for pair in zip(value.items, declared.types, strict=True))
    number = NumberType.of_dtype(declared.dtype) if isinstance(declared, types.Number) else None
    return value if number is None else cast(context, value, number)
