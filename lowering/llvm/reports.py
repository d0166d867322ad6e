"""Emits the code that writes failed checks and prints to the status block."""

from __future__ import annotations

from collections.abc import Sequence

from bytewarp.errors import CompileError
from bytewarp.lowering import status
from bytewarp.lowering.llvm.builder import Label, Operand, i32, i64
from bytewarp.lowering.llvm.target import Target
from bytewarp.tracer.types import Type

_MAX_CHECKS_FOR_A_BLOCK = 256
"""LLVM's time is quadratic in the number of ways into one block."""


class Reporter:
    """A check costs its caller one branch. A function's checks share a cold block that writes the record."""

    def __init__(self, emitter: Target) -> None:
        self.emitter = emitter
        self._numbers: dict[status.Site, int] = {}
        self._failures: list[tuple[Label, int, Sequence[Operand]]] = []

    def check(
        self,
        condition: Operand,
        exception: str,
        message: str,
        values: Sequence[Operand] = (),
        types: Sequence[Type | str] = (),
    ) -> None:
        """End the thread with an error record at the current operation's line, unless the condition holds."""
        emitter = self.emitter
        onward, failed = emitter.label(), emitter.label()
        emitter.branch(condition, onward, failed, likely=True)
        self._failures.append((failed, self._site(message, types, exception), values))
        emitter.start(onward)

    def print(
        self, message: str, values: Sequence[Operand], types: Sequence[Type | str], related: bool = False
    ) -> None:
        """Log a message. A `related` one is not printed: it labels the current line in the error that follows."""
        emitter = self.emitter
        length, number = 2 + len(values), self._site(message, types, status.RELATED * related)
        words = [emitter.context["token"], i64(length << 32 | number), *values]
        start = self._update("add", status.CURSOR, i64(8 * length))
        with emitter.when(emitter.compare("ule", start, status.SIZE - status.LOG - 8 * length)):
            self._write(emitter.offset(self._field(status.LOG), start), words)
        emitter.store(i32(1), self._field(status.PRINTED), 4, volatile=True)

    def read_abort(self) -> Operand:
        return self.emitter.load("i32", self._field(status.ABORT), 4, volatile=True)

    def write_abort(self) -> None:
        self.emitter.store(i32(1), self._field(status.ABORT), 4, volatile=True)

    def finish_function(self) -> None:
        """Emit the blocks to which the checks so far have branched."""
        failures, self._failures = self._failures, []
        for first in range(0, len(failures), _MAX_CHECKS_FOR_A_BLOCK):
            self._report(failures[first : first + _MAX_CHECKS_FOR_A_BLOCK])

    def _report(self, failures: list[tuple[Label, int, Sequence[Operand]]]) -> None:
        emitter = self.emitter
        # A value takes 64 bits only where it must, because this block's registers count too.
        count = max(len(values) for _, _, values in failures)
        wide = [any(i < len(v) and _bits(v[i]) > 32 for _, _, v in failures) for i in range(count)]
        report = emitter.label("i32", *("i64" if flag else "i32" for flag in wide))
        for label, number, values in failures:
            emitter.start(label)
            words = [self._word(value, slot.type) for value, slot in zip(values, report.parameters[1:], strict=False)]
            unused = [Operand(slot.type, "undef") for slot in report.parameters[1 + len(words) :]]
            emitter.jump(report, i32(number), *words, *unused)
        site, *words = emitter.start(report)
        # Reading first spares the bus an atomic for each of perhaps millions of failing threads.
        with emitter.when(emitter.compare("eq", emitter.load("i32", self._field(status.FAILED), 4, volatile=True), 0)):
            with emitter.when(emitter.compare("eq", self._update("xchg", status.FAILED, i32(1)), 0)):
                self._write(
                    self._field(status.ERROR), [emitter.context["token"], site, *emitter.user_position(), *words]
                )
                self.write_abort()
        emitter.raise_abort()
        emitter.end_user_thread()

    def _site(self, message: str, types: Sequence[Type | str], exception: str = "") -> int:
        if len(types) > status.MOST_VALUES:
            raise CompileError(f"a message can show {status.MOST_VALUES} numbers, and this one has {len(types)}")
        site = status.Site(message, tuple(map(str, types)), exception, self.emitter.operation.location)
        sites = self.emitter.program.sites
        if site not in self._numbers:
            self._numbers[site] = len(sites)
            sites.append(site)
        return self._numbers[site]

    def _field(self, offset: int) -> Operand:
        return self.emitter.offset(self.emitter.context["status"], offset)

    def _update(self, how: str, offset: int, value: Operand) -> Operand:
        pointer = self.emitter.pointer_to(value.type, self._field(offset))
        return self.emitter.let(value.type, f"atomicrmw {how} {pointer}, {value} monotonic")

    def _write(self, record: Operand, values: Sequence[Operand]) -> None:
        # The block is zeroed, so a short value needs no upper half, nor a register for it.
        for index, value in enumerate(values):
            word = self._word(value, "i64" if _bits(value) > 32 else "i32")
            self.emitter.store(word, self.emitter.offset(record, 8 * index), 8, volatile=True)

    def _word(self, value: Operand, type: str) -> Operand:
        """Return a value's bits, extended with zeros."""
        bits = self.emitter.cast("ptrtoint" if value.type.endswith("*") else "bitcast", value, f"i{_bits(value)}")
        return self.emitter.cast("zext", bits, type)


def _bits(value: Operand) -> int:
    return 64 if value.type.endswith("*") else {"float": 32, "double": 64}.get(value.type) or int(value.type[1:])
