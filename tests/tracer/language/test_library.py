import cmath
import math
import warnings

import numpy as np
import pytest

from bytewarp.tracer import library
from tests.tracer.language.oracle import agrees, launch

UNARY = "sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh atanh erf erfc"
UNARY += " gamma lgamma fabs floor ceil degrees radians isnan isinf isfinite"
BINARY = "atan2 pow hypot fmod remainder copysign log isclose"
UFUNCS = sorted({ufunc for ufunc in vars(np).values() if isinstance(ufunc, np.ufunc)}, key=lambda u: u.__name__)
UFUNCS = [ufunc for ufunc in UFUNCS if ufunc.signature is None and ufunc.__name__ != "isnat"]


def test_every_math_function_is_known():
    missing = [
        name
        for module in (math, cmath)
        for name, function in vars(module).items()
        if callable(function) and name[0] != "_" and library.implementation(function) is None
    ]
    assert missing == []


@pytest.mark.parametrize("dtype", [float, np.float32])
def test_math(dtype):
    unary, binary = (tuple(getattr(math, name) for name in names.split()) for names in (UNARY, BINARY))

    def f(x, y):
        return (
            *[function(x) for function in unary],
            *[function(y, x) for function in binary],
            *(
                math.acosh(y),
                math.ldexp(x, 3),
                *math.frexp(y),
                *math.modf(-y),
                math.hypot(x, y, 2),
                math.nextafter(x, y),
            ),
            *(
                math.dist((x, y), (1, 2)),
                math.fsum((x, y, -x)),
                math.sqrt(2) * x,
                math.floor(-y),
                math.trunc(float(-y)),
            ),
        )

    agrees(f, dtype(0.3), dtype(2.7), rtol=1e-14 if dtype is float else 2e-6)


def test_exact_math():
    def f(n, k, x):
        integers = math.gcd(n, k), math.lcm(n, -k), math.isqrt(n), math.isqrt(2**62 + n - 61), math.factorial(k)
        exact = math.fsum((1e100, x, -1e100, 1e-50)), math.ulp(x), math.nextafter(x, 0)
        return *integers, math.comb(n, 30) % 1000003, math.perm(n, 3), math.comb(k, n), *exact

    agrees(f, 60, 18, 1.5)


def test_math_keeps_float32_and_does_not_raise():
    def f(out, x):
        out[0] = type(math.sin(x)) is type(math.pow(x, 2)) is type(math.sin(np.float32(1))) is np.float32
        out[1:] = math.sqrt(-x), math.sqrt(-1), math.log(0.0)

    out = np.zeros(4)
    launch(f, out, np.float32(1))
    np.testing.assert_array_equal(out, [1, np.nan, np.nan, -np.inf])


def test_cmath():
    names = "exp log log10 sqrt sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh phase isnan isinf isfinite"
    functions = tuple(getattr(cmath, name) for name in names.split())

    def f(z):
        return (
            *[g(z) for g in functions],
            *cmath.polar(z),
            cmath.rect(z.real, z.imag),
            cmath.log(z, 3),
            cmath.isclose(z, z),
        )

    for z in (0.3 + 0.9j, -2.5 - 0.1j, complex(-4, 0.0), complex(-4, -0.0), 1e-9 + 3j):
        agrees(f, z, dtype=complex, rtol=1e-13, atol=1e-15)


@pytest.mark.parametrize("dtype", [np.int32, np.uint8, np.float16, np.float32, np.float64, np.complex128])
def test_ufuncs(dtype):
    values = {"i": [[7, 3], [-7, 2], [0, 5]], "u": [[7, 3], [0, 5]], "c": [[0.3 + 1j, 2 - 1j], [2 - 1j, 2 - 3j]]}
    x = np.array(values.get(np.dtype(dtype).kind, [[0.3, 2.5], [-7.5, 2], [0, -1], [np.nan, 1], [np.inf, 3]]), dtype)

    def flat(result):
        return result if isinstance(result, tuple) else (result,)

    def apply(ufunc, count, a, b):
        return flat(ufunc(*(a, b)[:count]))

    usable = []
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        for ufunc in UFUNCS:
            try:
                results = apply(ufunc, ufunc.nin, *x[0])
            except TypeError:
                continue
            usable.append((ufunc, ufunc.nin, tuple(map(type, results))))
        usable = tuple(usable)
        expected = [[r for ufunc, count, _ in usable for r in apply(ufunc, count, *row)] for row in x]

    def f(out, x):
        for i, (a, b) in enumerate(x):
            column = 0
            for ufunc, count, kinds in usable:
                for result, kind in zip(apply(ufunc, count, a, b), kinds, strict=True):
                    assert type(result) is kind
                    out[i, column] = result
                    column += 1

    out = np.zeros(np.shape(expected), complex)
    launch(f, out, x)
    columns = [(ufunc.__name__, kind) for ufunc, _, kinds in usable for kind in kinds]
    for column, (name, kind) in enumerate(columns):
        wanted = np.array([row[column] for row in expected], complex)
        keep = wanted.imag == wanted.imag if name != "reciprocal" else x[:, 0] != 0
        tolerance = 8 * np.finfo(kind).eps if issubclass(kind, np.inexact) else 0
        np.testing.assert_allclose(out[keep, column], wanted[keep], rtol=tolerance, err_msg=name)


def test_numpy_functions_and_limits():
    def f(x, n):
        return (
            *(
                np.where(x > 0, x, 0),
                np.clip(x, -1, 1),
                np.round(x, 1),
                np.isclose(x, 2.75),
                np.sinc(x),
                np.ldexp(x, n),
            ),
            *(np.int8(x), np.uint8(np.int32(-n)), np.float16(x), np.bool_(n), x.astype(np.int32), x.item(), np.sqrt(n)),
            *(np.finfo(x.dtype).eps, np.finfo(np.float16).max, np.iinfo(np.int16).min, np.pi, x.dtype == np.float32),
        )

    agrees(f, np.float32(2.75), 3, rtol=1e-6)


def test_missing_numpy_name_is_harmless(tmp_path):
    import subprocess
    import sys

    script = tmp_path / "script.py"
    script.write_text(
        "import numpy as np\ndel np.heaviside, np.sinc, np.swapaxes\nimport bytewarp as bw\n"
        "x = np.full(1, 4.0)\nbw.kernel(lambda x: x.fill(np.sqrt(x[0])))[1, 1](x)\nprint(x[0])"
    )
    assert subprocess.run([sys.executable, script], capture_output=True, text=True, check=True).stdout == "2.0\n"
