"""`scaled_matmul`: products of 8-bit matrices, with a scale for each tensor, line or block."""

from typing import Any

import numpy as np

import bytewarp as bw
from bytewarp.core.library_call import LibraryCall
from bytewarp.kernels.arrays import ceil_divide, view
from bytewarp.kernels.gemm import dispatch, layouts
from bytewarp.kernels.gemm.tiles import SCALE_BLOCK, Scale

RESULT_DTYPES = dispatch.HALVES | {np.dtype(np.float32)}


def scaled_matmul(a: Any, b: Any, a_scale: Any, b_scale: Any, *, dtype: Any = None, out: Any = None) -> Any:
    """Return `(a * a_scale) @ (b * b_scale)` for matrices that are both fp8 or both int8.

    A scale is a float32 array with one element, or a matrix. Along the depth, a matrix has one scale or one for each
    128 elements. Along its other axis it has one, one for each element, or one for each 128. int8 operands take no
    blocks along the depth.

    `dtype` is bfloat16, float16 or float32. It defaults to that of `out`, or else to bfloat16.
    """
    call = LibraryCall("scaled_matmul", out, a=a, b=b, a_scale=a_scale, b_scale=b_scale)
    a, b, a_scale, b_scale = call.inputs.values()
    if not ({a.dtype, b.dtype} <= dispatch.FP8 or a.dtype == b.dtype == np.int8):
        raise call.error(f"the operands must both be fp8 or both be int8, not {a.dtype} and {b.dtype}")
    if a.ndim != 2 or b.ndim != 2:
        raise call.error(f"the operands must be matrices, not of shapes {a.shape} and {b.shape}")
    try:
        shape = layouts.result_shape(a.shape, b.shape)
        dtype = result_dtype(call.out.dtype if dtype is None and call.out is not None else dtype)
    except (TypeError, ValueError) as error:
        raise call.error(str(error)) from None
    left, right = _scale(call, "a", a, a_scale), _scale(call, "b", b, b_scale)
    blockwise = left.values.strides[1] or right.values.strides[1]
    if blockwise and a.dtype == np.int8:
        raise call.error("int8 operands take one scale along the depth, not one for each block")

    out = call.output(shape, dtype)
    if not blockwise:
        dispatch.multiply(call, a, b, out, lambda total, i, j: np.float32(total) * left.inside(i) * right.inside(j))
    elif out.size:
        dispatch.multiply_blockwise(call, a[None], b[None], out[None], (left, right))
    return call.finish()


def result_dtype(given: Any) -> np.dtype[Any]:
    """Return the dtype that a NumPy or torch dtype, or None, asks for."""
    named = str(given).startswith("torch.")
    dtype = np.dtype(bw.bfloat16 if given is None else str(given).removeprefix("torch.") if named else given)
    if dtype not in RESULT_DTYPES:
        raise TypeError(f"the result must be bfloat16, float16 or float32, not {dtype}")
    return dtype


def _scale(call: LibraryCall, name: str, operand: bw.DeviceArray, scale: bw.DeviceArray) -> Scale:
    if scale.dtype != np.float32:
        raise call.error(f"`{name}_scale` must be float32, not {scale.dtype}")
    if scale.size == 1 and scale.ndim < 2:
        scale = view(scale, (1, 1), (0, 0))
    (positions, depth), values = (operand.shape, scale) if name == "a" else (operand.shape[::-1], scale.T)
    grains = {ceil_divide(positions, SCALE_BLOCK): SCALE_BLOCK, positions: 1, 1: 0}
    blocks = max(ceil_divide(depth, SCALE_BLOCK), 1)
    if values.ndim != 2 or len(values) not in grains or values.shape[1] not in (1, blocks):
        sides = [" or ".join(map(str, sorted(extents))) for extents in (grains, {1, blocks})]
        rows, columns = sides if name == "a" else sides[::-1]
        raise call.error(f"`{name}_scale` must have {rows} rows and {columns} columns, not the shape {scale.shape}")
    if values.shape[1] == 1:
        values = view(values, (len(values), blocks), (values.strides[0], 0))
    return Scale(values, grains[len(values)])
