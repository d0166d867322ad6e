"""The `for` loops that a kernel might run, as far as their code alone can tell."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from bytewarp.tracer.decode import Op, Program

SIMPLE = frozenset(
    {Op.CONSTANT, Op.MOVE, Op.LOAD, Op.GLOBAL, Op.LOAD_CELL, Op.ATTRIBUTE, Op.ITEM, Op.SET_ITEM, Op.OPERATOR, Op.CALL}
    | {Op.TUPLE, Op.UNPACK, Op.ITERATE, Op.JUMP, Op.BRANCH, Op.NEXT}
)


def prange(*bounds: int) -> range:
    """Like `range`. Under `accelerate`, it vouches that no iteration writes an element that another one uses."""
    return range(*bounds)


@dataclass(eq=False)
class Nest:
    """A loop, with the loops inside it."""

    program: Program
    header: int
    end: int
    exit: int
    iterator: str
    inputs: tuple[str, ...]
    """The registers that it reads or hands on."""
    outputs: tuple[str, ...]
    """Those that it assigns, and that later iterations or later code may read."""
    counting: tuple[str, ...]
    """The global, and its attributes, that was called to make the iterable."""
    outlines: list[Any] = field(default_factory=list)

    @classmethod
    def of(cls, program: Program, header: int) -> Nest | None:
        loop, first = program.loops[header], program.blocks[header]
        if first.instructions[-1].op is not Op.NEXT or first.successors[0] in program.loops:
            return None
        leaving = destination(program, first.successors[1])
        for block in program.blocks[header : loop.end]:
            if block.instructions[-1].op is not Op.RAISE and any(step.op not in SIMPLE for step in block.instructions):
                return None
            if any(not header <= way < loop.end and destination(program, way) != leaving for way in block.successors):
                return None
        (iterator,) = first.instructions[-1].arguments
        if not _is_made_afresh(program):
            return None
        used = {
            name
            for block in program.blocks[header : loop.end]
            for step in block.instructions
            for name in step.arguments
        }
        outputs = tuple(sorted(first.live & loop.assigned))
        inputs = (iterator, *sorted((first.live & used | set(outputs)) - {iterator}))
        detached = Program(program.code.replace(), program.blocks, program.loops)  # It must not keep the code alive.
        return cls(
            detached, header, loop.end, first.successors[1], iterator, inputs, outputs, _maker(program, iterator)
        )


def destination(program: Program, index: int) -> int:
    """Follow blocks that only jump onward."""
    block = program.blocks[index]
    if block.instructions[0].op is not Op.JUMP:
        return index
    return destination(program, block.successors[0]) if block.successors[0] > index else block.successors[0]


def _is_made_afresh(program: Program) -> bool:
    """A kernel does not use the iterator up, so nothing else may hold it."""
    return not any(
        step.data == "iter" for block in program.blocks for step in block.instructions if step.op is Op.GLOBAL
    )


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
