"""Softmax along rows. One reduction, with its own operator, finds a row's maximum and its sum together."""

import math
from typing import NamedTuple

import numpy as np

import bytewarp as bw

THREADS = 128


class Part(NamedTuple):
    """Some elements of a row: the greatest, and the sum of `exp(element - peak)`."""

    peak: np.float32
    total: np.float32


def merge(a, b):
    peak = max(a.peak, b.peak)
    return Part(peak, a.total * math.exp(a.peak - peak) + b.total * math.exp(b.peak - peak))


NOTHING = Part(np.finfo(np.float32).min, np.float32(0))


@bw.kernel(block=THREADS)
def softmax_rows(x, out):
    row, own = x[bw.block_idx.x], NOTHING
    for j in range(bw.thread_idx.x, len(row), THREADS):
        own = merge(own, Part(row[j], np.float32(1)))
    whole = bw.block.reduce(own, merge)
    for j in range(bw.thread_idx.x, len(row), THREADS):
        out[bw.block_idx.x, j] = math.exp(row[j] - whole.peak) / whole.total


def softmax(x):
    """Return the softmax of each row of a float32 matrix."""
    out = np.empty_like(x)
    softmax_rows[len(x), THREADS](x, out)
    return out


if __name__ == "__main__":
    print(softmax(np.array([[1, 2, 3], [1000, 1000, -np.inf]], np.float32)))
