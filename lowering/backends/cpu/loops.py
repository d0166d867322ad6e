"""Makes loops cooperate: one that may wait on an atomic lets other threads run, and a long one can be interrupted."""

from __future__ import annotations

from bytewarp.lowering.analysis.conditions import implied
from bytewarp.lowering.analysis.variance import varying_values
from bytewarp.lowering.backends.cpu.records import Reason, Spin
from bytewarp.lowering.intrinsic import Intrinsic
from bytewarp.lowering.intrinsics.emulation import record, suspend
from bytewarp.lowering.operations import POLL
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.flow import Flow
from bytewarp.tracer.mir.ir import Block, Constant, Edge, Effect, Function, Opcode, Operation, Value

INTERRUPT = Opcode("cpu_interrupt", Effect.ORDER, doc="Ends the thread if the host has asked the launch to stop.")
MARK_SPIN = Opcode("cpu_mark_spin", Effect.ORDER, doc="Tells the scheduler that a spin loop begins or ends.")

_SHORT = 256
"""A loop with at most this many iterations is left alone, so that LLVM can unroll it and vectorise the threads."""
_SHORT_NEST = 16 * _SHORT
"""Likewise for a nest of such loops, counting the iterations of the innermost."""
_ARRAY_LOOPS = frozenset({"for_each_index", "accurate_sum", "_combine_all", "_dot_vectors"})
"""The functions of the tracer's library that loop over an array's elements."""


def prepare_loops(function: Function, is_kernel: bool) -> None:
    """Put a suspension or an `INTERRUPT` on each back edge that needs one, and mark the bounds of spin loops."""
    if not is_kernel:  # Recursion can go on for as long as any loop.
        start = function.blocks[0].operations
        start.insert(0, Operation(INTERRUPT, [], location=start[0].location))
    flow = Flow(function)
    loops = flow.loops()
    if not loops:
        return
    used = {value for operation in function.operations() for value in operation.operands}
    used.update(value for block in flow.blocks for edge in block.terminator.edges for value in edge.arguments)
    operations = {header: [it for block in body for it in block.operations] for header, body in loops.items()}
    waits = {
        header: [it for it in operations[header] if is_kernel and _may_wait(it) and used.intersection(it.results)]
        for header in loops
    }
    yielding = [header for header in loops if waits[header] or any(it.opcode is suspend for it in operations[header])]
    spinning = _spin_loops(flow, {header: loops[header] for header in yielding})
    additions = []
    short = _short_loops(flow, loops)
    short |= _array_loops(loops, short)
    for header in loops:
        for operation in operations[header] if header in spinning else ():
            if operation.opcode is suspend and operation.attributes["reason"] == Reason.PAUSE:
                operation.attributes = {"reason": Reason.SPIN}
        for source, edge in flow.back_edges(header):
            if any(_yields(operation) for operation in source.operations):
                continue
            if waits[header]:
                reason = Reason.SPIN if header in spinning else Reason.PAUSE
                additions.append((edge, Operation(suspend, [], [], {"reason": reason}, waits[header][0].location)))
            elif header not in short:
                additions.append((edge, Operation(INTERRUPT, [], location=source.terminator.location)))
    entries, exits = [], []
    for header in spinning:
        if not any(header in loops[other][1:] for other in spinning):
            inside = set(loops[header])
            entries += [(edge, _mark(Spin.ENTERED)) for source, edge in flow.incoming[header] if source not in inside]
            edges = (edge for block in loops[header] for edge in block.terminator.edges)
            exits += [(edge, _mark(Spin.OUTSIDE)) for edge in edges if edge.target not in inside]
    # What is inserted last on an edge runs first.
    for edge, operation in (*entries, *additions, *exits):
        _insert(function, edge, operation)


def _mark(spin: int) -> Operation:
    return Operation(MARK_SPIN, [], [], {"spin": spin})


def _may_wait(operation: Operation) -> bool:
    return isinstance(operation.opcode, Intrinsic) and "waits" in operation.opcode.traits


def _yields(operation: Operation) -> bool:
    return operation.opcode is suspend and operation.attributes["reason"] != Reason.WARP


def _spin_loops(flow: Flow, loops: dict[Block, list[Block]]) -> list[Block]:
    """Return the headers of those loops that change nothing, and so can end only through another thread."""
    requests: set[Value] = set()  # Pointers into the thread's record, where it says what it waits for.
    for operation in (it for block in flow.blocks for it in block.operations) if loops else ():
        if operation.opcode is record and operation.attributes["scope"] == "thread":
            requests.add(operation.result)
        elif operation.opcode is ops.OFFSET and operation.operands[0] in requests:
            requests.add(operation.result)

    def changes_nothing(body: list[Block]) -> bool:
        """It may count its iterations, as long as the count decides nothing and reaches no memory."""
        varying = varying_values(flow, body, lambda _: True)
        operations = [operation for block in body for operation in block.operations]
        acting = (it for it in operations if it.opcode.effects and it.opcode not in (ops.CHECK, ops.ASSUME))
        return all(_is_idempotent(it, requests) for it in operations) and all(
            varying.isdisjoint(it.operands) for it in acting
        )

    steady = {header: changes_nothing(body) for header, body in loops.items()}
    return [header for header, body in loops.items() if all(steady.get(block, True) for block in body)]


def _is_idempotent(operation: Operation, requests: set[Value]) -> bool:
    """Say whether doing it again, with the same operands, changes nothing."""
    if operation.opcode is suspend:
        return operation.attributes["reason"] in (Reason.PAUSE, Reason.WARP, Reason.BARRIER)
    if operation.opcode is ops.STORE:
        return operation.operands[0] in requests
    harmless = not operation.opcode.effects & (Effect.WRITE | Effect.ORDER)
    return harmless or operation.opcode in (*ops.TERMINATORS, POLL) or bool(operation.attributes.get("steady"))


def _short_loops(flow: Flow, loops: dict[Block, list[Block]]) -> set[Block]:
    """Return the headers of the loops that soon end, apart from time spent in inner loops that can be interrupted."""
    counters: dict[Value, int] = {}
    trip_counts = {}
    for header, body in loops.items():
        if own := _short_counters(flow, body, counters):
            counters |= own
            trip_counts[header] = min(own.values())
    nests: dict[Block, int] = {}
    for header in reversed(trip_counts):
        iterations = trip_counts[header] * max(nests.get(block, 1) for block in loops[header])
        if iterations <= _SHORT_NEST:
            nests[header] = iterations
    return set(nests)


def _array_loops(loops: dict[Block, list[Block]], short: set[Block]) -> set[Block]:
    """Return the innermost loops of array expressions that lie within a loop that can be interrupted.

    Each ends with its axis, and LLVM vectorises no loop that polls.
    """
    within = {block for header, body in loops.items() if header not in short for block in body[1:]}
    return {
        header
        for header, body in loops.items()
        if header in within
        and (location := header.terminator.location) is not None
        and location.internal
        and location.function in _ARRAY_LOOPS
        and loops.keys().isdisjoint(body[1:])
    }


def _short_counters(flow: Flow, body: list[Block], known: dict[Value, int]) -> dict[Value, int]:
    """Return the counters that every iteration tests, and that go up from a small or `known` start to a small constant.

    Each comes with about how many values it takes.
    """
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
    counters = {}
    while conditions:
        condition, outcome = conditions.pop()
        if (test := made.get(condition)) is None:
            continue
        conditions += implied(test, outcome)
        if outcome and test.opcode in (ops.LESS, ops.LESS_EQUAL) and (bound := small(test.operands[1])) is not None:
            counter, amount = split(test.operands[0])
            if counter in header.parameters and goes_up(counter, bound - amount + (test.opcode is ops.LESS_EQUAL)):
                index = header.parameters.index(counter)
                starts = (edge.arguments[index] for source, edge in flow.incoming[header] if source not in body)
                counters[counter] = max(bound - min(small(start) or 0 for start in starts), 1)
    return counters


def _insert(function: Function, edge: Edge, operation: Operation) -> None:
    jump = Operation(ops.JUMP, [], location=operation.location, edges=(Edge(edge.target, edge.arguments),))
    edge.target, edge.arguments = Block([], [operation, jump]), []
    function.blocks.append(edge.target)
