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

    def small(value: Value) -> bool:
        wide = value.type.is_integer and value.type.bits >= 32
        return isinstance(value, Constant) and wide and abs(value.value) <= _SHORT

    def source_of(value: Value) -> Value:
        """Look through conversions, which leave a small count as it is."""
        while value in made and made[value].opcode is ops.CONVERT and value.type.is_integer and value.type.bits >= 32:
            value = made[value].operands[0]
        return value

    def advances(value: Value, counter: Value, limit: int) -> bool:
        if isinstance(value, Constant):
            return small(value) and value.value >= limit
        step = made.get(source_of(value))
        if step is None or step.opcode is not ops.ADD or counter not in map(source_of, step.operands):
            return False
        return any(isinstance(amount, Constant) and 0 < amount.value <= _SHORT for amount in step.operands)

    def counts(test: Operation | None) -> bool:
        if test is None or test.opcode not in (ops.LESS, ops.LESS_EQUAL):
            return False
        counter, bound = source_of(test.operands[0]), test.operands[1]
        if counter not in header.parameters or not (isinstance(bound, Constant) and small(bound)):
            return False
        index, limit = header.parameters.index(counter), bound.value + (test.opcode is ops.LESS_EQUAL)
        return all(
            advances(edge.arguments[index], counter, limit) if source in body else small(edge.arguments[index])
            for source, edge in flow.incoming[header]
        )

    return any(
        block.terminator.opcode is ops.BRANCH
        and block.successors[1] not in body
        and counts(made.get(block.terminator.operands[0]))
        and all(flow.dominates(block, source) for source, _ in flow.back_edges(header))
        for block in body
    )


def _insert(function: Function, edge: Edge, operation: Operation) -> None:
    jump = Operation(ops.JUMP, [], location=operation.location, edges=(Edge(edge.target, edge.arguments),))
    edge.target, edge.arguments = Block([], [operation, jump]), []
    function.blocks.append(edge.target)
