"""Views, ranges and wide loads stay inside their array for any 64-bit argument."""

import contextlib
import itertools

import numpy as np
import pytest

import bytewarp as bw

EXTREMES = (0, 1, -1, 4, -17, 2**32, 2**62, 2**63 - 1, -(2**63))
READS = {
    "slice": lambda x, a, b, c: x[a:b:c][-1],
    "slice of a slice": lambda x, a, b, c: x[::a][::b][c],
    "reshape": lambda x, a, b, c: x[: c & 16].reshape(a, b)[-1, -1],
    "flat": lambda x, a, b, c: x.reshape(4, 4).T[a:b].flat[c],
    "wide load": lambda x, a, b, c: bw.load(x[a:], b, 2)[1],
    "reversed range": lambda x, a, b, c: x[next(reversed(range(a, b, c)), 0)],
    "dynamic shared": lambda x, a, b, c: bw.dynamic_shared(np.int64, (a, b), c)[-1, -1] + 7,
}


@pytest.mark.cpu
@pytest.mark.parametrize("name", READS)
def test_nothing_is_read_from_outside(name):
    read, whole, out, results = READS[name], np.full(4096, 99), np.zeros(1, np.int64), set()
    x = whole[2048:2064]
    x[:] = 7

    @bw.kernel(safe=True)
    def kernel(x, out: bw.DisjointSlice, a, b, c):
        out[bw.thread_index()] = read(x, a, b, c)

    for numbers in itertools.product(EXTREMES, repeat=3):
        with contextlib.suppress(bw.KernelError):
            kernel[1, 1, None, 64](x, out, *numbers)
            results.add(out[0])
    assert results == {7}
