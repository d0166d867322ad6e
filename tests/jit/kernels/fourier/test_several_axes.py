"""fftn and its relatives give NumPy's answers, convolve and correlate give SciPy's, and all have gradients."""

import functools

import numpy as np
import pytest

import bytewarp as bw
from bytewarp import kernels
from tests.jit.kernels.fourier.signals import assert_close, check, signal, wide

scipy_signal = pytest.importorskip("scipy.signal")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("fft2", {}),
        ("ifft2", {"norm": "ortho"}),
        ("rfft2", {"norm": "forward"}),
        ("irfft2", {}),
        ("fftn", {}),
        ("ifftn", {"s": (4, 2), "axes": (0, 2)}),
        ("fftn", {"s": [2, 4, -1], "axes": [1, 1, 2]}),
        ("rfftn", {"s": (4, 3), "axes": (2, 0)}),
        ("irfftn", {"s": (2, 4, 3), "axes": (0, 1, 2)}),
    ],
)
def test_transforms(name, options):
    x = signal((2, 4, 4), np.float32 if name.startswith("r") else np.complex64)
    before = x.copy()
    check(name, x, **options)
    np.testing.assert_array_equal(x, before)


def test_lengths_without_axes_are_those_of_the_last_axes():
    x = signal((2, 4, 4))
    assert_close(kernels.fftn(x, (4, 2)), np.fft.fft2(wide(x), (4, 2)))


def test_in_place():
    x = signal((2, 4, 4))
    array = bw.to_device(x)
    assert kernels.fftn(array, out=array) is array
    assert_close(array.to_host(), np.fft.fftn(wide(x)))


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "options"),
    [
        ("fft2", (3, 64, 64), np.float32, {}),
        ("ifftn", (2, 64, 256), np.complex64, {"norm": "ortho"}),
        ("fftn", (128, 2, 130), np.complex64, {"s": (128, 128), "axes": (0, 2)}),
        ("ifft2", (32, 32), np.complex128, {}),
        *[
            pytest.param("fftn", (2, *shape), dtype, {}, marks=pytest.mark.gpu)
            for shape in [(256, 256), (64, 1024), (1024, 64), (128, 64), (128, 256), (32, 1024), (1024, 32)]
            for dtype in (np.complex64, np.complex128)
        ],
    ],
)
def test_planes_that_a_cluster_holds(name, shape, dtype, options):
    check(name, signal(shape, dtype), **options)


def test_a_plane_in_place():
    x = signal((2, 64, 256))
    array = bw.to_device(x)
    assert_close(kernels.fft2(array, out=array).to_host(), np.fft.fft2(wide(x)))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(4096, 24), (4092, 90), (3, 360, 360), (2**13, 6), (67 * 16, 127 * 4)])
def test_large_images(shape):
    check("irfft2", check("rfft2", signal(shape, np.float32)))


def expected(name, x, y, mode, axes=None):
    y = np.flip(y, axes).conj() if name == "correlate" else y
    return scipy_signal.fftconvolve(wide(x), wide(y), mode, axes)


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
@pytest.mark.parametrize(
    ("name", "x", "y", "axes", "dtype"),
    [
        ("convolve", (4,), (2,), None, np.float32),
        ("correlate", (2,), (4,), None, np.complex64),
        ("correlate", (3, 3), (2, 2), None, np.float32),
        ("convolve", (3, 3, 3), (2, 2, 2), None, np.float32),
        ("convolve", (1, 3, 3), (3, 2, 2), (1, 2), np.float32),
        ("correlate", (1, 3), (4, 2), None, np.float32),
        ("convolve", (700,), (9,), None, np.float32),
        ("correlate", (600, 3), (6, 2), None, np.float32),
        pytest.param("correlate", (3, 9000), (1, 1200), 1, np.complex128, marks=pytest.mark.gpu),
        pytest.param("convolve", (40_000,), (30_000,), None, np.float32, marks=pytest.mark.gpu),
        pytest.param("correlate", (90, 100), (40, 31), None, np.complex128, marks=pytest.mark.gpu),
        pytest.param("convolve", (5000, 30), (9, 7), None, np.float32, marks=pytest.mark.gpu),
        pytest.param("convolve", (100_000,), (500,), None, np.float32, marks=pytest.mark.gpu),
    ],
)
def test_convolutions(name, x, y, axes, dtype, mode):
    x, y = signal(x, dtype), signal(y, dtype)
    result = getattr(kernels, name)(x, y, mode, axes)
    assert result.dtype == dtype
    assert_close(result, expected(name, x, y, mode, axes))


def test_convolution_promotes_and_may_overwrite_an_input():
    x, y = signal(4), signal(1, np.float32)
    reference = expected("convolve", x, y, "same")
    assert_close(kernels.convolve(x, y, "same", out=x), reference)


X = np.ones((2, 4), np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kernels.fft2(X[0]), "fft2: .*no axis -2"),
        (lambda: kernels.fftn(X, axes=()), "no axis to transform"),
        (lambda: kernels.fftn(X, (4,), (0, 1)), "1 lengths for 2 axes"),
        (lambda: kernels.fftn(X, 4), "s must be a sequence"),
        (lambda: kernels.fftn(X, (2, 4.0)), "must be an integer"),
        (lambda: kernels.rfftn(X, (0, 4)), "length must be from 1"),
        (lambda: kernels.convolve(X, X[0]), "equally many axes"),
        (lambda: kernels.convolve(X, X[:0]), "must have elements"),
        (lambda: kernels.convolve(X, X, "wrap"), "mode must be"),
        (lambda: kernels.convolve(X, X, axes=(1, -1)), "different axes"),
        (lambda: kernels.correlate(X, X.T, "valid"), "correlate: .*at least the other"),
        (lambda: kernels.correlate(X, X.T, axes=1), "do not broadcast on axis 0"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(bw.LaunchError, match=message):
        call()


def assert_same_gradients(ours, theirs, target, dtype, *shapes):
    torch = pytest.importorskip("torch")
    arguments = [torch.tensor(signal(shape, dtype), device=target, requires_grad=True) for shape in shapes]
    results = ours(*arguments), theirs(*arguments)
    torch.testing.assert_close(*results)
    weights = torch.randn_like(results[1])
    torch.testing.assert_close(*(torch.autograd.grad(result, arguments, weights) for result in results))


@pytest.mark.parametrize("name", ["fftn", "ifft2", "rfftn", "irfft2"])
def test_transforms_have_gradients(target, name):
    torch = pytest.importorskip("torch")
    ours, theirs = (functools.partial(getattr(module, name), s=(2, 4), norm="ortho") for module in (kernels, torch.fft))
    assert_same_gradients(ours, theirs, target, np.float32 if name == "rfftn" else np.complex64, (4, 2))


@pytest.mark.parametrize(
    ("name", "mode", "kept"), [("convolve", "same", slice(3)), ("correlate", "valid", slice(1, 3))]
)
def test_convolutions_have_gradients_when_compiled(target, name, mode, kept):
    torch = pytest.importorskip("torch")

    def plain(x, y):
        y = y.flip(1).conj() if name == "correlate" else y
        return torch.fft.ifft(torch.fft.fft(x, 4) * torch.fft.fft(y, 4))[:, kept]

    torch.compiler.reset()
    ours = torch.compile(lambda x, y: getattr(kernels, name)(x, y, mode, 1), fullgraph=True, backend="aot_eager")
    assert_same_gradients(ours, plain, target, np.complex64, (2, 3), (1, 2))
