"""The mbarriers through which a producer and its consumers share a ring of buffers."""

from __future__ import annotations

from typing import Any

from bytewarp.lowering.intrinsics.tensor.barriers import mbarriers
from bytewarp.tracer.library.compile_time import unroll


class Ring:
    """The barriers of `stages` buffers that are used in turn. A *slot* counts the uses since the block began.

    Each stage has a `full` barrier, which the producer completes, and an `empty` one, at which the consumers arrive.
    """

    def __init__(self, stages: int) -> None:
        self.stages = stages
        self.full: Any = mbarriers(stages)
        self.empty: Any = mbarriers(stages)

    def init(self, releases: int) -> None:
        """Let so many releases empty a stage. One thread calls it and `fence_mbarrier_init`, before a block's sync."""
        for stage in unroll(self.stages):
            self.full[stage].init(1)
            self.empty[stage].init(releases)

    def wait_until_empty(self, slot: Any) -> Any:
        """Wait until the producer may fill a slot, and return its stage."""
        lap, stage = divmod(slot, self.stages)
        self.empty[stage].wait((lap + 1) % 2)  # A new barrier has completed phase -1, so the first lap does not wait.
        return stage

    def wait_until_full(self, slot: Any) -> Any:
        """Wait until a consumer may read a slot, and return its stage."""
        lap, stage = divmod(slot, self.stages)
        self.full[stage].wait(lap % 2)
        return stage

    def release(self, slot: Any, block: Any = None) -> None:
        """Count one release of a slot, here or in the block of this rank in the cluster."""
        self.empty[slot % self.stages].arrive(block=block)
