"""Launches the Hopper GEMM: chooses a plan, and describes the operands to the copy engine."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

import bytewarp as bw
from bytewarp.kernels.arrays import ceil_divide, view
from bytewarp.kernels.gemm import split, tiles
from bytewarp.kernels.gemm.hopper_kernel import MappedMatrix, Schedule, hopper_gemm
from bytewarp.kernels.gemm.hopper_output import Output
from bytewarp.kernels.gemm.hopper_plans import CHUNK, DEPTH, ELEMENT, STRIP, SWIZZLE, Choice, Plan, Problem, choose
from bytewarp.kernels.gemm.tiles import Epilogue

_LARGEST = 2**31 - 2**16  # TMA's coordinates have 32 bits, and a tile may start beyond the edge.
_BAND = 16
"""The rows of blocks in a band of the schedule."""
_CHUNK_BOX = (1, STRIP, CHUNK)


def _is_mappable(array: bw.DeviceArray) -> bool:
    return tiles.is_aligned(array) and min(array.strides) >= 0 and array.strides[1] > 0


def accepts(a: bw.DeviceArray, b: bw.DeviceArray) -> bool:
    """Return whether the copy engine can read both operands."""
    readable = all(_is_mappable(tiles.in_memory_order(operand)) for operand in (a, b))
    return readable and max(*a.shape, *b.shape) < _LARGEST


class _Reader:
    """Makes the `MappedMatrix` for any matrices that are laid out like the given ones, whose second axis is K."""

    def __init__(self, matrices: bw.DeviceArray, extent: int, sharers: int) -> None:
        lines = tiles.in_memory_order(matrices)
        self.transposed, self.sharers = lines is not matrices, sharers
        self.layout = (len(lines) if lines.strides[0] else 1, *lines.shape[1:]), lines.strides
        rows, columns = (DEPTH, extent) if self.transposed else (extent, DEPTH)
        self.box = (1, rows // sharers, columns)

    def __call__(self, matrices: bw.DeviceArray) -> MappedMatrix:
        return MappedMatrix(
            bw.TensorMap(view(matrices, *self.layout), self.box, SWIZZLE), self.transposed, self.sharers
        )


@functools.cache
def _kernel(plan: Plan) -> bw.Kernel:
    cluster: Any = plan.blocks if plan.blocks > 1 else None
    return bw.kernel(hopper_gemm, block=plan.threads, min_blocks=1, cluster=cluster, boundscheck=False, dependent=True)


class Launch:
    """A `Multiply` for float16 or bfloat16 arrays of the layouts and alignments that it was planned for."""

    def __init__(self, a: bw.DeviceArray, b: bw.DeviceArray, out: bw.DeviceArray, choice: Choice) -> None:
        self.plan, self.splits = plan, splits = choice
        (batches, m, n), (down, across) = out.shape, plan.cluster
        self.kernel = _kernel(plan)
        self.readers = _Reader(a, plan.rows, across), _Reader(tiles.transposed(b), plan.columns, down)
        self.ragged = bool(m % (plan.rows * down) or n % (plan.columns * across))
        whole_runs = out.itemsize == ELEMENT and tiles.has_whole_runs(out, 16 // ELEMENT)
        self.staged = splits == 1 and whole_runs and _is_mappable(out)

        rows, columns = ceil_divide(m, plan.rows * down), ceil_divide(n, plan.columns * across)
        count, steps = batches * splits * rows * columns, ceil_divide(a.shape[2], DEPTH * splits)
        self.schedule = Schedule(*map(np.uint32, (count, rows, columns, min(_BAND // down, rows), splits, steps)))
        # The fewest blocks that take no more rounds than all the processors would.
        rounds = ceil_divide(count, max(out.device.multiprocessors // plan.blocks, 1))
        self.blocks = ceil_divide(count, rounds) * plan.blocks

    def arguments(
        self, a: bw.DeviceArray, b: bw.DeviceArray, out: bw.DeviceArray, epilogue: Epilogue
    ) -> tuple[Any, ...]:
        if self.staged:  # The copy engine clips by itself.
            output = Output(bw.TensorMap(out, _CHUNK_BOX, SWIZZLE), epilogue, self.ragged and epilogue is not None)
        else:
            output = Output(out, epilogue, self.ragged)
        return self.readers[0](a), self.readers[1](b), output, self.schedule, self.plan

    def __call__(
        self, a: bw.DeviceArray, b: bw.DeviceArray, out: bw.DeviceArray, epilogue: Epilogue, stream: bw.Stream
    ) -> None:
        run = self.kernel[self.blocks, self.plan.threads, stream]
        if self.splits == 1:
            return run(*self.arguments(a, b, out, epilogue))
        parts = bw.empty((self.splits, *out.shape[1:]), np.float32, stream=stream)
        run(*self.arguments(a, b, parts, None))
        split.add(parts, out, epilogue, stream, early=True)


def plan(a: bw.DeviceArray, b: bw.DeviceArray, out: bw.DeviceArray, spare_bytes: int) -> Launch:
    """Plan a product of batches of matrices, with no more than `spare_bytes` for partial sums."""
    batches, m, n = out.shape
    crooked = (bool(tiles.in_memory_order(operand).strides[1] % SWIZZLE) for operand in (a, b))
    most_splits = max(spare_bytes // (4 * m * n), 1) if batches == 1 else 1
    return Launch(
        a, b, out, choose(Problem(batches, m, n, a.shape[2], *crooked), out.device.multiprocessors, most_splits)
    )
