"""The built-in and `math` functions whose types or values in Numba differ from Python's."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from bytewarp.cuda import types as numba_types
from bytewarp.cuda.semantics.numbers import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    cast,
    common_type,
    dtype_of,
    primitive,
    type_of,
    typed,
)
from bytewarp.errors import CompileError
from bytewarp.lowering.intrinsics.arithmetic import fast
from bytewarp.tracer import library, types
from bytewarp.tracer.context import Context
from bytewarp.tracer.library.compile_time import unroll
from bytewarp.tracer.mir.operations import MATH_FUNCTIONS
from bytewarp.tracer.semantics.conversion import convert
from bytewarp.tracer.semantics.formulas import c_math
from bytewarp.tracer.values.abstract import Abstract, Array, Method, NumberType, Static, Tuple

APPROXIMATE: dict[str, Any] = {
    **{name: getattr(fast, name) for name in "exp exp2 log log2 pow sin cos tanh sqrt".split()},
    "log10": lambda x: fast.log2(x) * math.log10(2),
    "tan": lambda x: fast.divide(fast.sin(x), fast.cos(x)),
}
"""What `fastmath` makes of float32 functions."""

_EXACT_DIGITS = 22.0
"""The greatest power of ten that a float64 holds exactly."""
_FUNCTIONS: dict[Any, Any] = {}


def _replaces(function: Any) -> Callable[[Callable[..., Any]], Any]:
    return lambda rule: _FUNCTIONS.setdefault(function, primitive(function.__name__)(rule))


def _as_python(context: Context, function: Any, *arguments: Abstract) -> Abstract:
    return context.call(library.implementation(function), arguments)


def _number(context: Context, value: Abstract) -> NumberType | None:
    return type_of(context.number(value))


@_replaces(int)
def _int(context: Context, value: Any = 0) -> Abstract:
    number = _number(context, value)
    if number is None or isinstance(value, Static):
        return _as_python(context, int, value)
    return context.number(value) if number.type.is_integer else cast(context, value, INT64)


@_replaces(float)
def _float(context: Context, value: Any = 0.0) -> Abstract:
    number = _number(context, value)
    keeps = number is not None and number.type.is_float and not number.complex
    return context.number(value) if keeps else _as_python(context, float, value)


@_replaces(complex)
def _complex(context: Context, *parts: Abstract) -> Abstract:
    single = parts and all((_number(context, part) or FLOAT64).type is types.F32 for part in parts)
    return _as_python(context, np.complex64 if single else complex, *parts)


def _round_to_digits(x: Any, ndigits: Any) -> Any:
    """Scale, round to a whole number and scale back, in float64 whatever the argument's type."""
    digits = float(operator.index(ndigits))
    if digits < 0:
        unit = c_math("pow", 10.0, min(-digits, 308.0))
        return c_math("rint", x / unit) * unit if digits >= -308 else c_math("copysign", 0.0, x) if x - x == 0 else x
    # The scale has two factors, so that it stays finite for subnormal numbers.
    large, small = (
        c_math("pow", 10.0, max(digits - _EXACT_DIGITS, 0.0)),
        c_math("pow", 10.0, min(digits, _EXACT_DIGITS)),
    )
    scaled = x * large * small
    return c_math("rint", scaled) / small / large if abs(scaled) < 2.0**53 else x


@_replaces(round)
def _round(context: Context, value: Abstract, ndigits: Any = None) -> Abstract:
    number = common_type(context, [value], "round")
    if not (isinstance(ndigits, Static) and ndigits.value is None):
        rounded = context.call(_round_to_digits, [cast(context, value, FLOAT64), ndigits])
        return cast(context, rounded, number if number.type.is_float else FLOAT64)
    if number.type.is_float and not isinstance(value, Static):
        return cast(context, context.call(c_math, ["rint", context.number(value)]), INT64)
    return _as_python(context, round, value)


@_replaces(range)
def _range(context: Context, *bounds: Abstract) -> Abstract:
    """Numba's `range` truncates floats, so `range(math.ceil(n / 32))` works although `ceil` gives a float."""
    whole = [cast(context, bound, INT64) if _number(context, bound) else bound for bound in bounds]
    return _as_python(context, range, *whole)


def _as_classes(context: Context, classes: Abstract) -> Abstract:
    if isinstance(classes, Tuple):
        return Tuple([_as_classes(context, item) for item in classes.items])
    is_type = isinstance(classes, Static) and numba_types.is_type(classes.value)
    return Static(dtype_of(context, classes).type) if is_type else classes


@_replaces(isinstance)
def _isinstance(context: Context, value: Abstract, classes: Abstract) -> Abstract:
    """An int64 is an `int` however it was computed, and likewise a bool. A type object stands for NumPy's class."""
    number, classes = type_of(value), _as_classes(context, classes)
    if number in (BOOL, INT64):
        python = _as_python(context, isinstance, convert(context, value, number._replace(weak=True)), classes)
        return context.operate("or_", python, _as_python(context, isinstance, typed(value), classes))
    return _as_python(context, isinstance, typed(value), classes)


def _extreme(function: Any) -> None:
    @_replaces(function)
    def rule(context: Context, *values: Abstract) -> Abstract:
        items = values[0].items if len(values) == 1 and isinstance(values[0], Tuple) else values
        if len(items) < 2 or not all(_number(context, item) for item in items):
            return _as_python(context, function, *values)
        number = common_type(context, items, function.__name__)
        converted = [cast(context, item, number) for item in items]
        if not number.type.is_float or number.complex:
            return _as_python(context, function, *converted)
        # The hardware's minimum and maximum, in which a NaN loses.
        return functools.reduce(lambda a, b: context.call(c_math, [f"f{function.__name__}", a, b]), converted)


_extreme(min)
_extreme(max)


@functools.cache
def _math(function: Any, fastmath: bool) -> Any:
    name = function.__name__

    @primitive(name)
    def rule(context: Context, *arguments: Abstract) -> Abstract:
        if not arguments:
            raise CompileError(f"math.{name}() needs an argument")
        number = common_type(context, arguments, name)
        if name == "pow" and (_number(context, arguments[0]), _number(context, arguments[-1])) == (FLOAT32, INT32):
            return context.operate("pow", *arguments)
        if number.complex:
            raise CompileError(f"math.{name}() needs a real number", "use cmath")
        number = number if number.type.is_float else FLOAT64
        values = [cast(context, value, number) for value in arguments]
        if fastmath and number == FLOAT32 and name in APPROXIMATE:
            return context.call(APPROXIMATE[name], values)
        if name in ("floor", "ceil", "trunc"):
            return context.call(c_math, [name, *values])
        return cast(context, _as_python(context, function, *values), number)

    return rule


_MATH = {getattr(math, name) for name in (*MATH_FUNCTIONS, "gamma") if hasattr(math, name) and name != "ldexp"}


@primitive("cast")
def _cast(context: Context, type: Abstract, value: Any = 0, *imaginary: Abstract) -> Abstract:
    number = NumberType.of_dtype(dtype := dtype_of(context, type))
    if number is None:
        raise CompileError(f"a kernel cannot build a record of {dtype}")
    if imaginary or number == BOOL or _number(context, value) is None:
        return _as_python(context, dtype.type, value, *imaginary)
    return cast(context, value, number)


def _broadcast_element(operand: Any, index: tuple[int, ...], shape: tuple[int, ...]) -> Any:
    if not isinstance(operand, np.ndarray):
        return operand
    skipped = len(shape) - operand.ndim
    for axis in unroll(operand.ndim):
        assert operand.shape[axis] in (1, shape[skipped + axis]), "an input does not broadcast to the output"
    return operand[tuple([min(index[skipped + axis], extent - 1) for axis, extent in enumerate(operand.shape)])]


def _over_elements(ufunc: Any, out: Any, *inputs: Any) -> Any:
    for index in np.ndindex(out.shape):
        out[index] = ufunc(*[_broadcast_element(operand, index, out.shape) for operand in inputs])
    return out


@primitive("ufunc")
def _with_typed_arguments(context: Context, function: Abstract, *arguments: Abstract) -> Abstract:
    """Call a ufunc. Given an output array after its inputs, the calling thread fills all of it."""
    ufunc, values = context.static(function, "a function"), [typed(context.plain(value)) for value in arguments]
    if ufunc.nout == 1 and len(values) == ufunc.nin + 1 and isinstance(out := values[-1], Array):
        if any(isinstance(value, Array) and value.ndim > out.ndim for value in values):
            raise CompileError(f"an input of np.{ufunc.__name__}() has more axes than its output")
        return context.call(_over_elements, [function, out, *values[:-1]])
    return _as_python(context, ufunc, *values)


def implementation(callee: Any, fastmath: bool) -> Any:
    """Return what stands for a function in a Numba kernel, or None if it is as in any other kernel."""
    if numba_types.is_type(callee):
        return Method((Static(_cast), Static(callee)))
    if library.implementation(callee) is None:
        return None
    if isinstance(callee, type) and issubclass(callee, np.generic):
        return Method((Static(_cast), Static(callee)))
    if isinstance(callee, np.ufunc):
        return Method((Static(_with_typed_arguments), Static(callee)))
    return _math(callee, fastmath) if callee in _MATH else _FUNCTIONS.get(callee)
