"""Makes loops cooperate: one that may wait on an atomic lets other threads run, and a long one can be interrupted."""

from __future__ import annotations

from bytewarp.lowering.backends.cpu.interior import implied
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
    counters: set[Value] = set()
    for header, body in loops.items():
        operations = [operation for block in body for operation in block.operations]
        waits = [operation for operation in operations if _may_wait(operation) and used.intersection(operation.results)]
        counters |= (own_counters := _short_counters(flow, body, counters))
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
            elif not own_counters:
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


def _short_counters(flow: Flow, body: list[Block], known: set[Value]) -> set[Value]:
    """Return the counters that every round tests, and that go up from a small or `known` start to a small constant."""
    header = body[0]
    made = {result: operation for block in body for operation in block.operations for result in operation.results}

    def small(value: Value) -> int | None:
        wide = value.type.is_integer and value.type.bits >= 32
        return value.value if isinstance(value, Constant) and wide and abs(value.value) <= _SHORT else None

    def split(value: Value) -> tuple[Value, int]:
        """Return a value as another plus a constant. Conversions leave a small count as it is."""
        source = made.get(value)
        if source is not None and value.type.is_integer and value.type.bits >= 32:
            step = small(source.operands[1]) if source.opcode is ops.ADD else None
            if step is not None or source.opcode is ops.CONVERT:
                base, amount = split(source.operands[0])
                return base, amount + (step or 0)
        return value, 0

    def goes_up(counter: Value, limit: int) -> bool:
        def suits(value: Value, again: bool) -> bool:
            constant, (base, amount) = small(value), split(value)
            if not again:
                return constant is not None or value in known
            return base is counter and amount > 0 if constant is None else constant >= limit

        index = header.parameters.index(counter)
        return all(suits(edge.arguments[index], source in body) for source, edge in flow.incoming[header])

    conditions = [
        (block.terminator.operands[0], True)
        for block in body
        if block.terminator.opcode is ops.BRANCH
        and block.successors[1] not in body
        and all(flow.dominates(block, source) for source, _ in flow.back_edges(header))
    ]
    counters = set()
    while conditions:
        condition, outcome = conditions.pop()
        if (test := made.get(condition)) is None:
            continue
        conditions += implied(test, outcome)
        if outcome and test.opcode in (ops.LESS, ops.LESS_EQUAL) and (bound := small(test.operands[1])) is not None:
            counter, amount = split(test.operands[0])
            if counter in header.parameters and goes_up(counter, bound - amount + (test.opcode is ops.LESS_EQUAL)):
                counters.add(counter)
    return counters


def _insert(function: Function, edge: Edge, operation: Operation) -> None:
    jump = Operation(ops.JUMP, [], location=operation.location, edges=(Edge(edge.target, edge.arguments),))
    edge.target, edge.arguments = Block([], [operation, jump]), []
    function.blocks.append(edge.target)
