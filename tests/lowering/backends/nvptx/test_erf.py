import math

import numpy as np
import pytest

import bytewarp as bw


def test_float32_erf_is_within_two_units_in_the_last_place():
    @bw.kernel
    def erf(x, out):
        if (i := bw.global_id()) < len(x):
            out[i] = math.erf(x[i])

    sizes = np.concatenate([np.linspace(0, 6, 100_001), np.geomspace(1e-44, 3e38, 10_000), [np.inf, np.nan]])
    x = np.concatenate([sizes, -sizes]).astype(np.float32)
    out, exact = np.empty_like(x), np.array([math.erf(value) for value in x.tolist()])
    erf.over(len(x))(x, out)
    known = ~np.isnan(x)
    units = np.spacing(np.minimum(abs(exact[known]), 0.999).astype(np.float32))
    assert (abs(out[known] - exact[known]) <= 2 * units).all()
    assert np.isnan(out[~known]).all() and (np.signbit(out) == np.signbit(x))[known].all()


@pytest.mark.parametrize("fastmath", [False, True])
def test_a_sum_of_one_and_erf_is_as_close_as_float32_allows(fastmath):
    @bw.kernel(fastmath=fastmath)
    def sums(x, out):
        if (i := bw.global_id()) < len(x):
            out[0, i], out[1, i] = 1 + math.erf(x[i]), 1 - math.erf(x[i])

    sizes = np.concatenate([np.linspace(0, 6, 100_001), np.geomspace(1e-44, 3e38, 10_000), [np.inf, np.nan]])
    x = np.concatenate([sizes, -sizes]).astype(np.float32)
    out, exact = np.empty((2, len(x)), np.float32), np.array([math.erf(value) for value in x.tolist()])
    sums.over(len(x))(x, out)
    np.testing.assert_allclose(out, [1 + exact, 1 - exact], rtol=0, atol=3e-7)
    assert (out[:, 0] == 1).all() and 0 <= np.nanmin(out) and np.nanmax(out) <= 2


def test_erf_keeps_its_small_values_if_anything_else_uses_them():
    @bw.kernel(fastmath=True)
    def both(x, out):
        out[0], out[1] = 1 + math.erf(x[0]), math.erf(x[0])

    x, out = np.float32([1e-20]), np.empty(2, np.float32)
    both[1, 1](x, out)
    np.testing.assert_allclose(out, [1, 2e-20 / math.sqrt(math.pi)], rtol=1e-6)
    assert "selp.f32" in both.compile(x, out, arch="sm_90").ptx
