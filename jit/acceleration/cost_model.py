"""The cost model: whether a call's kernels save more than it costs to follow the call.

Costs and gains are estimates, and not times, so that the same calls always go the same way. Their unit is what
NumPy spends on one unit of weight for `Engine.smallest` float64 elements in the cache, some five microseconds.
"""

from __future__ import annotations

from typing import NamedTuple

from bytewarp.acceleration.arrays.engine import Engine


class _Costs(NamedTuple):
    effect: float
    operation: float
    launch: float
    size: float
    """Planning for a number of elements that is new."""
    cached: float
    """The largest array, in units, at which NumPy keeps its speed."""


_ON_GPU = _Costs(0.5, 1, 5, 0, 8)
"""The least that the host could spend. The kernels count as free."""
_ON_CPU = _Costs(1.5, 4, 10, 30, 16)
"""Fitted to time loops over 40,000 to 3,000,000 elements. Each kernel drives the interpreter out of the cache."""
_UNCACHED_SLOWDOWN = 3
_PERIOD = 32
"""The iterations between two verdicts. A loop that can be replayed has been by then."""


class CostModel:
    """The gains and costs of one call, summed over periods of iterations."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._iterations = 0
        self._counts = 0, 0, 0
        self._balance = 0.0

    def next_iteration(self) -> None:
        """Count an iteration. If kernels on the CPU have lately not paid, leave arrays of their size to NumPy."""
        engine = self._engine
        self._iterations += 1
        if not self._iterations % _PERIOD and not engine.mirrored and engine.report.offloaded_work:
            largest = max(size for size, _ in engine.report.offloaded_work)
            if self._close_period() <= 0:
                engine.smallest = max(engine.smallest, largest + largest // 4)

    def is_unprofitable(self) -> bool:
        """Say, when the call has ended, whether later calls with the same key should skip acceleration."""
        self._close_period()
        return self._balance <= 0

    def _close_period(self) -> float:
        """Return the NumPy time saved, less the kernels' own cost. The host's effects cost the same without them."""
        engine, report = self._engine, self._engine.report
        counts = report.effects, report.operations, report.launches
        effects, operations, launches = (now - before for now, before in zip(counts, self._counts, strict=True))
        costs = _ON_GPU if engine.mirrored else _ON_CPU
        share = 0 if engine.mirrored else 1 / max(engine.device.multiprocessors, 2)
        gain = -costs.operation * operations - costs.launch * launches
        for (size, itemsize), (count, weight) in report.offloaded_work.items():
            units = size * itemsize / (8 * Engine.smallest)
            gain += units * weight * ((_UNCACHED_SLOWDOWN if units > costs.cached else 1) - share) - costs.size
            launches -= count
        if launches > 0:  # There is no telling what a compiled loop, a library's kernel or a replay has saved.
            gain = float("inf")
        self._counts = counts
        self._balance += gain - costs.effect * effects
        report.offloaded_work.clear()
        return gain
