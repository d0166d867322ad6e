"""`matmul`: checks a call, reduces it to batches of matrices and picks a kernel for them."""

import functools
import math
from typing import Any

import ml_dtypes
import numpy as np

import bytewarp as bw
from bytewarp.core import replay
from bytewarp.core.library_call import LibraryCall
from bytewarp.kernels.arrays import Shape, ceil_divide, view
from bytewarp.kernels.gemm import ampere, hopper, layouts, simt, split, thin, tiles
from bytewarp.kernels.gemm.tiles import Epilogue

HALVES = frozenset({np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)})
DTYPES = HALVES | {np.dtype(np.float32), np.dtype(np.float64)}
AMPERE, HOPPER = (8, 0), (9, 0)
FAST_DOUBLES = (AMPERE, HOPPER, (10, 0))
"""Other GPUs' tensor cores are no faster in float64 than their ordinary multiply-adds."""
MAX_PLANS = 1024

_plans: dict[tuple[Any, ...], tiles.Multiply] = {}


def matmul(a: Any, b: Any, *, out: Any = None, epilogue: Epilogue = None) -> Any:
    """Return the matrix product `a @ b`, under NumPy's rules for vectors and batches.

    The operands are NumPy, torch, CuPy or bytewarp arrays with any strides, both float16, bfloat16, float32 or
    float64. The result is an array of the same kind and dtype, or `out`, which may overlap them. Sums are kept in
    float32 or float64, and `out` may be float32 for 16-bit operands.

    `epilogue(total, row, column)` is compiled into the kernel, and gives what to store for each finished sum.
    """
    call = LibraryCall("matmul", out, a=a, b=b)
    a, b = call.inputs.values()
    if a.dtype != b.dtype:
        raise call.error(f"`a` is {a.dtype} but `b` is {b.dtype}; convert one of them")
    if a.dtype not in DTYPES:
        raise call.error(f"the operands must be float16, bfloat16, float32 or float64, not {a.dtype}")
    if epilogue is not None and not callable(epilogue):
        raise call.error(f"`epilogue` must be a function of (total, row, column), not {type(epilogue).__name__}")
    try:
        shape = layouts.result_shape(a.shape, b.shape)
    except ValueError as error:
        raise call.error(str(error)) from None
    widened = call.out is not None and call.out.dtype == np.float32 and a.dtype in HALVES
    out = call.output(shape, np.float32 if widened else a.dtype)
    if 0 in shape:
        return call.finish()

    sizes = a.dtype.itemsize, out.dtype.itemsize
    batches = layouts.as_batches((a.shape, a.strides), (b.shape, b.strides), (shape, out.strides), sizes)
    if epilogue is not None:
        epilogue = _in_views(epilogue, batches.rows, batches.swapped)
    if batches.swapped:
        a, b = b, a
    for a_offset, b_offset, out_offset in batches.offsets() if batches.outer else [(0, 0, 0)]:
        views = view(a, *batches.a, a_offset), view(b, *batches.b, b_offset)
        _multiply(*views, view(out, *batches.out, out_offset), epilogue, call.stream, call.scratch_bytes)
    return call.finish()


def _in_views(epilogue: Any, rows: int | None, swapped: bool) -> Epilogue:
    """Return an epilogue that takes positions in the views, and passes on those in the caller's matrices."""
    unstacked = epilogue if rows is None else lambda total, row, column: epilogue(total, row % rows, column)
    return (lambda total, row, column: unstacked(total, column, row)) if swapped else unstacked


def _multiply(
    a: bw.DeviceArray, b: bw.DeviceArray, out: bw.DeviceArray, epilogue: Epilogue, stream: bw.Stream, spent: int
) -> None:
    """Multiply batches of matrices, when `spent` bytes of scratch memory are in use already."""
    alignments = a.pointer % 16, b.pointer % 16, out.pointer % 16
    key = a.shape, out.shape, a.strides, b.strides, out.strides, alignments, a.dtype, out.dtype, a.device, spent
    multiply = _plans.get(key)
    if multiply is None:
        if len(_plans) >= MAX_PLANS:
            _plans.clear()
        multiply = _plans[key] = _plan(a, b, out, spent)
    multiply(a, b, out, epilogue, stream)


def _plan(a: bw.DeviceArray, b: bw.DeviceArray, out: bw.DeviceArray, spent: int) -> tiles.Multiply:
    """Choose a kernel. Scratch memory stays within what one copy of the three arrays would take."""
    device = a.device
    spare = _distinct(a).nbytes + _distinct(b).nbytes + out.nbytes - spent
    plan: split.Planner = simt.plan
    if thin.suits(out) or a.shape[2] == 0:
        plan = thin.plan
    elif a.dtype in HALVES and device.target == "cuda" and device.compute_capability >= AMPERE:
        needed = _bytes_to_align(a) + _bytes_to_align(b)
        if 0 < needed <= spare:
            return lambda a, b, out, epilogue, stream: _multiply(
                _aligned(a, stream), _aligned(b, stream), out, epilogue, stream, spent + needed
            )
        if not needed:
            if device.compute_capability == HOPPER and hopper.accepts(a, b):
                return hopper.plan(a, b, out, spare)
            plan = ampere.plan
    elif a.dtype == np.float64 and device.target == "cuda" and device.compute_capability in FAST_DOUBLES:
        plan = ampere.plan
    launch = plan(a, b, out)
    step = split.part_depth(a, out, launch.blocks, spare)
    return launch if step is None else functools.partial(split.multiply, step=step, plan=plan)


def _distinct(operand: bw.DeviceArray) -> bw.DeviceArray:
    """Return a batch without the repeats that broadcasting made."""
    return operand[:1] if operand.shape[0] > 1 and operand.strides[0] == 0 else operand


def _padded_shape(lines: bw.DeviceArray) -> Shape:
    return *_distinct(lines).shape[:2], ceil_divide(lines.shape[2], ampere.RUN) * ampere.RUN


def _bytes_to_align(operand: bw.DeviceArray) -> int:
    lines = tiles.in_memory_order(operand)
    return 0 if tiles.is_aligned(lines) else math.prod(_padded_shape(lines)) * lines.itemsize


def _aligned(operand: bw.DeviceArray, stream: bw.Stream) -> bw.DeviceArray:
    """Return an operand, or else a copy of it, whose rows or columns are contiguous and start on 16 bytes."""
    lines = tiles.in_memory_order(operand)
    if tiles.is_aligned(lines):
        return operand
    copy = bw.empty(_padded_shape(lines), lines.dtype, stream=stream)[:, :, : lines.shape[2]]
    replay.copy(copy, _distinct(lines), stream)
    copy = view(copy, lines.shape, (copy.strides[0] if len(copy) > 1 else 0, *copy.strides[1:]))
    return copy if lines is operand else tiles.transposed(copy)
