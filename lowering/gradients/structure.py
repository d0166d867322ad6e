"""Puts control flow in the form that the reverse sweep retraces, and describes its loops."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from bytewarp.errors import CompileError
from bytewarp.lowering.gradients.code import Code, Variable
from bytewarp.lowering.passes.cursor import clone_blocks
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.flow import Flow, incoming_edges, reverse_postorder
from bytewarp.tracer.mir.ir import Block, Constant, Edge, Function, Operation, Value
from bytewarp.tracer.types import I64, U64


@dataclass(eq=False)
class Loop:
    """A loop that is entered by the jump that ends `preheader`, and repeated by the one that ends `latch`."""

    blocks: set[Block]
    preheader: Block
    latch: Block
    iteration: Variable = field(default_factory=lambda: Variable(I64))
    """How often the latch has been passed since the loop was entered."""


class TripCount(NamedTuple):
    """A loop that only ends when its counter, which goes from `first` by `step`, is no longer before `stop`."""

    first: Value
    stop: Value
    step: Value
    rises: bool

    def emit(self, code: Code) -> Value:
        low, high = (self.first, self.stop) if self.rises else (self.stop, self.first)
        step = self.step if self.rises else code.emit(ops.SUBTRACT, Constant(I64, 0), self.step)
        size, one = code.convert(code.emit(ops.MAXIMUM, step, Constant(I64, 1)), U64), Constant(U64, 1)
        gap = code.emit(ops.SUBTRACT, code.convert(code.emit(ops.SUBTRACT, high, low), U64), one)
        count = code.convert(code.emit(ops.ADD, code.emit(ops.DIVIDE, gap, size), one), I64)
        return code.emit(ops.SELECT, code.emit(ops.LESS, low, high), count, Constant(I64, 0))


def normalise(function: Function, joins_returns: bool = False) -> None:
    """Let only jumps lead to joins and pass arguments, and give each loop one preheader and one latch."""
    incoming = incoming_edges(function.blocks)
    for block in list(function.blocks):
        for edge in block.terminator.edges if block.terminator.opcode is ops.BRANCH else ():
            if edge.arguments or len(incoming[edge.target]) > 1:
                join_edges([edge], block.terminator)
    function.blocks = reverse_postorder(function)
    # A path that ends by itself turns round by itself, and need not remember which way it came.
    for last in (block.terminator for block in function.blocks if not joins_returns):
        if last.opcode is ops.JUMP and last.edges[0].target.operations[0].opcode is ops.RETURN:
            last.opcode, last.edges = ops.RETURN, ()
    flow = Flow(function)
    for header in flow.blocks:
        back = flow.back_edges(header)
        if not all(flow.dominates(header, source) for source, _ in back):
            raise CompileError("a loop with several entries has no derivative", "", header.terminator.location)
        for group in (back, [pair for pair in flow.incoming[header] if pair not in back]) if back else ():
            if len(group) > 1:
                join_edges([edge for _, edge in group], header.terminator)
    function.blocks = reverse_postorder(function)


def join_edges(edges: list[Edge], near: Operation) -> None:
    """Lead edges with one target through a new block."""
    columns = list(zip(*(edge.arguments for edge in edges), strict=True))
    parameters = {at: Value(column[0].type) for at, column in enumerate(columns) if len(set(column)) > 1}
    onward = Edge(edges[0].target, [parameters.get(at, column[0]) for at, column in enumerate(columns)])
    block = Block(list(parameters.values()), [Operation(ops.JUMP, [], [], {}, near.location, (onward,))])
    for edge in edges:
        edge.target, edge.arguments = block, [edge.arguments[at] for at in parameters]


def peel_checking_loops(function: Function) -> None:
    """Peel the first iteration off each innermost loop that only makes checks, as a sum in the forward sweep does.

    The checks that repeat are then known to pass, and a loop with no others disappears.
    """
    flow = Flow(function)
    loops = flow.loops()
    for header, blocks in loops.items():
        operations = [it for block in blocks for it in block.operations[:-1]]
        if {it.opcode for it in operations if it.opcode.effects or it.opcode.convergent} != {ops.CHECK}:
            continue
        made = {value for it in operations for value in it.results} | {
            it for block in blocks for it in block.parameters
        }
        outside = (it for block in flow.blocks if block not in blocks for it in block.operations)
        used = (value for it in outside for value in (*it.operands, *(a for edge in it.edges for a in edge.arguments)))
        if loops.keys().isdisjoint(blocks[1:]) and made.isdisjoint(used):
            copies = clone_blocks(blocks, {})
            for edge in (edge for it in copies for edge in it.terminator.edges if edge.target is copies[0]):
                edge.target = header
            for edge in (edge for source, edge in flow.incoming[header] if source not in blocks):
                edge.target = copies[0]
    function.blocks = reverse_postorder(function)


class Structure:
    """The graph of a normalised function, as it is before the reverse sweep is added."""

    def __init__(self, function: Function) -> None:
        self.flow = flow = Flow(function)
        self.loops: dict[Block, Loop] = {}
        """By their headers."""
        self.innermost: dict[Block, Loop] = {}
        for header, blocks in flow.loops().items():
            preheader, latch = sorted((source for source, _ in flow.incoming[header]), key=flow.rank.__getitem__)
            self.loops[header] = loop = Loop(set(blocks), preheader, latch)
            self.innermost.update(dict.fromkeys(blocks, loop))
        self.definitions = {value: it for it in function.operations() for value in it.results}
        self.homes = {value: block for block in flow.blocks for value in block.parameters}
        self.homes.update((value, block) for block in flow.blocks for it in block.operations for value in it.results)

    def encloses(self, block: Block, other: Block) -> bool:
        """Say whether every loop around `block` is also around `other`."""
        return block not in self.innermost or other in self.innermost[block].blocks

    def is_invariant(self, value: Value, loop: Loop) -> bool:
        """Say whether a value is computed, without reading memory, from values that a loop leaves alone."""
        stack, seen = [value], set()
        while stack:
            if (value := stack.pop()) not in seen and self.homes.get(value) in loop.blocks:
                made = self.definitions.get(value)
                if made is None or made.opcode.effects or made.opcode.convergent:
                    return False
                seen.add(value)
                stack += made.operands
        return True

    def induction(self, value: Value) -> tuple[Value, Value] | None:
        """Return the first value and the step of an integer that a loop's header advances by a fixed amount."""
        header = self.homes[value]
        if not (value.type.is_integer and header in self.loops and value in header.parameters):
            return None
        loop, position = self.loops[header], header.parameters.index(value)
        first, following = (it.terminator.edges[0].arguments[position] for it in (loop.preheader, loop.latch))
        advance = self.definitions.get(following)
        if advance is None or advance.opcode is not ops.ADD or advance.operands[0] is not value:
            return None
        return None if self.homes.get(advance.operands[1]) in loop.blocks else (first, advance.operands[1])

    def trip_count(self, header: Block) -> TripCount | None:
        """Describe a loop whose number of iterations follows from values before it."""
        loop, last = self.loops[header], header.terminator
        exits = [it for block in loop.blocks for it in block.successors if it not in loop.blocks]
        exits = [it for it in exits if it.terminator.opcode is not ops.EXIT]
        test = self.definitions.get(last.operands[0]) if last.opcode is ops.BRANCH else None
        if test is None or test.opcode is not ops.LESS or exits != header.successors[1:]:
            return None
        for (counter, stop), rises in ((test.operands, True), (test.operands[::-1], False)):
            if counter.type is I64 and counter in header.parameters and self.is_invariant(stop, loop):
                advance = loop.latch.terminator.edges[0].arguments[header.parameters.index(counter)]
                induction = self.induction(counter)
                if induction and self.definitions[advance].attributes.keys() & {"exact", "overflow"}:  # It cannot wrap.
                    return TripCount(induction[0], stop, induction[1], rises)
        return None
