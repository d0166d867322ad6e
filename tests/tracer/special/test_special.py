"""The functions of scipy.special give SciPy's values, dtypes and edge values."""

import itertools
import subprocess
import sys

import numpy as np
import pytest

import bytewarp as bw
from tests.tracer.language.test_numpy_library import matches, numbers

special = pytest.importorskip("scipy.special")

EDGES = [0.0, -0.0, 1.0, -1.0, 2.0, -2.0, 0.5, -3.0, np.inf, -np.inf, np.nan]
SIZES = np.concatenate([np.geomspace(1e-30, 600, 150), np.linspace(0.01, 30, 301)])
UNARY = """erf erfc erfcx erfinv erfcinv ndtr ndtri log_ndtr expit logit log_expit gamma gammaln gammasgn rgamma digamma
entr expm1 log1p exprel cosm1 cbrt exp2 exp10 j0 j1 y0 y1 i0 i1 i0e i1e k0 k1 k0e k1e""".split()
BINARY = "xlogy xlog1py rel_entr kl_div huber pseudo_huber boxcox boxcox1p beta betaln gammainc gammaincc".split()
NEAR_ZEROS = "j0 j1 y0 y1 gammaln digamma betaln kl_div cosm1".split()
"""At the zeros of these, SciPy too has only a small absolute error."""


@bw.kernel
def apply(function, out, *columns):
    i = bw.global_id()
    if i < len(out):
        out[i] = value = function(*[column[i] for column in columns])
        assert value.dtype == out.dtype


def check(name, *columns, rtol=1e-12):
    function = getattr(special, name)
    with np.errstate(all="ignore"):
        expected = function(*columns)
    out = np.empty_like(expected)
    apply.over(len(out))(function, out, *columns)
    atol = rtol / 100 if name in NEAR_ZEROS else 100 * np.finfo(out.dtype).smallest_normal
    wrong = ~np.isclose(out, expected, rtol, atol, equal_nan=True)
    assert np.stack([*columns, out, expected], 1)[wrong].tolist() == []


def grid(*axes):
    return np.array([*itertools.product(*axes)]).T.copy()


@pytest.mark.parametrize("name", UNARY)
def test_functions_of_one_number(name):
    tails = [*np.geomspace(1e-300, 0.4, 60), *(1 - np.geomspace(1e-15, 0.5, 60))]
    rtol = 1e-11 if name == "digamma" else 1e-12  # SciPy's loses digits near a pole.
    check(name, np.concatenate([EDGES, SIZES, -SIZES * 0.997, tails]), rtol=rtol)


@pytest.mark.parametrize("name", BINARY)
def test_functions_of_two_numbers(name):
    values = [*EDGES, -2.5, -0.3, 1e-9, 0.01, 0.4, 1.2, 3.7, 9.5, 11.0, 60.0, 66.6, 150.0]
    check(name, *grid(values, values))


def test_the_incomplete_functions_take_large_parameters():
    a, deviations = grid([300.0, 2e4, 2e5], np.linspace(-4, 4, 17))
    for name in "gammainc", "gammaincc", "chdtr", "chdtrc":
        check(name, a, a + deviations * np.sqrt(a))
    shapes = [0.01, 0.5, 1.0, 3.0, 12.5, 400.0, -1.0, np.nan]
    check("betainc", *grid(shapes, shapes, [*EDGES, 1e-6, 0.03, 0.48, 0.9, 0.999]))


@pytest.mark.parametrize("name", ["erf", "expit", "logit", "log_expit", "gammaln", "ndtri", "i0e"])
def test_float32_stays_float32(name):
    check(name, np.concatenate([EDGES, np.linspace(-8.05, 8, 200)]).astype(np.float32), rtol=2e-5)


@pytest.mark.parametrize("dtype", [np.int8, np.float16])
def test_other_types_are_promoted_as_in_scipy(dtype):
    check("erfc", np.arange(4, dtype=dtype), rtol=1e-6)


def test_a_python_number_meets_float32_as_in_scipy():
    x, out = np.ones(1, np.float32), special.xlogy(np.ones(1, np.float32), 2.0) * 0
    apply[1, 1](lambda x: special.xlogy(x, 2.0), out, x)
    assert out[0] == pytest.approx(np.log(2))


def test_complex_numbers_are_refused():
    with pytest.raises(bw.CompileError, match="only real numbers"):
        apply[1, 1](special.erf, np.zeros(1, complex), np.zeros(1, complex))


def test_looking_a_function_up_does_not_import_scipy():
    program = "import sys, bytewarp.tracer.library.special.lookup; raise SystemExit('scipy' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_they_take_array_values():
    def normalise(rows, out):
        out[0], out[1] = special.erf(rows[0] / 2), special.softplus(rows[1])
        special.xlogy(rows[0], rows[1], out=out[2])

    rows, out, expected = np.arange(1.0, 7).reshape(2, 3), np.zeros((3, 3)), np.zeros((3, 3))
    normalise(rows, expected)
    bw.kernel(normalise)[1, 1](rows, out)
    np.testing.assert_allclose(out, expected, 1e-14)


@pytest.mark.parametrize(("dtype", "length"), [(np.float32, 3), (np.float64, 300)])
def test_softmax_and_its_kin(dtype, length):
    def normalise(x):
        whole = special.softmax(x[0]), special.log_softmax(x[0]), special.logsumexp(x[0])
        rows = special.softmax(x, 1), special.log_softmax(x, axis=-1), special.logsumexp(x, 1)
        return *whole, *rows, special.logsumexp(x, axis=0, keepdims=True)

    x = numbers((4, length), dtype)
    x[1, 0], x[2], x[3, 1] = 1e4, -np.inf, np.inf
    matches(normalise, x, rtol=1e-5 if dtype is np.float32 else 1e-12)


def test_logsumexp_of_integers_does_not_wrap():
    matches(lambda x: (special.logsumexp(x),), np.uint8([1, 100, 99]))
