"""Starts a safe kernel's arrays as zeros. LLVM may give an unwritten element one value in a check and another after."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from typing import Any

import numpy as np

from bytewarp.lowering.intrinsic import Effect, Expansion, Intrinsic
from bytewarp.lowering.intrinsics.emulation import view
from bytewarp.lowering.intrinsics.memory import dynamic_shared
from bytewarp.lowering.intrinsics.position import block_size, thread_rank
from bytewarp.lowering.intrinsics.together.barriers import sync_threads
from bytewarp.tracer.library.compile_time import unroll
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Constant, Module, Operation
from bytewarp.tracer.types import I32

_WORD = 4
_MOST_UNROLLED = 256
"""A local array stays in registers only if every index is a constant."""


def _clear(*pointers: Any, words: int = 0, together: bool = True) -> None:
    for pointer in pointers:
        array = view(pointer, words, np.uint32)
        if together:
            for index in range(thread_rank(), words, block_size()):
                array[index] = 0
        else:
            for index in unroll(words) if words <= _MOST_UNROLLED else range(words):
                array[index] = 0
    if not pointers:
        whole, bytes = dynamic_shared(np.uint32), dynamic_shared(np.uint8)
        for index in range(thread_rank(), len(whole), block_size()):
            whole[index] = 0
        for index in range(_WORD * len(whole) + thread_rank(), len(bytes), block_size()):
            bytes[index] = 0


_CLEAR = Intrinsic(_clear, name="clear", effects=Effect.WRITE, nvptx=Expansion(_clear), cpu=Expansion(_clear))


def clear_arrays(module: Module, shared: Collection[Hashable]) -> None:
    """Clear every local array where it is made, and these shared ones at the start of the kernel."""
    first: list[Operation] = []
    for function in module.functions.values():
        for block in function.blocks:
            operations, block.operations = block.operations, []
            for operation in operations:
                is_shared = operation.opcode is ops.SHARED and operation.result in shared
                output = first if is_shared else block.operations
                output.append(operation)
                if is_shared or operation.opcode is ops.LOCAL:
                    words = -(-operation.attributes["size"] // _WORD)
                    operation.attributes = operation.attributes | {"size": words * _WORD}
                    attributes = {"words": words, "together": is_shared}
                    output.append(Operation(_CLEAR, [operation.result], [], attributes, operation.location))
    start = module.kernel.blocks[0].operations
    if "dynamic_shared" in shared:
        first.append(Operation(_CLEAR, [], location=start[0].location))
    if first:
        start[:0] = [*first, Operation(sync_threads, [Constant(I32, 0)], location=first[-1].location)]
