"""Times a loop that is launched again and again against one plain run of it.

An estimate takes every branch and the whole of every inner loop, so it can be far above the work that is done.
"""

from __future__ import annotations

import math
import time

from bytewarp.acceleration.arrays.engine import Engine
from bytewarp.acceleration.loops.nest import Nest

_LAUNCHES_BEFORE_TRIAL = 16
_QUICK_SECONDS = 3e-8
"""For each of `Engine.smallest` elements. A longer launch is mostly the loop's own work."""


class Trial:
    """The runs of one `for` loop within a call. Each lasts until the next starts, since its end has no hook."""

    def __init__(self, nest: Nest) -> None:
        self._nest = nest
        self._launches, self._start = 0, -math.inf
        self._launch = self._period = math.inf
        """The shortest launch, and the shortest time from the start of one to the next run."""
        self._is_plain = False
        self.is_lost = False
        self.credit = 0.0
        """What the launches have added to the cost model's balance."""

    def runs_plain(self) -> bool:
        """Begin a run."""
        previous, self._start = self._start, time.perf_counter()
        if not self._is_plain:
            self._period = min(self._period, self._start - previous)
            is_due = self._launches >= _LAUNCHES_BEFORE_TRIAL ** (1 + self._nest.trials_won)
            self._is_plain = is_due and self._launch < _QUICK_SECONDS * Engine.smallest
        elif not self.is_lost:
            self._is_plain = self.is_lost = self._start - previous < self._period
            self._nest.trials_won += not self.is_lost
        return self._is_plain

    def launched(self, credit: float) -> None:
        self._launches += 1
        self._launch = min(self._launch, time.perf_counter() - self._start)
        self.credit += credit
