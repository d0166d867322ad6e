"""Iterators whose counters pass 64 bits, and tests of an iterator's class."""

import itertools
import sys
from collections.abc import Iterator

import numpy as np
import pytest

from tests.tracer.language.oracle import agrees, refused


def test_a_generator_over_a_range_with_a_huge_step():
    def f(x):
        return sum(i for i in range(1, len(x), sys.maxsize)), sum(i for i in range(-2, -len(x), -sys.maxsize))

    agrees(f, np.zeros(5))


@pytest.mark.parametrize(
    ("cls", "make"), [(map, lambda x: map(abs, x)), (reversed, reversed), (itertools.chain, itertools.chain)]
)
def test_an_iterator_never_denies_its_class(cls, make):
    refused(lambda x: print(isinstance(make(x), cls)), np.zeros(2), match="cannot tell whether")
    agrees(lambda x: (isinstance(make(x), Iterator), isinstance(x, cls)), np.zeros(2))
