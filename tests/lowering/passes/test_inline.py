"""Local arrays of functions that stay calls."""

import numpy as np
import pytest

import bytewarp as bw


class Box:
    def __init__(self, array):
        self.array = array


def returns(n):
    mine = bw.local(4, np.int64)
    mine[:] = n
    if n:
        mine[0] += returns(n - 1)[1]
    return mine[::-1] if n % 2 else mine


def keeps(box, n):
    if n:
        keeps(box, n - 1)
    box.array = bw.local(4, np.int64)


def through_result(out, n):
    out[0] = returns(n)[0]


def through_object(out, n):
    box = Box(bw.local(4, np.int64))
    keeps(box, n)
    out[0] = box.array[0]


@pytest.mark.parametrize("function", [through_result, through_object])
def test_a_local_array_cannot_outlive_a_recursive_call(function):
    with pytest.raises(bw.CompileError, match=r"(?s)its own local array.*bw\.local"):
        bw.kernel(function)[1, 1](np.zeros(1, np.int64), 2)


def test_a_recursive_function_may_return_the_array_that_it_was_given():
    def total(into, n):
        mine = bw.local(1, np.int64)
        mine[0] = n
        if n:
            total(into, n - 1)
        into[0] += mine[0]
        return into

    @bw.kernel
    def run(out, n):
        sums = bw.local(1, np.int64)
        sums[0] = 0
        out[0] = total(sums, n)[0]

    out = np.zeros(1, np.int64)
    run[1, 1](out, 4)
    assert out[0] == 10
