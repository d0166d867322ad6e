"""Turns a kernel that waits into a function that runs one thread from one suspension point to the next.

A value that must outlive a suspension is stored in the thread's frame where it is made, and loaded in the blocks that
a resumed thread can reach without making it again. So the code grows with the kernel, and not with the number of
points times the number of live values.
"""

from __future__ import annotations

from bytewarp.lowering.backends.cpu.records import round_up
from bytewarp.lowering.intrinsics.emulation import suspend
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.flow import Flow
from bytewarp.tracer.mir.ir import Block, Constant, Edge, Effect, Function, Opcode, Operation, Value

DISPATCH = Opcode("cpu_dispatch", Effect.ORDER, doc="Takes the edge whose number is the thread's point.")
LEAVE = Opcode("cpu_leave", Effect.ORDER, doc="Returns `reason` to the scheduler, to be resumed at `point`.")
SAVE = Opcode("cpu_save", Effect.WRITE, doc="Stores the operand at `offset` in the thread's frame.")
RESTORE = Opcode("cpu_restore", Effect.READ, doc="Loads from `offset` in the thread's frame.")


def make_resumable(function: Function) -> tuple[list[Operation], int]:
    """Rewrite the function. Return the `LEAVE` of each point, which are numbered from 1, and the frame's size."""
    start = function.blocks[0]
    parameters, start.parameters = start.parameters, []
    points: list[Operation] = []
    resumptions = [start]
    for block in Flow(function).blocks:
        operations, block.operations = block.operations, []
        for operation in operations:
            if operation.opcode is suspend:
                attributes = operation.attributes | {"point": len(points) + 1}
                points.append(Operation(LEAVE, [], [], attributes, operation.location))
                block.operations.append(points[-1])
                block = Block()
                resumptions.append(block)
            else:
                block.operations.append(operation)
    function.blocks = [Block(parameters, [Operation(DISPATCH, [], edges=tuple(map(Edge, resumptions)))])]
    flow = Flow(function)
    function.blocks = flow.blocks
    return points, _spill(flow)


def _spill(flow: Flow) -> int:
    defined_in = {value: block for block in flow.blocks for value in block.parameters}
    rematerialised: dict[Value, Operation] = {}
    for block in flow.blocks:
        for operation in block.operations:
            defined_in.update(dict.fromkeys(operation.results, block))
            if operation.opcode in (ops.SHARED, ops.LOCAL, ops.TABLE):
                rematerialised[operation.result] = operation
    offsets: dict[Value, int] = {}
    size = 0

    def reach(value: Value, block: Block, restored: dict[Value, Value]) -> Value:
        nonlocal size
        if isinstance(value, Constant) or flow.dominates(defined_in[value], block):
            return value
        if value not in restored:
            restored[value] = Value(value.type)
            if value in rematerialised:
                # The copy shares the attributes, which hold the array's place.
                opcode, attributes = rematerialised[value].opcode, rematerialised[value].attributes
            else:
                if value not in offsets:
                    offsets[value] = round_up(size, value.type.size)
                    size = offsets[value] + value.type.size
                opcode, attributes = RESTORE, {"offset": offsets[value]}
            block.operations.append(Operation(opcode, [], [restored[value]], attributes))
        return restored[value]

    for block in flow.blocks:
        restored: dict[Value, Value] = {}
        operations, block.operations = block.operations, []
        for operation in operations:
            operation.operands = [reach(value, block, restored) for value in operation.operands]
            for edge in operation.edges:
                edge.arguments = [reach(value, block, restored) for value in edge.arguments]
            block.operations.append(operation)

    def saves(values: list[Value]) -> list[Operation]:
        return [Operation(SAVE, [value], [], {"offset": offsets[value]}) for value in values if value in offsets]

    for block in flow.blocks:
        operations, block.operations = block.operations, saves(block.parameters)
        for operation in operations:
            block.operations += [operation, *saves(operation.results)]
    return size
