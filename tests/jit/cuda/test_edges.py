"""Numba kernels at the edges: of their arrays, of the floats, and of the random generator's range."""

import math

import numpy as np
import pytest
from numpy import float32, float64

import bytewarp as bw
from bytewarp import cuda
from bytewarp.cuda import libdevice, random
from tests.listings import opcodes


def past_the_end(x):
    x[cuda.grid(1)] = 1


def past_a_shared_array(x):
    cuda.shared.array(4, float32)[cuda.threadIdx.x] = 1


def past_a_local_array(x):
    cuda.local.array(4, float32)[cuda.threadIdx.x] = 1


def atomically(x):
    cuda.atomic.add(x, cuda.grid(1), 1)


@pytest.mark.cpu
@pytest.mark.parametrize("function", [past_the_end, past_a_shared_array, past_a_local_array, atomically])
def test_a_stray_write_is_an_error_on_the_cpu(function):
    memory = np.zeros(64, float32)
    with pytest.raises(bw.KernelError, match="IndexError"):
        cuda.jit(function)[2, 32](memory[:4])
    assert not memory[4:].any()


def test_a_gpu_kernel_has_no_checks_unless_it_asks():
    assert "check" not in opcodes(cuda.jit(past_the_end).kernel.compile(np.zeros(4, float32), arch="sm_80"))


@cuda.jit
def round_each(x, digits):
    i = cuda.grid(1)
    x[i] = round(x[i], digits[i])


@pytest.mark.parametrize("dtype", [float32, float64])
def test_round_to_digits(dtype):
    cases = [(1e30, 10), (2.5, 50), (2.5, 400), (2.5, 0), (1.2345, 2), (1250, -2), (1e30, -40), (-3e38, 1), (7, -400)]
    cases += [(math.inf, 3), (-math.inf, -400), (math.nan, 1), (1.26e-30, 31), (0.0, 400)]
    x, digits = np.array([value for value, _ in cases], dtype), np.array([digits for _, digits in cases])
    expected = np.array([round(float(value), int(count)) for value, count in zip(x, digits, strict=True)], dtype)
    round_each[1, len(x)](x, digits)
    np.testing.assert_array_max_ulp(x[np.isfinite(x)], expected[np.isfinite(expected)], dtype is float64)
    np.testing.assert_array_equal(x[:4], expected[:4])
    np.testing.assert_array_equal(x[~np.isfinite(x)], expected[~np.isfinite(expected)])


def test_random_numbers_stay_inside_their_range():
    @cuda.jit
    def draw(states, out):
        out[0] = random.xoroshiro128p_uniform_float32(states, 0)
        out[1] = random.xoroshiro128p_uniform_float64(states, 1)
        out[2] = random.xoroshiro128p_normal_float32(states, 2)
        out[3] = random.xoroshiro128p_normal_float64(states, 3)

    states = np.array([(2**64 - 2**30, 1), (2**64 - 2, 1), (1, 1), (1, 1)], random.xoroshiro128p_dtype)
    assert random.xoroshiro128p_uniform_float32(states.copy(), 0) == float32(1 - 2**-24)
    out = np.zeros(4)
    draw[1, 1](states, out)
    assert out[:2].tolist() == [1 - 2**-24, 1 - 2**-53] and np.isfinite(out).all()


@pytest.mark.parametrize(("word", "fraction"), [(0, 0), (2**32 - 1, 1 - 2**-24)])
def test_philox_stays_inside_its_range(word, fraction):
    class Fixed(bw.Philox):
        def words(self):
            return (np.uint32(word),) * 4

    @bw.kernel
    def draw(out):
        out[0], out[1] = Fixed(0).uniform()[0], Fixed(0).normal()[0]

    out = np.zeros(2, float32)
    draw[1, 1](out)
    assert out[0] == Fixed(0).uniform()[0] == fraction and np.isfinite(out[1])


def test_checks_on_the_cpu_leave_numbas_arithmetic_alone():
    @cuda.jit
    def convert(x, big, out):
        out[0] = libdevice.float2int_rn(x[0])
        out[1] = big[0] * big[0] + 3
        out[2] = math.isnan(libdevice.sinpif(x[1]))
        out[3] = big[0] + 5
        np.add(big, 6, out[4:])

    out = np.zeros(5, np.int32)
    convert[1, 1](float32([1e30, math.nan]), np.array([2**40]), out)
    assert out.tolist() == [2**31 - 1, 3, 1, 5, 6]


def test_calls_with_different_constants_share_a_shared_array():
    def exchanger():
        @cuda.jit(device=True)
        def exchange(value):
            slot = cuda.shared.array(1, np.int64)
            old, slot[0] = slot[0], value
            return old

        return exchange

    first, second = exchanger(), exchanger()

    @cuda.jit
    def run(out):
        first(5)
        second(6)
        out[0], out[1] = first(7), second(8)

    out = np.zeros(2, np.int64)
    run[1, 1](out)
    assert out.tolist() == [5, 6]
