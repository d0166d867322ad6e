"""NumPy's reductions, products, sorting and linear algebra in kernels, against NumPy itself."""

import bisect
import copy
import itertools
import warnings

import ml_dtypes
import numpy as np
import pytest

import bytewarp as bw
from tests.tracer.language.oracle import fails, launch, refused, same

RANDOM = np.random.default_rng(16)
NAN, INF = np.nan, np.inf


def numbers(shape, dtype=np.float64):
    values = RANDOM.normal(size=shape) * 4
    if np.dtype(dtype).kind == "c":
        return (values + 1j * RANDOM.normal(size=shape)).astype(dtype)
    return values.astype(np.int64).astype(dtype) if np.dtype(dtype).kind in "biu" else values.astype(dtype)


def matches(function, *arguments, rtol=1e-12):
    """Check the shape, dtype and elements of each result that a function returns."""
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        expected = [np.asarray(result) for result in function(*copy.deepcopy(arguments))]
    outputs = tuple(np.zeros((1, *result.shape), result.dtype) for result in expected)

    def collect(outputs, *values):
        for out, result in zip(outputs, function(*values), strict=True):
            result = np.asarray(result)
            assert result.dtype == out.dtype, f"{result.dtype} is not {out.dtype}"
            assert result.shape == out.shape[1:]
            out[0] = result

    launch(collect, outputs, *arguments)
    for position, (out, wanted) in enumerate(zip(outputs, expected, strict=True)):
        got, wanted = out[0].astype(complex), wanted.astype(complex)
        np.testing.assert_allclose(got, wanted, rtol, rtol, err_msg=f"result {position}")


@pytest.mark.parametrize("dtype", [np.bool_, np.uint8, np.float16, np.complex64])
def test_reductions_have_numpys_dtypes(dtype):
    def reductions(x):
        return x.sum(), x[:3].prod(), x.min(), np.max(x), x.mean(), x.std(), x.argmax(), x.any(), np.count_nonzero(x)

    matches(reductions, numbers(21, dtype), rtol=2e-3 if dtype is np.float16 else 1e-5)


def test_small_floats_have_extremes():
    matches(lambda x, y: (x.max(), x.argmin(), y.min()), numbers(9, ml_dtypes.bfloat16), numbers(9, "float8_e4m3fn"))


@pytest.mark.parametrize("shape", [(2, 2, 2), (9, 11, 10)])
def test_reductions_take_axes(shape):
    def reductions(x):
        return (
            *(x.sum(), x.sum(1), x.mean((0, -1), keepdims=True), np.var(x, axis=2, ddof=1), x.argmin(), x.argmax(0)),
            *(np.ptp(x, (2, 1)), (x > -3).all(-1), x.max(1, initial=5, where=x < 6), np.add.reduce(x)),
        )

    matches(reductions, numbers(shape))


def test_nan_propagates_or_is_skipped():
    def reductions(x):
        return (
            *(x.max(1), x.argmin(1), np.nansum(x, 1), np.nanprod(x, 1), np.nanmin(x, 1), np.nanmax(x, 1)),
            *(np.nanmean(x, 1), np.nanstd(x, 1, ddof=1), np.nanargmax(x[1:], 1), np.median(x, 1), np.nanmedian(x, 1)),
        )

    matches(reductions, np.array([[NAN, NAN, NAN], [2, NAN, NAN], [NAN, -INF, -INF], [3, 1, 3], [INF, 1, NAN]]))


def test_reductions_of_nothing():
    matches(lambda x: (x.sum(), x.prod(), x.mean(), x.all(), x.max(initial=2), np.median(x)), np.zeros(0))
    fails(lambda x, n: print(x[n[0] :].max()), np.zeros(20), np.array([20]), match="max of no elements")
    fails(lambda x: print(np.nanargmin(x)), np.full(20, NAN), match="All-NaN")


def test_long_reductions_are_accurate():
    x = (100 + RANDOM.random(300_003)).astype(np.float32)
    wide, out = x.astype(float), np.zeros(5)

    def reductions(x, out):
        out[:] = x.mean(), x.var(), x @ x, np.linalg.norm(x), x.reshape(-1, 3).sum()

    launch(reductions, x, out)
    np.testing.assert_allclose(out, [wide.mean(), wide.var(), wide @ wide, np.linalg.norm(wide), wide.sum()], 1e-6)


@pytest.mark.parametrize("length", [5, 37])
def test_sorting(length):
    x = numbers((2, length)).round()
    x[0, 1] = NAN
    matches(lambda x: (np.sort(x), x[0].argsort(kind="stable"), np.sort(x, 0), np.median(x[1]), x.cumsum(1)), x)


def test_any_length_is_sorted_and_scanned_in_place():
    @bw.kernel
    def work(x, sums, middles):
        length = bw.global_id()
        row = x[length, :length]
        middles[length] = np.median(row)
        np.cumsum(row, out=sums[length, :length])
        row[:] = np.sort(row)

    x, sums, middles = numbers((300, 300)).round(1), np.zeros((300, 300)), np.zeros(300)
    original = x.copy()
    work[3, 100](x, sums, middles)
    for length in range(1, 300):
        row = original[length, :length]
        np.testing.assert_array_equal(x[length, :length], np.sort(row))
        np.testing.assert_array_equal(sums[length, :length], row.cumsum())
        assert middles[length] == np.median(row)


def test_a_sorted_copy_is_a_value_like_any_other():
    def work(x, out):
        ordered, sums = np.sort(x), x.cumsum()
        x[0] = 99
        out[0], out[1], out[2] = ordered, sums[::-1], np.cumsum(x[: len(x) // 20])
        out[3, :4] = np.sort(x)[:4]
        np.cumprod(x, out=out[4])
        out[5] += np.sort(x)

    same(work, numbers(20), np.ones((6, 20)))


@pytest.mark.parametrize("length", [6, 41])
def test_quantiles(length):
    x = numbers(length, np.float32)
    matches(lambda x, q: (np.quantile(x, q), np.percentile(x, (0, 100)), x.mean(where=x > 0)), x, 0.37, rtol=1e-6)


def test_searching_and_interpolation():
    def search(table, heights, x):
        return (
            *(np.searchsorted(table, x), table.searchsorted(x[1], "right"), np.digitize(x, table[::-1])),
            *(np.interp(x, table, heights), np.interp(x[0], table, heights, left=-1), np.polyval(table, x)),
        )

    matches(search, np.array([0.0, 1, 1, 2, 4]), np.array([1, 2, 3, INF, 5]), np.array([-1, 1, 0.3, 1.5, 3, 9, NAN]))


def test_sequences():
    def sequences(m, v, k):
        return (
            *(np.diff(m, 2), np.diff(v > 0), np.diff(v, prepend=0), np.cumprod(v), np.maximum.accumulate(m)),
            *(np.roll(v, k), np.roll(m, (1, -k), (0, 1)), np.tile(v, (2, 2)), np.repeat(m, 2, 0), np.trapezoid(m, v)),
            *(np.diag(v, -1), np.diag(m, 1), np.triu(m, 1), np.average(m, 1, v * v + 1), np.subtract.outer(v, v)),
            *(np.allclose(m, m + 1e-12), np.array_equal(m, v), np.array_equal(v, v)),
        )

    matches(sequences, numbers((3, 4)), numbers(4, np.int16), 7)


def test_a_diagonal_is_a_view():
    def diagonals(m):
        doubled = 2 * m
        seen = m.diagonal(1), np.diag(doubled, -2)
        m[0, 1] = doubled[2, 0] = 7
        return *seen, np.trace(m + 1), np.diagonal(m, 30)

    matches(diagonals, numbers((9, 12)))


@pytest.mark.parametrize("dtype", [np.int8, np.float32, np.complex128])
def test_products(dtype):
    def products(a, b, v):
        return a @ b, a @ v, v @ b, np.vdot(v, v), np.inner(a, a), np.outer(v, a[0]), np.cross(a, v), a.trace()

    matches(products, numbers((2, 3), dtype), numbers((3, 2), dtype), numbers(3, dtype), rtol=1e-5)


def test_products_of_long_rows_and_of_stacks():
    matches(lambda a, b: (a @ b, np.dot(a, b), a[0, 0] @ b[0]), numbers((2, 1, 3, 41)), numbers((3, 41, 2)))


def test_a_product_is_read_before_it_is_stored():
    def square(m):
        m[...] = m @ m
        m @= m

    same(square, numbers((3, 3), np.int64))
    same(square, numbers((9, 9), np.int64))


def test_products_do_not_broadcast_their_inner_axis():
    with pytest.raises((bw.CompileError, bw.KernelError), match=r"\(3,\) and \(1,\) are not aligned"):
        launch(lambda a, b: print(a @ b), np.ones(3), np.ones(1))


def test_norms():
    def norms(m):
        norm = np.linalg.norm
        vectors = [norm(m[0], order) for order in (None, 0, 1, 3, INF, -INF)]
        return *vectors, norm(m), norm(m, axis=0, keepdims=True), norm(m, 1), norm(m, 1, (1, 0)), norm(m, 2)

    matches(norms, numbers((2, 3), np.int32))


@pytest.mark.parametrize(("order", "dtype"), [(1, np.int64), (3, np.float32), (2, np.complex128), (9, np.float64)])
def test_factorisations(order, dtype):
    def factorise(a, positive, b):
        values, vectors = np.linalg.eigh(positive)
        solved = np.linalg.det(a), np.linalg.inv(a), np.linalg.solve(a, b)
        return *solved, np.linalg.cholesky(positive), values, abs(vectors)

    a = numbers((order, order), dtype) + np.eye(order, dtype=dtype)
    a[0, 0] = 3 * (order == 1)
    positive = np.tril(a @ a.conj().T + np.eye(order, dtype=dtype))
    matches(factorise, a, positive, numbers(order, dtype), rtol=2e-7 if dtype is np.float32 else 1e-9)


@pytest.mark.parametrize("order", [2, 3])
def test_a_float32_solve_is_as_accurate_as_numpys(order):
    @bw.kernel
    def solve(a, b, x):
        if (i := bw.global_id()) < len(a):
            x[i] = np.linalg.solve(a[i], b[i])

    a, b = numbers((400, order, order), np.float32), numbers((400, order), np.float32)
    a[:100] = a[:100, :1] + a[:100] * 1e-4
    a[100:200] *= 10.0 ** RANDOM.integers(-15, 15, (100, order, 1))
    a[200], a[201, 0, 0] = a[200] * 1e37, INF
    solve.over(len(a))(a, b, x := np.zeros_like(b))
    np.testing.assert_allclose(x, np.linalg.solve(a, b[..., None])[..., 0], rtol=3e-7, atol=1e-44)
    a[0, 1] = a[0, 0]
    fails(solve.__wrapped__, a, b, x, match="Singular matrix")


def test_stacks_of_matrices():
    def factorise(a, b):
        return np.linalg.det(a), np.linalg.solve(a, b), *np.linalg.slogdet(a[0]), np.linalg.matrix_power(a[0], 5)

    matches(factorise, numbers((3, 2, 2)), numbers((2, 3)))


def test_a_power_of_a_matrix_with_an_infinity_makes_no_new_nans():
    matches(lambda a: (np.linalg.matrix_power(a, 1), np.linalg.matrix_power(a, 2)), np.array([[INF, 1], [2, 3]]))


def test_bools_become_numpys_floats():
    matches(lambda a: (np.round(a > 0), np.angle(a > 0), np.angle(a)), numbers(3))


@pytest.mark.parametrize("x", [np.uint8([100, 3, 7]), np.float32([2.5, 3, -1])])
def test_a_whole_quantile_is_an_element(x):
    matches(lambda x: (np.quantile(x, 1), np.quantile(x, 0)), x)


def test_linear_algebra_raises_where_numpy_does():
    singular = np.array([[1.0, 2, 3], [2, 4, 6], [0, 0, 1]])
    matches(lambda a: (np.linalg.det(a),), singular)
    fails(lambda a: print(np.linalg.inv(a)[0, 0]), singular, match="LinAlgError: Singular matrix")
    fails(lambda a: print(np.linalg.cholesky(a)[0, 0]), singular, match="not positive definite")
    fails(lambda a: print(np.linalg.eigvalsh(a)[0]), np.full((3, 3), NAN), match="did not converge")
    refused(lambda a: print(np.linalg.det(a)), np.ones((2, 3)), match="square")
    refused(lambda a: print(np.linalg.det(a)), np.ones((2, 2), np.float16), match="unsupported in linalg")


def test_einsum_and_tensordot():
    def products(m, v, small):
        views = np.einsum("ji", m), np.einsum("ii->i", m[:, :9])
        sums = np.einsum("i,ij,j", v[:9], m, v), np.einsum("...j,j", m, v), np.einsum("ij,ij->j", small, small[:1])
        return *views, *sums, np.tensordot(m, m[:, :2], (0, 0)), np.kron(v[:2], small)

    matches(products, numbers((9, 10)), numbers(10), numbers((2, 3), np.int8) * 9)
    refused(lambda m: np.einsum("ij->k", m), numbers((2, 2)), match="never appeared")


def test_convolutions_of_any_two_lengths():
    def sliding(a, v):
        return np.convolve(a, v), np.convolve(a, v, "valid"), np.correlate(a, v, "same"), np.correlate(v, a, "same")

    matches(sliding, numbers(21), numbers(10, np.complex128))


def test_padding_splitting_and_grids():
    def shapes(m, v):
        pads = np.pad(m, ((1, 0), (0, 2)), constant_values=7), np.pad(v, (13, 24), "symmetric"), np.gradient(v, 0.5)
        grids = *np.meshgrid(v, v[:2]), np.mgrid[-2:3, 0:1:4j], np.r_[v, 1], np.linspace(m[0], m[1], 3)
        return *pads, *grids, *np.array_split(v, 4), np.rot90(m), np.tril(v), np.dstack([m, m]), m.flat[::4]

    matches(shapes, numbers((9, 10), np.int16), numbers(10))


def test_selecting_and_counting():
    def chosen(v, bins):
        picks = np.select([v > 1, v < -1], [v, -v], 7), np.take(v, bins * 9, mode="wrap"), np.isin(bins, (1, 2))
        return *picks, np.bincount(bins, v), *np.histogram(v, 4, (-3, 5)), *np.unravel_index(bins, (2, 3))

    matches(chosen, numbers(20), RANDOM.integers(0, 6, 20))


def test_copyto_casts_as_numpy_does():
    def copy_into(v, small):
        np.copyto(v[1:], v[:-1], where=small[1:] > 0)
        np.copyto(small, v, casting="unsafe")

    same(copy_into, numbers(20), numbers(20, np.int8))
    refused(lambda small, v: np.copyto(small, v), numbers(3, np.int8), numbers(3), match="cannot copy float64 to int8")


def test_ufunc_at_applies_repeated_indices_atomically():
    def update(v, places):
        own = np.zeros(6, np.uint8)
        np.add.at(own, places, 100)
        np.maximum.at(v, places, v[::-1])
        np.subtract.at(v, places, own[places])

    places = RANDOM.integers(0, 6, (4096, 12))
    same(update, numbers(12), places[0])
    bw.kernel(lambda counts, places: np.add.at(counts, places[bw.global_id()], 1))[64, 64](
        counts := np.zeros(6), places
    )
    assert (counts == np.bincount(places.ravel())).all()


def test_a_reshaped_window_is_a_copy_unless_it_can_be_a_view():
    def flatten(image, top, rows):
        pixels = image[top : top + rows, 1:4].reshape(-1, 3)
        image[0, 0] = pixels.sum(0)
        pixels[0] = 1

    for rows in (1, 3):
        same(flatten, numbers((9, 9, 3), np.int32), 2, rows)


def test_singular_values():
    def decomposed(a):
        u, s, vh = np.linalg.svd(a)
        return s, u[:, :2] * s @ vh, u.T @ u

    for a in (numbers((3, 2)), np.ones((3, 2)), np.zeros((3, 2))):
        matches(decomposed, a)
    matches(lambda a, b: np.linalg.lstsq(a, b), numbers((3, 2)), numbers(3), rtol=1e-10)


def test_what_may_be_none_or_a_number_is_an_array_once_it_is_one():
    def converted(rows):
        total, last = 0, None
        for row in rows:
            total, last = total + row, row
        return np.array(total), np.asarray(last), np.nansum(rows[0, 0]), rows[0, 0].clip(0, 1)

    matches(converted, numbers((9, 3)))
    refused(lambda v: np.arange(v), numbers(3), match="takes numbers")
    refused(lambda flags: flags[0] < 2**70, np.ones(1, bool), match="OverflowError")


def test_iterators_and_searches_of_the_standard_library():
    def gathered(v):
        pairs = [x * y for x, y in itertools.combinations(v, 2)]
        with np.errstate(divide="ignore"):
            weighted = [index[0] / x for index, x in np.ndenumerate(v)]
        return pairs, weighted, list(itertools.accumulate((v[0], v[1], v[2]))), bisect.bisect(np.sort(v), 0.5)

    matches(gathered, numbers(4))
