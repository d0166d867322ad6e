"""`accelerate` fuses the ufuncs of scipy.special, and its loops may call them."""

import numpy as np
import pytest

import bytewarp as bw
from tests.jit.acceleration.support import check, totals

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


def test_only_its_own_arrays_come_back_for_lapack(eager, like_gpu):
    lapack = pytest.importorskip("scipy.linalg.lapack")

    def solve(x, large):
        large = large * 2
        side, diagonal, right = x[1:] * 0.1, x + 5, x * x
        lapack.dgtsv(side, diagonal, side, right, overwrite_b=True)
        return right + 1, (large + 1).sum()

    arguments = np.linspace(-3, 3, 100), np.ones(10_000)
    check(solve, *arguments, strict=False)
    text = bw.accelerate(solve).explain(*arguments)
    assert "kernels have no dgtsv" in text and totals(text)[3] < 4000
