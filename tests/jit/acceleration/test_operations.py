"""Each of NumPy's functions that kernels stand in for gives NumPy's answer, in several dtypes and layouts."""

import inspect
import warnings
import weakref

import numpy as np
import pytest

import bytewarp as bw
from bytewarp.acceleration.operations import masks
from tests.jit.acceleration.support import assert_same, check, outcome, totals

pytestmark = pytest.mark.usefixtures("eager")
SUPPORTED, FALLING_BACK, RAISING = [], [], []


def inputs(function):
    """Return the arrays that a function's parameters name."""
    rng = np.random.default_rng(1)
    holes = rng.standard_normal((9, 14))
    holes[rng.random(holes.shape) < 0.2] = np.nan
    arrays = {
        "a": rng.standard_normal((9, 14)),
        "b": rng.standard_normal((14, 10)),
        "cube": rng.standard_normal((3, 9, 14)),
        "x": rng.standard_normal(2500),
        "single": rng.random((9, 14), np.float32),
        "z": rng.standard_normal((9, 14)) + 1j * rng.standard_normal((9, 14)),
        "k": rng.integers(0, 9, 2500),
        "pixels": rng.integers(0, 256, (9, 14), np.uint8),
        "holes": holes,
        "odd": np.array([0.5, np.nan, -np.inf, 2, np.inf, -0.0, 0, 1, np.nan, -3, 1e300, 2]),
    }
    return [arrays[name] for name in inspect.signature(function).parameters]


@SUPPORTED.append
def running_totals(a, x, k, single, z, pixels):
    along = a.cumsum(0), np.cumsum(a.T, 1), a[::-1, ::2].cumsum(), np.cumprod(a, axis=-1), z.cumsum(1)
    long = x.cumsum(), np.cumsum(k > 4), k.reshape(-1, 5).cumsum(0), (x * x).astype(np.float32).cumsum()
    return along, long, single.cumsum(1), pixels.cumsum(), pixels.cumsum(0, np.uint8), np.cumprod(k | 1)


@SUPPORTED.append
def running_extremes(x, cube, holes, k):
    turned = np.maximum.accumulate(cube.transpose(2, 0, 1), 1), np.logical_or.accumulate(k > 7)
    return np.maximum.accumulate(x), np.minimum.accumulate(holes.ravel()), np.fmax.accumulate(holes), turned


@SUPPORTED.append
def counts(k, x, pixels):
    return np.bincount(k), np.bincount(k, x, 20), np.bincount(pixels.ravel(), minlength=3), np.bincount(k[::-3] > 2)


@SUPPORTED.append
def histograms_of_one_array(x, k):
    counts, edges = np.histogram(x, 5)
    edges *= 2
    again = np.histogram(x, 5, weights=k)
    x[:20] *= 3
    return counts, edges, again, np.histogram(x, 5), np.histogram(x, 6)


@SUPPORTED.append
def histograms(x, k, single, pixels, odd):
    even = np.histogram(x), np.histogram(k, 8), np.histogram(single.T, 7), np.histogram(pixels, 256, (0, 256))
    on_edges = np.histogram(np.round(x, 1), 30, (-1.5, 1.5)), np.histogram(odd, 4, (0, 2)), np.histogram(x * 0, 3)
    weighted = np.histogram(x, 5, weights=k), np.histogram(x, 5, density=True, weights=x * x)
    return even, on_edges, weighted, np.histogram(k, [1, 2, 2, 5, 7]), np.histogram(odd, np.array([-1, 0, 2.0]))


@SUPPORTED.append
def sums_at_indices(a, b, k, x, z, pixels):
    before = a * 2
    np.add.at(a, k, x[:, None])
    np.subtract.at(b.T, (k - 9, k[::-1]), x)
    np.add.at(z, (slice(1, None), k), 1j)
    np.add.at(pixels, (k, 3), 1)
    np.add.at(x, k, x)
    return before


@SUPPORTED.append
def searches(x, k, odd, a):
    table = np.sort(x)
    sides = np.searchsorted(table, a.T), table.searchsorted(x, "right"), np.searchsorted([0, 2, 2, 5], k, side="right")
    return sides, np.searchsorted([-1, 0.0, 2], odd), np.digitize(odd, [0, 1, 2]), np.digitize(k, [1.0, 4], right=True)


@SUPPORTED.append
def interpolation(x, k, odd, a):
    grid = np.linspace(-2, 2, 14)
    plain = np.interp(x, grid, a[0]), np.interp(a.T, grid, a[1, ::-1], -5, 5), np.interp(k, [1, 3, 3, 7], [0, 4, 9, 2])
    return plain, np.interp(odd, [-1, 0, 1, 2], [np.inf, np.inf, 0, np.nan]), np.interp(k, [2, 2, 6, 6], [1, 2, 3, 4])


@SUPPORTED.append
def sorting(a, x, k, odd, cube, pixels):
    values = np.sort(x), np.sort(a.T), np.sort(cube, 1), np.sort(pixels, axis=None), np.sort(odd), np.sort(a[:, :1])
    places = x.argsort(), np.argsort(a.T, 0), np.argsort(cube, 0), np.argsort(k, kind="stable"), np.argsort(a, None)
    return values, places, np.argsort(odd, stable=True)


@SUPPORTED.append
def ranks(a, x, cube, holes, single, pixels):
    medians = np.median(x), np.median(a, 0), np.median(cube.T, 1, keepdims=True), np.median(holes, 0), np.median(pixels)
    shares = np.percentile(x, [0, 5, 50, 100]), np.quantile(cube, [0.3, 0.9], 1), np.percentile(single, 80.0, axis=-1)
    return medians, shares, np.quantile(holes, 0.5, 0, keepdims=True), np.percentile(a, [10], keepdims=True)


@SUPPORTED.append
def einsum_of_one(a, cube, pixels):
    view = np.einsum("ij->ji", a)
    view[0] += 1
    square = np.einsum("ii", a[:, :9]), np.einsum("bii->b", cube[..., :9]), np.einsum("ii->i", a[:, :9])
    return square, np.einsum("ij->", a), np.einsum("...j->...", cube.T), np.einsum("ij->j", pixels), view


@SUPPORTED.append
def einsum_of_two(a, b, cube, single, z, pixels):
    matrices = np.einsum("ij,jk", a, b), np.einsum("bij,jk->kbi", cube, b), np.einsum("bij,bkj->bik", cube, cube)
    fused = np.einsum("ij,ij->i", a, single), np.einsum("i,j", a[0], b[0]), np.einsum("...j,...j", cube, z)
    stretched = np.einsum("ij,jk->ik", a[:, :1], b), np.einsum("Ba,aA", a, b), np.einsum("ij,", a, 2.0)
    return matrices, fused, stretched, np.einsum("ij,kj", pixels, pixels), np.einsum("ji,ji->ij", a, a)


@SUPPORTED.append
def einsum_of_several(a, b, cube):
    chain = np.einsum("ij,jk,lk,ml->im", a, b, b, a), np.einsum("i,ij,j", a[:, 0], a, a[0])
    return chain, np.einsum("bij,jk,il->bkl", cube, b, a, optimize=True), np.einsum("ij,ij,ij->j", a, a, a)


@SUPPORTED.append
def other_products(a, b, cube, z):
    tensors = np.tensordot(cube, a), np.tensordot(cube, b, 1), np.tensordot(a, cube, ([0], [1])), np.tensordot(a, a)
    inner = np.inner(a, z), np.inner(a[0], a[1]), np.inner(a, cube), np.dot(a.T, cube), np.linalg.multi_dot([a, b, b.T])
    return tensors, inner, np.kron(a, b[:2]), np.cross(a[:, :3], a[:, 3:6]), np.cross(cube, cube[::-1], axis=0)


@SUPPORTED.append
def matrix_products_spelled_out(a, b, cube, single):
    mixed = (single[:, :, None] * b).sum(1), (cube[:, :, None] * a[::-1]).sum((0, 3), keepdims=True)
    terms = a.T[:, :, None] * b[:, None]
    a += 1
    return mixed, np.sum(cube.T[..., None] * b[:, None, None], 0), terms.sum(0), (np.roll(a, 1)[..., None] * b).sum(1)


@SUPPORTED.append
def convolutions(x, k, z, single):
    pairs = (x, x[:7]), (x[:6], x), (k, [1, -2, 1, 5]), (z[0, :4], z.ravel()), (single.ravel(), single[0])
    modes = "full", "same", "valid"
    return [f(u, v, mode) for f in (np.convolve, np.correlate) for u, v in pairs for mode in modes]


@SUPPORTED.append
def without_nans(holes, pixels, odd):
    sums = np.nansum(holes, 0), np.nanprod(holes, axis=1), np.nancumsum(holes), np.nanmean(pixels), np.nanstd(pixels, 0)
    spread = np.nanmean(holes), np.nanvar(holes.T, 1, ddof=1), np.nanstd(holes.astype(np.float32), 0, keepdims=True)
    numbers = np.nan_to_num(odd), np.nan_to_num(holes.T, nan=2.0), np.nan_to_num(odd, copy=False, posinf=9)
    return sums, spread, np.nanmax(holes), np.nanmin(holes, 1), numbers


@SUPPORTED.append
def statistics(a, b, single, pixels):
    means = np.average(a), np.average(a, 1, single[0]), np.average(pixels, weights=single, returned=True)
    return means, np.cov(a), np.cov(a[0], a[1]), np.corrcoef(b, rowvar=False), np.corrcoef(single, pixels)


@SUPPORTED.append
def calculus(a, x, single, pixels):
    slopes = np.gradient(a, 0.5), np.gradient(pixels, axis=1), np.gradient(x, np.arange(2500) ** 1.5, edge_order=2)
    areas = np.trapezoid(x, dx=0.1), np.trapezoid(a, a[:, 0], axis=0), np.trapezoid(single, a)
    return slopes, areas, np.polyval([1, -2, 3], single), np.polyval(a[0, :5], a.T), np.sinc(a)


@SUPPORTED.append
def borders(a, cube, pixels):
    modes = "edge", "wrap", "reflect", "symmetric"
    padded = [np.pad(array, (2, 1), mode) for array in (a.T, cube[:, ::-2], pixels + 1) for mode in modes]
    return padded, np.pad(a, ((20, 0), (0, 3)), mode="edge"), np.pad(a, 1, constant_values=2)


@SUPPORTED.append
def choices(a, single, k, pixels):
    cases = np.select([a < 0, a[0] < 1], [single, 2], -1), np.select([a.T > 0], [pixels.T]), np.argwhere(a > 0)
    np.put_along_axis(single, a.argmax(1)[:, None], 0, 1)
    return cases, np.take_along_axis(a, pixels % 14, 1), a[range(9), k[:9]], a[[[0], [1]], [[2, 3]]]


@SUPPORTED.append
def grids(a):
    bare = np.ndarray(a.shape, np.float32)
    bare[:] = a
    dense = np.mgrid[0:4, 1:9:2], np.mgrid[-1:1:5j, 0:4], np.ogrid[:4, :5], np.mgrid[:20], np.indices((4, 5))
    return bare, dense, np.fromfunction(lambda i, j: i - j, (4, 5)), np.diag(a[0]), np.diag(a[1], -2), np.diag(a * 2, 1)


@SUPPORTED.append
def the_last_of_a_repeated_index_wins(a, b, x):
    a[[3, 3]] = a[[3, 3]] * 2
    a[[0, 2, -9, 2]] = a[4:8]
    b[:, [1, 1, 4]] = x[:3]


@SUPPORTED.append
def options_of_reductions(a, single, pixels):
    c = a * 2
    masked = np.sum(c.T, 1, where=c.T > 0), (pixels + 1).sum(where=a > 0), np.max(c, 0, where=a[0] > 0, initial=-1)
    begun = (single * 2).max(initial=5), np.prod(c, 1, initial=2), (pixels * 1).sum(0, initial=300)
    written = np.mean(c, axis=0, out=c[0]) is not None, np.cumsum(a + 1, 1, out=a) is a
    return masked, begun, written, np.mean([c, a], axis=0), np.median((c, a, single), 0), np.max([c, single])


@SUPPORTED.append
def positions_and_the_rarer_reductions(a, k, holes):
    places = np.argmin(holes.T), holes.argmax(0, keepdims=True), (k % 3).argmin()
    return (
        places,
        np.bitwise_xor.reduce(k + 1),
        np.mean(a * 2, 1, where=a[0] > 0),
        np.isclose(holes, holes, equal_nan=True),
    )


@SUPPORTED.append
def masks_that_fuse(a, cube, x, k):
    rows, earlier = a[:, 0] > 0, x[x > 0]
    x[x > 0] = x[x > 0] ** 2 + k[x > 0]
    a[rows] += a[::-1][rows] * a[0]
    cube.T[1:, 2:][cube.T[1:, 2:] < 1] *= 2
    return earlier, x[k > 2].mean(), (x[k < 4] * k[k < 4]).var(), a[rows].max(0), cube[:, :, 0][cube[..., 1] > 0].sum()


@SUPPORTED.append
def masks_that_do_not_fuse(a, x, k):
    mask, other = k % 2 == 0, np.roll(k % 2 == 0, 1)
    x[mask] = x[other] + x[mask]
    k[mask] = k[mask] ** (k - 2 * (k % 2) * 9)[mask]
    first = x[k > 3] + 1
    x[mask] = x[mask] + np.arange(mask.sum())
    changed = k > 3
    before, changed[:100] = x[changed], True
    x[: len(before)] = x[k > 3]
    return first, before, x[changed].argmax(), a[a[:, 0] > 0].sum(1), a.T[a.T > 0] * 2, a.T[a[0] > 0], x[x > 9e9].sum()


@SUPPORTED.append
def rolls(x, k, pixels):
    grid, cells = x.reshape(50, 50), (k.reshape(50, 50) % 2).astype(np.uint8)
    around = sum([np.roll(np.roll(cells, i, 0), j, 1) for i in (-1, 0, 2) for j in (-2, 1)])
    slope = np.roll(grid, 1, 1) - np.roll(grid, (-1, 3), (0, 1)) + np.roll(np.roll(grid, 2, -1), 1, 1)
    grid += np.roll(grid.T, -1, 0)
    return around, slope, np.roll(grid.T, -1, 0) + np.roll(grid, 0, 1), np.roll(pixels, 1, 0) + 1


@SUPPORTED.append
def products_that_fuse_or_are_small(a, b, cube, x, k):
    small, wide = x[:900].reshape(-1, 3, 3), x.reshape(5, 500)
    vectors = 2 * a @ b[:, 0], b[:, 1] @ (b - 1), (a * a) @ b[:, :1], a[:1] @ (b + 1), (x - 1) @ (x + 1)
    stacks = small @ small[::-1], small.swapaxes(1, 2) @ small[0], k[:90].reshape(-1, 3, 2) @ k[:60].reshape(-1, 2, 2)
    return vectors, stacks, cube @ b, cube[:, :, None] @ b, cube @ b[:, 0], (wide * wide).sum(0), (-wide).T.max(1)


@SUPPORTED.append
def views_of_temporaries(cube, a, x):
    d = cube.T * 2 + a.T[..., None]
    stencil = d[1:, ::-1] - d[:-1] + d[:1], (x - 1)[::2] + (x + 1)[:0:-2], (cube - a[0]).T.sum(1)
    merged, windows = (cube + 1).ravel() * 2, np.lib.stride_tricks.sliding_window_view(x * x, 3).max(1)
    cube[:, 1:] = (cube + a)[:, :-1]
    return stencil, merged, windows, (x * x).reshape(50, 50).T + 1, (x + x).view(np.int64) >> 60


@SUPPORTED.append
def comparisons_and_angles(a, z, odd):
    return np.allclose(a, a), np.array_equal(a, -a), np.isneginf(odd), np.angle(z), np.meshgrid(a[0], a[:, 1])


@SUPPORTED.append
def synonyms(a, k, pixels):
    c = a * 20
    elements = c.item(17), c.T.item(-2), c.item(2, 3), (c[:1, :1] + 1).item()
    c.sort(0)
    converted = np.int16(c), np.float32(c.T), np.float64(c) is c, np.asfortranarray(c), np.rot90(c + 1)
    picked = np.take(c, [1, 2], 0), np.repeat(c, np.int64(2), 1), np.percentile(pixels, [2, 98])
    return elements, converted, picked, divmod(k, 4), np.divmod(c, 2.5)


@SUPPORTED.append
def fractional_powers(odd):
    return [odd**exponent for exponent in (-1.5, -0.5, 0.5, 1.5)]


@SUPPORTED.append
def layouts_of_picks_and_products(cube, k):
    return cube.T[1, :, k[:20] % 3], cube[1, :, k[:20]], np.dot(cube.T, cube[:, 0, 0])


@FALLING_BACK.append
def tables_out_of_order(x, a):
    return np.searchsorted(a[0], x), np.interp(x, a[0], a[1]), np.digitize(x, [2, 1, 0]), np.interp(x, [0], [1])


@FALLING_BACK.append
def a_complex_table(x):
    return np.interp(x, [0, 1], [1, 2j])


@FALLING_BACK.append
def vectors_that_cross(a, b, x):
    a[:, 2] = a[1, :9]
    np.copyto(b[::-1, 2][4:], b[1, ::-1], where=x[:10] < 9)
    x[:100:2], x[200:250] = x[:50], x[200:300:2]


@FALLING_BACK.append
def ties_in_an_unstable_sort(k, odd):
    return np.argsort(k), np.argsort(odd)


@FALLING_BACK.append
def a_running_product_past_zero(x):
    return np.cumprod(np.where(np.arange(len(x)) == 0, 0, x * 1e100))


@FALLING_BACK.append
def unusual_arguments(a, x, k, pixels):
    np.maximum.at(x, k, x[::-1].copy())
    np.add.at(pixels, k, 0.5)
    return np.pad(a, 30, "reflect"), np.pad(a, 2, "reflect", reflect_type="odd"), np.histogram(x, "auto")


@FALLING_BACK.append
def functions_that_are_told_to_write(a, x):
    out, doubled = a[0] * 2, x * 2
    np.median(doubled, None, None, True)
    np.take(x, np.arange(14), out=out)
    return doubled + 1, out + 1


RAISING += [
    lambda k: np.bincount(k - 1),
    lambda x: np.bincount(x),
    lambda k: np.bincount(k, minlength=-1),
    lambda k, z: np.bincount(k[:126], z.ravel()),
    lambda odd: np.histogram(odd),
    lambda x: np.histogram(x, [2, 1]),
    lambda a, k: np.add.at(a, k + 1, 1),
    lambda a, k, x: np.add.at(a, k, x),
    lambda a: np.einsum("ij,jk", a, a),
    lambda a: np.einsum("ij->k", a),
    lambda a: np.tensordot(a, a, 1),
    lambda a: np.tensordot(a, a, ([0, 0], [0, 0])),
    lambda a: a.cumsum(2),
    lambda a: np.sort(a, kind="best guess"),
    lambda x: np.percentile(x, 101),
    lambda x: np.convolve(x, x[:0]),
    lambda a: np.select([a], [a]),
    lambda a: np.average(a, weights=a * 0),
    lambda a: np.pad(a, 1, "edge", constant_values=1),
    lambda cube: np.diag(cube),
    lambda a: (a * 2).item(),
    lambda a: np.max(a * 2, where=a > 0),
    lambda a: np.sum(a * 2, 0, out=a[:, 0]),
    lambda a: np.std(a * 2, initial=1),
    lambda a: np.sum([a, a[1:]]),
]


@pytest.mark.parametrize("function", SUPPORTED)
def test_kernels_give_numpys_answer(function, either):
    check(function, *inputs(function))


@pytest.mark.parametrize("function", SUPPORTED)
def test_device_arrays_give_numpys_answer(function, like_gpu):
    expected, changed, _ = outcome(function, inputs(function))
    accelerated = bw.accelerate(function, strict=True)
    for _ in range(3):  # A later call may be a replay.
        given = [bw.to_device(array) for array in inputs(function)]
        with np.errstate(all="ignore"):
            found = accelerated(*given)
        for mine, theirs in zip(leaves([found, given]), leaves([expected, changed]), strict=True):
            mine = mine.to_host() if isinstance(mine, bw.DeviceArray) else mine
            assert_same(np.array(mine, order="C"), np.array(theirs, order="C"))


def leaves(value):
    return [leaf for item in value for leaf in leaves(item)] if isinstance(value, (tuple, list)) else [value]


@pytest.mark.parametrize("function", FALLING_BACK)
def test_numpy_does_what_kernels_cannot(function, either):
    check(function, *inputs(function), strict=False)


@pytest.mark.parametrize("function", RAISING)
def test_the_error_is_numpys(function, either):
    check(function, *inputs(function), strict=False, raises=Exception)


@pytest.mark.parametrize("function", [np.nanmean, np.nanstd, np.nanmax])
def test_a_slice_of_nans_gives_numpys_warning(function, either):
    holes = np.ones((9, 14))
    holes[3] = np.nan
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        found = bw.accelerate(lambda a: function(a * 2, axis=1))(holes)
    assert np.isnan(found).nonzero()[0].tolist() == [3] and "slice" in str(caught[0].message)


def test_an_array_that_numpy_only_reads_is_sent_once(like_gpu):
    def solutions(matrix, b):
        for _ in range(5):
            b = np.linalg.solve(matrix, b) + (matrix * 2).sum(0)
        return b

    matrix = np.eye(100) * 2
    assert totals(bw.accelerate(solutions).explain(matrix, np.ones(100)))[2] < 1.2 * matrix.nbytes


def test_arrays_that_numpy_made_are_freed_once_they_die():
    def draws(x, made):
        for _ in range(10):
            x += made.pop()
        return x

    made = [np.full(100, float(n)) for n in range(10)]
    freed, x = [], np.zeros(100)
    for array in made:
        weakref.finalize(array, lambda: freed.append(len(made)))
    del array
    assert (bw.accelerate(draws)(x, made) == 45).all()
    assert freed[0] > 5


@pytest.mark.cpu
@pytest.mark.parametrize("sparse", [0, 1 << 40])
def test_masks_on_the_cpu_in_kernels_and_in_numpy(sparse, monkeypatch):
    def masked(a, z):
        before, mask = z * 2, a > 0
        z[mask] = z[mask] ** 2 + a[mask]
        return before, z + 1, a[mask[:, 0]]

    monkeypatch.setattr(masks, "_SPARSE", sparse)
    check(masked, *inputs(masked))


def test_a_pivot_that_stays_in_place_does_not_bring_the_matrix_back(like_gpu):
    def swaps(matrix):
        for row in range(5):
            matrix *= 2
            matrix[[row, row]] = matrix[[row, row]]

    matrix = np.ones((50, 50))
    assert totals(bw.accelerate(swaps, strict=True).explain(matrix))[3] == matrix.nbytes


@pytest.mark.parametrize(
    ("statement", "launches"),
    [("x[x > 0] = x[x > 0] ** 2", 2), ("m = x > 0; y[m] += np.sqrt(x[m])", 2), ("return y[x > 0].max()", 3)],
)
def test_a_mask_that_only_picks_the_elements_to_work_on_is_not_listed(statement, launches, either):
    exec(f"def f(x, y): {statement}", namespace := {"np": np})
    x = np.random.default_rng(0).standard_normal(2000)
    explanation = bw.accelerate(namespace["f"], strict=True).explain(x, x + 1)
    assert totals(explanation)[0] <= launches and "of its own" not in explanation and "own routine" not in explanation


def test_a_stencil_of_a_stencil_is_one_kernel(either):
    def biharmonic(u):
        flux = u[1:] - u[:-1]
        curvature = flux[1:, 1:] - flux[:-1, 1:]
        return curvature[:, 1:] + curvature[:, :-1]

    u = np.random.default_rng(0).random((30, 20))
    check(biharmonic, u)
    assert totals(bw.accelerate(biharmonic, strict=True).explain(u))[0] == 1


@pytest.mark.cpu
@pytest.mark.parametrize("is_sorted", [False, True])
def test_a_ragged_mask_pays_where_one_of_long_runs_does_not(is_sorted, monkeypatch):
    def update(x, y):
        for step in range(60):
            mask = x > 0.5 + step / 1000
            y[mask] = x[mask] - y[mask]

    monkeypatch.undo()  # The cost model needs arrays of their real sizes.
    x = np.random.default_rng(0).random(100_000)
    x = np.sort(x) if is_sorted else x
    assert ("do not pay" in bw.accelerate(update).explain(x, x + 1)) == is_sorted


@pytest.mark.parametrize("dtype", ["f", "d", "b", "H", "l"])
def test_a_histograms_edges_have_numpys_bits(dtype, eager, either):
    accelerated, random = bw.accelerate(lambda x, n: np.histogram(x, n), strict=True), np.random.default_rng(0)  # noqa: PLW0108
    for bins in random.integers(1, 300, 20).tolist():
        x = (random.uniform(0, 60) + random.uniform(0, 60, 500)).astype(dtype)
        for found, expected in zip(accelerated(x, bins), np.histogram(x, bins), strict=True):
            np.testing.assert_array_equal(found, expected, strict=True)
