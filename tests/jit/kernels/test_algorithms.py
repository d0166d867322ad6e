"""The device-wide algorithms against NumPy, with the kernels for either target."""

import functools
import pickle

import ml_dtypes
import numpy as np
import pytest

import bytewarp as bw
from bytewarp import kernels
from bytewarp.kernels.algorithms import lines, reduction, scanning

AFFINE = np.dtype([("scale", np.uint32), ("shift", np.uint32)])
MODULUS = 7
random = np.random.default_rng(0)


@pytest.fixture(params=[True, False], ids=["warps", "threads"])
def either(request, monkeypatch):
    """Run the kernels that suit a GPU, and those that suit the CPU."""
    monkeypatch.setattr(lines, "has_warps", lambda device: request.param)


def compose(first, then):
    return first["scale"] * then["scale"], first["shift"] * then["scale"] + then["shift"]


def affine_maps(count):
    maps = random.integers(0, 2**32, (count, 2), np.uint32)
    maps[:, 0] |= 1
    return maps.view(AFFINE)[:, 0]


def composed(maps):
    scale, shift, running = 1, 0, []
    for a, b in maps.tolist():
        scale, shift = scale * a % 2**32, (shift * a + b) % 2**32
        running.append((scale, shift))
    return running


def same_bits(result, expected):
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    assert result.tobytes() == expected.tobytes()


def any_bits(dtype, shape):
    """Return numbers with random bits, among which are ties, both zeros and nans of both signs."""
    bits = np.dtype(f"u{np.dtype(dtype).itemsize}")
    top = np.iinfo(bits).max
    x = random.integers(0, top, shape, bits, endpoint=True)
    special = random.choice(np.array([0, top // 2 + 1, top // 2, top], bits), shape)
    return np.where(random.random(shape) < 0.2, special, x).view(dtype)


def test_records_combine_in_order(either):
    maps = affine_maps(20_011)
    expected = composed(maps)
    assert kernels.scan(compose, maps).tolist() == expected
    for count in (1, 63, 1025, len(maps)):
        assert kernels.reduce(compose, maps[:count]).tolist() == expected[count - 1]


def test_columns_combine_in_order():
    maps = affine_maps(41 * 300).reshape(41, 300)
    assert kernels.reduce(compose, maps, 0).tolist() == [composed(column)[-1] for column in maps.T]


def test_a_record_may_hold_an_array():
    def product(a, b):
        return ([[sum(a["m"][i, k] * b["m"][k, j] for k in range(2)) for j in range(2)] for i in range(2)],)

    x = random.integers(-2, 3, (40, 4)).view([("m", np.int64, (2, 2))])[:, 0]
    assert (kernels.reduce(product, x)["m"] == functools.reduce(np.matmul, x["m"])).all()


def test_sums_along_each_axis_of_a_view(either):
    x = random.integers(-99, 99, (70, 4, 140), np.int32)[::-1, :3, ::2]
    for axis in (0, 2):
        same_bits(kernels.reduce(np.add, x, axis), x.sum(axis))
        same_bits(kernels.scan(np.add, x, axis), x.cumsum(axis))


def test_a_block_sums_any_length(either):
    x = random.integers(-99, 99, 70_001, np.int32)
    for count in (1024, 1537, 4096, 16_385, len(x)):
        assert kernels.reduce(np.add, x[:count]) == x[:count].sum()


def test_a_scan_looks_back_over_three_levels(monkeypatch):
    monkeypatch.setattr(lines, "has_warps", lambda device: True)
    monkeypatch.setattr(scanning, "_WARPS", 1)
    monkeypatch.setattr(scanning, "_ROUNDS", 1)
    x = random.integers(-99, 99, (2, 64 * 1060))
    expected = x.cumsum(1)
    assert kernels.scan(np.add, x, out=x) is x
    same_bits(x, expected)


def test_float_sums_are_accurate_and_repeat(target):
    x = random.random(1 << (24 if target == "cuda" else 20), np.float32)
    total, running = kernels.reduce(np.add, x), kernels.scan(np.add, x)
    np.testing.assert_allclose(total, x.sum(dtype=np.float64), rtol=3e-7)
    np.testing.assert_allclose(running, x.cumsum(dtype=np.float64), rtol=5e-6)
    same_bits(kernels.scan(np.add, x), running)
    same_bits(kernels.reduce(np.add, np.ones(5000, np.float16)), np.array(5000, np.float16))


def test_a_function_that_raises_ends_the_scan(either):
    def add_positive(a, b):
        assert b >= 0, "a negative number"
        return a + b

    x = np.ones(30_000, np.int32)
    x[100::3000] = -1
    with pytest.raises(bw.KernelError, match="a negative number"):
        kernels.scan(add_positive, x)


def test_initial_and_empty_reductions():
    maps = affine_maps(9)
    assert kernels.reduce(compose, maps[1:], initial=maps[0]).tolist() == composed(maps)[-1]
    assert kernels.reduce(np.multiply, np.ones((3, 0)), 1).tolist() == [1, 1, 1]
    assert kernels.reduce(max, np.ones(0), initial=-2) == -2
    for empty in (kernels.scan(max, np.ones(0)), kernels.sort(np.ones(0)), kernels.unique(np.ones((0, 2)))):
        assert empty.shape == (0,)


def test_segments(either):
    maps, offsets = affine_maps(5000), np.array([3, 3, 4, 600, 1024, 1536, 4999])
    expected = [[(1, 0), *composed(maps[a:b])][-1] for a, b in zip(offsets, offsets[1:], strict=False)]
    assert kernels.segmented_reduce(compose, maps, offsets, initial=(1, 0)).tolist() == expected


@pytest.mark.parametrize(("offsets", "cause"), [([0, 9], "ascend"), ([3, 1], "ascend"), ([2, 2], "empty")])
def test_wrong_segments(offsets, cause):
    with pytest.raises(bw.KernelError, match=cause):
        kernels.segmented_reduce(max, np.ones(8), np.array(offsets))


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int64, np.float16, np.float32, np.float64])
def test_the_order_of_each_type(dtype):
    x = any_bits(dtype, (150, 3))
    same_bits(kernels.sort(x, 0), np.sort(x, 0, stable=True))


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_the_order_of_floats_that_numpy_lacks(dtype):
    x = any_bits(dtype, 190)
    with np.errstate(invalid="ignore"):
        same_bits(kernels.argsort(x), np.argsort(x.astype(np.float32), stable=True))


def test_long_lines_sort_stably(either):
    x = any_bits(np.float16, (2, 9001))
    same_bits(kernels.argsort(x), np.argsort(x, stable=True))


def test_a_sort_in_place_of_several_pieces():
    x = any_bits(np.float32, 140_001)
    expected = np.sort(x, stable=True)
    same_bits(kernels.sort(x, out=x), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.int8, np.float32, np.float64])
@pytest.mark.parametrize("shape", [(50, 300), (9, 2000), (3, 1_000_003)])
def test_each_tiling_of_a_sort(dtype, shape):
    x = any_bits(dtype, shape)
    same_bits(kernels.sort(x), np.sort(x, stable=True))
    same_bits(kernels.argsort(x), np.argsort(x, stable=True))


def test_select(either):
    maps, limit = affine_maps(10_000).reshape(100, 100).T, np.uint32(2**30)
    same_bits(kernels.select(lambda each: each["shift"] < limit, maps), maps[maps["shift"] < limit])


def test_unique():
    x = np.array([[2, np.nan, -0.0], [0.0, -np.nan, 2], [-np.inf, 1, 1]], np.float32)
    np.testing.assert_array_equal(kernels.unique(x), np.unique(x), strict=True)


def test_a_repeated_call_reads_its_own_arrays(either):
    for _ in range(6):
        x = random.integers(-99, 99, 20_000)
        same_bits(kernels.scan(np.add, bw.to_device(x)).to_host(), x.cumsum())
    assert pickle.loads(pickle.dumps(kernels.scan)) is kernels.scan


def test_a_repeated_call_sees_what_its_function_reads(monkeypatch):
    x, plans, plan = bw.to_device(np.arange(20)), [], reduction.reduce_lines
    monkeypatch.setattr(reduction, "reduce_lines", lambda *arguments: plans.append(plan(*arguments)))
    for modulus in (7, 11):
        monkeypatch.setitem(globals(), "MODULUS", modulus)
        for _ in range(6):
            assert kernels.reduce(lambda a, b: (a + b) % MODULUS, x).to_host() == 190 % modulus
    assert len(plans) < 6
    for modulus in (3, 3, 3, 3, 4):
        assert kernels.reduce(lambda a, b, m=modulus: (a + b) % m, x).to_host() == 190 % modulus


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda out: kernels.sort(np.ones(4, complex), out=out), "real numbers"),
        (lambda out: kernels.sort(np.ones(5), out=out), "`out` must be"),
        (lambda out: kernels.argsort(np.ones(4), out=out), "`out` must be int64"),
        (lambda out: kernels.scan(np.add, np.ones(4), 1, out=out), "no axis 1"),
        (lambda out: kernels.scan(np.sqrt, np.ones(4), out=out), "cannot combine"),
        (lambda out: kernels.scan(np.subtract, np.ones(4), out=out), "cannot combine"),
        (lambda out: kernels.scan(np.ones(4), np.ones(4), out=out), "callable"),
        (lambda out: kernels.reduce(max, np.ones((4, 0)), 1, out=out), "give `initial`"),
        (lambda out: kernels.reduce(max, np.ones((4, 2)), 1, initial=[1, 2], out=out), "one element"),
        (lambda out: kernels.segmented_reduce(max, np.ones(9), np.ones(5), out=out), "integers"),
    ],
)
def test_a_wrong_call_writes_nothing(call, cause):
    out = np.full(4, 7.0)
    with pytest.raises(bw.LaunchError, match=cause):
        call(out)
    assert (out == 7).all()


def test_a_float_is_not_cut_to_an_integer():
    with pytest.raises(bw.CompileError, match="give a float type"):
        kernels.reduce(lambda a, b: np.hypot(a, b), np.arange(5))


def test_a_vectorized_scan_takes_a_list_of_passes():
    add = bw.vectorize(lambda a, b: a + b, identity=0, passes=list(bw.DEFAULT_PASSES))
    assert add.accumulate(np.arange(5)).tolist() == [0, 1, 3, 6, 10]
