"""What the outcome of a branch says, and which of its ways has work left to do."""

from __future__ import annotations

from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Block, Constant, Effect, Operation, Value
from bytewarp.tracer.types import BOOL


def implied(source: Operation, outcome: bool) -> list[tuple[Value, bool]]:
    """Return what an outcome of a logical operation says about its operands."""
    opcode, operands = source.opcode, source.operands
    if source.results[0].type is not BOOL:
        return []
    known = [value.value if isinstance(value, Constant) else None for value in operands]
    if opcode is (ops.AND if outcome else ops.OR):
        return [(value, outcome) for value in operands]
    if opcode is ops.XOR and known[1] is not None:
        return [(operands[0], outcome != known[1])]
    if opcode is ops.SELECT and (not outcome) in known[1:]:
        first = known[2] is not None and known[2] != outcome
        return [(operands[0], first), (operands[1 if first else 2], outcome)]
    return []


def writing_blocks(blocks: list[Block]) -> set[Block]:
    """Return the blocks from which a store can still be reached."""
    writing = {block for block in blocks if any(Effect.WRITE in it.opcode.effects for it in block.operations)}
    while more := [block for block in blocks if block not in writing and not writing.isdisjoint(block.successors)]:
        writing.update(more)
    return writing
