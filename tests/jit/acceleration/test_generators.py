"""A generator expression that is used up at once is followed into, and any other behaves as it did."""

import itertools

import numpy as np
import pytest

import bytewarp as bw
from tests.jit.acceleration.support import check, totals

pytestmark = pytest.mark.usefixtures("eager", "like_gpu")


def matrix():
    return np.random.default_rng(0).standard_normal((6, 10))


def test_a_sum_of_shifted_arrays_stays_on_the_device():
    def smooth(a):
        for _ in range(4):
            a = sum(np.roll(a, (i, j), (0, 1)) for i in (-1, 0, 1) for j in (-1, 0, 1) if i or j) / 8
        return a.reshape(tuple(n for n in a.shape[::-1]))

    check(smooth, matrix())
    assert totals(bw.accelerate(smooth).explain(matrix()))[2:] == [480, 480]


def test_unpacking_leaves_the_arrays_on_the_device():
    def fluxes(a):
        b = a * 2
        left, middle, right = (slice(1 + n, -1 + n or None) for n in range(-1, 2))
        first, *rest = (b[:, part] + 1 for part in (left, middle, right))
        return first + np.add(*(each * 2 for each in rest)) + [*(b[n, middle] for n in range(2))][1]

    check(fluxes, matrix())
    assert totals(bw.accelerate(fluxes).explain(matrix()))[2:] == [480, 384]


@pytest.mark.parametrize("count", [1, 2, 5, 9])
def test_a_generator_goes_on_after_an_unpacking_that_fails(count):
    def leftovers(a):
        b, seen = a * 2, []
        for which in range(3):
            if which == 0:
                rows = (b[n] + 1 for n in range(count))
            elif which == 1:
                rows = (b[n] + m for n in range(count) for m in range(2))
            else:
                rows = (b[4 * n + 2] for n in (0, 1, 0))
            try:
                first, second = rows
                seen.append(first + second)
            except (ValueError, IndexError) as error:
                seen.append(str(error))
            b += 1
            seen.append([*itertools.islice(rows, 2)])
        return seen

    check(leftovers, matrix(), strict=False)


def test_an_iterable_of_the_users_sees_its_array_and_is_asked_once():
    class Rows:
        def __init__(self, array):
            self.array, self.asked = array, 0

        def __iter__(self):
            self.asked += 1
            return iter(self.array.tolist())

    def firsts(a):
        rows = Rows(a * 2)
        return [*(row[0] for row in rows)], rows.asked

    check(firsts, matrix(), strict=False)


def test_terms_are_added_as_they_come():
    def bump(a):
        a += 1
        return a

    def sums(a):
        b = a * 2
        mixed = sum(term for term in (0.1, 0.2, b, 3, b[0]))
        return sum((bump(b) for _ in range(3)), start=a), mixed, sum(0.1 for _ in b), sum(((n,) for n in (1, 2)), ())

    check(sums, matrix())


def test_a_generator_that_is_kept_sees_later_values_and_is_used_up_once():
    def later(a):
        b = a * 2
        rows = (row.sum() for row in b)
        b += 1
        found = list(rows)
        started = (float(b[n, 0]) for n in range(4))
        first = next(started)
        b *= 2
        return found, list(rows), first, sum(started), max(row.max() for row in b + 1)

    check(later, matrix(), strict=False)


@pytest.mark.parametrize(
    "function",
    [
        lambda a: sum(a[n] * 2 for n in range(9)),
        lambda a: sum((str(n) for n in range(2)), ""),
        lambda a: sum(next(iter(())) for _ in a),
        lambda a: list((row for row in a), key=1),
    ],
)
def test_the_error_is_pythons(function):
    check(function, matrix(), strict=False, raises=Exception)
