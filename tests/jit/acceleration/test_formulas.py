"""Transcendental functions are right to their last digits, whether a formula, the C library or NumPy computes them."""

import numpy as np
import pytest

import bytewarp as bw
from bytewarp.acceleration.operations import elementwise
from tests.jit.acceleration.support import check

pytestmark = pytest.mark.usefixtures("eager")


def samples(dtype):
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    every_size = rng.integers(0, 256, 50_000 * limits.bits // 8, np.uint8).view(dtype)
    edges = [0, 1, np.inf, np.nan, limits.max, limits.smallest_normal, limits.smallest_subnormal, 709.78, 745.1, 745.2]
    spans = [rng.uniform(0, top, 50_000) for top in (2, 25, 750)]
    positive = np.concatenate([edges, 1 + rng.normal(0, 1e-6, 1000), *spans]).astype(dtype)
    return np.concatenate([every_size[np.isfinite(every_size)], positive, -positive])


@pytest.mark.cpu
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("ufunc", "units"), [(np.exp, 1), (np.log, 1), (np.tanh, 3)])
def test_a_formula_is_within_a_few_units_in_the_last_place(ufunc, units, dtype):
    x = samples(dtype)
    with np.errstate(all="ignore"):
        found, expected = (
            bw.accelerate(lambda x: ufunc(x), strict=True)(x),
            ufunc(x.astype(np.longdouble)).astype(dtype),
        )
    ordinary = np.isfinite(expected) & (expected != 0)
    np.testing.assert_array_equal(found[~ordinary], expected[~ordinary])
    np.testing.assert_array_equal(np.signbit(found[expected == 0]), np.signbit(expected[expected == 0]))
    np.testing.assert_array_max_ulp(found[ordinary], expected[ordinary], units)


@pytest.mark.cpu
def test_numpys_own_routine_sees_and_leaves_the_right_elements(monkeypatch):
    def angles(a, z):
        b = a * 2
        before = b + 1
        np.arctan(b - 1, out=b, where=a > 0.5)
        np.tan(a, a)
        return before, b * 2, a**b, abs(z * b)

    monkeypatch.setattr(elementwise, "numpy_is_faster", lambda *_: True)
    a = np.random.default_rng(0).random((6, 10))
    check(angles, a, a + 1j)
    assert bw.accelerate(angles).explain(a, a + 1j).count("NumPy's own routine") == 3
