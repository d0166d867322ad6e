"""Matrix products of tiles: by `wgmma` or `mma.sync` where the card, dtype and shape allow, else by multiply-adds."""

from __future__ import annotations

import enum
import itertools
from typing import NamedTuple

from bytewarp.lowering.intrinsics.tensor.formats import DEPTH_BYTES
from bytewarp.lowering.intrinsics.tensor.warp_mma import mma
from bytewarp.tiles.lower import memory, warpgroups
from bytewarp.tiles.lower.builder import Builder, Share
from bytewarp.tiles.lower.fragments import from_registers, from_shared
from bytewarp.tiles.lower.layouts import WARP, Digit, Layout, divisors
from bytewarp.tiles.lower.memory import View
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Value, zero
from bytewarp.tracer.types import BF16, E4M3, E5M2, F16, F64, I8, U8, Type

_FIRST_SM = {F16: 80, BF16: 80, I8: 80, U8: 80, E4M3: 89, E5M2: 89, F64: 80}
"""The first architecture whose tensor cores multiply a type with no loss."""
_LEAST_DEPTH = 8


class Method(enum.Enum):
    MULTIPLY_ADD = enum.auto()
    MMA = enum.auto()
    WGMMA = enum.auto()


class Product(NamedTuple):
    """How a block divides one product. B is described by its transpose, so both operands are rows by K."""

    method: Method
    type: Type
    sums: Layout
    a: Layout
    b: Layout

    @property
    def can_accumulate(self) -> bool:
        """`wgmma` keeps few bits of its fp8 sums, so a running total is left to ordinary additions."""
        return not (self.method is Method.WGMMA and self.type in warpgroups.FP8)


def plan_product(builder: Builder, m: int, n: int, k: int, type: Type, whole_rows: bool) -> Product:
    """Divide the sums among the warps. With `whole_rows`, they can be the next product's A with no exchange."""
    uses_mma = type in _FIRST_SM and builder.architecture.sm >= _FIRST_SM[type] and k >= _LEAST_DEPTH
    warps, height = builder.threads // WARP, 16 if uses_mma else 4
    down, across = -(-m // height), -(-n // 8)

    def cost(grid: tuple[int, int]) -> tuple[int, int]:
        rows, columns = -(-down // grid[0]), -(-across // grid[1])
        return grid[1] * (whole_rows and uses_mma), 2 * rows * columns + (1 + uses_mma) * rows + columns

    tall, wide = min(((it, min(warps // it, across)) for it in divisors(warps) if it <= down), key=cost)
    rows = [Digit(-(-down // tall)), Digit(tall, WARP)]
    columns = [Digit(-(-across // wide)), Digit(wide, WARP * tall)]
    if not uses_mma:
        sums = Layout.of((m, n), [[Digit(4, 8), *rows], [Digit(8, 1), *columns]])
        return Product(
            Method.MULTIPLY_ADD, type, sums, sums.projected((m, 1)), sums.projected((1, n)).transposed((1, 0))
        )
    method = Method.MMA
    if bands := warpgroups.row_digits(builder, m, n, k, type):
        method, rows, columns = Method.WGMMA, bands, [Digit(across)]
    rows = [Digit(8, 4), Digit(2), *rows]
    words = (1 if type is F64 else 2) * -(-k * type.size // DEPTH_BYTES)
    depth = [Digit(max(4 // type.size, 1)), Digit(4, 1), Digit(words)]
    sums = Layout.of((m, n), [rows, [Digit(2), Digit(4, 1), *columns]])
    return Product(
        method, type, sums, Layout.of((m, k), [rows, depth]), Layout.of((n, k), [[Digit(8, 4), *columns], depth])
    )


def _by_warps(builder: Builder, plan: Product, a: Share | View, b: View, sums: Share) -> Share:
    left = from_registers(builder, a) if isinstance(a, Share) else from_shared(builder, a, plan.a, False)
    right, values, name = from_shared(builder, b, plan.b, True), dict(sums.values), plan.type.name
    for k in range(0, plan.a.shape[1], DEPTH_BYTES // plan.type.size):
        rows = left(k)
        for column, pair in right(k).items():
            for row in list(rows)[::2]:
                upper, lower = rows[row], rows.get(row + 8, [zero(it.type) for it in pair])
                places = [(row + down, column + across) for down in (0, 8) for across in (0, 1)]
                totals = [values.get(place, zero(sums.type)) for place in places]
                operands = [*itertools.chain(*zip(upper, lower, strict=True)), *pair, *totals]
                results = builder.emit(mma, operands, [sums.type] * 4, a=name, b=name)
                values.update((place, it) for place, it in zip(places, results, strict=True) if place in values)
    return sums._replace(values=values)


def _by_multiply_adds(builder: Builder, plan: Product, a: View, b: View, sums: Share) -> Share:
    def column(view: View, layout: Layout, k: Value) -> dict[int, Value]:
        pointer, shape = builder.advanced(view.pointer, k, view.strides[1]), (view.shape[0], 1)
        line = view._replace(pointer=pointer, shape=shape, extents=shape, axis=None)
        return {row: builder.cast(it, sums.type) for (row, _), it in memory.read(builder, line, layout).values.items()}

    def multiply_add(x: Value, y: Value, total: Value) -> Value:
        if sums.type.is_float:
            return builder.compute(ops.FMA, x, y, total)
        return builder.compute(ops.ADD, builder.compute(ops.MULTIPLY, x, y), total)

    def step(k: Value, *totals: Value) -> list[Value]:
        left, right = column(a, plan.a, k), column(b, plan.b, k)
        return [multiply_add(left[m], right[n], total) for (m, n), total in zip(sums.values, totals, strict=True)]

    totals = builder.loop(0, a.shape[1], step, list(sums.values.values()))
    return sums._replace(values=dict(zip(sums.values, totals, strict=True)))


def staged(builder: Builder, plan: Product, a: Share | View, b: Share | View) -> tuple[Share | View, View]:
    """Put the operands in shared memory, unless they are there or are A's own fragments."""
    held, uses_cores = [a, b], plan.method is not Method.MULTIPLY_ADD
    is_ready = uses_cores and isinstance(a, Share) and a.layout == plan.a
    loose = {side: it for side, it in enumerate(held) if isinstance(it, Share) and (side or not is_ready)}
    if loose:
        # Tensor cores transpose only 16-bit elements.
        axes = [1 if uses_cores and plan.type.size == 1 else it.layout.fastest_axis for it in loose.values()]
        stage = memory.stage_swizzled if plan.method is Method.WGMMA else memory.stage
        for side, view in zip(loose, stage(builder, list(loose.values()), axes), strict=True):
            held[side] = view
    a, b = held
    assert isinstance(b, View)
    return a, b


def multiply(builder: Builder, plan: Product, a: Share | View, b: View, sums: Share) -> Share:
    """Return `a @ b.T + sums`, by any method but `wgmma`."""
    if plan.method is Method.MMA:
        return _by_warps(builder, plan, a, b, sums)
    assert isinstance(a, View)
    return _by_multiply_adds(builder, plan, a, b, sums)
