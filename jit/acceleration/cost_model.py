"""The cost model: whether kernels save more than it costs to follow a call, or a loop, and to copy its arrays.

Costs and gains are estimates, and not times, so that the same calls always go the same way. Their unit is what
NumPy spends on one unit of weight for `Engine.smallest` float64 elements in the cache, some five microseconds.
"""

from __future__ import annotations

import math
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


_ON_GPU = _Costs(0.5, 1, 8, 0, 8)
"""The least that the host could spend. The kernels count as free."""
_ON_CPU = _Costs(1.5, 4, 10, 30, 16)
"""Fitted to time loops over 40,000 to 3,000,000 elements. Each kernel drives the interpreter out of the cache."""
_UNIT_SECONDS = 5e-6
_UNCACHED_SLOWDOWN = 3
_INSTRUCTION_COST = 0.05
_WAIT_COST = 40
"""The host can queue nothing while it waits, and the device then idles until the next launch."""
_COPY_WEIGHT = 3
"""The weight of a float64's trip across the bus."""
_MAX_LOSS = 600
"""What a loop may lose before the rest of it runs as plain Python."""


class CostModel:
    """The running balance of one call: the NumPy time that kernels have saved, less all that they have cost."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.instructions = 0
        """The instructions that have been followed."""
        self._saved = 0.0
        self._sizes: set[tuple[int, int]] = set()

    def balance(self) -> float:
        engine, report = self._engine, self._engine.report
        costs = _ON_GPU if engine.mirrored else _ON_CPU
        share = 0 if engine.mirrored else 1 / max(engine.device.multiprocessors, 2)
        while report.offloaded_work:
            (size, itemsize), weight = report.offloaded_work.popitem()
            units = _units(size * itemsize)
            self._saved += units * weight * ((_UNCACHED_SLOWDOWN if units > costs.cached else 1) - share)
            self._sizes.add((size, itemsize))
        following = _INSTRUCTION_COST * self.instructions + costs.effect * report.effects
        kernels = costs.operation * report.operations + costs.launch * (report.launches - report.replayed)
        copies = _COPY_WEIGHT * _units(report.sent + report.fetched) + _WAIT_COST * report.waits
        return self._saved - following - kernels - costs.size * len(self._sizes) - copies

    def retract(self, credit: float) -> None:
        self._saved -= credit

    def gain(self) -> float:
        """Return the balance in seconds, roughly."""
        return self.balance() * _UNIT_SECONDS

    def outweighs_copies(self, loss: float = _MAX_LOSS) -> bool:
        """Say whether a loss is more than the cost of bringing every array back, and sending it again."""
        if loss <= 0 or not self._engine.mirrored:
            return loss > 0
        held = sum(buffer.high - buffer.low for buffer in self._engine.buffers.values() if buffer.storage is not None)
        return loss > 2 * _COPY_WEIGHT * _units(held)


class Account:
    """The balance of code that repeats: one run of a loop, or the calls of one function.

    It may lose the share `patience` of the usual limit. With none, it counts as losing from the start.
    """

    def __init__(self, model: CostModel, instructions: int, warmup: int, patience: float = 1) -> None:
        self._model, self._instructions, self._warmup = model, instructions, warmup if patience else -1
        self._patience, self._floor = patience, math.inf

    def is_losing(self) -> bool:
        """Count a repetition. The first few are not judged, since they pay for copies that the others use."""
        self._model.instructions += self._instructions
        self._warmup -= 1
        if self._warmup == -1:
            self._floor = self._model.balance() - self._patience * _MAX_LOSS
        return self._warmup < -1 and self._model.outweighs_copies(self._floor - self._model.balance())


def numpy_seconds(size: int) -> float:
    """Return NumPy's time for one unit of weight on this many float64 elements."""
    units = _units(8 * size)
    return _UNIT_SECONDS * units * (_UNCACHED_SLOWDOWN if units > _ON_CPU.cached else 1)


def _units(size: int) -> float:
    """Return the cost of one unit of weight for this many bytes."""
    return size / (8 * max(Engine.smallest, 1))
