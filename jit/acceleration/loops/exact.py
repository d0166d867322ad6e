"""Device functions that give Python's own answer or else fail, where the kernel language would differ.

A loop whose kernel fails is undone and run by Python, which then gives the large integer or raises the exception.
"""

from __future__ import annotations

import cmath
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from bytewarp.tracer.semantics.rules import Rules
from bytewarp.tracer.values.abstract import WEAK_INT, Abstract, NumberType, Static, number_type

KINDS: tuple[Any, ...] = (bool, int, float, complex, *dict.fromkeys(np.dtype(code).type for code in "?bBhHiIlLefdFD"))
_LARGEST = 9.2e18


class _Rules(Rules):
    name = "accelerate"

    def join(self, values: Sequence[Abstract]) -> NumberType | None:
        """`total = 0`, once it has met an int32, is an int32. The conversion is checked."""
        numbers = set(map(number_type, values)) - {WEAK_INT}
        if len(numbers) == 1 and (only := numbers.pop()) is not None and only.type.is_integer:
            return only
        joined = super().join(values)
        constants = [value.value for value in values if isinstance(value, Static)]
        return joined if joined is None or all(_survives(constant, joined) for constant in constants) else None


def _survives(constant: Any, number: NumberType) -> bool:
    """Say whether a constant keeps its value as another type, a float to rounding. 1e-300 is 0 as a float32."""
    if not number.type.is_float or not isinstance(constant, (int, float)) or constant in (0, math.inf, -math.inf):
        return True
    limits = np.finfo(number.dtype)
    if isinstance(constant, int):
        return abs(constant) <= float(limits.max) and int(limits.dtype.type(constant)) == constant
    return number.type.bits == 64 or not (abs(constant) < float(limits.tiny) or abs(constant) > float(limits.max))


RULES = _Rules()


def _is_python(a: Any, b: Any) -> bool:
    return not isinstance(a, np.generic) and not isinstance(b, np.generic)


def growing(function: Any, a: Any, b: Any) -> Any:
    """Add, subtract or multiply. Only sums and products of uint32 and uint64 may wrap, as hashes rely on."""
    result = function(a, b)
    if isinstance(result, (int, np.int64)):
        if function is operator.mul:
            assert abs(float(a) * float(b)) < _LARGEST
        else:
            assert (result ^ int(a)) & (result ^ (int(b) if function is operator.add else ~int(b))) >= 0
    elif isinstance(result, (np.int8, np.uint8, np.int16, np.uint16, np.int32)):
        assert result == function(int(a), int(b))
    elif isinstance(result, np.unsignedinteger) and function is operator.sub:
        assert a >= b
    elif isinstance(result, np.bool_) and function is operator.add:
        assert not (a and b)  # Either could be Python's True, which counts.
    return result


def dividing(function: Any, a: Any, b: Any) -> Any:
    """Where paths join, a Python number looks like NumPy's, and only Python knows whether a zero raises."""
    assert b != 0
    return function(a, b)


def power(function: Any, a: Any, b: Any) -> Any:
    result = a**b
    if _is_python(a, b):
        assert abs(float(a)) ** float(b) < _LARGEST if isinstance(result, int) else cmath.isfinite(result)
    return result


def shifting(function: Any, a: Any, b: Any) -> Any:
    result = a << b
    if _is_python(a, b):
        assert b < 63 and result >> b == a
    return result


def real_math(function: Any, *arguments: Any) -> Any:
    result = function(*[float(argument) for argument in arguments])
    assert math.isfinite(result)
    return result


def rounding(function: Any, x: Any) -> Any:
    if not isinstance(x, (int, np.signedinteger)):
        assert abs(float(x)) < _LARGEST
    return function(x)


def store(array: Any, index: Any, value: Any) -> None:
    if array.dtype.kind in "iu" and not isinstance(value, (array.dtype.type, int, np.bool_)):
        assert np.iinfo(array.dtype).min <= (value if isinstance(value, np.integer) else rounding(int, value))
        assert (value if isinstance(value, np.integer) else int(value)) <= np.iinfo(array.dtype).max
    array[index] = value


def kind_of(value: Any) -> int:
    for number, kind in enumerate(KINDS):
        if type(value) is kind:
            return number
    raise TypeError


def share(steps: range, lane: int, lanes: int) -> range:
    return range(steps.start + lane * steps.step, steps.stop, steps.step * lanes)


OPERATORS = {
    **dict.fromkeys(("add", "sub", "mul"), growing),
    **dict.fromkeys(("truediv", "floordiv", "mod"), dividing),
    **{"pow": power, "lshift": shifting},
}
_REAL = "sqrt exp expm1 log log2 log10 log1p sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh hypot "
_REAL += "fabs pow fmod copysign erf erfc gamma lgamma degrees radians cbrt exp2"
FUNCTIONS: dict[Any, Any] = {
    **dict.fromkeys((getattr(math, name) for name in _REAL.split()), real_math),
    **dict.fromkeys((int, round, math.floor, math.ceil, math.trunc), rounding),
    **dict.fromkeys((abs, min, max, float, complex, bool, math.isnan, math.isinf, math.isfinite)),
    **dict.fromkeys((np.float32, np.float64, np.int64, np.uint32, np.uint64, np.int32, np.real, np.imag, np.clip)),
}
"""What a loop may call beside ufuncs and its own helpers, each with the wrapper that it needs."""
