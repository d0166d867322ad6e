"""Matrix descriptors: the 64-bit words through which `wgmma` and `tcgen05` find an operand in a tile.

Bits 0 to 13 hold the address, 16 to 29 the *leading* offset and 32 to 45 the *stride* offset, all in units of 16
bytes. The top bits name the swizzle.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from bytewarp.errors import CompileError
from bytewarp.lowering.intrinsics.tensor.arguments import calculate
from bytewarp.lowering.intrinsics.tensor.formats import DEPTH_BYTES
from bytewarp.lowering.intrinsics.tensor.tiles import ATOM_ROWS, CHUNK, LINE, View
from bytewarp.tracer.context import Context
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Value
from bytewarp.tracer.types import U32, U64, Type
from bytewarp.tracer.values.abstract import Abstract

_FIELD = (1 << 14) - 1
_LEADING, _STRIDE, _MODE = 16, 32, 62
_WIDTHS = (16, 128, 64, 32)
"""The swizzle that each mode stands for."""
BLACKWELL = 1 << 46
"""The format's version number for `tcgen05`."""


class Matrix(NamedTuple):
    """An operand in shared memory."""

    type: Type
    extent: int
    """M or N."""
    depth: int
    """K."""
    transposed: bool
    """M or N, not K, is contiguous."""
    steps: list[Value]
    """A descriptor for each instruction's share of K."""


def describe(context: Context, tile: Abstract, what: str, k_axis: int, version: int = 0) -> Matrix:
    """Build the descriptors of a 2-D tile."""
    view = View.of(context, tile, what)
    geometry, width = view.geometry, view.geometry.swizzle
    if len(geometry.shape) != 2:
        raise CompileError(f"{what} must have two axes, and is {geometry}")
    if width is None:
        raise CompileError(
            f"the tensor cores cannot read {what}, which has no swizzle", "give the tile swizzle=128, 64, 32 or 16"
        )
    size, depth, extent = geometry.type.size, geometry.extents[k_axis], geometry.extents[1 - k_axis]
    step, transposed = DEPTH_BYTES // size, geometry.stored_axis(k_axis) == 0
    if depth % step:
        raise CompileError(f"K must be a multiple of {step} for {geometry.type.dtype_name}, and {what} is {geometry}")
    if transposed and size != 2:
        raise CompileError(
            f"K must be the contiguous axis of {what}, as its elements are {geometry.type.dtype_name}",
            "only 16-bit operands may be stored the other way round",
        )
    start = width if transposed else DEPTH_BYTES
    if geometry.first_column % start:
        raise CompileError(f"{what} must start at a multiple of {start} bytes in its rows, not {geometry.first_column}")

    group, panel = ATOM_ROWS * width, geometry.panel_stride
    leading, stride = (group, panel) if transposed and width == CHUNK else (panel, group)
    if not transposed and width > CHUNK:
        leading = CHUNK  # Unused, as a step lies within one panel.
    high = (stride // CHUNK << _STRIDE) | _WIDTHS.index(width) << _MODE | version
    address = context.cast(context.cast(view.pointer, U64), U32)
    chunk = calculate(context, ops.AND, calculate(context, ops.SHIFT_RIGHT, address, 4), _FIELD)
    steps = []
    for k in range(0, depth, step):
        panels, column = divmod(geometry.first_column + k * size, width)
        offset = k * width if transposed else panels * panel + column
        low = calculate(context, ops.ADD, chunk, offset // CHUNK + (leading // CHUNK << _LEADING))
        steps.append(calculate(context, ops.OR, context.cast(low, U64), high))
    return Matrix(geometry.type, extent, depth, transposed, steps)


def locate(descriptor: Any, position: Any, k: Any, size: int, transposed: bool) -> Any:
    """Return the shared address at which the hardware finds an element. The CPU reads operands with this."""
    start = int(descriptor & _FIELD) * CHUNK
    leading, stride = int(descriptor >> _LEADING & _FIELD) * CHUNK, int(descriptor >> _STRIDE & _FIELD) * CHUNK
    mode = int(descriptor >> _MODE)
    shift = 4 if mode == 0 else 8 - mode
    row, column = (k, position * size) if transposed else (position, k * size)
    group, panel = (leading, stride) if transposed and mode == 0 else (stride, leading)
    address = start + row // ATOM_ROWS * group + (row % ATOM_ROWS << shift)
    address += (column >> shift) * panel + (column & (1 << shift) - 1)
    return swizzled(address, 1 << shift)


def swizzled(address: Any, width: Any) -> Any:
    """Apply a swizzle as the hardware does: to the bits of the address."""
    return address ^ (address // LINE & width // CHUNK - 1) * CHUNK
