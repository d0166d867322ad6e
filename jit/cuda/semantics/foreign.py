"""Calls from a kernel to what Numba's own decorators have made: `njit`, `vectorize`, `overload`, `intrinsic`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from bytewarp.cuda.device.memory import carray, farray
from bytewarp.cuda.semantics import intrinsics, overloading
from bytewarp.cuda.semantics.numbers import cast, common_type, primitive
from bytewarp.errors import CompileError
from bytewarp.tracer.context import Context
from bytewarp.tracer.values.abstract import Abstract, Method, NumberType, Static

_BY_NAME = {
    ("numba", "prange"): range,
    ("numba", "literal_unroll"): lambda items: items,
    ("numba", "literally"): lambda value: value,
    ("numba", "carray"): carray,
    ("numba", "farray"): farray,
    ("cffi", "from_buffer"): lambda ffi, array: array,
}
"""By package and name, so that no package is imported to recognise its functions."""


def implementation(callee: Any) -> Any:
    """Return what stands for a function of Numba's, or None for any other."""
    name = str(getattr(callee, "__module__", "")).partition(".")[0], getattr(callee, "__name__", "")
    if name in _BY_NAME:
        return _BY_NAME[name]
    if type(callee).__module__.startswith("numba.") and hasattr(getattr(callee, "_dispatcher", callee), "py_func"):
        return Method((Static(_call_compiled), Static(callee)))
    if type(callee).__module__ in ("bytewarp.cuda.generalized", "bytewarp.cuda.vectorizers"):
        raise CompileError(f"a kernel cannot call {name[1]}(), which launches kernels", "call the undecorated function")
    if isinstance(callee, intrinsics.UserIntrinsic) or type(callee).__name__ == "_Intrinsic":
        return Method((Static(intrinsics.call), Static(callee)))
    return overloading.implementation(callee)


@primitive("call")
def _call_compiled(context: Context, function: Abstract, /, *arguments: Abstract, **keywords: Abstract) -> Abstract:
    compiled = context.static(function, "a function")
    if not hasattr(compiled, "py_func"):
        return _call_vectorized(context, compiled, arguments, keywords)
    if hasattr(compiled, "_can_compile") and not context.reads.fixed(compiled, "_can_compile"):
        raise CompileError(
            f"a kernel cannot call {compiled.__name__}(), which Numba has compiled for the host with a signature",
            "remove the signature, or use cuda.jit(signature, device=True)",
        )
    return context.call(context.reads.fixed(compiled, "py_func"), arguments, keywords)


def _call_vectorized(
    context: Context, ufunc: Any, arguments: Sequence[Abstract], keywords: dict[str, Abstract]
) -> Abstract:
    """Call a vectorized function, by the first of its signatures to which the arguments cast safely."""
    function = context.reads.fixed(context.reads.fixed(ufunc, "_dispatcher"), "py_func")
    if not context.reads.fixed(ufunc, "_frozen"):
        return context.call(function, arguments, keywords)
    given = [common_type(context, [value], ufunc.__name__).dtype for value in arguments]
    for loop in context.reads.contents(context.reads.fixed(ufunc, "types")):
        *inputs, output = [number for code in loop.replace("->", "") if (number := NumberType.of_dtype(np.dtype(code)))]
        if len(given) == len(inputs) and all(np.can_cast(a, b.dtype) for a, b in zip(given, inputs, strict=True)):
            converted = [cast(context, *pair) for pair in zip(arguments, inputs, strict=True)]
            return cast(context, context.call(function, converted, keywords), output)
    raise CompileError(f"no signature of {ufunc.__name__}() takes ({', '.join(map(str, given))})")
