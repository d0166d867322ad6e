"""Arithmetic rounds as written, but for the step of a running sum, and under `fastmath`."""

import math
import re

import numpy as np
import pytest

import bytewarp as bw
from bytewarp import cuda
from bytewarp.kernels import BlockFFT, matmul
from tests.listings import opcodes

X = np.full(4, 0.1)
RESIDUE = 8.326672684688674e-19
"""What is left of `0.1 * 0.1 - 0.1 * 0.1` if only one of the products is rounded."""


def fused_steps(function, **options):
    return opcodes(bw.kernel(function, **options).compile(X, X.copy(), X.copy(), arch="sm_90"))["fma"]


def difference(a, b):
    return a * a - b * b


def cancellation(x, y, out):
    out[0] = difference(x[0], y[0])


def formula_in_a_loop(x, y, out):
    for i in range(len(x)):
        out[i] += x[i] * y[i]


def formula_of_three_terms(x, y, out):
    out[0] = x[0] * y[0] + x[1] * y[1] - x[2] * y[2]


def terms_that_cancel(x, y, out):
    total = 0.0
    for i in range(len(x)):
        total += difference(x[i], y[i])
    out[0] = total


def horner(x, y, out):
    total = 0.0
    for coefficient in x:
        total = total * y[0] + coefficient
    out[0] = total


def feedback(x, y, out):
    value = y[0]
    for rate in x:
        value += rate * value
    for k in bw.unroll(4):
        value -= x[k] * value
    out[0] = value


def feedback_in_memory(x, y, out):
    for rate in x:
        out[0] += rate * out[0]


def formula_on_a_local_array(x, y, out):
    row = bw.local(4, np.float64)
    for i in range(len(x)):
        for j in range(4):
            row[j] = x[j]
        for j in range(4):
            row[j] += x[i] * y[j]
        out[i] = row[i % 4]


@pytest.mark.parametrize(
    "function",
    [cancellation, formula_in_a_loop, formula_of_three_terms, terms_that_cancel, horner, feedback, feedback_in_memory],
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_formula_has_numpys_bits(function, dtype):
    kernel, random = bw.kernel(function), np.random.default_rng(0)
    for _ in range(20):
        x, y, out = (random.standard_normal(4).astype(dtype) for _ in range(3))
        expected = out.copy()
        function(x, y, expected)
        kernel[1, 1](x, y, out)
        np.testing.assert_array_equal(out, expected)


def test_a_formula_on_a_local_array_is_no_running_sum():
    assert fused_steps(formula_on_a_local_array) == 0 < fused_steps(formula_on_a_local_array, fastmath=True)


def carried(x, y, out):
    total = 0.0
    for i in range(len(x)):
        total += x[i] * y[i]
    out[0] = total


def guarded_and_nested(x, y, out):
    total = 0.0
    for a in x:
        for b in y:
            if a > 0:
                total = a * b + total
    out[0] = total


def through_the_built_in(x, y, out):
    out[0] = sum([x[k] * y[k] for k in bw.unroll(4)])


def in_a_local_array(x, y, out):
    totals = bw.local(4, np.float64)
    for j in range(4):
        totals[j] = 0
    for a in x:
        for j in range(4):
            totals[j] -= a * y[j]
    out[0] = totals[len(x) % 4]


def in_an_argument(x, y, out):
    for i in range(len(out)):
        for a in x:
            out[i] += a * y[i]


@pytest.mark.parametrize(
    "function", [carried, guarded_and_nested, through_the_built_in, in_a_local_array, in_an_argument]
)
def test_the_step_of_a_running_sum_is_fused(function):
    assert fused_steps(function) > 0 == fused_steps(function, passes=[])


def test_each_step_of_an_unrolled_sum_is_fused():
    def unrolled(x, y, out):
        total = out[1]
        for k in bw.unroll(4):
            total += x[k] * y[k]
        out[0] = total + x[0] * y[1]

    assert fused_steps(unrolled) == 4


def test_fastmath_and_numba_fuse_everywhere():
    for kernel in (bw.kernel(cancellation, fastmath=True), cuda.jit(cancellation)):
        kernel[1, 1](X, X.copy(), out := np.zeros(1))
        assert abs(out[0]) == RESIDUE


def test_fastmath_on_a_function_leaves_its_caller_alone():
    fast, square = bw.fastmath(difference), bw.fastmath(lambda a: a * a)

    @bw.kernel
    def kernel(x, out):
        a, b = x[0], x[1]
        out[:] = fast(a, b=b), bw.fastmath(difference)(a, b), difference(a, b), square(a) - square(b)

    kernel[1, 1](X, out := np.ones(4))
    assert abs(out).tolist() == [RESIDUE, RESIDUE, 0, 0] and fast(0.1, 0.1) == 0


def test_a_block_fft_fuses_only_its_own_arithmetic():
    plan, short = BlockFFT(8, np.complex128, points=8), BlockFFT(2, np.complex128)

    def transform(x, y, out):
        out[0] = plan.forward([x[i] for i in bw.unroll(8)], 0, None)[1].real

    @bw.kernel
    def squares(x, out):
        out[0] = short.forward([x[0] * x[0], x[1] * x[1]], 0, None)[1].real

    squares[1, 1](X, out := np.ones(1))
    assert out[0] == 0 and fused_steps(transform) > 0


def test_an_epilogue_rounds_as_written_unless_it_asks():
    def epilogue(total, row, column):
        return difference(total, total * (1 + row))

    a, b = np.full((1, 1), 0.1), np.ones((1, 1))
    assert np.asarray(matmul(a, b, epilogue=epilogue))[0, 0] == 0
    assert abs(np.asarray(matmul(a, b, epilogue=bw.fastmath(epilogue)))[0, 0]) == RESIDUE


@pytest.mark.parametrize("backend", ["nvptx", "nvvm"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_assembler_is_left_nothing_to_fuse(backend, dtype):
    """ptxas may fuse a product and a sum only if they name no rounding mode."""
    x = np.zeros(4, dtype)
    ptx = bw.kernel(formula_of_three_terms, backend=backend).compile(x, x, x.copy(), arch="sm_90").ptx
    found = re.findall(r"\b(add|sub|mul|fma|mad)(\.rn)?\.f(?:32|64)", ptx)
    assert sorted(found) == [("add", ".rn"), *[("mul", ".rn")] * 3, ("sub", ".rn")]


@pytest.mark.parametrize("fastmath", [False, True])
def test_a_sum_of_one_and_tanh_is_close_and_a_small_tanh_is_kept(fastmath):
    @bw.kernel(fastmath=fastmath)
    def sums(x, out):
        if (i := bw.global_id()) < len(x):
            out[0, i], out[1, i], out[2, i] = 1 + math.tanh(x[i]), 1 - np.tanh(x[i]), math.tanh(-x[i])

    sizes = np.concatenate([np.linspace(0, 10, 100_001), np.geomspace(1e-30, 3e38, 10_000), [np.inf, np.nan]])
    x = np.concatenate([sizes, -sizes]).astype(np.float32)
    out, exact = np.empty((3, len(x)), np.float32), np.tanh(x.astype(float))
    sums.over(len(x))(x, out)
    np.testing.assert_allclose(out[:2], [1 + exact, 1 - exact], rtol=0, atol=4e-7)
    np.testing.assert_allclose(out[2], -exact, rtol=4e-7)
    assert (out[:2, 0] == 1).all() and 0 <= np.nanmin(out[:2]) and np.nanmax(out[:2]) <= 2
    assert ("fast_exp2" in opcodes(sums.compile(x, out, arch="sm_90"))) == fastmath


def test_only_fastmath_approximates_one_plus_erf():
    def normal(x, out):
        out[0] = 1 + math.erf(x[0])

    x = np.zeros(1, np.float32)
    for fastmath in (False, True):
        assert ("absolute=True" in bw.kernel(normal, fastmath=fastmath).compile(x, x, arch="sm_90").mir) == fastmath
