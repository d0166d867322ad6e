"""Warpgroups: four consecutive warps, which issue `wgmma` together and can trade registers with the others."""

from __future__ import annotations

from typing import Any

from bytewarp.lowering.intrinsic import Effect, Needs, intrinsic
from bytewarp.lowering.intrinsics.arguments import choice
from bytewarp.lowering.intrinsics.collectives import warp
from bytewarp.lowering.intrinsics.position import thread_rank
from bytewarp.lowering.intrinsics.tensor.arguments import NOTHING
from bytewarp.tracer.context import Context
from bytewarp.tracer.values.abstract import Abstract

__all__ = ["index", "thread", "release_registers", "claim_registers"]

THREADS = 128
_TRADES: Any = {
    "effects": Effect.ORDER,
    "convergent": True,
    "needs": Needs(ptx=80, only=(90, 100, 103, 110, 120, 121)),
    "traits": {"trades_registers"},
    "cpu": NOTHING,
}
_COUNTS = range(24, 257, 8)


def index() -> int:
    """Return the warpgroup's place in its block. All lanes must call it, so that the compiler knows they agree."""
    return warp.index() >> 2


def thread() -> int:
    """Return the thread's place in its warpgroup."""
    return thread_rank() % THREADS


@intrinsic(nvptx="setmaxnreg.dec.sync.aligned.u32 $count;", **_TRADES)
def release_registers(context: Context, count: Abstract) -> None:
    """Keep only `count` registers for each thread of the warpgroup, and leave the rest to the block (`setmaxnreg`).

    The kernel needs the options `block` or `max_threads`, and `min_blocks`, which fix the count at launch.
    """
    context.emit(release_registers, count=choice(context, count, "the count of registers", _COUNTS))


@intrinsic(nvptx="setmaxnreg.inc.sync.aligned.u32 $count;", **_TRADES)
def claim_registers(context: Context, count: Abstract) -> None:
    """Wait until other warpgroups have released enough registers for each thread of this one to have `count`."""
    context.emit(claim_registers, count=choice(context, count, "the count of registers", _COUNTS))
