"""Arrays in shared, local and constant memory."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.lowering.backends.cpu.records import BlockField
from bytewarp.lowering.intrinsic import Intrinsic, intrinsic
from bytewarp.lowering.intrinsics.arguments import choice, example, is_none, weak_int, whole_number
from bytewarp.lowering.llvm.builder import Operand
from bytewarp.tracer import types
from bytewarp.tracer.context import Context
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Constant, Opcode, Operation
from bytewarp.tracer.semantics.slicing import is_countable
from bytewarp.tracer.types import I32, Type
from bytewarp.tracer.values.abstract import Abstract, Array, Layout, List, Scalar, Static, Tuple, natural_alignment

_ALIGNMENTS = tuple(1 << power for power in range(4, 11))
_LOCAL_LIMIT = 512 * 1024
_CONSTANT_LIMIT = 64 * 1024


def _element_dtype(context: Context, dtype: Abstract) -> np.dtype[Any]:
    """Take the dtype of a byte-swapped argument as its native one, in which the kernel holds that argument too."""
    if isinstance(dtype, Static) and isinstance(dtype.value, np.dtype) and not dtype.value.isnative:
        dtype = Static(dtype.value.newbyteorder("="))
    return context.dtype(dtype)


def _extents(context: Context, shape: Abstract) -> list[Abstract]:
    return context.unpack(shape) if isinstance(context.content(shape), Tuple | List) else [shape]


def zeroed(context: Context) -> dict[str, Any]:
    """Return the attributes that make an allocation start as zeros, if checks are on."""
    return {"zeroed": True} if context.options.boundscheck else {}


def _allocate(
    context: Context, opcode: Opcode, space: Type, shape: Abstract, dtype: Abstract, alignment: int, hint: str
) -> Array:
    what = f"the shape of a {space.space} array"
    extents = [whole_number(context, extent, what, hint=hint) for extent in _extents(context, shape)]
    element = _element_dtype(context, dtype)
    size = math.prod(extents) * element.itemsize
    if size > _LOCAL_LIMIT:
        raise CompileError(f"a {space.space} array cannot hold {size} bytes", "pass an array as an argument instead")
    (pointer,) = context.emit(opcode, [], [space], size=size, alignment=alignment, **zeroed(context))
    return Array.contiguous(pointer, extents, element)


@Primitive
def shared(context: Context, shape: Abstract, dtype: Abstract, alignment: Any = 16) -> Array:
    """Return an array that the threads of a block share. It starts as zeros, or with `boundscheck=False` as anything.

    The shape must be known at compile time. Each call names its own memory, which a loop reuses.
    """
    hint = "annotate the parameter that it comes from with bw.Const, or use bw.dynamic_shared"
    boundary = choice(context, alignment, "the alignment", _ALIGNMENTS)
    return _allocate(context, ops.SHARED, types.SHARED, shape, dtype, boundary, hint)


@Primitive
def local(context: Context, shape: Abstract, dtype: Abstract) -> Array:
    """Return an array of the thread's own. It starts as zeros, or with `boundscheck=False` as anything.

    The shape must be known at compile time. If every index is too, the array lives in registers.
    """
    hint = "annotate the parameter that it comes from with bw.Const"
    return _allocate(context, ops.LOCAL, types.LOCAL, shape, dtype, 16, hint)


def dynamic_bytes(emitter: Any, _: Operation) -> Operand:
    """Emit the GPU's count of the bytes of shared memory that the launch asked for."""
    (size,) = emitter.asm("mov.u32 $size, %dynamic_smem_size;", {"size": I32})
    asked: Operand = emitter.binary("sub", size, emitter.extra_shared_bytes)
    return asked


@intrinsic(
    bounds=(0, 1 << 18),
    traits={"scheduled"},
    nvptx=dynamic_bytes,
    cpu=lambda emitter, _: emitter.field("block", BlockField.DYNAMIC_BYTES, I32),
    example=example(lambda _: len(dynamic_shared(np.int32))),
)
def _dynamic_shared_bytes(context: Context) -> Abstract:
    """Return the bytes of shared memory that the launch asked for."""
    return weak_int(context, context.emit(_dynamic_shared_bytes, [], [I32])[0])


def _room(left: int, size: int, extents: tuple[int, ...]) -> int:
    return left - size if is_countable(extents) else -1


def _dynamic_shared(context: Context, dtype: Abstract, shape: Any = None, offset: Any = 0) -> Array:
    """Return the shared memory that the launch asked for, from `offset` bytes on. It may exceed 48 KB.

    Without a shape, the array is 1-D and takes all that is left. Every call views the same memory, which starts
    as that of `shared` does.
    """
    element = _element_dtype(context, dtype)
    alignment = natural_alignment(element)
    start = context.index(offset, "the offset")
    left = context.operate("sub", context.call(_dynamic_shared_bytes), weak_int(context, start))
    if is_none(shape):
        extents = [context.operate("floordiv", context.call(max, [left, 0]), element.itemsize)]
    else:
        extents = [weak_int(context, context.index(extent, "an extent")) for extent in _extents(context, shape)]
    strides: list[Abstract] = [Static(1)]
    for extent in reversed(extents):
        strides.insert(0, context.operate("mul", strides[0], extent))
    size = context.operate("mul", strides.pop(0), element.itemsize)

    room = context.call(_room, [left, size, tuple(extents)])
    least = context.call(min, [weak_int(context, start), room, *extents])
    message = "an array of {} bytes at offset {} does not fit the launch's {} bytes of dynamic shared memory"
    values = context.scalar(size), start, context.scalar(context.call(_dynamic_shared_bytes))
    if not (is_none(shape) and isinstance(start, Constant) and start.value == 0):
        context.check(context.truth(context.operate("ge", least, 0)), IndexError, message, *values, kind="index")
    aligned = context.truth(context.operate("eq", context.operate("and_", weak_int(context, start), alignment - 1), 0))
    message = f"the offset of a {element.name} array must be a multiple of {alignment}"
    if isinstance(aligned, Constant) and not aligned.value:
        raise CompileError(message)
    context.check(aligned, ValueError, message + ", not {}", start, kind="alignment")

    (base,) = context.emit(dynamic_shared, [], [types.SHARED], **zeroed(context))
    first = context.compute(ops.OFFSET, base, start, scale=1)
    return Array.of(first, extents, strides, Layout(element, element.itemsize, alignment))


def _dynamic_start(emitter: Any, _: Operation) -> Any:
    return emitter.dynamic_shared()


dynamic_shared: Intrinsic = Intrinsic(
    _dynamic_shared,
    traits={"scheduled"},
    nvptx=_dynamic_start,
    cpu=_dynamic_start,
    example=example(lambda _: dynamic_shared(np.uint32)[0]),
)


@Primitive
def constant(context: Context, values: Abstract) -> Array:
    """Return a global NumPy array as a read-only array in constant memory, which holds 64 KB.

    Constant memory is fastest when all lanes of a warp read the same element.
    """
    array = context.array(values, "what goes into constant memory")
    # The tracer has embedded the array in global memory, in a table that goes if nothing else uses it.
    tables = (it for it in reversed(context.block.operations) if it.opcode is ops.TABLE and it.result is array.pointer)
    if (table := next(tables, None)) is None:
        hint = "name a global NumPy array, or one of the kernel's closure, directly in the call"
        raise CompileError("the contents of constant memory must be known at compile time", hint)
    if (size := len(table.attributes["data"])) > _CONSTANT_LIMIT:
        raise CompileError(f"constant memory holds {_CONSTANT_LIMIT} bytes, and the array has {size}")
    return array.with_item(0, Scalar(context.emit(ops.TABLE, [], [types.CONSTANT], **table.attributes)[0]))
