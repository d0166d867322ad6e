"""Puts what the options promise about every launch into the MIR, where the passes can use it."""

from __future__ import annotations

from bytewarp.lowering.options import CompileOptions
from bytewarp.tracer.mir.ir import Module


def bound_positions(module: Module, options: CompileOptions) -> None:
    """Give `thread_idx` and `block_dim` the attribute `bounds`, which overrides their declared ones."""
    for function in module.functions.values():
        for operation in function.operations():
            if (name := operation.opcode.name) in ("thread_idx", "block_dim"):
                most = options.block[operation.attributes["axis"]] if options.block else options.max_threads or 1024
                extent = most if options.block else 1, most
                operation.attributes["bounds"] = extent if name == "block_dim" else (0, most - 1)
