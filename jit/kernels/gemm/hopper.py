"""Launches the Hopper GEMM: chooses a plan, and describes the operands to the copy engine."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

import bytewarp as bw
from bytewarp.kernels.arrays import ceil_divide
from bytewarp.kernels.gemm import split, tiles
from bytewarp.kernels.gemm.hopper_kernel import Operand, Schedule, hopper_gemm
from bytewarp.kernels.gemm.hopper_output import Output
from bytewarp.kernels.gemm.hopper_plans import CHUNK, DEPTH, ELEMENT, STRIP, SWIZZLE, Choice, Plan, choose
from bytewarp.kernels.gemm.tiles import Epilogue

_LARGEST = 2**31 - 2**16  # TMA's coordinates have 32 bits, and a tile may start beyond the edge.


def _is_mappable(array: bw.DeviceArray) -> bool:
    return tiles.is_aligned(array) and min(array.strides) >= 0 and array.strides[1] > 0


def accepts(a: bw.DeviceArray, b: bw.DeviceArray, out: bw.DeviceArray) -> bool:
    """Return whether the copy engine can read both operands."""
    readable = all(_is_mappable(tiles.in_memory_order(operand)) for operand in (a, b))
    return readable and max(*a.shape, *b.shape) < _LARGEST


def _operand(matrices: bw.DeviceArray, extent: int, sharers: int) -> Operand:
    lines = tiles.in_memory_order(matrices)
    transposed = lines is not matrices
    rows, columns = (DEPTH, extent) if transposed else (extent, DEPTH)
    distinct = lines[:1] if lines.strides[0] == 0 and len(lines) > 1 else lines
    return Operand(bw.TensorMap(distinct, (1, rows // sharers, columns), SWIZZLE), transposed, sharers)


def _output(out: bw.DeviceArray, epilogue: Epilogue, plan: Plan) -> Output:
    staged = out.itemsize == ELEMENT and _is_mappable(out) and tiles.has_whole_runs(out, 16 // ELEMENT)
    down, across = plan.cluster
    ragged = bool(out.shape[1] % (plan.rows * down) or out.shape[2] % (plan.columns * across))
    if staged:  # The copy engine clips by itself.
        return Output(bw.TensorMap(out, (1, STRIP, CHUNK), SWIZZLE), epilogue, ragged and epilogue is not None)
    return Output(out, epilogue, ragged)


@functools.lru_cache(maxsize=1024)
def _schedule(choice: Choice, layers: int, m: int, n: int, k: int, processors: int) -> tuple[Schedule, int]:
    """Return the schedule, and the fewest blocks that take no more rounds than all the processors would."""
    plan = choice.plan
    down, across = plan.cluster
    rows, columns = ceil_divide(m, plan.rows * down), ceil_divide(n, plan.columns * across)
    count, steps = layers * rows * columns, ceil_divide(k, DEPTH * choice.splits)
    rounds = ceil_divide(count, max(processors // plan.blocks, 1))
    numbers = count, rows, columns, min(max(choice.band // down, 1), rows), choice.splits, steps
    return Schedule(*map(np.uint32, numbers)), ceil_divide(count, rounds) * plan.blocks


@functools.cache
def _kernel(plan: Plan) -> bw.Kernel:
    cluster: Any = plan.blocks if plan.blocks > 1 else None
    return bw.kernel(hopper_gemm, block=plan.threads, min_blocks=1, cluster=cluster, boundscheck=False, dependent=True)


def prepare(
    a: bw.DeviceArray, b: bw.DeviceArray, out: bw.DeviceArray, epilogue: Epilogue, choice: Choice
) -> tuple[bw.Kernel, int, tuple[Any, ...]]:
    """Return the kernel, the number of blocks and the arguments. `out` has a matrix for each part of K."""
    plan = choice.plan
    down, across = plan.cluster
    schedule, blocks = _schedule(choice, *out.shape, a.shape[2], out.device.multiprocessors)
    operands = _operand(a, plan.rows, across), _operand(tiles.transposed(b), plan.columns, down)
    kernel = _kernel(plan)
    return kernel, blocks, (*operands, _output(out, epilogue, plan), schedule, plan)


def multiply(
    a: bw.DeviceArray,
    b: bw.DeviceArray,
    out: bw.DeviceArray,
    epilogue: Epilogue,
    stream: Any,
    scratch_bytes: int = 0,
    choice: Choice | None = None,
) -> None:
    """Multiply batches of float16 or bfloat16 matrices, with no more than `scratch_bytes` for partial sums."""
    batches, m, n = out.shape
    most_splits = min(max(scratch_bytes // (4 * m * n), 1), 128) if batches == 1 else 1
    choice = choice or choose(batches, m, n, a.shape[2], out.device.multiprocessors, most_splits, epilogue is not None)
    parts = out if choice.splits == 1 else bw.empty((choice.splits, m, n), np.float32, stream=stream)
    kernel, blocks, arguments = prepare(a, b, parts, epilogue if parts is out else None, choice)
    kernel[blocks, choice.plan.threads, stream](*arguments)
    if parts is not out:
        split.add_parts[ceil_divide(m * n, split.THREADS), split.THREADS, stream](parts, out, epilogue)
