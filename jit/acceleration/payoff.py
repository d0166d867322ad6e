"""Whether a call was worth following step by step. Its like go straight to the plain function if not.

The two sides are estimates, and not times, so that the same calls always go the same way. Their unit is what
NumPy spends on one unit of weight for `Engine.smallest` elements in the cache, some five microseconds.
"""

from __future__ import annotations

from bytewarp.acceleration.arrays.engine import Engine
from bytewarp.acceleration.report import Report

_EFFECT, _OPERATION, _LAUNCH = 0.5, 1.0, 5.0
_CACHED, _UNCACHED_SLOWDOWN = 8, 3


def is_a_loss(report: Report) -> bool:
    """Say whether Python's extra work was more than all that NumPy was spared, even if the kernels took no time."""
    if sum(count for count, _ in report.spared.values()) < report.launches:
        return False  # There is no telling what a compiled loop, a library's kernel or a replay has saved.
    spared = 0.0
    for size, (_, weight) in report.spared.items():
        units = size / Engine.smallest
        spared += units * weight * (_UNCACHED_SLOWDOWN if units > _CACHED else 1)
    return spared <= _EFFECT * report.effects + _OPERATION * report.operations + _LAUNCH * report.launches
