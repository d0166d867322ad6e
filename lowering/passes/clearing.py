"""Makes shared and local arrays start as zeros, where the kernel may read them before it writes them.

With checks on, the tracer gives each allocation of the user's the attribute `zeroed`. On the CPU, the scheduler zeroes
all of a block's shared memory, which costs next to nothing there.
"""

from __future__ import annotations

import functools
import math
from typing import Any

from bytewarp.lowering.analysis.accesses import Origins
from bytewarp.lowering.analysis.initialised import Allocation, Initialisation
from bytewarp.lowering.backends.protocol import Program
from bytewarp.lowering.intrinsic import Effect, Intrinsic
from bytewarp.lowering.intrinsics.memory.spaces import dynamic_bytes, dynamic_shared
from bytewarp.lowering.llvm.builder import TRUE, Operand, i32
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Constant, Function, Operation
from bytewarp.tracer.types import U32

_VECTOR_BYTES = 16
_MAX_UNROLLED_BYTES = 1024
"""A local array stays in registers only if every index is a constant."""
_ASYNC_PROXY = ("tma_", "wgmma_", "tcgen05_")
"""The intrinsics that reach shared memory by a path that a barrier alone does not order."""


def clear_arrays(program: Program) -> None:
    """Zero local arrays where they are made, and shared ones at the start of the kernel."""
    module, origins = program.module, Origins(program.module)
    marked = {
        function: [it for it in function.operations() if it.attributes.get("zeroed")]
        for function in module.functions.values()
    }
    shared = [it for allocations in marked.values() for it in allocations if it.opcode is not ops.LOCAL]
    if shared and program.options.trace.target != "cpu":
        _clear_shared(program, origins, shared, set(marked[module.kernel]))
    for function, allocations in marked.items():
        if local := [it for it in allocations if it.opcode is ops.LOCAL]:
            _clear_local(function, origins, local)


def _pad(allocation: Operation) -> int:
    size: int = allocation.attributes["size"] + -allocation.attributes["size"] % _VECTOR_BYTES
    allocation.attributes = allocation.attributes | {"size": size}
    return size


def _clear_local(function: Function, origins: Origins, allocations: list[Operation]) -> None:
    arrays = {it.result: Allocation(it, it.attributes["size"]) for it in allocations}
    unwritten = {array.name for array in Initialisation(function, origins, arrays).unwritten}
    for block in function.blocks:
        operations, block.operations = block.operations, []
        for operation in operations:
            block.operations.append(operation)
            if operation in unwritten and (size := _pad(operation)):
                if size <= _MAX_UNROLLED_BYTES:
                    zeros = [Constant(U32, 0)] * (size // U32.size)
                    clear = Operation(ops.STORE, [operation.result, *zeros], [], {"alignment": U32.size})
                else:
                    clear = Operation(_CLEAR_LOCAL, [operation.result], [], {"size": size})
                clear.location = operation.location
                block.operations.append(clear)


def _clear_shared(program: Program, origins: Origins, allocations: list[Operation], inlined: set[Operation]) -> None:
    """Give each allocation that needs it the attribute `clear`, and start the kernel with what acts on that."""
    from bytewarp.lowering.analysis.symbols import Subject  # Slow to import.
    from bytewarp.lowering.analysis.uniformity import Uniformity, is_block_barrier

    module = program.module
    dynamic = Allocation(dynamic_shared, program.architecture.shared_limit)
    arrays = {
        it.result: dynamic if it.opcode is dynamic_shared else Allocation(it, it.attributes["size"])
        for it in allocations
    }
    written = {module.kernel.parameters[position] for position in program.written}
    parted = Uniformity(Subject(module), written).parted
    found = Initialisation(
        module.kernel,
        origins,
        arrays,
        program.options.block,
        lambda block, operation: is_block_barrier(operation) and block not in parted,
    )
    unwritten = found.unwritten | {arrays[it.result] for it in allocations if it not in inlined}
    start = module.kernel.blocks[0].operations
    for when, chosen in (("always", unwritten), ("unless_block", found.relies_on_block - unwritten)):
        for allocation in (it for it in allocations if arrays[it.result] in chosen):
            allocation.attributes = allocation.attributes | {"clear": when}
            if allocation.opcode is ops.SHARED:
                _pad(allocation)
        if chosen:
            attributes = {"clear": when, "block": tuple(found.block.items()) if when == "unless_block" else ()}
            start.insert(0, Operation(_CLEAR_SHARED, [], [], attributes, start[0].location))


def _fill(emitter: Any, pointer: Operand, first: Operand, stop: Operand, step: Operand, width: int) -> None:
    """Store `width` zero bytes at each offset in `range(first, stop, step)`."""
    header, body, after = emitter.label("i32"), emitter.label(), emitter.label()
    emitter.jump(header, first)
    (offset,) = emitter.start(header)
    emitter.branch(emitter.compare("slt", offset, stop), body, after)
    emitter.start(body)
    zeros = Operand("i8" if width == 1 else f"<{width // 4} x i32>", "zeroinitializer")
    emitter.store(zeros, emitter.offset(pointer, offset), width)
    # To unroll the loop, LLVM would divide by the block's size, which takes longer than the usual single iteration.
    hint = emitter.node('!{!"llvm.loop.unroll.disable"}')
    loop = emitter.node(f"distinct !{{!{len(emitter.metadata)}, {hint}}}")
    emitter.jump(header, emitter.binary("add nsw", offset, step), loop=loop)
    emitter.start(after)


def _emit_clear_local(emitter: Any, operation: Operation, pointer: Operand) -> None:
    _fill(emitter, pointer, i32(0), i32(operation.attributes["size"]), i32(_VECTOR_BYTES), _VECTOR_BYTES)


def _emit_clear_shared(emitter: Any, operation: Operation) -> None:
    """Have the block zero the allocations with the same `clear`, unless it has the extents in `block`."""
    program = emitter.program
    operations = [it for function in program.module.functions.values() for it in function.operations()]
    chosen = [
        it for it in operations if it is not operation and it.attributes.get("clear") == operation.attributes["clear"]
    ]
    extents = [i32(it) for it in program.options.block or ()] or [
        emitter.special_register(f"ntid.{it}") for it in "xyz"
    ]
    differs = [emitter.compare("ne", extents[axis], extent) for axis, extent in operation.attributes["block"]]
    with emitter.when(functools.reduce(functools.partial(emitter.binary, "or"), differs) if differs else TRUE):
        rank, threads = i32(0), i32(1)
        for axis, extent in zip("xyz", extents, strict=True):
            rank = emitter.binary("add", rank, emitter.binary("mul", emitter.special_register(f"tid.{axis}"), threads))
            threads = emitter.binary("mul", threads, extent)
        first, step = (emitter.binary("mul", it, _VECTOR_BYTES) for it in (rank, threads))
        for allocation in (it for it in chosen if it.opcode is ops.SHARED):
            _fill(emitter, emitter.shared(allocation), first, i32(allocation.attributes["size"]), step, _VECTOR_BYTES)
        if any(it.opcode is dynamic_shared for it in chosen):
            pointer, size = emitter.dynamic_shared(), dynamic_bytes(emitter, operation)
            whole = emitter.binary("and", size, -_VECTOR_BYTES)
            _fill(emitter, pointer, first, whole, step, _VECTOR_BYTES)
            _fill(emitter, pointer, emitter.binary("add", whole, rank), size, threads, 1)
        if any(it.opcode.name.startswith(_ASYNC_PROXY) for it in operations):
            emitter.asm("fence.proxy.async.shared::cta;")
        in_cluster = math.prod(program.options.cluster or ()) > 1  # Its other blocks may write here.
        emitter.asm("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" if in_cluster else "bar.sync 0;")


_CLEAR_LOCAL = Intrinsic(
    _emit_clear_local,
    name="clear_local",
    effects=Effect.WRITE,
    traits={"private"},
    nvptx=_emit_clear_local,
    cpu=_emit_clear_local,
)
_CLEAR_SHARED = Intrinsic(
    _emit_clear_shared,
    name="clear_shared",
    effects=Effect.WRITE | Effect.ORDER,
    convergent=True,
    nvptx=_emit_clear_shared,
)
