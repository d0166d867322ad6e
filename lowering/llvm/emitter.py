"""Walks the MIR and writes LLVM IR. A back end subclasses it, and fills in the methods of `Target`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from bytewarp.errors import CompileError
from bytewarp.lowering.backends.protocol import Program
from bytewarp.lowering.intrinsic import Expansion, Intrinsic
from bytewarp.lowering.llvm.builder import FALSE, TRUE, Label, Operand, i32, struct_of
from bytewarp.lowering.llvm.core import CORE
from bytewarp.lowering.llvm.reports import Reporter
from bytewarp.lowering.llvm.target import Target
from bytewarp.lowering.status import WIDENED
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.flow import reverse_postorder
from bytewarp.tracer.mir.ir import Block, Constant, Edge, Function, Operation, Value


class Emitter(Target):
    """Emits one program. `emit_module` calls `emit_kernel`, which a subclass writes around `emit_body`.

    A function that was not inlined takes `context`, then its depth, then its own parameters. It returns a struct:
    whether the thread lives on, then its results.
    """

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.function = program.module.kernel
        self.values: dict[Value, Operand] = {}
        self.labels: dict[Block, Label] = {}
        self.reporter = Reporter(self)
        self.is_recursive = False
        self._depth = i32(0)
        self._pending: list[Function] = []
        self._requested: set[str] = set()
        self._user_thread: tuple[Operation, Operand, Operand] | None = None
        """In a coarsened kernel: the `begin_thread`, and its operands."""
        self._next_user_thread: Edge | None = None

    def poll_abort(self) -> None:
        if "status" in self.context:
            self.end_thread_unless(self.compare("eq", self.reporter.read_abort(), 0))

    def check(self, operation: Operation, condition: Operand, *values: Operand) -> None:
        attributes = operation.attributes
        widened = attributes.get("widened", ())
        types = [value.type.name + WIDENED * (place in widened) for place, value in enumerate(operation.operands)][1:]
        self.reporter.check(condition, attributes["exception"], attributes["message"], values, types)

    def print(self, operation: Operation, *values: Operand) -> None:
        attributes, types = operation.attributes, [value.type.name for value in operation.operands]
        self.reporter.print(attributes["message"], values, types, attributes.get("related", False))

    def begin_thread(self, operation: Operation, block: Operand, thread: Operand) -> Operand:
        self._user_thread = operation, block, thread
        return TRUE

    def user_position(self) -> Sequence[Operand]:
        position = list(self.position())
        if self._user_thread is not None:
            begin, *place = self._user_thread
            position[begin.attributes["axis"] :: 3] = place
        return position

    def end_user_thread(self) -> None:
        if self._next_user_thread is None:
            self.end_thread()
        else:
            self.take(self._next_user_thread)

    def emit_module(self) -> None:
        self.emit_kernel(self.program.module.kernel)
        while self._pending:
            self._emit_callee(self._pending.pop())

    def operand(self, value: Value) -> Operand:
        return self.constant(value.type, value.value) if isinstance(value, Constant) else self.values[value]

    def emit_body(self, function: Function, arguments: Sequence[Operand]) -> None:
        """Go on from the current block into the function's blocks. Afterwards there is no open block."""
        self.function = function
        blocks = reverse_postorder(function)
        self.labels = {block: self.label(*(value.type for value in block.parameters)) for block in blocks}
        self.jump(self.labels[blocks[0]], *arguments)
        for block in blocks:
            self.values.update(zip(block.parameters, self.start(self.labels[block]), strict=True))
            for operation in block.operations:
                self.emit_operation(operation)
        self.reporter.finish_function()

    def emit_operation(self, operation: Operation) -> None:
        self.operation = operation
        self.locate(operation)
        operands = [self.operand(value) for value in operation.operands]
        opcode = operation.opcode
        lowering = opcode.lowerings.get(self.dialect) if isinstance(opcode, Intrinsic) else CORE.get(opcode)
        try:
            results: Any = None
            if opcode in ops.TERMINATORS:
                self._terminate(operation, operands)
            elif lowering is None or isinstance(lowering, Expansion):
                raise CompileError(f"{opcode.name} is not available on the {self.dialect} back end")
            elif isinstance(lowering, str):
                results = self.assembly(lowering, operation, operands)
            else:
                results = lowering(self, operation, *operands)
            if operation.results:
                self._bind(operation, [results] if isinstance(results, Operand) else list(results or ()))
        except CompileError as error:
            error.location = error.location or operation.location
            raise

    def _bind(self, operation: Operation, results: list[Operand]) -> None:
        given, wanted = [item.type for item in results], [self.type(value.type) for value in operation.results]
        if given != wanted:
            raise CompileError(f"the lowering of {operation.opcode.name} gave {given} where {wanted} was expected")
        self.values.update(zip(operation.results, results, strict=True))

    def _terminate(self, operation: Operation, operands: list[Operand]) -> None:
        if operation.opcode is ops.JUMP:
            self.take(operation.edges[0])
        elif operation.opcode is ops.BRANCH:
            if self._user_thread is not None and operation.operands[0] is self._user_thread[0].result:
                self._next_user_thread = operation.edges[1]
            ways = [self.label() if edge.arguments else self.labels[edge.target] for edge in operation.edges]
            fails = [edge.target.terminator.opcode is ops.EXIT for edge in operation.edges]
            self.branch(operands[0], ways[0], ways[1], likely=fails[1] if fails[0] != fails[1] else None)
            for way, edge in zip(ways, operation.edges, strict=True):
                if edge.arguments:
                    self.start(way)
                    self.take(edge)
        elif operation.opcode is ops.RETURN and self.function is not self.program.module.kernel:
            self.do(f"ret {self.pack([TRUE, *operands])}")
        else:
            self.end_thread()

    def take(self, edge: Edge) -> None:
        self.jump(self.labels[edge.target], *map(self.operand, edge.arguments))

    def end_thread(self) -> None:
        if self.function is self.program.module.kernel:
            self.leave_kernel()
        else:
            rest = [Operand(self.type(type), "undef") for type in self.function.result_types]
            self.do(f"ret {self.pack([FALSE, *rest])}")

    def end_thread_unless(self, condition: Operand) -> None:
        onward, end = self.label(), self.label()
        self.branch(condition, onward, end, likely=True)
        self.start(end)
        self.break_off()
        self.end_thread()
        self.start(onward)

    # Calls that were not inlined.

    def call_function(self, operation: Operation, *arguments: Operand) -> list[Operand]:
        callee = self.program.module.functions[operation.attributes["callee"]]
        if callee.name not in self._requested:
            self._requested.add(callee.name)
            self._pending.append(callee)
        depth = self._depth
        if operation.attributes.get("recursive"):
            self.is_recursive, most = True, self.program.options.max_depth
            message = f"maximum recursion depth exceeded: the kernel was compiled with max_depth={most}"
            self.reporter.check(self.compare("ult", depth, most), "RecursionError", message)
            depth = self.binary("add", depth, 1)
        passed = ", ".join(map(str, (*self.context.values(), depth, *arguments)))
        returned = self.invoke(self._returned(callee), f"@call_{callee.name}({passed}) {self.function_attributes}")
        alive, *results = self.unpack(returned, ["i1", *callee.result_types])
        self.end_thread_unless(alive)
        return results

    def _returned(self, function: Function) -> str:
        return struct_of(["i1", *map(self.type, function.result_types)])

    def _emit_callee(self, function: Function) -> None:
        self.context = {name: self.fresh(value.type) for name, value in self.context.items()}
        self._depth = self.fresh("i32")
        arguments = [self.fresh(value.type) for value in function.parameters]
        parameters = ", ".join(map(str, (*self.context.values(), self._depth, *arguments)))
        name = f"call_{function.name}"
        header = f"internal {self._returned(function)} @{name}({parameters}) noinline {self.function_attributes}"
        with self.define(name, header):
            self.emit_body(function, arguments)
