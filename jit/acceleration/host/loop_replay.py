"""Replays a loop whose iterations come back to a state that they were in, having only launched kernels since."""

from __future__ import annotations

import itertools
import operator
from collections import deque
from typing import Any, NamedTuple

import numpy as np

from bytewarp.acceleration.arrays.buffers import region_of
from bytewarp.acceleration.arrays.engine import Engine
from bytewarp.core import replay

_MAX_PERIOD = 6


class _Iteration(NamedTuple):
    """The state at the start of one iteration."""

    start: int
    """The index of the iteration's first launch on the report's tape."""
    state: list[Any]
    others: list[Any]
    """The objects that `state` knows by their identity. Arrays with a buffer are not kept, so that they can die."""


class LoopReplay:
    """The latest iterations of one loop over a range that ignores its counter.

    In `a = f(a)` or `a, b = b, a` the variables rotate through a few buffers, so a state may take a while to recur.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._mark: tuple[int, ...] = ()
        self._past: deque[_Iteration] = deque(maxlen=2 * _MAX_PERIOD)

    def next_iteration(self, iterator: Any, variables: tuple[Any, ...]) -> None:
        """Note the variables that the loop assigns, and use up what can be replayed of the iterator."""
        report, past = self._engine.report, self._past
        if self._mark != (mark := (report.effects, report.sent, report.fetched)):
            self._mark = mark
            past.clear()
        now = self._describe(variables)
        periods = [n for n, earlier in enumerate(past, 1) if earlier.state == now.state]
        past.appendleft(now)
        # What is known of an array of indices must have survived a whole period.
        if not periods or (self._engine.array_facts and 2 * periods[0] not in periods):
            return
        period = periods[0]
        launches, repeats = report.tape[past[period].start :], operator.length_hint(iterator) // period
        if launches and repeats:
            report.note(f"{report.place}: later iterations of the loop replay the same launches")

            def run_period() -> None:
                deque(itertools.islice(iterator, period), 0)
                for launch in launches:
                    report.perform(launch.function, launch.arguments)

            before = report.launches
            replay.repeat(run_period, repeats)
            report.replayed += report.launches - before
            for size, itemsize, weight in [work for launch in launches for work in launch.work]:
                report.weigh(size, itemsize, weight * repeats)
            past.clear()

    def _describe(self, variables: tuple[Any, ...]) -> _Iteration:
        now = _Iteration(len(self._engine.report.tape), [], [])
        for value in variables:
            if type(value) is np.ndarray and (buffer := self._engine.find(value)) is not None:
                twin = next(n for n, other in enumerate(variables) if other is value)
                now.state.append((buffer, region_of(value), value.dtype, value.flags.writeable, twin))
            else:
                now.state.append(id(value))
                now.others.append(value)
        return now
