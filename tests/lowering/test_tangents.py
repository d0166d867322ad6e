"""`value_and_derivative`, against central differences."""

import math

import numpy as np
import pytest

import bytewarp as bw


@bw.kernel
def differentiate(function, x, out):
    i = bw.global_id()
    out[0, i], out[1, i] = bw.value_and_derivative(function, x[i], x[i])


def branching_power(x, other):
    total = x * other
    for _ in range(int(abs(x) * 2)):
        total = total * x if total > 0 else math.exp(total) / x
    return total


@pytest.mark.parametrize("function", [branching_power, lambda x, other: other * math.floor(x)])
def test_only_the_first_argument_varies(function):
    x, out = np.array([-2.2, -0.7, 0.3, 1.6]), np.empty((2, 4))
    differentiate[1, 4](function, x, out)
    expected = [(function(it, it), (function(it + 1e-6, it) - function(it - 1e-6, it)) / 2e-6) for it in x]
    np.testing.assert_allclose(out.T, expected, rtol=1e-6)


def through_memory(x, other):
    cells = bw.local(4, np.float64)
    cells[int(other)] = x
    return cells[1]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (through_memory, "through memory"),
        (lambda x, other: x.view(np.int64) * 1.0, "no derivative"),
        (lambda x, other: bw.value_and_derivative(lambda y: y * y, x)[1], "no derivative"),
        (lambda x, other: x > 0, "must be a real float"),
    ],
)
def test_refusals(function, message):
    with pytest.raises(bw.CompileError, match=message):
        differentiate[1, 1](function, np.ones(1), np.empty((2, 1)))
