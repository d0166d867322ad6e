import collections
import dataclasses
import enum
import functools
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pytest

from tests.tracer.language.oracle import agrees, fails, refused, same

X = np.array([3.0, -1.0, 4.0, 1.5, -5.0], np.float32)


@dataclass(frozen=True, order=True)
class Vector:
    x: float
    y: float = 0.0

    def __add__(self, other):
        return Vector(self.x + other.x, self.y + other.y)

    def __mul__(self, k):
        return NotImplemented if isinstance(k, Vector) else Vector(self.x * k, self.y * k)

    __rmul__ = __mul__

    def __neg__(self):
        return -1 * self

    def __getitem__(self, axis):
        return (self.x, self.y)[axis]

    @property
    def norm(self):
        return abs(self.x) + abs(self.y)

    @functools.cached_property
    def twice(self):
        return 2 * self.x

    @classmethod
    def splat(cls, v):
        return cls(v, v)

    @staticmethod
    def origin():
        return Vector(0.0)


@dataclass
class Tally:
    total: float = 0.0
    count: int = 0
    recent: list = field(default_factory=lambda: [0.0, 0.0])

    def add(self, v):
        self.total += v
        self.count += 1
        self.recent[self.count % 2] = v
        return self


class Span(NamedTuple):
    low: int
    high: int = 10

    def width(self):
        return self.high - self.low


class Shape:
    sides = 0

    def __init__(self, size):
        self.size = size

    def area(self):
        return self.size**2

    def __call__(self, k):
        return self.area() * k + self.sides


class Triangle(Shape):
    sides = 3

    def __init__(self, size, height):
        super().__init__(size)
        self.height = height

    def area(self):
        return super().area() * self.height / 2

    @property
    def base(self):
        return self.size

    @base.setter
    def base(self, value):
        self.size = value + 1


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


class Colour(enum.Enum):
    RED = 1.5
    GREEN = 2.5
    BLUE = 4.0

    def shade(self):
        return self.value * 2


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 7


def test_frozen_dataclass():
    def f(x, given):
        total = Vector.origin()
        for v in x:
            total += 2 * Vector.splat(v) + -given
        moved = dataclasses.replace(total, y=1)
        return total.x, total[1], total.norm, moved.y, moved.twice, total == moved, total != moved, given < moved

    agrees(f, X, Vector(1.0, 2.0))


def test_mutation_follows_aliases():
    def both(first, second):
        first.add(1)
        return second.count

    def f(x):
        tally = Tally()
        alias, holder = tally, (tally, Tally())
        for v in x:
            if v > 0:
                alias.add(v).add(1)
        return tally.total, holder[0].count, *tally.recent, both(tally, alias), both(*holder), alias is tally

    agrees(f, X)


def test_objects_made_on_different_paths_merge():
    def f(x):
        best = Shape(0.0)
        for v in x:
            candidate = Shape(v)
            best = candidate if candidate.area() > best.area() else best
        best.size += 1
        return (best.size,)

    agrees(f, X)


def test_ambiguous_alias_is_read_but_not_changed():
    def read(x):
        a, b = Shape(x[0]), Shape(x[1])
        chosen = a if x[2] > 0 else b
        return chosen.size, a.size, b.size

    def change(x):
        a, b = Shape(x[0]), Shape(x[1])
        chosen = a if x[2] > 0 else b
        chosen.size = 0
        x[0] = a.size + b.size

    agrees(read, X)
    refused(change, X, match="may also go by another name")


def test_host_objects_are_not_changed():
    tally = Tally(recent=(0.0, 0.0))
    refused(lambda t: setattr(t, "count", 1), tally, match="belongs to the host")
    refused(lambda: setattr(tally, "count", 1), match="belongs to the host")
    refused(lambda: setattr(Vector(1.0), "x", 2), match="frozen")
    items = [1]
    refused(lambda: items.append(2), match="belongs to the host")


def test_named_tuple():
    def f(given, n):
        span = Span(n) if n > 2 else Span(high=n, low=0)
        low, high = span._replace(high=20)
        return span.width(), low, high, given.width(), given[0], span == (n, 10), isinstance(span, Span)

    agrees(f, Span(2, 5), 4)


def test_inheritance_and_slots():
    def f(given, n):
        triangle, slotted = Triangle(n, 3), Slotted(n)
        triangle.base = 4
        slotted.value += 1
        return triangle(2), Shape(n)(2), given(1), isinstance(given, Shape), triangle.base, slotted.value

    agrees(f, Triangle(2.0, 5.0), 3)


def test_nested_structs_hold_arrays():
    @dataclass
    class Particles:
        positions: np.ndarray
        drift: Vector

    def f(out, particles):
        particles.positions[0] += particles.drift.y
        out[0] = particles.positions[0]

    assert same(f, np.zeros(1), Particles(X, Vector(1.0, 2.0)))[1].positions[0] == 5


@pytest.mark.parametrize("colour", Colour)
def test_enums(colour):
    def f(colour, n):
        other = Colour.RED if n > 1 else Colour.BLUE
        level = Level(n)
        return (
            colour.shade(),
            colour is other,
            colour != Colour.GREEN,
            colour in (Colour.RED, Colour.GREEN),
            level + 1,
            level > Level.LOW,
            sum(member.value for member in Colour),
        )

    agrees(f, colour, 7)
    fails(lambda n: print(Level(n)), 3, match="3 is not a valid Level")


def test_enums_that_are_strings_or_flags():
    side, access = enum.StrEnum("Side", "left right"), enum.Flag("Access", {"NONE": 0, "READ": 1})

    def f(n):
        chosen, allowed = (side.left, access.NONE) if n else (side.right, access.READ)
        return chosen == "left", "right" == chosen, chosen == side.left, bool(allowed)

    agrees(f, 0)
    agrees(f, 1)


def test_opaque_host_objects_are_not_guessed_at():
    queue = collections.deque()
    refused(lambda: print(1 if queue else 0), match="cannot test a deque")
    refused(lambda: print(queue == 0), match="cannot be applied to a deque")


@pytest.mark.parametrize("n", [0, 1, 2, 5, 9])
def test_match(n):
    def classify(value):
        match value:
            case None:
                return 1
            case Colour.RED | Colour.GREEN:
                return 2
            case Vector(0, y):
                return 3 + y
            case Vector(x=x) if x > 4:
                return 4
            case (0, *rest):
                return 5 + len(rest)
            case (a, b) if a == b:
                return 6
            case {"size": size}:
                return 7 + size
            case 1 | 2:
                return 8
            case int(k) if k > 6:
                return 9
            case _:
                return 10

    def f(n):
        optional = Vector(n, 1) if n else None
        values = n, (n, 2), [n, 1, 1], Vector(n, 0.5), Colour.RED if n else Colour.BLUE, optional, {"size": n}
        return [classify(value) for value in values]

    agrees(f, n)
