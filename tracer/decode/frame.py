"""The symbolic stack on which steps are interpreted, and the blocks that they emit instructions into."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from bytewarp.tracer.decode.program import Instruction, Op, Position


class Constant(NamedTuple):
    """A constant on the stack. It gets a register only when an instruction reads it."""

    value: Any


class Marker(enum.Enum):
    """A stack slot that holds no value of the program."""

    NULL = enum.auto()
    SHORTCUT = enum.auto()
    """A built-in that CPython compares a callee with, to choose an inlined copy of the call."""
    ASSERTION_RAISER = enum.auto()
    DELEGATED_RESULT = enum.auto()
    """The value of a `yield from` expression."""


Slot = str | Constant | Marker


class Refusal(Exception):
    """The current step is a construct that kernels cannot use. The arguments are its name and a way out."""


@dataclass(eq=False)
class Draft:
    """A block whose place in the program is not yet known."""

    offset: int
    entry_stack: tuple[Slot, ...]
    instructions: list[Instruction] = field(default_factory=list)
    successors: list[Draft] = field(default_factory=list)
    appends: bool = False
    """The block is the header of a comprehension's loop."""
    handler: int | None = None
    """The offset of the handler of the block's exceptions."""


class Frame:
    """The state of the translation within one block."""

    def __init__(self, position: Position) -> None:
        self.position = position
        self.draft = Draft(-1, ())
        self.stack: list[Slot] = []
        self.exits: list[tuple[int, list[Slot]]] | None = None
        """Once the block has ended: for each way out, which successor of the last step it takes, with what stack."""
        self.producer: list[Instruction] = self.draft.instructions
        """Ends in the instruction that ran last. At the start of a `for` body, that is the header's NEXT."""
        self.loop_headers: dict[Slot, Draft] = {}
        """The header of each `for` loop, by its iterator."""
        self._numbers = itertools.count()

    def enter(self, draft: Draft, producer: Draft | None = None) -> None:
        self.draft, self.stack, self.exits = draft, list(draft.entry_stack), None
        self.producer = (producer or draft).instructions

    def temporary(self) -> str:
        return f"${next(self._numbers)}"

    def pop(self, count: int) -> list[Slot]:
        """Remove the top `count` slots, and return them deepest first."""
        start = len(self.stack) - count
        if start < 0:
            raise IndexError("the stack is too shallow")
        slots = self.stack[start:]
        del self.stack[start:]
        return slots

    def pop_constant(self) -> Any:
        slot = self.stack.pop()
        if not isinstance(slot, Constant):
            raise TypeError("expected a constant on the stack")
        return slot.value

    def emit(self, op: Op, targets: tuple[str, ...], arguments: Sequence[Slot] = (), data: Any = None) -> None:
        registers = tuple([slot if isinstance(slot, str) else self._register(slot) for slot in arguments])
        self.producer = self.draft.instructions
        self.producer.append(Instruction(op, targets, registers, data, self.position))

    def compute(self, op: Op, arguments: Sequence[Slot] = (), data: Any = None) -> str:
        target = self.temporary()
        self.emit(op, (target,), arguments, data)
        return target

    def push(self, op: Op, arguments: Sequence[Slot] = (), data: Any = None) -> None:
        self.stack.append(self.compute(op, arguments, data))

    def finish(self, op: Op, arguments: Sequence[Slot] = (), data: Any = None, ways_out: Sequence[int] = ()) -> None:
        """End the block with a terminator that leads to the given successors of the current step."""
        self.emit(op, (), arguments, data)
        self.exits = [(index, self.stack) for index in ways_out]

    def last_result(self, slot: Slot) -> Instruction | None:
        """Return the instruction that ran last, if it made `slot` and the stack has no other use for that."""
        if self.producer and isinstance(slot, str) and slot in self.producer[-1].targets and slot not in self.stack:
            return self.producer[-1]
        return None

    def assign(self, register: str, slot: Slot) -> None:
        """Put a value that has left the stack in a register, by renaming the value where that is possible."""
        last = self.last_result(slot)
        if last is not None and register not in last.targets:
            targets = tuple(register if target == slot else target for target in last.targets)
            self.producer[-1] = last._replace(targets=targets)
        elif isinstance(slot, Constant):
            self.assign(register, self._register(slot))
        else:
            self.emit(Op.MOVE, (register,), [slot])

    def _register(self, slot: Constant | Marker) -> str:
        if slot is Marker.DELEGATED_RESULT:
            raise Refusal("the value of `yield from`", "yield that value too, or compute it in a plain function")
        if isinstance(slot, Marker):
            raise TypeError(f"{slot.name} is used as a value")
        value = slot.value
        # Slices are constants from 3.14 on.
        if isinstance(value, slice):
            return self.compute(Op.SLICE, [Constant(value.start), Constant(value.stop), Constant(value.step)])
        if isinstance(value, tuple) and any(isinstance(item, slice) for item in value):
            return self.compute(Op.TUPLE, [Constant(item) for item in value])
        return self.compute(Op.CONSTANT, (), value)
