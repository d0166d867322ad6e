"""The public products, with their results' shapes and their gradients."""

import math
from collections.abc import Callable
from typing import Any

from bytewarp.errors import LaunchError
from bytewarp.kernels.arrays import Shape
from bytewarp.kernels.declaration import declare
from bytewarp.kernels.gemm import dispatch, groups, layouts, scales
from bytewarp.kernels.portable import conjugate
from bytewarp.kernels.repeats import repeatable


def _result(a: Any, b: Any) -> tuple[Shape, Any]:
    try:
        return layouts.result_shape.__wrapped__(a.shape, b.shape), dispatch.result_dtype(
            a.dtype
        )  # Symbolic extents have no hash.
    except ValueError as error:
        raise LaunchError(f"matmul: {error}") from None


def _as_matrices(grad: Any, a_shape: Shape, b_shape: Shape) -> Any:
    """Give the result's gradient back the axes that a vector operand removed."""
    grad = grad[..., None] if len(b_shape) == 1 else grad
    return grad[..., None, :] if len(a_shape) == 1 else grad


def _gradient_of_a(grad: Any, a_shape: Shape, b: Any) -> Any:
    gradient = matmul(_as_matrices(grad, a_shape, b.shape), conjugate(b[None] if b.ndim == 1 else b.mT))
    return gradient.squeeze(-2) if len(a_shape) == 1 else gradient


def _gradient_of_b(grad: Any, a: Any, b_shape: Shape) -> Any:
    grad, rows = _as_matrices(grad, a.shape, b_shape), a[None] if a.ndim == 1 else a
    if len(b_shape) <= 2:  # As in a linear layer: one long product sums over the batches too.
        grad, rows = (it.reshape(math.prod(it.shape[:-1]), it.shape[-1]) for it in (grad, rows))
    gradient = matmul(conjugate(rows.mT), grad)
    return gradient.squeeze(-1) if len(b_shape) == 1 else gradient


matmul = declare(
    repeatable(dispatch.matmul), result=_result, gradients={"a": _gradient_of_a, "b": _gradient_of_b}, autocast=True
)


def _scaled_result(a: Any, b: Any, dtype: Any) -> tuple[Shape, Any]:
    try:
        return layouts.result_shape.__wrapped__(a.shape, b.shape), scales.result_dtype(dtype)
    except (TypeError, ValueError) as error:
        raise LaunchError(f"scaled_matmul: {error}") from None


def _grouped_result(a: Any, b: Any, sizes: Any) -> tuple[Shape, Any]:
    try:
        return groups.result_shape(a.shape, b.shape, sizes.shape), a.dtype
    except ValueError as error:
        raise LaunchError(f"grouped_matmul: {error}") from None


def _gradient_of_rows(grad: Any, b: Any, sizes: Any) -> Any:
    return grouped_matmul(grad, b.mT, sizes)


scaled_matmul = declare(repeatable(scales.scaled_matmul), result=_scaled_result)
grouped_matmul = declare(
    repeatable(groups.grouped_matmul),
    result=_grouped_result,
    gradients={
        "a": _gradient_of_rows,
        "b": lambda grad, a, sizes: grouped_outer_product(a, grad, sizes),
    },
    autocast=True,
)
grouped_outer_product: Callable[..., Any] = declare(
    repeatable(groups.grouped_outer_product),
    result=lambda a, b, sizes: ((sizes.shape[0], a.shape[1], b.shape[1]), a.dtype),
    gradients={
        "a": lambda grad, b, sizes: grouped_matmul(b, grad.mT, sizes),
        "b": lambda grad, a, sizes: grouped_matmul(a, grad, sizes),
    },
)
