"""Traces one step of a loop: with the type that the host would give."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from bytewarp.acceleration.loops import exact
from bytewarp.errors import CompileError
from bytewarp.tracer.context import Context
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.semantics import exceptions
from bytewarp.tracer.semantics.conversion import choose
from bytewarp.tracer.semantics.mixed import TakesMixed
from bytewarp.tracer.values.abstract import (
    WEAK_INT,
    WEAK_TYPES,
    WEAK_UINT,
    Abstract,
    Array,
    Mixed,
    NumberType,
    Static,
    Tuple,
    number_type,
)
from bytewarp.tracer.values.describe import class_of

KINDS: tuple[Any, ...] = (*WEAK_TYPES, *dict.fromkeys(np.dtype(code).type for code in "?bBhHiIlLefdFD"))
"""The classes of numbers. A kind's code is its place here."""
CODES: dict[Any, int] = {
    WEAK_TYPES.get(kind) or NumberType.of_dtype(np.dtype(kind)): code for code, kind in enumerate(KINDS)
}
CODES[WEAK_UINT] = CODES[WEAK_INT]
_INTS = (WEAK_INT, WEAK_UINT)
_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv)
_REAL_ONLY = (int, float, *(np.dtype(code).type for code in "bBhHiIlLefd"), math.isnan, math.isinf, math.isfinite)


@TakesMixed
def call(context: Context, callee: Abstract, *arguments: Abstract) -> Abstract:
    """Trace an operator or a library function."""
    function = context.static(callee, "a function")
    if function in (min, max):
        return _first_best(context, operator.lt if function is min else operator.gt, arguments)
    if function in (operator.is_, operator.is_not):
        return _identity(context, function, *arguments)
    if function in (operator.truth, operator.not_, bool) and len(arguments) == 1:
        return context.call(function, arguments)
    values = [context.plain(argument) for argument in arguments]
    if function in _ARITHMETIC:
        values[0] = _promoted(values[0], number_type(values[1]))
        values[1] = _promoted(values[1], number_type(values[0]))
    elif function is operator.setitem and isinstance(values[0], Array):
        values[2] = _promoted(values[2], NumberType.of_dtype(values[0].dtype))
    return context.call(_apply, [callee, *values])


def _identity(context: Context, function: Any, *sides: Abstract) -> Abstract:
    if any(isinstance(side, Static) and side.value is None for side in sides):
        return context.call(function, sides)
    if not any(isinstance(side, Static) and type(side.value) is bool for side in sides):
        raise CompileError("`is` compares numbers by where they are stored")
    return context.call(function, [context.plain(side) for side in sides])


def _first_best(context: Context, beats: Any, arguments: tuple[Abstract, ...]) -> Abstract:
    """Python's `min` and `max` return one of their arguments as it is, and keep it through ties and nans."""
    items = context.unpack(arguments[0]) if len(arguments) == 1 else arguments
    if not items:
        _fail(context)
    best, *rivals = items
    for rival in rivals:
        best = choose(context, context.truth(context.call(call, [beats, rival, best])), rival, best)
    return best


def _promoted(value: Abstract, number: NumberType | None) -> Abstract:
    """Where every kind would become this NumPy float, one call of the wrapper serves them all."""
    if not isinstance(value, Mixed) or number is None or number.weak or number.complex or not number.type.is_float:
        return value
    needs_check = any(number_type(case) in _INTS and not isinstance(case, Static) for case in value.cases)
    return value.promoted if number_type(value.promoted) == number and not needs_check else value


def _check_narrowing(context: Context, kinds: Sequence[Any], values: Sequence[Abstract]) -> None:
    """NumPy makes a float32 of a Python int by way of a float, which rounds a large one twice."""
    if np.float32 in kinds or np.complex64 in kinds:
        for value in values:
            if number_type(value) in _INTS:
                context.call(exact.assert_fits_float, [value])


def _fail(context: Context) -> NoReturn:
    exceptions.throw(context, Static(TypeError))


@functools.lru_cache(maxsize=4096, typed=True)
def _result_kinds(function: Any, *samples: Any) -> tuple[type, ...] | None:
    """Return the class of each result on the host, or None if it does not take numbers of these types."""
    wrapper = exact.WRAPPERS.get(function)
    real_only = function in _REAL_ONLY or wrapper in (exact.real_math, exact.rounding)
    if real_only and any(map(np.iscomplexobj, samples)):  # NumPy would warn.
        return None
    if wrapper is exact.real_math:  # The samples may lie outside its domain.
        return (float,)
    try:
        with np.errstate(all="ignore"):
            result = function(*samples)
    except TypeError:
        return None
    items = result if type(result) is tuple else (result,)
    return tuple(np.dtype(each.dtype.str).type if isinstance(each, np.generic) else type(each) for each in items)


@Primitive
def _apply(context: Context, callee: Abstract, *values: Abstract) -> Abstract:
    function = context.static(callee, "a function")
    if function not in (operator.eq, operator.ne) and any(map(_holds_none, values)):
        _fail(context)
    numbers, expected = list(map(number_type, values)), None
    if all(number in CODES for number in numbers):
        samples = [KINDS[CODES[number]](1) for number in numbers]
        if function is operator.pow and isinstance(last := values[1], Static) and type(last.value) is int:
            samples[1] = -1 if last.value < 0 and type(samples[0]) in (bool, int) else 1
        if (expected := _result_kinds(function, *samples)) is None:
            _fail(context)
    if function is operator.setitem and isinstance(values[0], Array):
        _check_narrowing(context, [values[0].dtype.type], values[2:])
    else:
        _check_narrowing(context, [function, *(class_of(value, context.heap) for value in values)], values)
    wrapper = exact.WRAPPERS.get(function)
    if wrapper is None and type(function) is np.ufunc and any(number and number.complex for number in numbers):
        wrapper = exact.complex_ufunc
    result = context.call(function, values) if wrapper is None else context.call(wrapper, [function, *values])
    found = tuple(class_of(item, context.heap) for item in (result.items if isinstance(result, Tuple) else [result]))
    if expected is not None and found != expected:
        raise CompileError(f"{function.__name__} would give {context.describe(result)}, unlike the host")
    return result


def _holds_none(value: Abstract) -> bool:
    if isinstance(value, Tuple):
        return any(map(_holds_none, value.items))
    return isinstance(value, Static) and value.value is None
