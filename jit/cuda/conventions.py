"""How Numba passes values to and from a separately compiled device function.

Arguments go as their scalars, in order. In the ABI "c" the result is returned. In the ABI "numba" the function returns
a status, and writes its result through a first parameter.
"""

from __future__ import annotations

from collections.abc import Iterator
from types import FunctionType
from typing import Any

import numpy as np

from bytewarp.cpp import Pointer
from bytewarp.cuda import types
from bytewarp.cuda.semantics import signatures
from bytewarp.cuda.semantics.numbers import pointer_to
from bytewarp.tracer.context import Context
from bytewarp.tracer.mir.ir import zero
from bytewarp.tracer.types import GENERIC
from bytewarp.tracer.values.abstract import Abstract, Array, Complex, Scalar, Static, Tuple


def scalars(kind: types.Type) -> list[types.Type]:
    """Return the real numbers and pointers as which an argument is passed."""
    if isinstance(kind, types.Array):  # Two unused owners, the size, an element's bytes, the data, shape and strides.
        owners = [types.CPointer(types.uint8)] * 2
        return [*owners, types.intp, types.intp, types.CPointer(kind.dtype), *[types.intp] * (2 * kind.ndim)]
    if isinstance(kind, types.BaseTuple):
        return [part for item in kind.types for part in scalars(item)]
    return [types.from_dtype(np.finfo(kind.dtype).dtype)] * 2 if isinstance(kind, types.Complex) else [kind]


def annotation(kind: types.Type) -> Any:
    """Return the annotation by which `bytewarp.cpp` knows a number or a pointer."""
    if isinstance(kind, types.CPointer):
        return Pointer[annotation(kind.dtype)]  # type: ignore[misc]
    if not isinstance(kind, types.Number | types.Boolean):
        raise NotImplementedError(f"bytewarp.cuda does not support {kind} in a separately compiled function")
    return kind.dtype.type


def stub(signature: types.Signature, abi: str) -> FunctionType:
    """Return an empty function whose annotations are the C++ types of a signature."""
    result = None if signature.return_type == types.void else signature.return_type
    kinds = [part for kind in signature.args for part in scalars(kind)]
    if abi == "numba":
        kinds, result = [types.CPointer(result or types.int64), *kinds], types.int32
    hints = {f"argument{place}": annotation(kind) for place, kind in enumerate(kinds)}
    function: FunctionType = eval(f"lambda {', '.join(hints)}: None")
    function.__annotations__ = {**hints, "return": result and annotation(result)}
    return function


def take_apart(context: Context, value: Abstract, kind: types.Type) -> list[Abstract]:
    """Convert an argument to its declared type, and return a value for each of its `scalars`."""
    value = signatures.converted(context, value, kind)
    if isinstance(kind, types.Array) and isinstance(value, Array):
        null, data = pointer_to(zero(GENERIC), np.dtype(np.uint8)), Array.of(value.pointer, (), (), value.layout)
        strides = [context.operate("mul", stride, value.layout.unit) for stride in value.strides]
        return [
            null,
            null,
            context.attribute(value, "size"),
            Static(value.dtype.itemsize),
            data,
            *value.shape,
            *strides,
        ]
    if isinstance(kind, types.BaseTuple):
        return [
            part for pair in zip(context.unpack(value), kind.types, strict=True) for part in take_apart(context, *pair)
        ]
    return [context.attribute(value, part) for part in ("real", "imag")] if isinstance(kind, types.Complex) else [value]


def put_together(context: Context, parts: Iterator[Scalar], kind: types.Type) -> Abstract:
    """Return the argument that the next scalars make up."""
    if isinstance(kind, types.BaseTuple):
        return Tuple([put_together(context, parts, item) for item in kind.types])
    own = [next(parts) for _ in scalars(kind)]
    if isinstance(kind, types.Array):
        data, extents = pointer_to(own[4].ssa, kind.dtype.dtype), [Scalar(it.ssa, True) for it in own[5:]]
        return Array.of(data.pointer, extents[: kind.ndim], extents[kind.ndim :], data.layout._replace(unit=1))
    if isinstance(kind, types.CPointer):
        return pointer_to(own[0].ssa, kind.dtype.dtype)
    return Complex(own) if isinstance(kind, types.Complex) else own[0]
