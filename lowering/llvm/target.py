"""What differs between machines, as the lowerings of operations see it."""

from __future__ import annotations

import abc
from collections.abc import Sequence

from bytewarp.errors import CompileError
from bytewarp.lowering.backends.protocol import Program
from bytewarp.lowering.llvm import floats
from bytewarp.lowering.llvm.builder import Builder, Operand
from bytewarp.tracer.mir.ir import Function, Operation
from bytewarp.tracer.types import Type


class Target(Builder, abc.ABC):
    """The base of `Emitter`: the methods that a back end overrides, and those that a lowering calls."""

    dialect: str
    function_attributes = "nounwind"
    widest_access = 16
    """The most bytes that are loaded or stored as one vector."""

    def __init__(self, program: Program) -> None:
        super().__init__()
        self.program = program
        self.operation: Operation
        """The operation that is being emitted."""
        self.context: dict[str, Operand] = {}
        """Values that every function can see: "status" and "token" if the program has them, and a subclass's own."""
        self._tables: dict[tuple[bytes, Type, int], Operand] = {}

    # What a back end says.

    @abc.abstractmethod
    def emit_kernel(self, function: Function) -> None:
        """Define the entry point: fill `context`, then call `emit_body` with the parameters."""

    @abc.abstractmethod
    def leave_kernel(self) -> None:
        """End the current block, in the kernel's own body, by ending the thread."""

    @abc.abstractmethod
    def position(self) -> Sequence[Operand]:
        """Return the block's x, y and z and then the thread's, as i32."""

    @abc.abstractmethod
    def shared(self, operation: Operation) -> Operand:
        """Return the pointer of a `shared` operation."""

    @abc.abstractmethod
    def library_math(self, name: str, operands: Sequence[Operand]) -> Operand:
        """Call the C function of this name (with its "f" for float), for which LLVM has no exact instruction."""

    def user_position(self) -> Sequence[Operand]:
        """Return the position that an error names."""
        return self.position()

    def end_user_thread(self) -> None:
        """End the current block after a failed check."""
        self.end_thread()

    def local(self, operation: Operation) -> Operand:
        """Return the pointer of a `local` operation."""
        pointer = self.allocate(max(operation.attributes["size"], 1), operation.attributes["alignment"])
        return self.cast("addrspacecast", pointer, operation.result.type)

    def widen(self, bits: Operand, source: Type) -> Operand:
        """Convert a float below 32 bits to f32. The default needs no hardware support."""
        return floats.widen(self, bits, source)

    def narrow(self, value: Operand, target: Type) -> Operand:
        """Round f32 or f64 to a float below 32 bits. The default needs no hardware support."""
        return floats.narrow(self, value, target)

    def integer_to_float(self, value: Operand, source: Type, target: Type) -> Operand:
        """Convert an integer or a bool to f32 or f64."""
        return self.cast("sitofp" if source.kind == "signed" else "uitofp", value, target)

    def float_to_integer(self, value: Operand, target: Type) -> Operand:
        """Truncate, saturating, with NaN as 0."""
        sign, source = "s" if target.kind == "signed" else "u", "f32" if value.type == "float" else "f64"
        return self.call(target, f"llvm.fpto{sign}i.sat.i{target.bits}.{source}", value)

    def address(self, pointer: Operand, target: Type) -> Operand:
        """Convert a pointer to an integer."""
        return self.cast("ptrtoint", pointer, target)

    def break_off(self) -> None:
        """Do what must come first on a path that ends the thread early."""

    def raise_abort(self) -> None:
        """Do whatever `poll_abort` needs of a failing thread, besides the status block's abort flag."""

    @abc.abstractmethod
    def poll_abort(self) -> None:
        """End the thread if another has failed. A wait calls this each time that it has to go round again."""

    def assembly(self, template: str, operation: Operation, operands: Sequence[Operand]) -> Sequence[Operand]:
        """Emit a lowering that is a string."""
        raise CompileError(f"{operation.opcode.name} is inline assembly, which the {self.dialect} back end cannot run")

    def stop_in_debugger(self) -> None:
        """Emit the target's breakpoint instruction, if it has one."""

    def locate(self, operation: Operation) -> None:
        """Note where the next instructions come from."""

    # What the emitter provides.

    @abc.abstractmethod
    def end_thread(self) -> None:
        """End the current block by ending the thread, from any function."""

    @abc.abstractmethod
    def check(self, operation: Operation, condition: Operand, *values: Operand) -> None:
        """Emit a `check` operation."""

    @abc.abstractmethod
    def print(self, operation: Operation, *values: Operand) -> None:
        """Emit a `print` operation."""

    @abc.abstractmethod
    def call_function(self, operation: Operation, *arguments: Operand) -> list[Operand]:
        """Emit a call that was not inlined."""

    def table(self, data: bytes, pointer: Type, alignment: int) -> Operand:
        """Return a pointer to read-only bytes. Equal tables are stored once."""
        key = data, pointer, alignment
        if key not in self._tables:
            content = 'c"\\' + data.hex("\\") + '"' if data else "zeroinitializer"
            name = f"table{len(self._tables)}"
            self._tables[key] = self.variable(name, "internal constant", len(data), content, alignment, pointer)
        return self._tables[key]
