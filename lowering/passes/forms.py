"""Writes integers as linear forms, whose atoms are the values that are no sums."""

from __future__ import annotations

from collections.abc import Mapping

from bytewarp.lowering.analysis.facts import ZERO, Linear, plus
from bytewarp.lowering.passes.folding import wrapped
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Constant, Operation, Value
from bytewarp.tracer.types import I32, I64

_MAX_TERMS = 16
"""A longer sum is an atom, so that a chain of additions takes linear time."""


class LinearForms:
    """The forms of one function's values. Unlike those of range analysis, they can follow a sum that may wrap."""

    def __init__(self, definitions: Mapping[Value, Operation]) -> None:
        self.definitions = definitions
        self._atoms: dict[int, Value] = {}
        """The value of each atom. They count from 1."""
        self._numbers: dict[object, int] = {}
        self._forms: dict[tuple[Value, int | None], Linear] = {}

    def form(self, value: Value, bits: int | None) -> Linear:
        """Return a form that equals the value in its 32 or 64 low bits, or with None wherever it is computed."""
        if (value, bits) not in self._forms:
            found = self._sum(value, bits) if is_wide(value) else None
            terms, constant = found if found and len(found[0]) <= _MAX_TERMS else self._atom(value, bits)
            self._forms[value, bits] = terms, wrapped(I32 if bits == 32 else I64, constant).value if bits else constant
        return self._forms[value, bits]

    def _atom(self, value: Value, bits: int | None) -> Linear:
        key: object = value
        # Narrowing leaves copies of one product in several types.
        if bits == 32 and is_wide(value) and (made := self.definitions.get(value)) and made.opcode is ops.MULTIPLY:
            key = tuple(self.form(factor, bits) for factor in made.operands)
        atom = self._numbers.setdefault(key, len(self._numbers) + 1)
        self._atoms.setdefault(atom, value)
        return ((atom, 1),), 0

    def _sum(self, value: Value, bits: int | None) -> Linear | None:
        if isinstance(value, Constant):
            return (), value.value
        if (operation := self.definitions.get(value)) is None:
            return None
        opcode, operands = operation.opcode, operation.operands
        if opcode is ops.CONVERT and is_wide(source := operands[0]):
            keeps = source.type.bits == 32 and (value.type is I64 or self._is_nonnegative(source))
            return self.form(source, bits) if bits == 32 or keeps else None
        is_linear = value.type.bits >= bits if bits else "exact" in operation.attributes
        if opcode not in (ops.ADD, ops.SUBTRACT, ops.MULTIPLY) or not is_linear:
            return None
        if opcode is not ops.MULTIPLY:
            return plus(self.form(operands[0], bits), self.form(operands[1], bits), 1 if opcode is ops.ADD else -1)
        for term, factor in (operands, operands[::-1]):
            if (known := self._coefficient(form := self.form(term, bits), factor)) is not None:
                return plus(ZERO, form, known)
        return None

    def _is_nonnegative(self, value: Value) -> bool:
        """Say whether a 32-bit value is known to keep its value in any other wide type."""
        return False

    def _coefficient(self, form: Linear, factor: Value) -> int | None:
        """Return the value of a factor by which a form is multiplied, if it is known."""
        return factor.value if isinstance(factor, Constant) else None


def is_wide(value: Value) -> bool:
    return value.type.is_integer and value.type.bits >= 32
