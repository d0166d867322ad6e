"""The kernel for results too thin or too small to tile: each element is a dot product that a few threads share."""

import numpy as np

import bytewarp as bw
from bytewarp.kernels.arrays import Array, ceil_divide
from bytewarp.kernels.gemm import tiles
from bytewarp.kernels.gemm.tiles import Epilogue

THREADS = 256
SIDE_BY_SIDE = 16
"""When adjacent elements read adjacent memory, a block takes at least this many of them."""
LOADS_IN_FLIGHT = 8
"""From each operand, for each thread. A dot product is shared only so far that each thread has this many."""


@bw.kernel(boundscheck=False, block=THREADS)
def dot_products(a: Array, b: Array, out: Array, epilogue: Epilogue, sharing: tuple[np.uint16, np.uint16]) -> None:
    """`parts` threads, `spacing` apart, share each element. Both are powers of two, in a type that shows them small."""
    parts, spacing = int(sharing[0]), int(sharing[1])
    number = tiles.sum_type(a.dtype)
    thread = bw.thread_idx.x
    group, place = divmod(thread, parts * spacing)
    part, offset = divmod(place, spacing)
    line, column = divmod(bw.block_idx.x * (THREADS // parts) + group * spacing + offset, out.shape[2])
    batch, row = divmod(line, out.shape[1])
    inside = batch < out.shape[0]

    total = number(0)
    if inside:
        left, right, depth = a[batch, row], b[batch, :, column], part
        for count in (LOADS_IN_FLIGHT, 1):
            while depth + (count - 1) * parts < len(left):
                for _ in bw.unroll(count):
                    total = tiles.multiply_add(number(left[depth]), number(right[depth]), total)
                    depth += parts

    totals = bw.shared(THREADS, number)
    while parts > 1:
        parts //= 2
        if parts <= part < 2 * parts:
            totals[thread] = total
        bw.sync_threads()
        if part < parts:
            total += totals[thread + parts * spacing]
    if inside and part == 0:
        out[batch, row, column] = tiles.element(out, row, column, total, epilogue)


def suits(out: bw.DeviceArray) -> bool:
    """Return whether even small tiles would be nearly empty."""
    _, rows, columns = out.shape
    return min(rows, columns) <= 2 or rows * columns <= 128


def plan(a: bw.DeviceArray, b: bw.DeviceArray, out: bw.DeviceArray) -> tiles.Launch:
    """Plan a product of any depth, such that adjacent threads read adjacent elements of the larger operand."""
    (_, rows, depth), columns = a.shape, b.shape[2]
    strides, width = (a.strides[1:], rows) if rows >= columns else (b.strides[:0:-1], columns)
    along_depth = width < SIDE_BY_SIDE or abs(strides[1]) <= abs(strides[0])
    useful = 1 << (max(depth // LOADS_IN_FLIGHT, 1).bit_length() - 1)
    parts = min(useful, THREADS if along_depth else THREADS // SIDE_BY_SIDE)
    sharing = np.uint16(parts), np.uint16(1 if along_depth else THREADS // parts)
    return tiles.Launch(dot_products, ceil_divide(out.size, THREADS // parts), THREADS, (sharing,))
