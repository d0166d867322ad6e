"""Random signals, and the comparison of a transform with NumPy's in float64."""

import numpy as np

from bytewarp import kernels

generator = np.random.default_rng(5)


def signal(shape, dtype=np.complex64):
    values = generator.standard_normal(shape)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * generator.standard_normal(shape)
    return values.astype(dtype)


def wide(x):
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)


def error(result, reference):
    assert result.shape == reference.shape
    return np.linalg.norm((result - reference).ravel()) / np.linalg.norm(reference.ravel())


def assert_close(result, reference):
    """A few rounding errors in all: far less than one wrong element, or one twiddle factor in the wrong precision."""
    assert error(result, reference) < 5 * np.finfo(result.dtype).eps


def check(name, x, **options):
    result = getattr(kernels, name)(x, **options)
    assert_close(result, getattr(np.fft, name)(wide(x), **options))
    return result


def convolution(x, spectrum):
    return np.fft.ifft(np.fft.fft(wide(x)) * wide(spectrum))
