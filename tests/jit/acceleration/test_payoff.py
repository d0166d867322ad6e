"""After a call in which Python's extra work outweighed the kernels', its like run the plain function."""

import numpy as np
import pytest

import bytewarp as bw
from bytewarp.acceleration.host.run import Run


def column_by_column(a, rounds):
    a *= 0.5
    for column in range(1, rounds):
        a[:, column] += a[:, column - 1] * 0.5
    return a


@pytest.mark.parametrize(("rounds", "followed"), [(2, True), (200, False)])
def test_many_small_steps_beside_one_large_one(rounds, followed, either, monkeypatch):
    runs = []
    monkeypatch.setattr(Run, "close", lambda run: runs.append(run))
    accelerated = bw.accelerate(column_by_column)
    for _ in range(2):
        np.testing.assert_array_equal(
            accelerated(np.ones((2000, 200)), rounds), column_by_column(np.ones((2000, 200)), rounds)
        )
    assert len(runs) == 1 + followed
    accelerated(np.ones((2001, 200)), rounds)
    assert len(runs) == 2 + followed
