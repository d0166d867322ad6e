"""NumPy's ufuncs. NumPy itself chooses the types, a table gives each formula, and arrays apply it by element."""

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
from bytewarp.tracer.library.registry import FUNCTIONS, METHODS, composite, implements, member
from bytewarp.tracer.reads import MISSING
from bytewarp.tracer.semantics import assignment, folding
from bytewarp.tracer.semantics.array_operators import UFUNCS, require_same_kind
from bytewarp.tracer.semantics.array_values import to_array
from bytewarp.tracer.semantics.broadcasting import elementwise, is_array_like, map_elements
from bytewarp.tracer.semantics.comparison import REFLECTED
from bytewarp.tracer.semantics.conversion import choose, convert
from bytewarp.tracer.semantics.elements import element_type
from bytewarp.tracer.semantics.formulas import c_math, like
from bytewarp.tracer.semantics.gathers import nonzero
from bytewarp.tracer.semantics.slicing import is_none
from bytewarp.tracer.values.abstract import (
    NONE,
    Abstract,
    Array,
    NumberType,
    Partial,
    Static,
    Tuple,
    lift,
)
from bytewarp.tracer.values.block_array import BlockArray
from bytewarp.tracer.values.describe import class_of

_CASTINGS = "same_kind", "unsafe"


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


def _spacing(x: Any) -> Any:
    if x.dtype == np.float16:  # NumPy steps towards +inf in this type alone.
        return np.nextafter(x, like(x, math.inf)) - x if np.isfinite(x) else like(x, math.nan)
    return np.nextafter(x, like(x, -math.inf if x < 0 else math.inf)) - x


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
        return np.maximum(x, y) + math.log(2) * scale  # Each gets half of a gradient.
    return np.maximum(x, y) + c_math("log1p", c_math(base, -abs(x - y))) * scale


def _ordered(low: Any, high: Any) -> Any:
    """NumPy orders complex numbers by their real parts first. One with a nan in either part has no place."""
    if is_complex(low):
        return low == low and high == high and (low.real, low.imag) <= (high.real, high.imag)
    return low <= high


def _extremum(for_floats: str, first_wins: Any) -> Any:
    def formula(x: Any, y: Any) -> Any:
        if _is_float(x) and not is_complex(x):
            return c_math(for_floats, x, y)
        return x if first_wins(x, y) else y

    return formula


def _componentwise(name: str) -> Any:
    return lambda x: like(x, c_math(name, x.real), c_math(name, x.imag)) if is_complex(x) else c_math(name, x)


_SAME_NAME = "sin cos tan sinh cosh tanh exp exp2 expm1 log log2 log10 log1p sqrt cbrt fabs floor ceil trunc"
_OPERATORS = {ufunc.__name__: name for name, ufunc in UFUNCS.items() if name not in ("matmul", "divmod")}
_OPERATORS["float_power"] = "pow"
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
    "maximum": _extremum("fmaximum", lambda x, y: _ordered(y, x) or x != x),
    "minimum": _extremum("fminimum", lambda x, y: _ordered(x, y) or x != x),
    "fmax": _extremum("fmax", lambda x, y: _ordered(y, x) or y != y),
    "fmin": _extremum("fmin", lambda x, y: _ordered(x, y) or y != y),
    "heaviside": lambda x, middle: middle if x == 0 else like(x, x > 0) if x == x else x,
    "logical_and": lambda x, y: bool(x) & bool(y),
    "logical_or": lambda x, y: bool(x) | bool(y),
    "logical_xor": lambda x, y: bool(x) ^ bool(y),
    "logical_not": operator.not_,
    "isnan": lambda x: x != x,
    "isinf": FORMULAS["isinf"],
    "isfinite": FORMULAS["isfinite"],
    "signbit": lambda x: c_math("copysign", like(x, 1), x) < 0,
    "spacing": _spacing,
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


def ufunc_rule(ufunc: np.ufunc, formula: Any) -> Primitive:
    """Return what stands for a ufunc in kernels, given device Python that computes it on its loop's types."""
    name, on_numbers = ufunc.__name__, _on_numbers(ufunc, formula)

    def rule(context: Context, *arguments: Abstract, **keywords: Abstract) -> Abstract:
        inputs, outputs = arguments[: ufunc.nin], list(arguments[ufunc.nin :])
        if not keywords and not outputs and len(inputs) == ufunc.nin:
            if not any(is_array_like(context, value) for value in inputs):
                return on_numbers.apply(context, inputs, {})
        out, dtype, where = (keywords.pop(keyword, NONE) for keyword in ("out", "dtype", "where"))
        casting = context.static(keywords.pop("casting", Static("same_kind")), "`casting`")
        outputs += [] if is_none(out) else out.items if isinstance(out, Tuple) else [out]
        if len(inputs) < ufunc.nin or len(outputs) not in (0, ufunc.nout) or keywords or casting not in _CASTINGS:
            options = '`out`, `where`, `dtype`, and a `casting` of "same_kind" or "unsafe"'
            raise CompileError(f"in a kernel, np.{name}() takes {ufunc.nin} operands, {options}")
        function = lift(on_numbers) if is_none(dtype) else Partial((Static(_in_dtype), lift(on_numbers), dtype), ())
        picks = [Partial((Static(_one_result), function, Static(place)), ()) for place in range(ufunc.nout)]
        results = [map_elements(context, each, inputs) for each in (picks if ufunc.nout > 1 else [function])]
        for place, output in enumerate(outputs):
            if not is_none(output):
                out, result = context.array(output, "`out`"), results[place]
                result = context.call(cast, [out.dtype, result]) if casting == "unsafe" else result
                results[place] = _write_out(context, out, result, where)
        return Tuple(results) if ufunc.nout > 1 else results[0]

    return Primitive(rule)


def _in_dtype(function: Any, dtype: Any, *numbers: Any) -> Any:
    return function(*[cast(dtype, number) for number in numbers])


def _one_result(function: Any, place: int, *numbers: Any) -> Any:
    return function(*numbers)[place]


def _write_out(context: Context, out: Array, result: Abstract, where: Abstract) -> Array:
    array = to_array(context, result)
    require_same_kind(context, element_type(array), out, "this function")
    if is_none(where):
        assignment.assign(context, out, array)
    else:
        assignment.assign(context, out, map_elements(context, _where, [where, array, out]))
    return out


def _on_numbers(ufunc: np.ufunc, formula: Any) -> Primitive:
    name = ufunc.__name__

    def rule(context: Context, *arguments: Abstract) -> Abstract:
        values, numbers = zip(*(operand(context, value, f"np.{name}") for value in arguments), strict=True)
        exact = _OPERATORS.get(name) in REFLECTED and not any(number.type.is_float for number in numbers)
        if name in _OPERATORS and len(numbers) == 2 and not exact:
            context.rules.operand_type(_OPERATORS[name], *numbers)  # Refuses uint64 with int64.
        # Python's own classes stand for weak operands.
        weak = [number.weak and number.type is not types.BOOL for number in numbers]
        given = [class_of(v, context.heap) if w else n.dtype for v, n, w in zip(values, numbers, weak, strict=True)]
        typed = next((number for number in numbers if not number.weak and number.type.is_float), None)
        # ml_dtypes would widen its floats when they meet a Python number.
        if typed is not None and typed.type.bits < 32 and name != "ldexp":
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
        result = context.call(_FOR_COMPLEX.get(name, formula) if numbers[0].complex else formula, values)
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


def _clip(a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, *, min: Any = None, max: Any = None) -> Any:
    low, high = a_min if min is None else min, a_max if max is None else max
    a = elementwise(_typed, a)
    if a.dtype.kind in "iu":
        # A Python int beyond the dtype's range is no bound at all.
        limits = np.iinfo(a.dtype)
        low = limits.min if type(low) is int and low < limits.min else low
        high = limits.max if type(high) is int and high > limits.max else high
    a = a if low is None else np.maximum(a, low)
    return np.positive(a, out=out) if high is None else np.minimum(a, high, out=out)


def _round(a: Any, decimals: int = 0) -> Any:
    a = _typed(a)
    if isinstance(a, np.bool_):
        return np.rint(a)
    return like(a, round(a.real, decimals), round(a.imag, decimals)) if is_complex(a) else round(a, decimals)


def _is_close(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    near = (abs(a * 1.0 - b) <= atol + rtol * abs(b)) & np.isfinite(b)
    return near | (a == b) | (equal_nan & np.isnan(a) & np.isnan(b))


def _on_arrays(function: Any) -> Primitive:
    """Extend a function of numbers, with options as keywords, to arrays."""

    def rule(context: Context, *arguments: Abstract, **options: Abstract) -> Abstract:
        bound = Partial((lift(function), *options.values()), tuple(options)) if options else function
        return map_elements(context, bound, arguments)

    return Primitive(rule)


def _round_all(a: Any, decimals: int = 0, out: Any = None) -> Any:
    result = _rounded(a, decimals=decimals)
    return result if out is None else np.positive(result, out=out)


def _angle(z: Any, deg: bool = False) -> Any:
    radians = elementwise(lambda item: np.arctan2(item.imag if is_complex(item) else 0, item.real), z)
    return radians * (180 / math.pi) if deg else radians


def _nan_to_num(x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    result = elementwise(lambda item: _nan_to_number(item, nan=nan, posinf=posinf, neginf=neginf), x)
    if copy or not isinstance(x, (np.ndarray, BlockArray)):
        return result
    x[...] = result
    return x


def _nan_to_number(x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    x = _typed(x)
    if is_complex(x):
        return like(x, *[_nan_to_number(part, nan=nan, posinf=posinf, neginf=neginf) for part in (x.real, x.imag)])
    if not _is_float(x) or np.isfinite(x):
        return x
    if x != x:
        return like(x, nan)
    if x > 0:
        return like(x, np.finfo(x.dtype).max if posinf is None else posinf)
    return like(x, np.finfo(x.dtype).min if neginf is None else neginf)


_select, _rounded = _on_arrays(_where), _on_arrays(_round)
_FUNCTIONS = {
    "where": Primitive(lambda context, *given: context.call(_select if given[1:] else nonzero, given)),
    "clip": _clip,
    "round": _round_all,
    "around": _round_all,
    "fix": lambda x, out=None: np.trunc(x, out=out),
    "isposinf": lambda x: np.isinf(x) & ~np.signbit(x),
    "isneginf": lambda x: np.isinf(x) & np.signbit(x),
    "isclose": _on_arrays(_is_close),
    "nan_to_num": _nan_to_num,
    "real": lambda value: value.real,
    "imag": lambda value: value.imag,
    "angle": _angle,
    "sinc": _on_arrays(lambda x: np.sin(np.pi * x) / (np.pi * x) if x != 0 else np.cos(x * 1.0)),
}

for _name, _function in _FUNCTIONS.items():
    composite(getattr(np, _name, None))(_function)
for _name, _formula in _FORMULAS.items():
    if hasattr(np, _name):
        implements(getattr(np, _name))(ufunc_rule(getattr(np, _name), _formula))
for _name in ("clip", "round"):
    member(METHODS, _name, np.ndarray, np.generic)(FUNCTIONS[id(getattr(np, _name))])
for _name in ("conj", "conjugate"):
    member(METHODS, _name, np.ndarray)(lambda self: np.conjugate(self) if self.dtype.kind == "c" else self)
