"""Numba's types and values. The expected ones were read from numba-cuda 0.30.4's type inference and PTX."""

import math

import numpy as np
import pytest
from numpy import complex64, complex128, float16, float32, float64, int8, int32, int64, uint8, uint32, uint64

import bytewarp as bw
from bytewarp import cuda

I32, U8, U32, U64, F32 = int32(2**31 - 1), uint8(200), uint32(5), uint64(2**63 + 2), float32(2.5)
NAN = float32("nan")

EXPRESSIONS = [
    (lambda x: x + x, [I32], int64(2**32 - 2)),
    (lambda x: x + x, [U8], uint64(400)),
    (lambda x, y: x + y, [U64, int64(1)], int64(-(2**63) + 3)),
    (lambda x: x - 6, [U32], int64(-1)),
    (lambda x: x + x, [np.True_], int64(2)),
    (lambda x: x & x, [np.True_], np.True_),
    (lambda x: x >> 1, [U64], uint64(2**62 + 1)),
    (lambda x: x << 1, [I32], int64(2**32 - 2)),
    (lambda x: x & 0xFFFFFFFFFFFFFFFF, [U64], U64),
    (lambda x: x * 0x9E3779B97F4A7C15, [int64(1)], int64(-7046029254386353131)),
    (lambda x: -x, [U32], uint64(2**32 - 5)),
    (lambda x: ~x, [U8], uint64(55)),
    (lambda x: ~(x > 0), [U8], np.False_),
    (lambda x: abs(x), [int8(-3)], int8(3)),
    (lambda x: x / x, [U8], float64(1)),
    (lambda x, y: x // y, [int64(7), int64(0)], int64(0)),
    (lambda x: x % -2, [U32], int64(-1)),
    (lambda x: x * 0.1, [F32], float64(0.25)),
    (lambda x: x * 2, [F32], float64(5)),
    (lambda x, y: x * y, [F32, int8(2)], float32(5)),
    (lambda x: x + x, [float16(1.5)], float16(3)),
    (lambda x: x > 0.1, [float32(0.1)], np.True_),
    (lambda x: x**2, [F32], float32(6.25)),
    (lambda x: x**5, [int32(3)], int64(243)),
    (lambda x: x**-2, [float32(2)], float32(0.25)),
    (lambda x, y: x**y, [F32, int64(3)], float32(15.625)),
    (lambda x, y: x**y, [int64(2), int64(-1)], int64(0)),
    (lambda x: x**0.5, [float32(4)], float64(2)),
    (lambda x: x * 2.0, [complex64(1j)], complex128(2j)),
    (lambda x: complex(x, x), [F32], complex64(2.5 + 2.5j)),
    (lambda x: float(x), [F32], F32),
    (lambda x: int(x), [U32], U32),
    (lambda x: int(-x), [F32], int64(-2)),
    (lambda x: isinstance(x + 1, int), [U32], np.True_),
    (lambda x: round(x), [F32], int64(2)),
    (lambda x: math.sqrt(x), [float32(4)], float32(2)),
    (lambda x: math.sqrt(x), [int32(4)], float64(2)),
    (lambda x: math.floor(x), [F32], float32(2)),
    (lambda x: math.ceil(x / 2), [U32], float64(3)),
    (lambda x: math.copysign(x, -1.0), [F32], float64(-2.5)),
    (lambda x: math.pow(x, 2), [F32], float64(6.25)),
    (lambda x: np.minimum(x, 1.0), [F32], float64(1)),
    (lambda x: max(x, 0), [F32], float64(2.5)),
    (lambda x, y: max(x, y), [NAN, F32], F32),
    (lambda x, y: min(x, y), [U32, int32(-1)], int64(-1)),
    (lambda x: x if x > 0 else 0, [F32], float64(2.5)),
    (lambda x: x if x > 0 else 0, [U64], float64(2**63)),
    (lambda x: cuda.types.int32(0xFFFFFFFF), [U8], int32(-1)),
    (lambda x: np.uint8(x * 2), [U8], uint8(144)),
    (lambda x: x.view(cuda.types.uint32), [float32(1)], uint32(0x3F800000)),
    (lambda x: cuda.threadIdx.x, [U8], int32(0)),
    (lambda x: cuda.laneid, [U8], int32(0)),
    (lambda x: cuda.gridsize(1), [U8], int64(1)),
    (lambda x: cuda.ballot_sync(1, True), [U8], int32(1)),
    (lambda x: cuda.popc(x), [U32], uint32(2)),
    (lambda x: cuda.clz(x), [uint8(5)], uint8(5)),
    (lambda x: cuda.ffs(x), [int64(-8)], uint32(4)),
    (lambda x: cuda.ffs(x), [int32(0)], uint32(0)),
    (lambda x: cuda.brev(x), [int32(1)], uint32(2**31)),
    (lambda x: cuda.fma(x, x, 1), [F32], float64(7.25)),
    (lambda x: cuda.selp(x > 3, x, -x), [F32], -F32),
    (lambda x: cuda.cbrt(x), [float32(8)], float32(2)),
    (lambda x: cuda.float32x2(x, 3).y, [U8], float32(3)),
    (lambda x: cuda.fp16.hfma(x, x, 1), [float16(1.5)], float16(3.25)),
]


@pytest.mark.parametrize("rows", [EXPRESSIONS[start::4] for start in range(4)])
def test_expressions_have_the_types_and_values_that_they_have_in_numba(rows):
    functions = tuple(function for function, _, _ in rows)

    @cuda.jit
    def evaluate(arguments, results, same_type):
        for row in bw.unroll(len(functions)):
            value = functions[row](*arguments[row])
            results[row][0], same_type[row] = value, value.dtype == results[row].dtype

    results = tuple(np.zeros(1, expected.dtype) for _, _, expected in rows)
    same_type = np.zeros(len(rows), bool)
    evaluate[1, 1](tuple(tuple(arguments) for _, arguments, _ in rows), results, same_type)
    found = zip(rows, results, same_type, strict=True)
    wrong = [
        (row[0].__code__.co_firstlineno, value[0], same) for row, value, same in found if value[0] != row[2] or not same
    ]
    assert wrong == []


def test_the_loose_habits_of_real_kernels_compile():
    @cuda.jit
    def loose(first, second, flag, out):
        if flag:
            maybe, chosen = 1, first
        else:
            chosen = second
        total = 0
        for i in range(math.ceil(len(chosen) / 2)):
            i = i + 0.5
            total += i * chosen[-1]
        out[0], out[1] = total, maybe
        first[0] = 0x1FF

    first, out = np.array([1, 2, 3], uint8), np.zeros(2)
    loose[1, 1](first, np.ones(8, uint8)[::2], True, out)
    assert out.tolist() == [6, 1] and first[0] == 255


def test_one_helper_has_each_dialects_types():
    def double(x):
        return x + x

    def store(x, out):
        out[0] = double(x)

    out = np.zeros(1, int64)
    cuda.jit(store)[1, 1](U8, out)
    assert out[0] == 400
    bw.kernel(store)[1, 1](U8, out)
    assert out[0] == 144


def test_fastmath_applies_to_its_own_function_only():
    def sine(x):
        return math.sin(x)

    exact, rough = cuda.jit(sine, device=True), cuda.jit(sine, device=True, fastmath=True)

    def both(x):
        x[0], x[1] = exact(x[0]), rough(x[1])

    assert cuda.compile_ptx(both, "(f4[:],)", cc=(9, 0))[0].count("sin.approx") == 1
    assert "div.approx" in cuda.compile_ptx(lambda x: x.fill(x[0] / x[1]), "(f4[:],)", fastmath=True)[0]


def test_a_ufunc_fills_an_output_array():
    @cuda.jit
    def fill(x, sines, angles, halves):
        np.sin(x, sines)
        np.arctan2(sines[:, :1], x[0], angles)
        np.multiply(x[1], 0.5, halves)

    x = np.arange(6.0).reshape(2, 3)
    sines, angles, halves = np.zeros_like(x), np.zeros_like(x), np.zeros(3, int32)
    fill[1, 1](x, sines, angles, halves)
    np.testing.assert_allclose(sines, np.sin(x))
    np.testing.assert_allclose(angles, np.arctan2(np.sin(x[:, :1]), x[0]))
    assert halves.tolist() == [1, 2, 2]


def test_a_ufunc_refuses_inputs_that_do_not_broadcast():
    negate = cuda.jit(lambda x, out: np.negative(x, out)[:0].fill(0))
    with pytest.raises(bw.KernelError, match="does not broadcast"):
        negate[1, 1](np.ones(2), np.ones(3))
    with pytest.raises(bw.CompileError, match="more axes"):
        negate[1, 1](np.ones((2, 3)), np.ones(3))


def test_isinstance_takes_type_objects():
    @cuda.jit
    def classify(x, out):
        out[0], out[1] = isinstance(x, cuda.float32), isinstance(x, (cuda.int32, cuda.float64))

    for value, expected in (F32, [True, False]), (I32, [False, True]), (1.5, [False, True]), (1, [False, False]):
        classify[1, 1](value, out := np.zeros(2, bool))
        assert out.tolist() == expected
