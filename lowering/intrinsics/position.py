"""Where a thread is in its block and its grid."""

from __future__ import annotations

from typing import Any

from bytewarp.lowering.backends.cpu.records import BlockField, ThreadField
from bytewarp.lowering.intrinsic import Intrinsic
from bytewarp.lowering.intrinsics.arguments import Int, choice, example, weak_int
from bytewarp.lowering.llvm.builder import Operand
from bytewarp.tracer.context import Context
from bytewarp.tracer.mir.ir import Operation
from bytewarp.tracer.types import I32, I64
from bytewarp.tracer.values.abstract import Abstract

_BLOCK_LIMITS = (1024, 1024, 64)
_GRID_LIMITS = (2**31 - 1, 65535, 65535)
_REGISTERS = {
    "thread_idx": ("tid", "thread", ThreadField.X),
    "block_idx": ("ctaid", "block", BlockField.X),
    "block_dim": ("ntid", "block", BlockField.SIZE_X),
    "grid_dim": ("nctaid", "block", BlockField.GRID_X),
}
"""The GPU's register, and the CPU's record and field."""


def _read(emitter: Any, name: str, axis: int) -> Operand:
    register, record, field = _REGISTERS[name]
    if emitter.dialect == "cpu":
        value: Operand = emitter.field(record, field + axis, I32)
    else:
        value = emitter.special_register(f"{register}.{'xyz'[axis]}")
    return value


def _axis(context: Context, axis: Abstract) -> int:
    number: int = choice(context, axis, "the axis", (0, 1, 2))
    return number


def _coordinates(name: str, least: int, limits: tuple[int, int, int], doc: str) -> Any:
    """Return an object whose `x`, `y` and `z` read a register."""

    def rule(context: Context, axis: Abstract) -> Int:
        return weak_int(context, context.emit(register, [], [I32], axis=_axis(context, axis))[0])

    def lower(emitter: Any, operation: Operation) -> Operand:
        return _read(emitter, name, operation.attributes["axis"])

    rule.__name__, rule.__doc__ = name, doc
    register: Intrinsic = Intrinsic(
        rule,
        name=name,
        bounds=lambda operation: (least, limits[operation.attributes["axis"]] - 1 + least),
        nvptx=lower,
        cpu=lower,
        example=example(lambda _: register(0) + register(1) + register(2)),
    )

    class Coordinates:
        __doc__ = doc
        __slots__ = ()
        __kernel_description__ = f"{name} (whose numbers are .x, .y and .z)"
        x = property(lambda _: register(0))
        y = property(lambda _: register(1))
        z = property(lambda _: register(2))

        def __repr__(self) -> str:
            return name

    return Coordinates()


thread_idx = _coordinates("thread_idx", 0, _BLOCK_LIMITS, "The thread's place in its block: `.x`, `.y` and `.z`.")
block_idx = _coordinates("block_idx", 0, _GRID_LIMITS, "The block's place in the grid: `.x`, `.y` and `.z`.")
block_dim = _coordinates("block_dim", 1, _BLOCK_LIMITS, "The threads along each axis of a block: `.x`, `.y` and `.z`.")
grid_dim = _coordinates("grid_dim", 1, _GRID_LIMITS, "The blocks along each axis of the grid: `.x`, `.y` and `.z`.")


def _global(name: str, blocks: str, threads: str | None, doc: str) -> Intrinsic:
    """Declare `blocks * block_dim + threads`, in 32 bits where the launch allows."""

    def rule(context: Context, axis: Any = 0) -> Int:
        type = I32 if context.options.small_grid else I64
        return weak_int(context, context.emit(declared, [], [type], axis=_axis(context, axis))[0])

    def lower(emitter: Any, operation: Operation) -> Operand:
        def read(register: str) -> Operand:
            value = _read(emitter, register, operation.attributes["axis"])
            wide: Operand = emitter.cast("zext", value, operation.result.type)
            return wide

        result: Operand = emitter.binary("mul nuw nsw", read(blocks), read("block_dim"))
        if threads:
            result = emitter.binary("add nuw nsw", result, read(threads))
        return result

    def bounds(operation: Operation) -> tuple[int, int]:
        axis = operation.attributes["axis"]
        most = min(_GRID_LIMITS[axis] * _BLOCK_LIMITS[axis], operation.result.type.maximum)
        return (0, most - 1) if threads else (1, most)

    rule.__doc__, rule.__name__ = doc, name
    declared: Intrinsic = Intrinsic(rule, bounds=bounds, nvptx=lower, cpu=lower, example=example(lambda _: declared(1)))
    return declared


global_id = _global("global_id", "block_idx", "thread_idx", "Return the thread's place along an axis of the launch.")
global_size = _global("global_size", "grid_dim", None, "Return the number of threads along an axis of the launch.")


def thread_rank() -> int:
    """Return the thread's place in its block, counted along x first."""
    rank: int = (thread_idx.z * block_dim.y + thread_idx.y) * block_dim.x + thread_idx.x
    return rank & 1023


def block_size() -> int:
    """Return the number of threads in a block."""
    size: int = block_dim.x * block_dim.y * block_dim.z
    return min(size, 1024)
