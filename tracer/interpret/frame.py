"""The state of one function while it is traced: its registers, and the paths that wait at its blocks."""

from __future__ import annotations

import abc
from collections.abc import Mapping
from types import CodeType

from bytewarp.errors import Location
from bytewarp.tracer.context import Context, Unreachable
from bytewarp.tracer.decode import decode
from bytewarp.tracer.decode.program import Instruction, Position
from bytewarp.tracer.dialect import Dialect
from bytewarp.tracer.interpret.findings import Finding
from bytewarp.tracer.interpret.paths import Path, Pending
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Block, Constant, Edge, Function, Operation, Value
from bytewarp.tracer.values.abstract import UNBOUND, Abstract, Body

SHARED = "$shared"
"""The register that keeps alive the objects which the caller can also see."""
RESULT = "$result"
_GENERIC_MODULES = {
    "bytewarp.tracer.library.container_members",
    "bytewarp.tracer.library.iterables",
    "bytewarp.tracer.library.summation",
    "bytewarp.tracer.semantics.attributes",
    "bytewarp.tracer.semantics.containers",
    "bytewarp.tracer.semantics.sequence_view",
}
"""Internal code that passes the user's values on, as `sum` and `sorted` do, and so must keep their types."""


def _is_internal(code: CodeType, module: str) -> bool:
    if module.startswith("bytewarp."):
        return not module.startswith("bytewarp.kernels")
    return module.startswith("namedtuple_") or code.co_qualname.startswith("__create_fn__")


class Interpreter(Context):
    """The tracer as the modules of this package see it."""

    frame: Frame
    findings: list[Finding]
    functions: Mapping[str, Function]
    locations: dict[Body, dict[Position, Location]]
    steps: int
    """The instructions traced so far, which `limits.STEPS` bounds."""

    @property
    @abc.abstractmethod
    def dialect(self) -> Dialect:
        """What operators, functions and attributes mean in the function being traced."""

    @abc.abstractmethod
    def enter(self, body: Body, registers: Mapping[str, Abstract]) -> Abstract:
        """Trace a call of a Python function whose parameters and cells are `registers`."""


class Frame(abc.ABC):
    """One activation of a code object, traced into one MIR function."""

    def __init__(self, tracer: Interpreter, body: Body, function: Function) -> None:
        self.tracer = tracer
        self.body = body
        self.function = function
        self.program = decode(body.code)
        module = str(body.globals.get("__name__"))
        self.internal = _is_internal(body.code, module)
        self.is_generic = module in _GENERIC_MODULES
        self.registers: dict[str, Abstract] = {}
        self.counters: dict[int, dict[str, Abstract]] = {}
        """For each loop, the variables that started as constants and ended as run-time Python numbers."""
        self._origins: dict[str, Location] = {}
        self._locations = tracer.locations.setdefault(body, {})
        self._exit = len(self.program.blocks)
        self._forked = False

    @abc.abstractmethod
    def trace_region(self, index: int, end: int, pending: Pending) -> None:
        """Trace the blocks from `index` up to `end`, from the paths that wait at them."""

    @abc.abstractmethod
    def trace_block(self, index: int, path: Path, pending: Pending) -> bool:
        """Trace a block from a path, which it uses up. Return whether it ended in a run-time branch."""

    def location_of(self, instruction: Instruction) -> Location:
        """Return one object for all visits of a place, so that later stages can work on it once."""
        location = self._locations.get(position := instruction.position)
        if location is None:
            code, (line, column, end_column) = self.program.code, position
            location = Location(code.co_filename, line, code.co_name, column, end_column, None, self.internal)
            self._locations[position] = location
        return location

    def _live(self, index: int) -> dict[str, Abstract]:
        registers = self.registers
        return {name: registers.get(name, UNBOUND) for name in (SHARED, *sorted(self.program.blocks[index].live))}

    def go_to(self, index: int, pending: Pending) -> None:
        """Leave the current path waiting at a block."""
        tracer, registers, known = self.tracer, self._live(index), self._origins
        origins = {name: known[name] for name in registers if name in known}
        pending.setdefault(index, []).append(Path(tracer.block, registers, dict(tracer.heap), origins, tracer.location))

    def leave(self, result: Abstract, pending: Pending) -> None:
        """Return from the function along the current path."""
        tracer, registers = self.tracer, {SHARED: self.registers[SHARED], RESULT: result}
        pending.setdefault(self._exit, []).append(Path(tracer.block, registers, dict(tracer.heap), {}, tracer.location))

    def fork(self, condition: Value) -> Block:
        """Branch. Tracing goes on where the condition is false; the block where it is true is returned."""
        tracer, if_true, if_false = self.tracer, Block(), Block()
        self.function.blocks += if_true, if_false
        edges = Edge(if_true), Edge(if_false)
        tracer.block.operations.append(Operation(ops.BRANCH, [condition], [], {}, tracer.location, edges))
        tracer.block, self._forked = if_false, True
        return if_true

    def continue_if(self, condition: Value, otherwise: int, pending: Pending) -> None:
        """Go on where `condition` holds, and send the other path to the block `otherwise`."""
        if not isinstance(condition, Constant):
            if_true = self.fork(condition)
            self.go_to(otherwise, pending)
            self.tracer.block = if_true
        elif not condition.value:
            self.go_to(otherwise, pending)
            raise Unreachable
