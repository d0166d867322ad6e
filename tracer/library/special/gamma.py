"""The gamma and beta functions, their logarithms and their incomplete forms, in device Python, on float64."""

from __future__ import annotations

import math
from math import copysign, erfc, exp, expm1, inf, lgamma, log, log1p, nan, pi, sqrt, tan, tau
from typing import Any

import numpy as np

from bytewarp.tracer.library.special import fits
from bytewarp.tracer.library.special.polynomial import horner

_BERNOULLI = 1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510
_DIGAMMA_SERIES = tuple(number / (2 * n) for n, number in enumerate(_BERNOULLI, 1))[::-1]
_STIRLING_SERIES = tuple(number / (2 * n * (2 * n - 1)) for n, number in enumerate(_BERNOULLI, 1))[::-1]
_ATANH_SERIES = tuple(1 / n for n in range(35, 1, -2))
_LARGE = 10.0
"""From here on, those asymptotic series have full precision."""
_EPSILON, _TINY = 2.0**-52, 1e-300
_MAX_TERMS = 1 << 20


def _is_pole(x: Any) -> Any:
    return x <= 0 and x == np.floor(x)


def gammaln(x: Any) -> Any:
    """It also works on float32."""
    return x if x == -inf else lgamma(x)


def gammasgn(x: Any) -> Any:
    if x >= 0:
        return copysign(1, x)
    return nan if x != x or _is_pole(x) else -1.0 if np.floor(x) % 2 else 1.0


def rgamma(x: Any) -> Any:
    if abs(x) < 1e-17:
        return x
    return 0.0 if _is_pole(x) else 1 / math.gamma(x)


def psi(x: Any) -> Any:
    if _is_pole(x):
        return copysign(inf, -x) if x == 0 else nan
    total = 0.0
    if x < 0:
        total, x = -pi / tan(pi * (x - np.rint(x))), 1 - x
    if not x < _LARGE:
        return total + log(x) - 0.5 / x - horner(_DIGAMMA_SERIES, 1 / (x * x)) / (x * x)
    if x < 1:
        total, x = total - 1 / x, x + 1
    while x > 2:
        x -= 1
        total += 1 / x
    return total + (x - fits.DIGAMMA_ROOT[0] - fits.DIGAMMA_ROOT[1]) * fits.DIGAMMA(x)


def _stirling_error(x: Any) -> Any:
    """Return what `gammaln(x)` has over Stirling's formula, for a large x."""
    return horner(_STIRLING_SERIES, 1 / (x * x)) / x


def _log_gamma_ratio(large: Any, step: Any) -> Any:
    """Return `gammaln(large) - gammaln(large + step)`, without their cancellation."""
    errors = _stirling_error(large) - _stirling_error(large + step)
    return errors + step - (large - 0.5) * log1p(step / large) - step * log(large + step)


def _reflected(a: Any, b: Any) -> tuple[Any, Any, Any]:
    """Return a sign, and other arguments for the same `beta`. If that is infinite, the second is a pole."""
    if not (_is_pole(a) or _is_pole(b)):
        return 1.0, a, b
    a, b = (a, b) if _is_pole(a) else (b, a)
    if -inf < a + b <= 0 and b == np.floor(b):  # The sum is a pole too.
        return -1.0 if b % 2 else 1.0, 1 - a - b, b
    return 1.0, b, a


def betaln(a: Any, b: Any) -> Any:
    _, a, b = _reflected(a, b)
    if _is_pole(b):
        return inf
    a, b = (a, b) if a > b else (b, a)
    if b >= _LARGE and a < inf:
        errors = _stirling_error(a) + _stirling_error(b) - _stirling_error(a + b)
        return errors + log(tau / b) / 2 - (a - 0.5) * log1p(b / a) - b * log1p(a / b)
    if a >= _LARGE and a + b >= _LARGE:
        return lgamma(b) + (_log_gamma_ratio(a, b) if a < inf else -b * a)
    return lgamma(a) - lgamma(a + b) + lgamma(b)


def beta(a: Any, b: Any) -> Any:
    sign, a, b = _reflected(a, b)
    if _is_pole(b) or _is_pole(a + b):
        return sign * inf if _is_pole(b) else 0.0
    if max(abs(a), abs(b), abs(a + b)) < 170:
        return sign * math.gamma(max(a, b)) / math.gamma(a + b) * math.gamma(min(a, b))
    return sign * gammasgn(a) * gammasgn(b) * gammasgn(a + b) * exp(betaln(a, b))


def _deviance(a: Any, x: Any) -> Any:
    """Return `x - a - a log(x / a)`, without its cancellation."""
    t = (x - a) / (x + a)
    if abs(t) < 1 / 3:
        return (x - a) * t - 2 * a * t**3 * horner(_ATANH_SERIES, t * t)
    return x - a - a * log(x / a)


def _gamma_factor(a: Any, x: Any) -> Any:
    """Return `x^a exp(-x) / gamma(a + 1)`."""
    if a < _LARGE:
        return exp(a * log(x) - x - lgamma(a + 1))
    return exp(-_deviance(a, x) - _stirling_error(a)) / sqrt(tau * a)


def _continued_fraction(first: Any, term: Any) -> Any:
    """Return `first + a1 / (b1 + a2 / (b2 + ...))` by Lentz's method, where `term(n)` gives an and bn."""
    value = upper = first or _TINY
    lower = 0.0
    for n in range(1, _MAX_TERMS):
        numerator, denominator = term(n)
        upper, lower = denominator + numerator / upper or _TINY, 1 / (denominator + numerator * lower or _TINY)
        value *= upper * lower
        if not abs(upper * lower - 1) > _EPSILON:
            return value
    return nan


def _incomplete_gamma(a: Any, x: Any) -> tuple[Any, Any]:
    """Return the lower and the upper part, each with full relative precision."""
    if not (a >= 0 and x >= 0) or (a == x and (a == 0 or a == inf)):
        return nan, nan
    if x == 0 or a == inf:
        return 0.0, 1.0
    if a == 0 or x == inf:
        return 1.0, 0.0
    if a > 1e5 and abs(x - a) < a / 4:  # Temme's expansion, where the others would take long.
        deviance, offset = _deviance(a, x), (x - a) / a
        rest = exp(-deviance) / sqrt(tau * a) * (fits.TEMME_0(offset) + fits.TEMME_1(offset) / a)
        root = copysign(sqrt(deviance), offset)
        return erfc(-root) / 2 - rest, erfc(root) / 2 + rest
    if x > a + 1:
        fraction = _continued_fraction(x + 1 - a, lambda n: (n * (a - n), x + 1 - a + 2 * n))
        upper = a * _gamma_factor(a, x) / fraction
        return 1 - upper, upper
    n, term, total = a, 1.0, 1.0
    while term > _EPSILON / 64 * total:
        n += 1
        term *= x / n
        total += term
    lower = total * _gamma_factor(a, x)
    return lower, 1 - lower if a > 0.5 else _upper_gamma_for_small(a, x)


def _upper_gamma_for_small(a: Any, x: Any) -> Any:
    term, total = 1.0, 0.0
    for n in range(1, 24):
        term *= -x / n
        total += term / (a + n)
    exponent = a * (log(x) - fits.LOG_GAMMA_1P(a))
    return -expm1(exponent) - exp(exponent) * a * total


def gammainc(a: Any, x: Any) -> Any:
    return _incomplete_gamma(a, x)[0]


def gammaincc(a: Any, x: Any) -> Any:
    return _incomplete_gamma(a, x)[1]


def chdtr(freedom: Any, x: Any) -> Any:
    return gammainc(freedom / 2, x / 2)


def chdtrc(freedom: Any, x: Any) -> Any:
    return gammaincc(freedom / 2, x / 2)


def betainc(a: Any, b: Any, x: Any) -> Any:
    if not (a >= 0 and b >= 0 and 0 <= x <= 1) or (a == b and (a == 0 or a == inf)):
        return nan
    if x == 0 or x == 1:
        return x
    if a == 0 or b == 0 or a + b == inf:
        return 1.0 if a < b else 0.0
    mirrored = x > (a + 1) / (a + b + 2)  # The fraction converges quickly only below that.
    a, b, x, y = (b, a, 1 - x, x) if mirrored else (a, b, x, 1 - x)

    def term(n: int) -> tuple[Any, float]:
        m = n // 2
        return (-(a + m) * (a + b + m) if n % 2 else m * (b - m)) / (a + (n - 1)) * x / (a + n), 1.0

    total = a + b
    factor = _gamma_factor(a, total * x) * _gamma_factor(b, total * y) / _gamma_factor(total, total) * (b / total)
    part = factor / _continued_fraction(1.0, term)
    return 1 - part if mirrored else part
