"""Philox draws float64 numbers with all 53 bits, the same in a kernel as on the host."""

import numpy as np
import pytest

import bytewarp as bw


@bw.kernel
def draw(out, dtype):
    i = bw.global_id()
    random = bw.Philox(7, stream=i)
    out[0, i, 0], out[0, i, 1] = random.uniform(dtype)
    out[1, i, 0], out[1, i, 1] = random.normal(dtype)


def test_draws_match_the_host_and_have_the_right_moments():
    out = np.zeros((2, 8192, 2))
    draw[64, 128](out, np.float64)
    host = bw.Philox(7, 77)
    assert tuple(out[0, 77]) == host.uniform(float)
    np.testing.assert_allclose(out[1, 77], host.normal("float64"), atol=1e-14)
    assert 0 <= out[0].min() and out[0].max() < 1
    assert np.mean(out[0] * 2.0**53 % 2) == pytest.approx(0.5, abs=0.03)
    np.testing.assert_allclose([out.mean((1, 2)), out.var((1, 2))], [[0.5, 0], [1 / 12, 1]], atol=0.04)


def test_another_dtype_is_refused():
    with pytest.raises(bw.Error, match="float32 or float64"):
        draw[1, 1](np.zeros((2, 1, 2)), np.float16)
