"""A decoded program computes what CPython computes. Each sample below runs both ways on several numbers."""

import dataclasses

import pytest

from tests.tracer.decode.reference import run

SAMPLES = []


def sample(function):
    SAMPLES.append(function)
    return function


@dataclasses.dataclass
class Point:
    x: int
    y: int

    def scaled(self, factor=2, *, shift=0):
        return self.x * factor + shift


class Shifted(Point):
    def scaled(self, factor=3):
        if factor:
            factor += 1
        parent = super()
        return super().scaled(factor, shift=1), super(Shifted, self).scaled(), parent.scaled()  # noqa: UP008


class Recorder:
    def __init__(self, log):
        self.log = log

    def __enter__(self):
        self.log.append("enter")
        return len(self.log)

    def __exit__(self, *exception):
        self.log.append(exception)

    def __getitem__(self, index):
        return index

    def __matmul__(self, other):
        return "matmul", other


def collect(*arguments, **keywords):
    return arguments, keywords


@sample
def binary_operators(n):
    return n + 2, n - 2, n * 3, n / 4, n // 2, n % 3, n**2, n << 2, n >> 1, n & 5, n | 5, n ^ 5, Recorder([]) @ n


@sample
def augmented_assignments(n):
    values = [n] * 12
    values[0] += 2
    values[1] -= 2
    values[2] *= 3
    values[3] /= 4
    values[4] //= 2
    values[5] %= 3
    values[6] **= 2
    values[7] <<= 2
    values[8] >>= 1
    values[9] &= 5
    values[10] |= 5
    values[11] ^= 5
    values[1:3] += [7]
    point = Point(n, 1)
    point.x += 1
    return values, point


@sample
def unary_operators_and_comparisons(n):
    other = None if n % 2 else n
    return (
        (-n, +n, ~n, not n, not not n, not n < 2),
        (n < 2, n <= 2, n == 2, n != 2, n > 2, n >= 2, 0 < n <= 3 != n),
        (n in (1, 2), n not in [1, n], n in {1, 5}, other is None, other is not None),
        (n and other, other or n, n > 1 and other or "neither", 1 if other is None else 2, 3 if 0 < n < 3 else 4),
    )


@sample
def swaps_and_unpacking(n):
    a, b, c = n, n + 1, n + 2
    a, b = b, a
    a, b, c = c, a, b
    d = e = a * 2
    (f, g), *rest, h = (a, b), c, d, e
    i, i = divmod(n, 2)
    first, *others = range(n)
    return a, b, c, d, e, f, g, h, i, rest, first, others


@sample
def a_variable_changes_while_its_value_waits(n):
    return n + (n := n * 2) + n, [n, (n := 1 if n > 4 else 2), n]


@sample
def containers(n):
    table = {"a": n, "b": 2, **{"c": 3, "a": n + 1}, n: [1, 2, 3]}
    del table["b"]
    return table, (*range(n), n), [n, *"ab"], {n, 1}, {1, 2, 3}, {"x": 1, "y": n}, (), []


@sample
def slices(n):
    echo, values = Recorder([]), list(range(8))
    values[n:] = [0]
    values[::2] = values[::2][::-1]
    return values, echo[:], echo[1:2], echo[n:], echo[::n], echo[1:2, 0, ...], echo[n, :n]


@sample
def strings(n):
    return f"{n}", f"a{n:03d}b{'é'!a}{n!r:>4}{str(n)!r:>{n + 4}}{n!s}{n=}", "%s-%r" % (n, "x")  # noqa: UP031


@sample
def calls(n):
    point, keywords = Point(n, y=2), {"shift": n}
    return (
        (point.scaled(), point.scaled(n, shift=1), point.scaled(**keywords), point.scaled(*[n])),
        (collect(1, *range(n), a=2, **keywords), (collect if n else print)(), Shifted(n, 1).scaled(n)),
    )


@sample
def repeated_keyword(n):
    return collect(**{"a": 1}, **{"ab"[n % 2]: 2})


@sample
def closures(n):
    total = 0

    def add(amount: int = n, *, twice: bool = False) -> int:
        nonlocal total
        total += amount * (1 + twice)
        return total

    return add(), add(1, twice=True), total, [each() for each in [lambda k=k: k + n for k in range(3)]]


@sample
def unassigned_and_deleted_variables(n):
    if n > 1:
        value = n
    if n == 3:
        del value
    return value


@sample
def deleted_cell(n):
    def read():
        return n

    if n == 2:
        del n
    return read()


@sample
def for_loops(n):
    log = []
    for i in range(n):
        for j in range(i):
            if j == 1:
                continue
            if j == 3:
                break
            if i + j == 7:
                return log
            log.append((i, j))
        else:
            log.append("exhausted")
    for last in range(n):  # noqa: B007
        break
    return log, last


@sample
def while_loops(n):
    log = []
    while n > 0 and len(log) < 9 or n == -1:
        n -= 1
        if n == 3:
            continue
        while True:
            log.append(n)
            if len(log) % 2:
                break
        if n == 4:
            break
    else:
        log.append("ended")
    while (item := log.pop() if log else None) is not None:
        n += item == 1
    return n


@sample
def comprehensions(n):
    i = "outer"
    squares = [i * i for i in range(n) if i != 2]
    pairs = {i: [j for j in range(i) for _ in "ab"] for i in range(n)}
    late = [each() for each in [lambda: i for i in range(n)]]  # noqa: B023
    return i, squares, pairs, late, [last := k for k in range(n + 1)], last


@sample
def comprehension_shadows_a_free_variable(n):
    def inner():
        return n, [n for n in range(n)], n

    return inner()


@sample
def generators(n):
    def numbers():
        yield -1
        for i in range(n):
            if i == 4:
                return
            yield from (i, i)
        yield from (j for j in range(2))
        (yield 7) if n else (yield 8)

    reduced = all(i < 3 for i in range(n)), any(i == 2 for i in range(n)), tuple(i for i in range(n))
    return list(numbers()), reduced, list(i for i in range(n)), sum(i for i in numbers())


@sample
def with_statements(n):
    log = []
    for i in range(n):
        with Recorder(log) as depth, Recorder(log):
            if i == 1:
                continue
            if depth > 12:
                break
            if n == 3 and i == 2:
                return log
            log.append([depth for _ in range(2)])
    return log, n


@sample
def patterns(n):
    match [None, 1, (1, 2, 3), Point(0, 5), {"a": 1, "b": 2}, 2.5, "text", Point(2, 2)][n]:
        case None | 1:
            return "literal"
        case (first, *rest) if first:
            return first, rest
        case Point(0, y=y):
            return y
        case {"a": a, **others}:
            return a, others
        case float(value) | str(value):
            return value
        case _ as anything:
            return anything


@sample
def imports(n):
    import math
    import os.path as path
    from math import floor

    return math.sqrt(n), floor(n / 2), path.sep


@sample
def raises(n):
    if n == 1:
        raise ValueError
    if n == 2:
        raise IndexError(n) from None
    assert n != 3
    assert n < 5 or n == 7, f"{n} is {'six' if n == 6 else 'five'}"
    return n


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except Exception as error:
        return NameError if isinstance(error, NameError) else type(error)


@pytest.mark.parametrize("function", SAMPLES, ids=lambda function: function.__name__)
def test_program_agrees_with_cpython(function):
    expected = [outcome(function, n) for n in range(8)]
    assert not all(isinstance(each, type) for each in expected)
    assert [outcome(run, function, n) for n in range(8)] == expected
