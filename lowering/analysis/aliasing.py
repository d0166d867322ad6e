"""Decides what LLVM may assume about the memory behind each pointer parameter."""

from __future__ import annotations

import re
from collections.abc import Collection

from bytewarp.lowering.analysis.accesses import is_ours, made_in
from bytewarp.lowering.intrinsic import Intrinsic
from bytewarp.tracer.mir.ir import Effect, Module, Operation

_ACQUIRING_PTX = re.compile(r"acquire|acq_rel|fence|membar|volatile|relaxed|griddepcontrol")


def alias_attributes(module: Module, written: Collection[int]) -> dict[int, str]:
    """Return LLVM's attributes for the parameters that get any, by position.

    `noalias` also promises that no other thread writes there, so an access may cross a barrier or an atomic. With
    `readonly`, a GPU reads through a cache that never sees a write (`ld.global.nc`).
    """
    operations = [it for function in module.functions.values() for it in function.operations()]
    if any(map(_acquires_from_outside, operations)):
        return {}
    synchronises = any(map(_may_synchronise, operations))
    return {
        position: "noalias" if position in written else "noalias readonly"
        for position, parameter in enumerate(module.parameters)
        if parameter.exclusive and parameter.type.is_pointer and not (synchronises and position in written)
    }


def _may_synchronise(operation: Operation) -> bool:
    opcode = operation.opcode
    return (
        opcode.convergent or isinstance(opcode, Intrinsic) and bool(opcode.effects) and "private" not in opcode.traits
    )


def _acquires_from_outside(operation: Operation) -> bool:
    """Say whether an operation may reveal what the host or another kernel has written since the launch began."""
    opcode, attributes = operation.opcode, operation.attributes
    if not isinstance(opcode, Intrinsic):
        return False
    if "inline_ptx" in opcode.traits:
        return _ACQUIRING_PTX.search(attributes["text"]) is not None
    if not is_ours(operation) or "links" in opcode.traits:
        return Effect.ORDER in opcode.effects
    if opcode.traits & {"atomic", "fence"} and attributes["scope"] in ("device", "system"):
        from bytewarp.lowering.intrinsics.collectives import grid  # Slow to import.

        acquires = opcode.name == "atomic_load" or attributes["order"] not in ("relaxed", "release")
        return acquires and not made_in(operation, grid.__file__)  # A grid's barrier waits only for its own threads.
    return opcode.name == "grid_wait_for_dependencies"
