"""`cp.async`: each thread copies a few bytes from global to shared memory without passing them through registers."""

from __future__ import annotations

from typing import Any

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.lowering.intrinsic import Expansion, Needs, intrinsic
from bytewarp.lowering.intrinsics import emulation as cpu
from bytewarp.lowering.intrinsics.arguments import choice, is_none
from bytewarp.lowering.intrinsics.tensor import arguments, barriers, tiles
from bytewarp.lowering.intrinsics.tensor.arguments import NOTHING, SYNCHRONISES, calculate
from bytewarp.lowering.intrinsics.tensor.state import check_states
from bytewarp.tracer.context import Context
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Constant, Operation, Value
from bytewarp.tracer.types import GLOBAL, I64, U32, U64
from bytewarp.tracer.values.abstract import Abstract, Array

__all__ = ["start", "commit", "wait", "arrive"]

_AMPERE = Needs(sm=80, ptx=74)


def _copy_on_cpu(destination: Any, source: Any, valid: Any, size: int) -> None:
    assert cpu.is_aligned(destination, size), "the destination of a copy must be aligned to its size"
    assert not valid or cpu.is_aligned(source, size), "the source of a copy must be aligned to its size"
    assert valid <= size, "a copy cannot read more bytes than it writes"
    into, out_of = cpu.view(destination, (size,), np.uint8), cpu.view(source, (size,), np.uint8)
    for index in range(size):
        into[index] = out_of[index] if index < valid else np.uint8(0)


def _partial_source(context: Context, array: Array, index: Abstract, count: Value, size: int) -> Value:
    """Return the address of `count` elements. When that is 0 the index may lie anywhere, as nothing is read."""
    positions = [context.index(item) for item in arguments.several(context, index)]
    if len(positions) != array.ndim or not positions:
        raise CompileError(f"the source has {array.ndim} axes, and is given {len(positions)} indices")
    nothing = calculate(context, ops.EQUAL, count, 0)

    def check(holds: Value, exception: type[Exception], message: str, *values: Value, kind: str) -> None:
        context.check(context.compute(ops.OR, nothing, holds), exception, message, *values, kind=kind)

    pointer, unit = array.pointer, array.layout.unit
    for axis, position in enumerate(positions):
        extent, stride = context.index(array.shape[axis]), context.index(array.strides[axis])
        end = calculate(context, ops.ADD, position, count if axis == array.ndim - 1 else 1)
        ends = (context.compute(ops.LESS_EQUAL, *pair) for pair in ((Constant(I64, 0), position), (end, extent)))
        message = f"index {{}} is out of bounds for axis {axis} with size {{}}"
        check(context.compute(ops.AND, *ends), IndexError, message, position, extent, kind="index")
        pointer = context.compute(ops.OFFSET, pointer, context.compute(ops.MULTIPLY, position, stride), scale=unit)
    if size > array.dtype.itemsize:
        dense = calculate(context, ops.EQUAL, stride, array.dtype.itemsize // unit)
        single = calculate(context, ops.EQUAL, count, 1)
        check(context.compute(ops.OR, dense, single), ValueError, "the source's last axis has gaps", kind="alignment")
    aligned = calculate(context, ops.EQUAL, calculate(context, ops.AND, context.cast(pointer, U64), size - 1), 0)
    check(aligned, ValueError, f"the source must be aligned to {size} bytes", kind="alignment")
    return pointer


@intrinsic(name="async_copy_start", effects=SYNCHRONISES, needs=_AMPERE, writes=(0,), cpu=Expansion(_copy_on_cpu))
def start(
    context: Context,
    destination: Abstract,
    destination_index: Abstract,
    source: Abstract,
    source_index: Abstract,
    count: Abstract,
    valid: Any = None,
) -> None:
    """Start to copy `count` elements, which take 4, 8 or 16 aligned bytes, from a global array to shared memory.

    The destination is a `Tile` or a shared array. With `valid`, only that many elements are read, or none if it is
    negative, and zeros take the place of the rest.
    """
    type, array = tiles.shared_type(context, destination, "the destination"), context.array(source, "the source")
    if array.pointer.type is not GLOBAL:
        raise CompileError(f"the source must be in global memory, not in {array.pointer.type.space} memory")
    if array.dtype != type.dtype:
        raise CompileError(f"a copy cannot convert {array.dtype} to {type.dtype}")
    counts = [size // type.size for size in (4, 8, 16) if size >= type.size]
    number = choice(context, count, f"the count of {type.dtype} elements", counts)
    size = number * type.size
    into, _ = tiles.shared_run(context, destination, destination_index, size, "the destination", write=True)
    if is_none(valid):
        out_of = context.address(array, source_index, number)
        tiles.require_aligned(context, out_of, size, "the source")
        read: Value = Constant(U32, size)
    else:
        kept = calculate(context, ops.MINIMUM, calculate(context, ops.MAXIMUM, context.index(valid), 0), number)
        out_of = _partial_source(context, array, source_index, kept, size)
        read = calculate(context, ops.MULTIPLY, context.cast(kept, U32), type.size)
    context.emit(start, [into, out_of, read], size=size)


@start.nvptx
def _start(emitter: Any, operation: Operation, destination: Any, source: Any, valid: Any) -> None:
    size = operation.attributes["size"]
    # Only 16-byte copies may bypass L1.
    text = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global.L2::128B [$into], [$source], {size}"
    emitter.asm(text + (";" if valid.name == str(size) else ", $valid;"), into=destination, source=source, valid=valid)


@intrinsic(name="async_copy_commit", effects=SYNCHRONISES, needs=_AMPERE, nvptx="cp.async.commit_group;", cpu=NOTHING)
def commit(context: Context) -> None:
    """Make a group of the copies that this thread has started since the last one."""
    context.emit(commit)


@intrinsic(
    name="async_copy_wait", effects=SYNCHRONISES, needs=_AMPERE, nvptx="cp.async.wait_group $pending;", cpu=NOTHING
)
def wait(context: Context, pending: Any = 0) -> None:
    """Wait for all of this thread's groups but the latest `pending`. Other threads see the data after a barrier."""
    context.emit(wait, pending=choice(context, pending, "pending", range(64)))


def _arrive_on_cpu(pointer: Any) -> None:
    barriers.account(pointer, 1, 0)


@intrinsic(
    name="async_copy_arrive",
    effects=SYNCHRONISES,
    needs=_AMPERE,
    nvptx="cp.async.mbarrier.arrive.noinc.shared.b64 [$0];",
    validate=check_states,
    cpu=Expansion(_arrive_on_cpu),
)
def arrive(context: Context, barrier: Abstract) -> None:
    """Arrive at an mbarrier once all the copies that this thread has started are complete."""
    context.emit(arrive, [barriers.barrier_pointer(context, barrier)])
