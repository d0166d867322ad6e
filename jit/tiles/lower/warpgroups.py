"""Products by `wgmma`, in which each warpgroup takes 64 rows at a time and reads B from swizzled shared memory."""

from __future__ import annotations

from bytewarp.lowering.intrinsic import Effect, intrinsic
from bytewarp.lowering.intrinsics.tensor import descriptors, warpgroup, wgmma
from bytewarp.lowering.intrinsics.tensor.arguments import NOTHING
from bytewarp.lowering.intrinsics.tensor.formats import DEPTH_BYTES, sum_position
from bytewarp.lowering.intrinsics.tensor.warpgroup import THREADS
from bytewarp.tiles.lower.builder import Builder, Share
from bytewarp.tiles.lower.fragments import from_registers
from bytewarp.tiles.lower.layouts import WARP, Digit, Shape
from bytewarp.tiles.lower.memory import View
from bytewarp.tracer.mir.ir import Constant, Opcode, Value
from bytewarp.tracer.types import BOOL, E4M3, E5M2, I32, Type

FP8 = E4M3, E5M2
_SM, _ROWS, _COLUMNS, _MAX_COLUMNS = 90, 64, 16, 256
_MAX_FP8_DEPTH = 128
"""Sums lose bits within the tensor cores. `kernels.matmul` takes them out as often."""
_MAX_FP8_SUMS = 96
"""For each thread, which needs as many registers again for a total."""


def row_digits(builder: Builder, m: int, n: int, k: int, type: Type) -> list[Digit] | None:
    """Return how the warps and registers divide the rows in groups of 16, or None if `wgmma` cannot do the product."""
    groups, spare = divmod(builder.threads, THREADS)
    step = DEPTH_BYTES // type.size
    if builder.architecture.sm != _SM or builder.architecture.stands_for or type.size > 2 or spare:
        return None
    if type in FP8 and (k > _MAX_FP8_DEPTH or m * n > _MAX_FP8_SUMS * builder.threads):
        return None
    if m % (_ROWS * groups) or n % _COLUMNS or k % step or n > _MAX_COLUMNS:
        return None
    return [Digit(THREADS // WARP, WARP), Digit(groups, THREADS), Digit(m // (_ROWS * groups))]


@intrinsic(
    name="tile_scheduling_barrier",
    effects=Effect.ORDER,
    nvptx="{ .reg .pred no; .reg .b32 n; again: mov.u32 n, %nctaid.x; setp.eq.u32 no, n, 0; @no bra.uni again; }",
    cpu=NOTHING,
)
def scheduling_barrier() -> None:
    """End a basic block, by a branch that is never taken. ptxas moves a wait above the work that should overlap it."""


def _pin(builder: Builder, opcode: Opcode, groups: list[list[Value]], **attributes: int) -> list[list[Value]]:
    """Pass registers through an operation, so that no use of them moves across it."""
    values = [value for group in groups for value in group]
    results = iter(builder.emit(opcode, values, [value.type for value in values], **attributes))
    return [[next(results) for _ in group] for group in groups]


def start(builder: Builder, a: Share | View, b: View, sums: Share, accumulates: bool) -> tuple[Share, list[Value]]:
    """Start `a @ b.T`, plus `sums` if it `accumulates`. Return the sums in flight, and the registers of A."""
    (m, n), k, type = sums.layout.shape, b.shape[1], b.type
    tops = range(0, m, _ROWS * builder.threads // THREADS)
    right = descriptors.describe(builder, b.swizzled_tile().abstract(), "b", k_axis=1)
    if isinstance(a, Share):
        fragments = list(map(from_registers(builder, a), range(0, k, DEPTH_BYTES // type.size)))
        steps = [[it[top + down][half] for half in (0, 1) for down in (0, 8)] for top in tops for it in fragments]
        is_transposed = False
    else:
        whole, steps, is_transposed = a.swizzled_tile(), [], a.axis == 0
        axis = whole.geometry.stored_axis(0)
        group = builder.index(builder.call(warpgroup.index), type=I32) if builder.threads > THREADS else 0
        own = whole.moved(builder, group, whole.distance(axis, _ROWS))
        for top in tops:
            part = own.cut(builder, axis, top, _ROWS).abstract()
            steps += [[descriptor] for descriptor in descriptors.describe(builder, part, "a", k_axis=1).steps]

    offsets = [sum_position(0, register) for register in range(n // 2)]
    places: list[list[Shape]] = [[(top + row, column) for row, column in offsets] for top in tops]
    totals = [[sums.values[place] for place in band] for band in places]
    pinned = _pin(builder, wgmma.fence, totals + (steps if isinstance(a, Share) else []))
    totals, registers = pinned[: len(tops)], pinned[len(tops) :]
    left, transposed = iter(registers or steps), (is_transposed, right.transposed)
    attributes = {"a": type.name, "b": type.name, "transposed": transposed, "checks_agree": True}
    for band in range(len(tops)):
        for step, descriptor in enumerate(right.steps):
            operands = [*totals[band], Constant(BOOL, accumulates or step > 0), descriptor, *next(left)]
            totals[band] = builder.emit(wgmma.multiply, operands, [sums.type] * len(offsets), **attributes)
    builder.emit(wgmma.commit)
    values = {at: it for band, values in zip(places, totals, strict=True) for at, it in zip(band, values, strict=True)}
    return sums._replace(values=values), [word for step in registers for word in step]


def finish(builder: Builder, sums: Share, registers: list[Value], pending: int) -> Share:
    """Wait for a product. A's registers pass through the wait too, so that nothing else is put in them before it."""
    values, _ = _pin(builder, wgmma.wait, [list(sums.values.values()), registers], pending=pending)
    return sums._replace(values=dict(zip(sums.values, values, strict=True)))
