"""The shapes that the Hopper GEMM is compiled for, and the choice among them."""

from __future__ import annotations

import math
from typing import NamedTuple

from bytewarp.kernels.arrays import ceil_divide

SWIZZLE = 128
"""The bytes in a row of a tile in shared memory."""
ELEMENT = 2
"""The bytes in an element of a result that the copy engine writes."""
PARTS = 3
"""The bfloat16 numbers into which a float32 splits."""
WARPS = 4
"""The warps in a warpgroup."""
SLAB = 64
"""The rows of one wgmma."""
STRIP = SLAB // WARPS
"""The rows of a slab that one warp holds."""
CHUNK = SWIZZLE // ELEMENT
"""The columns of a strip that are written at a time."""

_SHARED_BYTES = 226 * 1024  # A block may have 227 KB. The barriers take the rest.
_REGISTERS = 512  # For one thread of each warpgroup together.


class Plan(NamedTuple):
    """What one compiled variant of the kernel is specialised on."""

    rows: int
    columns: int
    stages: int
    consumers: int = 2
    cluster: tuple[int, int] = (1, 1)
    """Blocks down and across. One of the two is 1."""
    itemsize: int = 2
    """Of the operands."""
    summation: str = "direct"
    """A key of `hopper_sums.SUMMATIONS`."""
    paired: bool = False
    """Two blocks take only one tile. Each has half of K, and they add their sums in shared memory."""
    lag: int = 0
    """The second consumer's last stages of a tile wait for the first, whose epilogue they then hide."""

    @property
    def depth(self) -> int:
        """The extent of a stage along K."""
        return SWIZZLE // self.itemsize

    @property
    def chunk_columns(self) -> int:
        return min(self.columns, CHUNK)

    @property
    def blocks(self) -> int:
        """Those that share an operand."""
        return self.cluster[0] * self.cluster[1]

    @property
    def cluster_size(self) -> int:
        return self.blocks * (1 + self.paired)

    @property
    def threads(self) -> int:
        return (1 + self.consumers) * WARPS * 32

    @property
    def slabs(self) -> int:
        """The accumulators of one consumer."""
        return self.rows // (SLAB * self.consumers)

    @property
    def chunks(self) -> int:
        """A warp's share of a tile."""
        return self.slabs * self.columns // self.chunk_columns

    @property
    def producer_registers(self) -> int:
        return 40 if self.consumers == 2 else 32

    @property
    def consumer_registers(self) -> int:
        at_launch = _REGISTERS // (1 + self.consumers) // 8 * 8
        return (at_launch * (1 + self.consumers) - self.producer_registers) // self.consumers // 8 * 8

    @property
    def buffers(self) -> int:
        """The chunks that a warp can stage at once. It divides a tile's chunks, so that buffers rotate evenly."""
        spare = _SHARED_BYTES - self.stages * (self.rows + self.columns) * SWIZZLE
        spare -= self.paired * self.slabs * SLAB * self.columns * 4
        fit = spare // (self.consumers * WARPS * STRIP * SWIZZLE)
        return max([count for count in range(1, fit + 1) if self.chunks % count == 0])


class Choice(NamedTuple):
    plan: Plan
    splits: int = 1
    """The parts into which K is cut."""


class Problem(NamedTuple):
    batches: int
    m: int
    n: int
    k: int
    crooked_a: bool = False
    """Its lines do not start on 128 bytes, which slows the copy engine."""
    crooked_b: bool = False


PLANS = {
    Plan(128, 256, 4, cluster=(2, 1), lag=2): 0.62,
    Plan(128, 256, 4): 0.63,
    Plan(192, 192, 4, consumers=3, cluster=(2, 1)): 0.70,
    Plan(128, 192, 5, cluster=(2, 1)): 0.48,
    Plan(128, 128, 6, cluster=(2, 1)): 0.36,
    Plan(128, 128, 6): 0.35,
    Plan(128, 128, 4, paired=True): 0.38,
    Plan(64, 128, 8, consumers=1): 0.25,
    Plan(64, 64, 8, consumers=1): 0.18,
}
"""With the time that one stage takes. This and the times below are microseconds, measured on an H100."""
SPLIT_PLAN = Plan(128, 128, 7, cluster=(2, 1), summation="split")
NARROW_PLANS = {Plan(64, columns, stages, consumers=1): 0.14 for columns, stages in ((8, 24), (16, 20), (32, 17))}
"""For results of so few columns that the time goes in reading A. B must be contiguous along K."""
FP8_PLANS = {
    Plan(256, 128, 4, cluster=(1, 2), itemsize=1, summation="promoted"): 0.72,
    Plan(192, 128, 5, consumers=3, cluster=(1, 2), itemsize=1, summation="promoted"): 0.52,
    Plan(128, 128, 6, cluster=(2, 1), itemsize=1, summation="promoted"): 0.40,
    Plan(64, 64, 8, consumers=1, itemsize=1, summation="promoted"): 0.25,
}
INT8_PLANS = {Plan(128, 256, 4, cluster=(2, 1), itemsize=1): 0.62, Plan(64, 64, 8, consumers=1, itemsize=1): 0.18}
GROUPED_PLANS = {
    Plan(128, 256, 4, cluster=(2, 1), lag=2): 2048,
    Plan(128, 256, 4, cluster=(1, 2), lag=2): 64,
    Plan(64, 128, 8, consumers=1): 0,
}
"""With the least mean size of a group for each. Blocks down a cluster share more, but waste more at a group's end."""
_CROOKED_LINE = 0.0032
_STRAIGHT_LINE = 0.0012
_WRITTEN_SUM = 4e-5
_BYTE_FROM_MEMORY = 1 / 2.8e6
_SECOND_KERNEL, _EXCHANGE = 3.5, 0.8
_ADDED_SUM = 2.5e-6


def _estimate(choice: Choice, stage_time: float, problem: Problem, processors: int) -> float:
    (plan, splits), (batches, m, n, k, *crooked) = choice, problem
    down, across = plan.cluster
    tasks = batches * splits * ceil_divide(m, plan.rows * down) * ceil_divide(n, plan.columns * across)
    rounds = ceil_divide(tasks, max(processors // plan.cluster_size, 1))
    if plan.paired and rounds > 1:
        return math.inf
    lines = zip((plan.rows / across, plan.columns / down), crooked, strict=True)
    step = max(stage_time, sum(count * (_CROOKED_LINE if slow else _STRAIGHT_LINE) for count, slow in lines))
    multiplying = rounds * (
        ceil_divide(k, plan.depth * splits * (1 + plan.paired)) * step + plan.rows * plan.columns * _WRITTEN_SUM
    )
    reading = batches * (m + n) * k * plan.itemsize * _BYTE_FROM_MEMORY
    adding = _SECOND_KERNEL + splits * m * n * _ADDED_SUM if splits > 1 else 0
    return max(multiplying, reading) + min(multiplying, reading) / 4 + adding + plan.paired * _EXCHANGE


def choose(plans: dict[Plan, float], problem: Problem, processors: int, most_splits: int = 1) -> Choice:
    """Return the choice that a model of the hardware expects to be fastest."""
    choices = [Choice(plan, 2**power) for plan in plans for power in range(8) if 2**power <= most_splits]
    return min(choices, key=lambda choice: _estimate(choice, plans[choice.plan], problem, processors))
