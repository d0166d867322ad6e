"""Recognises loops that count: `for counter in range(first, stop, step)`, as the passes leave it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.flow import Flow
from bytewarp.tracer.mir.ir import Block, Constant, Operation, Value


class Counter(NamedTuple):
    """A parameter of a loop's header. The header goes on into the loop while it is below `stop`."""

    value: Value
    first: Value
    stop: Value
    step: Value
    turns: int | None
    """How often the loop's body runs at most, if that is a constant."""
    keeps_sign: bool
    """The test makes no signed number unsigned, so it also means what it says of a negative one."""
    may_become_constant: bool
    """The bounds depend on nothing but constants and block parameters, such as an outer loop's counter."""


def unclamped(value: Value, definitions: Mapping[Value, Operation]) -> Value:
    """Return the counter behind the clamps that keep a step of a `range` from overflowing."""
    while (made := definitions.get(value)) and "saturates" in made.attributes:
        value = made.operands[0]
    return value


def find_counter(flow: Flow, body: list[Block], definitions: Mapping[Value, Operation]) -> Counter | None:
    """Return the counter of the loop with these blocks, the header first, if it counts upwards without wrapping."""
    header, inside = body[0], set(body)
    back = flow.back_edges(header)
    entries = [edge for source, edge in flow.incoming[header] if source not in inside]
    last = header.terminator
    if len(entries) != 1 or last.opcode is not ops.BRANCH or not all(flow.dominates(header, it) for it, _ in back):
        return None
    test = definitions.get(last.operands[0])
    if test is None or test.opcode is not ops.LESS or [block in inside for block in header.successors] != [True, False]:
        return None

    conversions: set[tuple[str, str]] = set()

    def unconverted(value: Value) -> Value:
        # Narrowing converts between integers that hold the same value. It is all that stands between these.
        while (made := definitions.get(value)) and made.opcode is ops.CONVERT and made.operands[0].type.is_integer:
            if made.result.type.bits < made.operands[0].type.bits:
                break
            value = made.operands[0]
            conversions.add((value.type.kind, made.result.type.kind))
        return value

    value, stop = map(unconverted, test.operands)
    keeps_sign = ("signed", "unsigned") not in conversions
    if value not in header.parameters:
        return None
    position = header.parameters.index(value)
    following = {unconverted(edge.arguments[position]) for _, edge in back}
    advance = definitions.get(following.pop())
    if following or advance is None or advance.opcode is not ops.ADD or not advance.attributes.get("exact"):
        return None
    previous, step = (unconverted(unclamped(operand, definitions)) for operand in advance.operands)
    varying = {it for block in body for it in block.parameters}
    varying.update(it for block in body for operation in block.operations for it in operation.results)
    if previous is not value or step in varying or stop in varying:
        return None
    first, turns = entries[0].arguments[position], None
    if isinstance(first, Constant) and isinstance(stop, Constant) and isinstance(step, Constant):
        if step.value <= 0 or first.value < 0 and not keeps_sign:
            return None
        turns = len(range(first.value, stop.value, step.value)) if stop.value < 1 << 62 else None

    def is_simple(bound: Value, depth: int) -> bool:
        made = definitions.get(bound)
        if made is None:
            return bound not in flow.blocks[0].parameters
        return not depth or bool(made.operands) and all(is_simple(it, depth - 1) for it in made.operands)

    may_become_constant = all(is_simple(bound, 4) for bound in (first, stop, step))
    return Counter(value, first, stop, step, turns, keeps_sign, may_become_constant)
