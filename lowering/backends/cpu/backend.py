"""Compiles a program to object code for the host, and loads such code."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from bytewarp.errors import CompileError
from bytewarp.lowering.backends.cpu import machine
from bytewarp.lowering.backends.cpu.emitter import ENTRY, CpuEmitter
from bytewarp.lowering.backends.cpu.interior import reads_x
from bytewarp.lowering.backends.cpu.layout import Layout, lay_out_memory
from bytewarp.lowering.backends.cpu.loops import INTERRUPT, prepare_loops
from bytewarp.lowering.backends.cpu.plain import PlainEmitter
from bytewarp.lowering.backends.cpu.scheduled import SCHEDULER, ScheduledEmitter, SchedulerEmitter
from bytewarp.lowering.backends.protocol import Artifact, Program
from bytewarp.lowering.intrinsic import Intrinsic
from bytewarp.lowering.intrinsics.emulation import suspend
from bytewarp.lowering.options import CompileOptions
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Operation, Parameter, Value
from bytewarp.tracer.options import TraceOptions
from bytewarp.tracer.types import I64, SHARED
from bytewarp.tracer.values.abstract import Scalar

if TYPE_CHECKING:
    from bytewarp.lowering.compiled import Compiled
    from bytewarp.lowering.sanitizer.entry import Sanitized

_STACK_BYTES = 1 << 16
"""Local arrays above this size go on the heap, because a worker's stack may be small."""


class CpuBackend:
    """The code is one object file. If the kernel needs the scheduler, the scheduler's object file follows it."""

    name = target = dialect = "cpu"

    def compile(self, program: Program) -> Artifact:
        program.has_status = True
        module = program.module
        for function in module.functions.values():
            prepare_loops(function, is_kernel=function is module.kernel)
            for operation in function.operations() if function is not module.kernel else ():
                if operation.opcode is suspend:
                    cause = "on the CPU, a recursive function cannot wait for other threads"
                    raise CompileError(cause, "write the recursion as a loop", operation.location)
        layout = lay_out_memory(program)
        scheduled = _needs_scheduler(program, layout)
        emitter = (ScheduledEmitter if scheduled else PlainEmitter)(program, layout)
        code = _object_code(emitter, vectorise=not scheduled and any(map(reads_x, module.kernel.operations())))
        # Without "loops", the time of a launch hardly depends on its data.
        loops = scheduled or any(operation.opcode in (INTERRUPT, ops.CALL) for operation in module.kernel.operations())
        details = {"kernel_bytes": len(code), "loops": loops, "sanitized": program.options.sanitize}
        details["safe"] = program.options.safe
        if scheduled:
            with program.timing("scheduler"):
                code += _scheduler_code()
        return Artifact("object", code, ENTRY, layout.shared, details=details)


BACKEND = CpuBackend()


def load(compiled: Compiled) -> machine.Loaded | Sanitized:
    """Make a kernel callable. Its entry is at `.address` for as long as the result lives."""
    size = compiled.details["kernel_bytes"]
    kernel, scheduler = compiled.code[:size], compiled.code[size:]
    imports = {SCHEDULER: _load_scheduler(scheduler).address} if scheduler else {}
    if compiled.details["sanitized"]:
        from bytewarp.lowering.sanitizer.entry import Sanitized

        return Sanitized(compiled, lambda more: machine.Loaded(kernel, compiled.entry, imports | more))
    return machine.Loaded(kernel, compiled.entry, imports)


def _needs_scheduler(program: Program, layout: Layout) -> bool:
    def needs_it(operation: Operation) -> bool:
        opcode = operation.opcode
        if opcode is ops.SHARED or any(result.type is SHARED for result in operation.results):
            return True
        return isinstance(opcode, Intrinsic) and "scheduled" in opcode.traits

    if program.options.cluster or "cooperative" in program.traits or layout.locals_end > _STACK_BYTES:
        return True
    return any(needs_it(it) for function in program.module.functions.values() for it in function.operations())


def _object_code(emitter: CpuEmitter, vectorise: bool) -> bytes:
    program = emitter.program
    with program.timing("emit"):
        emitter.emit_module()
        text = emitter.render(*machine.heading())
    program.show("llvm", lambda: text)
    with program.timing("llvm"):
        # Higher levels cost compile time, and gain little but for the vectoriser.
        return machine.compile_object(text, min(program.options.opt, 2 if vectorise else 1), vectorise, program.show)


class _SchedulerBackend(CpuBackend):
    def compile(self, program: Program) -> Artifact:
        emitter = SchedulerEmitter(program, lay_out_memory(program))
        return Artifact("object", _object_code(emitter, vectorise=False), SCHEDULER)


@functools.cache
def _scheduler_code() -> bytes:
    # Loading a cached kernel needs none of these.
    from bytewarp.lowering.backends.cpu.scheduler import run_units
    from bytewarp.lowering.pipeline import compile_module
    from bytewarp.tracer.trace import trace_function

    options, code = TraceOptions(target="cpu", boundscheck=False), run_units.__code__
    parameters = [Parameter(name, I64) for name in code.co_varnames[: code.co_argcount]]
    module = trace_function(run_units, [Scalar(Value(I64), weak=True) for _ in parameters], options)
    module.parameters = parameters
    return compile_module(module, CompileOptions(options, _SchedulerBackend())).code


@functools.cache
def _load_scheduler(code: bytes) -> machine.Loaded:
    return machine.Loaded(code, SCHEDULER, {})
