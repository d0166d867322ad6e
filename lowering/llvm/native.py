"""Hands IR text to LLVM, through llvmlite. Importing this module loads LLVM."""

from __future__ import annotations

import threading
from typing import Any

import llvmlite.binding as llvm
from llvmlite.binding.newpassmanagers import NewPassManager

from bytewarp.errors import CompileError

# Without a limit, LLVM's analysis of a long chain of integer arithmetic takes quadratic time.
llvm.set_option("bytewarp", "-scalar-evolution-huge-expr-threshold=256")
# So does its reasoning about a long series of checks. Range analysis has already removed those that it can.
llvm.set_option("bytewarp", "-constraint-elimination-max-rows=48")

LOCK = threading.RLock()
"""Held while a target machine, which threads share, is in use."""


def parse(text: str) -> Any:
    """Return a verified module in a context of its own, so that nothing of it outlives it or affects a later one."""
    try:
        module = llvm.parse_assembly(text, llvm.create_context())
        module.verify()
    except RuntimeError as error:
        hint = "the fault is in the lowering of an intrinsic, or in bytewarp"
        raise CompileError(f"LLVM rejected the generated code: {error}", hint) from None
    return module


def optimise(module: Any, machine: Any, level: int, vectorise: bool = False) -> None:
    """Run LLVM's standard pipeline for a level from 0 to 3."""
    tuning = llvm.create_pipeline_tuning_options(speed_level=level)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_interleaving = vectorise
    with llvm.create_pass_builder(machine, tuning) as builder, builder.getModulePassManager() as manager:
        manager.run(module, builder)
        # llvmlite's manager inherits an empty `_dispose` ahead of the real one, and would leak its whole pipeline.
        NewPassManager._dispose(manager)
        manager.detach()


def object_ir() -> Any:
    """Return llvmlite's API of IR objects. The emitter writes text, but Numba's intrinsics build with these."""
    from llvmlite import ir

    return ir
