"""Finds the guards and checks that hold for a whole row of threads if they hold at its two ends.

Such a comparison is between linear functions of the thread's x. A row in which all of them go the usual way can run a
copy of the kernel that has none of them, and that is a loop which LLVM can vectorise.
"""

from __future__ import annotations

from typing import NamedTuple

from bytewarp.lowering.analysis.conditions import implied, writing_blocks
from bytewarp.lowering.intrinsic import Intrinsic
from bytewarp.lowering.operations import POSITIONS
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.flow import reverse_postorder
from bytewarp.tracer.mir.ir import Constant, Effect, Function, Opcode, Operation, Value

_MAX_OPERATIONS = 400
"""A larger kernel would take long to compile twice, and spends little of its time on guards."""


class Interior(NamedTuple):
    outcomes: dict[Operation, bool]
    """Each comparison, and the way that it usually goes."""
    sources: dict[Value, Operation]


def find_interior(function: Function) -> Interior | None:
    """Return the comparisons to decide once for each row, or None if that would gain nothing."""
    blocks = reverse_postorder(function)
    operations = [operation for block in blocks for operation in block.operations]
    if len(operations) > _MAX_OPERATIONS or not all(map(_can_vectorise, operations)):
        return None
    sources = {result: operation for operation in operations for result in operation.results}
    linear = _linear_values(function, operations)
    outcomes: dict[Operation, bool] = {}

    def expect(condition: Value, outcome: bool) -> None:
        if (source := sources.get(condition)) is None:
            return
        if source.opcode is ops.FITS:
            if outcome and _is_linear(ops.OVERFLOWING[source.attributes["of"]], source.operands, linear):
                outcomes[source] = True
        elif source.opcode in (ops.LESS, ops.LESS_EQUAL) and all(value in linear for value in source.operands):
            outcomes.setdefault(source, outcome)
        for part, wanted in implied(source, outcome):
            expect(part, wanted)

    writing = writing_blocks(blocks)
    for operation in operations:
        if operation.opcode is ops.CHECK:
            expect(operation.operands[0], True)
        elif operation.opcode is ops.BRANCH:
            first, second = (edge.target in writing for edge in operation.edges)
            condition = operation.operands[0]
            # Where both ways do work, several conditions joined by `and` tend to guard the faster one.
            if first != second or (first and condition in sources and implied(sources[condition], True)):
                expect(condition, first)
    varies = any(linear[value] for comparison in outcomes for value in comparison.operands)
    return Interior(outcomes, sources) if varies else None


def reads_x(operation: Operation) -> bool:
    """Say whether an operation tells the threads of a row apart."""
    return operation.opcode.name in ("thread_idx", "global_id") and operation.attributes["axis"] == 0


def _can_vectorise(operation: Operation) -> bool:
    return operation.opcode in ops.TERMINATORS or Effect.ORDER not in operation.opcode.effects


def _linear_values(function: Function, operations: list[Operation]) -> dict[Value, bool]:
    """Return the integers that are linear in the thread's x unless they wrap, each with whether it varies with x."""
    linear = {value: False for value in function.parameters if value.type.kind == "signed"}
    for operation in operations:
        for value in operation.operands:
            if isinstance(value, Constant) and value.type.is_integer and abs(value.value) < 1 << 63:
                linear[value] = False
        if not (operation.results and operation.results[0].type.is_integer):
            continue
        if isinstance(operation.opcode, Intrinsic) and operation.opcode.name in POSITIONS:
            linear[operation.result] = reads_x(operation)
        elif _is_linear(operation.opcode, operation.operands, linear):
            linear[operation.result] = any(linear[value] for value in operation.operands)
    return linear


def _is_linear(opcode: Opcode, operands: list[Value], linear: dict[Value, bool]) -> bool:
    if opcode not in (ops.ADD, ops.SUBTRACT, ops.MULTIPLY, ops.CONVERT) or any(it not in linear for it in operands):
        return False
    return opcode is not ops.MULTIPLY or not all(linear[value] for value in operands)
