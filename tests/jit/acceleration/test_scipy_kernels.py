"""SciPy's filters, transforms and sparse products, and NumPy's segments and stacks, run as kernels."""

import numpy as np
import pytest

import bytewarp as bw
from tests.jit.acceleration.support import assert_same, check, outcome, totals

ndimage = pytest.importorskip("scipy.ndimage")
fft = pytest.importorskip("scipy.fft")
signal = pytest.importorskip("scipy.signal")
sparse = pytest.importorskip("scipy.sparse")

pytestmark = pytest.mark.usefixtures("eager", "like_gpu")
RANDOM = np.random.default_rng(0)
IMAGE, WINDOW = RANDOM.random((13, 17)), RANDOM.random((3, 4))
MODES = ["reflect", "constant", "nearest", "mirror", "wrap", "grid-wrap", "grid-constant"]


def check_kernels(function, *arguments, **options):
    check(function, *arguments, **options)
    report = bw.accelerate(function, strict=True).explain(*arguments)
    assert totals(report)[0] and "own routine" not in report


@pytest.mark.parametrize("mode", MODES[:5])
def test_filters_in_each_mode(mode):
    def filtered(x, w):
        return (
            ndimage.gaussian_filter(x, (1.0, 1.5), order=(1, 2), mode=mode, cval=0.3),
            ndimage.gaussian_filter1d(x, 0.8, 0, mode=mode),
            ndimage.uniform_filter(x, (4, 3), mode=mode, origin=(-1, 1), cval=2),
            ndimage.convolve(x, w, mode=mode, origin=(1, -1)),
            ndimage.correlate(x, w, mode=mode, origin=(-1, 1)),
            ndimage.convolve1d(x, w[0], 0, mode=mode, origin=1),
            ndimage.sobel(x, 0, mode=mode, cval=1),
            ndimage.laplace(x, mode=[mode, "nearest"]),
            ndimage.minimum_filter(x, (2, 3), mode=mode, cval=0.2),
            ndimage.maximum_filter(x, footprint=w > 0.4, mode=mode, origin=(0, 1)),
        )

    check_kernels(filtered, IMAGE, WINDOW)


def test_dtypes_and_outputs_of_filters():
    def filtered(x, small, out):
        same = ndimage.gaussian_filter(x, 1, output=out, axes=1) is out
        return (
            same,
            ndimage.prewitt(small, output=float),
            ndimage.maximum_filter(small, 3),
            ndimage.uniform_filter(x, 1),
        )

    check_kernels(filtered, IMAGE.T.astype(np.float32), (IMAGE * 255).astype(np.uint8), np.zeros((17, 13), np.float32))


def test_nans_and_infinities_spread_as_in_scipy():
    image = np.where(IMAGE > 0.98, np.nan, np.where(IMAGE < 0.02, np.inf, IMAGE))
    check_kernels(lambda x: (ndimage.uniform_filter(x, 3, axes=1), ndimage.convolve(x, np.eye(3))), image)


def test_what_depends_on_scipys_algorithm_is_left_to_it():
    def filtered(x, small):
        y = x + 1
        return (
            ndimage.uniform_filter(y),
            ndimage.minimum_filter(y, 3),
            ndimage.sobel(small),
            ndimage.median_filter(y, 3),
        )

    check(filtered, np.where(IMAGE > 0.95, np.nan, IMAGE), (IMAGE * 255).astype(np.uint8), strict=False)


@pytest.mark.parametrize("settings", [{"mode": "none"}, {"origin": 2}, {"output": np.zeros(3)}, {"axes": (0, 0)}])
def test_a_bad_setting_gives_scipys_error(settings):
    check(lambda x, w, k: ndimage.correlate(x, w, **k), IMAGE, WINDOW, settings, strict=False, raises=Exception)


@pytest.mark.parametrize("mode", MODES)
def test_map_coordinates(mode):
    places = np.concatenate(
        [RANDOM.uniform(-40, 40, (2, 99)), RANDOM.uniform(-1, 17, (2, 99)), [[0, 12, 24], [16, 0, -16]]], 1
    )
    check_kernels(lambda x, c: ndimage.map_coordinates(x, c, order=1, mode=mode, cval=7), IMAGE, places)


def test_transforms():
    def transformed(x):
        half = fft.rfft2(x, workers=2)
        return half, fft.irfftn(half, x.shape), fft.ifft(x.T, 16, 0, "ortho"), fft.fftshift(x), fft.ifftshift(x, 1)

    check_kernels(transformed, IMAGE[:8, :16])
    check(lambda x: fft.fft(x, norm="none"), IMAGE, strict=False, raises=ValueError)
    check(lambda x: fft.fft(x, 0), IMAGE, strict=False, raises=ValueError)


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
def test_convolutions(mode):
    def convolved(x, w):
        direct = signal.convolve(x, w, mode, "direct"), signal.correlate(x, w, mode, "direct")
        return direct, signal.fftconvolve(x, w, mode), signal.correlate(x, w, mode, "fft"), signal.convolve(x, w, mode)

    check_kernels(convolved, IMAGE[:, :13], WINDOW)


def test_csr_products():
    matrix = sparse.csr_array(np.where(IMAGE > 0.9, IMAGE, 0))

    def products(x, dense):
        return matrix @ (x * matrix.shape[0]), matrix.dot(x), matrix @ dense

    check_kernels(products, IMAGE[0], IMAGE.T[:, :3])
    check(lambda x: matrix @ x, IMAGE[0, 1:], strict=False, raises=ValueError)


def test_unique_and_reduceat():
    def grouped(keys, x):
        values, first, inverse, counts = np.unique(keys, True, True, True)
        starts = np.arange(0, x.size, 9)
        return (
            values,
            first,
            inverse,
            counts,
            np.unique(keys),
            np.add.reduceat(x, starts),
            np.maximum.reduceat(x, starts),
        )

    check_kernels(grouped, RANDOM.integers(0, 40, (13, 17)), IMAGE.ravel())
    check(lambda x: (np.add.reduceat(x, [5, 2, 2, 9]), np.unique(x)), np.append(IMAGE, [np.nan] * 2), strict=False)


def test_stacks_of_small_matrices():
    def solved(a, b):
        return np.linalg.solve(a, b), np.linalg.solve(a, b[0, :, 0]), np.linalg.inv(a), np.linalg.det(a)

    stack = RANDOM.random((2, 5, 3, 3)) + 2 * np.eye(3)
    check_kernels(solved, stack, RANDOM.random((5, 3, 2)))
    found, expected = bw.accelerate(lambda a: np.linalg.eigh(a), strict=True)(stack), np.linalg.eigh(stack)  # noqa: PLW0108
    assert_same([found.eigenvalues, abs(found.eigenvectors)], [expected.eigenvalues, abs(expected.eigenvectors)])
    check_kernels(lambda a: (np.linalg.cholesky(a), np.linalg.eigvalsh(a)), stack[:, :, :2, :2].copy())
    check(lambda a: np.linalg.inv(a.swapaxes(0, 1)), stack, strict=False)
    stack[1, 2] = 1
    check(lambda a: np.linalg.inv(a + 0), stack, strict=False, raises=np.linalg.LinAlgError)


def positive_definite(n, dtype):
    root = RANDOM.random((n, n)) + (1j * RANDOM.random((n, n)) if np.dtype(dtype).kind == "c" else 0)
    return (root @ root.conj().T + np.eye(n)).astype(dtype)


@pytest.mark.parametrize(("n", "dtype"), [(31, "d"), (64, "f"), (330, "d"), (97, "D")])
def test_the_cholesky_factor_of_a_large_matrix(n, dtype, like_gpu):
    matrix = positive_definite(n, dtype)
    matrix[np.triu_indices(n, 1)] = np.nan
    check(lambda a: (np.linalg.cholesky(a), np.linalg.cholesky(a.copy("F")), a), matrix, tolerance=1e-6)


@pytest.mark.parametrize("place", [(0, 0), (69, 69), (40, 3)])
@pytest.mark.parametrize("value", [-1, 1e9, np.nan, np.inf])
def test_numpy_judges_a_matrix_that_may_not_be_positive_definite(place, value, like_gpu):
    matrix = positive_definite(70, "d")
    matrix[place] = value
    assert_same(*(outcome(it, [matrix]) for it in (bw.accelerate(np.linalg.cholesky), np.linalg.cholesky)))


def system(n, dtype, *sides):
    def random(*shape):
        return (RANDOM.normal(size=shape) + (1j * RANDOM.normal(size=shape) if dtype in "FD" else 0)).astype(dtype)

    matrix = random(n, n)
    np.fill_diagonal(matrix, 0)  # It needs pivots.
    return matrix, random(n, *sides)


@pytest.mark.parametrize(
    ("n", "dtype", "sides"), [(31, "d", ()), (48, "f", (9,)), (290, "d", (3,)), (70, "D", (17,)), (33, "F", ())]
)
def test_a_large_system(n, dtype, sides, like_gpu):
    def solved(a, b):
        return np.linalg.solve(a, b), np.linalg.solve(a.T, b[::-1] > 0.5), np.linalg.inv(a[-30:, :30]), a, b

    check(solved, *system(n, dtype, *sides), tolerance=1e-8)


@pytest.mark.parametrize("fault", ["a repeated row", "a column of zeros", "a nan", "negative nans", "an infinite side"])
def test_numpy_judges_a_system_that_may_have_no_solution(fault, like_gpu):
    a, b = system(40, "d")
    if fault == "a repeated row":
        a[35] = a[2]
    elif fault == "a column of zeros":
        a[:, 20] = 0
    elif fault == "a nan":
        a[39, 3] = np.nan
    elif fault == "negative nans":
        a[:, 0] = np.copysign(np.nan, -1)
    else:
        b[7] = np.inf
    solve = bw.accelerate(lambda a, b: np.linalg.solve(a, b))  # noqa: PLW0108
    assert_same(*(outcome(it, [a, b]) for it in (solve, np.linalg.solve)))
