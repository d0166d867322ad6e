"""Ends a block before its next product of tiles if some of its threads have failed a check.

A thread that fails ends at once, and a `wgmma` that only part of a warpgroup starts is undefined. So where a check that
only some may fail leads to one, the block first counts its threads.
"""

from __future__ import annotations

import math

from bytewarp.lowering.analysis.symbols import Subject
from bytewarp.lowering.analysis.uniformity import Uniformity
from bytewarp.lowering.backends.protocol import Program
from bytewarp.lowering.intrinsics.collectives.barriers import sync_count
from bytewarp.lowering.intrinsics.tensor import wgmma
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Block, Constant, Operation, Value
from bytewarp.tracer.types import BOOL, I32


def count_threads_before_products(program: Program) -> None:
    """It runs after the passes, so that a check which they remove costs no barrier."""
    module, subject = program.module, Subject(program.module)
    uniformity = Uniformity(subject, {module.kernel.parameters[position] for position in program.written})

    def may_end_some(block: Block, operation: Operation) -> bool:
        never_return = (edge.target not in uniformity.after for edge in operation.edges)
        if operation.opcode is ops.CHECK or operation.opcode is ops.BRANCH and any(never_return):
            return block in uniformity.parted or operation.operands[0] in uniformity.divergent
        return operation.opcode is ops.CALL

    fences: set[Operation] = set()
    waiting = [(block, False) for block in subject.flow.blocks]
    seen = set(waiting)
    while waiting:
        block, may_lack_threads = waiting.pop()
        for operation in block.operations:
            if may_lack_threads and operation.opcode is wgmma.fence and block not in uniformity.parted:
                fences.add(operation)
                may_lack_threads = False
            may_lack_threads = may_lack_threads or may_end_some(block, operation)
        onward = {(successor, may_lack_threads) for successor in block.successors} - seen
        seen |= onward
        waiting += onward
    threads = math.prod(program.options.block or ())
    for block in subject.flow.blocks:
        block.operations = [
            it for old in block.operations for it in (*(_roll_call(old, threads) if old in fences else ()), old)
        ]


def _roll_call(at: Operation, threads: int) -> list[Operation]:
    """The error is never shown, as the thread that is missing has left its own."""
    count, is_complete = Value(I32), Value(BOOL)
    error = {"message": "another thread of the block has failed", "exception": "RuntimeError", "kind": "assert"}
    return [
        Operation(sync_count, [Constant(I32, 0), Constant(BOOL, True)], [count], {}, at.location),
        Operation(ops.EQUAL, [count, Constant(I32, threads)], [is_complete], {}, at.location),
        Operation(ops.CHECK, [is_complete], [], error, at.location),
    ]
