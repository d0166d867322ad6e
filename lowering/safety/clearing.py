"""Starts a safe kernel's arrays as zeros. LLVM may give an unwritten element one value in a check and another after."""

from __future__ import annotations

import collections
import math
from collections.abc import Collection, Hashable, Mapping
from typing import Any

import numpy as np

from bytewarp.lowering.intrinsic import Effect, Expansion, Intrinsic
from bytewarp.lowering.intrinsics.collectives.barriers import sync_threads
from bytewarp.lowering.intrinsics.emulation import view
from bytewarp.lowering.intrinsics.memory.spaces import dynamic_shared
from bytewarp.lowering.intrinsics.position import block_size, thread_rank
from bytewarp.lowering.safety.races import Contested
from bytewarp.lowering.safety.symbols import BlockShape, Subject
from bytewarp.lowering.safety.uniformity import Uniformity
from bytewarp.tracer.library.compile_time import unroll
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Block, Constant, Module, Operation, Value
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


def maybe_unwritten(
    subject: Subject, uniformity: Uniformity, shape: BlockShape, contested: Mapping[Operation, Contested]
) -> set[Hashable]:
    """Return the arrays that a race-free kernel may read before it has written them.

    Threads store to different places. So one store by them all, of as many bytes as the array has, fills it.
    """
    flow, threads, found = subject.flow, math.prod(extent or 0 for extent in shape), set()
    filled: dict[Hashable, list[Block]] = collections.defaultdict(list)
    for block in flow.blocks:
        for access, arrays in (contested[operation] for operation in block.operations if operation in contested):
            if access.operation.results:
                found |= {it for it in arrays if not any(flow.dominates(above, block) for above in filled[it])}
            elif not access.atomic and len(arrays) == 1 and block not in uniformity.parted:
                (array,) = arrays
                made = subject.origins.definitions.get(array) if isinstance(array, Value) else None
                if made is not None and made.attributes["size"] == threads * access.size:
                    filled[array].append(block)
    return found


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
