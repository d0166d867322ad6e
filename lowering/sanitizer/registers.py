"""Finds where ordinary code reads or writes the registers that `wgmma` takes as its accumulator or as A.

A register is an MIR value. A fence and a wait hand their operands on in the same registers.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable

from bytewarp.lowering.intrinsics.tensor import wgmma
from bytewarp.lowering.sanitizer.events import Event
from bytewarp.lowering.sanitizer.observation import probe
from bytewarp.lowering.sanitizer.problems import ProductProblem, Sites
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.flow import incoming_edges
from bytewarp.tracer.mir.ir import Block, Constant, Edge, Function, Operation, Value

_WGMMA = (wgmma.fence, wgmma.multiply, wgmma.commit, wgmma.wait)


class Registers:
    """Numbers the sets of registers that a function's products take."""

    def __init__(self, function: Function, sites: Sites) -> None:
        self._function, self._sites = function, sites
        self._made_by = {result: it for it in function.operations() for result in it.results}
        self._passed: dict[Value, list[Value]] = collections.defaultdict(list)
        for edges in incoming_edges(function.blocks).values():
            for _, edge in edges:
                for parameter, argument in zip(edge.target.parameters, edge.arguments, strict=True):
                    self._passed[parameter].append(argument)
        self._numbers: dict[frozenset[Value], int] = {}
        self._sets: dict[Value, list[int]] = collections.defaultdict(list)
        self._fragments: set[Value] = set()
        self.of_product = {it: self._number_operands(it) for it in function.operations() if it.opcode is wgmma.multiply}
        """The sets of the accumulator and of A, which is -1 if A is in shared memory."""

    def _number_operands(self, product: Operation) -> tuple[int, int]:
        count = len(product.results)
        sums, a = self._aliases(product.operands[:count], is_accumulator=True), product.operands[count + 2 :]
        if len(a) == 1:
            return self._number(sums), -1
        fragment = self._aliases(a, is_accumulator=False)
        self._fragments |= fragment
        return self._number(sums), self._number(fragment)

    def _aliases(self, values: list[Value], is_accumulator: bool) -> frozenset[Value]:
        """An accumulator keeps its registers along an edge, and a fence that names it settles all that came before."""
        reached, stack = set(), list(values)
        while stack:
            if (value := stack.pop()) in reached or isinstance(value, Constant):
                continue
            reached.add(value)
            if (source := self._made_by.get(value)) is None:
                stack += self._passed[value] if is_accumulator else ()
            elif source.opcode is wgmma.wait or source.opcode is wgmma.fence and not is_accumulator:
                stack.append(source.operands[source.results.index(value)])
        return frozenset(reached)

    def _number(self, values: frozenset[Value]) -> int:
        if values not in self._numbers:
            self._numbers[values] = len(self._numbers)
            for value in values:
                self._sets[value].append(self._numbers[values])
        return self._numbers[values]

    def _probes(self, at: Operation, verb: str, values: Iterable[Value], probed: set[int]) -> list[Operation]:
        numbers = sorted({number for value in values for number in self._sets.get(value, ())} - probed)
        probed.update(numbers)
        return [
            probe(at, Event.REGISTERS, self._sites.first(ProductProblem, verb, at.location, "the registers"), 0, number)
            for number in numbers
        ]

    def probe_uses(self) -> None:
        """Observe the first use of each set after each `wgmma` instruction, and each edge that writes a fragment."""
        for block in self._function.blocks.copy() if self.of_product else ():
            operations, block.operations, probed = block.operations, [], set[int]()
            for operation in operations:
                if operation.opcode in _WGMMA:
                    probed.clear()
                else:
                    block.operations += self._probes(operation, "reads", operation.operands, probed)
                    block.operations += self._probes(operation, "writes", operation.results, probed)
                block.operations.append(operation)
            for edge in block.terminator.edges:
                self._probe_edge(block.terminator, edge)

    def _probe_edge(self, terminator: Operation, edge: Edge) -> None:
        probes: list[Operation] = []
        probed: set[int] = set()
        for parameter, argument in zip(edge.target.parameters, edge.arguments, strict=True):
            if parameter in self._fragments and argument is not parameter:
                probes += self._probes(self._made_by.get(argument, terminator), "writes", [parameter], probed)
        if probes:
            jump = Operation(ops.JUMP, [], location=terminator.location, edges=(Edge(edge.target, edge.arguments),))
            edge.target, edge.arguments = Block([], [*probes, jump]), []
            self._function.blocks.append(edge.target)
