"""Makes spin waits give up when another thread has failed, because that thread may be the one they wait for."""

from __future__ import annotations

from bytewarp.lowering.intrinsic import Intrinsic
from bytewarp.lowering.operations import POLL
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.flow import Flow, reverse_postorder
from bytewarp.tracer.mir.ir import Block, Edge, Effect, Function, Module, Opcode, Operation, Value, zero
from bytewarp.tracer.types import BOOL


def _wait_if_checked() -> None:
    """Marks a point that all threads pass. If a check follows, which only some may fail, they wait for wgmmas here."""


WAIT_IF_CHECKED = Intrinsic(
    _wait_if_checked, effects=Effect.ORDER, convergent=True, nvptx=lambda *_: None, cpu=lambda *_: None
)


def poll_in_waits(module: Module) -> None:
    """Put a `poll` on the back edges of each loop that holds a waiting operation and does not end by counting."""
    for function in module.functions.values():
        waiting = {block for block in function.blocks if any(map(_may_wait, block.operations))}
        if waiting:
            if any("checks_agree" in operation.attributes for operation in function.operations()):
                _place_marked_waits(function)
                _drain_before_failures(function)
            _poll(function, waiting)


def _may_wait(operation: Operation) -> bool:
    opcode = operation.opcode
    return opcode is ops.CALL or (isinstance(opcode, Intrinsic) and "waits" in opcode.traits)


def _poll(function: Function, waiting: set[Block]) -> None:
    flow = Flow(function)
    polled = [h for h, body in flow.loops().items() if not waiting.isdisjoint(body) and not _counts(flow, body)]
    in_flight = _reached_in_flight(flow)
    for header in polled:
        for source, edge in flow.back_edges(header):
            location = source.terminator.location
            poll = Operation(POLL, [], [], {"in_flight": True} if source in in_flight else {}, location)
            onward = Operation(ops.JUMP, [], [], {}, location, (Edge(header, edge.arguments),))
            edge.target, edge.arguments = Block([], [poll, onward]), []
            function.blocks.append(edge.target)


def _place_marked_waits(function: Function) -> None:
    for block in function.blocks:
        for place, operation in enumerate(block.operations):
            if operation.opcode is WAIT_IF_CHECKED and _reaches_check(block.operations[place + 1 :]):
                block.operations[place] = _wait_for_all(operation)


def _reaches_check(operations: list[Operation]) -> bool:
    """Say whether a check may come before the next mark, or the next wait for all wgmmas."""
    waiting, seen = [operations], set[Block]()
    while waiting:
        for operation in waiting.pop():
            if operation.opcode in (ops.CHECK, ops.CALL):
                return True
            if operation.opcode is WAIT_IF_CHECKED or _word(operation, None) is False:
                break
            waiting += [edge.target.operations for edge in operation.edges if edge.target not in seen]
            seen.update(edge.target for edge in operation.edges)
    return False


def _wait_for_all(like: Operation) -> Operation:
    return Operation(Opcode.registry["wgmma_wait"], [], [], {"pending": 0}, like.location)


def _drain_before_failures(function: Function) -> None:
    """Wait for the wgmmas in flight on the way to a failure, or else ptxas would serialise them all.

    The wait joins the warp, so this is only for products whose attribute `checks_agree` promises that all threads
    pass or fail together.
    """
    flow = Flow(function)
    in_flight = _reached_in_flight(flow, "checks_agree")
    for block in flow.blocks:
        is_flying = any(source in in_flight for source, _ in flow.incoming[block])
        operations, block.operations = block.operations, []
        for operation in operations:
            is_flying = is_flying if (word := _word(operation, "checks_agree")) is None else word
            if not (is_flying and operation.opcode is ops.CHECK):
                block.operations.append(operation)
                continue
            condition, operation.operands[0], location = operation.operands[0], zero(BOOL), operation.location
            ways = Block(), Block([], [_wait_for_all(operation), operation, Operation(ops.EXIT, [], [], {}, location)])
            block.operations.append(Operation(ops.BRANCH, [condition], [], {}, location, tuple(map(Edge, ways))))
            function.blocks += ways
            block = ways[0]
    function.blocks = reverse_postorder(function)


def _word(operation: Operation, mark: str | None) -> bool | None:
    """Say whether a wgmma, with the attribute `mark` if any, is in flight after an operation that decides it."""
    if operation.opcode.name == "wgmma_multiply" and (mark is None or mark in operation.attributes):
        return True
    return False if operation.opcode.name == "wgmma_wait" and not operation.attributes["pending"] else None


def _reached_in_flight(flow: Flow, mark: str | None = None) -> set[Block]:
    """Return the blocks at whose end a wgmma may still be running."""

    def last_word(block: Block) -> bool | None:
        return next((word for it in reversed(block.operations) if (word := _word(it, mark)) is not None), None)

    found, stack = set(), [block for block in flow.blocks if last_word(block)]
    while stack:
        if (block := stack.pop()) not in found:
            found.add(block)
            stack += [successor for successor in block.successors if last_word(successor) is None]
    return found


def _counts(flow: Flow, body: list[Block]) -> bool:
    """Say whether each iteration passes an exit that depends on nothing but the loop's own arithmetic."""
    header, inside = body[0], set(body)
    back_edges = flow.back_edges(header)
    sources: dict[Value, list[Value] | None] = {value: None for block in body for value in block.parameters}
    for position, value in enumerate(header.parameters):
        sources[value] = [edge.arguments[position] for _, edge in back_edges] if len(back_edges) == 1 else None
    for block in body:
        for operation in block.operations:
            known = None if operation.opcode.effects or operation.opcode.convergent else operation.operands
            sources.update(dict.fromkeys(operation.results, known))

    def is_arithmetic(condition: Value) -> bool:
        seen, stack = set(), [condition]
        while stack:
            if (value := stack.pop()) in sources and value not in seen:
                seen.add(value)
                if (operands := sources[value]) is None:
                    return False
                stack += operands
        return any(value in seen and sources[value] != [value] for value in header.parameters)

    return any(
        not inside.issuperset(block.successors)
        and all(flow.dominates(block, source) for source, _ in back_edges)
        and is_arithmetic(block.terminator.operands[0])
        for block in body
    )
