"""Each thread's stack of the values that loops overwrite and the reverse sweep needs."""

from __future__ import annotations

import functools

from bytewarp.lowering.gradients.code import Code, Variable, device_operation
from bytewarp.lowering.gradients.totals import RELAXED
from bytewarp.lowering.intrinsics.memory import atomic
from bytewarp.lowering.intrinsics.position import global_id, global_size
from bytewarp.lowering.requests import request_scratch
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Block, Constant, Module, Value, zero
from bytewarp.tracer.types import I64, LOCAL, Type

LOCAL_SLOTS = 128
"""A tape of up to this many slots lies in local memory, which only resident threads occupy."""
DEMAND = "tape demand"
"""The name of the scratch memory with one int64: 0, or the slots that a thread needed and did not have."""
_SLOT_BYTES = 8
_ONE = Constant(I64, 1)


def _place_in_launch() -> tuple[int, int]:
    rank = (global_id(2) * global_size(1) + global_id(1)) * global_size(0) + global_id(0)
    return rank, global_size(0) * global_size(1) * global_size(2)


_PLACE_IN_LAUNCH = device_operation(_place_in_launch)


class Tapes:
    """What the tapes of one kernel share."""

    def __init__(self, module: Module, slots: int) -> None:
        self.module, self.slots, self.count = module, slots, 0

    @functools.cached_property
    def demand(self) -> Value:
        return request_scratch(self.module, I64.size, zeroed=True, name=DEMAND)


class Tape:
    """A full tape goes on counting, so that one failed launch tells how large it must be."""

    def __init__(self, tapes: Tapes, start: Code) -> None:
        self._top, self._tapes, slots = Variable(I64), tapes, tapes.slots
        self._stride: Value = _ONE
        tapes.count += 1
        if slots <= LOCAL_SLOTS:
            self._base = start.emit(ops.LOCAL, type=LOCAL, size=slots * _SLOT_BYTES, alignment=_SLOT_BYTES)
        else:  # The threads' slots are interleaved, so that a warp's accesses are contiguous.
            rank, self._stride = start.append(_PLACE_IN_LAUNCH, [], [I64, I64])
            memory = request_scratch(tapes.module, slots * _SLOT_BYTES, "threads")
            self._base = start.emit(ops.OFFSET, memory, rank, scale=_SLOT_BYTES)

    def push(self, code: Code, value: Value) -> None:
        top, last = code.get(self._top), Constant(I64, self._tapes.slots - 1)
        code.store(self._slot(code, code.emit(ops.MINIMUM, top, last)), value)
        code.set(self._top, code.emit(ops.ADD, top, _ONE))

    def pop(self, code: Code, type: Type, **attributes: bool) -> Value:
        code.set(self._top, top := code.emit(ops.SUBTRACT, code.get(self._top), _ONE))
        return code.load(self._slot(code, top), type, **attributes)

    def has_room(self, code: Code) -> Value:
        """Say whether nothing has been lost."""
        return code.emit(ops.LESS_EQUAL, code.get(self._top), Constant(I64, self._tapes.slots))

    def give_up(self, code: Code, result_types: list[Type]) -> Block:
        """Return a block in which a thread reports how many slots it needed, and returns."""
        full = Code(Block(), code.location)
        full.emit(atomic.max, self._tapes.demand, full.get(self._top), type=I64, **RELAXED)
        full.append(ops.RETURN, [*map(zero, result_types)])
        return full.block

    def _slot(self, code: Code, index: Value) -> Value:
        return code.emit(ops.OFFSET, self._base, code.emit(ops.MULTIPLY, index, self._stride), scale=_SLOT_BYTES)
