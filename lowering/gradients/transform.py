"""The transform that turns a kernel into its backward kernel.

Each thread first repeats its work, in the *forward sweep*, on the arrays as they were before the launch. Where it would
return, it retraces its path in the *reverse sweep*, and carries the outputs' gradients back to the inputs.
"""

from __future__ import annotations

import math

from bytewarp.lowering.analysis.accesses import access_of, is_tile_operation
from bytewarp.lowering.gradients import batches, collectives, gathers, totals
from bytewarp.lowering.gradients.activity import Activity
from bytewarp.lowering.gradients.addresses import Addresses
from bytewarp.lowering.gradients.canonical import canonicalise
from bytewarp.lowering.gradients.code import Code, Variable, promote_variables
from bytewarp.lowering.gradients.launch import LaunchKind
from bytewarp.lowering.gradients.reverse import ReverseSweep
from bytewarp.lowering.gradients.shadows import Shadows
from bytewarp.lowering.gradients.special_cases import guard_special_cases
from bytewarp.lowering.gradients.structure import normalise, peel_checking_loops
from bytewarp.lowering.gradients.tape import Tapes
from bytewarp.lowering.operations import POSITIONS
from bytewarp.lowering.passes import remove_dead_code
from bytewarp.lowering.requests import request_scratch
from bytewarp.tracer import types
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.flow import reverse_postorder
from bytewarp.tracer.mir.ir import Module, Opcode, Operation, Value

SCALAR_GRADIENTS = "scalar gradients"
"""The name of the scratch memory with a float64 for each float parameter."""


class Derivation:
    """The steps for one kernel. One with tiles takes those of `bytewarp.tiles.gradients`, which extend these."""

    def __init__(self, module: Module, kind: LaunchKind) -> None:
        self.module, self.kind, self.tapes = module, kind, Tapes(module, kind.tape_slots)
        pointers = [it for it in module.kernel.parameters if it.type is types.GLOBAL]
        floats = [it for it in module.kernel.parameters if it.type.is_float]
        self.roles = dict(zip(pointers, kind.arrays, strict=False))  # The launcher's own pointers come last.
        self.aliases = {it: pointers[role.same_as] for it, role in self.roles.items()}
        self._scalars = {at: it for at, (it, wanted) in enumerate(zip(floats, kind.scalars, strict=True)) if wanted}
        self.inputs = [*self._scalars.values(), *(it for it, role in self.roles.items() if role.wanted)]
        self.outputs = [it for it, role in self.roles.items() if role.seeded]

    def run(self) -> None:
        module, function = self.module, self.module.kernel
        activity = self._analyse()
        mutable = [region for region in activity.regions if region.is_read and region.is_written]
        accesses = (access.operation for region in mutable for access in region.accesses)
        sharing = {it for it in accesses if it.operands[0].type.space != "local"}
        stays_together = collectives.check_convergence(module, self.kind.block, sharing)
        for each in activity.functions:
            guard_special_cases(each, activity)
        is_relocatable = activity.is_relocatable(POSITIONS)
        has_tiles = any(map(is_tile_operation, function.operations()))

        sweep = self._sweep(activity)
        end, sums = sweep.end, [*sweep.shadows.totals.values(), *self._sum_scalars(sweep, activity)]
        end.append(ops.RETURN, [])
        for block in function.blocks:
            block.operations = [it for it in block.operations if not _is_never_read(it, activity)]
        sweep.attach()
        if self.kind.has_warps and not has_tiles:
            batches.batch_mirrored_loops(function, sweep.simple_loops)
        promote_variables(function)
        self._gather(end, sweep.shadows)
        if sums and stays_together and is_relocatable and not self.tapes.count:
            totals.repeat_for_blocks(module, end, self.kind.block[0])
        end.block.operations.pop()
        for total in sums:
            total.add(end, stays_together and math.prod(self.kind.block) % 32 == 0)
        end.append(ops.RETURN, [])
        function.blocks = reverse_postorder(function)
        totals.resolve_accumulations(function)
        promote_variables(function)
        if not stays_together:
            collectives.end_early_threads_apart(function)
        remove_dead_code(module)
        if not has_tiles:
            peel_checking_loops(function)

    def _analyse(self) -> Activity:
        canonicalise(self.module, self.aliases)
        normalise(self.module.kernel)
        return Activity(self.module, self.aliases, self.inputs, self.outputs)

    def _sweep(self, activity: Activity) -> ReverseSweep:
        shadows = Shadows(self.module, activity, Addresses(self.module, self.kind, self.roles), self.roles)
        return ReverseSweep(self.module.kernel, activity, shadows, self.tapes)

    def _sum_scalars(self, sweep: ReverseSweep, activity: Activity) -> list[totals.Total]:
        sums = {at: Variable(types.F64) for at, it in self._scalars.items() if it in activity.active}
        if not sums:
            return []
        for at, total in sums.items():
            gradient = sweep.end.convert(sweep.adjoints.take(sweep.end, self._scalars[at]), types.F64)
            sweep.end.append(totals.ACCUMULATE, [gradient], total=total)
        memory = request_scratch(
            self.module, types.F64.size * len(self.kind.scalars), zeroed=True, name=SCALAR_GRADIENTS
        )
        return [totals.Total(lambda code: memory, sums)]

    def _gather(self, end: Code, shadows: Shadows) -> None:
        function = self.module.kernel
        type = next((it.result.type for it in function.operations() if it.opcode.name == "global_id"), types.I64)
        shifts = set().union(*(gather.shifts for gather in shadows.gathers.values()))
        if shifts - {gathers.NO_SHIFT}:
            gathers.repeat_for_neighbours(function, end, shifts, type)
        end.block.operations.pop()

        def position(axis: int) -> Value:
            return end.convert(end.emit(Opcode.registry["global_id"], type=type, axis=axis), types.I64)

        for region, gather in shadows.gathers.items():
            gather.store(end, shadows.twins[gather.array.pointer], shadows.type_of(region.accesses[0]), position)
        end.append(ops.RETURN, [])


def _is_never_read(operation: Operation, activity: Activity) -> bool:
    """Say whether an operation only writes a result of the launch, which the backward kernel need not repeat."""
    access = access_of(operation)
    return access is not None and access.writes and not activity.region(operation.operands[0]).is_read
