"""Generator expressions that `sum`, `tuple` or `list` use up at once.

The function gets the real generator, which has run no code yet. If one of those three is the next to see it, a
rewritten twin runs in its place. Anything else gets the real one, as code that may reach any array.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType, GeneratorType
from typing import Any

Function = Callable[..., Any]

_MAX_ITEMS = 256
"""A longer one is likely to be about numbers, for which plain Python is much faster."""


class Generators:
    """Remembers the latest generator expression of one call."""

    def __init__(self) -> None:
        self._latest: tuple[Any, FunctionType, Iterator[Any]] | None = None

    def maker(self, function: FunctionType) -> Function:
        def make(iterator: Iterator[Any]) -> Any:
            generator = function(iterator)
            self._latest = generator, function, iterator
            return generator

        return make

    def consumer(self, callee: Any, values: Sequence[Any], follow: Function, call: Function) -> Function | None:
        """Return a stand-in for a call, if it uses up the latest generator."""
        latest, self._latest = self._latest, None
        if latest is None or not values or values[0] is not latest[0] or type(values[0]) is not GeneratorType:
            return None
        generator, function, iterator = latest
        if not (callee is sum or callee is tuple or callee is list) or len(values) > 1 + (callee is sum):
            return None
        if inspect.getgeneratorstate(generator) != inspect.GEN_CREATED or type(iterator).__module__ != "builtins":
            return None
        if operator.length_hint(iterator) > _MAX_ITEMS or (twin := follow(function, ())) is function:
            return None

        def consume(generator: Any, /, *arguments: Any, **keywords: Any) -> Any:
            generator.close()
            start = sum((), *arguments, **keywords) if callee is sum else callee((), **keywords)
            return _sum(call, twin(iterator), start) if callee is sum else callee(twin(iterator))

        return consume


def _sum(call: Function, terms: Iterator[Any], total: Any) -> Any:
    """The leading numbers are left to the built-in, which may carry their rounding errors along."""
    others = []

    def numbers() -> Iterator[Any]:
        for term in terms:
            if type(term) not in (bool, int, float, complex):
                others.append(term)
                return
            yield term

    if type(total) in (bool, int, float, complex):
        total = sum(numbers(), total)
    if others:
        total = call(operator.add, total, others.pop())
    for term in terms:
        total = call(operator.add, total, term)
    return total
