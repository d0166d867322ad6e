"""A generator that yields a few constants can give them where a constant is needed."""

import numpy as np
import pytest

import bytewarp as bw
from tests.tracer.language.oracle import launch, refused


def wide_then_narrow(length):
    start = 0
    while start + 8 <= length:
        yield start, 8
        start += 8
    while start < length:
        yield start, 1
        start += 1


def falling_widths(length):
    start = 0
    for width in (8, 4, 2, 1):
        while start + width <= length:
            yield start, width
            start += width


def strided(length):
    yield from ((start, 8) for start in range(0, length - 7, 8))
    for start in range(length - length % 8, length):
        yield start, 1


@pytest.mark.parametrize("pieces", [wide_then_narrow, falling_widths, strided])
def test_the_body_is_traced_for_each_count(pieces):
    def double(x, out):
        steps = 0
        for step, (start, count) in enumerate(pieces(len(x))):
            bw.store(x, start, tuple(2 * value for value in bw.load(x, start, count)))
            steps += step
        out[0] = steps

    for length in 0, 5, 23:
        x, out = np.arange(length, dtype=np.float32), np.zeros(1)
        launch(double, x, out)
        assert x.tolist() == list(range(0, 2 * length, 2))
        assert out[0] == sum(range(len(list(pieces(length)))))


def test_a_barrier_is_never_copied():
    def synchronise(x):
        for start, count in wide_then_narrow(len(x)):
            bw.load(x, start, count)
            bw.sync_threads()

    refused(synchronise, np.zeros(9), match="count must be known at compile time")
