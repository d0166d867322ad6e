"""Random operands in given layouts, and the check of a product against float64."""

import ml_dtypes
import numpy as np

BFLOAT16 = ml_dtypes.bfloat16


def random(shape, dtype=np.float32):
    normal = np.random.default_rng().standard_normal
    return (normal(shape) + 1j * normal(shape) if np.dtype(dtype).kind == "c" else normal(shape)).astype(dtype)


def column_major(matrices):
    return np.ascontiguousarray(matrices.mT).mT


def assert_product(result, a, b, epilogue=lambda product: product):
    """Each element must be within the rounding of its sum and of the result's type."""
    wide = np.complex128 if result.dtype.kind == "c" else np.float64
    a, b = np.asarray(a).astype(wide), np.asarray(b).astype(wide)
    expected = epilogue(a @ b)
    assert result.shape == expected.shape
    sum_epsilon = np.finfo(np.float64 if result.dtype == wide else np.float32).eps
    limits = ml_dtypes.finfo(result.dtype)
    allowed = 16 * sum_epsilon * (abs(a) @ abs(b)) + float(limits.eps) * abs(expected) + float(limits.tiny)
    wrong = ~(abs(result.astype(wide) - expected) <= allowed)
    assert not wrong.any(), f"{wrong.sum()} of {wrong.size} elements are wrong, first at {np.argwhere(wrong)[0]}"
