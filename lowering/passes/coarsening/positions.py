"""Which of the user's threads a hardware thread stands for.

A coarsened launch keeps its blocks' shape and has fewer of them along one axis. Each takes `factor` consecutive
blocks of the user's. A *rank* counts the threads along that axis through those blocks.
"""

from __future__ import annotations

from typing import NamedTuple

from bytewarp.lowering.passes.code import Code
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Constant, Opcode, Operation, Value
from bytewarp.tracer.types import I32, Type

_CHANGED = frozenset({"thread_idx", "block_idx", "grid_dim", "global_id", "global_size"})


class Layout(NamedTuple):
    """A hardware thread's lanes along an axis: `runs` runs of `width` neighbours."""

    axis: int
    width: int
    runs: int

    @property
    def factor(self) -> int:
        return self.width * self.runs


def position_along(axis: int, operation: Operation) -> str | None:
    """Return the name of the position that an operation reads, if coarsening this axis changes it."""
    name = operation.opcode.name
    return name if name in _CHANGED and operation.attributes["axis"] == axis else None


class Lane(NamedTuple):
    run: Value
    rank: Value


class Positions:
    """Computes the user's positions from the hardware's."""

    def __init__(self, code: Code, layout: Layout, user_blocks: Value) -> None:
        self.layout = layout
        self._thread, self._block_size, block, blocks = (
            code.emit(Opcode.registry[name], type=I32, axis=layout.axis)
            for name in ("thread_idx", "block_dim", "block_idx", "grid_dim")
        )
        self._user_blocks = code.convert(user_blocks, I32)
        self.is_coarsened = code.emit(ops.NOT_EQUAL, blocks, self._user_blocks)
        """Otherwise the launcher has kept the user's grid, and only lane 0 exists."""
        self.lanes = self._if_coarsened(code, layout.factor)
        self._width = self._if_coarsened(code, layout.width)
        self._first_block = code.emit(ops.MULTIPLY, block, self.lanes)
        taken = code.emit(ops.MINIMUM, code.emit(ops.SUBTRACT, self._user_blocks, self._first_block), self.lanes)
        self._ranks = code.emit(ops.MULTIPLY, taken, self._block_size)

    def _if_coarsened(self, code: Code, count: int) -> Value:
        return code.select(self.is_coarsened, Constant(I32, count), Constant(I32, 1))

    def lane(self, code: Code, number: Value) -> Lane:
        run, within = (code.emit(opcode, number, self.layout.width) for opcode in (ops.DIVIDE, ops.REMAINDER))
        slot = code.emit(ops.ADD, self._thread, code.emit(ops.MULTIPLY, run, self._block_size))
        return Lane(run, code.emit(ops.ADD, code.emit(ops.MULTIPLY, slot, self._width), within))

    def exists(self, code: Code, lane: Lane) -> Value:
        """Say whether the user's grid has this thread. If so, it has those of all earlier lanes."""
        return code.emit(ops.LESS, lane.rank, self._ranks)

    def read(self, code: Code, name: str, type: Type, lane: Lane) -> Value:
        """Return what the user's thread gets for the position of this name along the axis."""
        adjacent = self.layout.width > 1
        if name == "thread_idx":
            return code.emit(ops.REMAINDER, lane.rank, self._block_size) if adjacent else self._thread
        if name == "block_idx":
            later = code.emit(ops.DIVIDE, lane.rank, self._block_size) if adjacent else lane.run
            return code.emit(ops.ADD, self._first_block, later)
        if name == "grid_dim":
            return self._user_blocks
        blocks = self._user_blocks if name == "global_size" else self._first_block
        threads = code.emit(ops.MULTIPLY, code.convert(blocks, type), code.convert(self._block_size, type))
        return threads if name == "global_size" else code.emit(ops.ADD, threads, code.convert(lane.rank, type))
