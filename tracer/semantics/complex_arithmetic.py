"""The operators of complex numbers.

Python and NumPy use different formulas, which differ for infinities, nans and signed zeros. Each is followed here.
"""

from __future__ import annotations

import math
import sys
from typing import Any

import numpy as np

from bytewarp.tracer.context import Context
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Constant, Value
from bytewarp.tracer.semantics.conversion import convert, from_parts, to_parts
from bytewarp.tracer.semantics.formulas import c_math, like
from bytewarp.tracer.values.abstract import Abstract, NumberType, number_type

_PYTHON_FOLLOWS_C99 = sys.version_info >= (3, 14)
"""A real operand then acts on each part alone, and a product or quotient recovers its infinities."""
_MAX_WHOLE_EXPONENT = 100


def binary(context: Context, name: str, left: Abstract, right: Abstract, number: NumberType) -> Abstract:
    """Apply "add", "sub", "mul", "truediv" or "pow" in the complex type `number`."""
    follows_c99 = number.weak and _PYTHON_FOLLOWS_C99
    is_real = [follows_c99 and not getattr(number_type(side), "complex", True) for side in (left, right)]
    operands = [convert(context, side, number) for side in (left, right)]
    if name == "pow":
        return convert(context, context.call(_python_power if number.weak else _numpy_power, operands), number)
    if name == "truediv" and not is_real[1]:
        return context.call(_python_quotient if number.weak else _numpy_quotient, operands)
    if name == "mul" and follows_c99 and not any(is_real):
        return context.call(_c99_product, operands)
    a, b = (to_parts(context, side, number)[: 2 - real] for side, real in zip(operands, is_real, strict=True))
    if name in ("add", "sub"):
        parts = [context.compute(ops.ADD if name == "add" else ops.SUBTRACT, x, y) for x, y in zip(a, b, strict=False)]
        parts += a[len(b) :] + [y if name == "add" else context.compute(ops.NEGATE, y) for y in b[len(a) :]]
    elif len(a) != len(b):
        parts = [context.compute(ops.MULTIPLY if name == "mul" else ops.DIVIDE, x, y) for x in a for y in b]
    else:
        parts = _product(context, a, b)
    return from_parts(parts, number.weak)


def _product(context: Context, left: list[Value], right: list[Value]) -> list[Value]:
    compute = context.compute
    for (real, zero), (x, y) in ((left, right), (right, left)):
        # A product with zero is exact, so fusing it changes no bit, and a real factor costs only two more operations.
        if isinstance(zero, Constant) and zero.value == 0:
            terms = ((y, Constant(zero.type, -zero.value), x), (x, zero, y))
            return [compute(ops.FMA, other, factor, compute(ops.MULTIPLY, own, real)) for other, factor, own in terms]
    products = [compute(ops.MULTIPLY, x, y) for x in left for y in right]
    return [compute(ops.SUBTRACT, products[0], products[3]), compute(ops.ADD, products[1], products[2])]


def _is_infinite(z: Any) -> bool:
    return math.isinf(z.real) | math.isinf(z.imag)


def _direction(z: Any) -> tuple[Any, Any]:
    """Return the parts of an infinite number scaled down to 1 or 0, or those of another with each nan as 0."""
    if _is_infinite(z):
        real, imaginary = [c_math("copysign", like(z, math.isinf(part)), part) for part in (z.real, z.imag)]
    else:
        real, imaginary = [part if part == part else like(z, 0) for part in (z.real, z.imag)]
    return real, imaginary


def _c99_product(left: Any, right: Any) -> Any:
    """Multiply as C does: an infinite factor or term gives an infinite product, even beside a nan."""
    terms = left.real * right.real, left.imag * right.imag, left.real * right.imag, left.imag * right.real
    real, imaginary = terms[0] - terms[1], terms[2] + terms[3]
    if real != real and imaginary != imaginary:
        if _is_infinite(left) or _is_infinite(right) or any([math.isinf(term) for term in terms]):
            (a, b), (c, d) = _direction(left), _direction(right)
            real, imaginary = math.inf * (a * c - b * d), math.inf * (a * d + b * c)
    return like(left, real, imaginary)


def _smith_terms(left: Any, right: Any) -> tuple[Any, Any, Any]:
    """Return the numerators and denominator of a quotient, scaled by the divisor's larger part against overflow."""
    if right == 0:
        return left.real, left.imag, abs(right.real)
    if abs(right.real) >= abs(right.imag):
        ratio = right.imag / right.real
        return left.real + left.imag * ratio, left.imag - left.real * ratio, right.real + right.imag * ratio
    ratio = right.real / right.imag
    return left.real * ratio + left.imag, left.imag * ratio - left.real, right.real * ratio + right.imag


def _python_quotient(left: Any, right: Any) -> Any:
    real, imaginary, denominator = _smith_terms(left, right)
    real, imaginary = real / denominator, imaginary / denominator
    if _PYTHON_FOLLOWS_C99 and real != real and imaginary != imaginary and _is_infinite(left) != _is_infinite(right):
        finite, size = (right, math.inf) if _is_infinite(left) else (left, 0.0)
        if finite == finite:
            (a, b), (c, d) = _direction(left), _direction(right)
            real, imaginary = size * (a * c + b * d), size * (b * c - a * d)
    return like(left, real, imaginary)


def _numpy_quotient(left: Any, right: Any) -> Any:
    real, imaginary, denominator = _smith_terms(left, right)
    scale = 1 / denominator
    return like(left, real * scale, imaginary * scale)


def _is_whole(exponent: Any, limit: int) -> bool:
    return bool(exponent.imag == 0 and abs(exponent.real) <= limit and exponent.real == int(exponent.real))


def _whole_power(base: Any, exponent: int) -> Any:
    """Square and multiply. The loop is unrolled, so a constant exponent leaves only the products that it needs."""
    result = like(base, 1, 0)
    for bit in tuple(range(_MAX_WHOLE_EXPONENT.bit_length())):
        if abs(exponent) >> bit & 1:
            result = result * base
        base = base * base
    return like(base, 1, 0) / result if exponent < 0 else result


def _python_power(base: Any, exponent: Any) -> Any:
    if _is_whole(exponent, _MAX_WHOLE_EXPONENT):
        return _whole_power(base, int(exponent.real))
    if base == 0:
        return complex(math.nan, math.nan) if exponent.imag != 0 or exponent.real < 0 else 0j
    size, angle = abs(base), c_math("atan2", base.imag, base.real)
    length, turn = c_math("pow", size, exponent.real), angle * exponent.real
    if exponent.imag != 0:
        length /= c_math("exp", angle * exponent.imag)
        turn += exponent.imag * c_math("log", size)
    return complex(length * c_math("cos", turn), length * c_math("sin", turn))


def _numpy_power(base: Any, exponent: Any) -> Any:
    if exponent == 0:
        return like(base, 1, 0)
    if exponent == 2:
        return base * base
    if base == 0:
        return like(base, 0, 0) if exponent.real > 0 else like(base, math.nan, math.nan)
    if exponent == 1:
        return base
    if exponent == 3:
        return base * (base * base)
    if _is_whole(exponent, _MAX_WHOLE_EXPONENT - 1):
        return _whole_power(base, int(exponent.real))
    return np.exp(_c99_product(exponent, np.log(base)))
