"""Splits a deep product with a small result along the depth, so that it has enough blocks to fill the device."""

from collections.abc import Callable
from typing import Any

import numpy as np

import bytewarp as bw
from bytewarp.kernels.arrays import Array, ceil_divide, view
from bytewarp.kernels.gemm import tiles
from bytewarp.kernels.gemm.tiles import Epilogue

Planner = Callable[[bw.DeviceArray, bw.DeviceArray, bw.DeviceArray], tiles.Launch]

THREADS = 256
GRAIN = 64
"""A part's depth is a multiple of this, which keeps the operands' alignment."""
MIN_DEPTH = 2048
MIN_PART = 512
BLOCKS_PER_MULTIPROCESSOR = 4
_LEAST_BLOCK = 128
"""Smaller blocks count as parts of one with so many threads."""
_IN_FLIGHT = 16
"""The partial sums that a thread loads before it adds any."""
_MIN_FOR_RUNS = 1 << 18
"""With so many elements, each thread takes 16 bytes of each part, and they still fill the device."""


@bw.kernel(boundscheck=False, block=THREADS)
def add_parts(parts: Array, out: Array, epilogue: Epilogue, early: bw.Const[bool], run: bw.Const[int]) -> None:
    row, column = divmod(bw.global_id() * run, out.shape[2])

    def read(part: int) -> Any:
        return (parts[part, row, column],) if run == 1 else bw.load(parts, (part, row, column), run)

    if early:
        bw.grid.launch_dependents()
        bw.grid.wait_for_dependencies()
    if row < out.shape[1]:
        totals = zeros = (parts.dtype.type(0),) * run
        for first in range(0, len(parts), _IN_FLIGHT // run):
            group = [read(first + n) if first + n < len(parts) else zeros for n in bw.unroll(_IN_FLIGHT // run)]
            totals = tuple([sum([it[n] for it in group], totals[n]) for n in bw.unroll(run)])
        for n in bw.unroll(run):
            out[0, row, column + n] = tiles.element(out, row, column + n, totals[n], epilogue)


_add_parts_early = add_parts.with_options(dependent=True)


def add(parts: bw.DeviceArray, out: bw.DeviceArray, epilogue: Epilogue, stream: bw.Stream, early: bool = False) -> None:
    """Add partial sums in a fixed order. With `early`, on sm_90, the launch overlaps the kernel that makes them."""
    kernel = _add_parts_early if early else add_parts
    run = 4 if out.size >= _MIN_FOR_RUNS and out.shape[2] % 4 == 0 and parts.itemsize == 4 else 1
    kernel[ceil_divide(out.size, run * THREADS), THREADS, stream](parts, out, epilogue, early, run)


def part_depth(a: bw.DeviceArray, out: bw.DeviceArray, launch: tiles.Launch, spare_bytes: int) -> int | None:
    """Return the depth of each part, or None if a product with this launch is best left whole."""
    depth, multiprocessors = a.shape[2], out.device.multiprocessors
    blocks = ceil_divide(launch.blocks * min(launch.threads, _LEAST_BLOCK), _LEAST_BLOCK)
    if depth < MIN_DEPTH or out.shape[0] > 1 or blocks >= multiprocessors:
        return None
    affordable = spare_bytes // (out.size * np.dtype(tiles.sum_type(a.dtype)).itemsize)
    count = min(BLOCKS_PER_MULTIPROCESSOR * multiprocessors // blocks, depth // MIN_PART, affordable)
    return ceil_divide(depth, count * GRAIN) * GRAIN if count > 1 else None


def multiply(
    a: bw.DeviceArray,
    b: bw.DeviceArray,
    out: bw.DeviceArray,
    epilogue: Epilogue,
    stream: bw.Stream,
    *,
    step: int,
    plan: Planner,
) -> None:
    """Multiply the parts of depth `step` as a batch, then add them."""
    (_, rows, depth), columns = a.shape, b.shape[2]
    count = depth // step
    parts = bw.empty((ceil_divide(depth, step), rows, columns), tiles.sum_type(a.dtype), stream=stream)
    a_parts = view(a, (count, rows, step), (step * a.strides[2], *a.strides[1:]))
    b_parts = view(b, (count, step, columns), (step * b.strides[1], *b.strides[1:]))
    products = [(a_parts, b_parts, parts[:count])]
    if depth % step:
        products.append((a[:, :, count * step :], b[:, count * step :], parts[count:]))
    for product in products:
        plan(*product)(*product, None, stream)
    add(parts, out, epilogue, stream)
