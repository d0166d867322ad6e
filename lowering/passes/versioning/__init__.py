"""Loop versioning: tests a loop's checks once before it, and if they all hold runs a copy that has none."""

from __future__ import annotations

from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.flow import Flow
from bytewarp.tracer.mir.ir import Module


def version_loops(module: Module) -> None:
    """Take the checks out of each nest of loops whose indices are linear in its counters.

    The original stays, for the threads in which an index may be negative or leave its array.
    """
    for function in module.functions.values():
        flow = Flow(function)
        bodies = flow.loops()
        if any(it.opcode is ops.CHECK for block in set().union(*bodies.values()) for it in block.operations):
            from bytewarp.lowering.passes.versioning.nests import version_nests  # Slow to import.

            version_nests(function, flow, bodies)
