"""Generator expressions that are used up at once: by `sum`, `tuple` or `list`, or by unpacking.

The function gets the real generator, which has run no code yet. If one of those is the next to see it, a rewritten twin
runs in its place. Anything else gets the real one, as code that may reach any array.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType, GeneratorType
from typing import Any

from bytewarp.tracer.decode import decode

Function = Callable[..., Any]

_MAX_ITEMS = 256
"""A longer one is likely to be about numbers, for which plain Python is much faster."""


class Generators:
    """Remembers the latest generator expression of one call."""

    def __init__(self) -> None:
        self._latest: tuple[Any, FunctionType, Iterator[Any]] | None = None

    def maker(self, function: FunctionType) -> Function:
        """Return a stand-in for the making of a generator, whose iterable must have no `__iter__` in Python."""

        def make(iterable: Any) -> Any:
            generator = function(iterator := iter(iterable))  # Before Python 3.15, it is an iterator already.
            self._latest = generator, function, iterator
            return generator

        return make

    def _twin(self, value: Any, follow: Function) -> Iterator[Any] | None:
        """Return the twin of a value, if that is the latest generator. Both draw on one iterator."""
        latest, self._latest = self._latest, None
        if latest is None or value is not latest[0] or type(value) is not GeneratorType:
            return None
        generator, function, iterator = latest
        if inspect.getgeneratorstate(generator) != inspect.GEN_CREATED or type(iterator).__module__ != "builtins":
            return None
        if operator.length_hint(iterator) > _MAX_ITEMS or (twin := follow(function, ())) is function:
            return None
        return twin(iterator)  # type: ignore[no-any-return]

    def consumer(self, callee: Any, values: Sequence[Any], follow: Function, call: Function) -> Function | None:
        """Return a stand-in for a call, if it uses up the latest generator."""
        uses_up = (callee is sum or callee is tuple or callee is list) and 0 < len(values) <= 1 + (callee is sum)
        if (twin := self._twin(values[0] if uses_up else None, follow)) is None:
            return None

        def consume(generator: Any, /, *arguments: Any, **keywords: Any) -> Any:
            generator.close()
            start = sum((), *arguments, **keywords) if callee is sum else callee((), **keywords)
            return _sum(call, twin, start) if callee is sum else callee(twin)

        return consume

    def unpacked(self, value: Any, follow: Function) -> Iterator[Any] | None:
        """Return what is unpacked in place of a value, if that is the latest generator and has only one `for`.

        If there are too many items, the real one can then go on from where its twin was left.
        """
        if self._latest is None or len(decode(self._latest[1].__code__).loops) != 1:
            return None
        twin = self._twin(value, follow)
        return twin and _closing_on_error(value, twin)


def _closing_on_error(generator: Any, twin: Iterator[Any]) -> Iterator[Any]:
    try:
        yield from twin
    except GeneratorExit:
        raise
    except BaseException:
        generator.close()
        raise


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
