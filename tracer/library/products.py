"""Products of vectors and matrices in one thread. All of this is device Python."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from bytewarp.tracer.library.compile_time import static_assert
from bytewarp.tracer.library.numeric import fold, is_constant
from bytewarp.tracer.library.reduction_rules import widened
from bytewarp.tracer.library.reductions import deliver, request_short_axes
from bytewarp.tracer.library.registry import METHODS, implements, member
from bytewarp.tracer.library.summation import accurate_sum, positions
from bytewarp.tracer.semantics.array_values import asarray, constant_shape, lazy, require, reused
from bytewarp.tracer.semantics.broadcasting import broadcast_shapes, broadcast_to
from bytewarp.tracer.semantics.elements import element

_MAX_RUNNING_SUM = 32
"""Up to this length, one chain of multiply-adds is accurate enough, and takes the fewest operations."""
_OUTER_KEEPS_WEAK = np.add.outer(np.ones(1, np.float32), 1.0).dtype == np.float32
"""From NumPy 2.6, a Python number in `ufunc.outer` takes the other operand's dtype."""


def _product_dtype(left: np.dtype[Any], right: np.dtype[Any]) -> np.dtype[Any]:
    return np.multiply.resolve_dtypes((left, right, None))[2]


def _dot_vectors(x: Any, y: Any) -> Any:
    """Return the sum of the products of two 1-D arrays of one length."""
    request_short_axes(x)
    result = fold(_product_dtype, x.dtype, y.dtype)
    working = fold(widened, result).type
    length, total = len(y) if is_constant(len(y)) else len(x), working(0)

    def term(index: tuple[int]) -> Any:
        return working(element(x, index)) * working(element(y, index))

    if isinstance(total, np.inexact) and not (is_constant(length) and length <= _MAX_RUNNING_SUM):
        return result.type(accurate_sum(term, (length,), total))
    for k in positions(0, length):
        total += term((k,))
    return result.type(total)


def _require_aligned(a: Any, b: Any, axis: int) -> None:
    """Require that the last axis of `a` is as long as an axis of `b`."""
    require(a.shape[-1] == b.shape[axis], f"shapes {a.shape} and {b.shape} are not aligned for a product")


def _dot_rows(a: Any, b: Any) -> Any:
    """Multiply along the last axes, and broadcast the others."""
    shape = broadcast_shapes(a.shape[:-1], b.shape[:-1])
    a, b = broadcast_to(a, (*shape, a.shape[-1])), broadcast_to(b, (*shape, b.shape[-1]))
    return lazy(shape, lambda *index: _dot_vectors(a[index], b[index]))


def _dot_all_rows(a: Any, b: Any) -> Any:
    """Multiply each row of `a` with each row of `b`."""
    a, b, split = reused(a) if b.ndim > 1 else a, reused(b) if a.ndim > 1 else b, a.ndim - 1
    return lazy((*a.shape[:-1], *b.shape[:-1]), lambda *index: _dot_vectors(a[index[:split]], b[index[split:]]))


@implements(np.matmul, np.linalg.matmul)
def _matmul(x1: Any, x2: Any, /, out: Any = None) -> Any:
    a, b = asarray(x1), asarray(x2)
    static_assert(a.ndim and b.ndim, "a matrix product takes arrays; multiply by a number with *")
    if a.ndim == 1 or b.ndim <= 2:
        return _dot(a, b, out)
    _require_aligned(a, b, -2)
    return deliver(_dot_rows(reused(a)[..., None, :], reused(b).mT[..., None, :, :]), out)


@implements(np.dot)
@member(METHODS, "dot", np.ndarray)
def _dot(a: Any, b: Any, out: Any = None) -> Any:
    a, b = asarray(a), asarray(b)
    if not (a.ndim and b.ndim):
        return deliver(a * b, out)
    _require_aligned(a, b, -min(b.ndim, 2))
    return deliver(_dot_all_rows(a, b.mT if b.ndim > 1 else b), out)


@implements(np.inner)
def _inner(a: Any, b: Any, /) -> Any:
    a, b = asarray(a), asarray(b)
    if not (a.ndim and b.ndim):
        return a * b
    _require_aligned(a, b, -1)
    return _dot_all_rows(a, b)


def _conjugated(a: Any) -> Any:
    return np.conjugate(a) if a.dtype.kind == "c" else a


def flattened(a: Any) -> Any:
    """Return the elements of an array or a sequence in C order, without a copy."""
    a = asarray(a)
    return a if a.ndim == 1 else lazy((a.size,), lambda position: a.flat[position])


@implements(np.vdot)
def _vdot(a: Any, b: Any, /) -> Any:
    return _dot(_conjugated(flattened(a)), flattened(b))


@implements(np.vecdot, np.linalg.vecdot)
def _vecdot(x1: Any, x2: Any, /, *, axis: int = -1) -> Any:
    a, b = np.moveaxis(asarray(x1), axis, -1), np.moveaxis(asarray(x2), axis, -1)
    _require_aligned(a, b, -1)
    return _dot_rows(_conjugated(a), b)


def outer_operands(a: Any, b: Any) -> tuple[Any, Any]:
    """Return the operands of `ufunc.outer`, shaped to broadcast. The host calls this too."""
    a, b = [it if _OUTER_KEEPS_WEAK and type(it) in (int, float, complex) else np.asarray(it) for it in (a, b)]
    return a[(..., *[None] * b.ndim)] if isinstance(a, np.ndarray) and isinstance(b, np.ndarray) else a, b


@member(METHODS, "outer", np.ufunc)
def _ufunc_outer(self: Any, a: Any, b: Any, /) -> Any:
    return self(*outer_operands(a, b))


@implements(np.outer, np.linalg.outer)
def _outer(a: Any, b: Any, out: Any = None) -> Any:
    return deliver(_ufunc_outer(np.multiply, flattened(a), flattened(b)), out)


@implements(np.cross, np.linalg.cross)
def _cross(a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: Any = None) -> Any:
    if axis is not None:
        axisa = axisb = axisc = axis
    a, b = np.moveaxis(asarray(a), axisa, -1), np.moveaxis(asarray(b), axisb, -1)
    fits = (a.shape[-1] == 3) & (b.shape[-1] == 3)
    require(fits, f"a cross product takes vectors of 3 elements, but the shapes are {a.shape} and {b.shape}")
    shape = (*broadcast_shapes(a.shape[:-1], b.shape[:-1]), 3)
    a, b = broadcast_to(a, shape), broadcast_to(b, shape)

    def component(*index: int) -> Any:
        u, v, j, k = a[index[:-1]], b[index[:-1]], (index[-1] + 1) % 3, (index[-1] + 2) % 3
        return u[j] * v[k] - u[k] * v[j]

    return np.moveaxis(lazy(shape, component), -1, axisc) if len(shape) > 1 else lazy(shape, component)


@implements(np.trace)
@member(METHODS, "trace", np.ndarray)
def _trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: Any = None) -> Any:
    return np.diagonal(a, offset, axis1, axis2).sum(-1, dtype, out)


@implements(np.linalg.multi_dot)
def _multi_dot(arrays: Any) -> Any:
    return functools.reduce(_dot, tuple(arrays))


@implements(np.linalg.matrix_power)
def _matrix_power(a: Any, n: int) -> Any:
    a = asarray(a)
    shape = constant_shape(a)
    static_assert(a.ndim == 2 and shape[0] == shape[1], "matrix_power takes one square matrix")
    if is_constant(n) and n < 0:
        return _matrix_power(np.linalg.inv(a), -n)
    require(n >= 0, f"a negative power must be a constant, but {n} is not; invert the matrix first")
    result, base = np.eye(shape[0], dtype=a.dtype), a.copy()
    while n:
        if n & 1:
            result[...] = result @ base
        base[...] = base @ base
        n >>= 1
    return result
