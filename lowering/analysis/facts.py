"""Linear inequalities over integers, and the bounds that follow from them."""

from __future__ import annotations

from typing import Any

Interval = tuple[int, int]
Terms = tuple[tuple[int, int], ...]
"""Pairs of an atom and its coefficient, in order of the atoms. An atom stands for a value that is not a sum."""
Linear = tuple[Terms, int]
"""Terms and a constant, whose sum is exactly some value: nothing in it wraps."""
ZERO: Linear = (), 0

_RECENT = 6
"""How many facts about one atom a proof tries, which keeps the analysis linear in the size of the code."""


def combine(left: Terms, right: Terms, factor: int) -> Terms:
    """Return `left + factor * right`."""
    if not right or not factor:
        return left
    if not left:
        return tuple([(atom, coefficient * factor) for atom, coefficient in right])
    total = dict(left)
    for atom, coefficient in right:
        total[atom] = total.get(atom, 0) + coefficient * factor
    return tuple(sorted([term for term in total.items() if term[1]]))


def plus(left: Linear, right: Linear, factor: int = 1) -> Linear:
    """Return `left + factor * right`."""
    return combine(left[0], right[0], factor), left[1] + factor * right[1]


class Facts:
    """What is known at one point of a walk. `undo` forgets what was learnt since `mark`."""

    def __init__(self) -> None:
        self._intervals: dict[int, Interval] = {}
        self._upper: dict[Terms, int] = {}
        self._lower: dict[Terms, int] = {}
        self._about: dict[tuple[int, bool], tuple[Terms, ...]] = {}
        self._choices: dict[int, tuple[Linear, ...]] = {}
        self._log: list[tuple[dict[Any, Any], Any, Any]] = []

    def atom(self, interval: Interval, choices: tuple[Linear, ...] = ()) -> Linear:
        """Return a new unknown within the interval. If there are `choices`, it equals one of them."""
        number = len(self._intervals)
        if choices:
            self._choices[number] = choices
        self._intervals[number] = interval
        return ((number, 1),), 0

    def mark(self) -> int:
        return len(self._log)

    def undo(self, mark: int) -> None:
        while len(self._log) > mark:
            table, key, old = self._log.pop()
            if old is None:
                del table[key]
            else:
                table[key] = old

    def remember(self, table: dict[Any, Any], key: Any, value: Any) -> None:
        """Set an entry of any table, until it is undone."""
        self._log.append((table, key, table.get(key)))
        table[key] = value

    def interval(self, linear: Linear) -> Interval:
        """Return quick bounds: from the atoms' own, and from facts about these very terms."""
        terms, constant = linear
        low = high = 0
        for atom, coefficient in terms:
            least, most = self._intervals[atom]
            if coefficient < 0:
                least, most = most, least
            low += least * coefficient
            high += most * coefficient
        if len(terms) > 1:
            bounds = max(low, self._lower.get(terms, low)), min(high, self._upper.get(terms, high))
            if bounds[0] <= bounds[1]:
                low, high = bounds
        return low + constant, high + constant

    def at_most(self, linear: Linear, limit: int, depth: int = 2) -> bool:
        """Try to prove `linear <= limit`, from up to two facts, or for each choice of an atom."""
        low, high = self.interval(linear)
        terms, constant = linear
        if high <= limit or low > limit or len(terms) < 2:
            return high <= limit
        for atom, coefficient in terms:
            for fact in self._about.get((atom, coefficient > 0), ()):
                factor = coefficient // dict(fact)[atom]
                rest = combine(terms, fact, -factor), constant + factor * self._upper[fact]
                if factor and self.interval(rest)[1] <= limit:
                    return True
        for atom, coefficient in terms if depth else ():
            if atom in self._choices:
                others = combine(terms, ((atom, 1),), -coefficient), constant
                return all(self.at_most(plus(others, it, coefficient), limit, depth - 1) for it in self._choices[atom])
        return False

    def learn(self, linear: Linear, limit: int) -> None:
        """Take `linear <= limit` as true. A contradiction, which only dead code can hold, is ignored."""
        terms, bound = linear[0], limit - linear[1]
        low, high = self.interval((terms, 0))
        if not low <= bound < high:
            return
        slack = bound - sum(min(end * coefficient for end in self._intervals[atom]) for atom, coefficient in terms)
        for atom, coefficient in terms:
            least, most = self._intervals[atom]
            if (reach := slack // abs(coefficient)) < most - least:
                self.remember(
                    self._intervals, atom, (least, least + reach) if coefficient > 0 else (most - reach, most)
                )
        if len(terms) > 1:
            if terms not in self._upper:
                for atom, coefficient in terms:
                    key = atom, coefficient > 0
                    self.remember(self._about, key, (terms, *self._about.get(key, ())[: _RECENT - 1]))
            self.remember(self._upper, terms, bound)
            self.remember(self._lower, combine((), terms, -1), -bound)
