"""The public `matmul`, with its result's shape and its gradients."""

from typing import Any

from bytewarp.errors import LaunchError
from bytewarp.kernels.arrays import Shape
from bytewarp.kernels.declaration import declare
from bytewarp.kernels.gemm import dispatch, layouts
from bytewarp.kernels.repeats import repeatable


def _result(a: Any, b: Any) -> tuple[Shape, Any]:
    try:
        return layouts.result_shape.__wrapped__(a.shape, b.shape), a.dtype  # Symbolic extents have no hash.
    except ValueError as error:
        raise LaunchError(f"matmul: {error}") from None


def _as_matrices(grad: Any, a_shape: Shape, b_shape: Shape) -> Any:
    """Give the result's gradient back the axes that a vector operand removed."""
    grad = grad.unsqueeze(-1) if len(b_shape) == 1 else grad
    return grad.unsqueeze(-2) if len(a_shape) == 1 else grad


def _gradient_of_a(grad: Any, a_shape: Shape, b: Any) -> Any:
    gradient = matmul(_as_matrices(grad, a_shape, b.shape), b[None] if b.ndim == 1 else b.mT)
    return gradient.squeeze(-2) if len(a_shape) == 1 else gradient


def _gradient_of_b(grad: Any, a: Any, b_shape: Shape) -> Any:
    grad, rows = _as_matrices(grad, a.shape, b_shape), a[None] if a.ndim == 1 else a
    if len(b_shape) <= 2:  # As in a linear layer: one long product sums over the batches too.
        grad, rows = grad.flatten(0, -2), rows.flatten(0, -2)
    gradient = matmul(rows.mT, grad)
    return gradient.squeeze(-1) if len(b_shape) == 1 else gradient


matmul = declare(
    repeatable(dispatch.matmul), result=_result, gradients={"a": _gradient_of_a, "b": _gradient_of_b}, autocast=True
)
