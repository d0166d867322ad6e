import math

import numpy as np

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
