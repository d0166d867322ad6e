"""What all the threads of a launch do together, and how one launch overlaps the next."""

from __future__ import annotations

from typing import Any

import numpy as np

from bytewarp.lowering.backends.cpu.records import BlockField, ThreadField
from bytewarp.lowering.intrinsic import Effect, Expansion, Needs, intrinsic
from bytewarp.lowering.intrinsics import emulation as cpu
from bytewarp.lowering.intrinsics.arguments import example
from bytewarp.lowering.intrinsics.collectives.barriers import sync_threads
from bytewarp.lowering.intrinsics.memory import atomic
from bytewarp.lowering.intrinsics.position import block_idx, grid_dim, thread_rank
from bytewarp.tracer import types
from bytewarp.tracer.context import Context
from bytewarp.tracer.values.abstract import Array

__all__ = ["sync", "wait_for_dependencies", "launch_dependents"]

_PHASE = 1 << 31


@intrinsic(
    name="grid_workspace",
    nvptx="{ .reg .b32 high, low; mov.u32 high, %envreg1; mov.u32 low, %envreg2; mov.b64 $0, {low, high}; }",
)
def _workspace(context: Context) -> Array:
    """Return the words that the driver gives a cooperative launch. The second is free for a barrier."""
    return Array.contiguous(context.emit(_workspace, [], [types.GENERIC])[0], (2,), np.dtype(np.uint32))


def _sync_on_gpu() -> None:
    sync_threads()
    if thread_rank() == 0:
        # The blocks' shares add up to the top bit, so the last arrival flips it and leaves the rest as it was.
        blocks = grid_dim.x * grid_dim.y * grid_dim.z
        share = _PHASE - (blocks - 1) if block_idx.x | block_idx.y | block_idx.z == 0 else 1
        before = atomic.add(_workspace(), 1, share, "release")
        while not (atomic.load(_workspace(), 1, "acquire") ^ before) & _PHASE:
            pass
    sync_threads()


def _sync_on_cpu() -> None:
    sync_threads()
    if thread_rank() == 0:
        first = cpu.view(cpu.record("block")[BlockField.FIRST], BlockField.WORDS, np.int64)
        thread = cpu.record("thread")
        first[BlockField.GRID_ARRIVALS] += 1
        thread[ThreadField.GRID_PHASE] += 1
        everyone = thread[ThreadField.GRID_PHASE] * grid_dim.x * grid_dim.y * grid_dim.z
        cpu.wait_until(lambda: first[BlockField.GRID_ARRIVALS] >= everyone)
    sync_threads()


@intrinsic(
    name="grid_sync",
    effects=Effect.ORDER,
    convergent=True,
    traits={"cooperative", "grid_barrier"},
    nvptx=Expansion(_sync_on_gpu),
    cpu=Expansion(_sync_on_cpu),
)
def sync(context: Context) -> None:
    """Wait for every thread of the launch, and see all that they wrote before.

    The first thread of each block must take part; others may have returned. The launch becomes cooperative, so all its
    blocks must fit the device at once.
    """
    context.emit(sync)


sync.example = _workspace.example = example(lambda _: sync())


def _nothing(*_: Any) -> None:
    """On the CPU, a launch starts when the one before it has ended."""


@intrinsic(
    name="grid_wait_for_dependencies",
    effects=Effect.ORDER,
    needs=Needs(90, 78),
    nvptx="griddepcontrol.wait;",
    cpu=_nothing,
)
def wait_for_dependencies(context: Context) -> None:
    """Wait until the kernel before this one in the stream has ended, and see all that it wrote.

    A `kernel(dependent=True)` may start early. Until this call, it must not touch memory that the earlier one uses.
    """
    context.emit(wait_for_dependencies)


wait_for_dependencies.example = example(lambda _: wait_for_dependencies())


@intrinsic(
    name="grid_launch_dependents",
    effects=Effect.ORDER,
    needs=Needs(90, 78),
    nvptx="griddepcontrol.launch_dependents;",
    cpu=_nothing,
)
def launch_dependents(context: Context) -> None:
    """Let the next kernel start, if it is `dependent`, once each block has called this or ended."""
    context.emit(launch_dependents)


launch_dependents.example = example(lambda _: launch_dependents())
