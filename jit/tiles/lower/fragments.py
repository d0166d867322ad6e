"""The registers in which tensor cores take an operand, from a tile in registers or in shared memory."""

from __future__ import annotations

from collections.abc import Callable

from bytewarp.lowering.intrinsics.tensor.fragments import load_matrix
from bytewarp.lowering.requests import VECTOR_BYTES
from bytewarp.tiles.lower import memory
from bytewarp.tiles.lower.builder import Builder, Int, Share
from bytewarp.tiles.lower.layouts import WARP, Layout
from bytewarp.tiles.lower.memory import View
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Value, zero
from bytewarp.tracer.types import F64, U32

Fragments = Callable[[int], dict[int, list[Value]]]
"""For the 32 bytes of K from a position on: the registers of each group of 8 rows, by its first row."""


def from_registers(builder: Builder, share: Share) -> Fragments:
    layout, nothing, count = share.layout, zero(share.type), 4 // share.type.size
    is_inside = builder.bounds_test(layout, [None, layout.shape[1]])

    def element(row: int, k: int) -> Value:
        return (
            builder.select(is_inside((row, k)), share.values[row, k], nothing) if (row, k) in share.values else nothing
        )

    def word(row: int, k: int) -> Value:
        return builder.pack([element(row, k + step) for step in range(count)])

    if share.type is F64:
        return lambda k: {row: [element(row, k)] for row in layout.offsets_along(0)}
    return lambda k: {row: [word(row, k), word(row, k + 4 * count)] for row in layout.offsets_along(0)}


def from_shared(builder: Builder, view: View, layout: Layout, is_b: bool) -> Fragments:
    """Load four matrices at a time, in the order in which `mma` takes their registers."""
    rows, half = layout.offsets_along(0), VECTOR_BYTES // view.type.size
    is_exact = all(layout.capacity(axis) == extent for axis, extent in enumerate(layout.shape))
    is_readable = view.axis is not None and view.type.size <= 2 and (view.axis == 1 or view.type.size == 2)
    if not (is_exact and is_readable and len(rows) % 2 == 0 and view.alignment == VECTOR_BYTES):
        return from_registers(builder, memory.read(builder, view, layout))
    calculate = builder.calculate
    warp_row: Int = 0
    for digit, weight in layout.weighted(0):
        if digit.step >= WARP:
            warp_row = calculate(ops.MULTIPLY, builder.digit(*digit), weight)
    lower, deeper = (builder.digit(2, step) for step in ((16, 8) if is_b else (8, 16)))
    own = [calculate(ops.ADD, calculate(ops.MULTIPLY, lower, 8), warp_row), calculate(ops.MULTIPLY, deeper, half)]
    own[view.axis == 0] = calculate(ops.ADD, own[view.axis == 0], builder.digit(8, 1))
    view = view._replace(pointer=view.address(builder, own))

    def fragments(k: int) -> dict[int, list[Value]]:
        found = {}
        for row in rows[::2]:
            pointer = view.address(builder, (row, k))
            words = builder.emit(load_matrix, [pointer], [U32] * 4, count=4, transpose=view.axis == 0)
            found[row], found[row + 8] = (words[:2], words[2:]) if is_b else (words[::2], words[1::2])
        return found

    return fragments
