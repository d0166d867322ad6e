"""The finer points of sets, dicts, exceptions and subclasses."""

import enum
import functools
import math

import numpy as np
import pytest

import bytewarp as bw
from tests.tracer.language.oracle import agrees, fails, refused

NUMBERS, WORDS = {8, 1, 16, 3}, {"a", "bb", "ccc", "dddd"}
SHRUNK = set(range(0, 400, 7))
SHRUNK -= set(range(60)) | set(range(100, 400))


def test_sets_keep_pythons_order():
    def f():
        built = {24, 16, 8, 0, 32, 40, 48}
        return *NUMBERS, *SHRUNK, *map(len, WORDS), *built, *(built | {56, 1}), *{8, 0}, isinstance(built, set)

    agrees(f)


def test_equal_sets_in_another_order_are_other_constants():
    def first(out, items: bw.Const):
        out[0] = next(iter(items))

    kernel, out = bw.kernel(first), np.zeros(1)
    for items in (frozenset([0, 8]), frozenset([8, 0])):
        for launched in (kernel, bw.kernel(first)):
            launched[1, 1](out, items)
            assert out[0] == next(iter(items))


def test_a_set_cannot_change_in_place():
    def f():
        items = {1, 2}
        items |= {3}

    refused(f, match="cannot change a set")


def test_dict_views_and_reversed_lists_are_live():
    def f(n):
        table, items, seen = {"a": n, "b": 2}, [n, 2, 3], []
        keys, values = table.keys(), table.values()
        table["c"] = 5
        for _, value in table.items():
            table["c"] += value
            seen.append(value)
        for item in reversed(items):
            items[0] += item
            seen.append(item)
        return *seen, len(keys), *reversed(values), keys == {"c": 0, "b": 0, "a": 0}.keys(), ("b", 2) in table.items()

    agrees(f, 1)


def test_a_container_finds_a_nan_by_identity():
    def f(x):
        v = x[0]
        pair = (v, x[1])
        found = v in pair, pair == (v, x[1]), [v, v].count(v), (1.0, v).index(v), {1: v} == {1: v}
        return *found, x[0] in (x[0],), (x[0], 1) == (x[0], 1), math.nan in [math.nan], v in x

    def holds(items, item):
        return item in items

    def unknown(x):
        v = x[0]
        print(holds((v,), v))

    agrees(f, np.array([np.nan, 1.0]))
    fails(unknown, np.array([np.nan]), match="same object")


class Cell:
    def __init__(self, data):
        self.data = data

    @functools.cached_property
    def first(self):
        return self.data[0]


def test_a_cached_property_is_computed_once():
    def f(x, early):
        cell, total = Cell(x), 0
        if early:
            total += cell.first
        for _ in range(len(x)):
            x[0] += 1
            total += cell.first
        return (total,)

    for early in (False, True):
        agrees(f, np.arange(3), early)
    refused(lambda cell: print(cell.first), Cell(np.zeros(1)), match="cannot keep its cached_property")


class TooLarge(ValueError):
    def __init__(self, size, limit=3):
        super().__init__(f"{size} exceeds {limit}")


class Shown(Exception):
    def __init__(self, size=0):
        self.size = size

    def __str__(self):
        return f"size {self.size} ({super().__str__()})"


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (TooLarge, "5 exceeds 3"),
        (Shown, r"size 5 \(5\)"),
        (lambda _: Shown, "size 0"),
        (lambda _: KeyError("k"), "'k'"),
    ],
)
def test_an_exception_makes_its_own_text(make, text):
    def f(n):
        raise make(n)

    fails(f, 5, match=text)


def test_a_dict_cannot_grow_in_a_loop_over_it():
    def f():
        table = {1: 1}
        for key in table:
            table[key + 1] = 1

    refused(f, match="changes size")


def test_subclasses_of_property_and_tuple():
    class Fixed(property):
        def __get__(self, instance, owner=None):
            return 99

    class Pair(tuple):
        size = Fixed(lambda self: 1)

    pair = Pair((1, 2))
    pair.extra = 4
    agrees(lambda pair: (pair.size,), pair)
    refused(lambda: print(getattr(pair, "extra", 0)), match="cannot tell")


def test_a_finaliser_is_refused():
    class Counted:
        def __del__(self): ...

    refused(lambda: Counted() and None, match="__del__")


class Access(enum.IntFlag):
    READ, WRITE = 1, 2


@pytest.mark.parametrize("observe", [lambda f: ~f, lambda f: isinstance(f, Access), lambda f: f is Access(3)])
def test_a_combined_flag_is_never_mistaken_for_an_int(observe):
    refused(lambda flag: print(observe(flag | Access.WRITE)), Access.READ, match="cannot tell this int")


def test_a_combined_flag_has_its_value():
    agrees(lambda flag: (flag | Access.WRITE, bool(flag & Access.WRITE), flag ^ 3 == Access.WRITE), Access.READ)


def test_subclasses_of_partial_and_int_enum_keep_their_methods():
    class Fixed(functools.partial):
        def __call__(self, value):
            return 99

    class Level(enum.IntEnum):
        LOW, HIGH = 1, 2

        def __neg__(self):
            return 50

        def __bool__(self):
            return self is Level.HIGH

    fixed = Fixed(abs)
    agrees(lambda given, level: (fixed(-1), given(-1), -level, +level, bool(level)), fixed, Level.LOW)


def test_a_local_array_cannot_reach_the_next_iteration_inside_a_tuple():
    def f(out, count):
        previous = (bw.local(1, np.int64),)
        for step in range(count):
            current = bw.local(1, np.int64)
            current[0] = step
            out[0] += previous[0][0]
            previous = (current,)

    refused(f, np.zeros(1), 3, match="keeps an array")
