"""NumPy's ufuncs on scalars. NumPy itself chooses the types; a table gives each one's formula."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.tracer import types
from bytewarp.tracer.context import Context
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.library import real_math
from bytewarp.tracer.library.complex_math import FORMULAS, is_complex, times_real
from bytewarp.tracer.library.numeric import cast, conjugate, operand
from bytewarp.tracer.library.registry import implements
from bytewarp.tracer.reads import MISSING
from bytewarp.tracer.semantics import folding
from bytewarp.tracer.semantics.conversion import choose, convert
from bytewarp.tracer.semantics.formulas import c_math, like
from bytewarp.tracer.values.abstract import Abstract, NumberType, Tuple
from bytewarp.tracer.values.describe import class_of


def _is_float(value: Any) -> bool:
    return not isinstance(value, (np.integer, np.bool_))


def _elementary(name: str) -> Any:
    for_complex = FORMULAS.get(name)

    def formula(x: Any, *rest: Any) -> Any:
        if for_complex is not None and is_complex(x):
            return for_complex(x)
        return c_math(name, x, *rest) if _is_float(x) else x

    return formula


def _sign(x: Any) -> Any:
    if not is_complex(x):
        return like(x, int(x > 0) - int(x < 0)) if x == x else x
    size = abs(x)
    if size != math.inf:
        return like(x, x.real / size, x.imag / size) if size != 0 else like(x, 0, 0)
    if not math.isinf(x.real):
        return like(x, 0, _sign(x.imag))
    return like(x, math.nan, math.nan) if math.isinf(x.imag) else like(x, _sign(x.real), 0)


def _least_multiple(x: Any, y: Any) -> Any:
    """A product that does not fit wraps, and may come out negative."""
    divisor = real_math.euclid(x, y)
    return abs(x // divisor) * abs(y) if divisor else divisor


def _complex_expm1(z: Any) -> Any:
    real = c_math("expm1", z.real) * c_math("cos", z.imag) - 2 * c_math("sin", z.imag / 2) ** 2
    return like(z, real, c_math("exp", z.real) * c_math("sin", z.imag))


with np.errstate(all="ignore"):
    _RECIPROCAL_OF_ZERO = complex(np.reciprocal(0j))
    """Its real part is inf or nan, depending on NumPy's release."""


def _complex_reciprocal(z: Any) -> Any:
    if z == 0:
        return like(z, _RECIPROCAL_OF_ZERO.real, _RECIPROCAL_OF_ZERO.imag)
    if abs(z.imag) <= abs(z.real):
        ratio = z.imag / z.real
        return like(z, 1 / (z.real + z.imag * ratio), -ratio / (z.real + z.imag * ratio))
    ratio = z.real / z.imag
    return like(z, ratio / (z.real * ratio + z.imag), -1 / (z.real * ratio + z.imag))


def _truncated_remainder(x: Any, y: Any) -> Any:
    if _is_float(x):
        return c_math("fmod", x, y)
    rest = x % y
    return rest - y if rest != 0 and (x < 0) != (y < 0) else rest


def _log_of_sum(x: Any, y: Any, base: str, scale: float) -> Any:
    if x == y:
        return x + math.log(2) * scale
    return np.maximum(x, y) + c_math("log1p", c_math(base, -abs(x - y))) * scale


def _ordered(low: Any, high: Any) -> Any:
    """NumPy orders complex numbers by their real parts first. One with a nan in either part has no place."""
    if is_complex(low):
        return low == low and high == high and (low.real, low.imag) <= (high.real, high.imag)
    return low <= high


def _componentwise(name: str) -> Any:
    return lambda x: like(x, c_math(name, x.real), c_math(name, x.imag)) if is_complex(x) else c_math(name, x)


_SAME_NAME = "sin cos tan sinh cosh tanh exp exp2 expm1 log log2 log10 log1p sqrt cbrt fabs floor ceil trunc"
_COMPARISONS = {
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
    "equal": "eq",
    "not_equal": "ne",
}
_OPERATORS = {
    **{"add": "add", "subtract": "sub", "multiply": "mul", "divide": "truediv", "floor_divide": "floordiv"},
    **{"remainder": "mod", "power": "pow", "float_power": "pow", "negative": "neg", "positive": "pos"},
    **{"absolute": "abs", "invert": "invert", "bitwise_and": "and_", "bitwise_or": "or_", "bitwise_xor": "xor"},
    **{"left_shift": "lshift", "right_shift": "rshift", **_COMPARISONS},
}
_FORMULAS: dict[str, Any] = {
    **{name: _elementary(name) for name in (*_SAME_NAME.split(), "hypot", "copysign")},
    **{f"arc{name}": _elementary(f"a{name}") for name in "sin cos tan sinh cosh tanh tan2".split()},
    **{name: getattr(operator, function) for name, function in _OPERATORS.items()},
    "nextafter": lambda x, y: c_math("nextafter", x, y) if x.itemsize > 2 else _next_half(x, y),
    "rint": _componentwise("rint"),
    "divmod": divmod,
    "fmod": _truncated_remainder,
    "sign": _sign,
    "conjugate": conjugate,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x if _is_float(x) else x * (abs(x) == 1),
    "maximum": lambda x, y: x if _ordered(y, x) or x != x else y,
    "minimum": lambda x, y: x if _ordered(x, y) or x != x else y,
    "fmax": lambda x, y: x if _ordered(y, x) or y != y else y,
    "fmin": lambda x, y: x if _ordered(x, y) or y != y else y,
    "heaviside": lambda x, middle: middle if x == 0 else like(x, x > 0) if x == x else x,
    "logical_and": lambda x, y: bool(x) & bool(y),
    "logical_or": lambda x, y: bool(x) | bool(y),
    "logical_xor": lambda x, y: bool(x) ^ bool(y),
    "logical_not": operator.not_,
    "isnan": lambda x: x != x,
    "isinf": FORMULAS["isinf"],
    "isfinite": FORMULAS["isfinite"],
    "signbit": lambda x: c_math("copysign", like(x, 1), x) < 0,
    "spacing": lambda x: np.nextafter(x, like(x, -math.inf if x < 0 and x.dtype != np.float16 else math.inf)) - x,
    "degrees": math.degrees,
    "rad2deg": math.degrees,
    "radians": math.radians,
    "deg2rad": math.radians,
    "logaddexp": lambda x, y: _log_of_sum(x, y, "exp", 1.0),
    "logaddexp2": lambda x, y: _log_of_sum(x, y, "exp2", 1 / math.log(2)),
    "ldexp": real_math.scaled,
    "frexp": real_math.split_exponent,
    "modf": real_math.split_fraction,
    "gcd": real_math.euclid,
    "lcm": _least_multiple,
    "bitwise_count": lambda x: x.bit_count(),
}
_FOR_COMPLEX: dict[str, Any] = {
    "exp2": lambda z: np.exp(times_real(z, math.log(2))),
    "log2": lambda z: times_real(np.log(z), 1 / math.log(2)),
    "expm1": _complex_expm1,
    "log1p": lambda z: np.log(like(z, 1 + z.real, z.imag)),
    "reciprocal": _complex_reciprocal,
}
_FOR_COMPLEX |= {"less_equal": _ordered, "less": lambda z, w: _ordered(z, w) and z != w}
_FOR_COMPLEX |= {"greater_equal": lambda z, w: _ordered(w, z), "greater": lambda z, w: _ordered(w, z) and z != w}


def _next_half(x: Any, y: Any) -> Any:
    if x != x or y != y or x == y:
        return y if x == y else x + y
    bits = np.uint16 if x.itemsize == 2 else np.uint8
    if x == 0:
        return c_math("copysign", bits(1).view(x.dtype), y)
    return (x.view(bits) + 1 if (x < y) == (x > 0) else x.view(bits) - 1).view(x.dtype)


def _number_type(dtype: np.dtype[Any]) -> NumberType:
    number = NumberType.of_dtype(dtype)
    if number is None:
        raise CompileError(f"kernels cannot use the dtype {dtype}")
    return number


def _ufunc(name: str, ufunc: np.ufunc) -> Primitive:
    def rule(context: Context, *arguments: Abstract, **keywords: Abstract) -> Abstract:
        if len(arguments) != ufunc.nin or keywords:
            raise CompileError(
                f"in a kernel, np.{name}() takes {ufunc.nin} numbers and nothing else", "assign its result"
            )
        values, numbers = zip(*(operand(context, value, f"np.{name}") for value in arguments), strict=True)
        exact = name in _COMPARISONS and not any(number.type.is_float for number in numbers)
        if name in _OPERATORS and len(numbers) == 2 and not exact:
            context.rules.operand_type(_OPERATORS[name], *numbers)  # Refuses uint64 with int64.
        # Python's own classes stand for weak operands.
        weak = [number.weak and number.type is not types.BOOL for number in numbers]
        given = [class_of(v, context.heap) if w else n.dtype for v, n, w in zip(values, numbers, weak, strict=True)]
        typed = next((number for number in numbers if not number.weak and number.type.is_float), None)
        if typed is not None and name != "ldexp":  # ml_dtypes would widen its floats when they meet a Python number.
            given = [typed.dtype if kind is int or kind is float else kind for kind in given]
        try:
            dtypes = ufunc.resolve_dtypes((*given, *[None] * ufunc.nout))
        except TypeError:
            raise CompileError(f"np.{name}() does not take {' and '.join(map(str, numbers))}") from None
        if not exact:
            values = tuple(convert(context, v, _number_type(dtype)) for v, dtype in zip(values, dtypes, strict=False))
        known = folding.constants(context, values)
        if known is not MISSING:
            return folding.evaluate(context, ufunc, *known)
        result = context.call(
            _FOR_COMPLEX.get(name, _FORMULAS[name]) if numbers[0].complex else _FORMULAS[name], values
        )
        if ufunc.nout == 1:
            return convert(context, result, _number_type(dtypes[-1]))
        pairs = zip(context.unpack(result), dtypes[ufunc.nin :], strict=True)
        return Tuple(convert(context, value, _number_type(dtype)) for value, dtype in pairs)

    return Primitive(rule)


@Primitive
def _where(context: Context, condition: Abstract, x: Abstract, y: Abstract) -> Abstract:
    (x, left), (y, right) = operand(context, x, "np.where"), operand(context, y, "np.where")
    number = context.rules.operand_type("or_", left, right)._replace(weak=False)
    return choose(context, context.truth(condition), convert(context, x, number), convert(context, y, number))


def _typed(x: Any) -> Any:
    return x if isinstance(x, np.generic) else cast(type(x), x)


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    low, high = a_min if min is None else min, a_max if max is None else max
    a = _typed(a) if low is None else np.maximum(_typed(a), low)
    return a if high is None else np.minimum(a, high)


def _round(a: Any, decimals: int = 0) -> Any:
    a = _typed(a)
    return like(a, round(a.real, decimals), round(a.imag, decimals)) if is_complex(a) else round(a, decimals)


def _is_close(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    near = (abs(a * 1.0 - b) <= atol + rtol * abs(b)) & np.isfinite(b)
    return near | (a == b) | (equal_nan & np.isnan(a) & np.isnan(b))


_FUNCTIONS = {
    "where": _where,
    "clip": _clip,
    "round": _round,
    "around": _round,
    "isclose": _is_close,
    "real": lambda value: value.real,
    "imag": lambda value: value.imag,
    "angle": lambda z: np.arctan2(z.imag, z.real),
    "sinc": lambda x: np.sin(np.pi * x) / (np.pi * x) if x != 0 else np.cos(x * 1.0),
}

for _name, _function in _FUNCTIONS.items():
    implements(getattr(np, _name, None))(_function)
for _name in _FORMULAS:
    if hasattr(np, _name):
        implements(getattr(np, _name))(_ufunc(_name, getattr(np, _name)))
