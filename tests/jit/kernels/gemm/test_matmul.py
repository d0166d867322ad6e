"""`matmul` follows NumPy's rules for shapes, takes any layout, and refuses what it cannot do."""

import numpy as np
import pytest

import bytewarp as bw
from bytewarp.kernels import matmul
from bytewarp.kernels.gemm import simt, split, thin, tiles
from tests.jit.kernels.gemm.products import BFLOAT16, assert_product, column_major, random

DTYPES = [np.float16, BFLOAT16, np.float32, np.float64, np.complex64, np.complex128]


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_gives_its_own(dtype):
    a, b = random((72, 40), dtype), random((40, 88), dtype)
    result = matmul(a, b)
    assert type(result) is np.ndarray and result.dtype == dtype
    assert_product(result, a, b)


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((67, 45), (45, 131)),
        ((65, 1), (1, 33)),
        ((33, 17), (17, 19)),
        ((1, 1), (1, 1)),
        ((1, 300), (300, 70)),
        ((70, 300), (300, 1)),
        ((5, 0), (0, 70)),
        ((70, 0), (0, 70)),
        ((0, 5), (5, 3)),
        ((3, 5), (5, 0)),
        ((0, 2, 5), (5, 3)),
        ((37,), (37,)),
        ((0,), (0,)),
        ((37,), (37, 5)),
        ((5, 37), (37,)),
        ((37,), (2, 37, 5)),
        ((2, 3, 5, 37), (37,)),
        ((100, 3, 3), (100, 3, 3)),
        ((3, 21, 9), (3, 9, 35)),
        ((3, 21, 9), (9, 35)),
        ((21, 9), (3, 9, 35)),
        ((30, 1, 9), (1, 9, 35)),
        ((2, 1, 21, 9), (3, 9, 35)),
        ((2, 1, 4, 3, 5), (3, 1, 5, 2)),
    ],
    ids=str,
)
def test_shapes_follow_numpy(a_shape, b_shape):
    a, b = random(a_shape), random(b_shape)
    assert_product(matmul(a, b), a, b)
    out = np.full((a @ b).shape, np.nan, np.float32)
    assert matmul(a, b, out=out) is out
    assert_product(out, a, b)


LAYOUTS = {
    "column-major": lambda x: bw.to_device(x.T.copy()).T,
    "stepped and reversed": lambda x: bw.to_device(np.repeat(x[::-1], 3, axis=1))[::-1, ::3],
    "offset": lambda x: bw.to_device(np.pad(x, 1, constant_values=np.nan))[1:-1, 1:-1],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [np.float32, pytest.param(BFLOAT16, marks=pytest.mark.gpu)])
def test_any_strides_serve(layout, dtype):
    a, b = random((72, 40), dtype), random((40, 88), dtype)
    out = LAYOUTS[layout](np.full((72, 88), np.nan, dtype))
    assert matmul(LAYOUTS[layout](a), LAYOUTS[layout](b), out=out) is out
    assert_product(out.to_host(), a, b)


def test_odd_host_arrays_serve():
    a = np.broadcast_to(random(40), (72, 40))
    b = random((40, 88)).astype(">f4")
    assert_product(matmul(a, b), a, b)


def test_nothing_around_out_is_written():
    a, b = random((67, 45)), random((45, 131))
    frame = bw.to_device(np.full((69, 133), 7, np.float32))
    matmul(bw.to_device(a), bw.to_device(b), out=frame[1:-1, 1:-1])
    result = frame.to_host()
    assert_product(result[1:-1, 1:-1], a, b)
    result[1:-1, 1:-1] = 7
    assert (result == 7).all()


def test_infinities_and_nans_stay_in_their_rows_and_columns():
    a, b = random((67, 45)), random((45, 131))
    a[-1, -1], b[0, -1] = np.inf, np.nan
    result = matmul(a, b)
    assert np.isinf(result[-1, :-1]).all() and np.isnan(result[:, -1]).all()
    assert_product(result[:-1, :-1], a[:-1], b[:, :-1])


@pytest.mark.parametrize("place", [np.array, bw.to_device])
def test_out_may_overlap_the_operands(place):
    before = random((136, 136))
    x = place(before)
    matmul(x, x, out=x)
    assert_product(np.asarray(x), before, before)


def test_half_operands_may_give_float32():
    a, b = random((72, 40), np.float16), random((40, 88), np.float16)
    assert_product(matmul(a, b, out=np.empty((72, 88), np.float32)), a, b)


@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 20001, 1), (20, 2500, 24)])
def test_a_deep_product_is_split(rows, depth, columns):
    a, b = random((rows, depth)), random((depth, columns))
    before = sum(split.add_parts.cache_info())
    assert_product(matmul(a, b, epilogue=lambda total, row, column: -total), a, b, np.negative)
    assert sum(split.add_parts.cache_info()) == before + 1


@pytest.mark.parametrize(
    ("a_shape", "columns", "order"),
    [((67, 45), 131, np.array), ((3, 21, 9), 35, np.array), ((3, 21, 9), 35, column_major), ((5, 0), 3, np.array)],
)
def test_the_epilogue_gets_the_row_and_column_of_each_matrix(a_shape, columns, order):
    a, b = random(a_shape), random((a_shape[-1], columns))
    across, down = random(columns), random(a_shape[-2])
    out = order(np.empty((*a_shape[:-1], columns), np.float32))
    matmul(a, b, out=out, epilogue=lambda total, row, column: total + (across[column] + down[row]))
    assert_product(out, a, b, lambda product: product + (across + down[:, None]))


def test_the_epilogue_may_read_out():
    a, b, before = random((67, 45)), random((45, 131)), random((67, 131))
    out = bw.to_device(before)
    matmul(a, b, out=out, epilogue=lambda total, row, column: total + out[row, column])
    assert_product(out.to_host(), a, b, lambda product: product + before)


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(BFLOAT16, marks=pytest.mark.gpu)])
def test_the_epilogue_is_bounds_checked(dtype):
    bias = random(130)
    with pytest.raises(bw.KernelError, match="130"):
        matmul(random((67, 45), dtype), random((45, 131), dtype), epilogue=lambda total, _, j: total + bias[j])


def test_new_sizes_compile_nothing_more():
    def compiles():
        sizes = {tiling.threads for tiling in simt.TILINGS[4]}
        kernels = thin.dot_products, *(tiles.with_block(simt.register_tiled, threads) for threads in sizes)
        return sum(kernel.cache_info().compiles + kernel.cache_info().disk_hits for kernel in kernels)

    def multiply(sizes):
        for n in sizes:
            matmul(random((n, n + 4)), random((n + 4, n)))
            matmul(random((n, n + 4)), random(n + 4))

    multiply([20, 21])
    before = compiles()
    multiply(range(22, 60))
    assert compiles() == before > 0


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


@pytest.mark.parametrize(
    ("a", "b", "keywords", "message"),
    [
        (ones(2, 3), ones(4, 5), {}, r"`a` of shape \(2, 3\) has 3 columns, but `b` of shape \(4, 5\) has 4 rows"),
        (ones(2, 2, 3), ones(3, 3, 5), {}, "batch axes .* do not broadcast"),
        (ones(), ones(3), {}, "at least one axis"),
        (ones(3), ones(3, dtype=np.float64), {}, "`a` is float32 but `b` is float64"),
        (ones(3, dtype=np.int32), ones(3, dtype=np.int32), {}, "float64, not int32"),
        (ones(3), [1.0, 2.0, 3.0], {}, "'b' must be an array, not list"),
        (ones(2, 3), ones(3), {"out": ones(3)}, r"`out` must be float32 of shape \(2,\), not float32 of shape \(3,\)"),
        (ones(2, 3), ones(3), {"out": ones(2, dtype=np.float64)}, "`out` must be float32"),
        (ones(2, 3), ones(3), {"out": np.broadcast_to(ones(2), 2)}, "`out` is read-only"),
        (ones(2, 3), ones(3), {"out": np.lib.stride_tricks.as_strided(ones(1), (2,), (0,))}, "broadcast view"),
        (ones(2, 3), ones(3), {"epilogue": "relu"}, "`epilogue` must be a function"),
    ],
)
def test_a_wrong_call_is_refused_with_the_cause(a, b, keywords, message):
    with pytest.raises(bw.LaunchError, match=f"^matmul: .*{message}"):
        matmul(a, b, **keywords)
    assert (keywords.get("out", ones()) == 1).all()


def test_device_arrays_give_a_device_array():
    a, b = random((72, 40)), random((40, 88))
    result = matmul(a, bw.to_device(b))
    assert type(result) is bw.DeviceArray
    assert_product(result.to_host(), a, b)


@pytest.mark.gpu
def test_torch_tensors_give_a_tensor_in_the_order_of_their_stream():
    torch = pytest.importorskip("torch")
    with torch.cuda.stream(torch.cuda.Stream()):
        a = torch.zeros(264, 136, dtype=torch.bfloat16, device="cuda")
        matmul(a, a.T)
        torch.cuda._sleep(10**8)
        a += 1
        result = matmul(a, a.T)
        assert (result.dtype, result.device) == (a.dtype, a.device) and (result == 136).all()
    on_host = matmul(a.cpu(), a.cpu().T)
    assert on_host.is_cpu and (on_host == 136).all()


@pytest.mark.gpu
def test_cupy_arrays_give_a_cupy_array():
    cupy = pytest.importorskip("cupy")
    a, b = random((72, 40)), random((40, 88))
    result = matmul(cupy.asarray(a), cupy.asarray(b))
    assert type(result) is cupy.ndarray
    assert_product(result.get(), a, b)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "depth", "columns"), [(2048, 264, 2048), (1531, 203, 1777), (40, 30001, 50)])
def test_large_products(dtype, rows, depth, columns):
    a, b = random((rows, depth), dtype), random((depth, columns), dtype)
    assert_product(matmul(a, b), a, b)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "columns"), [("float32", 16), ("float16", 16), ("float16", 1)])
def test_an_operand_may_have_over_two_billion_elements(dtype, columns):
    if bw.current_device().memory_info().free < 2**34:
        pytest.skip("needs 16 GB")
    a, last, b = bw.zeros((2**21 + 8, 1024), dtype), random((8, 1024), dtype), random((1024, columns), dtype)
    a[-8:] = last
    result = matmul(a, bw.to_device(b))
    assert_product(result[-8:].to_host(), last, b)
    assert not result[:8].to_host().any()


@pytest.mark.parametrize(("rows", "depth", "columns"), [(33, 3, 35), (67, 45, 131), (20, 2501, 24)])
def test_scratch_stays_within_one_copy(rows, depth, columns, monkeypatch):
    a, b = random((rows, depth), np.float16), random((depth, columns), np.float16)
    arrays = bw.to_device(a), bw.to_device(b), bw.empty((rows, columns), np.float16)
    scratch, empty = [], bw.empty
    monkeypatch.setattr(bw, "empty", lambda *given, **named: scratch.append(empty(*given, **named)) or scratch[-1])
    matmul(*arrays[:2], out=arrays[2])
    assert sum(array.nbytes for array in scratch) <= sum(array.nbytes for array in arrays)
    assert_product(arrays[2].to_host(), a, b)


@pytest.mark.parametrize(("count", "columns", "dtype"), [(2, 8, "f"), (7, 8, "i"), (19, 6, "f"), (5, 8, "d")])
def test_partial_sums_are_added_in_runs_and_groups(count, columns, dtype, monkeypatch):
    monkeypatch.setattr(split, "_MIN_FOR_RUNS", 0)
    parts, out = np.arange(count * 3 * columns, dtype=dtype).reshape(count, 3, -1), bw.empty((1, 3, columns), dtype)
    split.add(bw.to_device(parts), out, lambda total, row, column: total + column, bw.current_stream())
    assert (out.to_host()[0] == parts.sum(0) + np.arange(columns)).all()
