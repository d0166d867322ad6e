"""Natural spellings that become one instruction, integer dot products and the sparse matrix product."""

import re

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import bytewarp as bw
from tests.lowering.backends.nvptx.test_ptx import assemble, floats, ptx

FP8 = [bw.float8_e4m3fn, bw.float8_e5m2]
EXTREMA = {np.maximum: "max.NaN.f32", np.minimum: "min.NaN.f32", np.fmax: "max.f32", np.fmin: "min.f32"}


def extrema(x, y, out):
    i = bw.global_id()
    for row, function in enumerate((np.maximum, np.minimum, np.fmax, np.fmin)):
        out[row, i] = function(x[i], y[i])


@pytest.mark.parametrize("dtype", [np.float16, bw.bfloat16, np.float32, np.float64])
def test_extrema_treat_nan_as_numpy_does(dtype):
    values = np.array([np.nan, -np.inf, -1.5, -0.0, 0.0, ml_dtypes.finfo(dtype).smallest_subnormal, 2, np.inf], dtype)
    x, y = (grid.ravel() for grid in np.meshgrid(values, values))
    out = np.zeros((4, 64), dtype)
    bw.kernel(extrema)[1, 64](x, y, out)
    with np.errstate(invalid="ignore"):
        assert_array_equal(out.astype(float), [function(x.astype(float), y.astype(float)) for function in EXTREMA])


def test_an_extremum_is_one_instruction(tmp_path):
    text = ptx(extrema, floats(1), floats(1), floats(1, 1), boundscheck=False)
    assert sorted(re.findall(r"(?:min|max|setp|selp)\S*\.f32", text)) == sorted(EXTREMA.values())
    for name in ("float32", "float64", "float16", "bfloat16"):
        vector, matrix = bw.argument_type(f"{name}[::1]"), bw.argument_type(f"{name}[:, ::1]")
        assemble(ptx(extrema, vector, vector, matrix, arch="sm_75"), tmp_path)


def cast_runs(x, out, count: bw.Const, saturating: bw.Const):
    i = count * bw.global_id()
    if i < len(x):
        run = bw.load(x, i, count)
        bw.store(out, i, [bw.saturating_cast(it, out.dtype) if saturating else it.astype(out.dtype) for it in run])


@pytest.mark.parametrize("saturating", [False, True])
@pytest.mark.parametrize("count", [1, 2, 16])
@pytest.mark.parametrize("dtype", FP8)
def test_fp8_has_the_bits_of_ml_dtypes(dtype, count, saturating):
    # Every tie and limit has 16 low bits of zero, so these are all of them and their neighbours.
    bits = (np.arange(1 << 16, dtype=np.uint32)[:, None] << 16) + np.array([0, 1, 0xFFFF], np.uint32)
    x = np.random.default_rng(0).permutation(bits.ravel()).view(np.float32)
    out, largest = np.zeros(len(x), dtype), float(ml_dtypes.finfo(dtype).max)
    bw.kernel(cast_runs).over(len(x) // count)(x, out, count, saturating)
    with np.errstate(all="ignore"):
        expected = (x.clip(-largest, largest) if saturating else x).astype(dtype)
    exact = ~(saturating & np.isnan(x))
    assert_array_equal(out.view(np.uint8)[exact], expected.view(np.uint8)[exact])
    assert np.isnan(out[~exact].astype(np.float32)).all()


@pytest.mark.parametrize("saturating", [False, True])
@pytest.mark.parametrize("dtype", FP8)
def test_fp8_is_converted_in_pairs(dtype, saturating, tmp_path):
    text = ptx(cast_runs, np.zeros(16, np.float32), np.zeros(16, dtype), 16, saturating, boundscheck=False)
    assert text.count("cvt.rn.satfinite") == 8 and not re.search("selp|max|min", text.partition("{")[2])
    assemble(text, tmp_path)


@pytest.mark.parametrize(
    ("values", "source", "dtype", "expected"),
    [
        ([-300, -128, 5, 300], np.int32, np.int8, [-128, -128, 5, 127]),
        ([-1, 2**40], np.int64, np.uint64, [0, 2**40]),
        ([7, 2**64 - 1], np.uint64, np.int16, [7, 32767]),
        ([np.nan, -1.5, 2.9, 1e9], np.float32, np.uint8, [0, 0, 2, 255]),
        ([np.nan, -np.inf, 1e300, 0.5], np.float64, np.float16, [np.nan, -65504, 65504, 0.5]),
        ([-(10**6), 3], np.int64, bw.float8_e4m3fn, [-448, 3]),
    ],
)
def test_a_saturating_cast_stops_at_the_limits(values, source, dtype, expected):
    out = np.zeros(len(values), dtype)
    bw.kernel(cast_runs).over(len(out))(np.array(values, source), out, 1, True)
    assert_array_equal(out.astype(float), expected)


@pytest.mark.parametrize("kinds", ["ii", "iu", "ui", "uu"])
def test_integer_dot_products(kinds):
    @bw.kernel
    def products(bytes_a, halves, words, b, totals, out):
        i = bw.global_id()
        right, total = bw.load(b, 4 * i, 4), totals[i]
        out[0, i] = bw.dp4a(bw.load(bytes_a, 4 * i, 4), right, total)
        out[1, i] = bw.dp4a(words[i], right, total)
        out[2, i] = bw.dp2a(bw.load(halves, 2 * i, 2), right, total)
        out[3, i] = bw.dp2a(words[i], right, total, high=True)

    a, b = np.random.default_rng(0).integers(0, 256, (2, 256), np.uint8)
    forms, b = [a.view(f"{kinds[0]}{size}") for size in (1, 2, 4)], b.view(f"{kinds[1]}1")
    totals = np.resize(np.array([0, -1, 2**31 - 1, -(2**31)]), 64).astype(np.uint32 if kinds == "uu" else np.int32)
    out = np.zeros((4, 64), np.int64)
    products[1, 64](*forms, b, totals, out)
    fours, twos, b = (array.astype(np.int64).reshape(64, -1) for array in (*forms[:2], b))
    exact = [(left * right).sum(1) + totals for left, right in [(fours, b)] * 2 + [(twos, b[:, :2]), (twos, b[:, 2:])]]
    assert_array_equal(out, np.array(exact).astype(totals.dtype))


@pytest.mark.parametrize("bad", [lambda x: x[0], lambda x: (x[0], x[1]), lambda x: 5, lambda x: (x[0], 1.5, 0, 0)])
def test_a_dot_product_refuses_what_is_not_four_bytes(bad):
    def kernel(x):
        x[0] = bw.dp4a(bad(x), bw.load(x, 0, 4))

    with pytest.raises(bw.CompileError, match="a must be 4 numbers that are all int8"):
        bw.kernel(kernel)[1, 1](np.zeros(4, np.int8))


def sparse_product(stored, b, metadata, out, selector: bw.Const):
    lane, share = bw.thread_idx.x, 4 // stored.itemsize
    row, first = lane // 4, lane % 4 * share
    left = [stored[row + r % 2 * 8, first + r // 2 * 4 * share + e] for r in range(4) for e in range(share)]
    right = [b[first + r * 4 * share + e, row] for r in range(4) for e in range(share)]
    sums = bw.sparse_mma(bw.Fragment.of(left), bw.Fragment.of(right), (1, 1, 1, 1), metadata[lane], selector)
    for r, total in enumerate(sums):
        out[row + r // 2 * 8, lane % 4 * 2 + r % 2] = total


@pytest.mark.parametrize(
    ("dtype", "selector"), [(np.float16, 0), (bw.bfloat16, 1), (np.float32, 1), (np.int8, 0), (bw.float8_e4m3fn, 0)]
)
def test_the_sparse_product(dtype, selector, tmp_path):
    rng, size = np.random.default_rng(0), np.dtype(dtype).itemsize
    depth, run = 64 // size, 2 if size == 4 else 4
    places = np.sort(rng.random((16, depth // run, run)).argsort()[..., : run // 2])
    stored, b, dense = rng.integers(-4, 5, places.shape), rng.integers(-4, 5, (depth, 8)), np.zeros((16, depth), int)
    np.put_along_axis(dense.reshape(16, -1, run), places, stored, 2)
    fields = (2 * places + [0, 1] if size == 4 else places).reshape(2, 8, 2, -1)  # Upper or lower, row, half of K.
    words = fields.transpose(1, 2, 0, 3).reshape(8, -1, 16) @ 4 ** np.arange(16)
    metadata = np.full((8, 4), 0x44444444, np.uint32)
    metadata[:, 2 * selector : 2 * selector + words.shape[1]] = words
    out = np.zeros((16, 8), np.int32 if dtype is np.int8 else np.float32)
    arguments = stored.reshape(16, -1).astype(dtype), b.astype(dtype), metadata.ravel(), out, selector
    bw.kernel(sparse_product)[1, 32](*arguments)
    assert_array_equal(out, dense @ b + 1)
    assemble(ptx(sparse_product, *arguments, arch="sm_120"), tmp_path)
