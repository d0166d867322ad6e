"""Specialises a kernel on how many axes its launch has, so that a flat launch pays nothing for a general index."""

from __future__ import annotations

from bytewarp.lowering.analysis.accesses import is_ours, made_in
from bytewarp.lowering.analysis.symbols import BlockShape
from bytewarp.lowering.intrinsics import position
from bytewarp.lowering.options import CompileOptions
from bytewarp.lowering.passes.cursor import rewrite
from bytewarp.lowering.safety import markers, ownership
from bytewarp.tracer.mir.ir import Constant, Module

_REGISTERS = {
    "thread_idx": (0, False, True),
    "block_dim": (1, False, True),
    "block_idx": (0, True, False),
    "grid_dim": (1, True, False),
    "global_id": (0, True, True),
    "global_size": (1, True, True),
}
"""Each one's value along an axis with no depth, and whether the grid and the block give it depth."""
_READ_EVERY_AXIS = ((ownership.__file__, None), (position.__file__, "thread_rank"), (position.__file__, "block_size"))


def apply_axes(module: Module, options: CompileOptions) -> BlockShape:
    """Fold the registers of the axes that have no depth, and return what is known of a block."""
    grid, block = options.axes or _axes_read(module)
    shape = options.block or (None,) * block + (1,) * (3 - block)
    for at in rewrite(module):
        if at.operation.opcode.name in _REGISTERS and is_ours(at.operation):
            value, of_grid, of_block = _REGISTERS[at.operation.opcode.name]
            axis = at.operation.attributes["axis"]
            if not (of_grid and (axis < grid or options.cluster) or of_block and shape[axis] != 1):
                at.replace(Constant(at.operation.result.type, value))
    return shape


def _axes_read(module: Module) -> tuple[int, int]:
    """Guess the launch of a kernel that is only compiled."""
    grid = block = 1
    for operation in module.kernel.operations():
        attributes, name = operation.attributes, operation.opcode.name
        if operation.opcode is markers.CLAIM:
            grid, block = max(grid, attributes["axes"]), max(block, attributes["axes"])
        elif operation.opcode is markers.OWN and attributes["owner"] != "warp":
            axes = len(attributes["tile"])
            grid, block = max(grid, axes), max(block, axes * (attributes["owner"] == "thread"))
        elif name in _REGISTERS and is_ours(operation):
            if not any(made_in(operation, *place) for place in _READ_EVERY_AXIS):
                axes, (_, of_grid, of_block) = attributes["axis"] + 1, _REGISTERS[name]
                grid, block = max(grid, axes * of_grid), max(block, axes * of_block)
    return grid, block
