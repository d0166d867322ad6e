"""A math function gives the true result wherever the float type can hold it."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest

import bytewarp as bw
from bytewarp.tracer.library import exact_math

DTYPES = [np.float32, np.float64]


def powers(info):
    for root, degree, count in itertools.product([*range(1, 13), 0.5, 0.75, 1.5], (1, 2, 4), range(-9, 34)):
        yield Fraction(root) ** degree, Fraction(count, degree), Fraction(root) ** count
    yield from ((-3, count, (-3) ** count) for count in range(12))
    yield from ((2, count, Fraction(2) ** count) for count in range(info.minexp, info.maxexp))


def binary_powers(info):
    return ((count, Fraction(2) ** count) for count in range(info.minexp - info.nmant, info.maxexp))


def scales(info, degree):
    return [Fraction(2) ** (exponent // degree) for exponent in (0, info.minexp - info.nmant + 3, info.maxexp - 40)]


def roots(degree):
    return lambda info: (
        ((root * scale) ** degree, root * scale) for root in range(1, 3000) for scale in scales(info, degree)
    )


def triangles(info):
    for m, n, scale in itertools.product([*range(2, 60), 2001, 30_000_001], range(1, 40), scales(info, 1)):
        yield (m * m - n * n) * scale, 2 * m * n * scale, (m * m + n * n) * scale


def boxes(info):
    for a, b, c, scale in itertools.product(*[range(1, 12)] * 3, scales(info, 1)):
        yield [it * scale for it in (a * a + b * b - c * c, 2 * a * c, 2 * b * c, a * a + b * b + c * c)]


CASES = {
    "pow": (powers, exact_math.power, math.pow, np.power, lambda a, b: a**b),
    "exp2": (binary_powers, exact_math.exp2, math.exp2, np.exp2),
    "log2": (lambda info: (pair[::-1] for pair in binary_powers(info)), exact_math.log2, math.log2, np.log2),
    "log10": (lambda info: ((10**count, count) for count in range(23)), exact_math.log10, math.log10, np.log10),
    "sqrt": (roots(2), None, math.sqrt, np.sqrt, lambda a: a**0.5),
    "cbrt": (roots(3), exact_math.cube_root, math.cbrt, np.cbrt),
    "hypot": (triangles, exact_math.norm, math.hypot, np.hypot),
    "hypot of three": (boxes, exact_math.norm, math.hypot, lambda *sides: math.dist(sides, (0, 0, 0))),
}


def table(name, dtype):
    """Return a column for each argument, and one for the result, of the cases in which `dtype` holds them all."""
    largest = Fraction(float(np.finfo(dtype).max))
    cases = CASES[name][0](np.finfo(dtype))
    exact = [case for case in cases if all(abs(it) <= largest and float(dtype(float(it))) == it for it in case)]
    return np.array(exact, np.float64).astype(dtype).T


@bw.kernel
def apply(functions: bw.Const, columns, out):
    if (i := bw.global_id()) < out.shape[1]:
        for row in bw.unroll(len(functions)):
            out[row, i] = functions[row](*[column[i] for column in columns])


def results(functions, columns):
    out = np.empty((len(functions), len(columns[0])), columns[0].dtype)
    apply.over(out.shape[1])(functions, tuple(map(np.ascontiguousarray, columns)), out)
    return out


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", CASES)
def test_an_exact_result_is_found(name, dtype):
    *arguments, expected = table(name, dtype)
    for found in results(CASES[name][2:], arguments):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["pow", "log2", "log10", "cbrt", "hypot"])
def test_a_correction_mends_an_estimate_that_is_some_units_off(name, dtype):
    *arguments, expected = table(name, dtype)
    for units in (-3, 3):
        (found,) = results(CASES[name][1:2], [expected * dtype(1 + units * np.finfo(dtype).eps), *arguments])
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["pow", "exp2", "log2", "log10", "cbrt", "hypot"])
def test_a_correction_spoils_no_other_result(name, dtype):
    info, ufunc = np.finfo(dtype), CASES[name][3]
    sizes = [0, info.smallest_subnormal, info.tiny, 1e-19, 0.1, 0.5, 1, 1.0001, 1.5, 2, 7, 1e3, 1e19, info.max, np.inf]
    values = np.array([*sizes, *np.negative(sizes), np.nan], dtype)
    arguments = [grid.ravel() for grid in np.meshgrid(*[values] * ufunc.nin)]
    with np.errstate(all="ignore"):
        expected = ufunc(*arguments)
    (found,) = results(CASES[name][1:2], [expected, *arguments])
    np.testing.assert_allclose(found, expected, rtol=2 * info.eps, atol=0)
    assert (np.signbit(found) == np.signbit(expected))[~np.isnan(expected)].all()


@pytest.mark.parametrize("name", ["pow", "exp2", "log2", "log10", "cbrt", "hypot"])
def test_the_gpu_gets_the_correction_unless_fastmath_waives_it(name):
    column = np.ones(1, np.float32)
    arguments = CASES[name][2:3], (column,) * CASES[name][3].nin, np.ones((1, 1), np.float32)
    exact, fast = (apply.with_options(fastmath=it).compile(*arguments, arch="sm_90") for it in (False, True))
    assert exact.stages["expand"].count(" = ") > fast.stages["expand"].count(" = ") and ".f64" not in exact.ptx
