import itertools
import operator
import re

import ml_dtypes
import numpy as np
import pytest

import bytewarp as bw
from tests.tracer.language.oracle import agrees, fails, launch, refused, same

INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]
SMALL_FLOATS = [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
COMPARISONS = operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne
ARITHMETIC = operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod


def samples(dtype):
    if dtype in INTEGERS:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        return np.array([v for v in (0, 1, 2, 7, 9, 63, 64, -1, -4, -9, low, high) if low <= v <= high], dtype)
    with np.errstate(all="ignore"):
        return np.array([0.0, -0.0, 1, -1, 0.1, 1.5, -2.5, 7, 300, 1e-7, 1e30, np.inf, -np.inf, np.nan]).astype(dtype)


def table(operations, left, right, dtype):
    def f(out, x, y):
        for i, a in enumerate(x):
            for j, b in enumerate(y):
                for k, operation in enumerate(operations):
                    out[i, j, k] = operation(a, b)

    same(f, np.zeros((len(left), len(right), len(operations)), dtype), left, right)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_operators(dtype):
    others = operator.and_, operator.or_, operator.xor, operator.lshift, operator.rshift, min, max
    unary = (
        lambda a, b: -a,
        lambda a, b: ~a,
        lambda a, b: abs(a),
        lambda a, b: a ** (b & 7),
        lambda a, b: a // 7 + a % 8,
    )
    table((*ARITHMETIC, *COMPARISONS, *others, *unary), samples(dtype), samples(dtype), dtype)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_float_operators(dtype):
    exact = ARITHMETIC if dtype is not ml_dtypes.bfloat16 else ARITHMETIC[:3]
    table((*exact, operator.truediv, *COMPARISONS, min, max), samples(dtype), samples(dtype), dtype)


@pytest.mark.parametrize(
    "pair", [(np.uint64, np.int64), (np.int8, np.uint32), (np.uint8, np.int8), (np.int32, np.float32)]
)
def test_mixed_comparisons(pair):
    table(COMPARISONS, samples(pair[0]), samples(pair[1]), bool)


def test_promotion_is_numpys():
    dtypes = [np.bool_, *INTEGERS[:7], np.float16, np.float32, np.float64, np.complex64]
    weak = True, 1, 1.0, 1j
    pairs = list(itertools.product([dtype(1) for dtype in dtypes], [*(dtype(1) for dtype in dtypes), *weak]))
    expected = tuple((type(a + b), type(a / b)) for a, b in pairs)

    def f(out, values):
        results = [(type(a + b), type(a / b)) for a in values[:-4] for b in values]
        out[0] = tuple(results) == expected

    out = np.zeros(1)
    launch(f, out, (*(dtype(1) for dtype in dtypes), *weak))
    assert out[0]


@pytest.mark.parametrize("dtype", SMALL_FLOATS)
def test_small_floats_round_as_numpy_does(dtype):
    def f(narrow, wide, x):
        for i in range(len(x)):
            narrow[i] = x[i]
            wide[i] = narrow[i] + narrow[i] * narrow[i]

    x = np.concatenate([np.random.default_rng(0).normal(0, 30, 200), [0, 1e-3, 460, 470, 7e4, np.inf]]).astype("f4")
    same(f, np.zeros(len(x), dtype), np.zeros(len(x)), x)
    assert agrees(lambda v: (v[0] + v[1],), np.array([1.5, 0.25], dtype))[0] == 1.75


def test_python_numbers():
    def f(a, b, x):
        return (
            *(a // b, a % b, *divmod(-a, b), a / b, a**3, 2**b, a << b, a >> 70, -a & 255, a * 2**31 // 2**30, b**-1),
            *(x // 0.1, x % -0.3, round(x), round(x, 1), round(a, -1), int(-x), float(a), a + True, pow(a, 77, 1001)),
            *(a.bit_length(), a.bit_count(), x.is_integer(), (a < b) + (a < b), 2**53 + 1 + a - a == 2.0**53 + x - x),
        )

    agrees(f, -9, 4, 2.5)
    agrees(f, 125, 3, 0.35)


def test_cases_that_other_compilers_get_wrong():
    assert agrees(lambda h: ((h[0] + h[0]) >> 1,), np.array([0x80000001], np.uint32))[0] == 1
    assert agrees(lambda t: ((t[0] + 1) > t[0],), np.array([2**62], np.uint64))[0]
    assert not agrees(lambda a: (a[0] == 259,), np.array([3], np.uint8))[0]
    assert agrees(lambda a: (a[0],), np.array([250], np.uint8), dtype=np.float32)[0] == 250
    assert list(agrees(lambda a: (a[0] // a[1], a[0] % a[1]), np.array([-9, 4], np.int32))) == [-3, 3]
    assert agrees(lambda x: (x[0] * 0.1,), np.ones(1))[0] == 0.1
    refused(lambda a: print(a[0] + 300), np.array([3], np.uint8), match="300 does not fit uint8")
    refused(lambda a, b: print(a + b), np.uint64(1), np.int64(1), match="no integer type holds both")


def test_folder_agrees_with_code():
    def f(out, constant: bw.Const, argument):
        out[0], out[1] = constant % 4.0, argument % 4.0
        out[2], out[3] = constant / 0, argument / 0

    out = np.zeros(4)
    launch(f, out, -1.0, -1.0)
    assert list(out) == [3, 3, -np.inf, -np.inf]


def test_narrow_code_stays_narrow():
    @bw.kernel
    def f(x, h):
        total = 0.0
        for j in range(len(x)):
            total += 0.25 * x[j]
        x[0] = total
        h[0] = (h[0] + h[0]) >> 1

    ptx = f.compile(np.ones(4, np.float32), np.ones(1, np.uint32), arch="sm_90").ptx
    assert "f64" not in ptx
    assert not re.search(r"shr\.[usb]64", ptx)


def test_run_time_failures():
    fails(lambda a, n: print(a[0] + n), np.zeros(1, np.uint8), 300, match="300 does not fit uint8")
    fails(lambda a, n: a.fill(n), np.zeros(1, np.uint8), -1, match="-1 does not fit uint8")
    fails(lambda n: print(1 // n), 0, match="ZeroDivisionError")
    fails(lambda n: print(1 << n), -1, match="negative shift")
    fails(lambda n: print(2**n), -1, match="negative power")
    fails(lambda x: print(int(x)), float("nan"), match="cannot convert nan")


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_complex(dtype):
    def f(z, w):
        a, b = z
        total = 0
        for item in z:
            total += item
        return (
            *(a + b, a - 2, 2 - a, a * b, a / b, 2 / a, a * 0.5, -a, abs(a), a.conjugate(), a**2, a**-2, a**b, total),
            *(a == b, a != b, w * w / (w + 1), complex(a.real, 2), dtype(b.imag, a.real), bool(a), a * w),
        )

    agrees(f, np.array([1 + 2j, -0.5 + 3j], dtype), 2 - 1j, dtype=complex, rtol=20 * np.finfo(dtype).eps)


def test_narrow_accumulator_warns():
    def f(x):
        total = 0.0
        for j in range(len(x)):
            total += x[j]
        x[0] = total

    with pytest.warns(UserWarning, match=r"total = np\.float32\(0\.0\)"):
        launch(f, np.ones(4, ml_dtypes.bfloat16))


def test_the_least_int16_wraps_when_negated():
    assert list(agrees(lambda x: (-x[0], abs(x[1]), 0 - x[0]), np.full(2, -32768, np.int16), dtype=int)) == [-32768] * 3


@pytest.mark.parametrize("narrow", [np.uint8, np.uint16, np.uint32])
def test_low_bits_of_a_float_are_stored_as_bits(narrow):
    def f(out, double, single):
        out[0] = narrow((double[0] + 1).view(np.uint64))
        out[1] = narrow((single[0] + 1).view(np.uint32))
        out[2] = narrow(np.float16(single[0]).view(np.uint16))
        out[3] = narrow((double[0] * 3).view(np.uint64))

    same(f, np.zeros(4, narrow), np.array([7.1]), np.array([7.1], np.float32))


@pytest.mark.parametrize("modulus", [1, 1009, -1009, 2**63 - 25])
def test_a_negative_power_with_a_modulus_is_that_of_the_inverse(modulus):
    agrees(lambda a, m: (pow(a, -1, m), pow(-a, -5, m), pow(1, -1, m)), 3**39, modulus, dtype=np.int64)
    fails(lambda a, out: out.fill(pow(a, -1, 10)), 4, np.zeros(1), match="not invertible")
