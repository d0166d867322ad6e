"""Each thread's stack of the values that loops overwrite and the reverse sweep needs."""

from __future__ import annotations

from bytewarp.lowering.gradients.code import Code, Variable, device_operation
from bytewarp.lowering.gradients.shadows import RELAXED
from bytewarp.lowering.intrinsics.memory import atomic
from bytewarp.lowering.intrinsics.position import global_id, global_size
from bytewarp.lowering.requests import request_scratch
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Block, Constant, Module, Value
from bytewarp.tracer.types import I64, LOCAL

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


class Tape:
    """A full tape goes on counting, so that one failed launch tells how large it must be."""

    def __init__(self, module: Module, start: Code, slots: int) -> None:
        self._top, self._slots = Variable(I64), slots
        self._demand = request_scratch(module, I64.size, zeroed=True, name=DEMAND)
        self._stride: Value = _ONE
        if slots <= LOCAL_SLOTS:
            self._base = start.emit(ops.LOCAL, type=LOCAL, size=slots * _SLOT_BYTES, alignment=_SLOT_BYTES)
        else:  # The threads' slots are interleaved, so that a warp's accesses are contiguous.
            rank, self._stride = start.append(_PLACE_IN_LAUNCH, [], [I64, I64])
            memory = request_scratch(module, slots * _SLOT_BYTES, "threads")
            self._base = start.emit(ops.OFFSET, memory, rank, scale=_SLOT_BYTES)

    def push(self, code: Code, variable: Variable) -> None:
        top = code.get(self._top)
        code.store(self._slot(code, code.emit(ops.MINIMUM, top, Constant(I64, self._slots - 1))), code.get(variable))
        code.set(self._top, code.emit(ops.ADD, top, _ONE))

    def pop(self, code: Code, variable: Variable) -> None:
        code.set(self._top, top := code.emit(ops.SUBTRACT, code.get(self._top), _ONE))
        code.set(variable, code.load(self._slot(code, top), variable.type))

    def enter_unless_full(self, code: Code, reverse: Block) -> None:
        """End the forward sweep. A thread whose tape has overflowed reports that, and returns."""
        top, full = code.get(self._top), Code(Block(), code.location)
        code.branch(code.emit(ops.LESS_EQUAL, top, Constant(I64, self._slots)), reverse, full.block)
        full.emit(atomic.max, self._demand, top, type=I64, **RELAXED)
        full.append(ops.RETURN, [])

    def _slot(self, code: Code, index: Value) -> Value:
        return code.emit(ops.OFFSET, self._base, code.emit(ops.MULTIPLY, index, self._stride), scale=_SLOT_BYTES)
