"""Control flow within one function: its blocks are traced in order, each once all the paths to it are known."""

from __future__ import annotations

from bytewarp.errors import CompileError, Location
from bytewarp.tracer.context import LimitExceeded, NeedsConstant, Unreachable
from bytewarp.tracer.decode.program import Instruction, Op
from bytewarp.tracer.interpret import generators, instructions, iteration, limits, loops
from bytewarp.tracer.interpret.frame import SHARED, Frame
from bytewarp.tracer.interpret.paths import Path, Pending, join
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.semantics import exceptions
from bytewarp.tracer.values.abstract import EXHAUSTED, UNBOUND, Abstract, Aggregate, Tuple


class BlockTracer(Frame):
    """A frame that runs its instructions."""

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
        tracer, block = self.tracer, self.program.blocks[index]
        tracer.block, tracer.heap = path.block, path.heap
        self.registers, self._origins, self._forked = path.registers, path.origins, False
        registers, origins = path.registers, path.origins
        tracer.steps += len(block.instructions)
        dialect = None if self.internal else tracer.dialect
        for instruction in block.instructions:
            location = tracer.location = self.location_of(instruction)
            arguments = [registers.get(name, UNBOUND) for name in instruction.arguments]
            try:
                if instruction is block.instructions[-1]:
                    self._terminate(instruction, arguments, block.successors, pending)
                    break
                special = None if dialect is None else dialect.execute(tracer, instruction, arguments)
                results = instructions.execute(self, instruction, arguments) if special is None else (special,)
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


def _holds(value: Abstract, part: Abstract) -> bool:
    return value is part or (isinstance(value, Aggregate) and any(_holds(item, part) for item in value.items))
