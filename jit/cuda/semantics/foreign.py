"""Calls from a kernel to what Numba's own decorators have made: `njit`, `vectorize` and `extending.overload`."""

from __future__ import annotations

import sys
from types import FunctionType
from typing import Any

from bytewarp.cuda.semantics.numbers import primitive, type_of
from bytewarp.errors import CompileError
from bytewarp.tracer.context import Context
from bytewarp.tracer.values.abstract import Abstract, Array, Method, Static, Tuple

_BY_NAME = {
    ("numba", "prange"): range,
    ("numba", "literal_unroll"): lambda items: items,
    ("numba", "literally"): lambda value: value,
    ("cffi", "from_buffer"): lambda ffi, array: array,
}
"""By package and name, so that no package is imported to recognise its functions."""
_TARGETS = ("cuda", "gpu", "generic", "cpu")


def implementation(callee: Any) -> Any:
    """Return what stands for a function of Numba's, or None for any other."""
    name = str(getattr(callee, "__module__", "")).partition(".")[0], getattr(callee, "__name__", "")
    if name in _BY_NAME:
        return _BY_NAME[name]
    if type(callee).__module__.startswith("numba.") and hasattr(getattr(callee, "_dispatcher", callee), "py_func"):
        return Method((Static(_call_compiled), Static(callee)))
    if isinstance(callee, FunctionType) and _overloads(callee):
        return Method((Static(_call_overloaded), Static(callee)))
    return None


@primitive("call")
def _call_compiled(context: Context, function: Abstract, /, *arguments: Abstract, **keywords: Abstract) -> Abstract:
    compiled = context.static(function, "a function")
    if not hasattr(compiled, "py_func"):
        compiled = context.reads.fixed(compiled, "_dispatcher")
    return context.call(context.reads.fixed(compiled, "py_func"), arguments, keywords)


def _overloads(function: Any) -> list[Any]:
    """Return the templates that a user has registered for a function, the most specific target first."""
    registry = getattr(sys.modules.get("numba.core.typing.templates"), "builtin_registry", None)
    templates = [
        template
        for value, kind in getattr(registry, "globals", ())
        if value is function
        for template in getattr(kind, "templates", ())
        # Those of `register_jitable` are Numba's, and stand for the function itself.
        if hasattr(template, "_overload_func") and not template._overload_func.__module__.startswith("numba.")
    ]
    return [it for target in _TARGETS for it in templates if it.metadata.get("target", "generic") == target]


@primitive("overload")
def _call_overloaded(context: Context, function: Abstract, /, *arguments: Abstract, **keywords: Abstract) -> Abstract:
    stub = context.static(function, "a function")
    kinds = [_numba_type(context, value) for value in arguments]
    named = {name: _numba_type(context, value) for name, value in keywords.items()}
    for template in _overloads(stub):
        if (chosen := template._overload_func(*kinds, **named)) is not None:
            return context.call(chosen, arguments, keywords)
    raise CompileError(f"no overload of {stub.__name__}() takes ({', '.join(map(str, kinds))})")


def _numba_type(context: Context, value: Abstract) -> Any:
    numba, value = sys.modules["numba"], context.plain(value)
    if (number := type_of(value)) is not None:
        return numba.from_dtype(number.dtype)
    if isinstance(value, Array):
        element = numba.from_dtype(value.dtype)
        return element if value.layout.record else numba.types.Array(element, value.ndim, "A")
    if isinstance(value, Tuple):
        return numba.types.BaseTuple.from_types([_numba_type(context, item) for item in value.items], value.tag)
    return numba.typeof(context.static(value, "this argument of an overloaded function"))
