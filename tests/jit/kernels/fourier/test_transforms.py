"""fft, ifft, rfft, irfft and fft_convolve give NumPy's answers."""

import ml_dtypes
import numpy as np
import pytest

import bytewarp as bw
from bytewarp.core.library_call import LibraryCall
from bytewarp.kernels import fft, fft_convolve, ifft, irfft, rfft
from bytewarp.kernels.fourier import shapes, tables, tiles
from tests.jit.kernels.fourier.signals import assert_close, check, convolution, signal, wide

CLUSTERED, LONG = 2**15, 30_000


@pytest.mark.parametrize("n", [1, 2, 16, 64, 1024, 4096, 13, 360, 2310, 17, 4 * 37, 1009, CLUSTERED, LONG])
def test_lengths(n):
    x = signal((3, n))
    assert check("fft", x).dtype == np.complex64
    check("ifft", x)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "n", [4, 8, 32, 128, 256, 512, 2048, 3125, 2**13, 2**14, 2**16, 2**17, 2**20, 2**23, 10**6, 100_003]
)
def test_more_lengths(n):
    check("fft", signal((2 + 20_000 // n, n)))


@pytest.mark.parametrize("n", [64, 131, 2**14, pytest.param(2**18, marks=pytest.mark.gpu)])
def test_complex128(n):
    assert check("fft", signal((2, n), np.complex128)).dtype == np.complex128


def test_three_passes(monkeypatch):
    monkeypatch.setattr(tiles, "longest_across", lambda *_: 8)
    check("fft", signal((4 * 6 * 8, 2)), axis=0)


def test_bluestein_in_several_passes():
    check("ifft", signal(8209))


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_any_axis(axis):
    check("fft", signal((16, 16, 16)), axis=axis)


@pytest.mark.parametrize(
    "view",
    [lambda x: x.T, lambda x: x[::-3, ::-1], lambda x: np.broadcast_to(x[1], (5, 16)), lambda x: x[2]],
    ids=["transposed", "reversed", "broadcast", "one line"],
)
def test_any_strides(view):
    x = signal((16, 16))
    assert_close(fft(view(x)), np.fft.fft(wide(view(x))))


@pytest.mark.parametrize("given", [5, 16, 40])
def test_n_pads_or_crops(given):
    check("fft", signal((3, given)), n=16)


@pytest.mark.parametrize("norm", [None, "backward", "ortho", "forward"])
@pytest.mark.parametrize("name", ["fft", "ifft"])
def test_norm(name, norm):
    check(name, signal((3, 16)), norm=norm)


@pytest.mark.parametrize(
    "n", [2, 16, 15, 131, LONG, 2**16, *(pytest.param(n, marks=pytest.mark.gpu) for n in (262, 3**10, 2**23))]
)
def test_real_transforms(n):
    assert check("rfft", signal((3, n), np.float32)).dtype == np.complex64
    # Random terms have imaginary parts at zero frequency and at n / 2, which NumPy ignores.
    assert check("irfft", signal((3, n // 2 + 1)), n=n).dtype == np.float32


def test_irfft_ignores_what_a_real_signal_cannot_have():
    x = signal((3, 9))
    expected = np.fft.irfft(wide(x))
    x.imag[:, [0, -1]] = np.nan
    assert_close(irfft(x), expected)


def test_irfft_pads_its_terms():
    check("irfft", signal((3, 4)), n=16, norm="ortho")


@pytest.mark.parametrize(
    ("dtype", "result"),
    [(np.float16, np.complex64), (ml_dtypes.bfloat16, np.complex64), (np.int16, np.complex128), (bool, np.complex128)],
)
def test_precision_follows_numpy(dtype, result):
    assert check("fft", (9 * signal((3, 2), float)).astype(dtype)).dtype == result


def test_empty_arrays():
    assert fft(np.empty((0, 16), np.complex64)).shape == (0, 16)
    assert rfft(np.empty((4, 0, 16), np.float32), axis=0).shape == (3, 0, 16)
    np.testing.assert_array_equal(fft(np.empty((3, 0), np.complex64), n=16), np.zeros((3, 16)))


def test_a_nan_stays_in_its_line():
    x = signal((3, 64))
    x[1, 5] = np.nan
    assert np.isnan(fft(x)).all(axis=1).tolist() == [False, True, False]


@pytest.mark.parametrize("n", [64, 131, CLUSTERED, LONG])
def test_in_place(n):
    x = signal((3, n))
    array = bw.to_device(x)
    assert fft(array, out=array) is array
    assert_close(array.to_host(), np.fft.fft(wide(x)))


def test_out_may_overlap_the_input():
    x = signal((40, 64))
    expected = np.fft.fft(wide(x[:-1]))
    assert_close(fft(x[:-1], out=x[1:]), expected)


def test_only_out_is_written():
    frame = np.full((5, 66), 7, np.complex64)
    x = signal((3, 64))
    assert_close(fft(x, out=frame[1:4, :64]), np.fft.fft(wide(x)))
    frame[1:4, :64] = 7
    assert (frame == 7).all()


def test_device_arrays_stay_on_the_device():
    x = signal((3, 64))
    result = ifft(fft(bw.to_device(x)))
    assert isinstance(result, bw.DeviceArray)
    assert_close(result.to_host(), x)


@pytest.mark.parametrize("n", [64, 1024, 131, LONG])
def test_convolve(n):
    x, spectrum = signal((3, n)), signal(n)
    assert_close(fft_convolve(x, spectrum), convolution(x, spectrum))


def test_convolve_broadcasts_and_promotes():
    x, spectrum = signal((2, 1, 4), np.float32), signal((3, 4), np.float64)
    result = fft_convolve(x, spectrum)
    assert result.dtype == np.complex128
    assert_close(result, convolution(x, spectrum))


def test_convolve_in_place():
    x, spectrum = signal((3, LONG)), signal(LONG)
    expected = convolution(x, spectrum)
    assert_close(fft_convolve(x, spectrum, out=x), expected)


def test_convolve_is_one_launch(monkeypatch):
    tilings = []
    monkeypatch.setattr(
        tiles, "kernel_for", lambda tiling, real=tiles.kernel_for: tilings.append(tiling) or real(tiling)
    )
    fft_convolve(signal((3, 1024)), signal(1024))
    assert len(tilings) == 1


def test_new_batches_directions_and_norms_compile_nothing():
    x = signal((3, 64))
    fft(x)
    tiling = tiles.choose_tiling(x.strides, x.strides, (3,), 64, np.complex64, False, 48 * 1024)
    before = tiles.kernel_for(tiling).cache_info()
    for lines in (2, 17, 100):
        check("ifft", signal((lines, 2, 64)), norm="ortho")
    after = tiles.kernel_for(tiling).cache_info()
    assert (after.compiles, after.disk_hits, after.hits) == (before.compiles, before.disk_hits, before.hits + 3)


@pytest.mark.parametrize(
    ("call", "copies"),
    [
        (lambda x: fft(x[:, :4096]), 0),
        (lambda x: fft(x), 0),
        (lambda x: fft(x, out=x), 1),
        (lambda x: fft_convolve(x, x[0]), 1),
    ],
    ids=["short", "long", "long in place", "long convolution"],
)
def test_scratch_is_at_most_one_copy(monkeypatch, call, copies):
    x, totals = signal((3, LONG)), []
    monkeypatch.setattr(
        LibraryCall, "finish", lambda self, real=LibraryCall.finish: totals.append(self.scratch_bytes) or real(self)
    )
    call(x)
    assert totals == [copies * x.nbytes]


X = np.ones((2, 8), np.complex64)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fft(X, n=0), "fft: the transform's length must be from 1"),
        (lambda: fft(X[:, :0]), "length must be from 1"),
        (lambda: irfft(X[:, :1]), "irfft: the transform's length must be from 1"),
        (lambda: fft(X, n=shapes.LONGEST + 1), "length must be from 1"),
        (lambda: fft(X, n=8.0), "n must be an integer"),
        (lambda: fft(X, axis=2), r"shape \(2, 8\), and so no axis 2"),
        (lambda: fft(X[0, 0, ...]), "no axis -1"),
        (lambda: ifft(X, norm="unit"), "ifft: norm must be"),
        (lambda: ifft(X, norm=[]), "norm must be"),
        (lambda: rfft(X), "x must be real"),
        (lambda: fft(np.ones(4, [("a", "f4")])), "x has dtype"),
        (lambda: fft("text"), "fft: .*x"),
        (lambda: fft(X, out=np.empty((2, 8), np.complex128)), "must be complex64 of shape"),
        (lambda: rfft(X.real, out=np.empty((2, 8), np.complex64)), r"of shape \(2, 5\)"),
        (lambda: fft_convolve(X, X[0, :5]), "does not broadcast"),
        (lambda: fft_convolve(X[:, :1], X[0]), "does not broadcast"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(bw.LaunchError, match=message):
        call()


@pytest.mark.skipif(np.finfo(np.longdouble).eps == np.finfo(float).eps, reason="needs a wider float")
def test_long_tables_of_twiddle_factors_keep_their_precision():
    radix, span = 60, 8200
    for table, step in zip(tables.twiddles(radix, span, 16, np.complex128), (1, 16), strict=True):
        angles = 8 * np.arctan(np.longdouble(1)) * np.outer(step * np.arange(len(table)), range(span)) / (radix * span)
        assert abs(table - np.exp(-1j * angles)).max() < 1.5 * np.finfo(float).eps


@pytest.mark.parametrize(
    ("n", "dtype"),
    [(2 * CLUSTERED, np.float32), pytest.param(2**17, np.float32, marks=pytest.mark.gpu), (2**15, float)],
)
def test_a_real_line_that_fills_a_cluster(n, dtype):
    check("rfft", signal((2, n), dtype))
