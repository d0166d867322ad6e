"""Emits a kernel whose threads wait for each other: a step function, and an entry that hands it to the scheduler."""

from __future__ import annotations

import struct

from bytewarp.errors import Location
from bytewarp.lowering import status
from bytewarp.lowering.backends.cpu.emitter import ENTRY, ENTRY_PARAMETERS, CpuEmitter
from bytewarp.lowering.backends.cpu.loops import MARK_SPIN
from bytewarp.lowering.backends.cpu.records import (
    RECORD_ALIGNMENT,
    BlockField,
    KernelField,
    Reason,
    ThreadField,
    round_up,
)
from bytewarp.lowering.backends.cpu.resumable import DISPATCH, LEAVE, RESTORE, SAVE, make_resumable
from bytewarp.lowering.llvm.builder import Operand, i32, i64
from bytewarp.tracer.mir.ir import Function, Operation
from bytewarp.tracer.types import GLOBAL

SCHEDULER = "bytewarp_run_units"

_STEP_PARAMETERS = tuple(Operand("i8*", name) for name in ("%parameters", "%thread", "%block"))
_WAITS_FOR = {
    Reason.WARP: "for other lanes of its warp",
    Reason.BARRIER: "at a barrier",
    Reason.ARRIVAL: "for the rest of its warp to arrive at a barrier",
    Reason.CLUSTER: "at its cluster's barrier",
    Reason.SPIN: "in a spin loop",
}


class ScheduledEmitter(CpuEmitter):
    """A thread's local arrays and frame follow its record."""

    @property
    def _frame(self) -> int:
        return round_up(self.layout.locals_end, 8)

    def emit_kernel(self, function: Function) -> None:
        points, frame_bytes = make_resumable(function)
        buffer, thread, block = _STEP_PARAMETERS
        listed = ", ".join(map(str, _STEP_PARAMETERS))
        with self.define("step", f"internal i64 @step({listed}) nounwind"):
            parameters = self.read_parameters(buffer)
            self.enter(parameters, thread, block)
            self.emit_body(function, parameters[: len(function.parameters)])
        with self.define("report", f"internal i64 @report({listed}) nounwind noinline optnone"):
            self._emit_report(points)
        with self.define(ENTRY, f"void @{ENTRY}({', '.join(map(str, ENTRY_PARAMETERS))}) nounwind noinline optnone"):
            self._emit_entry(round_up(self._frame + frame_bytes, RECORD_ALIGNMENT))
        # Functions that were not inlined are emitted next, and take this context.
        self.enter(parameters, thread, block)

    def _emit_entry(self, thread_bytes: int) -> None:
        buffer, launch, first, last = ENTRY_PARAMETERS
        records, kernel = self.layout.records, self.allocate(8 * KernelField.WORDS, 8)
        self.enter(self.read_status(buffer), kernel, kernel)
        fields: dict[int, Operand | int] = {
            KernelField.STEP: Operand("i64 (i8*, i8*, i8*)*", "@step"),
            KernelField.REPORT: Operand("i64 (i8*, i8*, i8*)*", "@report"),
            KernelField.THREAD_BYTES: thread_bytes,
            KernelField.THREAD_CLEARED: records["thread"] - 8 * ThreadField.WORDS,
            KernelField.WARP_BYTES: self.warp_bytes,
            KernelField.BLOCK_BYTES: round_up(records["block"], RECORD_ALIGNMENT),
            KernelField.STATIC_SHARED: self.dynamic_offset,
            **dict(enumerate(self.program.options.cluster or (1, 1, 1), KernelField.CLUSTER_X)),
            KernelField.COOPERATIVE: 1 if "cooperative" in self.program.traits else self.is_cooperative(launch),
            KernelField.REFUSED: 0,
        }
        for index, value in fields.items():
            self.set_field(kernel, index, value)
        addresses = (kernel, buffer, launch, self.offset(self.context["status"], status.ABORT))
        self.call("void", SCHEDULER, *(self.cast("ptrtoint", pointer, "i64") for pointer in addresses), first, last)
        refused = self.load("i64", self.offset(kernel, 8 * KernelField.REFUSED), 8)
        with self.when(self.compare("ne", refused, 0)):
            site = i64(len(self.program.sites))
            message = "the threads that run together need {} bytes, which the host cannot allocate"
            self.program.sites.append(status.Site(message, ("i64",), "MemoryError"))
            self._stop([site, *[i64(0)] * 6, refused])
        self.do("ret void")

    def _emit_report(self, points: list[Operation]) -> None:
        """Record the first thread of a deadlock as the error, and each later one as a related line."""
        buffer, thread, block = _STEP_PARAMETERS
        self.enter(self.read_status(buffer), thread, block)
        sites, numbers = self.program.sites, [0]
        firsts: dict[tuple[str, Location | None], int] = {}
        for point in points:
            waits = _WAITS_FOR.get(point.attributes["reason"], "for something that no thread will do")
            if (waits, point.location) not in firsts:
                firsts[waits, point.location] = len(sites)
                cause = f"no thread can go on, and this one waits {waits}"
                sites.append(status.Site(cause, (), "deadlock", point.location))
                sites.append(status.Site(f"another waits {waits}", (), status.RELATED, point.location))
            numbers.append(firsts[waits, point.location])
        table = self.table(struct.pack(f"={len(numbers)}q", *numbers), GLOBAL, 8)
        site = self.load("i64", self.offset(table, self.binary("mul", self.field("thread", ThreadField.POINT), 8)), 8)
        with self.when(self.compare("ne", self.field("block", BlockField.REPORTED), 0)):
            self.reporter.log(self.binary("add", site, 1))
        self.do(f"ret {self.cast('zext', self._stop([site, *self.position()]), 'i64')}")

    def _stop(self, record: list[Operand]) -> Operand:
        """Stop the launch, and write an error record unless there is one. Return whether it was written."""
        block = self.context["status"]
        flag = self.pointer_to("i32", self.offset(block, status.FAILED))
        first = self.compare("eq", self.let("i32", f"atomicrmw xchg {flag}, i32 1 monotonic"), 0)
        with self.when(first):
            for index, value in enumerate([self.context["token"], *record]):
                self.set_field(self.offset(block, status.ERROR), index, value)
        self.store(i32(1), self.offset(block, status.ABORT), 4, volatile=True)
        return first

    def emit_operation(self, operation: Operation) -> None:
        opcode, attributes = operation.opcode, operation.attributes
        if opcode is RESTORE:
            place = self.offset(self.context["thread"], self._frame + attributes["offset"])
            self.values[operation.result] = self.load(operation.result.type, place, operation.result.type.size)
        elif opcode is SAVE:
            (value,) = operation.operands
            place = self.offset(self.context["thread"], self._frame + attributes["offset"])
            self.store(self.operand(value), place, value.type.size)
        elif opcode is MARK_SPIN:
            self.set_field(self.context["thread"], ThreadField.SPIN, attributes["spin"])
        elif opcode is LEAVE:
            self.set_field(self.context["thread"], ThreadField.POINT, attributes["point"])
            self.do(f"ret i64 {attributes['reason']}")
        elif opcode is DISPATCH:
            start, *others = (self.labels[edge.target].name for edge in operation.edges)
            cases = " ".join(f"i64 {point}, label %{name}" for point, name in enumerate(others, 1))
            self.do(f"switch {self.field('thread', ThreadField.POINT)}, label %{start} [{cases}]")
        else:
            super().emit_operation(operation)

    def local(self, operation: Operation) -> Operand:
        if self.function is not self.program.module.kernel:
            return super().local(operation)
        return self.offset(self.context["thread"], operation.attributes["offset"])

    def leave_kernel(self) -> None:
        self.do(f"ret i64 {Reason.DONE}")


class SchedulerEmitter(CpuEmitter):
    """Emits the scheduler itself, which takes its parameters as a C function does."""

    def emit_kernel(self, function: Function) -> None:
        parameters = [self.fresh(value.type) for value in function.parameters]
        with self.define(SCHEDULER, f"void @{SCHEDULER}({', '.join(map(str, parameters))}) nounwind"):
            self.emit_body(function, parameters)

    def leave_kernel(self) -> None:
        self.do("ret void")
