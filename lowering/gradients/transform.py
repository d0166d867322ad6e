"""The transform that turns a kernel into its backward kernel.

Each thread first repeats its work, in the *forward sweep*, on the arrays as they were before the launch. Where it would
return, it retraces its path in the *reverse sweep*, and carries the outputs' gradients back to the inputs.
"""

from __future__ import annotations

from dataclasses import dataclass

from bytewarp.lowering.gradients import collectives
from bytewarp.lowering.gradients.activity import Activity
from bytewarp.lowering.gradients.code import promote_variables
from bytewarp.lowering.gradients.reverse import ReverseSweep
from bytewarp.lowering.gradients.shadows import ArrayRole, Shadows, add_from_many
from bytewarp.lowering.gradients.special_cases import guard_special_cases
from bytewarp.lowering.gradients.structure import normalise
from bytewarp.lowering.passes import remove_dead_code, simplify
from bytewarp.lowering.requests import request_scratch
from bytewarp.lowering.safety.accesses import access_of
from bytewarp.tracer import types
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Constant, Module, Operation

SCALAR_GRADIENTS = "scalar gradients"
"""The name of the scratch memory with a float64 for each float parameter."""


@dataclass(frozen=True)
class Differentiate:
    """A transform for one choice of gradients, and one kind of launch."""

    arrays: tuple[ArrayRole, ...]
    """One for each array among the arguments, in the order of the ABI."""
    scalars: tuple[bool, ...]
    """Whether the gradient of each float parameter is wanted."""
    block: tuple[int, int, int]
    is_linear: bool
    """The launch has one axis."""
    shared_bytes: int
    tape_slots: int

    def __call__(self, module: Module) -> None:
        function = module.kernel
        pointers = [it for it in function.parameters if it.type is types.GLOBAL]
        floats = [it for it in function.parameters if it.type.is_float]
        roles = dict(zip(pointers, self.arrays, strict=False))  # The launcher's own pointers come last.
        scalars = {at: it for at, (it, wanted) in enumerate(zip(floats, self.scalars, strict=True)) if wanted}

        collectives.join_shuffles(function)
        for block in function.blocks:
            block.operations = [it for it in block.operations if it.opcode is not ops.PRINT]
        simplify(module)
        normalise(function)
        inputs = [*scalars.values(), *(it for it, role in roles.items() if role.wanted)]
        outputs = [it for it, role in roles.items() if role.seeded]
        activity = Activity(module, {it: pointers[role.same_as] for it, role in roles.items()}, inputs, outputs)
        mutable = [region for region in activity.regions if region.is_read and region.is_written]
        accesses = (access.operation for region in mutable for access in region.accesses)
        collectives.check_convergence(
            module, self.block, {it for it in accesses if it.operands[0].type.space != "local"}
        )
        guard_special_cases(function, activity)

        sweep = ReverseSweep(module, activity, Shadows(module, activity, roles, self.shared_bytes, self.is_linear))
        end = sweep.end
        if scalars := {at: it for at, it in scalars.items() if it in activity.active}:
            totals = request_scratch(module, types.F64.size * len(floats), zeroed=True, name=SCALAR_GRADIENTS)
            for at, scalar in scalars.items():
                place = end.emit(ops.OFFSET, totals, Constant(types.I32, at), scale=types.F64.size)
                add_from_many(end, place, end.convert(sweep.adjoints.take(end, scalar), types.F64))
        end.append(ops.RETURN, [])
        for block in function.blocks:
            block.operations = [it for it in block.operations if not _is_never_read(it, activity)]
        sweep.attach(self.tape_slots)
        promote_variables(function)
        remove_dead_code(module)


def _is_never_read(operation: Operation, activity: Activity) -> bool:
    """Say whether an operation only writes a result of the launch, which the backward kernel need not repeat."""
    return access_of(operation) is not None and not activity.region(operation.operands[0]).is_read
