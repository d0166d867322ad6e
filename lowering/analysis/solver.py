"""Refutes formulas of linear inequalities over the integers. It may fail to refute a false one, never the reverse."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from bytewarp.lowering.analysis.facts import Linear, Terms, combine, plus

_MOST_CASES = 400
_MOST_INEQUALITIES = 300


@dataclass(frozen=True)
class All:
    parts: Sequence[Formula]


@dataclass(frozen=True)
class Either:
    parts: Sequence[Formula]


Formula = Linear | All | Either
"""A sum stands for `sum <= 0`."""


def constant(number: int) -> Linear:
    return (), number


def scaled(linear: Linear, factor: int) -> Linear:
    return plus(constant(0), linear, factor)


def at_most(left: Linear, right: Linear) -> Formula:
    return plus(left, right, -1)


def less(left: Linear, right: Linear) -> Formula:
    return at_most(plus(left, constant(1)), right)


def equal(left: Linear, right: Linear) -> Formula:
    return All([at_most(left, right), at_most(right, left)])


def unequal(left: Linear, right: Linear) -> Formula:
    return Either([less(left, right), less(right, left)])


def is_impossible(formulas: Sequence[Formula]) -> bool:
    """Say whether no integers satisfy all the formulas. Cases are split in the order given."""
    pending: list[tuple[list[Linear], list[Formula]]] = [([], list(formulas))]
    for _ in range(_MOST_CASES):
        if not pending:
            return True
        known, rest = pending.pop()
        choices: list[Formula] = []
        while rest:
            if isinstance(formula := rest.pop(), All):
                rest += formula.parts
            elif isinstance(formula, Either):
                choices.append(formula)
            else:
                known.append(formula)
        if not _contradict(known):
            if not choices:
                return False
            first = choices.pop()
            assert isinstance(first, Either)
            pending += [(known.copy(), [case, *reversed(choices)]) for case in first.parts]
    return False


def _contradict(inequalities: Iterable[Linear]) -> bool:
    """Fourier-Motzkin elimination, with the Omega test's exact treatment of equalities and rounding of constants."""
    while True:
        tightest: dict[Terms, int] = {}
        for terms, number in inequalities:
            if not terms:
                if number > 0:
                    return True
                continue
            if (divisor := math.gcd(*[coefficient for _, coefficient in terms])) > 1:
                terms, number = tuple([(atom, it // divisor) for atom, it in terms]), -(-number // divisor)
            tightest[terms] = max(number, tightest.get(terms, number))
        if not tightest or len(tightest) > _MOST_INEQUALITIES:
            return False
        equality = None
        for terms, number in tightest.items():
            if terms[0][1] > 0 and (opposite := tightest.get(combine((), terms, -1))) is not None:
                if number + opposite > 0:
                    return True
                if number + opposite == 0 and (equality is None or _least(terms)[0] < _least(equality[0])[0]):
                    equality = terms, number
        rows = list(tightest.items())
        inequalities = _eliminate(rows) if equality is None else _substitute(rows, equality)


def _least(terms: Terms) -> tuple[int, int, int]:
    return min((abs(coefficient), atom, coefficient) for atom, coefficient in terms)


def _substitute(rows: list[Linear], equality: Linear) -> list[Linear]:
    """Solve an equality for an atom, or else change variables so that its coefficients shrink as in Euclid's way."""
    size, atom, coefficient = _least(equality[0])
    if size == 1:
        change = scaled(equality, -coefficient)
    else:
        change = tuple([(other, -(it // coefficient)) for other, it in equality[0] if other != atom]), 0
    return [plus(row, change, dict(row[0]).get(atom, 0)) for row in rows]


def _eliminate(rows: list[Linear]) -> list[Linear]:
    """Drop one atom: if possible one whose loss forgets nothing about integers, and that adds the fewest rows."""
    sides: dict[int, tuple[list[tuple[int, Linear]], list[tuple[int, Linear]]]] = {}
    for row in rows:
        for atom, coefficient in row[0]:
            sides.setdefault(atom, ([], []))[coefficient > 0].append((abs(coefficient), row))

    def cost(atom: int) -> tuple[int, int]:
        lower, upper = sides[atom]
        return min(max((size for size, _ in side), default=1) for side in (lower, upper)), len(lower) * len(upper)

    lower, upper = sides[min(sides, key=cost)]
    gone = {row for _, row in lower + upper}
    return [row for row in rows if row not in gone] + [plus(scaled(a, m), b, n) for n, a in lower for m, b in upper]
