"""Infinities, nans and signed zeros in complex arithmetic, as Python and NumPy give them."""

import cmath
import itertools
import math
import operator

import numpy as np
import pytest

from tests.tracer.language.oracle import launch

PARTS = [0.0, -0.0, 0.5, -1.0, 2.0, math.inf, -math.inf, math.nan]
PLANE = np.array([complex(*parts) for parts in itertools.product(PARTS, PARTS)])
SHARED_NAMES = "exp log log10 sqrt sinh cosh tanh sin cos tan"
INVERSES = "sin cos tan sinh cosh tanh"


def compare(functions, left, right, signed_zeros=True):
    """Check each function on each pair. Where Python raises or C leaves a sign open, any answer will do."""

    def apply(out, left, right):
        for i in range(len(left)):
            for k, function in enumerate(functions):
                out[k, i] = function(left[i], right[i])

    out = np.zeros((len(functions), len(left)), complex)
    launch(apply, out, left, right)
    wrong = []
    for (k, function), (i, pair) in itertools.product(enumerate(functions), enumerate(zip(left, right, strict=True))):
        try:
            with np.errstate(all="ignore"):
                wanted = complex(function(*pair))
        except (ArithmeticError, ValueError):
            continue
        is_open = not all(np.isfinite(side.imag) and not np.isnan(side.real) for side in pair) or wanted != wanted
        for got, part in ((out[k, i].real, wanted.real), (out[k, i].imag, wanted.imag)):
            if is_open and (part == 0 or (math.isinf(part) and wanted != wanted)):
                got, part = abs(got), abs(part)
            same_sign = part != 0 or not signed_zeros or math.copysign(1, got) == math.copysign(1, part)
            if not (np.isclose(got, part, 1e-5, 1e-6, equal_nan=True) and same_sign):
                wrong.append(f"{k}: {pair} gives {out[k, i]}, not {wanted}")
    assert not wrong, "\n".join(wrong[:20])


def pairs(left, right):
    return np.repeat(left, len(right)), np.tile(right, len(left))


def test_cmath():
    names = [*SHARED_NAMES.split(), *(f"a{name}" for name in INVERSES.split()), "phase"]
    compare([lambda z, _, name=name: getattr(cmath, name)(complex(z)) for name in names], PLANE, PLANE)


def test_cmath_of_two_arguments():
    compare([lambda z, _: cmath.rect(z.real, z.imag), lambda z, _: cmath.isclose(complex(z), z)], PLANE, PLANE)


def test_ufuncs():
    names = [*SHARED_NAMES.split(), *(f"arc{name}" for name in INVERSES.split())]
    names += ["exp2", "log2", "expm1", "log1p", "reciprocal", "square"]
    compare([lambda z, _, name=name: getattr(np, name)(z) for name in names], PLANE, PLANE)


@pytest.mark.parametrize("python", [False, True])
def test_operators_with_a_real_operand(python):
    def on(function):
        return (lambda z, x: function(complex(z), float(x))) if python else function

    forwards = [operator.add, operator.sub, operator.mul, operator.truediv]
    backwards = [lambda z, x, f=f: f(x, z) for f in forwards[1:3]]
    compare([on(f) for f in (*forwards, *backwards, lambda z, _: 2 * z)], *pairs(PLANE, np.array(PARTS)))


@pytest.mark.parametrize("python", [False, True])
def test_operators(python):
    def on(function):
        return (lambda z, w: function(complex(z), complex(w))) if python else function

    compare([on(operator.mul), on(operator.truediv)], *pairs(PLANE, PLANE))
    exponents = np.array([*PLANE[::3], 1, 2, 3, 5, -2, 200])
    compare([on(operator.pow)], *pairs(PLANE, exponents), signed_zeros=False)
