"""Small forms of the faults that random programs have found."""

import numpy as np
import pytest

import bytewarp as bw


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_remainder_with_nan_is_nan(dtype):
    @bw.kernel
    def remainders(n, x, out):
        out[0] = n % dtype(np.nan)
        out[1] = n // dtype(np.nan)
        out[2] = (x[0] if not abs(x[0]) == np.inf else dtype(1)) % 4.0

    out = np.zeros(3, dtype)
    remainders[1, 1](3, np.array([np.nan], dtype), out)
    assert np.isnan(out).all()
