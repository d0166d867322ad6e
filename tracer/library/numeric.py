"""The number types as functions, `round` and `pow`, and the attributes of numbers."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.tracer import types
from bytewarp.tracer.context import Context
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.library.registry import METHODS, PROPERTIES, implements, member
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.reads import MISSING
from bytewarp.tracer.semantics import conversion, folding
from bytewarp.tracer.semantics.broadcasting import block_method, is_array_like, map_elements
from bytewarp.tracer.semantics.conversion import convert, from_parts, to_integer
from bytewarp.tracer.semantics.formulas import c_math, like
from bytewarp.tracer.values import abstract
from bytewarp.tracer.values.abstract import Abstract, NumberType, Scalar, Static, from_ssa, number_type
from bytewarp.tracer.values.describe import is_block_array

_NUMBERS = (int, float, complex, np.generic)


def operand(context: Context, value: Abstract, function: str, method: str = "__float__") -> tuple[Abstract, NumberType]:
    """Return an argument as a number, and its type."""
    value = context.plain(value)
    if isinstance(value, abstract.Member) and (converter := context.special(value, method)) is not None:
        value = context.call(converter)
    value = context.number(value)
    number = number_type(value)
    fallbacks = ("__float__", "__index__") if method == "__complex__" else ("__index__",)
    for name in (method, *fallbacks) if number is None else ():
        if (converter := context.special(value, name)) is not None:
            return operand(context, context.call(converter), function)
    if number is None:
        hint = "use the NumPy function, or apply it to one element at a time" * isinstance(value, abstract.Array)
        hint += "use the NumPy function, or tiles.map" * is_block_array(value, context.heap)
        title = f"{function}()" if function else "this function"
        raise CompileError(f"{title} needs a number, but this is {context.describe(value)}", hint)
    return value, number


def _folded(context: Context, function: Any, *values: Abstract) -> Abstract | None:
    known = folding.constants(context, values)
    return None if known is MISSING else folding.evaluate(context, function, *known)


@implements(int)
@Primitive
def _int(context: Context, value: Any = 0, *base: Abstract) -> Abstract:
    is_narrow = isinstance(value, Static) and type(value.value).__module__ == "ml_dtypes"
    folded = _folded(context, int, Static(float(value.value)) if is_narrow else value, *base)  # Older ones never raise.
    if folded is not None:
        return folded
    if base:
        raise CompileError("int() takes a base only with a string that is known at compile time")
    value, number = operand(context, value, "int", "__int__")
    if number.type is types.BOOL:
        return convert(context, value, abstract.WEAK_INT)
    if number == abstract.WEAK_UINT:
        return Scalar(context.scalar(value), True)
    if not number.type.is_float:
        return to_integer(context, value, "this")
    real = context.scalar(value, conversion.working_type(number.type))
    conversion.check_fit(context, real, types.I64, "a 64-bit integer")
    return Scalar(context.cast(real, types.I64), True)


@implements(float)
@Primitive
def _float(context: Context, value: Any = 0.0) -> Abstract:
    return _folded(context, float, value) or convert(context, operand(context, value, "float")[0], abstract.WEAK_FLOAT)


@implements(complex)
@Primitive
def _complex(context: Context, real: Any = 0, imag: Any = MISSING) -> Abstract:
    given = [real] if isinstance(imag, Static) and imag.value is MISSING else [real, imag]
    return _folded(context, complex, *given) or _assemble(context, given, abstract.WEAK_COMPLEX)


def _assemble(context: Context, given: list[Abstract], number: NumberType) -> Abstract:
    values = [operand(context, value, str(number), "__complex__")[0] for value in given]
    if len(values) == 1:
        return convert(context, values[0], number)
    return from_parts([context.scalar(value, number.type) for value in values], number.weak)


@Primitive
def cast(context: Context, dtype: Abstract, value: Any = 0, *imaginary: Abstract) -> Abstract:
    """Call a NumPy scalar type."""
    number = NumberType.of_dtype(context.dtype(dtype))
    if number is None or len(imaginary) > number.complex:
        raise CompileError(f"{context.dtype(dtype)} cannot be built from these arguments")
    if isinstance(value, Static) and isinstance(value.value, str):
        return folding.evaluate(context, number.dtype.type, value.value)
    if not imaginary and isinstance(value, abstract.Array) and value.ndim and value.dtype == number.dtype:
        return value if value.layout.swapped is None else map_elements(context, number.dtype.type, [value])
    if not imaginary and (is_array_like(context, value) or block_method(context, "map", [value])):
        return map_elements(context, abstract.Method((Static(cast), dtype)), [value])
    if number.type is types.BOOL:
        return from_ssa(context.truth(value))
    return _assemble(context, [value, *imaginary], number)


@Primitive
def fused(context: Context, left: Abstract, right: Abstract, addend: Abstract) -> Abstract:
    """Return `left * right + addend` rounded once, in the float type of `left`."""
    number = operand(context, left, "fma")[1]
    values = (context.scalar(value, number.type) for value in (left, right, addend))
    return from_ssa(context.compute(ops.FMA, *values), number.weak)


@implements(round)
def _round(number: Any, ndigits: Any = None) -> Any:
    if not isinstance(number, _NUMBERS):
        return number.__round__() if ndigits is None else number.__round__(ndigits)
    if is_constant(number, ndigits):
        return fold(round, number, ndigits)
    if ndigits is not None:
        ndigits = operator.index(ndigits)
    if isinstance(number, (int, np.integer)):
        return int(number) if ndigits is None else _round_integer(number, ndigits)
    if ndigits is None:
        return int(c_math("rint", number))
    scale = like(number, 10.0 ** abs(ndigits))
    scaled = number * scale if ndigits >= 0 else number / scale
    whole = c_math("rint", scaled)
    if type(number) is float:
        if not abs(scaled) < 2.0**53:
            return number
        # Python rounds the exact value, so a tie that the scaling made is no tie.
        error = fused(number, scale, -scaled) if ndigits >= 0 else fused(-scaled, scale, number)
        if abs(scaled - whole) == 0.5 and error != 0:
            whole = c_math("copysign", scaled + c_math("copysign", 0.5, error), number)
    return whole / scale if ndigits >= 0 else whole * scale


def _round_integer(number: Any, ndigits: int) -> Any:
    if ndigits >= 0:
        return +number
    unit = 10 ** int(-ndigits)
    count, rest = divmod(int(number), unit)
    return like(+number, (count + (2 * rest + count % 2 > unit)) * unit)


@Primitive
def is_constant(context: Context, *values: Abstract) -> bool:
    return folding.constants(context, values) is not MISSING


@Primitive
def fold(context: Context, function: Abstract, *values: Abstract) -> Abstract:
    """Call a host function now, on values for which `is_constant` holds."""
    return folding.evaluate(context, context.static(function, "a function"), *folding.constants(context, values))


@implements(pow)
def _pow(base: Any, exp: Any, mod: Any = None) -> Any:
    if mod is None:
        return base**exp
    if is_constant(base, exp, mod):
        return fold(pow, base, exp, mod)
    if mod == 0:
        raise ValueError("pow() 3rd argument cannot be 0")
    mod = operator.index(mod)
    size = np.uint64(abs(mod))
    rest = int(base) % int(size)
    factor = np.uint64(_inverse_modulo(rest, int(size)) if exp < 0 else rest)
    result, exponent = np.uint64(1) % size, abs(int(exp))
    while exponent:
        if exponent & 1:
            result = _multiply_modulo(result, factor, size)
        factor, exponent = _multiply_modulo(factor, factor, size), exponent >> 1
    return int(result) % mod


def _inverse_modulo(number: int, size: int) -> int:
    """Run the extended Euclidean algorithm."""
    divisor, rest, inverse, following = size, number, 0, 1
    while rest:
        quotient = divisor // rest
        divisor, rest, inverse, following = rest, divisor % rest, following, inverse - quotient * following
    if divisor != 1:
        raise ValueError("base is not invertible for the given modulus")
    return inverse % size


def _multiply_modulo(left: Any, right: Any, size: Any) -> Any:
    if size <= 1 << 32:
        return left * right % size
    total = np.uint64(0)
    while right:
        if right & 1:
            total = (total + left) % size
        left, right = (left + left) % size, right >> 1
    return total


def _count_bits(opcode: Any) -> Primitive:
    def count(context: Context, self: Abstract) -> Abstract:
        if isinstance(self, Static):
            return Static((int.bit_count if opcode is ops.POPCOUNT else int.bit_length)(int(self.value)))
        # As a NumPy integer, the least int wraps to the bits of its absolute value.
        size = context.scalar(context.operate("abs", Scalar(context.scalar(context.operate("pos", self)))))
        unsigned = types.integer(max(size.type.bits, 32), False)
        counted = context.compute(
            opcode, context.cast(context.cast(size, types.integer(size.type.bits, False)), unsigned)
        )
        result = Scalar(context.cast(counted, types.I64), True)
        return result if opcode is ops.POPCOUNT else context.operate("sub", unsigned.bits, result)

    return Primitive(count)


member(METHODS, "bit_count", int, np.integer)(_count_bits(ops.POPCOUNT))
member(METHODS, "bit_length", int, np.integer)(_count_bits(ops.LEADING_ZEROS))
member(METHODS, "is_integer", float, np.floating)(lambda self: bool(self - c_math("floor", self) == 0))
member(METHODS, "astype", np.generic)(lambda self, dtype: cast(dtype, self))
member(PROPERTIES, "dtype", np.generic)(Primitive(lambda context, self: operand(context, self, "dtype")[1].dtype))
member(PROPERTIES, "itemsize", np.generic)(lambda self: self.dtype.itemsize)
member(PROPERTIES, "shape", np.generic)(lambda self: ())
member(PROPERTIES, "ndim", np.generic)(lambda self: 0)
member(PROPERTIES, "size", np.generic)(lambda self: 1)


def _part(index: int) -> Primitive:
    def part(context: Context, self: Abstract) -> Abstract:
        number = operand(context, self, "this")[1]
        if isinstance(self, Static):
            return Static(self.value.imag if index else self.value.real)
        real = abstract.WEAK_INT if number == abstract.WEAK_BOOL else number._replace(complex=False)
        return convert(context, abstract.parts(self)[index], real)

    return Primitive(part)


member(PROPERTIES, "real", *_NUMBERS)(_part(0))
member(PROPERTIES, "imag", *_NUMBERS)(_part(1))


@member(METHODS, "conjugate", *_NUMBERS)
@member(METHODS, "conj", np.generic)
def conjugate(self: Any) -> Any:
    return like(self, self.real, -self.imag) if isinstance(self, (complex, np.complexfloating)) else self


@member(METHODS, "item", np.generic)
@Primitive
def _item(context: Context, self: Abstract) -> Abstract:
    number = operand(context, self, "item")[1]
    cls = complex if number.complex else {"bool": bool, "float": float}.get(number.type.kind, int)
    return context.call(cls, [self])


@member(METHODS, "view", np.generic)
@Primitive
def _view(context: Context, self: Abstract, dtype: Abstract) -> Abstract:
    value, target = context.scalar(self), types.from_dtype(context.dtype(dtype))
    if target is None or target.bits != value.type.bits:
        raise CompileError(f"cannot view {context.describe(self)} as {context.dtype(dtype)}", "the sizes must match")
    if isinstance(self, Static):
        return Static(self.value.view(target.dtype))
    return self if target is value.type else Scalar(context.emit(ops.BITCAST, [value], [target])[0])
