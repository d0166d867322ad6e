"""The `cmath` module, in device Python. The same formulas serve NumPy's ufuncs on complex numbers."""

from __future__ import annotations

import cmath
import math
import sys
from typing import Any

import numpy as np

from bytewarp.tracer.library.real_math import floats, folding_first, is_close
from bytewarp.tracer.library.registry import implements
from bytewarp.tracer.semantics.formulas import c_math, like

FORMULAS: dict[str, Any] = {}
"""By the name in `cmath`. Each keeps the type of its complex argument."""
_CMATH_FOLLOWS_C99 = sys.version_info < (3, 14)
_LARGE = 2.0**60
"""In either precision its square does not overflow, 1 is lost beside it, and it makes a subnormal number normal."""


def _formula(function: Any) -> Any:
    name = function.__name__.lstrip("_")
    FORMULAS[name] = function
    implements(getattr(cmath, name))(folding_first(getattr(cmath, name), lambda z, /: _of_cmath(name, function, z)))
    return function


def _of_cmath(name: str, function: Any, number: Any) -> Any:
    """Before 3.14, `cmath` follows C99 where NumPy follows C23, which keeps one part beside a nan in three cases."""
    z = _complex(number)
    if (
        _CMATH_FOLLOWS_C99
        and name in ("tan", "tanh", "acosh")
        and z != z
        and (z.imag if name == "tan" else z.real) == 0
    ):
        return like(z, math.nan, math.nan)
    return function(z)


def _complex(z: Any) -> Any:
    real, imaginary = floats(z.real, z.imag)
    return like(real, real, imaginary)


def _times_i(z: Any) -> Any:
    return like(z, -z.imag, z.real)


def _over_i(z: Any) -> Any:
    return like(z, z.imag, -z.real)


def times_real(z: Any, factor: Any) -> Any:
    """Scale each part alone. `z * factor` would spread an infinity in one part to the other, as a nan."""
    return like(z, z.real * factor, z.imag * factor)


def _scaled(length: Any, factor: Any) -> Any:
    """Multiply, with infinity times zero being that zero, as C's special cases have it."""
    if not abs(length) < math.inf and factor == 0:
        return factor * c_math("copysign", like(length, 1), length)
    return length * factor


def _is_large(z: Any) -> bool:
    return bool((abs(z.real) > _LARGE) | (abs(z.imag) > _LARGE))


def _grown(x: Any, cosine: Any, sine: Any, share: float) -> Any:
    """Return `share * exp(x) * (cosine + i sine)`, a part of which may fit although `exp(x)` does not."""
    root = c_math("exp", x / 4)
    if x == math.inf and cosine != cosine:  # An infinite number of unknown direction.
        return like(x, x, sine)
    return like(x, *[part if part == 0 else part * root * root * root * (root * share) for part in (cosine, sine)])


@_formula
def _exp(z: Any) -> Any:
    length, cosine, sine = c_math("exp", z.real), c_math("cos", z.imag), c_math("sin", z.imag)
    if length == math.inf:
        return _grown(z.real, cosine, sine, 1)
    if z.real == -math.inf and sine != sine:
        return like(z, 0, 0)
    return like(z, length * cosine, _scaled(length, sine))


def _log(z: Any) -> Any:
    large, small = (abs(z.real), abs(z.imag)) if abs(z.real) >= abs(z.imag) else (abs(z.imag), abs(z.real))
    size = abs(z)
    if 0.71 <= size <= 1.73:  # Near the unit circle, the logarithm of the rounded size would lose its digits.
        real = c_math("log1p", (large - 1) * (large + 1) + small * small) / 2
    elif 1 / _LARGE < size < math.inf:
        real = c_math("log", size)
    else:  # The size has overflowed, or may have lost digits.
        scale = like(z, 0.5 if size > 1 else _LARGE)
        real = c_math("log", abs(times_real(z, scale))) - c_math("log", scale)
    return like(z, real, _phase(z))


def _log_to_base(z: Any, base: Any = None, /) -> Any:
    return _log(_complex(z)) if base is None else _log(_complex(z)) / _log(_complex(base))


FORMULAS["log"] = _log
implements(cmath.log)(folding_first(cmath.log, _log_to_base))


@_formula
def _log10(z: Any) -> Any:
    natural = _log(z)
    return like(z, natural.real / math.log(10), natural.imag / math.log(10))


@_formula
def _sqrt(z: Any) -> Any:
    if z == 0 or abs(z.imag) == math.inf:
        return like(z, abs(z.imag), z.imag)
    scale = like(z, 0.25 if max(abs(z.real), abs(z.imag)) > 1 else _LARGE)
    root = c_math("sqrt", (abs(z.real * scale) + abs(times_real(z, scale))) / 2) / c_math("sqrt", scale)
    other = abs(z.imag) / (2 * root)
    if z.real >= 0:
        return like(z, root, c_math("copysign", other, z.imag))
    return like(z, other, c_math("copysign", root, z.imag))


@_formula
def _sinh(z: Any) -> Any:
    sine, cosine = c_math("sin", z.imag), c_math("cos", z.imag)
    even = c_math("cosh", z.real)
    if even == math.inf:
        return _grown(abs(z.real), cosine if z.real > 0 else -cosine, sine, 0.5)
    return like(z, z.real if sine != sine and z.real == 0 else c_math("sinh", z.real) * cosine, _scaled(even, sine))


@_formula
def _cosh(z: Any) -> Any:
    sine, cosine = c_math("sin", z.imag), c_math("cos", z.imag)
    even = c_math("cosh", z.real)
    if even == math.inf:
        return _grown(abs(z.real), cosine, sine if z.real > 0 else -sine, 0.5)
    return like(z, even * cosine, 0 if sine != sine and z.real == 0 else _scaled(c_math("sinh", z.real), sine))


@_formula
def _tanh(z: Any) -> Any:
    slope, tangent, inverse = c_math("tanh", z.real), c_math("tan", z.imag), 1 / c_math("cosh", z.real)
    if abs(z.real) == math.inf and tangent != tangent:
        return like(z, slope, 0)
    if (slope != slope and z.imag == 0) or (tangent != tangent and z.real == 0):
        return like(z, slope, tangent)
    denominator = 1 + (slope * tangent) ** 2
    return like(z, slope * (1 + tangent**2) / denominator, tangent / denominator * inverse * inverse)


@_formula
def _sin(z: Any) -> Any:
    return _over_i(_sinh(_times_i(z)))


@_formula
def _cos(z: Any) -> Any:
    return _cosh(_times_i(z))


@_formula
def _tan(z: Any) -> Any:
    return _over_i(_tanh(_times_i(z)))


# The inverse functions use Kahan's products of square roots, which put the branch cuts where C has them. Those would
# overflow for a large argument, where the first term of the series at infinity is exact to rounding.


def _log_of_twice(z: Any) -> Any:
    return c_math("log", abs(times_real(z, 0.5))) + math.log(4)


@_formula
def _asin(z: Any) -> Any:
    if _is_large(z):
        return like(z, c_math("atan2", z.real, abs(z.imag)), c_math("copysign", _log_of_twice(z), z.imag))
    if z != z and z.real == 0:
        return z
    below, above = _sqrt(like(z, 1 - z.real, -z.imag)), _sqrt(like(z, 1 + z.real, z.imag))
    real = c_math("atan2", z.real, (below * above).real)
    return like(z, real, c_math("asinh", (below.conjugate() * above).imag))


@_formula
def _acos(z: Any) -> Any:
    if _is_large(z):
        return like(z, abs(_phase(z)), c_math("copysign", _log_of_twice(z), -z.imag))
    if z != z and z.real == 0:
        return like(z, math.pi / 2, z.imag)
    below, above = _sqrt(like(z, 1 - z.real, -z.imag)), _sqrt(like(z, 1 + z.real, z.imag))
    return like(z, 2 * c_math("atan2", below.real, above.real), c_math("asinh", (above.conjugate() * below).imag))


@_formula
def _asinh(z: Any) -> Any:
    return _over_i(_asin(_times_i(z)))


@_formula
def _acosh(z: Any) -> Any:
    if _is_large(z):
        return like(z, _log_of_twice(z), _phase(z))
    if z != z and z.real == 0:
        return like(z, z.imag, math.pi / 2)
    below, above = _sqrt(like(z, z.real - 1, z.imag)), _sqrt(like(z, z.real + 1, z.imag))
    return like(z, c_math("asinh", (below.conjugate() * above).real), 2 * c_math("atan2", below.imag, above.real))


@_formula
def _atanh(z: Any) -> Any:
    x, y = abs(z.real), z.imag
    if _is_large(z):
        size = abs(times_real(z, 0.5))
        real = z.real / 4 / size / size if size != math.inf else c_math("copysign", like(z, 0), z.real)
        return like(z, real, c_math("copysign", like(z, math.pi / 2), y) if y == y else y)
    if y != y and x == 0:
        return z
    if x == 1 and abs(y) < 1 / _LARGE:
        real = (math.log(2) - c_math("log", abs(y))) / 2
    else:
        real = c_math("log1p", 4 * x / ((1 - x) ** 2 + y * y)) / 4
    return like(z, c_math("copysign", real, z.real), c_math("atan2", 2 * y, (1 - x) * (1 + x) - y * y) / 2)


@_formula
def _atan(z: Any) -> Any:
    return _over_i(_atanh(_times_i(z)))


@_formula
def _phase(z: Any) -> Any:
    return c_math("atan2", z.imag, z.real)


@_formula
def _polar(z: Any) -> Any:
    return abs(z), _phase(z)


@_formula
def _isnan(z: Any) -> bool:
    return bool(z != z)


@_formula
def _isinf(z: Any) -> bool:
    return math.isinf(z.real) | math.isinf(z.imag)


@_formula
def _isfinite(z: Any) -> bool:
    return math.isfinite(z.real) & math.isfinite(z.imag)


def _rectangular(r: Any, phi: Any, /) -> Any:
    r, phi = floats(r, phi)
    if not math.isfinite(phi) and (r == 0 or math.isinf(r)):  # The size is known, although the direction is not.
        return like(r, abs(r), 0 if r == 0 else math.nan)
    return like(r, r * c_math("cos", phi), _scaled(r, c_math("sin", phi)))


def _is_close(a: Any, b: Any, *, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> bool:
    return is_close(a, b, rel_tol=rel_tol, abs_tol=abs_tol) or bool(a == b)


implements(cmath.rect)(folding_first(cmath.rect, _rectangular))
implements(cmath.isclose)(folding_first(cmath.isclose, _is_close))


def is_complex(value: Any) -> bool:
    return isinstance(value, (complex, np.complexfloating))
