"""Finds a module's memory accesses, and where each one's pointer comes from."""

from __future__ import annotations

import collections
from typing import NamedTuple

from bytewarp.lowering.analysis.written import transfers
from bytewarp.lowering.intrinsic import Intrinsic
from bytewarp.tracer import types
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Constant, Effect, Module, Operation, Value


class Access(NamedTuple):
    """A load, a store or an atomic, through the operation's first operand."""

    operation: Operation
    size: int
    writes: bool
    atomic: bool

    @property
    def verb(self) -> str:
        return "atomically " * self.atomic + ("writes" if self.writes else "reads")


def is_ours(operation: Operation) -> bool:
    """Say whether an operation is bytewarp's own, so that its name tells what it does."""
    return not isinstance(operation.opcode, Intrinsic) or operation.opcode.rule.__module__.startswith("bytewarp.")


def is_tile_operation(operation: Operation) -> bool:
    """Say whether a whole block does an operation on tiles. Their lowering keeps the block's threads apart."""
    return isinstance(operation.opcode, Intrinsic) and "tile" in operation.opcode.traits and is_ours(operation)


def access_of(operation: Operation) -> Access | None:
    opcode = operation.opcode
    atomic = isinstance(opcode, Intrinsic) and "atomic" in opcode.traits
    if is_tile_operation(operation) and "element" in operation.attributes:
        size = types.named(operation.attributes["element"]).size
        return Access(operation, size, Effect.WRITE in opcode.effects, atomic)
    if not ((atomic or opcode.name in ("load", "store", "hinted_load", "hinted_store")) and is_ours(operation)):
        return None
    size = sum(value.type.size for value in operation.results or operation.operands[1:])
    return Access(operation, size, Effect.WRITE in opcode.effects, atomic)


def made_in(operation: Operation, file: str | None, function: str | None = None) -> bool:
    """Say whether a file of bytewarp's own device code, or a function of it, is among an operation's callers."""
    chain = operation.location.chain() if operation.location else ()
    return any(link.internal and link.file == file and function in (None, link.function) for link in chain)


class Origins:
    """Follows values back through joins, selects and calls, and pointers also through offsets."""

    def __init__(self, module: Module) -> None:
        self.definitions: dict[Value, Operation] = {}
        self._sources: dict[Value, list[Value]] = collections.defaultdict(list)
        self._known: dict[Value, list[Value]] = {}
        for function in module.functions.values():
            for operation in function.operations():
                opcode, operands = operation.opcode, operation.operands
                self.definitions.update(dict.fromkeys(operation.results, operation))
                for target, source in transfers(operation, module):
                    self._sources[target].append(source)
                moves = opcode is ops.CONVERT and operands[0].type.is_pointer and operation.result.type.is_pointer
                if opcode is ops.SELECT:
                    self._sources[operation.result] = operands[1:]
                elif opcode is ops.OFFSET or moves:
                    self._sources[operation.result] = operands[:1]

    def of(self, value: Value) -> list[Value]:
        """Return the parameters, constants and results that a value may stand for."""
        if value not in self._known:
            reached, seen = [value], {value}
            for item in reached:
                for source in self._sources.get(item, ()):
                    if source not in seen:
                        seen.add(source)
                        reached.append(source)
            # A null pointer stands for an array that is None, and a check keeps it from being used.
            self._known[value] = [
                it
                for it in reached
                if it not in self._sources and not (isinstance(it, Constant) and it.type.is_pointer)
            ]
        return self._known[value]

    def kind(self, root: Value) -> str:
        """Return the name of the operation that gives a value, or "" for a parameter or a constant."""
        made = self.definitions.get(root)
        return "" if made is None else made.opcode.name if is_ours(made) else "foreign"
