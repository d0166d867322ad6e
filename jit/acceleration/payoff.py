"""Whether kernels are worth the Python that leads up to them.

The two sides are estimates, and not times, so that the same calls always go the same way. Their unit is what
NumPy spends on one unit of weight for `Engine.smallest` float64 elements in the cache, some five microseconds.
"""

from __future__ import annotations

from typing import NamedTuple

from bytewarp.acceleration.arrays.engine import Engine


class _Prices(NamedTuple):
    effect: float
    operation: float
    launch: float
    size: float
    """Planning for a number of elements that is new."""
    cached: float
    """The largest array, in units, at which NumPy keeps its speed."""


_ON_GPU = _Prices(0.5, 1, 5, 0, 8)
"""The least that the host could spend. The kernels count as free."""
_ON_CPU = _Prices(1.5, 4, 10, 30, 16)
"""Fitted to time loops over 40,000 to 3,000,000 elements. Each kernel drives the interpreter out of the cache."""
_UNCACHED_SLOWDOWN = 3
_ROUNDS_IN_A_PERIOD = 32
"""A loop that can be replayed has been by then."""


class Payoff:
    """The account of one call, kept in periods."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._rounds = 0
        self._counts = 0, 0, 0
        self._balance = 0.0

    def turn(self) -> None:
        """A loop goes round. If kernels on the CPU have lately been a loss, leave arrays of their size to NumPy."""
        engine = self._engine
        self._rounds += 1
        if not self._rounds % _ROUNDS_IN_A_PERIOD and not engine.mirrored and engine.report.spared:
            largest = max(size for size, _ in engine.report.spared)
            if self._close_period() <= 0:
                engine.smallest = max(engine.smallest, largest + largest // 4)

    def is_a_loss(self) -> bool:
        """Say, when the call has ended, whether its like had better go straight to the plain function."""
        self._close_period()
        return self._balance <= 0

    def _close_period(self) -> float:
        """Return what NumPy was spared, less the kernels' own cost. The host's effects cost the same without them."""
        engine, report = self._engine, self._engine.report
        counts = report.effects, report.operations, report.launches
        effects, operations, launches = (now - before for now, before in zip(counts, self._counts, strict=True))
        prices = _ON_GPU if engine.mirrored else _ON_CPU
        share = 0 if engine.mirrored else 1 / max(engine.device.multiprocessors, 2)
        gain = -prices.operation * operations - prices.launch * launches
        for (size, itemsize), (count, weight) in report.spared.items():
            units = size * itemsize / (8 * Engine.smallest)
            gain += units * weight * ((_UNCACHED_SLOWDOWN if units > prices.cached else 1) - share) - prices.size
            launches -= count
        if launches > 0:  # There is no telling what a compiled loop, a library's kernel or a replay has saved.
            gain = float("inf")
        self._counts = counts
        self._balance += gain - prices.effect * effects
        report.spared.clear()
        return gain
