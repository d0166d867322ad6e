"""Array elements that are no numbers, but are stored as integers: times, and text of a fixed length."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.tracer.context import Context
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.semantics import times
from bytewarp.tracer.values.abstract import Abstract, Array, Static, Struct, lift
from bytewarp.tracer.values.describe import StandIn

_CODES = {kind: np.dtype(code) for kind, code in {"m": "i8", "M": "i8", "S": "u1", "U": "u4"}.items()}


def codes_of(element: Array) -> Array:
    """Return the view of the integers that a 0-D view holds: one for a time, and a row of them for text."""
    dtype, layout = element.dtype, element.layout
    if (code := _CODES.get(dtype.kind)) is None:
        raise CompileError(f"kernels cannot read or write an element of {dtype}", "use the record's other fields")
    layout = layout._replace(dtype=code, unit=code.itemsize, alignment=math.gcd(layout.alignment, code.itemsize))
    shape = [] if dtype.kind in "mM" else [Static(dtype.itemsize // code.itemsize)]
    return Array.of(element.pointer, shape, [Static(1)] * len(shape), layout)


@Primitive
def decode(context: Context, dtype: Static, codes: Abstract) -> Abstract:
    """Return the element that `codes_of` has viewed."""
    if dtype.value.kind in "mM":
        return context.call(times.of_ticks, [context.number(codes), dtype])
    return Struct.of(_Bytes if dtype.value.kind == "S" else _Str, {"_codes": lift(tuple(context.unpack(codes)))})


@Primitive
def encode(context: Context, dtype: Static, value: Abstract) -> Any:
    """Return what to store in `codes_of` an element. Text is cut or padded to fit, as in NumPy."""
    if isinstance(value, Array) and not value.ndim:
        value = context.operate("getitem", value, ())
    if dtype.value.kind in "mM":
        return context.call(times.ticks_of, [value, dtype])
    code = _CODES[dtype.value.kind]
    length = dtype.value.itemsize // code.itemsize
    if isinstance(value, Static) and isinstance(value.value, (str, bytes)):
        try:
            return tuple(np.array([value.value], dtype.value).view(code))
        except UnicodeError as error:
            raise CompileError(f"{context.describe(value)} does not fit {dtype.value}: {error}") from None
    if not (isinstance(value, Struct) and issubclass(value.cls, dtype.value.type)):
        raise CompileError(f"a kernel cannot store {context.describe(value)} in an array of {dtype.value}")
    return (*context.unpack(value.fields["_codes"]), *[0] * length)[:length]


@Primitive
def _padded_codes(context: Context, text: Struct, other: Abstract) -> Any:
    """Return the codes of two texts as tuples of one length, or None unless both are bytes or both are str."""
    cls = bytes if issubclass(text.cls, bytes) else str
    own = context.unpack(text.fields["_codes"])
    others: list[Any]
    if isinstance(other, Struct) and issubclass(other.cls, cls):
        others = context.unpack(other.fields["_codes"])
    elif isinstance(other, Static) and isinstance(other.value, cls):
        # The element has lost its trailing NULs, so a constant that has some is greater.
        constant: Any = other.value
        others = [*(constant if cls is bytes else map(ord, constant))]
        others += [0] * (len(own) - len(others)) + [1] * (others[-1:] == [0])
    else:
        return None
    length = max(len(own), len(others))
    return tuple((*codes, *[0] * (length - len(codes))) for codes in (own, others))


class _Text(StandIn):
    """Device Python: the value of an element of text. `_codes` has an integer for each place, the last ones 0."""

    __slots__ = ()
    _codes: tuple[Any, ...]

    def __len__(self) -> int:
        length = 0
        for place, code in enumerate(self._codes, 1):
            length = place if code else length
        return length

    def _compare(self, comparison: Any, other: Any) -> Any:
        both = _padded_codes(self, other)
        return NotImplemented if both is None else bool(comparison(*both))


for _test in operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge:
    setattr(_Text, f"__{_test.__name__}__", lambda self, other, test=_test: self._compare(test, other))


class _Bytes(_Text, np.bytes_):  # type: ignore[misc]
    def __getitem__(self, index: Any) -> Any:
        length = len(self)
        if not -length <= index < length:
            raise IndexError(f"index {index} is out of range for {length} bytes")
        return int(self._codes[index + length if index < 0 else index])

    def __iter__(self) -> Any:
        for place in range(len(self)):
            yield int(self._codes[place])


class _Str(_Text, np.str_):  # type: ignore[misc]
    pass


def code_point(text: Any) -> int:
    """Device Python: `ord` of an element of text."""
    if len(text) != 1:
        raise TypeError(f"ord() takes one character, but this text has {len(text)}")
    return int(text._codes[0])
