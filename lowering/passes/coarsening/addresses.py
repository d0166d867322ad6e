"""How integers and addresses change from one lane to the next, and how the addresses are aligned."""

from __future__ import annotations

import math
from typing import NamedTuple

from bytewarp.lowering.analysis.facts import ZERO, Linear, Terms, plus
from bytewarp.lowering.passes.coarsening.positions import position_along
from bytewarp.lowering.passes.forms import LinearForms
from bytewarp.lowering.requests import VECTOR_BYTES, request_alignment, request_value
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Block, Constant, Module, Operation, Value
from bytewarp.tracer.types import Type

_MAX_STRIDE = 4
"""A stride of up to this many elements, such as a pixel's channels, is compiled in."""
_GLOBAL_ID = 0
"""The atom that stands for `global_id(axis)`."""


class Stream(NamedTuple):
    """Accesses to one type of element, whose addresses differ only by a constant number of elements."""

    base: Value
    terms: Terms
    type: Type
    phase: int


class Access(NamedTuple):
    """A load or a store: `length` elements, the first at `offset` bytes from where the stream's terms lead."""

    operation: Operation
    stream: Stream
    offset: int
    length: int

    @property
    def offsets(self) -> range:
        size = self.stream.type.size
        return range(self.offset, self.offset + self.length * size, size)


class Addresses(LinearForms):
    """Linear forms in which `global_id(axis)` is an atom of its own.

    An address needs a form of its low bits: a lane may have to compute one for a branch that only its neighbour takes.
    """

    def __init__(self, module: Module, blocks: list[Block], axis: int) -> None:
        self._module, self.axis = module, axis
        super().__init__({result: it for block in blocks for it in block.operations for result in it.results})
        self.varying = {parameter for block in blocks[1:] for parameter in block.parameters}
        """The values that may differ between lanes."""
        for result, operation in self.definitions.items():
            if self._position(result) in ("global_id", "block_idx") or not self.varying.isdisjoint(operation.operands):
                self.varying.add(result)

    def access(self, operation: Operation) -> Access:
        pointer, *stored = operation.operands
        elements, form = stored or operation.results, ZERO
        while (offset := self.definitions.get(pointer)) and offset.opcode is ops.OFFSET:
            pointer, index = offset.operands
            bits = 32 if "small" in offset.attributes else 64
            form = plus(form, self.form(index, bits), offset.attributes["scale"])
        type = elements[0].type
        return Access(operation, Stream(pointer, form[0], type, form[1] % type.size), form[1], len(elements))

    def step(self, stream: Stream) -> int | None:
        """Return the bytes from one thread's address to its neighbour's, if that is a constant."""
        values = [stream.base, *(self._atoms[atom] for atom, _ in stream.terms if atom != _GLOBAL_ID)]
        return dict(stream.terms).get(_GLOBAL_ID, 0) if self.varying.isdisjoint(values) else None

    def alignment(self, stream: Stream, width: int) -> int:
        """Return the alignment, up to a vector's, of where the terms lead in each thread at a multiple of `width`."""
        alignment = request_alignment(self._module, stream.base, VECTOR_BYTES)
        for atom, coefficient in stream.terms:
            limit = alignment // math.gcd(alignment, coefficient)
            divisor = width if atom == _GLOBAL_ID else self._divisor(self._atoms[atom], limit)
            alignment = math.gcd(alignment, coefficient * divisor)
        return alignment

    def may_alias(self, one: Stream, other: Stream) -> bool:
        parameters = zip(self._module.kernel.parameters, self._module.parameters, strict=True)
        apart = {value for value, parameter in parameters if parameter.exclusive}
        apart |= {value for value, operation in self.definitions.items() if operation.opcode is ops.TABLE}
        return one.base is other.base or not apart.issuperset((one.base, other.base))

    def is_monotonic(self, condition: Value) -> bool:
        """Say whether a condition that is the same in the first lane and the last is so in all lanes."""
        if condition not in self.varying:
            return True
        comparison = self.definitions.get(condition)
        if comparison is None or comparison.opcode not in (ops.LESS, ops.LESS_EQUAL):
            return False
        atoms = [atom for operand in comparison.operands for atom, _ in self.form(operand, None)[0]]
        return all(atom == _GLOBAL_ID or self._is_linear(self._atoms[atom]) for atom in atoms)

    def upper_bound(self, condition: Value, holds: bool) -> int | None:
        """Return the position of a parameter that `global_id` stays about below, if a condition has this outcome."""
        comparison, parameters = self.definitions.get(condition), self._module.kernel.parameters
        if comparison is None or comparison.opcode not in (ops.LESS, ops.LESS_EQUAL):
            return None
        low, high = (self.form(operand, None) for operand in comparison.operands[:: 1 if holds else -1])
        match plus(low, high, -1)[0]:
            case ((first, 1), (atom, -1)) if first == _GLOBAL_ID and self._atoms[atom] in parameters:
                return parameters.index(self._atoms[atom])
        return None

    def _is_linear(self, value: Value) -> bool:
        return value not in self.varying or self._position(value) is not None

    def _position(self, value: Value) -> str | None:
        return position_along(self.axis, self.definitions[value]) if value in self.definitions else None

    def _sum(self, value: Value, bits: int | None) -> Linear | None:
        return (((_GLOBAL_ID, 1),), 0) if self._position(value) == "global_id" else super()._sum(value, bits)

    def _is_nonnegative(self, value: Value) -> bool:
        return self._position(value) is not None

    def _coefficient(self, form: Linear, factor: Value) -> int | None:
        is_stride = isinstance(factor, Constant) or _GLOBAL_ID in dict(form[0])
        return request_value(self._module, factor, _MAX_STRIDE) if is_stride else None

    def _divisor(self, value: Value, limit: int) -> int:
        """Return a power of two up to `limit` that divides an integer."""
        if limit == 1 or not value.type.is_integer:
            return 1
        if isinstance(value, Constant):
            return math.gcd(value.value, limit)
        if (operation := self.definitions.get(value)) is None:
            return request_alignment(self._module, value, limit)
        opcode, operands = operation.opcode, operation.operands
        if opcode is ops.CONVERT:
            return self._divisor(operands[0], limit)
        if opcode not in (ops.ADD, ops.SUBTRACT, ops.MULTIPLY, ops.AND):
            return 1
        last = self._divisor(operands[1], limit)  # A constant comes last, and may spare a request.
        if opcode is ops.MULTIPLY:
            return last * self._divisor(operands[0], limit // last)
        return last if opcode is ops.AND else self._divisor(operands[0], last)
