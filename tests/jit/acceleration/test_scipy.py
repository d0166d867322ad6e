"""`accelerate` fuses the ufuncs of scipy.special, and its loops may call them."""

import numpy as np
import pytest

from tests.jit.acceleration.support import check

special = pytest.importorskip("scipy.special")


def test_expressions_and_loops(eager):
    def price(x):
        y = special.ndtr(x / 2) * special.expit(x) + special.xlogy(2.0, x * x + 1)
        for i in range(len(x)):
            x[i] = special.erf(x[i])
        return y

    check(price, np.linspace(-3, 3, 100))


def test_what_kernels_lack_stays_with_scipy(eager):
    check(lambda x: special.erf(x * 1j) + special.zeta(x + 5), np.linspace(-3, 3, 100), strict=False)
