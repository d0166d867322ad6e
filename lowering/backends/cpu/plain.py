"""Emits a kernel whose threads never wait for each other as a nest of loops, which LLVM can vectorise."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from bytewarp.lowering.backends.cpu.emitter import ENTRY, ENTRY_PARAMETERS, CpuEmitter
from bytewarp.lowering.backends.cpu.records import Block, Thread
from bytewarp.lowering.llvm.builder import Label, Operand, i32
from bytewarp.tracer.mir.ir import Function


class PlainEmitter(CpuEmitter):
    """The records lie on the stack, where LLVM turns them into registers."""

    _next_thread: Label

    def emit_kernel(self, function: Function) -> None:
        with self.define(ENTRY, f"void @{ENTRY}({', '.join(map(str, ENTRY_PARAMETERS))}) nounwind"):
            arguments = [*self.read_parameters(ENTRY_PARAMETERS[0]), *ENTRY_PARAMETERS[1:]]
            self.invoke("void", f"@run_blocks({', '.join(map(str, arguments))})")
            self.do("ret void")

        # A function of its own, because only a parameter can be marked `noalias`.
        parameters = [self.fresh(parameter.type) for parameter in self.program.parameters]
        declared = [
            f"{value.type} {'noalias ' * (parameter.exclusive and parameter.type.is_pointer)}{value.name}"
            for value, parameter in zip(parameters, self.program.parameters, strict=True)
        ]
        listed = ", ".join((*declared, *map(str, ENTRY_PARAMETERS[1:])))
        with self.define("run_blocks", f"internal void @run_blocks({listed}) noinline nounwind"):
            self._emit_blocks(function, parameters, *ENTRY_PARAMETERS[1:])

    def _emit_blocks(
        self, function: Function, parameters: list[Operand], launch: Operand, first: Operand, last: Operand
    ) -> None:
        thread, block = self.allocate(8 * Thread.WORDS, 8), self.allocate(8 * Block.WARPS, 8)
        self.enter(parameters, thread, block)
        for value, parameter in zip(parameters, self.program.parameters, strict=True):
            if parameter.nonnegative:
                self.call("void", "llvm.assume", self.compare("sge", value, 0))
        shape = [self.load("i32", self.offset(launch, 4 * index), 4) for index in range(6)]
        grid = shape[:3]
        size = [i32(extent) for extent in self.program.options.block or ()] or shape[3:]
        for axis in range(3):
            self.set_field(block, Block.GRID_X + axis, grid[axis])
            self.set_field(block, Block.SIZE_X + axis, size[axis])

        across, down, deep = (self.cast("zext", extent, "i64") for extent in grid)
        blocks = self.binary("mul", self.binary("mul", across, down), deep)
        with self._count(first, self.select(self.is_cooperative(launch), blocks, last)) as number:
            stop, onward = self.label(), self.label()
            self.branch(self.stop_requested(), stop, onward)
            self.start(stop)
            self.do("ret void")
            self.start(onward)
            self._place_block(block, number, across, down)
            with contextlib.ExitStack() as loops:
                for axis in (2, 1, 0):
                    self.set_field(thread, Thread.X + axis, loops.enter_context(self._count(i32(0), size[axis])))
                self._next_thread = self.label()
                self.emit_body(function, parameters[: len(function.parameters)])
                self.start(self._next_thread)
        self.do("ret void")

    def _place_block(self, block: Operand, number: Operand, across: Operand, down: Operand) -> None:
        row = self.binary("udiv", number, across)
        self.set_field(block, Block.X, self.binary("urem", number, across))
        self.set_field(block, Block.Y, self.binary("urem", row, down))
        self.set_field(block, Block.Z, self.binary("udiv", row, down))

    @contextlib.contextmanager
    def _count(self, first: Operand, last: Operand) -> Iterator[Operand]:
        header, body, after = self.label(first.type), self.label(), self.label()
        self.jump(header, first)
        (counter,) = self.start(header)
        self.branch(self.compare("slt", counter, last), body, after)
        self.start(body)
        yield counter
        self.jump(header, self.binary("add nuw nsw", counter, 1))
        self.start(after)

    def leave_kernel(self) -> None:
        self.jump(self._next_thread)
