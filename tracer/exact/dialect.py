"""Traces each step so that it has the host's result, or fails when it runs, or does not compile."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Sequence
from types import FunctionType
from typing import Any, NoReturn

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.tracer.context import Context
from bytewarp.tracer.decode import Instruction, Op
from bytewarp.tracer.decode.program import IN_PLACE
from bytewarp.tracer.dialect import Dialect
from bytewarp.tracer.exact import arrays, wrappers
from bytewarp.tracer.exact.containers import Character, Elements, Entries, StandIn
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.semantics import exceptions
from bytewarp.tracer.semantics.array_operators import by_rank
from bytewarp.tracer.semantics.conversion import choose
from bytewarp.tracer.semantics.mixed import TakesMixed
from bytewarp.tracer.semantics.rules import CAPACITY
from bytewarp.tracer.values.abstract import (
    WEAK_INT,
    WEAK_TYPES,
    WEAK_UINT,
    Abstract,
    Array,
    Closure,
    Method,
    Mixed,
    NumberOrArray,
    NumberType,
    Partial,
    Reference,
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
_AS_THEY_ARE = (range, enumerate, zip, reversed, len, itertools.product)
STEPS = frozenset(
    {Op.CONSTANT, Op.MOVE, Op.LOAD, Op.GLOBAL, Op.LOAD_CELL, Op.ATTRIBUTE, Op.ITEM, Op.SET_ITEM, Op.OPERATOR, Op.CALL}
    | {Op.CLEAR, Op.TUPLE, Op.LIST, Op.EXTEND, Op.SLICE, Op.UNPACK, Op.ITERATE, Op.JUMP, Op.BRANCH, Op.NEXT}
)
"""What the dialect takes, besides the steps that build the message of an error."""


def is_library(function: Any) -> bool:
    """Say whether the dialect has one of Python's or NumPy's own functions."""
    if type(function) is np.ufunc:
        return any("O" not in loop for loop in function.types)
    is_known = isinstance(function, (type, type(len), type(np.sum), type(np.ndarray.sum), FunctionType))
    return is_known and (function in wrappers.FUNCTIONS or function in arrays.KINDS or function in _AS_THEY_ARE)


@dataclasses.dataclass(frozen=True)
class ExactRules(Dialect):
    """Python's typing, with the checks that make a kernel's results those of the host."""

    capacity: int = CAPACITY
    advises = False

    def helper(self, callee: Any) -> Any:
        """Return what is traced for a callable that is not the library's, or None to refuse it."""
        return callee if type(callee) is FunctionType else None

    def reduction(
        self, context: Context, function: Any, values: Sequence[Abstract], keywords: dict[str, Abstract]
    ) -> Abstract | None:
        """Return the result of a call on arrays, if it is a reduction that takes another order here, or None."""
        return arrays.sum_of_rows(context, function, values, keywords)

    def execute(self, context: Context, step: Instruction, arguments: Sequence[Abstract]) -> Abstract | None:
        if step.op not in STEPS and step.op not in (Op.FORMAT, Op.CONCATENATE):
            raise CompileError("a function that it calls does more than arithmetic")
        if step.op is Op.SET_ITEM and arrays.is_write_back(context, step, *arguments):
            return Static(None)
        if step.op in (Op.OPERATOR, Op.ITEM, Op.SET_ITEM):
            name = {Op.ITEM: "getitem", Op.SET_ITEM: "setitem"}.get(step.op, step.data)
            result = context.call(operate, [getattr(operator, name), *arguments])
            return arrays.kept_if_reused(context, step, result) if step.op is Op.OPERATOR else result
        if step.op is Op.ATTRIBUTE:
            return _attribute(context, context.plain(arguments[0]), step.data)
        if step.op is not Op.CALL:
            return None
        callee, *values = arguments
        if isinstance(callee, Method):
            callee, *values = *callee.items, *values
        function, count = getattr(callee, "value", None), len(values) - len(step.data)
        keywords = dict(zip(step.data, values[count:], strict=True))
        if is_library(function):
            return None if function in _AS_THEY_ARE else context.call(operate, [callee, *values[:count]], keywords)
        if isinstance(function, type) and issubclass(function, BaseException):
            _fail(context)
        if isinstance(callee, Closure):
            return None
        if (helper := self.helper(function)) is None:
            raise CompileError(f"it calls {getattr(function, '__name__', context.describe(callee))}")
        return context.call(helper, values[:count], keywords)


def _attribute(context: Context, owner: Abstract, name: str) -> Abstract | None:
    if isinstance(owner, Mixed) or number_type(owner) is not None:
        if name not in ("real", "imag"):
            raise CompileError(f"it uses the attribute {name}")
        return context.call(operate, [getattr(np, name), owner])
    cls = class_of(owner, context.heap)
    if issubclass(cls, StandIn) and name not in cls.methods:
        raise CompileError(f"it uses the attribute {name}")
    if cls is np.ndarray and name == "flat":
        return context.call(Elements, [owner])
    if cls not in (np.ndarray, np.ufunc) or name in arrays.PROPERTIES:
        return None
    return Method((Static(getattr(cls, name, None)), owner))


@TakesMixed
def operate(context: Context, callee: Abstract, *arguments: Abstract, **keywords: Abstract) -> Abstract:
    """Trace an operator or a library function."""
    function = context.static(callee, "a function")
    classes = [class_of(argument, context.heap) for argument in (*arguments, *keywords.values())]
    if function in (operator.getitem, operator.setitem) and classes[0] is Elements:
        place = context.call(Elements.locate, [arguments[0], context.plain(arguments[1])])
        return context.call(operate, [callee, *context.unpack(place), *arguments[2:]])
    is_allowed = function in (operator.is_, operator.is_not, operator.truth, operator.not_)
    is_allowed |= function in (operator.eq, operator.ne) and {Character, str}.issuperset(classes)
    is_allowed |= function is operator.getitem and classes == [Entries, Character]
    if not is_allowed and any(issubclass(cls, StandIn) for cls in classes[function is operator.getitem :]):
        raise CompileError(f"it gives {function.__name__} a list, a string, a dict or an iterator")
    if function is not operator.getitem and any(isinstance(argument, NumberOrArray) for argument in arguments):
        return by_rank(context, Partial((Static(operate), callee, *keywords.values()), tuple(keywords)), arguments)
    if function.__name__ in IN_PLACE and not isinstance(arguments[0], Array):
        if isinstance(arguments[0], Reference) or class_of(arguments[0], context.heap) is np.ndarray:
            raise CompileError(f"it updates {context.describe(arguments[0])} in place")
        function = getattr(operator, f"__{function.__name__[1:]}__")
    if function in (min, max) and not keywords and not (len(arguments) == 1 and isinstance(arguments[0], Array)):
        return _first_best(context, operator.lt if function is min else operator.gt, arguments)
    if function in (operator.is_, operator.is_not):
        return _identity(context, function, *arguments)
    if function in (operator.truth, operator.not_, bool) and len(arguments) == 1:
        return context.call(function, arguments)
    values = [context.plain(argument) for argument in arguments]
    if function in _ARITHMETIC:
        values[0] = _promoted(values[0], arrays.type_of(values[1]))
        values[1] = _promoted(values[1], arrays.type_of(values[0]))
    elif function is operator.setitem and isinstance(values[0], Array):
        values[2] = _promoted(values[2], arrays.type_of(values[0]))
    return context.call(_apply, [function, *values], keywords)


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
        best = choose(context, context.truth(context.call(operate, [beats, rival, best])), rival, best)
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
                context.call(wrappers.assert_fits_float, [value])


def _fail(context: Context) -> NoReturn:
    exceptions.throw(context, Static(TypeError))


@functools.lru_cache(maxsize=4096, typed=True)
def _result_kinds(function: Any, *samples: Any) -> tuple[type, ...] | None:
    """Return the class of each result on the host, or None if it does not take numbers of these types."""
    wrapper = wrappers.WRAPPERS.get(function)
    real_only = function in _REAL_ONLY or wrapper in (wrappers.real_math, wrappers.rounding)
    if real_only and any(map(np.iscomplexobj, samples)):  # NumPy would warn.
        return None
    if wrapper is wrappers.real_math:  # The samples may lie outside its domain.
        return (float,)
    try:
        with np.errstate(all="ignore"):
            result = function(*samples)
    except TypeError:
        return None
    items = result if type(result) is tuple else (result,)
    return tuple(np.dtype(each.dtype.str).type if isinstance(each, np.generic) else type(each) for each in items)


@Primitive
def _apply(context: Context, callee: Abstract, *values: Abstract, **keywords: Abstract) -> Abstract:
    function = context.static(callee, "a function")
    if function is not operator.getitem:
        kinds = [value.dtype.type if isinstance(value, Array) else class_of(value, context.heap) for value in values]
        _check_narrowing(context, [function, *kinds], values[2:] if function is operator.setitem else values)
    if keywords or arrays.applies(context, function, values):
        return arrays.apply(context, function, values, keywords)
    if function not in (operator.eq, operator.ne) and any(map(_holds_none, values)):
        _fail(context)
    numbers, expected = list(map(number_type, values)), None
    if all(number in CODES for number in numbers) and function is not np.ndindex:
        samples = [KINDS[CODES[number]](1) for number in numbers]
        if function is operator.pow and isinstance(last := values[1], Static) and type(last.value) is int:
            samples[1] = -1 if last.value < 0 and type(samples[0]) in (bool, int) else 1
        if (expected := _result_kinds(function, *samples)) is None:
            _fail(context)
    wrapper = wrappers.WRAPPERS.get(function)
    if wrapper is wrappers.growing and expected in ((int,), (float,), (np.float32,), (np.float64,)):
        wrapper = None  # It would check nothing.
    if wrapper is None and type(function) is np.ufunc and any(number and number.complex for number in numbers):
        wrapper = wrappers.complex_ufunc
    result = context.call(function, values) if wrapper is None else context.call(wrapper, [function, *values])
    found = tuple(class_of(item, context.heap) for item in (result.items if isinstance(result, Tuple) else [result]))
    if expected is not None and found != expected:
        raise CompileError(f"{function.__name__} would give {context.describe(result)}, unlike the host")
    return result


def _holds_none(value: Abstract) -> bool:
    if isinstance(value, Tuple):
        return any(map(_holds_none, value.items))
    return isinstance(value, Static) and value.value is None
