"""Chooses the loops to unroll further than LLVM would. Its own limits suit a CPU."""

from __future__ import annotations

from bytewarp.lowering.analysis.loops import Counter, find_counter
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.flow import Flow
from bytewarp.tracer.mir.ir import Block, Constant, Function, Operation
from bytewarp.tracer.types import LOCAL

FULLY = 0
_FULL_SIZE = 512
_FULL_SIZE_FOR_REGISTERS = 8192
"""A local array can live in registers only if every index is a constant, which is worth much code."""
_REGISTER_BYTES = 256 * 4
_PARTIAL_SIZE, _PARTIAL_COUNT = 64, 4
_FREE = frozenset({ops.CONVERT, ops.BITCAST, ops.OFFSET, ops.JUMP, ops.NEGATE})
_COSTS = {ops.MATH: 8, ops.DIVIDE: 8, ops.REMAINDER: 8, ops.CALL: 1 << 20, ops.PRINT: 1 << 20}


def choose_unrolling(function: Function) -> dict[Block, int]:
    """Return `FULLY` or a count, by each loop's header. LLVM complains of a request that it cannot meet."""
    flow = Flow(function)
    loops = flow.loops()
    definitions = (
        {value: operation for operation in function.operations() for value in operation.results} if loops else {}
    )
    copies = dict.fromkeys(flow.blocks, 1)
    chosen: dict[Block, int] = {}
    for header, body in reversed(loops.items()):
        if header.terminator.attributes.get("unroll") is False:
            chosen[header] = 1
            continue
        if (counter := find_counter(flow, body, definitions)) is None:
            continue
        operations = [operation for block in body for operation in block.operations]
        size = sum(
            copies[block] * _COSTS.get(it.opcode, it.opcode not in _FREE) for block in body for it in block.operations
        )
        innermost = all(chosen.get(block) == FULLY for block in body[1:] if block in loops)
        most = _FULL_SIZE_FOR_REGISTERS if _indexes_local(counter, operations) else _FULL_SIZE * innermost
        if counter.turns is not None and counter.turns * size <= most:
            chosen[header], factor = FULLY, counter.turns
        elif innermost and size <= _PARTIAL_SIZE and _gains_from_overlap(counter, operations, loops, header):
            chosen[header] = factor = _PARTIAL_COUNT
        else:
            continue
        for block in body:
            copies[block] *= factor
    return chosen


def _indexes_local(counter: Counter, operations: list[Operation]) -> bool:
    """Say whether the counter indexes a local array, and one that is small enough for registers."""
    dependent = {counter.value}
    for operation in operations:
        if not operation.opcode.effects and not dependent.isdisjoint(operation.operands):
            if operation.opcode is ops.OFFSET and operation.result.type is LOCAL:
                return bool((counter.turns or 0) * operation.attributes["scale"] <= _REGISTER_BYTES)
            dependent.update(operation.results)
    return False


def _gains_from_overlap(
    counter: Counter, operations: list[Operation], loops: dict[Block, list[Block]], header: Block
) -> bool:
    """Unrolling lets several turns' loads be in flight at once, unless a barrier or a way out lies between them."""
    opcodes = {operation.opcode for operation in operations}
    if ops.LOAD not in opcodes or ops.CHECK in opcodes or any(opcode.convergent for opcode in opcodes):
        return False
    inside = set(loops[header])
    if any(not inside.issuperset(block.successors) for block in inside if block is not header):
        return False
    # Within another loop, the turns may become a constant when that is unrolled, and a count would stand in the way.
    return counter.turns is not None or (isinstance(counter.step, Constant) and not counter.may_become_constant)
