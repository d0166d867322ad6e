"""How integers and addresses change from one lane to the next, and how the addresses are aligned."""

from __future__ import annotations

import math
from typing import NamedTuple

from bytewarp.lowering.analysis.facts import Linear, Terms, plus
from bytewarp.lowering.passes.coarsening.positions import position_along
from bytewarp.lowering.passes.folding import wrapped
from bytewarp.lowering.requests import VECTOR_BYTES, request_alignment, request_value
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Block, Constant, Module, Operation, Value
from bytewarp.tracer.types import I32, I64, U32, Type

_MAX_STRIDE = 4
"""A stride of up to this many elements, such as a pixel's channels, is compiled in."""
_GLOBAL_ID = 0
"""The atom that stands for `global_id(axis)`."""
_ZERO: Linear = (), 0


class Stream(NamedTuple):
    """Accesses to one type of element, whose addresses differ only by a constant number of elements."""

    base: Value
    terms: Terms
    type: Type
    phase: int


class Access(NamedTuple):
    """A load or a store: `count` elements, the first at `offset` bytes from where the stream's terms lead."""

    operation: Operation
    stream: Stream
    offset: int
    count: int

    @property
    def offsets(self) -> range:
        size = self.stream.type.size
        return range(self.offset, self.offset + self.count * size, size)


class Addresses:
    """Writes integers as linear forms, whose atoms are `global_id(axis)` and the values that are no sums."""

    def __init__(self, module: Module, blocks: list[Block], axis: int) -> None:
        self._module, self.axis = module, axis
        self.definitions = {result: it for block in blocks for it in block.operations for result in it.results}
        self.varying = {parameter for block in blocks[1:] for parameter in block.parameters}
        """The values that may differ between lanes."""
        for result, operation in self.definitions.items():
            if self._position(result) in ("global_id", "block_idx") or not self.varying.isdisjoint(operation.operands):
                self.varying.add(result)
        self._atoms: dict[int, Value] = {}
        self._numbers: dict[object, int] = {}
        self._forms: dict[tuple[Value, bool], Linear] = {}

    def access(self, operation: Operation) -> Access:
        pointer, *stored = operation.operands
        elements, form = stored or operation.results, _ZERO
        while (offset := self.definitions.get(pointer)) and offset.opcode is ops.OFFSET:
            pointer, index = offset.operands
            form = plus(form, self._form(index, "small" in offset.attributes), offset.attributes["scale"])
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
        atoms = [atom for operand in comparison.operands for atom, _ in self._form(operand, False)[0]]
        return all(atom == _GLOBAL_ID or self._is_linear(self._atoms[atom]) for atom in atoms)

    def _is_linear(self, value: Value) -> bool:
        return value not in self.varying or self._position(value) is not None

    def _position(self, value: Value) -> str | None:
        return position_along(self.axis, self.definitions[value]) if value in self.definitions else None

    def _form(self, value: Value, may_wrap: bool) -> Linear:
        """`may_wrap` is for an index into a small array, where the low 32 bits settle the distance between two."""
        if (value, may_wrap) not in self._forms:
            terms, constant = (self._sum(value, may_wrap) if _is_wide(value) else None) or self._atom(value, may_wrap)
            self._forms[value, may_wrap] = terms, wrapped(I32, constant).value if may_wrap else constant
        return self._forms[value, may_wrap]

    def _atom(self, value: Value, may_wrap: bool) -> Linear:
        key: object = value
        # Narrowing leaves copies of one product in several types.
        if may_wrap and _is_wide(value) and (product := self.definitions.get(value)) and product.opcode is ops.MULTIPLY:
            key = tuple(self._form(factor, may_wrap) for factor in product.operands)
        atom = self._numbers.setdefault(key, len(self._numbers) + 1)
        self._atoms.setdefault(atom, value)
        return ((atom, 1),), 0

    def _sum(self, value: Value, may_wrap: bool) -> Linear | None:
        if isinstance(value, Constant):
            return (), value.value
        if (operation := self.definitions.get(value)) is None:
            return None
        opcode, operands = operation.opcode, operation.operands
        if self._position(value) == "global_id":
            return ((_GLOBAL_ID, 1),), 0
        if opcode is ops.CONVERT and _is_wide(source := operands[0]):
            keeps = value.type is I64 and source.type.bits == 32 or value.type is U32 and self._position(source)
            return self._form(source, may_wrap) if may_wrap or keeps else None
        # A lane that skips an unsigned subtraction may still have to compute it, for a neighbour's address.
        exact = "exact" in operation.attributes and (opcode is not ops.SUBTRACT or value.type.kind == "signed")
        if opcode not in (ops.ADD, ops.SUBTRACT, ops.MULTIPLY) or not (may_wrap or exact):
            return None
        if opcode is not ops.MULTIPLY:
            left, right = (self._form(operand, may_wrap) for operand in operands)
            return plus(left, right, 1 if opcode is ops.ADD else -1)
        for term, factor in (operands, operands[::-1]):
            form = self._form(term, may_wrap)
            if isinstance(factor, Constant) or _GLOBAL_ID in dict(form[0]):
                if (known := request_value(self._module, factor, _MAX_STRIDE)) is not None:
                    return plus(_ZERO, form, known)
        return None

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


def _is_wide(value: Value) -> bool:
    return value.type.is_integer and value.type.bits >= 32


def covering_vectors(offsets: set[int], size: int, alignment: int) -> list[range]:
    """Return the fewest aligned vectors that hold the elements at these offsets, each as short as it can be."""
    return _vectors(offsets, size, alignment, exact=False)


def exact_vectors(offsets: set[int], size: int, alignment: int) -> list[range]:
    """Return the fewest aligned vectors that hold the elements at these offsets, and no others."""
    return _vectors(offsets, size, alignment, exact=True)


def _vectors(offsets: set[int], size: int, length: int, exact: bool) -> list[range]:
    if length <= size or any(offset % size for offset in offsets):
        return [range(offset, offset + size, size) for offset in sorted(offsets)]
    vectors = []
    for start in sorted({offset - offset % length for offset in offsets}):
        whole = range(start, start + length, size)
        inside = offsets.intersection(whole)
        fills = len(inside) == len(whole) if exact else min(inside) < start + length // 2 <= max(inside)
        vectors += [whole] if fills else _vectors(inside, size, length // 2, exact)
    return vectors
