"""A traced function of integers gives Python's answer for every input that its plan accepts."""

import itertools
import operator

import pytest

from bytewarp.core.launch import program
from bytewarp.core.launch.symbolic import Ref, box, invoke
from bytewarp.lowering.launcher import Register

pytestmark = [pytest.mark.cpu, pytest.mark.skipif(not program.is_available(), reason="needs the native launcher")]
NUMBERS = -(2**63), -(2**40), -7, -1, 0, 1, 2, 3, 16, 100, 2**31, 2**62, 2**63 - 1, 2**63


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: a * b + a - b,
        lambda a, b: (a // 8, a % 8, a // 7, a % 7, -a, 5 - b),
        lambda a, b: divmod(a, b) if b > 0 else abs(a),
        lambda a, b: (min(a, b), max(a, 2), a == b, a >= 3, a != 16, a & b),
        lambda a, b: a * 4 if 0 <= a < 50 and a + 1 > 0 and a * 2 < 64 else b,
        lambda a, b: (a.bit_length() if a >= 0 else None, bool(b), {1: "one"}.get(b)),
    ],
)
def test_a_plan_agrees_with_python_or_misses(function):
    accepted = 0
    for example in itertools.product((-7, 0, 3, 100), (-1, 1, 3, 16)):
        steps, seen = program.Program(), []
        symbols = [Ref(steps, steps.load(Register.ARGUMENTS, 8 * at), it).integer() for at, it in enumerate(example)]
        plans = program.Plans(lambda *numbers: None)
        plans.add(steps.finish(invoke(steps, seen.append, Ref(steps, box(steps, function(*symbols)), None), last=True)))
        for numbers in (example, *itertools.product(NUMBERS, repeat=2)):
            seen.clear()
            plans.launch(*numbers)
            assert seen in ([], [function(*numbers)]) and (seen or numbers is not example), (example, numbers)
        accepted += plans.hits
    assert accepted > 16, "the plans accept nothing but their own examples"


def test_an_interrupt_is_no_miss():
    def interrupt():
        raise KeyboardInterrupt

    for function, outcome in ((interrupt, KeyboardInterrupt), (operator.neg, ZeroDivisionError)):
        steps, plans = program.Program(), program.Plans(lambda: 1 / 0)
        plans.add(steps.finish(invoke(steps, function)))
        with pytest.raises(outcome):
            plans.launch()
