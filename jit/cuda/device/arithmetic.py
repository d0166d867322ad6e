"""Bit counts, `fma`, `selp`, `cbrt` and the vector types."""

from __future__ import annotations

import collections
from typing import Any

from bytewarp.cuda import types
from bytewarp.cuda.semantics.numbers import FLOAT32, UINT32, cast, common_type, primitive, promote, typed
from bytewarp.errors import CompileError
from bytewarp.lowering.intrinsics.arithmetic import bits
from bytewarp.tracer.context import Context
from bytewarp.tracer.library.numeric import fused
from bytewarp.tracer.semantics.conversion import choose
from bytewarp.tracer.semantics.formulas import c_math
from bytewarp.tracer.types import integer
from bytewarp.tracer.values.abstract import Abstract, NumberType, Tuple


def _of_bits(name: str, function: Any, result_type: Any) -> Any:
    @primitive(name)
    def rule(context: Context, x: Abstract) -> Abstract:
        number = common_type(context, [x], name)
        return cast(context, context.call(function, [typed(context.number(x))]), result_type(number))

    return rule


popc = _of_bits("popc", bits.popcount, lambda number: number)
clz = _of_bits("clz", bits.leading_zeros, lambda number: number)
brev = _of_bits("brev", bits.reverse, lambda number: NumberType(integer(number.type.bits, False)))
ffs = _of_bits("ffs", lambda x: bits.trailing_zeros(x) + 1 if x else 0, lambda _: UINT32)


def _floats(context: Context, name: str, *values: Abstract) -> list[Abstract]:
    number = promote(common_type(context, values, name), FLOAT32)
    return [cast(context, value, number) for value in values]


@primitive("fma")
def fma(context: Context, a: Abstract, b: Abstract, c: Abstract) -> Abstract:
    """Return `a * b + c`, rounded once."""
    return context.call(fused, _floats(context, "fma", a, b, c))


@primitive("cbrt")
def cbrt(context: Context, a: Abstract) -> Abstract:
    return context.call(c_math, ["cbrt", *_floats(context, "cbrt", a)])


@primitive("selp")
def selp(context: Context, predicate: Abstract, a: Abstract, b: Abstract) -> Abstract:
    """Return `a if predicate else b`, without a branch."""
    number = common_type(context, [a, b], "selp")
    return choose(context, context.truth(predicate), cast(context, a, number), cast(context, b, number))


def _vector(element: str, count: int) -> Any:
    name, number = f"{element}x{count}", NumberType.of_dtype(types.NAMES[element].dtype)
    cls = collections.namedtuple(name, list("xyzw"[:count]))  # type: ignore[misc]

    @primitive(name)
    def rule(context: Context, *parts: Abstract) -> Abstract:
        items = [item for part in parts for item in (part.items if isinstance(part, Tuple) else [part])]
        if len(items) != count or number is None:
            raise CompileError(f"{name}() takes {count} numbers, but got {len(items)}")
        return Tuple([cast(context, item, number) for item in items], cls)

    return rule


_ELEMENTS = {
    **{"int8": "char", "int16": "short", "int32": "int", "int64": "long longlong"},
    **{"uint8": "uchar", "uint16": "ushort", "uint32": "uint", "uint64": "ulong ulonglong"},
    **{"float32": "float", "float64": "double"},
}
VECTORS = {
    f"{stem}{count}": (element, count)
    for element, aliases in _ELEMENTS.items()
    for stem in (f"{element}x", *aliases.split())
    for count in (1, 2, 3, 4)
}
"""The element and the length of each vector type, by Numba's name and by CUDA's."""


def vector_type(name: str) -> Any:
    """Return the constructor of a vector type, such as `float32x4`."""
    return _vector(*VECTORS[name])
