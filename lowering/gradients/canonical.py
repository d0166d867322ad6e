"""Rewrites a kernel so that more of its values can be recomputed, and so that they round the same when they are."""

from __future__ import annotations

from collections.abc import Mapping

from bytewarp.lowering.analysis.accesses import is_tile_operation
from bytewarp.lowering.analysis.symbols import Subject
from bytewarp.lowering.analysis.written import written_parameters
from bytewarp.lowering.gradients.code import Code
from bytewarp.lowering.gradients.collectives import join_shuffles
from bytewarp.lowering.intrinsic import Intrinsic
from bytewarp.lowering.passes import fuse_multiply_add, simplify
from bytewarp.lowering.passes.branches import choose_edge
from bytewarp.lowering.passes.cursor import is_speculable, rewrite
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.flow import incoming_edges
from bytewarp.tracer.mir.ir import Block, Edge, Module, Operation, Value
from bytewarp.tracer.types import BOOL, I64

_MAX_SPECULATED = 8


def canonicalise(module: Module, aliases: Mapping[Value, Value]) -> None:
    """`aliases` maps the pointer of each array argument to that of the first which is the same array."""
    function = module.kernel
    join_shuffles(function)
    for block in function.blocks:
        block.operations = [it for it in block.operations if it.opcode is not ops.PRINT]
    simplify(module)
    # Fused later, a condition could hold in one sweep and fail in the other.
    fuse_multiply_add(module)
    for operation in function.operations():
        if "contract" in operation.attributes:
            operation.attributes = {name: it for name, it in operation.attributes.items() if name != "contract"}
    subject = Subject(module)
    _fold_ranges(module, subject)
    simplify(module)
    while _convert_branches(module, subject):
        simplify(module)
    _merge_loads(module, aliases)


def _fold_ranges(module: Module, subject: Subject) -> None:
    """Checks are kept, since the proofs about addresses build on them."""
    ranges = subject.ranges
    checked = {it.operands[0] for it in module.kernel.operations() if it.opcode in (ops.CHECK, ops.ASSUME)}
    for at in rewrite(module.kernel):
        operation, results = at.operation, at.operation.results
        if operation.opcode is ops.BRANCH and operation in ranges.decided:
            choose_edge(operation, ranges.decided[operation])
        elif results and results[0] in ranges.equal and results[0] not in checked:
            at.replace(at.current(ranges.equal[results[0]]))


def _convert_branches(module: Module, subject: Subject) -> bool:
    """Replace branches between cheap values by selects, which need nothing saved. Say if there were any."""
    changed, incoming = False, incoming_edges(module.kernel.blocks)

    def is_cheap(operation: Operation) -> bool:
        if "overflow" in operation.attributes:
            return operation.opcode in (ops.ADD, ops.SUBTRACT) and not subject.may_wrap(operation)
        # A formula's test for a special case must stay on its path.
        is_plain = operation.opcode not in (ops.EQUAL, ops.NOT_EQUAL, ops.MATH, ops.DIVIDE, ops.BITCAST)
        return is_plain and not isinstance(operation.opcode, Intrinsic) and is_speculable(operation)

    def arm(edge: Edge) -> tuple[list[Operation], Edge]:
        *body, last = edge.target.operations
        is_own = len(incoming[edge.target]) == 1 and not edge.arguments and last.opcode is ops.JUMP
        is_short = is_own and len(body) <= _MAX_SPECULATED and all(map(is_cheap, body))
        return (body, last.edges[0]) if is_short else ([], edge)

    for block in reversed(module.kernel.blocks):
        if (last := block.terminator).opcode is not ops.BRANCH:
            continue
        (first, if_true), (second, if_false) = map(arm, last.edges)
        pairs = list(zip(if_true.arguments, if_false.arguments, strict=False))
        are_numbers = all(a is b or a.type.is_float or a.type in (I64, BOOL) for a, b in pairs)
        if if_true.target is if_false.target and are_numbers:
            for operation in (*first, *second):
                operation.attributes = {name: it for name, it in operation.attributes.items() if name != "overflow"}
            block.operations[-1:] = *first, *second
            changed, code = True, Code(block, last.location)
            code.jump(if_true.target, *[a if a is b else code.emit(ops.SELECT, *last.operands, a, b) for a, b in pairs])
    return changed


def _merge_loads(module: Module, aliases: Mapping[Value, Value]) -> None:
    """Load each element of an unchanging argument once, so that its gradient is summed in a register."""
    subject, parameters = Subject(module), module.kernel.parameters
    written = {aliases.get(parameters[position]) for position in written_parameters(module)}
    seen: dict[object, tuple[Block, Operation]] = {}
    for at in rewrite(module.kernel):
        load = at.operation
        if is_tile_operation(load):  # What a function of elements loads is not there for the code after it.
            seen.clear()
        elif load.opcode is ops.LOAD:
            if all(it in aliases and aliases[it] not in written for it in subject.origins.of(load.operands[0])):
                key = load.operands[0], *[it.type for it in load.results]
                if key in seen and subject.flow.dominates(seen[key][0], at.block):
                    at.replace(*seen[key][1].results)
                else:
                    seen[key] = at.block, load
