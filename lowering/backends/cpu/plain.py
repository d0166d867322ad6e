"""Emits a kernel whose threads never wait for each other as a nest of loops, which LLVM can vectorise."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping

from bytewarp.lowering.analysis.aliasing import alias_attributes
from bytewarp.lowering.backends.cpu.emitter import ENTRY, ENTRY_PARAMETERS, CpuEmitter
from bytewarp.lowering.backends.cpu.interior import Interior, find_interior
from bytewarp.lowering.backends.cpu.records import BlockField, ThreadField
from bytewarp.lowering.llvm.builder import FALSE, TRUE, Label, Operand, i32, i64
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Constant, Function, Operation, Value
from bytewarp.tracer.types import I64

_INSTRUCTIONS = {ops.ADD: "add", ops.SUBTRACT: "sub", ops.MULTIPLY: "mul"}
_PREDICATES = {ops.LESS: ("sge", "slt"), ops.LESS_EQUAL: ("sgt", "sle")}
"""What holds when a comparison is false, and when it is true."""


class PlainEmitter(CpuEmitter):
    """The records lie on the stack, where LLVM turns them into registers."""

    widest_access = 1  # LLVM does not vectorise a loop that already holds a vector, such as a complex number.
    _next_thread: Label
    _outcomes: Mapping[Operation, bool] = {}

    def emit_kernel(self, function: Function) -> None:
        with self.define(ENTRY, f"void @{ENTRY}({', '.join(map(str, ENTRY_PARAMETERS))}) nounwind"):
            arguments = [*self.read_parameters(ENTRY_PARAMETERS[0]), *ENTRY_PARAMETERS[1:]]
            self.invoke("void", f"@run_blocks({', '.join(map(str, arguments))})")
            self.do("ret void")

        # A function of its own, because only a parameter can be marked `noalias`.
        parameters = [self.fresh(parameter.type) for parameter in self.program.parameters]
        aliasing = alias_attributes(self.program.module, self.program.written)
        declared = [f"{it.type} {aliasing.get(position, '')} {it.name}" for position, it in enumerate(parameters)]
        listed = ", ".join((*declared, *map(str, ENTRY_PARAMETERS[1:])))
        with self.define("run_blocks", f"internal void @run_blocks({listed}) noinline nounwind"):
            self._emit_blocks(function, parameters, *ENTRY_PARAMETERS[1:])

    def _emit_blocks(
        self, function: Function, parameters: list[Operand], launch: Operand, first: Operand, last: Operand
    ) -> None:
        thread, block = self.allocate(8 * ThreadField.WORDS, 8), self.allocate(8 * BlockField.WARPS, 8)
        self.enter(parameters, thread, block)
        for value, parameter in zip(parameters, self.program.parameters, strict=True):
            if parameter.nonnegative:
                self.call("void", "llvm.assume", self.compare("sge", value, 0))
        shape = [self.load("i32", self.offset(launch, 4 * index), 4) for index in range(6)]
        grid = shape[:3]
        size = [i32(extent) for extent in self.program.options.block or ()] or shape[3:]
        for axis in range(3):
            self.set_field(block, BlockField.GRID_X + axis, grid[axis])
            self.set_field(block, BlockField.SIZE_X + axis, size[axis])

        across, down, deep = (self.cast("zext", extent, "i64") for extent in grid)
        blocks = self.binary("mul", self.binary("mul", across, down), deep)
        with self._count(first, self.select(self.is_cooperative(launch), blocks, last)) as number:
            stop, onward = self.label(), self.label()
            self.branch(self.stop_requested(), stop, onward)
            self.start(stop)
            self.do("ret void")
            self.start(onward)
            self._place_block(block, number, across, down)
            with self._count(i32(0), size[2]) as z, self._count(i32(0), size[1]) as y:
                self.set_field(thread, ThreadField.Z, z)
                self.set_field(thread, ThreadField.Y, y)
                self._emit_row(function, parameters[: len(function.parameters)], size[0])
        self.do("ret void")

    def _emit_row(self, function: Function, arguments: list[Operand], width: Operand) -> None:
        interior = find_interior(function) if self.program.options.opt else None
        if interior is None:
            self._emit_threads(function, arguments, width)
            return
        inside, edge, after = self.label(), self.label(), self.label()
        self.values.update(zip(function.parameters, arguments, strict=True))
        first, last = (self._is_interior(interior, x) for x in (i32(0), self.binary("sub", width, 1)))
        self.branch(self.binary("and", first, last), inside, edge)
        for label in (inside, edge):
            self._outcomes = interior.outcomes if label is inside else {}
            self.start(label)
            self._emit_threads(function, arguments, width)
            if label is edge:
                self._keep_scalar()
            self.jump(after)
        self.start(after)

    def _emit_threads(self, function: Function, arguments: list[Operand], width: Operand) -> None:
        with self._count(i32(0), width) as x:
            self.set_field(self.context["thread"], ThreadField.X, x)
            self._next_thread = self.label()
            self.emit_body(function, arguments)
            self.start(self._next_thread)

    def _keep_scalar(self) -> None:
        """Spare LLVM the work of vectorising or unrolling the loop that has just ended."""
        hints = ('!{!"llvm.loop.isvectorized", i32 1}', '!{!"llvm.loop.unroll.disable"}')
        members = ", ".join(map(self.node, hints))
        self._next_thread.lines[-1] += f", !llvm.loop {self.node(f'distinct !{{!{len(self.metadata)}, {members}}}')}"

    def _is_interior(self, interior: Interior, x: Operand) -> Operand:
        """Say whether, in this thread, each comparison goes the usual way and nothing that leads to one wraps."""
        self.set_field(self.context["thread"], ThreadField.X, x)
        conditions = []

        @functools.cache
        def exact(value: Value) -> Operand:
            source = interior.sources.get(value)
            if isinstance(value, Constant):
                return i64(value.value)
            if source is None or not source.operands:
                if source is not None:
                    self.emit_operation(source)
                return self.cast("sext", self.values[value], "i64")
            result, *others = map(exact, source.operands)
            if others:
                conditions.append(self.fits(_INSTRUCTIONS[source.opcode], result, others[0]))
                result = self.binary(_INSTRUCTIONS[source.opcode], result, others[0])
            conditions.append(self.compare("sge", result, value.type.minimum))
            conditions.append(self.compare("sle", result, min(value.type.maximum, I64.maximum)))
            return result

        for comparison, outcome in interior.outcomes.items():
            left, right = map(exact, comparison.operands)
            if comparison.opcode is ops.FITS:
                conditions.append(self.fits(_INSTRUCTIONS[ops.OVERFLOWING[comparison.attributes["of"]]], left, right))
            else:
                conditions.append(self.compare(_PREDICATES[comparison.opcode][outcome], left, right))
        return functools.reduce(functools.partial(self.binary, "and"), conditions)

    def emit_operation(self, operation: Operation) -> None:
        if operation in self._outcomes:
            self.values[operation.result] = TRUE if self._outcomes[operation] else FALSE
        else:
            super().emit_operation(operation)

    def _place_block(self, block: Operand, number: Operand, across: Operand, down: Operand) -> None:
        row = self.binary("udiv", number, across)
        self.set_field(block, BlockField.X, self.binary("urem", number, across))
        self.set_field(block, BlockField.Y, self.binary("urem", row, down))
        self.set_field(block, BlockField.Z, self.binary("udiv", row, down))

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
