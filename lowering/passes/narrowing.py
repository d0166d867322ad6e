"""Uses range analysis to remove checks and selects, and to do 64-bit arithmetic in 32 bits."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

from bytewarp.lowering.analysis.facts import Interval
from bytewarp.lowering.analysis.integers import LIMITS, within
from bytewarp.lowering.analysis.ranges import Ranges
from bytewarp.lowering.passes.branches import choose_edge
from bytewarp.lowering.passes.cursor import Cursor, rewrite
from bytewarp.lowering.passes.folding import wrapped
from bytewarp.lowering.requests import equal_parameters, request_within
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Block, Constant, Function, Module, Operation, Value
from bytewarp.tracer.types import I32, I64, SHARED, U32, Type

_CAN_WRAP = frozenset({ops.ADD, ops.SUBTRACT, ops.MULTIPLY})
_LOW_BITS = _CAN_WRAP | {ops.AND, ops.OR, ops.XOR, ops.SELECT}
"""The low bits of their results depend only on the low bits of their operands."""
_SHIFTS = frozenset({ops.SHIFT_LEFT, ops.SHIFT_RIGHT})
_WHOLE = _SHIFTS | ops.COMPARISONS | {ops.DIVIDE, ops.REMAINDER, ops.MINIMUM, ops.MAXIMUM}
_DEEPEST = 5
_MIN_COVERED = 8
"""So many checks are worth a variant in which one extent is known to be at most another."""


def apply_ranges(module: Module) -> None:
    """Remove the checks, selects and branches that integer ranges decide, and narrow what fits 32 bits."""
    for function in module.functions.values():
        ranges = Ranges(function, module, twins=equal_parameters(module) if function is module.kernel else None)
        counts = collections.Counter(ranges.covered.values())
        ordered = {pair for pair, count in counts.items() if count >= _MIN_COVERED and request_within(module, *pair)}
        ranges.decided |= {check: True for check, pair in ranges.covered.items() if pair in ordered}
        _Narrower(function, ranges).run()


def _narrow_type(intervals: Sequence[Interval], preferred: Sequence[Type] = (I32, U32)) -> Type | None:
    return next((type for type in preferred if all(within(interval, LIMITS[type]) for interval in intervals)), None)


def _convert(at: Cursor, value: Value, type: Type) -> Value:
    if isinstance(value, Constant):
        return wrapped(type, value.value)
    return value if value.type is type else at.emit(ops.CONVERT, value, type=type)


class _Narrower:
    """A narrowed value is widened again at once, and `simplify` cancels that against the next narrowing."""

    def __init__(self, function: Function, ranges: Ranges) -> None:
        self._function = function
        self._ranges = ranges

    def run(self) -> None:
        ranges = self._ranges
        for block in ranges.flow.blocks[1:]:
            self._narrow_parameters(block)
        for at in rewrite(self._function):
            operation = at.operation
            if (truth := ranges.decided.get(operation)) is not None:
                if operation.opcode is ops.BRANCH:
                    choose_edge(operation, truth)
                elif truth:
                    at.replace()
                    continue
            if operation.opcode is ops.CHECK and operation in ranges.operands:
                self._narrow_message(at, operation)
                continue
            if operation.results and (same := ranges.equal.get(operation.results[0])) is not None:
                at.replace(at.current(same))
            elif operation in ranges.operands:
                self._narrow(at, operation, ranges.operands[operation])
            for edge in operation.edges:
                pairs = zip(edge.arguments, edge.target.parameters, strict=True)
                edge.arguments = [a if a.type is p.type else _convert(at, a, p.type) for a, p in pairs]

    def _narrow_parameters(self, block: Block) -> None:
        for position, value in enumerate(block.parameters):
            interval = self._ranges.intervals.get(value)
            if interval and value.type.bits == 64 and (type := _narrow_type([interval])):
                block.parameters[position] = narrow = Value(type)
                block.operations.insert(0, Operation(ops.CONVERT, [narrow], [value], {}, block.operations[0].location))

    def _narrow_message(self, at: Cursor, check: Operation) -> None:
        """A number that a message shows stays in a register until its check, so it should take just one."""
        intervals = iter(self._ranges.operands[check])
        widened = list(check.attributes.get("widened", ()))
        for position, value in enumerate(check.operands):
            if value.type in LIMITS and (type := _narrow_type([next(intervals)])) and value.type is I64:
                check.operands[position] = _convert(at, value, type)
                widened.append(position)
        if widened:
            check.attributes["widened"] = tuple(widened)

    def _narrow(self, at: Cursor, operation: Operation, operands: list[Interval]) -> None:
        opcode, result = operation.opcode, operation.result
        if opcode is ops.OFFSET:
            pointer, index = operation.operands
            if within(operands[0], LIMITS[I32]) or operation.attributes.get("small") or pointer.type is SHARED:
                operation.operands = [pointer, self._low_half(at, index, True, _DEEPEST)]
            return
        if opcode is ops.CONVERT:
            if result.type.is_float and (type := _narrow_type(operands)):
                operation.operands = [_convert(at, operation.operands[0], type)]
            return
        outcome = [self._ranges.intervals[result]] if result.type in LIMITS else []
        # Division is cheaper without a sign.
        type = _narrow_type(operands + outcome, (U32, I32) if opcode in (ops.DIVIDE, ops.REMAINDER) else (I32, U32))
        attributes: dict[str, Any] = {"exact": True} if type and opcode in _CAN_WRAP else {}
        if opcode in _LOW_BITS and outcome:
            type = type or _narrow_type(outcome)
        elif opcode not in _WHOLE or opcode in _SHIFTS and not within(operands[1], (0, 31)):
            return
        elif opcode is ops.REMAINDER and operands[0][0] == I32.minimum and operands[1][0] < 0:
            return  # The quotient may not fit.
        if type is not None:
            narrowed = [_convert(at, value, type) if value.type in LIMITS else value for value in operation.operands]
            value = at.emit(opcode, *narrowed, **attributes)
            at.replace(_convert(at, value, result.type) if outcome else value)

    def _low_half(self, at: Cursor, value: Value, fits: bool, depth: int) -> Value:
        """Compute the low 32 bits of an index. `fits` says that they are all of it whenever memory is accessed."""
        definition = at.definition(value)
        intervals = self._ranges.operands.get(definition) if definition and depth else None
        if definition is None or intervals is None or definition.opcode not in _CAN_WRAP:
            return _convert(at, value, I32)
        opcode, promised = definition.opcode, bool(definition.attributes.get("small"))
        fits = promised or (fits and self._ranges.intervals[value] != LIMITS[value.type])
        # No term of a sum exceeds it if none is negative, and no factor exceeds a product if none is 0.
        least = min(low for low, _ in intervals)
        bounded = promised or (fits and (least >= 0 if opcode is ops.ADD else opcode is ops.MULTIPLY and least > 0))
        known = [bounded or within(interval, LIMITS[I32]) for interval in intervals]
        operands = [
            self._low_half(at, it, flag, depth - 1) for it, flag in zip(definition.operands, known, strict=True)
        ]
        exact = fits and (all(known) or opcode is ops.MULTIPLY)
        return at.emit(opcode, *operands, exact=True) if exact else at.emit(opcode, *operands)
