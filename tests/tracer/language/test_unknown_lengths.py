"""Arrays that are bare pointers, as those from C++ are."""

import numpy as np
import pytest

from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.semantics.slicing import UNKNOWN_LENGTH
from bytewarp.tracer.values.abstract import Static
from tests.tracer.language.oracle import fails, launch, refused

X = np.arange(8)
pointer = Primitive(lambda context, array: array.with_item(1, Static(UNKNOWN_LENGTH)))


def test_a_slice_gives_a_pointer_a_length():
    def f(x, out, n):
        p = pointer(x)
        out[0], out[1], out[2] = p[n], p[n:][:n][-1], sum(p[1:n])

    launch(f, X, out := np.zeros(3), 3)
    assert out.tolist() == [3, 5, 3]


@pytest.mark.parametrize("use", [len, sum, lambda p: p.shape, lambda p: p[2:].size])
def test_a_pointer_cannot_be_measured(use):
    refused(lambda x: print(use(pointer(x))), X, match="no known length")


@pytest.mark.parametrize("use", [lambda p, n: p[n], lambda p, n: len(p[:n]), lambda p, n: p[::n][0]])
def test_a_pointer_has_no_end(use):
    fails(lambda x, n: print(use(pointer(x), n)), X, -1, match="no known end")
