"""The library's formulas at the arguments where they change course: a gradient is right there, or refused."""

import cmath

import numpy as np
import pytest

import bytewarp as bw


@bw.kernel
def apply(function: bw.Const, x, y):
    y[0] = function(x[0])


def wrong_slopes(function, points):
    """Return the points at which the gradient is wrong, and the number at which it is right."""
    wrong, right = [], 0
    for point in points:
        x = np.array([point])
        slope = (function(point + 1e-6) - function(point - 1e-6)) / 2e-6
        try:
            found = bw.gradients(apply[1, 1], function, x, x.copy(), outputs={"y": 1}, inputs=["x"])["x"][0]
        except (bw.KernelError, bw.CompileError) as error:
            assert "no derivative" in str(error)
            continue
        if abs(slope) < 1e4 and not abs(found.conjugate() - slope) < 1e-5 * (1 + abs(slope)):
            wrong.append((point, found, slope))
        else:
            right += 1
    return wrong, right


@pytest.mark.parametrize("function", [cmath.exp, cmath.log, cmath.sqrt, cmath.cos, cmath.tanh])
def test_complex_functions_on_the_axes_and_diagonals(function):
    wrong, right = wrong_slopes(function, [0.5 + 0j, 0.5j, 1 + 1j, -0.6 + 0.6j])
    assert wrong == [] and right == 4


def test_ties():
    @bw.kernel
    def ends(x, y):
        ordered = np.sort(np.array([x[0], x[1]]))
        y[0] = ordered[0] + ordered[1] + np.minimum(x[0], x[1]) + np.maximum(x[0], x[1]) + np.logaddexp(x[0], x[1])

    assert bw.gradients(ends[1, 1], np.ones(2), np.ones(1), outputs={"y": 1})["x"].tolist() == [2.5, 2.5]
