"""Gives the reverse sweep the values of the forward sweep: recomputed where that is cheap, and saved otherwise."""

from __future__ import annotations

import collections
from collections.abc import Callable

from bytewarp.lowering.analysis.sums import running_sum_steps
from bytewarp.lowering.gradients.activity import Activity
from bytewarp.lowering.gradients.code import Code, Variable
from bytewarp.lowering.gradients.structure import Structure
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Block, Function, Operation, Value

_MAX_DEPTH = 48
"""The longest chain of operations that is recomputed, which keeps the code in proportion to the kernel's."""


class Primals:
    """A saved value is assigned to a variable at the end of a block. In a loop, the old one first goes on the tape."""

    def __init__(
        self,
        function: Function,
        structure: Structure,
        activity: Activity,
        may_repeat: Callable[[Operation, Block], bool],
    ) -> None:
        """`may_repeat` says whether an operation without effects can run again in the mirror image of a block."""
        self._structure, self._may_repeat = structure, may_repeat
        steps = running_sum_steps(function) if structure.loops else {}  # One may yet be fused, and its copy not.
        self.saved: dict[Block, dict[Value, Variable]] = collections.defaultdict(dict)
        self._depths: dict[Value, int] = {}
        """The values that are recomputed. Outside loops, saving one costs only a register."""
        for operation in (
            it for block in structure.flow.blocks if block in structure.innermost for it in block.operations
        ):
            if activity.can_repeat(operation) and operation not in steps:
                depth = 1 + max((self._depths.get(it, 0) for it in operation.operands), default=0)
                self._depths.update(dict.fromkeys(operation.results if depth <= _MAX_DEPTH else (), depth))

    def fetch(self, code: Code, reader: Block, known: dict[Value, Value], value: Value) -> Value:
        """Return a value as it was when the forward sweep last left `reader`. `known` has those that `code` has."""
        structure = self._structure
        home = structure.homes.get(value)
        if home is None or home is structure.flow.blocks[0]:
            return value
        if value in known:
            return known[value]
        if not structure.encloses(home, reader):
            known[value] = self._save(code, value, self._after_loops(home, reader))
        elif value in self._depths and self._may_repeat(operation := structure.definitions[value], reader):
            for operand in operation.operands:
                self.fetch(code, reader, known, operand)
            code.repeat(operation, known)
        elif induction := structure.induction(value):
            first, step = (self.fetch(code, reader, known, it) for it in induction)
            count = code.convert(code.get(structure.loops[home].iteration), value.type)
            known[value] = code.emit(ops.ADD, first, code.emit(ops.MULTIPLY, count, step))
        else:
            known[value] = self._save(code, value, home)
        return known[value]

    def _save(self, code: Code, value: Value, block: Block) -> Value:
        return code.get(self.saved[block].setdefault(value, Variable(value.type)))

    def _after_loops(self, home: Block, reader: Block) -> Block:
        """Return the first block on every way from `home` to `reader` that is in no loop which ends between them."""
        found = block = reader
        while block is not home:
            found = block if self._structure.encloses(block, reader) else found
            block = self._structure.flow.parent[block]
        return found
