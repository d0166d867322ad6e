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
from bytewarp.kernels.gemm import ampere, bf16x3, hopper, hopper_plans, layouts, simt, split, thin, tiles
from bytewarp.kernels.gemm.tiles import Epilogue

HALVES: frozenset[np.dtype[Any]] = frozenset({np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)})
FP8 = frozenset({np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e5m2)})
DTYPES = HALVES | set(map(np.dtype, (np.int8, np.complex64, np.complex128, np.float32, np.float64)))
AMPERE, HOPPER = (8, 0), (9, 0)
FAST_DOUBLES = (AMPERE, HOPPER, (10, 0))
"""Other GPUs' tensor cores are no faster in float64 than their ordinary multiply-adds."""
MAX_PLANS = 1024

_plans: dict[tuple[Any, ...], tiles.Multiply] = {}


def matmul(a: Any, b: Any, *, out: Any = None, epilogue: Epilogue = None) -> Any:
    """Return the matrix product `a @ b`, under NumPy's rules for vectors and batches.

    The operands are NumPy, torch, CuPy or bytewarp arrays with any strides, both float16, bfloat16, float32,
    float64, complex64, complex128 or int8. The result is an array of the same kind and dtype, or `out`, which may
    overlap them. 16-bit operands are summed in float32, which `out` may then be. int8 operands give int32.

    `epilogue(total, row, column)` is compiled into the kernel, and gives what to store for each finished sum.
    """
    call = LibraryCall("matmul", out, a=a, b=b)
    a, b = call.inputs.values()
    if a.dtype != b.dtype:
        raise call.error(f"`a` is {a.dtype} but `b` is {b.dtype}; convert one of them")
    if a.dtype not in DTYPES:
        raise call.error(
            f"the operands must be int8, float16, bfloat16, complex64, complex128, float32 or float64, not {a.dtype}"
        )
    if epilogue is not None and not callable(epilogue):
        raise call.error(f"`epilogue` must be a function of (total, row, column), not {type(epilogue).__name__}")
    try:
        shape = layouts.result_shape(a.shape, b.shape)
    except ValueError as error:
        raise call.error(str(error)) from None
    widened = call.out is not None and call.out.dtype == np.float32 and a.dtype in HALVES
    out = call.output(shape, np.float32 if widened else result_dtype(a.dtype))
    multiply(call, a, b, out, tiles.checked_epilogue(epilogue))
    return call.finish()


def result_dtype(operands: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(np.int32) if operands == np.int8 else operands


def has_tensor_cores(device: Any) -> bool:
    return bool(device.target == "cuda" and device.compute_capability >= AMPERE)


def is_hopper(device: Any) -> bool:
    return bool(device.target == "cuda" and device.compute_capability == HOPPER)


def multiply(call: LibraryCall, a: bw.DeviceArray, b: bw.DeviceArray, out: bw.DeviceArray, epilogue: Epilogue) -> None:
    """Queue the product of checked operands of any rank."""
    if not out.size:
        return
    sizes = a.dtype.itemsize, out.dtype.itemsize
    batches = layouts.as_batches((a.shape, a.strides), (b.shape, b.strides), (out.shape, out.strides), sizes)
    if epilogue is not None:
        epilogue = _in_views(epilogue, batches.rows, batches.swapped)
    if batches.swapped:
        a, b = b, a
    for a_offset, b_offset, out_offset in batches.offsets() if batches.outer else [(0, 0, 0)]:
        views = view(a, *batches.a, a_offset), view(b, *batches.b, b_offset)
        _multiply(*views, view(out, *batches.out, out_offset), epilogue, call.stream, call.scratch_bytes)


def multiply_blockwise(
    call: LibraryCall, a: bw.DeviceArray, b: bw.DeviceArray, out: bw.DeviceArray, scales: tuple[tiles.Scale, ...]
) -> None:
    """Queue the product of one pair of fp8 matrices whose scales change along the depth."""
    if is_hopper(out.device) and _bytes_to_align(a, b) <= a.nbytes + b.nbytes + out.nbytes - call.scratch_bytes:
        a, b = _aligned(a, b, call.stream)
        if hopper.accepts(a, b):
            # Taller tiles leave too few registers for the scales.
            plans = {plan: time for plan, time in hopper_plans.FP8_PLANS.items() if plan.rows <= tiles.SCALE_BLOCK}
            return hopper.plan(a, b, out, 0, plans)(a, b, out, None, call.stream, scales=scales)
    simt.plan(a, b, out)(a, b, out, None, call.stream, scales=scales)


def _in_views(epilogue: Any, rows: int | None, swapped: bool) -> Epilogue:
    """Return an epilogue that takes positions in the views, and passes on those in the caller's matrices."""
    unstacked = epilogue if rows is None else lambda total, row, column: epilogue(total, row % rows, column)
    return tiles.transposed_epilogue(unstacked) if swapped else unstacked


def _multiply(
    a: bw.DeviceArray, b: bw.DeviceArray, out: bw.DeviceArray, epilogue: Epilogue, stream: bw.Stream, spent: int
) -> None:
    """Multiply batches of matrices, when `spent` bytes of scratch memory are in use already."""
    alignments = a.pointer % 16, b.pointer % 16, out.pointer % 16
    key = (
        a.shape,
        out.shape,
        a.strides,
        b.strides,
        out.strides,
        alignments,
        a.dtype,
        b.dtype,
        out.dtype,
        a.device,
        spent,
    )
    planned = _plans.get(key)
    if planned is None:
        if len(_plans) >= MAX_PLANS:
            _plans.clear()
        planned = _plans[key] = _plan(a, b, out, spent)
    planned(a, b, out, epilogue, stream)


def _plan(a: bw.DeviceArray, b: bw.DeviceArray, out: bw.DeviceArray, spent: int) -> tiles.Multiply:
    """Choose a kernel. Scratch memory stays within what one copy of the three arrays would take."""
    device = a.device
    spare = tiles.distinct(a).nbytes + tiles.distinct(b).nbytes + out.nbytes - spent
    plan: split.Planner = simt.plan
    if a.dtype in HALVES and is_hopper(device) and (narrow := hopper.plan_narrow(a, b, out, spare)):
        return narrow
    if thin.suits(out) or a.shape[2] == 0:
        plan = thin.plan
    elif (a.dtype in HALVES and has_tensor_cores(device)) or (a.itemsize == 1 and is_hopper(device)):
        needed = _bytes_to_align(a, b)
        if 0 < needed <= spare:
            return lambda a, b, out, epilogue, stream: _multiply(
                *_aligned(a, b, stream), out, epilogue, stream, spent + needed
            )
        if not needed and is_hopper(device) and hopper.accepts(a, b):
            return hopper.plan(a, b, out, spare)
        if not needed and a.dtype in HALVES:
            plan = ampere.plan
    elif a.dtype in (np.float32, np.complex64):
        if is_hopper(device) and (panels := bf16x3.plan(a, b, out, spare)):
            return panels
    elif a.dtype in ampere.DOUBLES and device.target == "cuda" and device.compute_capability in FAST_DOUBLES:
        plan = ampere.plan
    launch = plan(a, b, out)
    step = split.part_depth(a, out, launch, spare)
    if step is None:
        return launch
    return functools.partial(split.multiply, step=step, plan=plan)


def _lines(a: bw.DeviceArray, b: bw.DeviceArray) -> tuple[bw.DeviceArray, bw.DeviceArray]:
    """Return the operands or their transposes, as the tensor cores read them. 8-bit lines must run along the depth."""
    return (a, tiles.transposed(b)) if a.itemsize == 1 else (tiles.in_memory_order(a), tiles.in_memory_order(b))


def _padded_shape(lines: bw.DeviceArray) -> Shape:
    run = 16 // lines.itemsize
    return *tiles.distinct(lines).shape[:2], ceil_divide(lines.shape[2], run) * run


def _bytes_to_align(a: bw.DeviceArray, b: bw.DeviceArray) -> int:
    return sum(math.prod(_padded_shape(lines)) * a.itemsize for lines in _lines(a, b) if not tiles.is_aligned(lines))


def _aligned(a: bw.DeviceArray, b: bw.DeviceArray, stream: bw.Stream) -> tuple[bw.DeviceArray, bw.DeviceArray]:
    """Return the operands, or else copies of them, whose lines are contiguous and start on 16 bytes."""

    def aligned(operand: bw.DeviceArray, lines: bw.DeviceArray) -> bw.DeviceArray:
        if tiles.is_aligned(lines):
            return operand
        copy = bw.empty(_padded_shape(lines), lines.dtype, stream=stream)[:, :, : lines.shape[2]]
        replay.copy(copy, tiles.distinct(lines), stream)
        copy = tiles.repeated(copy, len(lines))
        return copy if lines is operand else tiles.transposed(copy)

    a_lines, b_lines = _lines(a, b)
    return aligned(a, a_lines), aligned(b, b_lines)
