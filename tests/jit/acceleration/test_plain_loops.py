"""The plain copy of a loop means what the loop does, from whichever iteration it takes over."""

import itertools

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
