"""The plain copy of a loop means what the loop does, from whichever iteration it takes over."""

import contextlib
import itertools
import random

import numpy as np
import pytest

import bytewarp as bw
from bytewarp.acceleration.cost_model import Account
from bytewarp.acceleration.host.run import Run
from tests.jit.acceleration import random_loops, test_exceptions
from tests.jit.acceleration.support import check, exactly


@pytest.fixture(autouse=True, params=[1, 3])
def soon_plain(request, monkeypatch):
    calls = itertools.count(1)
    monkeypatch.setattr(Account, "is_losing", lambda self: self._warmup == 1 and next(calls) % request.param == 0)
    monkeypatch.setattr(Run, "loop", lambda *arguments: None)


class Countdown:
    """Starts again whenever it is asked for its iterator."""

    def __iter__(self):
        self.left = 5
        return self

    def __next__(self):
        self.left -= 1
        if self.left < 0:
            raise StopIteration
        return self.left


def order_of_evaluation(x, log):
    def noted(value):
        log.append(repr(value).partition(" at ")[0])
        return value

    table, holder = {}, Countdown()
    for i in Countdown():
        noted(table)[noted(i % 2)] = noted(-i)
        noted(table)[noted(0)] += noted(1) if noted(i) in noted([1, 2]) else noted(0.5)
        noted(holder).last = noted(i) or noted(not i)
        alias = log
        alias += [[k * i for k in range(3) if k != i]]
        x[1:-1:2] -= x[::-1][1:-1:2]
    return table, holder.last


def variables_with_no_value(x, log):
    def late():
        for i in range(9):
            log.append(i if i < 7 else never)

    for i in range(9):
        try:
            log.append(odd)  # noqa: F821
            del odd  # noqa: F821
        except UnboundLocalError as error:
            log.append(str(error))
        if i % 2:
            odd = i  # noqa: F841
    with pytest.raises(NameError):
        late()
    never = 0


def reader_with_a_closure(log):
    total = 0

    def bump():
        nonlocal total
        total += 1
        return total

    class Base:
        def read(self):
            return total

    class Reader(Base):
        def read(self):
            nonlocal total
            for i in range(9):
                log.append((total + bump() + total, super().read(), [total + n for n in range(i)], __class__.__name__))
                total *= 2

    return Reader()


def test_closure_variables_are_read_when_python_reads_them():
    found, expected = [], []
    bw.accelerate(reader_with_a_closure(found).read)()
    reader_with_a_closure(expected).read()
    assert found == expected and len(found) == 9


@pytest.mark.parametrize("function", [order_of_evaluation, variables_with_no_value, *test_exceptions.CASES])
def test_effects_and_exceptions_are_pythons(function):
    check(function, np.arange(40.0), [], strict=False)


def test_random_loops_match_python():
    for seed in range(60):
        text = (random_loops.source if seed % 4 else random_loops.slice_source)(seed)
        function = random_loops.define(text)
        expected = exactly(function, random_loops.arguments(seed))
        assert exactly(bw.accelerate(function), random_loops.arguments(seed)) == expected, text


def test_a_traceback_has_the_users_line():
    def divide(n):
        for i in range(n, -1, -1):
            n += 1
            n += 1 // i

    with pytest.raises(ZeroDivisionError) as caught:
        bw.accelerate(divide)(9)
    assert str(caught.traceback[-1].statement).strip() == "n += 1 // i"


def control_flow(chance, depth, in_loop, with_try, numbers):
    """Yield the lines of some random statements, in which each `toss` has a number of its own."""
    simple = ["toss", "return", *["break", "continue"] * in_loop, *["raise ValueError"] * with_try]
    for _ in range(chance.randint(1, 3)):
        kind = chance.choice(simple + ["if", "if", "for", "for", "while", *["try"] * with_try] * (depth > 0))
        one, other = f"toss({next(numbers)})", f"toss({next(numbers)})"
        test = chance.choice([one, f"{one} and not {other}", f"{one} or {other}", f"0 < {one} < 2 - {other}"])
        items = chance.choice(["range(3)", "[5, 6]", "enumerate('ab')", "{1: 2, 3: 4}", f"range({one})"])
        heading = {"if": f"if {test}", "for": f"for _ in {items}", "while": f"while {test}", "try": "try"}.get(kind)
        if heading is None:
            yield one if kind == "toss" else f"if {one} and {other}: {kind}"
            continue
        for clause in [heading, *(["except ValueError"] if kind == "try" else ["else"] * chance.randint(0, 1))]:
            yield f"{clause}:"
            is_within = in_loop or (kind in ("for", "while") and clause is heading)
            yield from (f" {line}" for line in control_flow(chance, depth - 1, is_within, with_try, numbers))


def path_through(text, wrap):
    chance, path = random.Random(0), []
    scope = {"toss": lambda number: path.append(number) or chance.random() < 0.4}
    exec(text, scope)
    with contextlib.suppress(ValueError):
        path.append(wrap(scope["f"])(path))
    return path


@pytest.mark.parametrize("with_try", [False, True])
def test_random_control_flow_takes_pythons_path(with_try):
    for seed in range(30):
        heading = "for _ in range(9):" if seed % 2 else "while [toss(-1)] and len(path) < 99:"
        lines = control_flow(random.Random(seed), 3, True, with_try, itertools.count())
        text = "\n  ".join([f"def f(path):\n {heading}", *lines])
        assert path_through(text, bw.accelerate) == path_through(text, lambda function: function), text


@pytest.mark.parametrize("rows", [[[1, -2], None, [3]], [[1], [2, "x", 3], [4]], [[1], 5]])
def test_nested_comprehensions_in_a_try_restore_their_variables(rows):
    def positive(rows):
        row = item = "kept"
        try:
            found = [[item for item in row if item > 0] for row in rows if row is not None]
        except TypeError as error:
            found = str(error)
        return found, row, item

    check(positive, rows, strict=False)
    assert "the function holds" not in bw.accelerate(positive).explain(rows)


def test_subscripts_keep_their_form():
    class Shows:
        def __getitem__(self, index):
            return repr(index)

        def __setitem__(self, index, value):
            self.last = repr(index), value

    def subscripts(x):
        found = []
        for i in range(6):
            x[i : i + 1, ::-i] = x[(i, slice(i)), i:]
            found += x[i:], x[i:,], x[(i,),], x[(), i], x[i, (i, (i,))], x[..., :i:2], x[[i, i],], x[*(i, i)], x.last
        return found

    assert bw.accelerate(subscripts)(Shows()) == subscripts(Shows())
