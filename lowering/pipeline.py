"""Takes a traced module through the core, the passes and a back end. Timing, dumps and verification happen here."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from bytewarp.errors import CompileError
from bytewarp.lowering.analysis.convergence import Collectives
from bytewarp.lowering.analysis.written import written_parameters
from bytewarp.lowering.architecture import Architecture
from bytewarp.lowering.backends.protocol import Program, find_backend
from bytewarp.lowering.compiled import Compiled, lay_out
from bytewarp.lowering.intrinsic import Intrinsic, Needs
from bytewarp.lowering.options import CompileOptions, Pass
from bytewarp.lowering.passes import DEFAULT_PASSES
from bytewarp.lowering.passes.expand import expand
from bytewarp.lowering.passes.inline import inline
from bytewarp.lowering.passes.launch import apply_launch_facts
from bytewarp.lowering.passes.waits import poll_in_waits
from bytewarp.lowering.safety.contracts import apply_shapes
from bytewarp.lowering.safety.markers import MARKERS
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Module, Operation
from bytewarp.tracer.mir.printer import format_module
from bytewarp.tracer.mir.verifier import verify


def compile_module(module: Module, options: CompileOptions) -> Compiled:
    """Compile a kernel. The module is changed on the way."""
    backend = find_backend(options.backend, options.trace.target)
    if backend.target != options.trace.target:
        raise CompileError(f"the back end {backend.name!r} compiles for {backend.target}, not {options.trace.target}")
    program = Program(module, options, Architecture.parse(options.trace.arch))
    with _stage(program, "traced"):
        pass
    with _stage(program, "inline"):
        inline(module)
    with program.timing("analyses"):
        apply_shapes(module, options.shapes)
        if options.safe or any(operation.opcode in MARKERS for operation in _operations(module)):
            from bytewarp.lowering.safety.checker import enforce  # Slow to import.

            enforce(program)
        if options.cluster and options.cluster != (1, 1, 1):
            _require(program, "a cluster", Needs(90, 78), None)
        for validate in dict.fromkeys(used.validate for used in _admit_intrinsics(program) if used.validate):
            validate(module)
        program.written = tuple(sorted({*program.written, *written_parameters(module)}))
    with _stage(program, "expand"):
        if options.sanitize:
            from bytewarp.lowering.sanitizer import probes

            probes.probe_intrinsics(program)
        # What the CPU does in an instruction's stead is not bound by the architecture that it stands in for.
        if expand(module, backend.dialect, options.trace) and backend.target != "cpu":
            _admit_intrinsics(program)
        apply_launch_facts(module, options)
        if options.sanitize:
            probes.probe_expanded(program)
    passes = DEFAULT_PASSES if options.passes is None else options.passes
    for item in passes:
        _run_pass(program, item)
    if any(item not in DEFAULT_PASSES for item in passes):
        program.written = tuple(sorted({*program.written, *written_parameters(module)}))
        if backend.target != "cpu":
            _admit_intrinsics(program)
        expand(module, backend.dialect, options.trace)
    with _stage(program, "mir"):
        operations = _operations(module)
        can_fail = any(
            it.opcode is ops.CHECK or it.opcode is ops.CALL and "recursive" in it.attributes for it in operations
        )
        program.has_status = can_fail or any(operation.opcode is ops.PRINT for operation in operations)
        if can_fail and "waits" in program.traits:
            poll_in_waits(module)
    artifact = backend.compile(program)
    return Compiled(
        target=backend.target,
        arch=str(program.architecture),
        slots=lay_out(program.parameters),
        written=program.written,
        sites=tuple(program.sites),
        traits=tuple(sorted(program.traits)),
        block=options.block,
        max_threads=options.max_threads,
        cluster=options.cluster,
        timings=program.timings,
        **vars(artifact),
    )


def _operations(module: Module) -> list[Operation]:
    return [it for function in module.functions.values() for block in function.blocks for it in block.operations]


@contextlib.contextmanager
def _stage(program: Program, name: str) -> Iterator[None]:
    with program.timing(name):
        yield
    program.show(name, lambda: format_module(program.module, lines=True))
    if program.options.verify or os.environ.get("BYTEWARP_VERIFY") == "1":
        try:
            verify(program.module)
        except CompileError as error:
            raise CompileError(f"the MIR is broken at the stage {name!r}: {error.cause}", "", error.location) from None


def _run_pass(program: Program, item: Pass) -> None:
    name = getattr(item, "__name__", type(item).__name__)
    with _stage(program, name):
        if item in DEFAULT_PASSES:
            item(program.module)
            return
        collectives = Collectives(program.module)
        try:
            item(program.module)
        except CompileError:
            raise
        except Exception as error:
            raise CompileError(f"the pass {name} raised {error!r}") from error
        try:
            verify(program.module)
            collectives.compare(program.module)
        except CompileError as error:
            raise CompileError(f"the pass {name} broke the MIR: {error.cause}", "", error.location) from None
        except (AttributeError, TypeError) as error:
            raise CompileError(f"the pass {name} broke the MIR: it left a foreign object in it ({error})") from error


def _admit_intrinsics(program: Program) -> list[Intrinsic]:
    """Refuse what the architecture lacks before LLVM sees it, since LLVM would abort the process."""
    used: dict[Intrinsic, None] = {}
    for operation in _operations(program.module):
        if isinstance(opcode := operation.opcode, Intrinsic):
            _require(program, opcode.name, opcode.needs(operation), operation)
            program.traits |= opcode.traits
            used[opcode] = None
    return list(used)


def _require(program: Program, what: str, needs: Needs, operation: Operation | None) -> None:
    if not needs.met_by(program.architecture.sm):
        cause = f"{what} needs {needs}, compiling for {program.options.trace.arch}"
        raise CompileError(cause, "compile for an architecture that has it", operation.location if operation else None)
    if needs.ptx or needs.only:
        program.architecture = program.architecture.granting(needs)
