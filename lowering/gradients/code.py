"""Appends operations to blocks, with mutable variables that `promote_variables` then turns into SSA values."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any, Unpack

from bytewarp.lowering.intrinsic import Declaration, Expansion, Intrinsic
from bytewarp.lowering.passes import code
from bytewarp.lowering.passes.cursor import clone, substitute
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.flow import Flow
from bytewarp.tracer.mir.ir import Block, Constant, Edge, Function, Opcode, Operation, Value, zero
from bytewarp.tracer.types import I32, Type

_GET = Opcode("get_variable", doc="The value of the attribute `variable`.")
_SET = Opcode("set_variable", doc="Assigns the operand to the attribute `variable`.")


class Variable:
    """A mutable value of one thread."""

    def __init__(self, type: Type, initial: Value | None = None) -> None:
        self.type, self.initial = type, initial or zero(type)


class Code(code.Code):
    """Also writes what the sweeps need: sums of gradients, accesses and variables."""

    def add(self, left: Value, right: Value) -> Value:
        """Add two gradients. A product may be fused into the sum."""
        return self.emit(ops.ADD, left, right, contract=True)

    def offset(self, pointer: Value, count: int, scale: int) -> Value:
        return self.emit(ops.OFFSET, pointer, Constant(I32, count), scale=scale) if count else pointer

    def load(self, pointer: Value, type: Type, **attributes: Any) -> Value:
        return self.emit(ops.LOAD, pointer, type=type, alignment=type.size, **attributes)

    def store(self, pointer: Value, value: Value) -> None:
        self.append(ops.STORE, [pointer, value], alignment=value.type.size)

    def get(self, variable: Variable) -> Value:
        return self.emit(_GET, type=variable.type, variable=variable)

    def set(self, variable: Variable, value: Value) -> None:
        self.append(_SET, [value], variable=variable)

    def jump(self, target: Block, *arguments: Value) -> None:
        self.end(ops.JUMP, Edge(target, list(arguments)))

    def branch(self, condition: Value, if_true: Block, if_false: Block) -> None:
        self.end(ops.BRANCH, Edge(if_true), Edge(if_false), condition=condition)

    def repeat(self, operation: Operation, known: dict[Value, Value]) -> None:
        """Append a copy of an operation of the forward sweep, which has checked it for overflow."""
        self.block.operations.append(copy := clone(operation, known))
        if copy.attributes.get("overflow") == "fail":
            del copy.attributes["overflow"]


def variable_read(operation: Operation) -> Variable | None:
    return operation.attributes["variable"] if operation.opcode is _GET else None


def variable_assigned(operation: Operation) -> Variable | None:
    return operation.attributes["variable"] if operation.opcode is _SET else None


def device_operation(function: Callable[..., Any], **declared: Unpack[Declaration]) -> Intrinsic:
    """Return an opcode that `expand` replaces by a function in device Python."""
    defaults: Declaration = {"nvptx": Expansion(function), "cpu": Expansion(function)}
    return Intrinsic(function, **(defaults | declared))


def promote_variables(function: Function) -> None:
    """Replace variables by values, with a block parameter at each iterated dominance frontier of an assignment."""
    flow = Flow(function)
    frontiers: dict[Block, dict[Block, None]] = {block: {} for block in flow.blocks}
    assignments: dict[Variable, list[Block]] = collections.defaultdict(list)
    for block in flow.blocks:
        for source, _ in flow.incoming[block]:
            while source is not flow.parent[block]:
                frontiers[source][block], source = None, flow.parent[source]
        for operation in block.operations:
            if operation.opcode is _SET:
                assignments[operation.attributes["variable"]].append(block)

    merged: dict[Block, dict[Variable, Value]] = {block: {} for block in flow.blocks}
    for variable, blocks in assignments.items():
        while blocks:
            for join in frontiers[blocks.pop()]:
                if variable not in merged[join]:
                    merged[join][variable] = Value(variable.type)
                    join.parameters.append(merged[join][variable])
                    blocks.append(join)

    known = {block: dict(merged[block]) for block in flow.blocks}

    def current(variable: Variable, block: Block) -> Value:
        above = block
        while variable not in known[above] and above is not flow.blocks[0]:
            above = flow.parent[above]
        return known[block].setdefault(variable, known[above].get(variable, variable.initial))

    replacements: dict[Value, Value] = {}
    for block in flow.preorder:
        operations, block.operations = block.operations, []
        for operation in operations:
            substitute(operation, replacements)
            if operation.opcode is _GET:
                replacements[operation.result] = current(operation.attributes["variable"], block)
            elif operation.opcode is _SET:
                known[block][operation.attributes["variable"]] = operation.operands[0]
            else:
                block.operations.append(operation)
        for edge in block.terminator.edges:
            edge.arguments += [current(variable, block) for variable in merged[edge.target]]
    function.blocks = flow.blocks
