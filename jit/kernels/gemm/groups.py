"""`grouped_matmul`: consecutive groups of rows, whose sizes only the device knows, each times a matrix of its own.

A first kernel cuts the groups into strips as tall as a tile. The product's kernel then takes its rows from that table.
"""

import dataclasses
import operator
from typing import Any

import numpy as np

import bytewarp as bw
from bytewarp.core.library_call import LibraryCall
from bytewarp.kernels.arrays import Array, Shape, ceil_divide
from bytewarp.kernels.gemm import ampere, dispatch, hopper, simt, tiles
from bytewarp.kernels.gemm.hopper_plans import GROUPED_PLANS, Choice
from bytewarp.kernels.gemm.tiles import Strips

THREADS = 256
DTYPES = dispatch.HALVES | {np.dtype(np.float32), np.dtype(np.float64)}


@bw.kernel(block=THREADS)
def cut_strips(sizes: Array, strips: Strips, rows: int, height: int, out: Any) -> None:
    """Fill the table, and clear the rows of `out` that no group has. A `height` of 0 gives each group one strip."""
    thread, used = bw.thread_idx.x, 0
    for group in range(thread, len(sizes), THREADS):
        used += int(sizes[group]) if 0 <= sizes[group] <= rows else rows + 1
    used = bw.block.sum(used)
    if used > rows:
        if bw.global_id() == 0:
            strips.table[0, 0] = 0
            raise ValueError("grouped_matmul: a size is negative, or the sizes add up to more than the rows of `a`")
        return
    if out is not None:
        for row in range(used + bw.block_idx.x, rows, bw.grid_dim.x):
            for column in range(thread, out.shape[1], THREADS):
                out[row, column] = 0
    if bw.block_idx.x > 0:
        return
    rows_before = strips_before = 0
    for first in range(0, len(sizes), THREADS):
        group = first + thread
        size = int(sizes[group]) if group < len(sizes) else 0
        count = ceil_divide(size, height) if height else int(group < len(sizes))
        bottom = rows_before + bw.block.scan(size, operator.add)
        end = strips_before + bw.block.scan(count, operator.add)
        for strip in range(count):
            entry = strips.table[1 + end - count + strip]
            entry[0], entry[1], entry[2] = group, bottom - size + strip * height, bottom
        rows_before, strips_before = rows_before + bw.block.sum(size), strips_before + bw.block.sum(count)
    if thread == 0:
        strips.table[0, 0] = strips_before


def result_shape(a: Shape, b: Shape, sizes: Shape) -> Shape:
    """Return the shape of a grouped product. Raises ValueError, with the cause, if there is none."""
    if len(a) != 2 or len(b) != 3 or tuple(sizes) != tuple(b[:1]) or a[1] != b[1]:
        raise ValueError(f"the shapes must be (rows, K), (groups, K, N) and (groups,), not {a}, {b} and {sizes}")
    return a[0], b[2]


def grouped_matmul(a: Any, b: Any, sizes: Any, *, out: Any = None) -> Any:
    """Multiply the first `sizes[0]` rows of `a` by `b[0]`, the next `sizes[1]` by `b[1]`, and so on.

    `a` is (rows, K) and `b` is (groups, K, N), both float16, bfloat16, float32 or float64. `sizes` is an array of
    int32 or int64, which the host never reads. Rows after the last group give zeros. A negative size, or sizes that
    add up to more than the rows, write nothing and are reported as a `KernelError`.
    """
    call = LibraryCall("grouped_matmul", out, a=a, b=b, sizes=sizes)
    a, b, sizes = _checked_inputs(call)
    try:
        out = call.output(result_shape(a.shape, b.shape, sizes.shape), a.dtype)
    except ValueError as error:
        raise call.error(str(error)) from None
    if not out.size:
        return call.finish()
    operands = a[None], b, out[None]
    if (
        a.dtype in dispatch.HALVES
        and dispatch.is_hopper(out.device)
        and a.size
        and b.size
        and hopper.accepts(a[None], b)
    ):
        plan = next(plan for plan, least in GROUPED_PLANS.items() if len(a) >= least * len(b))
        launch = hopper.Launch(*operands, Choice(plan), groups=len(b))
        launch(*operands, None, call.stream, strips=_strips(call, sizes, len(a), plan.rows * plan.cluster[0], out))
    else:
        tiled = _tiled_launch(*operands)
        height, width = tiled.settings[0][:2]
        strips = _strips(call, sizes, len(a), height, out)
        blocks = (len(strips.table) - 1) * ceil_divide(out.shape[1], width)
        dataclasses.replace(tiled, blocks=blocks)(*operands, None, call.stream, strips=strips)
    return call.finish()


def grouped_outer_product(a: Any, b: Any, sizes: Any, *, out: Any = None) -> Any:
    """Return `a[rows].T @ b[rows]` for the rows of each group, which is the gradient of `grouped_matmul`'s `b`."""
    call = LibraryCall("grouped_outer_product", out, a=a, b=b, sizes=sizes)
    a, b, sizes = _checked_inputs(call)
    out = call.output((len(sizes), a.shape[1], b.shape[1]), a.dtype)
    if out.size:
        operands = a.T[None], b[None], out
        strips = _strips(call, sizes, len(a), 0, None)
        _tiled_launch(*operands, cuts_depth=True)(*operands, None, call.stream, strips=strips)
    return call.finish()


def _checked_inputs(call: LibraryCall) -> tuple[bw.DeviceArray, bw.DeviceArray, bw.DeviceArray]:
    a, b, sizes = call.inputs.values()
    if a.dtype != b.dtype or a.dtype not in DTYPES:
        raise call.error(
            f"the operands must both be float16, bfloat16, float32 or float64, not {a.dtype} and {b.dtype}"
        )
    if sizes.dtype not in (np.int32, np.int64):
        raise call.error(f"`sizes` must be int32 or int64, not {sizes.dtype}")
    if max(a.shape, default=0) >= hopper.MAX_EXTENT:
        raise call.error(f"`a` may have at most {hopper.MAX_EXTENT - 1} rows and columns")
    return a, b, sizes


def _strips(call: LibraryCall, sizes: bw.DeviceArray, rows: int, height: int, out: bw.DeviceArray | None) -> Strips:
    most = len(sizes) + (ceil_divide(rows, height) if height else 0)
    strips = Strips(call.scratch((1 + most, 3), np.uint32), cuts_depth=not height)
    cut_strips[1 if out is None else min(rows, call.device.multiprocessors), THREADS, call.stream](
        sizes, strips, rows, height, out
    )
    return strips


def _tiled_launch(a: bw.DeviceArray, b: bw.DeviceArray, out: bw.DeviceArray, cuts_depth: bool = False) -> tiles.Launch:
    """Plan for arrays that will be cut at any row of `a`, or at any depth. A cut within a line breaks its alignment."""
    a_along_depth, b_along_depth = tiles.in_memory_order(a) is a, tiles.in_memory_order(b) is not b
    if (a_along_depth or b_along_depth) if cuts_depth else not a_along_depth:
        return simt.plan(a, b, out, vectors=False)
    aligned = all(tiles.is_aligned(tiles.in_memory_order(operand)) for operand in (a, b))
    if aligned and a.dtype in dispatch.HALVES and dispatch.has_tensor_cores(out.device):
        return ampere.plan(a, b, out)
    return simt.plan(a, b, out)
