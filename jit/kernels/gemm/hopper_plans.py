"""The shapes that the Hopper GEMM is compiled for, and the choice among them."""

from __future__ import annotations

import functools
from typing import NamedTuple

from bytewarp.kernels.arrays import ceil_divide

SWIZZLE = 128
"""The bytes in a row of a tile in shared memory."""
ELEMENT = 2
DEPTH = SWIZZLE // ELEMENT
"""The extent of a stage along K."""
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
    alternate: bool = False
    """Two consumers take whole tiles in turn, so that one's epilogue hides behind the other's products."""

    @property
    def blocks(self) -> int:
        return self.cluster[0] * self.cluster[1]

    @property
    def threads(self) -> int:
        return (1 + self.consumers) * WARPS * 32

    @property
    def team(self) -> int:
        """The consumers that share a tile."""
        return 1 if self.alternate else self.consumers

    @property
    def teams(self) -> int:
        return self.consumers // self.team

    @property
    def slabs(self) -> int:
        """The accumulators of one consumer."""
        return self.rows // (SLAB * self.team)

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
        fit = spare // (self.consumers * WARPS * STRIP * SWIZZLE)
        chunks = self.slabs * self.columns // CHUNK
        return max([count for count in range(1, 9) if chunks % count == 0 and count <= fit])


class Choice(NamedTuple):
    """A plan, and what may vary between its launches."""

    plan: Plan
    splits: int = 1
    band: int = 16
    """The rows of blocks in a band of the schedule."""


PLANS = (
    Plan(128, 256, 4, cluster=(2, 1)),
    Plan(128, 192, 5, cluster=(2, 1)),
    Plan(128, 128, 6, cluster=(2, 1)),
    Plan(128, 256, 4),
    Plan(128, 128, 6),
    Plan(128, 64, 8, cluster=(1, 2)),
    Plan(64, 128, 8, consumers=1),
    Plan(64, 64, 8, consumers=1),
)

# The model's constants, in cycles of a multiprocessor.
_PRODUCTS_PER_CYCLE = 2048
_LOADED_BYTES_PER_CYCLE = 45
_WRITTEN_SUMS_PER_CYCLE = 32
_TASK_CYCLES = 300
_SECOND_KERNEL_CYCLES = 5000
_ADDED_SUMS_PER_CYCLE = 400
"""By all the multiprocessors together, when K is split."""


def _cycles(choice: Choice, batch: int, m: int, n: int, k: int, processors: int) -> float:
    plan = choice.plan
    down, across = plan.cluster
    tasks = batch * choice.splits * ceil_divide(m, plan.rows * down) * ceil_divide(n, plan.columns * across)
    rounds = ceil_divide(tasks, max(processors // plan.blocks, 1))
    multiplying = plan.rows * plan.columns * DEPTH / _PRODUCTS_PER_CYCLE
    loading = (plan.rows / across + plan.columns / down) * SWIZZLE / _LOADED_BYTES_PER_CYCLE
    # The two overlap, but the card runs at its power limit, where every byte that is moved costs some speed.
    step = max(multiplying, loading) + loading / 4
    writing = _TASK_CYCLES + plan.rows * plan.columns / _WRITTEN_SUMS_PER_CYCLE
    adding = _SECOND_KERNEL_CYCLES + choice.splits * m * n / _ADDED_SUMS_PER_CYCLE if choice.splits > 1 else 0
    return rounds * (ceil_divide(k, DEPTH * choice.splits) * step + writing) + adding


@functools.lru_cache(maxsize=1024)
def choose(batch: int, m: int, n: int, k: int, processors: int, most_splits: int, epilogue: bool) -> Choice:
    """Return the choice that a model of the hardware expects to be fastest."""
    splits = [count for count in (1, 2, 4, 8, 16, 32, 64, 128) if count <= most_splits]
    choices = [Choice(plan, count) for plan in PLANS for count in splits]
    return min(choices, key=lambda choice: _cycles(choice, batch, m, n, k, processors))
