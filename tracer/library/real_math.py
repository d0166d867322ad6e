"""The `math` module. Its functions keep float32, and give nan or inf where Python raises a domain or range error."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.tracer import types
from bytewarp.tracer.context import Context
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.library.exact_math import norm, two_sum
from bytewarp.tracer.library.numeric import fused, operand
from bytewarp.tracer.library.registry import implements
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.operations import MATH_FUNCTIONS
from bytewarp.tracer.reads import MISSING
from bytewarp.tracer.semantics import folding
from bytewarp.tracer.semantics.conversion import convert
from bytewarp.tracer.semantics.formulas import c_math, like
from bytewarp.tracer.values.abstract import WEAK_FLOAT, Abstract, Array, NumberType, Static, lift

_SINGLE = NumberType(types.F32)
_MAX_PIECES = 128


@Primitive
def floats(context: Context, *values: Abstract) -> tuple[Abstract, ...]:
    """Convert to the type in which `math` works: float32 if every NumPy float among them fits that, else float."""
    numbers = [operand(context, value, "") for value in values]
    widths = [number.type.bits for _, number in numbers if number.type.is_float and not number.weak]
    target = _SINGLE if widths and max(widths) <= 32 else WEAK_FLOAT
    return tuple(convert(context, value, target) for value, _ in numbers)


def folding_first(host: Any, device: Any) -> Primitive:
    """Let the host compute a call on constants, unless it raises: then the device gives its answer."""

    def rule(context: Context, *arguments: Abstract, **keywords: Abstract) -> Abstract:
        values = MISSING if keywords else folding.constants(context, arguments)
        if values is not MISSING:
            try:
                result = host(*values)
            except (ArithmeticError, ValueError):
                pass
            except TypeError as error:
                raise CompileError(f"{host.__name__}(): {error}") from None
            else:
                return _in_precision_of(values, result)
        return context.call(device, arguments, keywords)

    return Primitive(rule)


def _in_precision_of(arguments: list[Any], result: Any) -> Abstract:
    if isinstance(result, tuple):
        return lift(tuple(_in_precision_of(arguments, item) for item in result))
    typed = [value.real for value in arguments if isinstance(value, np.generic) and value.dtype.kind not in "biu"]
    if typed and max(value.itemsize for value in typed) <= 4 and type(result) in (float, complex):
        with np.errstate(all="ignore"):
            return Static((np.float32 if type(result) is float else np.complex64)(result))
    return Static(result)


def _math(*names: str) -> Callable[[Any], Any]:
    def register(device: Any) -> Any:
        for name in names:
            if hasattr(math, name):
                device.__name__ = name
                implements(getattr(math, name))(folding_first(getattr(math, name), device))
        return device

    return register


def _from_c(name: str, function: str) -> Primitive:
    def rule(context: Context, *arguments: Abstract) -> Abstract:
        if len(arguments) != MATH_FUNCTIONS[function]:
            raise CompileError(f"math.{name}() takes {MATH_FUNCTIONS[function]} arguments, but got {len(arguments)}")
        return context.call(c_math, [function, *context.unpack(context.call(floats, arguments))])

    return Primitive(rule)


for _function in MATH_FUNCTIONS.keys() - {"floor", "ceil", "trunc", "log", "hypot", "ldexp", "pow", "nextafter"}:
    _name = {"tgamma": "gamma"}.get(_function, _function)
    _math(_name)(_from_c(_name, _function))


def _rounding(name: str) -> Any:
    def rounded(x: Any, /) -> int:
        if isinstance(x, (int, np.integer, np.bool_)):
            return int(x)
        if not isinstance(x, (float, np.generic)) and hasattr(x, f"__{name}__"):
            return int(getattr(x, f"__{name}__")())
        return int(c_math(name, floats(x)[0]))

    return rounded


for _name in ("floor", "ceil", "trunc"):
    _math(_name)(_rounding(_name))

_math("pow")(lambda x, y, /: operator.pow(*floats(x, y)))
_math("degrees")(lambda x, /: floats(x)[0] * (180 / math.pi))
_math("radians")(lambda x, /: floats(x)[0] * (math.pi / 180))
_math("isnan")(lambda x, /: bool(floats(x)[0] != floats(x)[0]))
_math("isinf")(lambda x, /: bool(abs(floats(x)[0]) == math.inf))
_math("isfinite")(lambda x, /: bool(abs(floats(x)[0]) < math.inf))
_math("signbit")(lambda x, /: bool(math.copysign(1.0, x) < 0))
_math("isnormal")(lambda x, /: bool(_limits(floats(x)[0])[0] <= abs(floats(x)[0]) < math.inf))
_math("issubnormal")(lambda x, /: bool(0 < abs(floats(x)[0]) < _limits(floats(x)[0])[0]))
_math("fma")(lambda x, y, z, /: fused(*floats(x, y, z)))
_math("dist")(lambda p, q, /: math.hypot(*[a - b for a, b in zip(p, q, strict=True)]))
_math("sumprod")(lambda p, q, /: sum(a * b for a, b in zip(p, q, strict=True)))


def _limits(x: Any) -> tuple[Any, Any]:
    info = np.finfo(type(x))
    return like(x, info.smallest_normal), like(x, info.max)


@_math("log")
def _log(x: Any, base: Any = None, /) -> Any:
    if base is None:
        return c_math("log", floats(x)[0])
    x, base = floats(x, base)
    return c_math("log", x) / c_math("log", base)


@_math("hypot")
def _hypot(*coordinates: Any) -> Any:
    values = floats(*coordinates, 0)
    total = abs(values[0])
    for value in values[1:-1]:
        total = c_math("hypot", total, value)
    return norm(total, *values[:-1]) if len(coordinates) > 2 else total


@_math("nextafter")
def _next_after(x: Any, y: Any, /, *, steps: Any = None) -> Any:
    x, y = floats(x, y)
    for _ in range(1 if steps is None else steps):
        x = c_math("nextafter", x, y)
    return x


@_math("ulp")
def _ulp(x: Any, /) -> Any:
    size = abs(floats(x)[0])
    if size == _limits(size)[1]:
        return size - c_math("nextafter", size, 0)
    return c_math("nextafter", size, math.inf) - size if size < math.inf else size


def scaled(x: Any, exponent: Any) -> Any:
    """Return `x * 2**exponent`."""
    return c_math("ldexp", x, max(-(1 << 20), min(operator.index(exponent), 1 << 20)))


def split_exponent(x: Any) -> tuple[Any, int]:
    if x == 0 or not abs(x) < math.inf:
        return x, 0
    exponent = int(c_math("logb", x)) + 1
    return c_math("ldexp", x, -exponent), exponent


def split_fraction(x: Any) -> tuple[Any, Any]:
    whole = c_math("trunc", x)
    return c_math("copysign", like(x, 0) if abs(x) == math.inf else x - whole, x), whole


_math("ldexp")(lambda x, i, /: scaled(floats(x)[0], i))
_math("frexp")(lambda x, /: split_exponent(floats(x)[0]))
_math("modf")(lambda x, /: split_fraction(floats(x)[0]))


@_math("isclose")
def is_close(a: Any, b: Any, *, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> bool:
    if rel_tol < 0 or abs_tol < 0:
        raise ValueError("tolerances must be non-negative")
    a, b = a * 1.0, b * 1.0
    gap = abs(a - b)
    return bool(a == b or (gap < math.inf and gap <= max(rel_tol * max(abs(a), abs(b)), abs_tol)))


@Primitive
def _scratch(context: Context, count: Any) -> Abstract:
    (pointer,) = context.emit(ops.LOCAL, [], [types.LOCAL], size=8 * count.value, alignment=8)
    return Array.contiguous(pointer, [count.value], types.F64.dtype)


@_math("fsum")
def _exact_sum(iterable: Any, /) -> float:
    """Keep the sum as floats that share no bits, in rising order, and round once at the end."""
    pieces, count, special = _scratch(_MAX_PIECES), 0, 0.0
    for item in iterable:
        carry, kept = float(item), 0
        if not math.isfinite(carry):
            special += carry
            continue
        for piece in pieces[:count]:
            carry, lost = two_sum(carry, float(piece))
            if lost:
                pieces[kept], kept = lost, kept + 1
        pieces[kept], count = carry, kept + 1
    total = lost = 0.0
    while count and not lost:
        count -= 1
        total, lost = two_sum(total, float(pieces[count]))
    # What was lost may be exactly half a unit; the next piece then says which way the tie goes.
    if count and (lost < 0) == (pieces[count - 1] < 0) and (total + 2 * lost) - total == 2 * lost:
        total += 2 * lost
    return special or total


def euclid(a: Any, b: Any) -> Any:
    while b:
        a, b = b, a % b
    return abs(a)


@_math("gcd")
def _gcd(*integers: Any) -> int:
    result = 0
    for value in integers:
        result = euclid(result, operator.index(value))
    return result


@_math("lcm")
def _lcm(*integers: Any) -> int:
    result = 1
    for value in integers:
        result = abs(result // max(_gcd(result, value), 1) * operator.index(value))
    return result


@_math("isqrt")
def _integer_root(n: Any, /) -> int:
    n = operator.index(n)
    if n < 0:
        raise ValueError(f"isqrt() of the negative number {n}")
    # The float's root is never too small, and at most 1 too large.
    root = int(c_math("sqrt", float(n)))
    return root - int(root * root > n)


def _counts(n: Any, k: Any) -> tuple[int, int]:
    if n < 0 or k < 0:
        raise ValueError(f"a count must not be negative, but this is {min(n, k)}")
    return operator.index(n), operator.index(k)


@_math("perm")
def _permutations(n: Any, k: Any = None, /) -> int:
    n, k = _counts(n, n if k is None else k)
    result = int(k <= n)
    for factor in range(n, n - k if result else n, -1):
        result *= factor
    return result


_math("factorial")(lambda n, /: _permutations(n))


@_math("comb")
def _combinations(n: Any, k: Any, /) -> int:
    n, k = _counts(n, k)
    result = int(k <= n)
    for step in range(1, min(k, n - k) + 1):
        shared = euclid(result, step)
        result = result // shared * ((n - step + 1) // (step // shared))
    return result
