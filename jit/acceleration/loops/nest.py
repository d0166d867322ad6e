"""Finds, from bytecode alone, the loop nests that a kernel might run."""

from __future__ import annotations

import builtins
import functools
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from bytewarp.acceleration.host.steps import UNBOUND
from bytewarp.tracer.decode import Instruction, Op, Program
from bytewarp.tracer.decode.program import IN_PLACE
from bytewarp.tracer.exact.dialect import STEPS


def prange(*bounds: int) -> range:
    """Like `range`. Under `accelerate`, it promises that no iteration writes an element that another one uses."""
    return range(*bounds)


class TripCounter:
    """Counts the iterations of a `while` loop. Those so far are the only estimate of whether a kernel would pay."""

    def __init__(self) -> None:
        self.done = 0
        self.wanted = 16
        """The iteration at which the loop is next offered."""
        self.is_refused = False
        """An offer has been refused, other than because the loop was short."""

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
    appended: tuple[str, ...]
    """The inputs on which it calls `append`, as a comprehension does on its list."""
    steps: list[Instruction]
    made: dict[str, Instruction]
    """The step that assigns each of the program's registers, where only one does."""
    outlines: dict[Any, Any] = field(default_factory=dict)
    proofs: dict[Any, Any] = field(default_factory=dict)
    refusals: dict[Any, str] = field(default_factory=dict)
    """Why the loop does not compile for some kinds of value."""
    latest: tuple[Any, Any] | None = None
    """What the latest estimate was made from, and that estimate."""
    compiles: int = 0
    trials_won: int = 0
    """How often its kernel has been timed against Python, and was faster."""

    @property
    def is_while(self) -> bool:
        return self.exits[0] == self.header

    @functools.cached_property
    def inner(self) -> dict[int, Nest | None]:
        """The loops within it, by their headers."""
        return {at: Nest.of(self.program, at) for at in self.program.loops if self.header < at < self.end}

    @functools.cached_property
    def ends_early(self) -> bool:
        return any(
            way in self.exits for index in self.body - {self.header} for way in self.program.blocks[index].successors
        )

    @property
    def iterator_owners(self) -> int:
        """How many variables hold the iterator. A comprehension that is a function adds its own and its caller's."""
        step = self.made.get(self.iterator)
        return 3 if step is not None and step.arguments == (".0",) else 1

    def renews(self, step: Instruction) -> bool:
        """Say whether a step gives its variable another array, which `total += row` does not."""
        loaded = self.made.get(step.arguments[0]) if step.op is Op.OPERATOR and step.data in IN_PLACE else None
        return loaded is None or loaded.arguments != step.targets

    def global_in(self, register: str, namespace: dict[str, Any]) -> Any:
        """Return the global, or the attribute of a module, that a temporary holds, or else None."""
        step = self.made.get(register) if register.startswith("$") else None
        if step is not None and step.op is Op.ATTRIBUTE:
            owner = self.global_in(step.arguments[0], namespace)
            return vars(owner).get(step.data) if type(owner) is ModuleType else None
        return lookup(namespace, step.data) if step is not None and step.op is Op.GLOBAL else None

    def maker(self, namespace: dict[str, Any]) -> Any:
        """Return the function that was called to make the iterable, or None."""
        step = self.made.get(self.iterator)
        call = step and self.made.get(step.arguments[0])
        return self.global_in(call.arguments[0], namespace) if call and call.op in (Op.CALL, Op.CALL_UNPACKED) else None

    @classmethod
    def of(cls, program: Program, header: int) -> Nest | None:
        loop, blocks = program.loops[header], program.blocks
        inside = range(header, loop.end)
        body = _reaching(program, inside, {header})
        steps = [step for index in sorted(body) for step in blocks[index].instructions]
        assigned = {name for step in steps for name in step.targets}
        others = (step for step in steps if step.op not in STEPS)
        if header not in body or any(step.op is not Op.APPEND or step.arguments[0] in assigned for step in others):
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
        used = {name for step in steps for name in step.arguments}
        outputs = tuple(sorted(assigned & live.union(*(blocks[way].live for way in exits))))
        inputs = (iterator, *sorted((live & used | set(outputs)) - {iterator}))
        carried = tuple(sorted(used.intersection(outputs, blocks[entry].live).difference(last.targets)))
        detached = Program(program.code.replace(), blocks, program.loops)  # It must not keep the code alive.
        definitions = [(name, step) for block in blocks for step in block.instructions for name in step.targets]
        first = dict(reversed(definitions))
        made = {name: step for name, step in dict(definitions).items() if first[name] is step}
        appended = tuple(sorted(_appended(steps, made) - assigned & {*inputs}))
        registers = iterator, inputs, outputs, carried, appended
        return cls(detached, header, loop.end, frozenset(body), exits, *registers, steps, made)


def _appended(steps: list[Instruction], made: dict[str, Instruction]) -> set[str]:
    owners = [made.get(step.arguments[0]) for step in steps if step.op is Op.ATTRIBUTE and step.data == "append"]
    appends = [step for step in steps if step.op is Op.APPEND]
    return {step.arguments[0] for step in (*owners, *appends) if step and step.op in (Op.LOAD, Op.APPEND)}


def _reaching(program: Program, inside: range, goals: set[int]) -> set[int]:
    """Return the blocks that have a path, by way of these blocks alone, to one of the goals."""
    found: set[int] = set()
    while goals:
        goals = {index for index in inside if not goals.isdisjoint(program.blocks[index].successors)} - found
        found |= goals
    return found


def lookup(namespace: dict[str, Any], name: str) -> Any:
    """Return a global or a built-in."""
    return namespace.get(name, vars(builtins).get(name, UNBOUND))


def ignores_item(program: Program, header: int) -> bool:
    """Say whether a loop is a `for` whose variable nothing reads."""
    block = program.blocks[header]
    step = block.instructions[-1]
    return step.op is Op.NEXT and not any(
        step.targets[0] in program.blocks[n].live for n in (header, *block.successors)
    )
