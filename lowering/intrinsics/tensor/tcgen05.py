"""Blackwell's tensor cores, which keep their sums in a memory of their own. These assemble, but have not been run."""

from __future__ import annotations

from typing import Annotated, Any

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.lowering.intrinsic import Needs, intrinsic
from bytewarp.lowering.intrinsics.arguments import choice
from bytewarp.lowering.intrinsics.collectives import warp
from bytewarp.lowering.intrinsics.tensor import arguments, barriers, descriptors, formats
from bytewarp.lowering.intrinsics.tensor.arguments import SYNCHRONISES
from bytewarp.lowering.intrinsics.tensor.state import check_states
from bytewarp.tracer import types
from bytewarp.tracer.context import Context
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Constant, Operation, Value
from bytewarp.tracer.types import BOOL, F32, I32, SHARED, U32, Type
from bytewarp.tracer.values.abstract import Abstract, Scalar, Static, Struct, Tuple

__all__ = ["TensorMemory", "tensor_memory", "multiply", "commit", "fence_before_sync", "fence_after_sync"]

_BLACKWELL: Any = {"effects": SYNCHRONISES, "needs": Needs(ptx=86, only=(100, 103, 110)), "validate": check_states}
_ROWS = 128
_ROW_SHIFT = 16
"""An address in tensor memory has the row above the column."""
_COUNTS = (1, 2, 4, 8, 16, 32, 64, 128)
_KINDS = {"f16": "f16", "bf16": "f16", "tf32": "tf32", "fp8": "f8f6f4", "int8": "i8"}
_CODES = {"f16": 0, "bf16": 1, "tf32": 2, "e4m3": 0, "e5m2": 1, "u8": 0, "s8": 1}
_SUMS_CODES = {F32: 1, I32: 2}
_FIELDS = {"sums": 4, "a": 7, "b": 10, "a_transposed": 15, "b_transposed": 16, "eighth_n": 17, "sixteenth_m": 24}
"""Where each field of the instruction descriptor begins."""
# Every operation names the word of shared memory that holds the allocation's address, by which its state is tracked.
_FIND = "{ .reg .b32 address; ld.shared.b32 address, [$slot]; add.u32 address, address, $offset; "


def _memory(context: Context, memory: Abstract) -> tuple[Value, int, Type]:
    fields = arguments.fields_of(context, memory, TensorMemory, "the memory", "make one with tcgen05.tensor_memory")
    type = arguments.element_type(context.dtype(fields["dtype"]), "tensor memory")
    return arguments.ssa_of(fields["_slot"]), context.static(fields["shape"], "its shape")[1], type


def _column(context: Context, column: Abstract, count: int, columns: int) -> Value:
    if count > columns:
        raise CompileError(f"{count} columns do not fit a tensor memory of {columns}")
    return arguments.in_range(context, column, 0, columns - count, f"the first of {count} columns")


def _own_rows(context: Context, column: Value) -> Value:
    """Return the offset of a column in the quarter of the rows that this warp may reach."""
    quarter = arguments.calculate(context, ops.AND, context.index(context.call(warp.index), type=U32), 3)
    return context.compute(ops.ADD, arguments.calculate(context, ops.MULTIPLY, quarter, 32 << _ROW_SHIFT), column)


@intrinsic(
    name="tcgen05_allocate",
    convergent=True,
    nvptx="tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [$0], $columns;",
    **_BLACKWELL,
)
def allocate(context: Context, memory: Abstract) -> None:
    """Claim the columns. One whole warp does it, before a block's sync."""
    slot, columns, _ = _memory(context, memory)
    context.emit(allocate, [slot], columns=columns)


@intrinsic(
    name="tcgen05_free",
    convergent=True,
    nvptx="{ .reg .b32 address; ld.shared.b32 address, [$0]; "
    "tcgen05.dealloc.cta_group::1.sync.aligned.b32 address, $columns; }",
    **_BLACKWELL,
)
def free(context: Context, memory: Abstract) -> None:
    """Give the columns back. The warp that allocated them must, before the kernel ends."""
    slot, columns, _ = _memory(context, memory)
    context.emit(free, [slot], columns=columns)


@intrinsic(name="tcgen05_load", convergent=True, **_BLACKWELL)
def load(context: Context, memory: Abstract, column: Abstract, count: Abstract) -> Abstract:
    """Return `count` adjacent elements, a power of two, of row `warpgroup.thread()`. The whole warp calls it."""
    slot, columns, type = _memory(context, memory)
    number = choice(context, count, "count", _COUNTS)
    offset = _own_rows(context, _column(context, column, number, columns))
    return Tuple(map(Scalar, context.emit(load, [slot, offset], [type] * number)))


@load.nvptx
def _load(emitter: Any, operation: Operation, slot: Any, offset: Any) -> Any:
    text = f"tcgen05.ld.sync.aligned.32x32b.x{len(operation.results)}.b32 $values, [address]; "
    outputs = {"values": [result.type for result in operation.results]}
    return emitter.asm(_FIND + text + "tcgen05.wait::ld.sync.aligned; }", outputs, slot=slot, offset=offset)


@intrinsic(name="tcgen05_store", convergent=True, **_BLACKWELL)
def store(context: Context, memory: Abstract, column: Abstract, values: Abstract) -> None:
    """Write the elements that `load` would return."""
    slot, columns, type = _memory(context, memory)
    given = [context.scalar(value, type) for value in context.unpack(values)]
    choice(context, Static(len(given)), "the number of values", _COUNTS)
    context.emit(store, [slot, _own_rows(context, _column(context, column, len(given), columns)), *given])


@store.nvptx
def _store(emitter: Any, operation: Operation, slot: Any, offset: Any, *values: Any) -> None:
    text = f"tcgen05.st.sync.aligned.32x32b.x{len(values)}.b32 [address], $values; tcgen05.wait::st.sync.aligned; }}"
    emitter.asm(_FIND + text, slot=slot, offset=offset, values=values)


class TensorMemory:
    """128 rows of sums in the tensor cores' own memory. Using it before `allocate` or after `free` is an error."""

    shape: tuple[int, int]
    dtype: np.dtype[Any]

    allocate = allocate
    free = free
    load = load
    store = store


@Primitive
def tensor_memory(
    context: Context, columns: Abstract, dtype: Any = np.float32
) -> Annotated[Abstract, "tcgen05.TensorMemory"]:
    """Return an unallocated `TensorMemory` of float32 or int32, one for each block."""
    count, element = choice(context, columns, "the columns", (32, 64, 128, 256, 512)), context.dtype(dtype)
    if types.from_dtype(element) not in _SUMS_CODES:
        raise CompileError(f"tensor memory holds float32 or int32, not {element}")
    slot = Scalar(context.emit(ops.SHARED, [], [SHARED], size=4, alignment=4)[0])
    shape = Tuple([Static(_ROWS), Static(count)])
    return Struct.of(TensorMemory, {"_slot": slot, "shape": shape, "dtype": Static(element)})


def _multiply_needs(operation: Operation) -> Needs:
    return Needs(ptx=86, only=(100, 110) if operation.attributes["kind"] == "i8" else (100, 103, 110))


@intrinsic(name="tcgen05_multiply", effects=SYNCHRONISES, needs=_multiply_needs, validate=check_states)
def multiply(
    context: Context, memory: Abstract, a: Abstract, b: Abstract, *, accumulate: Any = True, column: Any = 0
) -> None:
    """Start to add `a @ b` to the N columns from `column`, or to overwrite them if `accumulate` is false.

    One thread calls it. `a` is a swizzled `Tile` of 128 x K, and `b` one of K x N, with N a multiple of 16.
    """
    slot, columns, type = _memory(context, memory)
    left = descriptors.describe(context, a, "a", 1, descriptors.BLACKWELL)
    right = descriptors.describe(context, b, "b", 0, descriptors.BLACKWELL)
    format = formats.common_format(left.type, right.type)
    if format.sums is not type:
        raise CompileError(f"products of {left.type.dtype} need a memory of {format.sums.dtype}, not {type.dtype}")
    if (left.extent, left.depth) != (_ROWS, right.depth) or right.extent not in range(16, 257, 16):
        raise CompileError(
            f"cannot multiply {left.extent} x {left.depth} by {right.depth} x {right.extent}",
            f"a is {_ROWS} x K and b is K x N, where N is a multiple of 16 up to 256",
        )
    codes = (_CODES[formats.FORMATS[side.type].name] for side in (left, right))
    values = (_SUMS_CODES[type], *codes, left.transposed, right.transposed, right.extent // 8, _ROWS // 16)
    instruction = Constant(U32, sum(value << shift for value, shift in zip(values, _FIELDS.values(), strict=True)))
    offset, keep = _column(context, column, right.extent, columns), context.truth(accumulate)
    for pair in zip(left.steps, right.steps, strict=True):
        context.emit(multiply, [slot, offset, *pair, instruction, keep], kind=_KINDS[format.family])
        keep = Constant(BOOL, True)


@multiply.nvptx
def _multiply(emitter: Any, operation: Operation, *operands: Any) -> None:
    text = f"tcgen05.mma.cta_group::1.kind::{operation.attributes['kind']} [address], $a, $b, $instruction, $keep; }}"
    emitter.asm(_FIND + text, **dict(zip(("slot", "offset", "a", "b", "instruction", "keep"), operands, strict=True)))


@intrinsic(
    name="tcgen05_commit",
    nvptx="tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [$0];",
    **_BLACKWELL,
)
def commit(context: Context, barrier: Abstract) -> None:
    """Arrive at an mbarrier once all the products that this thread has started are complete."""
    context.emit(commit, [barriers.barrier_pointer(context, barrier)])


@intrinsic(name="tcgen05_fence_before_sync", nvptx="tcgen05.fence::before_thread_sync;", **_BLACKWELL)
def fence_before_sync(context: Context) -> None:
    """Order this thread's earlier uses of tensor memory before its next barrier or arrival."""
    context.emit(fence_before_sync)


@intrinsic(name="tcgen05_fence_after_sync", nvptx="tcgen05.fence::after_thread_sync;", **_BLACKWELL)
def fence_after_sync(context: Context) -> None:
    """Order this thread's later uses of tensor memory after the barrier or wait that it has just passed."""
    context.emit(fence_after_sync)
