"""The Hopper GEMM: persistent blocks in which one warp copies tiles with TMA and warpgroups multiply them with wgmma.

A block has a *producer* and one to three *consumers*. They meet in a `Ring` of stages in shared memory. The blocks of a
cluster work on neighbouring tiles, so each loads only a share of their common operand and multicasts it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import bytewarp as bw
from bytewarp import tma, warpgroup
from bytewarp.kernels.gemm import tiles
from bytewarp.kernels.gemm.hopper_output import Corner, Output, Writer
from bytewarp.kernels.gemm.hopper_plans import SLAB, SWIZZLE, WARPS, Plan
from bytewarp.kernels.gemm.hopper_sums import SUMMATIONS, Scaling
from bytewarp.tiles.ring import Ring


@dataclass
class MappedMatrix:
    """A, or the transpose of B: a batch of matrices whose second axis is K."""

    source: bw.TensorMap
    transposed: bw.Const[bool]
    """K is the first axis in memory."""
    sharers: bw.Const[int]
    """The blocks that need the same tile."""

    def allocate(self, plan: Plan, extent: int) -> Any:
        shape = (plan.depth, extent) if self.transposed else (extent, plan.depth)
        return bw.shared_tile((plan.stages, *shape), self.source.dtype, swizzle=SWIZZLE)

    def load(self, tile: Any, batch: Any, start: Any, k: Any, full: Any) -> None:
        """Start to copy this block's share of a tile to all the blocks that need it."""
        batch = min(batch, self.source.shape[0] - 1)  # A single matrix serves the whole batch.
        row, column = (k, start) if self.transposed else (start, k)
        if self.sharers == 1:
            tma.load(tile, self.source, (batch, row, column), full)
        else:
            rank = bw.cluster.rank()
            share = tile.split(self.sharers, axis=0)[rank]
            corner = (batch, row + rank * share.shape[0], column)
            tma.load(share, self.source, corner, full, blocks=range(self.sharers))

    def matrix(self, tile: Any) -> Any:
        return tile.T if self.transposed else tile


class Schedule(NamedTuple):
    """Deals out tiles to clusters, band by band, so that those at work together find their operands in L2."""

    tasks: np.uint32
    rows: np.uint32
    columns: np.uint32
    band: np.uint32
    """The rows of tiles in a band."""
    splits: np.uint32
    """The parts into which K is cut."""
    steps: np.uint32
    """The stages that one task takes."""
    strips: Any = None
    """In a grouped product, the rows of tiles."""

    def with_strips(self, strips: Any) -> Schedule:
        rows = strips.count()
        return Schedule(rows * self.columns, rows, self.columns, self.band, self.splits, self.steps, strips)

    def task(self, number: Any, plan: Plan) -> Corner:
        layer, number = divmod(number, self.rows * self.columns)
        band, number = divmod(number, self.band * self.columns)
        top = band * self.band
        column, row = divmod(number, min(self.band, self.rows - top))
        if band % 2:  # Turning back at the edge reuses the last tiles of B.
            column = self.columns - 1 - column
        down, across = plan.cluster
        rank = np.uint32(bw.cluster.rank() if plan.blocks > 1 else 0)
        row, below, left = top + row, rank % down * plan.rows, (column * across + rank // down) * plan.columns
        if self.strips is None:
            return Corner(layer, row * down * plan.rows + below, left)
        group, top, bottom = self.strips.get(row)
        return Corner(layer, top + below, left, group, bottom)


class Stages:
    """The buffers of both operands, and the ring that guards them."""

    def __init__(self, a: MappedMatrix, b: MappedMatrix, plan: Plan) -> None:
        self.plan, self.a_source, self.b_source = plan, a, b
        self.role = np.uint32(warpgroup.index())
        """0 for the producer. The consumers follow."""
        self.a = a.allocate(plan, plan.rows)
        self.b = b.allocate(plan, plan.columns)
        self.ring = Ring(plan.stages)
        self.pair = Pair(plan, a.source.dtype) if plan.paired else None
        self.lead: Any = bw.mbarrier() if plan.lag else None
        """Its phase ends when the first consumer has started a tile's last products."""

    def operands(self, slot: Any) -> tuple[Any, Any]:
        """Wait until a stage is full, and return this consumer's rows of A, and B."""
        stage = self.ring.wait_until_full(slot)
        a, b = self.a_source.matrix(self.a[stage]), self.b_source.matrix(self.b[stage])
        return a.split(self.plan.consumers, axis=0)[self.role - 1], b.T

    def release(self, slot: Any) -> None:
        """Tell every producer in the cluster that this warp has read a stage."""
        lane = bw.warp.lane()
        if lane < self.plan.blocks:
            self.ring.release(slot, lane if self.plan.blocks > 1 else None)


class Pair:
    """The exchange between two blocks that each have half of K. Block `c` finishes the rows of consumer `c`."""

    def __init__(self, plan: Plan, dtype: Any) -> None:
        self.inbox = bw.shared((plan.slabs, plan.columns // 8, WARPS * 32, 4), tiles.sum_type(dtype))
        self.delivered = bw.mbarrier()

    def add(self, sums: Any, consumer: Any) -> bool:
        """Send a consumer's sums or add the other block's to them, and say whether it has the totals."""
        thread, is_ours = bw.thread_idx.x % (WARPS * 32), consumer == bw.cluster.rank()
        runs = self.inbox.shape[1]
        if is_ours:
            self.delivered.wait(0, scope="cluster")
            for slab, own in enumerate(sums):
                others = [it for run in bw.unroll(runs) for it in bw.load(self.inbox, (slab, run, thread, 0), 4)]
                own.values = tuple([mine + other for mine, other in zip(own.values, others, strict=True)])
        else:
            inbox = bw.cluster.map(self.inbox, consumer)
            for slab, own in enumerate(sums):
                for run in bw.unroll(runs):
                    bw.store(inbox, (slab, run, thread, 0), own.values[4 * run : 4 * run + 4])
            self.delivered.arrive(block=consumer, scope="cluster")
        return bool(is_ours)


def cluster_and_count(plan: Plan) -> tuple[Any, Any]:
    return np.uint32(bw.block_idx.x // plan.cluster_size), np.uint32(bw.grid_dim.x // plan.cluster_size)


def produce(stages: Stages, a: MappedMatrix, b: MappedMatrix, schedule: Schedule, plan: Plan) -> None:
    number, stride = cluster_and_count(plan)
    slot = np.uint32(0)
    while number < schedule.tasks:
        task = schedule.task(number, plan)
        batch, part = divmod(task.layer, schedule.splits)
        part = 2 * part + np.uint32(bw.cluster.rank()) if plan.paired else part
        bw.grid.wait_for_dependencies()  # All the above overlaps the end of the kernel before this one.
        for step in range(part * schedule.steps, (part + 1) * schedule.steps):
            stage = stages.ring.wait_until_empty(slot)
            full = stages.ring.full[stage]
            full.arrive(expect_bytes=stages.a[stage].nbytes + stages.b[stage].nbytes)
            a.load(stages.a[stage], batch, task.row, step * plan.depth, full)
            b.load(stages.b[stage], batch if task.group is None else task.group, task.column, step * plan.depth, full)
            slot += 1
        number += stride
    if plan.blocks > 1:  # The block must outlive the other blocks' last arrivals at its barriers.
        for later in bw.unroll(plan.stages):
            stages.ring.wait_until_empty(slot + later)


def consume(consumer: Any, stages: Stages, out: Writer, schedule: Schedule, plan: Plan, scales: Any) -> None:
    """Multiply and write this warpgroup's rows of each tile."""
    number, stride = cluster_and_count(plan)
    slot = done = np.uint32(0)

    def own_corner(number: Any) -> Corner:
        layer, row, column, group, bottom = schedule.task(number, plan)
        return Corner(layer, row + consumer * plan.slabs * SLAB, column, group, bottom)

    bw.grid.wait_for_dependencies()
    while number < schedule.tasks:
        scaling = None if scales is None else Scaling(scales[0], scales[1], own_corner(number))
        sums = SUMMATIONS[plan.summation](plan, stages.a.dtype, scaling)
        for step in range(0, schedule.steps, sums.stages_per_step):
            if plan.lag and consumer == 1 and step + plan.lag == schedule.steps:
                stages.lead.wait(done % 2)
            sums.add(stages, slot, step)
            out.trickle(step, schedule.steps)
            slot += sums.stages_per_step
        if plan.lag and consumer == 0 and bw.warp.lane() == 0:
            stages.lead.arrive()
        corner = own_corner(number)  # Its divisions hide behind the last products.
        totals = sums.finish(stages, slot)
        if stages.pair is None or stages.pair.add(totals, consumer):
            out.write(totals, corner)
        if plan.paired:
            break
        number, done = number + stride, done + 1
    out.close()


def hopper_gemm(
    a: MappedMatrix,
    b: MappedMatrix,
    output: Output,
    schedule: Schedule,
    plan: bw.Const[Plan],
    condition: Any = None,
    scales: Any = None,
    strips: Any = None,
) -> None:
    if condition is not None:
        bw.grid.wait_for_dependencies()
        if not condition.holds():
            return
    stages = Stages(a, b, plan)
    present = bw.mbarriers(plan.consumers)
    if bw.thread_idx.x == 0:
        tma.prefetch(a.source)
        tma.prefetch(b.source)
        if isinstance(output.target, bw.TensorMap):
            tma.prefetch(output.target)
        stages.ring.init(WARPS * plan.consumers * plan.blocks)
        for consumer in bw.unroll(plan.consumers):
            present[consumer].init(WARPS * 32)
        if stages.pair is not None:
            stages.pair.delivered.init(WARPS * 32)
        if plan.lag:
            stages.lead.init(WARPS)
        bw.fence_mbarrier_init()
    if plan.cluster_size > 1:
        bw.cluster.arrive("relaxed")
        bw.cluster.wait()
    else:
        bw.sync_threads()
    bw.grid.launch_dependents()

    if strips is not None:
        bw.grid.wait_for_dependencies()
        schedule = schedule.with_strips(strips)

    role = stages.role
    if role == 0:
        if plan.consumers > 1:
            warpgroup.release_registers(plan.producer_registers)
        if bw.warp.index() == 0 and bw.warp.elect():
            produce(stages, a, b, schedule, plan)
    else:
        if plan.consumers > 1:
            warpgroup.claim_registers(plan.consumer_registers)
        consume(role - 1, stages, Writer(output, plan, role - 1, present[role - 1]), schedule, plan, scales)
