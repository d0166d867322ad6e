"""Prints tracer/library/special/fits.py: polynomials that interpolate mpmath's functions at Chebyshev points.

Run `python tests/tracer/special/fit.py > tracer/library/special/fits.py`. It takes a few seconds.
"""

import textwrap

import mpmath as mp
from mpmath import besseli, besselj, besselk, bessely, exp, log, pi, sqrt

mp.mp.dps = 50
NODES, TOLERANCE = 44, 2e-17
DIGAMMA_ROOT = mp.findroot(mp.digamma, 1.46)


def erfinv_ratio(w):
    """Return erfinv(y) / y, where w = -log(1 - y^2)."""
    y = sqrt(-mp.expm1(-w))
    if w < 10:
        return mp.erfinv(y) / y
    return mp.findroot(lambda x: log(mp.erfc(x)) + w + log(1 + y), sqrt(w)) / y


def hankel(order, z):
    """Return P and x Q of Hankel's form of J and Y, where z = 1 / x^2."""
    x = 1 / sqrt(z)
    value = mp.hankel1(order, x) * sqrt(pi * x / 2) * mp.expj(-(x - (2 * order + 1) * pi / 4))
    return value.real, value.imag * x


def temme(u):
    """Return the first two coefficients of Temme's expansion of the incomplete gamma function, at x = a (1 + u)."""
    eta = mp.sign(u) * sqrt(2 * (u - mp.log1p(u)))
    return 1 / u - 1 / eta, 1 / eta**3 - 1 / u**3 - 1 / u**2 - 1 / (12 * u)


def of_square(function):
    return lambda z: function(sqrt(z))


def of_reciprocal(function):
    return lambda z: function(1 / z)


FITS = {
    "ERFINV_MIDDLE": ("erfinv(y) / y, of w = -log(1 - y^2)", 0, 6.25, erfinv_ratio),
    "ERFINV_TAIL": ("erfinv(y) / y, of sqrt(w)", 2.5, 4, lambda t: erfinv_ratio(t * t)),
    "ERFINV_FAR": ("erfinv(y) / y / sqrt(w), of log(w)", 2.75, 6.625, lambda t: erfinv_ratio(exp(t)) / exp(t / 2)),
    "DIGAMMA": ("digamma(x) / (x - root), of x", 1, 2, lambda x: mp.digamma(x) / (x - DIGAMMA_ROOT)),
    "LOG_GAMMA_1P": ("gammaln(1 + x) / x, of x", 0, 0.5, lambda x: mp.loggamma(1 + x) / x),
    "TEMME_0": ("c0 of Temme's expansion, of x / a - 1", -0.25, 0.25, lambda u: temme(u)[0]),
    "TEMME_1": ("c1 of the same", -0.25, 0.25, lambda u: temme(u)[1]),
    "J0": ("J0(x), of x^2", 0, 25, of_square(lambda x: besselj(0, x))),
    "J1": ("J1(x) / x, of x^2", 0, 25, of_square(lambda x: besselj(1, x) / x)),
    "Y0": (
        "Y0(x) - 2 / pi log(x) J0(x), of x^2",
        *(0, 25, of_square(lambda x: bessely(0, x) - 2 / pi * log(x) * besselj(0, x))),
    ),
    "Y1": (
        "(Y1(x) - 2 / pi (log(x) J1(x) - 1 / x)) / x, of x^2",
        *(0, 25, of_square(lambda x: (bessely(1, x) - 2 / pi * (log(x) * besselj(1, x) - 1 / x)) / x)),
    ),
    "P0": ("P of Hankel's form for order 0, of 1 / x^2", 0, 0.04, lambda z: hankel(0, z)[0]),
    "Q0": ("x Q of the same", 0, 0.04, lambda z: hankel(0, z)[1]),
    "P1": ("P of Hankel's form for order 1, of 1 / x^2", 0, 0.04, lambda z: hankel(1, z)[0]),
    "Q1": ("x Q of the same", 0, 0.04, lambda z: hankel(1, z)[1]),
    "I0_FAR": ("sqrt(x) i0e(x), of 1 / x", 0, 0.125, of_reciprocal(lambda x: sqrt(x) * exp(-x) * besseli(0, x))),
    "I1_FAR": ("sqrt(x) i1e(x), of 1 / x", 0, 0.125, of_reciprocal(lambda x: sqrt(x) * exp(-x) * besseli(1, x))),
    "K0": ("K0(x) + log(x) I0(x), of x^2", 0, 4, of_square(lambda x: besselk(0, x) + log(x) * besseli(0, x))),
    "K1": ("x (K1(x) - log(x) I1(x)), of x^2", 0, 4, of_square(lambda x: x * (besselk(1, x) - log(x) * besseli(1, x)))),
    "K0_FAR": ("sqrt(x) k0e(x), of 1 / x", 0, 0.5, of_reciprocal(lambda x: sqrt(x) * exp(x) * besselk(0, x))),
    "K1_FAR": ("sqrt(x) k1e(x), of 1 / x", 0, 0.5, of_reciprocal(lambda x: sqrt(x) * exp(x) * besselk(1, x))),
}


def fit(function, middle, radius):
    """Return the coefficients, highest first, of a polynomial in (x - middle) / radius."""
    angles = [pi * (k + 0.5) / NODES for k in range(NODES)]
    values = [function(middle + radius * mp.cos(angle)) for angle in angles]
    series = [mp.fdot(values, [mp.cos(n * it) for it in angles]) * (2 - (n == 0)) / NODES for n in range(NODES)]
    least = TOLERANCE * max(map(abs, values))
    assert abs(series[-1]) < least
    while abs(series[-1]) < least:
        series.pop()
    powers, current, previous = [0] * NODES, [1] + [0] * (NODES - 1), None
    for weight in series:
        powers = [total + weight * term for total, term in zip(powers, current, strict=True)]
        raised = [0, *current[:-1]]
        current, previous = [2 * a - b for a, b in zip(raised, previous, strict=True)] if previous else raised, current
    return [float(power) for power in reversed(powers[: len(series)])]


def main():
    print('"""Polynomials for the special functions. tests/tracer/special/fit.py writes this file."""\n')
    print("from bytewarp.tracer.library.special.polynomial import Polynomial\n\n# fmt: off")
    print(f"DIGAMMA_ROOT = {float(DIGAMMA_ROOT)}, {float(DIGAMMA_ROOT - float(DIGAMMA_ROOT))}")
    print('"""The positive root of digamma, as a sum of two floats."""')
    for name, (meaning, low, high, function) in FITS.items():
        middle, radius = (low + high) / 2, (high - low) / 2
        numbers = " ".join(f"{number}," for number in fit(function, mp.mpf(middle), mp.mpf(radius)))
        print(f"{name} = Polynomial({middle}, {radius}, (\n{textwrap.indent(textwrap.fill(numbers, 116), '    ')}\n))")
        print(f'"""{meaning}."""')
    print("# fmt: on")


if __name__ == "__main__":
    main()
