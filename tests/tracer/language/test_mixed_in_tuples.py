"""A number of mixed type keeps its own type inside a tuple."""

import numpy as np

import bytewarp as bw
from tests.tracer.language.oracle import fails, launch, same


def test_an_index_that_may_be_no_integer():
    def f(m, other, c):
        m[other if c else 1, 0] = 4

    for other in (True, 1.0):
        same(f, np.zeros((2, 1)), other, False)
        fails(f, np.zeros((2, 1)), other, True, match="TypeError")


def test_a_vector_store_converts_the_case_that_holds():
    def f(out, x, c):
        bw.store(out, 0, (x[0] if c else 2**60 + 1, 1))

    out = bw.zeros(2, np.int64)
    launch(f, out, np.ones(1, np.float32), False)
    assert out[0] == 2**60 + 1
