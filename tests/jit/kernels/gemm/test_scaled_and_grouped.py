"""Products of 8-bit matrices, grouped products, and products of a matrix and a few vectors."""

import numpy as np
import pytest

import bytewarp as bw
from bytewarp.kernels import grouped_matmul, matmul, scaled_matmul
from bytewarp.kernels.gemm import dispatch, groups, hopper
from bytewarp.kernels.gemm.declarations import grouped_outer_product
from bytewarp.kernels.gemm.hopper_plans import Plan
from tests.jit.kernels.gemm.products import column_major
from tests.lowering.intrinsics.tensor.support import BF16, E4M3, E5M2, product, require_hopper, small_numbers

rng = np.random.default_rng(0)


@pytest.fixture(params=["own choice", pytest.param("emulated Hopper", marks=pytest.mark.cpu)])
def any_kernel(request, monkeypatch):
    if request.param == "emulated Hopper":
        monkeypatch.setattr(dispatch, "is_hopper", lambda device: True)
        monkeypatch.setattr(dispatch, "_plans", {})
        monkeypatch.setattr(hopper, "_MIN_NARROW_OPERAND", 0)


def rounded(exact, dtype):
    return exact.astype(np.float32).astype(dtype)


def powers_of_two(shape):
    return np.float32(2) ** rng.integers(-1, 2, shape).astype(np.float32)


def expanded(scale, shape):
    for axis, extent in enumerate(shape):
        scale = scale.repeat(128, axis) if 1 < scale.shape[axis] < extent else scale
    return scale[: shape[0], : shape[1]]


def test_int8_gives_int32(any_kernel):
    a, b = (rng.integers(-128, 128, shape, np.int8) for shape in ((70, 1100), (1100, 20)))
    a[0], b[:, 0] = 127, 127  # Their sum is odd and over 2^24.
    a[0, 0] = 126
    result = matmul(a, b)
    assert result.dtype == np.int32
    np.testing.assert_array_equal(result, product(a, b))


@pytest.mark.parametrize(
    ("dtypes", "a_blocks", "b_blocks"),
    [
        pytest.param((E4M3, E4M3), "all all", "all all", marks=pytest.mark.gpu),
        ((np.int8, np.int8), "each all", "all each"),
        ((E4M3, E5M2), "each block", "block block"),
        pytest.param((E5M2, E4M3), "block all", "block each", marks=pytest.mark.gpu),
        pytest.param((E4M3, E4M3), "each all", "all each", marks=pytest.mark.gpu),
    ],
)
def test_scales(any_kernel, target, dtypes, a_blocks, b_blocks):
    m, k, n = (30, 144, 136) if target == "cpu" else (3050, 400, 2040)
    a, b = small_numbers((m, k), dtypes[0], 1), column_major(small_numbers((k, n), dtypes[1], 2))
    a_scale, b_scale = (
        powers_of_two(
            [{"all": 1, "each": n, "block": -(-n // 128)}[kind] for kind, n in zip(kinds.split(), x.shape, strict=True)]
        )
        for kinds, x in ((a_blocks, a), (b_blocks, b))
    )
    expected = product(a.astype(float) * expanded(a_scale, a.shape), b.astype(float) * expanded(b_scale, b.shape))
    np.testing.assert_array_equal(scaled_matmul(a, b, a_scale, b_scale), rounded(expected, BF16))


def test_a_repeated_call_reads_its_new_scales():
    a, b = bw.to_device(small_numbers((30, 144), E4M3)), bw.to_device(small_numbers((144, 40), E4M3))
    scales = [bw.to_device(np.float32([value])) for value in range(1, 6)]
    for value, scale in enumerate(scales, 1):
        result = scaled_matmul(a, b, scale, scales[0], dtype=np.float32)
        np.testing.assert_array_equal(result.to_host(), value * product(a.to_host(), b.to_host()))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"a": np.ones((4, 300), np.float32)}, "both be fp8 or both be int8"),
        ({"a": np.ones(300, np.int8)}, "must be matrices"),
        ({"a_scale": np.ones(1)}, "`a_scale` must be float32"),
        ({"a_scale": np.ones(4, np.float32)}, "`a_scale` must have 1 or 4 rows and 1 or 3 columns"),
        ({"b_scale": np.ones((5, 1), np.float32)}, "`b_scale` must have 1 or 3 rows and 1 or 5 columns"),
        ({"b_scale": np.ones((3, 1), np.float32)}, "int8 operands take one scale along the depth"),
        ({"dtype": np.int32}, "the result must be"),
    ],
)
def test_a_wrong_scaled_product_is_refused(changes, message):
    one = np.ones((), np.float32)
    arguments = {"a": np.ones((4, 300), np.int8), "b": np.ones((300, 5), np.int8), "a_scale": one, "b_scale": one}
    with pytest.raises(bw.LaunchError, match=f"^scaled_matmul: .*{message}"):
        scaled_matmul(**arguments | changes)


def by_group(rows, sizes):
    return np.split(rows, np.cumsum(sizes))[:-1]


@pytest.mark.parametrize(
    ("sizes", "columns", "dtype", "order"),
    [
        ([0, 131, 0, 5, 200], 72, BF16, np.array),
        ([3, 0, 1] * 6, 72, np.float32, column_major),
        pytest.param([3, 0, 70] * 100, 520, BF16, np.array, marks=pytest.mark.gpu),
        pytest.param([3000, 0, 1, 4097, 128], 1032, np.float16, np.array, marks=pytest.mark.gpu),
        pytest.param([300, 0, 1, 497], 67, BF16, column_major, marks=pytest.mark.gpu),
    ],
)
def test_groups(any_kernel, sizes, columns, dtype, order):
    a, b = order(small_numbers((sum(sizes) + 7, 40), dtype, 1)), order(small_numbers((len(sizes), 40, columns), dtype))
    out = np.full((len(a), columns), 77, dtype)
    grouped_matmul(a, b, np.int32(sizes), out=out)
    expected = np.vstack([*map(product, by_group(a, sizes), b), np.zeros((7, columns))])
    np.testing.assert_array_equal(out, rounded(expected, dtype))

    c = order(small_numbers(out.shape, dtype))
    expected = np.stack([*map(product, map(np.transpose, by_group(a, sizes)), by_group(c, sizes))])
    np.testing.assert_array_equal(grouped_outer_product(a, c, np.int32(sizes)), rounded(expected, dtype))


@pytest.mark.parametrize("sizes", [[5, -1], [200, 137], [2**31 - 1, 2**31 - 1]])
def test_wrong_sizes_write_nothing(any_kernel, sizes):
    out = bw.to_device(np.full((336, 72), 77, BF16))
    with pytest.raises(bw.KernelError, match="negative, or the sizes add up"):
        grouped_matmul(np.ones((336, 40), BF16), np.ones((2, 40, 72), BF16), np.int32(sizes), out=out)
        bw.synchronize()
    assert (out.to_host() == 77).all()


@pytest.mark.parametrize(
    ("b_shape", "sizes"), [((2, 4, 5), [1, 1]), ((3, 5), [1]), ((2, 3, 5), [1]), ((1, 3, 5), [1.0])]
)
def test_a_wrong_grouped_product_is_refused(b_shape, sizes):
    with pytest.raises(bw.LaunchError, match=r"^grouped_matmul: .* must be"):
        grouped_matmul(np.ones((4, 3)), np.ones(b_shape), np.array(sizes))


@pytest.mark.cpu
def test_gradients_of_grouped_and_complex_products():
    torch = pytest.importorskip("torch")
    sizes = torch.tensor([3, 0, 2], dtype=torch.int32)
    cases = [
        (lambda a, b: grouped_matmul(a, b, sizes), lambda a, b: torch.cat([a[:3] @ b[0], a[3:] @ b[2]]), torch.float32),
        (matmul, torch.matmul, torch.complex64),
    ]
    for ours, theirs, dtype in cases:
        operands = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in ((5, 4), (3, 4, 2))]
        grad = torch.randn_like(theirs(*operands))
        torch.testing.assert_close(*(torch.autograd.grad(f(*operands), operands, grad) for f in (ours, theirs)))


@pytest.mark.parametrize("rows", [1, *(pytest.param(rows, marks=pytest.mark.gpu) for rows in (8, 11, 19))])
def test_a_few_rows(any_kernel, target, rows):
    columns, depth = (136, 136) if target == "cpu" else (1000, 4104)
    x, w = small_numbers((rows, depth), BF16, 1), small_numbers((columns, depth), BF16, 2)
    weights = w.T if rows == 1 else w.T.copy()
    result = matmul(x, weights, epilogue=lambda total, row, column: total + row - column % 7)
    expected = product(x, w.T) + np.arange(rows)[:, None] - np.arange(columns) % 7
    np.testing.assert_array_equal(result, rounded(expected, BF16))


def test_large_groups_have_strips_as_tall_as_a_cluster(monkeypatch):
    require_hopper(exactly=True)
    monkeypatch.setattr(dispatch, "is_hopper", lambda device: True)
    monkeypatch.setattr(groups, "GROUPED_PLANS", {Plan(128, 64, 4, cluster=(2, 1), lag=2): 0})
    sizes = np.array([100, 0, 270, 129], np.int32)
    a, b = small_numbers((510, 72), BF16, 1), small_numbers((4, 72, 64), BF16, 2)
    parts = [product(rows, matrix) for rows, matrix in zip(np.split(a, sizes.cumsum()), [*b, 0 * b[0]], strict=True)]
    found = groups.grouped_matmul(*map(bw.to_device, (a, b, sizes))).to_host()
    np.testing.assert_array_equal(found, np.concatenate(parts).astype(np.float32).astype(BF16))
