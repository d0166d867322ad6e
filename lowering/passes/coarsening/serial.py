"""Turns a kernel's body into a loop over the lanes of a hardware thread."""

from __future__ import annotations

from bytewarp.lowering.operations import BEGIN_THREAD
from bytewarp.lowering.passes.coarsening.positions import Positions, position_along
from bytewarp.lowering.passes.code import Code
from bytewarp.lowering.passes.cursor import substitute
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Block, Constant, Edge, Value
from bytewarp.tracer.types import BOOL, I32


def write_serial_loop(code: Code, body: list[Block], positions: Positions) -> None:
    """Go on from `code` into a loop that runs the body, which is changed, for each lane that exists."""
    axis, number = positions.layout.axis, Value(I32)
    header, latch, done = Block([number]), Block(), Block()
    code.end(ops.JUMP, Edge(header, [Constant(I32, 0)]))

    code.block = header
    lane = positions.lane(code, number)
    remains = code.all([code.emit(ops.LESS, number, positions.lanes), positions.exists(code, lane)])
    code.leave_unless(remains, Edge(done), unroll=False)
    user_positions = {
        operation.result: positions.read(code, name, operation.result.type, lane)
        for block in body
        for operation in block.operations
        if (name := position_along(axis, operation))
    }
    place = [positions.read(code, name, I32, lane) for name in ("block_idx", "thread_idx")]
    code.end(ops.BRANCH, Edge(body[0]), Edge(latch), condition=code.emit(BEGIN_THREAD, *place, type=BOOL, axis=axis))

    for block in body:
        block.operations = [operation for operation in block.operations if not position_along(axis, operation)]
        for operation in block.operations:
            substitute(operation, user_positions)
        if block.terminator.opcode is ops.RETURN:
            block.terminator.opcode, block.terminator.edges = ops.JUMP, (Edge(latch),)

    code.block = latch
    code.end(ops.JUMP, Edge(header, [code.emit(ops.ADD, number, 1)]))
    code.block = done
    code.end(ops.RETURN)
