"""Logistic functions, entropies and the like, in device Python. They work in the type of their arguments."""

from __future__ import annotations

from math import exp, expm1, inf, log, log1p, sin
from typing import Any

import numpy as np


def expit(x: Any) -> Any:
    return 1 / (1 + exp(-x))


def logit(x: Any) -> Any:
    if 0.3 <= x <= 0.65:  # The quotient is near 1, and would lose digits.
        return log1p((2 * x - 1) / (1 - x))
    return log(x / (1 - x))


def log_expit(x: Any) -> Any:
    return x - log1p(exp(x)) if x < 0 else -log1p(exp(-x))


def xlogy(x: Any, y: Any) -> Any:
    return 0 if x == 0 and y == y else x * log(y)


def xlog1py(x: Any, y: Any) -> Any:
    return 0 if x == 0 and y == y else x * log1p(y)


def entr(x: Any) -> Any:
    return -inf if x < 0 else 0 if x == 0 else -x * log(x)


def rel_entr(x: Any, y: Any) -> Any:
    if x != x or y != y:
        return x + y
    if x <= 0 or y <= 0:
        return 0 if x == 0 and y >= 0 else inf
    ratio = x / y
    if 0.5 < ratio < 2:
        return x * log1p((x - y) / y)
    return x * (log(ratio) if np.finfo(type(ratio)).smallest_normal < ratio < inf else log(x) - log(y))


def kl_div(x: Any, y: Any) -> Any:
    if x != x or y != y:
        return x + y
    if x <= 0 or y <= 0:
        return y if x == 0 and y >= 0 else inf
    return x * log(x / y) - x + y


def huber(delta: Any, r: Any) -> Any:
    return inf if delta < 0 else r * r / 2 if abs(r) <= delta else delta * (abs(r) - delta / 2)


def pseudo_huber(delta: Any, r: Any) -> Any:
    if delta <= 0 or r == 0:
        return inf if delta < 0 else 0
    return delta * delta * expm1(log1p((r / delta) ** 2) / 2)


def _scaled_power(logarithm: Any, power: Any) -> Any:
    exponent = power * logarithm
    if abs(power) < 1e-19 or abs(exponent) < 1e-19:
        return logarithm
    return expm1(exponent) / power if exponent < 700 else exp(exponent / 2) / power * exp(exponent / 2)


def boxcox(x: Any, power: Any) -> Any:
    return _scaled_power(log(x), power)


def boxcox1p(x: Any, power: Any) -> Any:
    return _scaled_power(log1p(x), power)


def exprel(x: Any) -> Any:
    return 1 if x == 0 else x if x == inf else expm1(x) / x


def cosm1(x: Any) -> Any:
    return -2 * sin(x / 2) ** 2


def exp10(x: Any) -> Any:
    return 10.0**x


def softplus(x: Any) -> Any:
    return np.logaddexp(0, x)


def _finite_peak(x: Any, axis: Any) -> Any:
    peak = np.max(x, axis=axis, keepdims=axis is not None)
    return np.where(np.isfinite(peak), peak, 0)


def softmax(x: Any, axis: Any = None) -> Any:
    x, keepdims = np.asarray(x), axis is not None
    weights = np.exp(x - np.max(x, axis=axis, keepdims=keepdims))
    return weights / np.sum(weights, axis=axis, keepdims=keepdims)


def log_softmax(x: Any, axis: Any = None) -> Any:
    shifted = np.asarray(x) - _finite_peak(np.asarray(x), axis)
    return shifted - np.log(np.sum(np.exp(shifted), axis=axis, keepdims=axis is not None))


def logsumexp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    a = np.asarray(a) * 1.0  # Integers become float64, as a difference of them could wrap.
    peak = _finite_peak(a, axis)
    total = np.log(np.sum(np.exp(a - peak), axis=axis, keepdims=keepdims))
    return total + (peak if keepdims or axis is None else np.squeeze(peak, axis))
