"""Makes loops cooperate: one that may wait on an atomic lets other threads run, and a long one can be interrupted."""

from __future__ import annotations

from bytewarp.lowering.backends.cpu.records import Reason
from bytewarp.lowering.intrinsic import Intrinsic
from bytewarp.lowering.intrinsics.emulation import suspend
from bytewarp.lowering.operations import POLL
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.flow import Flow
from bytewarp.tracer.mir.ir import Block, Constant, Edge, Effect, Function, Opcode, Operation, Value

INTERRUPT = Opcode("cpu_interrupt", Effect.ORDER, doc="Ends the thread if the host has asked the launch to stop.")

_SHORT = 256
"""A loop with at most this many rounds is left alone, so that LLVM can unroll it and vectorise the threads."""


def prepare_loops(function: Function, can_suspend: bool) -> None:
    """Put a suspension or an `INTERRUPT` on each back edge that needs one."""
    flow = Flow(function)
    loops = flow.loops()
    if not loops:
        return
    used = {value for operation in function.operations() for value in operation.operands}
    used.update(value for block in flow.blocks for edge in block.terminator.edges for value in edge.arguments)
    additions = []
    for header, body in loops.items():
        operations = [operation for block in body for operation in block.operations]
        waits = [operation for operation in operations if _may_wait(operation) and used.intersection(operation.results)]
        steady = all(edge.arguments == header.parameters for _, edge in flow.back_edges(header))
        steady = steady and all(map(_is_steady, operations))
        for operation in operations:
            if steady and operation.opcode is suspend:
                operation.attributes = {"reason": Reason.SPIN}
        for source, edge in flow.back_edges(header):
            if any(_ends_the_turn(operation) for operation in source.operations):
                continue
            if waits and can_suspend:
                reason = Reason.SPIN if steady else Reason.PAUSE
                additions.append((edge, Operation(suspend, [], [], {"reason": reason}, waits[0].location)))
            elif not _is_short(flow, header, body):
                additions.append((edge, Operation(INTERRUPT, [], location=source.terminator.location)))
    for edge, operation in additions:
        _insert(function, edge, operation)


def _may_wait(operation: Operation) -> bool:
    return isinstance(operation.opcode, Intrinsic) and "waits" in operation.opcode.traits


def _ends_the_turn(operation: Operation) -> bool:
    return operation.opcode is suspend and operation.attributes["reason"] != Reason.WARP


def _is_steady(operation: Operation) -> bool:
    """Say whether doing it again, with the same operands, changes nothing."""
    if operation.opcode is suspend:
        return operation.attributes["reason"] in (Reason.PAUSE, Reason.SPIN)
    harmless = not operation.opcode.effects & (Effect.WRITE | Effect.ORDER)
    return harmless or operation.opcode in (*ops.TERMINATORS, POLL) or bool(operation.attributes.get("steady"))


def _is_short(flow: Flow, header: Block, body: list[Block]) -> bool:
    """Say whether a counter goes up from one small constant to another, and every round tests it."""
    made = {result: operation for block in body for operation in block.operations for result in operation.results}
    back_edges = flow.back_edges(header)

    def small(value: Value) -> bool:
        return isinstance(value, Constant) and value.type.bits >= 32 and abs(value.value) <= _SHORT

    def steps(value: Value, counter: Value) -> bool:
        step = made.get(value)
        if step is None or step.opcode is not ops.ADD or counter not in step.operands:
            return False
        return any(isinstance(amount, Constant) and 0 < amount.value <= _SHORT for amount in step.operands)

    counters = {
        counter
        for index, counter in enumerate(header.parameters)
        if counter.type.is_integer
        and all(
            steps(edge.arguments[index], counter) if source in body else small(edge.arguments[index])
            for source, edge in flow.incoming[header]
        )
    }
    for block in body:
        branch = block.terminator
        if branch.opcode is ops.BRANCH and branch.edges[1].target not in body and branch.operands[0] in made:
            test = made[branch.operands[0]]
            if test.opcode in (ops.LESS, ops.LESS_EQUAL) and small(test.operands[1]):
                counts = any(test.operands[0] is counter or steps(test.operands[0], counter) for counter in counters)
                if counts and all(flow.dominates(block, source) for source, _ in back_edges):
                    return True
    return False


def _insert(function: Function, edge: Edge, operation: Operation) -> None:
    jump = Operation(ops.JUMP, [], location=operation.location, edges=(Edge(edge.target, edge.arguments),))
    edge.target, edge.arguments = Block([], [operation, jump]), []
    function.blocks.append(edge.target)
