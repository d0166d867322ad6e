"""Describes an index as a linear function of loop counters, and writes the test that covers all of its values."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

from bytewarp.lowering.analysis.loops import Counter
from bytewarp.lowering.passes.code import Code
from bytewarp.lowering.passes.folding import wrapped
from bytewarp.lowering.passes.forms import is_wide
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Constant, Operation, Value
from bytewarp.tracer.types import I32, I64, U32, U64, Type

_SMALL = 1 << 31
_MAX_TERMS = 4
"""So many products of two small numbers add up to less than 2**64."""


class Term(NamedTuple):
    """A counter times a constant, and times values that the loops do not change."""

    counter: Counter
    constant: int
    factors: tuple[Value, ...]


class Index(NamedTuple):
    """A check holds if `value` lies from 0 up to `limit`, and fits a signed number of so many `bits`."""

    value: Value
    limit: Value
    bits: int
    terms: list[Term]
    wraps: list[Operation]
    """The selects that make a negative index count from the end. They then give their last operand."""

    @property
    def is_tight(self) -> bool:
        """Whether a test of its range fails only if the check would."""
        counters = {term.counter for term in self.terms if not term.factors}
        return not self.wraps and len(counters) == len(self.terms)


class Indices(NamedTuple):
    """The operations of a nest of loops, and those of its values that may differ between iterations."""

    definitions: Mapping[Value, Operation]
    varying: Collection[Value]

    def describe(self, condition: Value, counters: Mapping[Value, Counter]) -> Index | None:
        comparison = self.definitions.get(condition)
        if comparison is None or comparison.opcode is not ops.LESS:
            return None
        value, limit = comparison.operands
        if not is_wide(value) or limit in self.varying:
            return None
        bits, wraps = value.type.bits, []
        while made := self.definitions.get(value):
            if self._is_wrap(made):
                wraps.append(made)
            elif made.opcode is not ops.CONVERT or not is_wide(made.operands[0]):
                break
            value = made.operands[-1]
            bits = min(bits, value.type.bits)
        terms = self._terms(value, value.type.bits, counters)
        return None if terms is None else Index(value, limit, bits, terms, wraps)

    def _is_wrap(self, operation: Operation) -> bool:
        test = self.definitions.get(operation.operands[0]) if operation.opcode is ops.SELECT else None
        if test is None or test.opcode is not ops.LESS:
            return False
        tested, zero, other = map(self._unwidened, (*test.operands, operation.operands[2]))
        return isinstance(zero, Constant) and zero.value == 0 and tested is other

    def _unwidened(self, value: Value) -> Value:
        made = self.definitions.get(value)
        if made and made.opcode is ops.CONVERT and value.type is I64 and made.operands[0].type is I32:
            return made.operands[0]
        return value

    def _terms(self, value: Value, bits: int, counters: Mapping[Value, Counter]) -> list[Term] | None:
        """Return how a value's low bits change with the counters, or None if that is not linear."""
        if value not in self.varying:
            return []
        if value in counters:
            return [Term(counters[value], 1, ())]
        made = self.definitions.get(value)
        if made is None or not is_wide(value):
            return None
        opcode, operands, is_whole = made.opcode, made.operands, value.type.bits >= bits
        if opcode is ops.CONVERT:
            (source,) = operands  # The test requires that a counter which may lose its sign is not negative.
            keeps = source.type is I32 and source in counters and not counters[source].keeps_sign
            return self._terms(source, bits, counters) if keeps or is_whole and is_wide(source) else None
        if opcode not in (ops.ADD, ops.SUBTRACT, ops.MULTIPLY) or not (is_whole or made.attributes.get("exact")):
            return None
        if (left := self._terms(operands[0], bits, counters)) is None:
            return None
        if (right := self._terms(operands[1], bits, counters)) is None or len(left) + len(right) > _MAX_TERMS:
            return None
        if opcode is not ops.MULTIPLY:
            return left + [it._replace(constant=-it.constant) if opcode is ops.SUBTRACT else it for it in right]
        if left and right:
            return None
        if isinstance(factor := operands[bool(left)], Constant):
            return [it._replace(constant=it.constant * factor.value) for it in left + right]
        return [it._replace(factors=(*it.factors, factor)) for it in left + right]


class Test:
    """Code that goes before a nest. Where all its `conditions` hold, so does each added check in every iteration."""

    def __init__(self, code: Code, indices: Indices) -> None:
        self.code, self._indices = code, indices
        self.conditions: list[Value] = []
        self._copies: dict[Value, Value] = {}
        self._distances: dict[Counter, Value] = {}

    def add_invariant(self, condition: Value) -> None:
        self.conditions.append(self._early(condition))

    def add_index(self, index: Index) -> None:
        """Test the least value, and that the range's width fits above it. Nothing between can then have wrapped."""
        code, type = self.code, U32 if index.value.type.bits == 32 else U64
        least = self._first_value(index.value, type, {term.counter.value: term.counter for term in index.terms})
        width: Value = Constant(U64, 0)
        for counter, constant, factors in index.terms:
            slope: Value = wrapped(type, abs(constant))
            for factor in factors:
                slope = code.emit(ops.MULTIPLY, code.convert(self._early(factor), type), slope)
            self.conditions.append(code.emit(ops.LESS, slope, _SMALL))
            reach = code.emit(ops.MULTIPLY, self._distance(counter), code.convert(slope, U64))
            width = code.emit(ops.ADD, reach, width)
            least = code.emit(ops.SUBTRACT, least, code.convert(reach, type)) if constant < 0 else least
        if (limit := self._early(index.limit)).type.kind == "signed":
            self.conditions.append(code.emit(ops.LESS_EQUAL, Constant(limit.type, 0), limit))
        least, limit = code.convert(least, U64), code.emit(ops.MINIMUM, code.convert(limit, U64), 1 << index.bits - 1)
        room = code.emit(ops.SUBTRACT, limit, least)
        self.conditions += [code.emit(ops.LESS, least, limit), code.emit(ops.LESS, width, room)]

    def _first_value(self, value: Value, type: Type, counters: Mapping[Value, Counter]) -> Value:
        """Compute a linear value in `type`, with each counter at its start."""
        if value not in self._indices.varying or value in counters:
            return self.code.convert(self._early(counters[value].first if value in counters else value), type)
        made = self._indices.definitions[value]
        operands = [self._first_value(operand, type, counters) for operand in made.operands]
        return operands[0] if made.opcode is ops.CONVERT else self.code.emit(made.opcode, *operands)

    def _distance(self, counter: Counter) -> Value:
        """Return how far a counter's last value is from its first."""
        if counter not in self._distances:
            code = self.code
            first, stop = (code.convert(self._early(it), I64) for it in (counter.first, counter.stop))
            if not counter.keeps_sign:
                self.conditions.append(code.emit(ops.LESS_EQUAL, Constant(I64, 0), first))
            reach = code.convert(code.emit(ops.SUBTRACT, code.emit(ops.SUBTRACT, stop, first), 1), U64)
            self.conditions.append(code.emit(ops.LESS, reach, _SMALL))
            step = code.convert(counter.step, U64)
            self._distances[counter] = code.emit(ops.SUBTRACT, reach, code.emit(ops.REMAINDER, reach, step))
        return self._distances[counter]

    def _early(self, value: Value) -> Value:
        return self.code.recompute(value, self._indices.definitions, self._copies)
