"""Finds the powers of two that divide addresses and integers, and asks the launcher where that decides."""

from __future__ import annotations

import collections
import itertools
import math
import operator
from collections.abc import Callable

from bytewarp.lowering.analysis.written import transfers
from bytewarp.lowering.requests import VECTOR_BYTES, request_alignment
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Constant, Module, Opcode, Operation, Value
from bytewarp.tracer.requests import Question
from bytewarp.tracer.types import I32

Residues = frozenset[int]
"""What a number may leave when it is divided by `VECTOR_BYTES`."""

_ANY, _ZERO = frozenset(range(VECTOR_BYTES)), frozenset({0})
_MODULAR: dict[Opcode, Callable[[int, int], int]] = {
    ops.ADD: operator.add,
    ops.SUBTRACT: operator.sub,
    ops.MULTIPLY: operator.mul,
    ops.AND: operator.and_,
    ops.OR: operator.or_,
    ops.XOR: operator.xor,
}


class Alignments:
    def __init__(self, module: Module) -> None:
        self._module = module
        self._definitions: dict[Value, Operation] = {}
        self._sources: dict[Value, list[Value]] = collections.defaultdict(list)
        for operation in module.kernel.operations():
            self._definitions.update(dict.fromkeys(operation.results, operation))
            for target, source in transfers(operation, module) if operation.edges else ():
                self._sources[target].append(source)
        self._known = {
            value: _multiples(parameter.alignment)
            for value, parameter in zip(module.kernel.parameters, module.parameters, strict=True)
        }

    def of(self, value: Value, wanted: int = VECTOR_BYTES) -> int:
        """Return a power of two up to `wanted` that divides a value. It asks only what changes the answer."""
        residues, parameters = self._solve(value)
        if math.gcd(wanted, *residues) < wanted:
            known, best = self._known, self._known | dict.fromkeys(parameters, _ZERO)
            self._known = best
            reachable = math.gcd(wanted, *self._solve(value)[0])
            for parameter in parameters:
                best[parameter] = known[parameter]
                if math.gcd(wanted, *self._solve(value)[0]) < reachable:
                    best[parameter] = _multiples(request_alignment(self._module, parameter, wanted))
                    reachable = math.gcd(wanted, *self._solve(value)[0])
            residues = self._solve(value)[0]
        return math.gcd(wanted, *residues)

    def reaches(self, extent: Value, least: int) -> bool:
        """Say whether an extent is an argument's own, and at least so long in the launches of this variant."""
        made, parameters = self._definitions.get(extent), self._module.kernel.parameters
        extent = made.operands[0] if made and made.opcode is ops.CONVERT and made.operands[0].type is I32 else extent
        return extent in parameters and bool(
            self._module.requests.ask(Question("at_least", parameters.index(extent), least))
        )

    def _solve(self, root: Value) -> tuple[Residues, list[Value]]:
        """Return a value's residues, and the kernel's parameters that they follow from."""
        found: dict[Value, Residues] = {root: frozenset()}
        order = [root]

        def look_up(value: Value) -> Residues:
            if value not in found:
                found[value] = frozenset()
                order.append(value)
            return found[value]

        for value in order:  # The list grows.
            self._step(value, look_up)
        changed = True
        while changed:
            changed = False
            for value in reversed(order):
                if (residues := found[value] | self._step(value, look_up)) != found[value]:
                    found[value], changed = residues, True
        return found[root], [value for value in order if value in self._known]

    def _step(self, value: Value, look_up: Callable[[Value], Residues]) -> Residues:
        if not (value.type.is_integer or value.type.is_pointer):
            return _ANY
        if isinstance(value, Constant):
            return frozenset({value.value % VECTOR_BYTES})
        if (operation := self._definitions.get(value)) is None:
            return self._known.get(value) or frozenset().union(*map(look_up, self._sources[value]))
        opcode, operands = operation.opcode, operation.operands
        if opcode in (ops.SHARED, ops.TABLE):
            return _multiples(operation.attributes["alignment"])
        if opcode in (ops.SELECT, ops.MINIMUM, ops.MAXIMUM, ops.CONVERT):
            return frozenset().union(*map(look_up, operands[opcode is ops.SELECT :]))
        if opcode is ops.SHIFT_LEFT and isinstance(shift := operands[1], Constant):
            return frozenset((left << shift.value % 64) % VECTOR_BYTES for left in look_up(operands[0]))
        if (opcode not in _MODULAR and opcode is not ops.OFFSET) or operation.attributes.get("overflow") == "saturate":
            return _ANY
        combine, scale = _MODULAR.get(opcode, operator.add), operation.attributes.get("scale", 1)
        pairs = itertools.product(*map(look_up, operands))
        return frozenset(combine(left, right * scale) % VECTOR_BYTES for left, right in pairs)


def _multiples(alignment: int) -> Residues:
    return frozenset(range(0, VECTOR_BYTES, alignment))
