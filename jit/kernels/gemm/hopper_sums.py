"""The ways in which a consumer of the Hopper GEMM adds up one tile's products.

The tensor cores truncate their sums. That is too small to see in a 16-bit result, but it would be the main error of
float32 and fp8 products. Those are *promoted*: each stage starts from zero, and ordinary additions keep the total.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import bytewarp as bw
from bytewarp import wgmma
from bytewarp.kernels.gemm import tiles
from bytewarp.kernels.gemm.hopper_plans import PARTS, SLAB, Plan

CORRECTION_STAGES = 32 * PARTS
"""The small products of split operands are promoted this seldom, as their errors are 256 times smaller."""


@bw.fastmath
def promote(total: Any, addend: Any, factors: Any = None) -> None:
    old, new = total.values, addend.values
    total.values = tuple([old[i] + (new[i] if factors is None else new[i] * factors[i]) for i in bw.unroll(len(old))])


class Scaling(NamedTuple):
    """The block scales of a consumer's part of a tile. A stage of fp8 is one block deep."""

    a: tiles.Scale
    b: tiles.Scale
    corner: Any

    def factors(self, sums: Any, slab: int, block: Any) -> Any:
        top, left = int(self.corner.row) + slab * SLAB, int(self.corner.column)
        # No tile is wider than a block.
        places = [(top + row, left + column if self.b.grain == 1 else left) for row, column in sums.positions()]
        return [self.a.at(row, block) * self.b.at(column, block) for row, column in places]


class DirectSums:
    """Sums that stay in the tensor cores from a tile's first stage to its last."""

    stages_per_step = 1

    def __init__(self, plan: Plan, dtype: Any, scaling: Any) -> None:
        self.totals = tuple([wgmma.Accumulator(plan.columns, tiles.sum_type(dtype)) for _ in bw.unroll(plan.slabs)])

    def add(self, stages: Any, slot: Any, step: Any) -> None:
        a, b = stages.operands(slot)
        wgmma.fence(*self.totals)
        for slab, total in enumerate(self.totals):
            wgmma.multiply(total, a[slab * SLAB : (slab + 1) * SLAB], b)
        wgmma.commit()
        wgmma.wait(1)  # One stage stays in flight, so the tensor cores never drain.
        if step > 0:
            stages.release(slot - 1)

    def finish(self, stages: Any, slot: Any) -> Any:
        wgmma.wait(0, *self.totals)
        stages.release(slot - 1)
        return self.totals


class PromotedSums:
    """Sums of fp8 products. While one consumer promotes, the other has the tensor cores."""

    stages_per_step = 1

    def __init__(self, plan: Plan, dtype: Any, scaling: Any) -> None:
        self.totals = tuple([wgmma.Accumulator(plan.columns) for _ in bw.unroll(plan.slabs)])
        self.stage, self.scaling = wgmma.Accumulator(plan.columns), scaling

    def add(self, stages: Any, slot: Any, step: Any) -> None:
        a, b = stages.operands(slot)
        for slab, total in enumerate(self.totals):
            factors = None if self.scaling is None else self.scaling.factors(total, slab, step)
            wgmma.fence(self.stage)
            wgmma.multiply(self.stage, a[slab * SLAB : (slab + 1) * SLAB], b, accumulate=False)
            wgmma.commit()
            wgmma.wait(0, self.stage)
            if slab == len(self.totals) - 1:
                stages.release(slot)
            promote(total, self.stage, factors)

    def finish(self, stages: Any, slot: Any) -> Any:
        return self.totals


class SplitSums:
    """Sums of the six largest products of float32 numbers' parts. Three stages hold the high, middle and low parts."""

    stages_per_step = PARTS

    def __init__(self, plan: Plan, dtype: Any, scaling: Any) -> None:
        self.total, self.leading, self.correction = [wgmma.Accumulator(plan.columns) for _ in bw.unroll(3)]

    def add(self, stages: Any, slot: Any, step: Any) -> None:
        a_high, b_high = stages.operands(slot)
        a_middle, b_middle = stages.operands(slot + 1)
        a_low, b_low = stages.operands(slot + 2)
        wgmma.fence(self.leading, self.correction)
        wgmma.multiply(self.leading, a_high, b_high, accumulate=False)
        wgmma.commit()
        wgmma.multiply(self.correction, a_high, b_low)
        wgmma.multiply(self.correction, a_low, b_high)
        wgmma.multiply(self.correction, a_middle, b_middle)
        wgmma.multiply(self.correction, a_high, b_middle)
        wgmma.multiply(self.correction, a_middle, b_high)
        wgmma.commit()
        wgmma.wait(1, self.leading)
        promote(self.total, self.leading)
        wgmma.wait(0, self.correction)
        for part in bw.unroll(PARTS):
            stages.release(slot + part)
        if (step + PARTS) % CORRECTION_STAGES == 0:
            self.move_correction()

    def move_correction(self) -> None:
        """Promote the correction, but leave in it what the total has no bits for."""
        before, correction = self.total.values, self.correction.values
        promote(self.total, self.correction)
        after = self.total.values
        self.correction.values = tuple([correction[i] - (after[i] - before[i]) for i in bw.unroll(len(after))])

    def finish(self, stages: Any, slot: Any) -> Any:
        promote(self.total, self.correction)
        return (self.total,)


SUMMATIONS: dict[str, Any] = {"direct": DirectSums, "promoted": PromotedSums, "split": SplitSums}
