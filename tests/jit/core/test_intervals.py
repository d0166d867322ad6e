"""`constant_over` never calls a predicate constant where it is not, and settles the usual masks."""

import itertools

import numpy as np
import pytest

import bytewarp as bw
from bytewarp.core.intervals import constant_over

TABLE = np.arange(40) % 3 == 0


@bw.kernel
def judge(predicate, boxes, out):
    n = bw.global_id()
    i, last_i, j, last_j = [boxes[n, at] for at in bw.unroll(4)]
    out[n, 0], out[n, 1] = constant_over(predicate, (i, last_i), (j, last_j))


def in_a_loop_and_through_memory(i, j):
    cells = bw.local(2, np.int64)
    cells[0] = j // 16
    while i >= 20:
        i -= 20
    return i * cells[j // 64] - min(i, j) != 30


@pytest.mark.parametrize(
    ("predicate", "least_share"),
    [
        (lambda i, j: abs(i - j) < 12 or j < 2 and (i >= 9) & (max(i, j) != 30), 0.6),
        (lambda i, j: (i // 12 == j // 12) | TABLE[i // 8] ^ (j % 10 < 5), 0.2),
        (lambda i, j: np.int8(i) * np.int8(5 - j) > 0 if (j - 20) // 7 else i * 0.5 < j, 0.05),
        (in_a_loop_and_through_memory, 0.3),
    ],
)
def test_against_every_point(predicate, least_share):
    starts, sizes = np.random.default_rng(0).integers(0, [[40], [5]], (400, 2, 2)).swapaxes(0, 1)
    boxes = np.stack([starts, starts + sizes], 2).reshape(-1, 4)
    points = np.array([(i, i, j, j) for i, j in itertools.product(range(44), repeat=2)])
    judge[len(points), 1](predicate, points, exact := np.empty((len(points), 2), bool))
    judge[len(boxes), 1](predicate, boxes, found := np.empty((len(boxes), 2), bool))
    assert exact[:, 1].all() and found[:, 1].mean() > least_share
    for (i, last_i, j, last_j), (value, is_constant) in zip(boxes, found, strict=True):
        values = exact[:, 0].reshape(44, 44)[i : last_i + 1, j : last_j + 1]
        assert values[0, 0] == value and (not is_constant or (values == value).all())
