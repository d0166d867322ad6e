"""Follows one launch, and hands each event to the part that knows its rules."""

from __future__ import annotations

from collections.abc import Callable

from bytewarp.lowering.backends.cpu import records
from bytewarp.lowering.sanitizer.barriers import Barriers
from bytewarp.lowering.sanitizer.clocks import BlockState, ThreadState
from bytewarp.lowering.sanitizer.copies import Copies
from bytewarp.lowering.sanitizer.events import Event
from bytewarp.lowering.sanitizer.mbarriers import MBarriers
from bytewarp.lowering.sanitizer.memory import Memory, Space
from bytewarp.lowering.sanitizer.products import Products


class Monitor:
    """`handlers[event](site, thread, first, second)` raises `Fault`. It is the method `on_<event>` of one part."""

    def __init__(self, has_failed: Callable[[], bool], may_read_zeros: bool) -> None:
        self._may_read_zeros = may_read_zeros
        self._has_failed = has_failed
        self.threads: dict[int, ThreadState] = {}
        self._global = Space(is_shared=False)
        self._begin_unit(range(0))

    def _begin_unit(self, shared: range) -> None:
        """Forget the blocks that have ended, whose memory the next ones reuse."""
        self._blocks: dict[int, BlockState] = {}
        self.memory = memory = Memory(self._global, shared, lambda: self._may_read_zeros or self._has_failed())
        self._mbarriers = mbarriers = MBarriers()
        parts = memory, mbarriers, Barriers(mbarriers), Copies(memory, mbarriers), Products(memory)
        self.handlers: dict[int, Callable[[int, ThreadState, int, int], None]] = {
            event: getattr(part, name) for event, name in _HANDLER_NAMES for part in parts if hasattr(part, name)
        }

    def end_unit(self) -> None:
        """Raise the faults that show only when the blocks that run together have ended."""
        if self.memory.unwritten is not None:
            raise self.memory.unwritten
        if not self._has_failed():
            self.memory.check_end()
            self._mbarriers.check_end()

    def start(self, thread: int, address: int) -> None:
        block = self._blocks.get(address)
        if block is None or block.position != block.current_position():
            block = BlockState(address)
            # The shared memory of all the resident blocks lies just below the first one's record.
            if address == block.record[records.BlockField.FIRST]:
                self.end_unit()
                self._begin_unit(range(block.record[records.BlockField.SHARED], address))
            self._blocks[address] = block
        self.threads[thread] = ThreadState(thread, block)


_HANDLER_NAMES = [(event.value, f"on_{event.name.lower()}") for event in Event]
