"""The MIR's data structures. `operations` says what each core operation means."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from bytewarp.errors import Location
from bytewarp.tracer.requests import Requests
from bytewarp.tracer.types import Type


class Value:
    """An SSA value: a block's parameter or an operation's result. Compared by identity."""

    __slots__ = ("type",)

    def __init__(self, type: Type) -> None:
        self.type = type

    def __repr__(self) -> str:
        return f"<{self.type} value>"


class Constant(Value):
    """A literal operand: a bool, an int in the type's range, a float that the type holds exactly, or pointer 0."""

    __slots__ = ("value",)

    def __init__(self, type: Type, value: Any) -> None:
        self.type = type
        self.value = value

    def __repr__(self) -> str:
        return f"{self.value!r}:{self.type}"


def zero(type: Type) -> Constant:
    return Constant(type, {"bool": False, "float": 0.0}.get(type.kind, 0))


class Effect(enum.Flag):
    """What an operation does besides giving its results. One with no effect but READ may be removed when unused."""

    NONE = 0
    READ = enum.auto()
    """Reads through its pointer operands."""
    WRITE = enum.auto()
    """Writes through its pointer operands."""
    ALLOCATE = enum.auto()
    """Names fresh memory: removable when unused, but never merged with its like, nor copied except by inlining."""
    ORDER = enum.auto()
    """Orders other accesses, or has state of its own: barriers, fences, clocks, output. Nothing moves across it."""
    FAIL = enum.auto()
    """May end the thread with an error record."""


class Opcode:
    """What kind of thing an operation is. Creating one registers its name for the parser."""

    registry: dict[str, Opcode] = {}

    def __init__(self, name: str, effects: Effect = Effect.NONE, convergent: bool = False, doc: str = "") -> None:
        self.name = name
        self.effects = effects
        self.convergent = convergent
        """Threads execute it together, so it is never copied or moved across control flow."""
        self.doc = doc
        Opcode.registry[name] = self

    def __repr__(self) -> str:
        return self.name


@dataclass(eq=False, slots=True)
class Edge:
    """A terminator's way to a block, with the values of the block's parameters."""

    target: Block
    arguments: list[Value] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class Operation:
    """One instruction. Attributes are Python literals: None, numbers, strings, bytes and tuples of these."""

    opcode: Opcode
    operands: list[Value]
    results: list[Value] = field(default_factory=list)
    attributes: dict[str, Any] = field(default_factory=dict)
    location: Location | None = None
    edges: tuple[Edge, ...] = ()

    @property
    def result(self) -> Value:
        (result,) = self.results
        return result


@dataclass(eq=False, slots=True)
class Block:
    """Typed parameters, then operations, the last of which is the terminator."""

    parameters: list[Value] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)

    @property
    def terminator(self) -> Operation:
        return self.operations[-1]

    @property
    def successors(self) -> list[Block]:
        return [edge.target for edge in self.terminator.edges]


@dataclass(eq=False, slots=True)
class Function:
    """Blocks, of which the first is the entry. Its parameters are the function's."""

    name: str
    blocks: list[Block] = field(default_factory=list)
    result_types: list[Type] = field(default_factory=list)

    @property
    def parameters(self) -> list[Value]:
        return self.blocks[0].parameters

    def operations(self) -> Iterator[Operation]:
        for block in self.blocks:
            yield from block.operations


@dataclass(frozen=True, slots=True)
class Parameter:
    """One slot of a kernel's ABI, and what every launch guarantees about it."""

    name: str
    type: Type
    alignment: int = 1
    """A pointer's address is a multiple of this."""
    nonnegative: bool = False
    exclusive: bool = False
    """No memory that the kernel writes is reached both through this pointer and through another."""
    blob_size: int = 0
    """If not 0, this many bytes are passed by value at `alignment`, and the kernel sees a generic pointer to them."""
    element: str = ""
    """The name of the type of an array's elements, if they are bools or real numbers."""


@dataclass(eq=False, slots=True)
class Module:
    """A kernel and the functions that it calls."""

    kernel: Function
    parameters: list[Parameter] = field(default_factory=list)
    """One for each of the kernel function's parameters."""
    functions: dict[str, Function] = field(default_factory=dict)
    """Every function by name, the kernel too. A name matches `[A-Za-z_][A-Za-z0-9_]*`."""
    requests: Requests = field(default_factory=Requests)
    """What has been asked of the launcher. Its extras are the last of the parameters."""
