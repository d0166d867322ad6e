"""Control flow within one function: its blocks are traced in order, each once all the paths to it are known."""

from __future__ import annotations

from types import CodeType
from typing import TYPE_CHECKING

from bytewarp.errors import CompileError, Location
from bytewarp.tracer.context import LimitExceeded, NeedsConstant, Unreachable
from bytewarp.tracer.decode import decode
from bytewarp.tracer.decode.program import Instruction, Op
from bytewarp.tracer.interpret import generators, instructions, iteration, limits, loops
from bytewarp.tracer.interpret.paths import Path, Pending, join
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Block, Constant, Edge, Function, Operation, Value
from bytewarp.tracer.semantics import exceptions
from bytewarp.tracer.values.abstract import EXHAUSTED, UNBOUND, Abstract, Aggregate, Body, Tuple

if TYPE_CHECKING:
    from bytewarp.tracer.interpret.tracer import Tracer

SHARED = "$shared"
"""The register that keeps alive the objects which the caller can also see."""
RESULT = "$result"


def _is_internal(code: CodeType, module: str) -> bool:
    if module.startswith("bytewarp."):
        return not module.startswith("bytewarp.kernels")
    return module.startswith("namedtuple_") or code.co_qualname.startswith("__create_fn__")


class Frame:
    """One activation of a code object, traced into one MIR function."""

    def __init__(self, tracer: Tracer, body: Body, function: Function) -> None:
        self.tracer = tracer
        self.body = body
        self.function = function
        self.program = decode(body.code)
        self.internal = _is_internal(body.code, str(body.globals.get("__name__")))
        self.registers: dict[str, Abstract] = {}
        self.counters: dict[int, dict[str, Abstract]] = {}
        """For each loop, the variables that started as constants and ended as run-time Python numbers."""
        self._origins: dict[str, Location] = {}
        self._exit = len(self.program.blocks)
        self._forked = False

    def run(self, pending: Pending) -> list[Path]:
        """Trace from the given paths, and return those that leave the function."""
        self.trace_region(0, self._exit, pending)
        return pending.get(self._exit, [])

    def trace_region(self, index: int, end: int, pending: Pending) -> None:
        while index < end:
            loop = self.program.loops.get(index)
            if loop is not None:
                loops.trace_loop(self, loop, pending)
            elif index in pending:
                self.trace_block(index, join(self.tracer, self.function, pending.pop(index)), pending)
            index = loop.end if loop else index + 1

    def trace_block(self, index: int, path: Path, pending: Pending) -> bool:
        """Trace a block from a path, which it uses up. Return whether it ended in a run-time branch."""
        tracer, block = self.tracer, self.program.blocks[index]
        tracer.block, tracer.heap = path.block, path.heap
        self.registers, self._origins, self._forked = path.registers, path.origins, False
        registers, origins = path.registers, path.origins
        tracer.steps += len(block.instructions)
        for instruction in block.instructions:
            location = tracer.location = self.location_of(instruction)
            arguments = [registers.get(name, UNBOUND) for name in instruction.arguments]
            try:
                if instruction is block.instructions[-1]:
                    self._terminate(instruction, arguments, block.successors, pending)
                    break
                results = instructions.execute(self, instruction, arguments)
            except Unreachable:
                break
            except CompileError as error:
                self._locate(error, instruction, location)
                if isinstance(error, LimitExceeded):
                    raise
                tracer.findings.append(error.with_traceback(None))
                tracer.emit(ops.EXIT)
                break
            for name, result in zip(instruction.targets, results, strict=False):
                registers[name] = result
                origins[name] = location
        return self._forked

    def location_of(self, instruction: Instruction) -> Location:
        code, (line, column, end_column) = self.body.code, instruction.position
        return Location(code.co_filename, line, code.co_name, column, end_column, None, self.internal)

    def _locate(self, error: CompileError, instruction: Instruction, location: Location) -> None:
        if isinstance(error, NeedsConstant) and error.culprit is not None and instruction.op is Op.CALL:
            for name in instruction.arguments[1:]:
                if _holds(self.registers.get(name, UNBOUND), error.culprit) and name.startswith("$"):
                    location = self._origins.get(name, location)
        error.location = error.location.called_from(location) if error.location else location

    def _terminate(
        self, instruction: Instruction, arguments: list[Abstract], successors: tuple[int, ...], pending: Pending
    ) -> None:
        tracer, op = self.tracer, instruction.op
        if tracer.steps > limits.STEPS:
            raise LimitExceeded(
                f"the kernel is too large: tracing it takes more than {limits.STEPS:,} steps",
                "unroll less, or move repeated code into a function that takes run-time arguments",
            )
        if op is Op.JUMP:
            self.go_to(successors[0], pending)
        elif op is Op.BRANCH:
            self.continue_if(tracer.truth(arguments[0]), successors[1], pending)
            self.go_to(successors[0], pending)
        elif op is Op.NEXT:
            item = iteration.advance(tracer, arguments[0], lambda more: self.continue_if(more, successors[1], pending))
            self.registers[instruction.targets[0]] = item
            self._origins.pop(instruction.targets[0], None)
            self.go_to(successors[0], pending)
        elif op is Op.RETURN:
            self.leave(EXHAUSTED if self.program.is_generator else arguments[0], pending)
        elif op is Op.YIELD:
            saved = {name: value for name, value in self._live(successors[0]).items() if name != SHARED}
            shared = self.registers[SHARED]
            assert isinstance(shared, Tuple)
            generators.suspend(tracer, shared.items[0], self.body, successors[0], saved)
            self.leave(arguments[0], pending)
        elif op is Op.RAISE:
            if self.body.code.co_name == "__next__" and exceptions.is_stop(tracer, arguments[0]):
                self.leave(EXHAUSTED, pending)
            else:
                exceptions.throw(tracer, arguments[0])
        else:
            construct, way_out = instruction.data
            raise CompileError(f"kernels cannot use {construct}", way_out)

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


def _holds(value: Abstract, part: Abstract) -> bool:
    return value is part or (isinstance(value, Aggregate) and any(_holds(item, part) for item in value.items))
