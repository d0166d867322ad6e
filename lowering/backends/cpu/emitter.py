"""What is particular to the CPU in the LLVM IR, whichever way the threads are run."""

from __future__ import annotations

from collections.abc import Sequence

from bytewarp.lowering import status
from bytewarp.lowering.backends.cpu.layout import Layout
from bytewarp.lowering.backends.cpu.loops import INTERRUPT
from bytewarp.lowering.backends.cpu.records import RECORD_ALIGNMENT, BlockField, ThreadField, round_up
from bytewarp.lowering.backends.protocol import Program
from bytewarp.lowering.compiled import lay_out
from bytewarp.lowering.llvm.builder import Operand, i64
from bytewarp.lowering.llvm.emitter import Emitter
from bytewarp.lowering.llvm.reports import Reporter
from bytewarp.tracer import types
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Operation
from bytewarp.tracer.types import Type

ENTRY = "bytewarp_entry"
ENTRY_PARAMETERS = (
    Operand("i8*", "%parameters"),
    Operand("i8*", "%launch"),
    Operand("i64", "%first"),
    Operand("i64", "%last"),
)
"""The packed parameters, the launch's shape, and the range of work units."""
_ONLY_IN_DOUBLE = ("hypotf", "ldexpf")
"""Windows' C library has these only as inline functions in its headers."""


class _Reporter(Reporter):
    def write_abort(self) -> None:
        """As on a GPU, the other threads run on after a failed check. The abort flag is left for stopping them all."""

    def log(self, site: Operand) -> None:
        """Log a site that has no values, and whose number is known only at run time."""
        emitter = self.emitter
        start = self._update("add", status.CURSOR, i64(16))
        with emitter.when(emitter.compare("ule", start, status.SIZE - status.LOG - 16)):
            words = [emitter.context["token"], emitter.binary("or", site, 2 << 32)]
            self._write(emitter.offset(self._field(status.LOG), start), words)


class CpuEmitter(Emitter):
    """The emitter that an intrinsic's `cpu` lowering is given. Its context has the "thread" and "block" records."""

    dialect = "cpu"
    reporter: _Reporter

    def __init__(self, program: Program, layout: Layout) -> None:
        super().__init__(program)
        self.layout = layout
        self.reporter = _Reporter(self)
        self.warp_bytes = round_up(layout.records["warp"], RECORD_ALIGNMENT)

    # For intrinsics.

    def field(self, record: str, index: int, type: Type | str = "i64") -> Operand:
        """Read a word of the thread's or the block's record, as an integer or a pointer."""
        word = self.load("i64", self.offset(self.context[record], 8 * index), 8)
        return self.cast("inttoptr" if self.type(type).endswith("*") else "trunc", word, type)

    def record(self, scope: str) -> Operand:
        """Return the pointer to the record of the thread, its warp, its block, or its warpgroup's first warp."""
        if scope in ("thread", "block"):
            return self.context[scope]
        warp = self.field("thread", ThreadField.WARP, "i8*")
        if scope == "warp":
            return warp
        place = self.binary("and", self.binary("lshr", self.field("thread", ThreadField.RANK), 5), 3)
        return self.offset(warp, self.binary("mul", place, -self.warp_bytes))

    def dynamic_shared(self) -> Operand:
        return self.offset(self.field("block", BlockField.SHARED, "i8*"), self.dynamic_offset)

    @property
    def dynamic_offset(self) -> int:
        return round_up(self.layout.shared, 128)

    # For subclasses.

    def set_field(self, record: Operand, index: int, value: Operand | int) -> None:
        word = i64(value) if isinstance(value, int) else value
        word = self.cast("ptrtoint" if word.type.endswith("*") else "zext", word, "i64")
        self.store(word, self.offset(record, 8 * index), 8)

    def read_parameters(self, buffer: Operand) -> list[Operand]:
        """Unpack a launch's parameters. The last two are the status block and the token."""
        values = []
        for parameter, slot in zip(self.program.parameters, lay_out(self.program.parameters), strict=True):
            place = self.offset(buffer, slot.offset)
            if parameter.blob_size:
                values.append(place)
            elif parameter.type is types.BOOL:
                values.append(self.compare("ne", self.load("i8", place, 1), 0))
            else:
                values.append(self.load(parameter.type, place, 1))
        return values

    def read_status(self, buffer: Operand) -> tuple[Operand, Operand]:
        block, token = (self.offset(buffer, slot.offset) for slot in lay_out(self.program.parameters)[-2:])
        return self.load("i8*", block, 1), self.load("i64", token, 1)

    def enter(self, parameters: Sequence[Operand], thread: Operand, block: Operand) -> None:
        self.context = {"status": parameters[-2], "token": parameters[-1], "thread": thread, "block": block}

    def is_cooperative(self, launch: Operand) -> Operand:
        """Say whether the launch has made the whole grid one work unit."""
        return self.compare("ne", self.load("i32", self.offset(launch, 28), 4), 0)

    def stop_requested(self) -> Operand:
        return self.compare("ne", self.reporter.read_abort(), 0)

    # The emitter's hooks.

    def emit_operation(self, operation: Operation) -> None:
        opcode = operation.opcode
        if opcode is INTERRUPT:
            self.end_thread_unless(self.compare("eq", self.reporter.read_abort(), 0))
        elif opcode is ops.CONVERT and {operation.operands[0].type, operation.result.type} == {types.SHARED, types.U64}:
            # An address in the shared space counts from the start of the cluster's memory.
            value, base = self.operand(operation.operands[0]), self.field("block", BlockField.CLUSTER_SHARED)
            if operation.result.type is types.U64:
                self.values[operation.result] = self.binary("sub", self.cast("ptrtoint", value, "i64"), base)
            else:
                self.values[operation.result] = self.cast("inttoptr", self.binary("add", value, base), "i8*")
        else:
            super().emit_operation(operation)

    def position(self) -> list[Operand]:
        places = (("block", BlockField.X), ("thread", ThreadField.X))
        return [self.field(record, first + axis, "i32") for record, first in places for axis in range(3)]

    def shared(self, operation: Operation) -> Operand:
        return self.offset(self.field("block", BlockField.SHARED, "i8*"), operation.attributes["offset"])

    def library_math(self, name: str, operands: Sequence[Operand]) -> Operand:
        if name in _ONLY_IN_DOUBLE:
            wide = [self.cast("fpext", it, "double") if it.type == "float" else it for it in operands]
            return self.cast("fptrunc", self.library_math(name.removesuffix("f"), wide), "float")
        # Kernels cannot see errno, so the call is as good as pure.
        # LLVM turns an `fmod` that cannot set errno into `frem nnan`, which is poison when an operand is NaN.
        attributes = "nounwind readnone willreturn" + " nobuiltin" * name.startswith("fmod")
        return self.call(operands[0].type, name, *operands, attributes=attributes)

    def poll_abort(self) -> None:
        failed = self.load("i32", self.offset(self.context["status"], status.FAILED), 4, volatile=True)
        self.end_thread_unless(self.compare("eq", failed, 0))
