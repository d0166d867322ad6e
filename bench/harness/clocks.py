"""The ways of timing a side. Each clock makes some calls in a row and returns the seconds that one took."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

from bench.harness import machine

Side = Callable[[], Any]
Clock = Callable[[Side, int], float]

_GPU_CYCLES_PER_SECOND = 2e9
_LONGEST_HOLD = 0.1
_ATTEMPTS = 2


class Timed(NamedTuple):
    """What a side returns under the "own" clock: the seconds that it measured, and its result."""

    seconds: float
    result: Any = None


def host(side: Side, calls: int) -> float:
    """Time the calls on the host. Work that they leave queued on the GPU is not counted."""
    machine.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        side()
    seconds = time.perf_counter() - start
    machine.synchronize()
    return seconds / calls


def events(side: Side, calls: int) -> float:
    """Time the calls on the GPU. It is held busy until they are all queued, so that no side's host code counts."""
    cuda = machine.xp.cuda
    start, end = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)
    hold = 1.5 * calls * host(side, 1) + 1e-4
    for _ in range(_ATTEMPTS):
        cuda._sleep(int(min(hold, _LONGEST_HOLD) * _GPU_CYCLES_PER_SECOND))
        start.record()
        for _ in range(calls):
            side()
        end.record()
        queued_in_time = not start.query()
        end.synchronize()
        if queued_in_time:
            break
        hold *= 3
    return start.elapsed_time(end) / 1e3 / calls


def own(side: Side, calls: int) -> float:
    """Take the side's word for it, as when the work runs in another process."""
    return sum(side().seconds for _ in range(calls)) / calls


CLOCKS: dict[str, Clock] = {"device": machine.choose(events, host), "host": host, "own": own}
