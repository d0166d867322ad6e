"""What each operation says about its integer result, and what a condition says about its operands."""

from __future__ import annotations

from bytewarp.lowering.analysis.facts import ZERO, Facts, Interval, Linear, plus
from bytewarp.lowering.intrinsic import Intrinsic
from bytewarp.tracer import types
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Constant, Opcode, Operation, Value
from bytewarp.tracer.types import Type

LIMITS: dict[Type, Interval] = {type: (type.minimum, type.maximum) for type in types.NUMBERS if type.is_integer}
_MOST_TERMS = 6
_DEEPEST = 6
"""How far a condition is followed through `and`, `or` and `not`."""


def within(interval: Interval, outer: Interval) -> bool:
    return outer[0] <= interval[0] and interval[1] <= outer[1]


def hull(one: Interval, other: Interval) -> Interval:
    return min(one[0], other[0]), max(one[1], other[1])


def _form_of(opcode: Opcode, a: Linear, b: Linear, bits: int) -> Linear | None:
    """Return the result of an operation that is linear, as if it could not wrap."""
    if opcode is ops.ADD or opcode is ops.SUBTRACT:
        return plus(a, b, 1 if opcode is ops.ADD else -1)
    if opcode is ops.MULTIPLY and not (a[0] and b[0]):
        return plus(ZERO, a, b[1]) if a[0] else plus(ZERO, b, a[1])
    if opcode is ops.SHIFT_LEFT and not b[0] and 0 <= b[1] < bits:
        return plus(ZERO, a, 1 << b[1])
    return None


def _interval_of(opcode: Opcode, a: Interval, b: Interval, bits: int) -> Interval | None:
    """Bound an operation that is not linear, as if it could not wrap."""
    if opcode is ops.MULTIPLY:
        corners = [x * y for x in a for y in b]
    elif opcode in (ops.SHIFT_LEFT, ops.SHIFT_RIGHT) and within(b, (0, bits - 1)):
        corners = [x << y if opcode is ops.SHIFT_LEFT else x >> y for x in a for y in b]
    elif opcode is ops.DIVIDE and b[0] >= 0:
        corners = [x // max(y, 1) if x >= 0 else -(-x // max(y, 1)) for x in a for y in b]
    elif opcode is ops.REMAINDER:
        most = max(-b[0], b[1], 1) - 1
        corners = [max(min(a[0], 0), -most), min(max(a[1], 0), most)]
    elif opcode is ops.MINIMUM or opcode is ops.MAXIMUM:
        corners = list(map(min if opcode is ops.MINIMUM else max, a, b))
    elif opcode is ops.AND and max(a[0], b[0]) >= 0:
        corners = [0, min(high for low, high in (a, b) if low >= 0)]
    elif opcode in (ops.AND, ops.OR, ops.XOR):
        span = 1 << max(a[1], b[1], ~a[0], ~b[0]).bit_length()
        corners = [0 if min(a[0], b[0]) >= 0 else -span, span - 1]
    else:
        return None
    return min(corners), max(corners)


class Integers:
    """Follows the operations along one path through the dominator tree."""

    def __init__(self) -> None:
        self.facts = Facts()
        self.forms: dict[Value, Linear] = {}
        self._definitions: dict[Value, Operation] = {}
        self._truths: dict[Value, bool] = {}

    def form(self, value: Value) -> Linear:
        return ((), value.value) if isinstance(value, Constant) else self.forms[value]

    def interval(self, value: Value) -> Interval:
        if isinstance(value, Constant):
            return value.value, value.value
        low, high = self.facts.interval(self.forms[value])
        least, most = LIMITS[value.type]
        if least <= low <= high <= most:
            return low, high
        return min(max(low, least), most), max(min(high, most), least)

    def unknown(self, value: Value, interval: Interval | None = None, choices: tuple[Linear, ...] = ()) -> Linear:
        """Know no more of a value than an interval, and not even that if it exceeds the type."""
        limits = LIMITS[value.type]
        form = self.forms[value] = self.facts.atom(
            interval if interval and within(interval, limits) else limits, choices
        )
        return form

    # Operations.

    def define(self, operation: Operation) -> Value | None:
        """Take note of an operation with one bool or integer result. Return an operand that it equals, if any."""
        opcode, result, operands = operation.opcode, operation.results[0], operation.operands
        self._definitions[result] = operation
        if result.type is types.BOOL:
            return None
        if opcode is ops.SELECT:
            return self._select(result, *operands)
        if isinstance(opcode, Intrinsic):
            self.unknown(result, operation.attributes.get("bounds") or opcode.bounds(operation))
        elif opcode is ops.CONVERT or opcode is ops.BITCAST:
            self._convert(result, operands[0])
        elif opcode is ops.POPCOUNT or opcode is ops.LEADING_ZEROS:
            self.unknown(result, (0, result.type.bits))
        elif len(operands) == 2 and not opcode.effects and operands[0].type is operands[1].type is result.type:
            return self._binary(opcode, result, *operands)
        else:
            self.unknown(result)
        return None

    def _convert(self, result: Value, source: Value) -> None:
        if source.type in LIMITS and within(self.interval(source), LIMITS[result.type]):
            self.forms[result] = self.form(source)
        else:
            self.unknown(result, (0, 1) if source.type is types.BOOL else None)

    def _select(self, result: Value, condition: Value, chosen: Value, other: Value) -> Value | None:
        if (truth := self.decide(condition)) is not None:
            self.forms[result] = self.form(chosen if truth else other)
            return chosen if truth else other
        sides = []
        for truth, side in ((True, chosen), (False, other)):
            mark = self.facts.mark()
            self.assume(condition, truth)
            sides.append(self.interval(side))
            self.facts.undo(mark)
        self.unknown(result, hull(*sides), (self.form(chosen), self.form(other)))
        return None

    def _binary(self, opcode: Opcode, result: Value, left: Value, right: Value) -> Value | None:
        a, b, facts = self.form(left), self.form(right), self.facts
        if (exact := _form_of(opcode, a, b, result.type.bits)) is not None:
            interval = facts.interval(exact)
            if within(interval, LIMITS[result.type]) and len(exact[0]) <= _MOST_TERMS:
                self.forms[result] = exact
            else:
                self.unknown(result, interval)
            return None

        x, y = self.interval(left), self.interval(right)
        same = None
        if opcode is ops.MINIMUM or opcode is ops.MAXIMUM:
            for low, high in ((left, right), (right, left)):
                if facts.at_most(plus(self.form(low), self.form(high), -1), 0):
                    same = low if opcode is ops.MINIMUM else high
        elif opcode is ops.REMAINDER and x[0] >= 0 and facts.at_most(plus(a, b, -1), -1):
            same = left
        if same is not None:
            self.forms[result] = self.form(same)
            return same
        picks = opcode is ops.MINIMUM or opcode is ops.MAXIMUM
        form = self.unknown(result, _interval_of(opcode, x, y, result.type.bits), (a, b) if picks else ())
        if picks:
            for side in (a, b):
                facts.learn(plus(form, side, -1) if opcode is ops.MINIMUM else plus(side, form, -1), 0)
        elif opcode is ops.REMAINDER and y[0] > 0:
            facts.learn(plus(form, b, -1), -1)
        elif min(x[0], y[0]) >= 0 and (opcode is ops.DIVIDE or opcode is ops.SHIFT_RIGHT and y[1] < result.type.bits):
            for factor in {1, max(y[0], 1) if opcode is ops.DIVIDE else 1 << y[0]}:
                facts.learn(plus(plus(ZERO, form, factor), a, -1), 0)
        return None

    # Conditions.

    def compared(self, value: Value) -> Linear:
        """A conversion that might have wrapped where it was made may be known by now not to have."""
        definition = self._definitions.get(value)
        if definition is not None and definition.opcode in (ops.CONVERT, ops.BITCAST):
            source = definition.operands[0]
            if source.type in LIMITS and within(self.interval(source), LIMITS[value.type]):
                return self.form(source)
        return self.form(value)

    def _difference(self, comparison: Operation) -> Linear | None:
        left, right = comparison.operands
        return plus(self.compared(left), self.compared(right), -1) if left.type in LIMITS else None

    def _unwrapped(self, fits: Operation) -> tuple[Linear | None, Interval | None]:
        """Return the form, if it is linear, and the bounds of the result that a `fits` asks about."""
        opcode, (left, right) = ops.OVERFLOWING[fits.attributes["of"]], fits.operands
        if (form := _form_of(opcode, self.form(left), self.form(right), left.type.bits)) is not None:
            return form, self.facts.interval(form)
        return None, _interval_of(opcode, self.interval(left), self.interval(right), left.type.bits)

    def decide(self, condition: Value, depth: int = _DEEPEST) -> bool | None:
        """Return a bool's value, if it can be proved here."""
        if isinstance(condition, Constant):
            return bool(condition.value)
        if condition in self._truths:
            return self._truths[condition]
        if not depth or (definition := self._definitions.get(condition)) is None:
            return None
        opcode = definition.opcode
        if opcode is ops.FITS:
            interval = self._unwrapped(definition)[1]
            return True if interval and within(interval, LIMITS[types.I64]) else None
        if opcode in ops.COMPARISONS and (difference := self._difference(definition)) is not None:
            at_most, opposite = self.facts.at_most, plus(ZERO, difference, -1)
            if opcode is ops.LESS or opcode is ops.LESS_EQUAL:
                strict = opcode is ops.LESS
                return True if at_most(difference, -strict) else False if at_most(opposite, strict - 1) else None
            if at_most(difference, -1) or at_most(opposite, -1):
                return opcode is ops.NOT_EQUAL
            return opcode is ops.EQUAL if self.facts.interval(difference) == (0, 0) else None
        if opcode in (ops.AND, ops.OR, ops.XOR, ops.SELECT):
            truths = [self.decide(operand, depth - 1) for operand in definition.operands]
            if opcode is ops.SELECT:
                return truths[2 - truths[0]] if truths[0] is not None else truths[1] if truths[1] is truths[2] else None
            if opcode is not ops.XOR and (opcode is ops.OR) in truths:
                return opcode is ops.OR
            if None not in truths:
                return truths[0] != truths[1] if opcode is ops.XOR else truths[0]
        return None

    def assume(self, condition: Value, truth: bool, depth: int = _DEEPEST) -> None:
        """Take a bool's value as known from here on."""
        if isinstance(condition, Constant) or condition in self._truths:
            return
        self.facts.remember(self._truths, condition, truth)
        if not depth or (definition := self._definitions.get(condition)) is None:
            return
        opcode, operands = definition.opcode, definition.operands
        if opcode is (ops.AND if truth else ops.OR):
            for operand in operands:
                self.assume(operand, truth, depth - 1)
        elif opcode is ops.XOR and isinstance(operands[1], Constant):
            self.assume(operands[0], truth != operands[1].value, depth - 1)
        elif opcode is ops.SELECT and (first := self.decide(operands[0])) is not None:
            self.assume(operands[2 - first], truth, depth - 1)
        elif opcode is ops.FITS and truth and (form := self._unwrapped(definition)[0]) is not None:
            self.facts.learn(form, types.I64.maximum)
            self.facts.learn(plus(ZERO, form, -1), -types.I64.minimum)
        elif opcode in ops.COMPARISONS and operands[0].type in LIMITS:
            if truth and opcode in (ops.LESS, ops.LESS_EQUAL):
                self._learn_sign(*operands)
            self._learn(opcode, plus(self.compared(operands[0]), self.compared(operands[1]), -1), truth)

    def _learn_sign(self, lesser: Value, greater: Value) -> None:
        """A signed number that is small as an unsigned one is not negative."""
        definition = self._definitions.get(lesser)
        if definition and definition.opcode in (ops.CONVERT, ops.BITCAST) and lesser.type.kind == "unsigned":
            source = definition.operands[0]
            if source.type.kind == "signed" and source.type.bits <= lesser.type.bits:
                if self.interval(greater)[1] <= source.type.maximum:
                    self.facts.learn(plus(ZERO, self.form(source), -1), 0)

    def _learn(self, opcode: Opcode, difference: Linear, truth: bool) -> None:
        learn, opposite = self.facts.learn, plus(ZERO, difference, -1)
        if opcode is ops.LESS or opcode is ops.LESS_EQUAL:
            learn(difference if truth else opposite, -((opcode is ops.LESS) == truth))
        elif (opcode is ops.EQUAL) == truth:
            learn(difference, 0)
            learn(opposite, 0)
        else:
            for side in (difference, opposite):
                if self.facts.interval(side)[1] == 0:
                    learn(side, -1)
