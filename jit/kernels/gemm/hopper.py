"""Launches the Hopper GEMM: chooses a plan, and describes the operands to the copy engine."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

import bytewarp as bw
from bytewarp.kernels.arrays import ceil_divide, view
from bytewarp.kernels.gemm import hopper_plans, split, tiles
from bytewarp.kernels.gemm.hopper_kernel import MappedMatrix, Schedule, hopper_gemm
from bytewarp.kernels.gemm.hopper_output import Output
from bytewarp.kernels.gemm.hopper_plans import CHUNK, ELEMENT, STRIP, SWIZZLE, Choice, Plan, Problem
from bytewarp.kernels.gemm.tiles import Epilogue

MAX_EXTENT = 2**31 - 2**16  # TMA's coordinates have 32 bits, and a tile may start beyond the edge.
_MIN_NARROW_OPERAND = 2**18
"""Elements. With fewer, the kernel's start takes longer than its work."""
_PAIRED_STAGES = 16
_BAND = 16
"""The rows of blocks in a band of the schedule."""
_CHUNK_BOX = (1, STRIP, CHUNK)


def _is_mappable(array: bw.DeviceArray) -> bool:
    return tiles.is_aligned(array) and min(array.strides) >= 0 and array.strides[1] > 0


def accepts(a: bw.DeviceArray, b: bw.DeviceArray) -> bool:
    """Return whether the copy engine can read both operands."""
    readable = all(_is_mappable(tiles.in_memory_order(operand)) for operand in (a, b))
    if a.itemsize == 1:  # wgmma transposes only 16-bit tiles.
        readable = readable and tiles.in_memory_order(a) is a and tiles.in_memory_order(b) is not b
    return readable and max(*a.shape, *b.shape) < MAX_EXTENT


class _Reader:
    """Makes the `MappedMatrix` for any matrices that are laid out like the given ones, whose second axis is K."""

    def __init__(self, matrices: bw.DeviceArray, extent: int, sharers: int) -> None:
        lines = tiles.in_memory_order(matrices)
        self.transposed, self.sharers = lines is not matrices, sharers
        self.layout = (len(lines) if lines.strides[0] else 1, *lines.shape[1:]), lines.strides
        depth = SWIZZLE // matrices.itemsize
        rows, columns = (depth, extent) if self.transposed else (extent, depth)
        self.box = (1, rows // sharers, columns)

    def __call__(self, matrices: bw.DeviceArray) -> MappedMatrix:
        return MappedMatrix(
            bw.TensorMap(view(matrices, *self.layout), self.box, SWIZZLE), self.transposed, self.sharers
        )


@functools.cache
def _kernel(plan: Plan) -> bw.Kernel:
    cluster: Any = plan.cluster_size if plan.cluster_size > 1 else None
    return bw.kernel(hopper_gemm, block=plan.threads, min_blocks=1, cluster=cluster, boundscheck=False, dependent=True)


class Launch:
    """A `Multiply` for arrays of the layouts and alignments that it was planned for."""

    def __init__(
        self, a: bw.DeviceArray, b: bw.DeviceArray, out: bw.DeviceArray, choice: Choice, groups: int | None = None
    ) -> None:
        self.grouped = groups is not None
        self.plan, self.splits = plan, splits = choice
        (batches, m, _), n, (down, across) = out.shape, b.shape[2], plan.cluster
        self.kernel = _kernel(plan)
        self.readers = _Reader(a, plan.rows, across), _Reader(tiles.transposed(b), plan.columns, down)
        self.ragged = bool(m % (plan.rows * down) or n % (plan.columns * across))
        whole_runs = out.itemsize == ELEMENT and tiles.has_whole_runs(out, 16 // ELEMENT)
        self.staged = splits == 1 and plan.columns >= CHUNK and whole_runs and _is_mappable(out)

        rows, columns = ceil_divide(m, plan.rows * down) + (groups or 0), ceil_divide(n, plan.columns * across)
        count, steps = (
            batches * splits * rows * columns,
            ceil_divide(a.shape[2], plan.depth * splits * (1 + plan.paired)),
        )
        self.schedule = Schedule(*map(np.uint32, (count, rows, columns, min(_BAND // down, rows), splits, steps)))
        # The fewest blocks that take no more rounds than all the processors would.
        rounds = 1 if plan.paired else ceil_divide(count, max(out.device.multiprocessors // plan.blocks, 1))
        self.blocks = ceil_divide(count, rounds) * plan.cluster_size

    def arguments(
        self, a: bw.DeviceArray, b: bw.DeviceArray, out: bw.DeviceArray, epilogue: Epilogue
    ) -> tuple[Any, ...]:
        array = out if self.grouped else None
        if self.staged:  # The copy engine clips by itself.
            output = Output(
                bw.TensorMap(out, _CHUNK_BOX, SWIZZLE), epilogue, self.ragged and epilogue is not None, array
            )
        else:
            output = Output(out, epilogue, self.ragged or self.grouped, array)
        return self.readers[0](a), self.readers[1](b), output, self.schedule, self.plan

    def __call__(
        self,
        a: bw.DeviceArray,
        b: bw.DeviceArray,
        out: bw.DeviceArray,
        epilogue: Epilogue,
        stream: bw.Stream,
        **options: Any,
    ) -> None:
        run = self.kernel[self.blocks, self.plan.threads, stream]
        if self.splits == 1:
            return run(*self.arguments(a, b, out, epilogue), **options)
        parts = bw.empty((self.splits, *out.shape[1:]), tiles.sum_type(a.dtype), stream=stream)
        run(*self.arguments(a, b, parts, None), **options)
        split.add(parts, out, epilogue, stream, early=True)


def plan(
    a: bw.DeviceArray, b: bw.DeviceArray, out: bw.DeviceArray, spare_bytes: int, plans: dict[Plan, float] | None = None
) -> Launch:
    """Plan a product of batches of matrices, with no more than `spare_bytes` for partial sums."""
    if plans is None:
        eight_bit = hopper_plans.INT8_PLANS if a.dtype == np.int8 else hopper_plans.FP8_PLANS
        plans = eight_bit if a.itemsize == 1 else hopper_plans.PLANS
    batches, m, n = out.shape
    crooked = (bool(tiles.in_memory_order(operand).strides[1] % SWIZZLE) for operand in (a, b))
    most_splits = max(spare_bytes // (4 * m * n), 1) if batches == 1 else 1
    problem = Problem(batches, m, n, a.shape[2], *crooked)
    return Launch(a, b, out, hopper_plans.choose(plans, problem, out.device.multiprocessors, most_splits))


def plan_narrow(a: bw.DeviceArray, b: bw.DeviceArray, out: bw.DeviceArray, spare_bytes: int) -> tiles.Multiply | None:
    """Plan a 16-bit product of a large matrix and a few vectors, if it is one. The matrix becomes wgmma's A."""
    swapped = out.shape[1] < out.shape[2]

    def arrange(a: bw.DeviceArray, b: bw.DeviceArray, out: bw.DeviceArray) -> tuple[Any, Any, Any]:
        matrix, vectors, out = (
            (tiles.transposed(b), a, tiles.transposed(out)) if swapped else (a, tiles.transposed(b), out)
        )
        if vectors.shape[1] == 1:  # A tensor map needs a stride even for a single line.
            pitch = ceil_divide(vectors.shape[2] * vectors.itemsize, SWIZZLE) * SWIZZLE
            vectors = view(vectors, vectors.shape, (vectors.strides[0], pitch, vectors.strides[2]))
        return matrix, tiles.transposed(vectors), out

    matrix, vectors, result = arrange(a, b, out)
    (_, rows, depth), plans = matrix.shape, hopper_plans.NARROW_PLANS
    narrowest = next((plan for plan in plans if plan.columns >= result.shape[2]), None)
    if narrowest is None or min(rows, depth) < SWIZZLE or rows * depth < _MIN_NARROW_OPERAND:
        return None
    if not accepts(matrix, vectors) or tiles.in_memory_order(vectors) is vectors:
        return None
    stage_time = plans[narrowest]
    if rows > narrowest.rows * out.device.multiprocessors:  # Blocks that take several tiles do better with less.
        narrowest = narrowest._replace(stages=ceil_divide(narrowest.stages, 2))
    paired = narrowest._replace(stages=min(narrowest.stages, _PAIRED_STAGES), paired=True)
    launch = plan(matrix, vectors, result, spare_bytes, dict.fromkeys((narrowest, paired), stage_time))
    return lambda a, b, out, epilogue, stream: launch(
        *arrange(a, b, out), tiles.transposed_epilogue(epilogue) if swapped else epilogue, stream
    )
