"""Finds, from bytecode alone, the loop nests that a kernel might run."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from bytewarp.tracer.decode import Op, Program

SIMPLE = frozenset(
    {Op.CONSTANT, Op.MOVE, Op.LOAD, Op.GLOBAL, Op.LOAD_CELL, Op.ATTRIBUTE, Op.ITEM, Op.SET_ITEM, Op.OPERATOR, Op.CALL}
    | {Op.CLEAR, Op.TUPLE, Op.UNPACK, Op.ITERATE, Op.JUMP, Op.BRANCH, Op.NEXT}
)


def prange(*bounds: int) -> range:
    """Like `range`. Under `accelerate`, it promises that no iteration writes an element that another one uses."""
    return range(*bounds)


class TripCounter:
    """Counts the iterations of a `while` loop. Those so far are the only estimate of whether a kernel would pay."""

    def __init__(self) -> None:
        self.done = 0
        self.wanted: float = 16
        """The iteration at which the loop is next offered."""
        self.may_compile = True
        """No offer has been refused, other than because the loop was short."""

    def is_due(self) -> bool:
        self.done += 1
        if self.done < self.wanted:
            return False
        self.wanted = 2 * self.done
        return True


@dataclass(eq=False)
class Nest:
    """A loop, with the loops inside it."""

    program: Program
    header: int
    end: int
    body: frozenset[int]
    """The blocks from which the header can be reached again."""
    exits: tuple[int, ...]
    """The blocks at which Python goes on. The first is the normal exit, or a `while` loop's own header."""
    iterator: str
    """The register of the iterator, or of a `while` loop's `TripCounter`."""
    inputs: tuple[str, ...]
    """The registers that the loop reads or passes through."""
    outputs: tuple[str, ...]
    """The registers that the loop assigns, and that later iterations or later code may read."""
    carried: tuple[str, ...]
    """The outputs whose first values it may read."""
    counting: tuple[str, ...]
    """The global, and its attributes, that was called to make the iterable."""
    outlines: list[Any] = field(default_factory=list)

    @property
    def is_while(self) -> bool:
        return self.exits[0] == self.header

    @classmethod
    def of(cls, program: Program, header: int) -> Nest | None:
        loop, blocks = program.loops[header], program.blocks
        inside = range(header, loop.end)
        body = _reaching(program, inside, {header})
        steps = [step for index in body for step in blocks[index].instructions]
        if header not in body or any(step.op not in SIMPLE for step in steps):
            return None
        # A path that can only raise stays in the kernel, as a failure, so that an `assert` does not impose an order.
        ends = {index for index in inside if blocks[index].instructions[-1].op is Op.RETURN}
        ends |= {way for index in inside for way in blocks[index].successors if way not in inside}
        ways = {way for index in body for way in blocks[index].successors} - body
        ways &= ends | _reaching(program, inside, ends)
        last, live = blocks[header].instructions[-1], blocks[header].live
        if last.op is Op.NEXT:
            iterator, (entry, finish) = last.arguments[0], blocks[header].successors
        else:
            iterator, entry, finish = f"$trips{header}", header, header
        exits = (finish, *sorted(ways - {finish}))
        assigned = {name for step in steps for name in step.targets}
        used = {name for step in steps for name in step.arguments}
        outputs = tuple(sorted(assigned & live.union(*(blocks[way].live for way in exits))))
        inputs = (iterator, *sorted((live & used | set(outputs)) - {iterator}))
        carried = tuple(sorted(used.intersection(outputs, blocks[entry].live).difference(last.targets)))
        detached = Program(program.code.replace(), blocks, program.loops)  # It must not keep the code alive.
        counting = _maker(program, iterator)
        return cls(detached, header, loop.end, frozenset(body), exits, iterator, inputs, outputs, carried, counting)


def _reaching(program: Program, inside: range, goals: set[int]) -> set[int]:
    """Return the blocks that have a path, by way of these blocks alone, to one of the goals."""
    found: set[int] = set()
    while goals:
        goals = {index for index in inside if not goals.isdisjoint(program.blocks[index].successors)} - found
        found |= goals
    return found


def destination(program: Program, index: int) -> int:
    """Follow blocks that only jump onward."""
    block = program.blocks[index]
    if block.instructions[0].op is not Op.JUMP:
        return index
    return destination(program, block.successors[0]) if block.successors[0] > index else block.successors[0]


def _maker(program: Program, iterator: str) -> tuple[str, ...]:
    made = {name: step for block in program.blocks for step in block.instructions for name in step.targets}
    step, names = made.get(iterator), []
    for expected in (Op.ITERATE, Op.CALL):
        if step is None or step.op is not expected or not step.arguments[0].startswith("$"):
            return ()
        step = made.get(step.arguments[0])
    while step is not None and step.op is Op.ATTRIBUTE:
        names.append(step.data)
        step = made.get(step.arguments[0])
    return (step.data, *reversed(names)) if step is not None and step.op is Op.GLOBAL else ()
