"""Fast math, packed math, bit operations, clocks, inline PTX and the random generator."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import bytewarp as bw


def test_fast_math():
    names = ("exp", "exp2", "log", "log2", "sin", "cos", "sqrt", "rsqrt", "reciprocal")
    functions = tuple(getattr(bw.fast, name) for name in names)

    @bw.kernel
    def compute(x, out):
        t = bw.thread_idx.x
        results = [function(x[t]) for function in functions]
        results += [bw.fast.divide(3, x[t]), bw.fast.pow(x[t], 1.5), *bw.fast.sincos(x[t]), bw.fast.tanh(x[t])]
        for k, result in enumerate(results):
            out[k, t] = result

    x, out = np.linspace(0.01, 3.1, 200, dtype=np.float32), np.zeros((14, 200), np.float32)
    compute[1, 200](x, out)
    x = x.astype(np.float64)
    expected = [getattr(np, name)(x) for name in names[:7]] + [x**-0.5, 1 / x, 3 / x, x**1.5, np.sin(x), np.cos(x)]
    np.testing.assert_allclose(out[:-1], expected, rtol=2e-6, atol=1e-6)
    np.testing.assert_allclose(out[-1], np.tanh(x), rtol=2**-10)


def nearest(exact, dtype):
    """Round a Fraction once, to nearest even."""
    if exact == 0:
        return 0.0
    info = ml_dtypes.finfo(dtype)
    unit = Fraction(2) ** (max(math.frexp(abs(exact))[1] - 1, info.minexp) - info.nmant)
    return float(round(exact / unit) * unit)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_packed_math_rounds_once(dtype):
    @bw.kernel
    def compute(x, singles, out):
        i = 2 * bw.thread_idx.x
        a, b, c = bw.load(x, (0, i), 2), bw.load(x, (1, i), 2), bw.load(x, (2, i), 2)
        packed = bw.packed
        results = packed.add(a, b), packed.subtract(a, b), packed.multiply(a, b), packed.fma(a, b, c)
        results += packed.minimum(a, b), packed.maximum(a, b), packed.convert(bw.load(singles, i, 2), x.dtype)
        for k, pair in enumerate(results):
            bw.store(out, (k, i), pair)

    random = np.random.default_rng(0)
    x = (random.standard_normal((3, 256)) * 2.0 ** random.integers(-12, 5, (3, 256))).astype(dtype)
    # The product lies half way between two numbers, and only the tiny addend says which is nearer.
    x[:, 0] = 1.5 * 16, 1 + ml_dtypes.finfo(dtype).eps, -(2.0**-24)
    singles, out = random.standard_normal(256, np.float32), np.zeros((7, 256), dtype)
    compute[1, 128](x, singles, out)
    for i in range(256):
        a, b, c, single = (Fraction(float(value)) for value in (*x[:, i], singles[i]))
        exact = a + b, a - b, a * b, a * b + c, min(a, b), max(a, b), single
        assert list(out[:, i].astype(float)) == [nearest(value, dtype) for value in exact]

    x[:2, :4] = [[np.nan, 1, 0.0, np.inf], [2, np.nan, -0.0, 1]]
    compute[1, 128](x, singles, out)
    assert out[4:6, :4].tobytes() == np.array([[2, 1, -0.0, 1], [2, 1, 0.0, np.inf]], dtype).tobytes()
    assert out[0, 3] == np.inf and np.isnan(out[3, 0])


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.uint32, np.int32, np.uint64, np.int64])
def test_bit_operations(dtype):
    @bw.kernel
    def compute(x, out):
        t, bits = bw.thread_idx.x, bw.bits
        out[t, 0], out[t, 1], out[t, 2] = bits.popcount(x[t]), bits.leading_zeros(x[t]), bits.trailing_zeros(x[t])
        out[t, 3], out[t, 4] = bits.reverse(x[t]), bits.multiply_high(x[t], x[t - 1])

    width = np.iinfo(dtype).bits
    x = np.random.default_rng(0).integers(np.iinfo(dtype).min, np.iinfo(dtype).max, 40, dtype)
    x[:3] = 0, 1, 64
    out = np.zeros((40, 5), dtype)
    compute[1, 40](x, out)
    for t, value in enumerate(x.tolist()):
        text = format(value % 2**width, f"0{width}b")
        counts = [text.count("1"), width - len(text.lstrip("0")), width - len(text.rstrip("0"))]
        expected = [*counts, int(text[::-1], 2), (value * int(x[t - 1]) >> width) % 2**width]
        assert [result % 2**width for result in out[t].tolist()] == expected


def test_funnel_shifts_and_permute():
    @bw.kernel
    def compute(x, out):
        t = bw.thread_idx.x
        high, low, n = x[t, 0], x[t, 1], x[t, 2]
        out[t, 0], out[t, 1] = bw.bits.funnel_shift_left(high, low, n), bw.bits.funnel_shift_right(high, low, n)
        out[t, 2] = bw.bits.permute(high, low, n)

    x, out = np.random.default_rng(0).integers(0, 2**32, (64, 3), np.uint32), np.zeros((64, 3), np.uint32)
    compute[1, 64](x, out)
    for (high, low, n), results in zip(x.tolist(), out.tolist(), strict=True):
        text, source = f"{high:032b}{low:032b}", (high << 32 | low).to_bytes(8, "little")
        digits = [int(digit, 16) for digit in f"{n:08x}"[4:]]
        picked = bytes(source[digit] if digit < 8 else 255 * (source[digit - 8] > 127) for digit in digits)
        assert results == [int(text[n % 32 :][:32], 2), int(text[32 - n % 32 :][:32], 2), int.from_bytes(picked)]


def test_clocks_advance():
    @bw.kernel
    def wait(out):
        cycles, start = bw.clock(), bw.nanoseconds()
        while bw.nanoseconds() - start < 50_000:
            bw.sleep(1000)
        out[0], out[1] = bw.clock() - cycles, bw.nanoseconds() - start

    out = np.zeros(2, np.int64)
    wait[1, 1](out)
    assert out[0] > 0 and out[1] >= 50_000


@bw.kernel
def with_inline_ptx(x, out):
    text = "add.cc.u32 $0, $3, $4; addc.u32 $1, 0, 0; setp.gt.u32 $2, $3, $4;"
    out[0], out[1], out[2] = bw.inline_ptx(text, (np.uint32, np.uint32, np.bool_), x[0], x[1])
    bw.inline_ptx("st.global.u32 [$0], $1;", None, x[1:], np.uint32(7))


@pytest.mark.gpu
def test_inline_ptx():
    x, out = np.array([2**32 - 1, 5], np.uint32), np.zeros(3, np.uint32)
    with_inline_ptx[1, 1](x, out)
    assert list(out) == [4, 1, 1] and x[1] == 7


@pytest.mark.cpu
def test_inline_ptx_is_refused_on_the_cpu():
    with pytest.raises(bw.CompileError, match="cannot run on the CPU"):
        with_inline_ptx[1, 1](np.zeros(2, np.uint32), np.zeros(3, np.uint32))


# The known answers for philox4x32 with 10 rounds that Random123 publishes: counter, key, result.
KNOWN_ANSWERS = """
00000000 00000000 00000000 00000000  00000000 00000000  6627e8d5 e169c58d bc57ac4c 9b00dbd8
ffffffff ffffffff ffffffff ffffffff  ffffffff ffffffff  408f276d 41c83b0e a20bc7c6 6d5451fd
243f6a88 85a308d3 13198a2e 03707344  a4093822 299f31d0  d16cfe09 94fdcceb 5001e420 24126ea1
"""


def test_philox_gives_the_published_answers():
    @bw.kernel
    def generate(rows, out):
        t = bw.thread_idx.x
        a, b, c, d, low, high = [rows[t, k] for k in bw.unroll(6)]
        bw.store(out, (t, 0), bw.Philox.generate((a, b, c, d), (low, high)))

    rows = np.array([int(word, 16) for word in KNOWN_ANSWERS.split()], np.uint32).reshape(3, 10)
    out = np.zeros((3, 4), np.uint32)
    generate[1, 3](rows, out)
    np.testing.assert_array_equal(out, rows[:, 6:])
    assert bw.Philox(0x299F31D0A4093822, 0x0370734413198A2E, 0x85A308D3243F6A88).words() == tuple(rows[2, 6:])


def test_philox_streams_match_the_host_and_have_the_right_moments():
    @bw.kernel
    def draw(seed, out):
        i = bw.global_id()
        random = bw.Philox(seed, stream=i)
        for k in range(2):
            bw.store(out, (0, i, 4 * k), random.uniform())
            bw.store(out, (1, i, 4 * k), random.normal())

    out = np.zeros((2, 4096, 8), np.float32)
    draw[32, 128](-12345, out)
    np.testing.assert_array_equal(out[0, 77, 4:], bw.Philox(-12345, 77, offset=2).uniform())
    np.testing.assert_allclose(out[1, 77, :4], bw.Philox(-12345, 77, offset=1).normal(), atol=1e-5)
    assert 0 <= out[0].min() and out[0].max() < 1
    np.testing.assert_allclose([out.mean((1, 2)), out.var((1, 2))], [[0.5, 0], [1 / 12, 1]], atol=0.03)
