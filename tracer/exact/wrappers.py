"""Device functions that fail where the host would raise, warn or round otherwise, and a plain kernel would go on.

The caller can then undo the kernel's work and let Python give its own answer, warning or exception.
Each takes the function that it stands for, and then that function's arguments.
"""

from __future__ import annotations

import cmath
import math
import operator
import sys
from typing import Any

import numpy as np

_LARGEST, _EXACT_IN_FLOAT = 9.2e18, 2**53
_COMPLEX = (complex, np.complexfloating)
_PYTHON_KEEPS_REALS = sys.version_info >= (3, 14)


def _is_python(a: Any, b: Any) -> bool:
    return not isinstance(a, np.generic) and not isinstance(b, np.generic)


def _operands(a: Any, b: Any) -> Any:
    """A float64 is a float, so a Python complex on its left does the work. A real number becomes complex first."""
    if type(a) is complex and type(b) is np.float64:
        b = float(b)
    if isinstance(a, _COMPLEX) != isinstance(b, _COMPLEX) and not (_PYTHON_KEEPS_REALS and _is_python(a, b)):
        return type(a + b)(a), type(a + b)(b)
    return a, b


def assert_fits_float(n: int) -> None:
    assert -_EXACT_IN_FLOAT <= n <= _EXACT_IN_FLOAT


def growing(function: Any, a: Any, b: Any) -> Any:
    """Add, subtract or multiply. NumPy warns where its integers wrap, so only what hashes rely on may do so here."""
    result = function(*_operands(a, b))
    if isinstance(result, (np.signedinteger, np.uint8, np.uint16)):
        assert result == function(int(a), int(b))
    elif isinstance(result, np.unsignedinteger) and function is operator.sub:
        assert a >= b
    return result


def dividing(function: Any, a: Any, b: Any) -> Any:
    a, b = _operands(a, b)
    if _is_python(a, b):
        assert b != 0
    if isinstance(a, int) and isinstance(b, int) and function is operator.truediv:  # Python rounds only once.
        assert_fits_float(a)
        assert_fits_float(b)
    result = function(a, b)
    if isinstance(result, _COMPLEX):
        assert cmath.isfinite(a) and cmath.isfinite(b) and b != 0
    return result


def quotient_and_remainder(function: Any, a: Any, b: Any) -> Any:
    return dividing(operator.floordiv, a, b), dividing(operator.mod, a, b)


def power(function: Any, a: Any, b: Any) -> Any:
    if type(a) is complex and type(b) is np.float64:
        b = float(b)
    result = a**b
    if isinstance(result, _COMPLEX):
        # A large base magnifies the rounding of its logarithm.
        assert cmath.isfinite(result) and cmath.isfinite(b) and abs(complex(a)) < _LARGEST and (result != 0 or b == 2)
    elif type(result) is float:
        assert math.isfinite(result)
    return result


def magnitude(function: Any, x: Any) -> Any:
    result = function(x)
    if type(x) is complex:
        assert math.isfinite(result)
    return result


def _assert_real(value: Any) -> None:
    if isinstance(value, (tuple, list)):
        for item in value:
            _assert_real(item)
    else:
        assert value == value and not isinstance(value, _COMPLEX)


def comparing(function: Any, a: Any, b: Any) -> Any:
    """Compare, or look in a tuple. There Python finds a nan by its identity."""
    if isinstance(a, (tuple, list)):
        _assert_real((a, b))
    elif type(a) is complex and type(b) is np.float64:
        b = float(b)
    if (type(a) is complex and type(b) is int) or (type(a) is int and type(b) is complex):
        return function(a.real == b.real and a.imag == b.imag, True)
    return function(a, b)


def real_math(function: Any, *arguments: Any) -> Any:
    reals = [float(argument) for argument in arguments]
    result = function(*reals)
    assert math.isfinite(result) or (len(reals) == 1 and math.isnan(reals[0]))
    if function is math.log and len(reals) == 2:
        assert reals[1] > 0
    return result


def complex_ufunc(function: Any, *arguments: Any) -> Any:
    """Kernels do not give every special value of C99."""
    result = function(*arguments)
    for each in (*arguments, result):
        assert cmath.isfinite(complex(each))
    return result


def reciprocal(function: Any, x: Any) -> Any:
    """The processor decides what NumPy makes of an integer's 1 / 0."""
    assert x != 0 or isinstance(x, (float, np.floating))
    return complex_ufunc(function, x) if isinstance(x, _COMPLEX) else function(x)


def rounding(function: Any, x: Any) -> Any:
    """Some of these take a NumPy integer by way of a float."""
    if isinstance(x, np.integer):
        assert abs(float(x)) < _EXACT_IN_FLOAT
    return function(x)


def extreme(function: Any, a: Any, b: Any) -> Any:
    """Which of two zeros NumPy prefers depends on the processor, so it is asked, as constants are folded."""
    result = function(a, b)
    if isinstance(result, np.floating):
        kind = type(result)
        if kind(a) == 0 and kind(b) == 0 and np.signbit(kind(a)) != np.signbit(kind(b)):
            return function(kind(-0.0), kind(0.0)) if np.signbit(kind(a)) else function(kind(0.0), kind(-0.0))
    elif isinstance(result, np.complexfloating):
        assert a == a and b == b and a != b
    return result


def clipping(function: Any, x: Any, low: Any, high: Any) -> Any:
    result = function(x, low, high)
    if isinstance(result, np.inexact) and result == 0:
        for each in (x, low, high):
            assert type(result)(each) != 0 or np.signbit(float(each)) == np.signbit(result)
    return result


def array_power(function: Any, a: Any, b: Any) -> Any:
    """NumPy may take a root for an exponent of 0.5, which differs at -0 and -inf."""
    assert b != 0.5 or not (np.signbit(a) and (a == 0 or np.isinf(a)))
    return function(a, b)


def assert_unchanged(target: Any, source: Any, before: Any) -> None:
    """NumPy copies a vector to one with another stride element by element, and so may read what it has written."""
    if target.strides != source.strides and (target.strides[0] < 0) == (source.strides[0] < 0):
        assert ((source == before) | (source != source) & (before != before)).all()


def indices(function: Any, *shape: Any) -> Any:
    for extent in shape[0] if isinstance(shape[0], tuple) else shape:
        assert extent >= 0 and not isinstance(extent, (bool, np.bool_))
    return function(*shape)


def assert_ascending(table: Any) -> None:
    """What NumPy finds in a table that is out of order depends on its version, and on the keys before."""
    assert table.ndim == 1 and np.count_nonzero(table[:-1] <= table[1:]) == len(table) - 1


def assert_sortable(array: Any) -> None:
    """NumPy leaves 0.0 and -0.0 in an order that depends on the processor."""
    assert not ((array == 0) & np.signbit(array)).any()


_REAL = "sqrt exp expm1 log log2 log10 log1p sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh hypot "
_REAL += "fabs pow fmod copysign erf erfc gamma lgamma degrees radians cbrt exp2"
FUNCTIONS: dict[Any, Any] = {
    **dict.fromkeys((getattr(math, name) for name in _REAL.split()), real_math),
    **dict.fromkeys((round, math.floor, math.ceil, math.trunc), rounding),
    **dict.fromkeys(np.dtype(code).type for code in "?bBhHiIlLefdFD"),
    **dict.fromkeys((min, max, int, float, complex, bool, math.isnan, math.isinf, math.isfinite, np.real, np.imag)),
    **{abs: magnitude, divmod: quotient_and_remainder, np.clip: clipping, np.ndindex: indices},
}
"""What the dialect has besides ufuncs and the functions of arrays, each with the wrapper that it needs."""
WRAPPERS: dict[Any, Any] = {
    **FUNCTIONS,
    **dict.fromkeys((operator.add, operator.sub, operator.mul), growing),
    **dict.fromkeys((operator.truediv, operator.floordiv, operator.mod), dividing),
    **dict.fromkeys((getattr(operator, name) for name in "eq ne lt le gt ge contains".split()), comparing),
    **dict.fromkeys((np.minimum, np.maximum, np.fmin, np.fmax), extreme),
    np.reciprocal: reciprocal,
    operator.pow: power,
}
