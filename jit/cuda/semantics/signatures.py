"""Picks the declared signature that suits a call, and converts the arguments and the result to it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from bytewarp.cuda import types
from bytewarp.cuda.errors import both
from bytewarp.cuda.semantics.numbers import UINT64, cast, pointer_to, type_of
from bytewarp.errors import CompileError
from bytewarp.tracer.context import Context
from bytewarp.tracer.types import GLOBAL
from bytewarp.tracer.values.abstract import Abstract, Array, NumberType, Static, Tuple

_Mismatch = both(CompileError, TypeError)
_IMPOSSIBLE = float("inf")
_UNSAFE, _SAFE, _WIDER = 1e6, 1e3, 1.0


def _cost(context: Context, value: Abstract, declared: types.Type) -> float:
    """Rate a conversion. One unsafe conversion is worse than any number of safe ones."""
    value = context.plain(value)
    if isinstance(declared, types.BaseTuple):
        return _total(context, value.items, declared.types) if isinstance(value, Tuple) else _IMPOSSIBLE
    if isinstance(declared, types.NoneType):
        return 0 if isinstance(value, Static) and value.value is None else _IMPOSSIBLE
    if isinstance(declared, types.NumberClass):
        is_same = isinstance(value, Static) and types.typeof(value.value) == declared
        return 0 if is_same else _IMPOSSIBLE
    dtype = types.as_dtype(declared if isinstance(declared, types.Element) else declared.dtype)  # type: ignore[attr-defined]
    if isinstance(value, Array):
        ndim = declared.ndim if isinstance(declared, types.Array) else int(isinstance(declared, types.CPointer))
        return 0 if (value.dtype, value.ndim) == (dtype, ndim) else _IMPOSSIBLE
    number = type_of(context.number(value))
    if number is not None and number.type.is_integer and isinstance(declared, types.CPointer):
        return _UNSAFE
    if number is None or not isinstance(declared, types.Element) or dtype.names or number.complex > (dtype.kind == "c"):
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
        cause = f"No matching definition: no signature of {name}() matches the arguments ({given})"
        raise _Mismatch(cause, f"it takes {declared}")
    return best


def converted(context: Context, value: Abstract, declared: types.Type | None) -> Abstract:
    """Return a value as its declared type."""
    if declared is None:
        return value
    if _cost(context, value, declared) == _IMPOSSIBLE:
        wanted = (
            "this function must have void return type" if declared == types.void else f"the signature says {declared}"
        )
        raise _Mismatch(f"{wanted}, but the result is {context.describe(value)}")
    value = context.plain(value)
    if isinstance(declared, types.BaseTuple) and isinstance(value, Tuple):
        return value.with_items(converted(context, *pair) for pair in zip(value.items, declared.types, strict=True))
    if isinstance(declared, types.CPointer) and not isinstance(value, Array):
        return pointer_to(context.cast(context.scalar(cast(context, value, UINT64)), GLOBAL), declared.dtype.dtype)
    number = NumberType.of_dtype(declared.dtype) if isinstance(declared, types.Element) else None
    return value if number is None else cast(context, value, number)
