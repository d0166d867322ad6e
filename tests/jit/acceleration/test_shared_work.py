"""A costly expression that several results share is computed once, though no variable holds it any longer."""

import numpy as np
import pytest

from bytewarp.acceleration.arrays import nodes
from bytewarp.acceleration.arrays.engine import Engine
from tests.jit.acceleration.support import check

pytestmark = pytest.mark.usefixtures("eager", "either")


def costly(x):
    return np.exp(x) + np.log(x) * np.tanh(x)


def two_sums(x):
    shared = costly(x)
    first, second = shared + 1, shared * 2
    return first.sum(), second.sum()


def two_stores(x):
    first, second = (lambda shared: (shared + 1, shared * 2))(costly(x))
    out = np.empty((2, len(x)))
    out[0] = first
    out[1] = second
    return out


@pytest.mark.parametrize("function", [two_sums, two_stores])
def test_one_kernel_computes_it(function, monkeypatch):
    run, is_costly = Engine._run, []

    def watched(engine, fills, assignments, shape, fold):
        values = [value for _, value in fills + assignments] + ([fold.value] if fold else [])
        is_costly.append(any(node.weight >= 40 for node in nodes.parts(values)))
        run(engine, fills, assignments, shape, fold)

    monkeypatch.setattr(Engine, "_run", watched)
    check(function, np.linspace(1, 2, 1000))
    assert is_costly.count(True) == 1
