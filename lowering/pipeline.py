"""The compiler after tracing: one table of stages, and the loop that runs, times, shows and verifies them."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

from bytewarp.errors import CompileError
from bytewarp.lowering.analysis.convergence import Collectives
from bytewarp.lowering.analysis.overwrites import find_overwrites
from bytewarp.lowering.analysis.written import read_parameters, written_parameters
from bytewarp.lowering.architecture import Architecture, Needs
from bytewarp.lowering.backends.protocol import Program, find_backend
from bytewarp.lowering.compiled import Compiled, lay_out
from bytewarp.lowering.intrinsic import Intrinsic
from bytewarp.lowering.options import CompileOptions, Pass
from bytewarp.lowering.passes import DEFAULT_PASSES, coarsen_threads
from bytewarp.lowering.passes.expand import expand
from bytewarp.lowering.passes.inline import inline
from bytewarp.lowering.passes.launch import apply_launch_facts
from bytewarp.lowering.passes.overflow import lower_overflow
from bytewarp.lowering.passes.polling import make_polling_atomic
from bytewarp.lowering.passes.waits import poll_in_waits
from bytewarp.lowering.requests import apply_requests, parameters_kept
from bytewarp.lowering.safety.contracts import apply_shapes
from bytewarp.lowering.safety.markers import MARKERS
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Module, Operation
from bytewarp.tracer.mir.printer import format_module
from bytewarp.tracer.mir.verifier import verify

Step = Callable[[Program], None]


class Stage(NamedTuple):
    """Steps that are timed together. Their result is shown to the observer under the stage's name."""

    name: str
    steps: tuple[Step, ...] = ()
    required: bool = True
    """Otherwise it is a default pass. `kernel(passes=[...])` replaces all of those."""
    shown: bool = True


def _on_module(item: Pass) -> Step:
    return lambda program: item(program.module)


def _apply_shapes(program: Program) -> None:
    apply_shapes(program.module, program.options.shapes)


def _prove_safety(program: Program) -> None:
    if program.options.safe or any(operation.opcode in MARKERS for operation in _operations(program.module)):
        from bytewarp.lowering.safety.checker import enforce  # Slow to import.

        enforce(program)


def _validate_intrinsics(program: Program) -> None:
    for validate in dict.fromkeys(used.validate for used in _intrinsics(program.module) if used.validate):
        validate(program.module)


def _run_transforms(program: Program) -> None:
    """Run the kernel's own transforms, and then those of the intrinsics that it uses, each once."""
    done: set[Pass] = set()
    waiting = list(program.options.transforms)
    while True:
        for transform in waiting:
            _run(program, _extension("transform", transform))
            inline(program.module)
        done.update(waiting)
        declared = dict.fromkeys(used.transform for used in _intrinsics(program.module))
        waiting = [transform for transform in declared if transform and transform not in done]
        if not waiting:
            return


def _check_architecture(program: Program) -> None:
    """Refuse what the architecture lacks before LLVM sees it, since LLVM would abort the process."""
    if program.options.cluster not in (None, (1, 1, 1)):
        _require(program, "a cluster", Needs(90, 78), None)
    for operation in _operations(program.module):
        if isinstance(opcode := operation.opcode, Intrinsic):
            _require(program, opcode.name, opcode.needs(operation), operation)
            program.traits |= opcode.traits


def _check_register_claims(program: Program) -> None:
    if "trades_registers" in program.traits:
        from bytewarp.lowering.analysis.registers import check_register_claims  # Slow to import.

        check_register_claims(program.module.kernel, program.options)


def _find_written(program: Program) -> None:
    program.written = tuple(sorted({*program.written, *written_parameters(program.module)}))
    program.unread = tuple(sorted({*program.written}.difference(read_parameters(program.module))))


def _probe_intrinsics(program: Program) -> None:
    if program.options.sanitize:
        from bytewarp.lowering.sanitizer import probes

        probes.probe_intrinsics(program)


def _choose_accuracy(program: Program) -> None:
    if any(operation.opcode is ops.MATH for operation in _operations(program.module)):
        from bytewarp.lowering.passes.accuracy import choose_accuracy  # Slow to import.

        choose_accuracy(program.module, program.options.trace.target)


def _expand(program: Program) -> None:
    options = program.options
    backend = find_backend(options.backend, options.trace.target)
    # What the CPU does in an instruction's stead is not bound by the architecture that it stands in for.
    if expand(program.module, backend.dialect, options.trace) and backend.target != "cpu":
        _check_architecture(program)


def _apply_launch_facts(program: Program) -> None:
    apply_launch_facts(program.module, program.options)


def _probe_accesses(program: Program) -> None:
    if program.options.sanitize:
        from bytewarp.lowering.sanitizer import probes

        probes.probe_expanded(program)


def _clear_arrays(program: Program) -> None:
    if any(operation.attributes.get("zeroed") for operation in _operations(program.module)):
        from bytewarp.lowering.passes.clearing import clear_arrays  # Slow to import.

        clear_arrays(program)


def _find_overwrites(program: Program) -> None:
    if program.options.trace.target != "cpu":
        program.overwrites = tuple(find_overwrites(program.module, program.written))


def _lower_additions(program: Program) -> None:
    """A user's pass may have added writes and intrinsics."""
    if any(item not in DEFAULT_PASSES for item in program.options.passes or ()):
        _find_written(program)
        if program.options.trace.target != "cpu":
            _check_architecture(program)
        _expand(program)


def _make_polling_atomic(program: Program) -> None:
    if make_polling_atomic(program.module):
        program.traits |= {"atomic", "waits"}


def _prepare_failures(program: Program) -> None:
    """Give a kernel that can fail or print its status block, and let its spin waits end when a thread fails."""
    operations = list(_operations(program.module))
    can_fail = any(
        it.opcode is ops.CHECK or it.opcode is ops.CALL and "recursive" in it.attributes for it in operations
    )
    program.has_status = can_fail or any(operation.opcode is ops.PRINT for operation in operations)
    if can_fail and any("checks_agree" in operation.attributes for operation in operations):
        from bytewarp.lowering.passes.roll_calls import count_threads_before_products  # Slow to import.

        count_threads_before_products(program)
    if can_fail and "waits" in program.traits:
        poll_in_waits(program.module)
        program.overwrites = ()  # A thread may now end before its store.


def _coarsen_threads(program: Program) -> None:
    """The CPU back end vectorises a block's threads itself. A user's later pass expects the user's own threads."""
    passes = program.options.passes or DEFAULT_PASSES
    later = passes[passes.index(coarsen_threads) :]
    if program.options.trace.target != "cpu" and all(item in DEFAULT_PASSES for item in later):
        coarsen_threads(program.module)


def _default_pass(item: Pass) -> Stage:
    return Stage(item.__name__, (_coarsen_threads if item is coarsen_threads else _on_module(item),), required=False)


_COARSENING = DEFAULT_PASSES.index(coarsen_threads)
STAGES = (
    Stage("traced"),
    # Every later stage follows a value from the kernel's parameters to its uses, across what were calls.
    Stage("inline", (_on_module(inline),)),
    # The proof builds on the stated shapes. It and the validators judge what the user wrote, before any transform.
    Stage("analyses", (_apply_shapes, _prove_safety, _validate_intrinsics), shown=False),
    # Transforms see each intrinsic whole. They may add intrinsics and writes, so those are collected afterwards.
    Stage("transforms", (_run_transforms, _check_architecture, _check_register_claims, _find_written), shown=False),
    # A transform sees a math function alone, and `expand` spells out its correction.
    Stage("accuracy", (_choose_accuracy,), shown=False),
    # The sanitizer needs intrinsics whole, and then the accesses within them. Expansions read positions and compute
    # with ints too, so the launch's facts and the overflow checks come after them.
    Stage("expand", (_probe_intrinsics, _expand, _apply_launch_facts, _on_module(lower_overflow), _probe_accesses)),
    *map(_default_pass, DEFAULT_PASSES[:_COARSENING]),
    # Proving that an array is written whole, or before it is read, needs code that is simplified, but has the
    # user's own threads and loops. The sanitizer must not see the clearing stores.
    Stage("clear", (_find_overwrites, _clear_arrays), shown=False),
    *map(_default_pass, DEFAULT_PASSES[_COARSENING:]),
    # Only now is it known what was requested, and whether any check is left.
    Stage("mir", (_lower_additions, apply_requests, _make_polling_atomic, _prepare_failures)),
)
"""All that happens to a module between the tracer and a back end, in order."""


def compile_module(module: Module, options: CompileOptions) -> Compiled:
    """Compile a kernel. The module is changed on the way."""
    backend = find_backend(options.backend, options.trace.target)
    if backend.target != options.trace.target:
        raise CompileError(f"the back end {backend.name!r} compiles for {backend.target}, not {options.trace.target}")
    program = Program(module, options, Architecture.parse(options.trace.arch))
    for stage in _schedule(options.passes):
        _run(program, stage)
    with parameters_kept(module, f"the back end {backend.name}"):
        artifact = backend.compile(program)
    return Compiled(
        target=backend.target,
        arch=str(program.architecture),
        slots=lay_out(program.parameters),
        written=program.written,
        unread=program.unread,
        overwrites=program.overwrites,
        facts=module.requests.facts,
        extras=tuple(module.requests.extras),
        sites=tuple(program.sites),
        traits=tuple(sorted(program.traits)),
        block=options.block,
        max_threads=options.max_threads,
        cluster=options.cluster,
        timings=program.timings,
        **vars(artifact),
    )


def _schedule(passes: tuple[Pass, ...] | None) -> list[Stage]:
    """Return the table, with a kernel's own list of passes where the first optional stage is, and none of those."""
    if passes in (None, DEFAULT_PASSES):
        return list(STAGES)
    stages = [stage for stage in STAGES if stage.required]
    first = next(index for index, stage in enumerate(STAGES) if not stage.required)
    stages[first:first] = [_default_pass(it) if it in DEFAULT_PASSES else _extension("pass", it) for it in passes]
    return stages


def _run(program: Program, stage: Stage) -> None:
    with program.timing(stage.name):
        for step in stage.steps:
            step(program)
    if stage.shown:
        program.show(stage.name, lambda: format_module(program.module, lines=True))
    if program.options.verify or os.environ.get("BYTEWARP_VERIFY") == "1":
        try:
            verify(program.module)
        except CompileError as error:
            cause = f"the MIR is broken at the stage {stage.name!r}: {error.cause}"
            raise CompileError(cause, "", error.location) from None


def _extension(kind: str, item: Pass) -> Stage:
    """Return a stage that runs a "pass" or a "transform" from outside the table, and names it if it breaks the MIR."""
    name = getattr(item, "__name__", type(item).__name__)

    def step(program: Program) -> None:
        module, culprit = program.module, f"the {kind} {name}"
        # A transform may rebuild the control flow around collectives, and answers for that itself.
        collectives = Collectives(module) if kind == "pass" else None
        with parameters_kept(module, culprit):
            try:
                item(module)
            except CompileError:
                raise
            except Exception as error:
                raise CompileError(f"{culprit} raised {error!r}") from error
        try:
            verify(module)
            if collectives is not None:
                collectives.compare(module)
        except CompileError as error:
            raise CompileError(f"{culprit} broke the MIR: {error.cause}", "", error.location) from None
        except (AttributeError, TypeError) as error:
            raise CompileError(f"{culprit} broke the MIR: it left a foreign object in it ({error})") from error

    return Stage(name, (step,), required=False)


def _operations(module: Module) -> Iterator[Operation]:
    return (it for function in module.functions.values() for block in function.blocks for it in block.operations)


def _intrinsics(module: Module) -> list[Intrinsic]:
    opcodes = dict.fromkeys(operation.opcode for operation in _operations(module))
    return [opcode for opcode in opcodes if isinstance(opcode, Intrinsic)]


def _require(program: Program, what: str, needs: Needs, operation: Operation | None) -> None:
    if not needs.met_by(program.architecture.sm):
        cause = f"{what} needs {needs}, compiling for {program.options.trace.arch}"
        raise CompileError(cause, "compile for an architecture that has it", operation.location if operation else None)
    if needs.ptx or needs.only:
        program.architecture = program.architecture.granting(needs)
