"""Products of vectors and matrices in one thread. All of this is device Python."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from bytewarp.tracer.library.compile_time import static_assert
from bytewarp.tracer.library.numeric import fold, is_constant
from bytewarp.tracer.library.reduction_rules import widened
from bytewarp.tracer.library.reductions import deliver, request_short_axes
from bytewarp.tracer.library.registry import METHODS, composite, implements, member
from bytewarp.tracer.library.summation import accurate_sum, positions
from bytewarp.tracer.semantics.array_values import asarray, constant_shape, lazy, rearranged, require, reused
from bytewarp.tracer.semantics.broadcasting import broadcast_shapes, broadcast_to
from bytewarp.tracer.semantics.elements import element
from bytewarp.tracer.values.block_array import BlockArray

_ARRAYS = np.ndarray, BlockArray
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


@composite(np.inner)
def _inner(a: Any, b: Any, /) -> Any:
    a, b = asarray(a), asarray(b)
    if a.ndim and b.ndim:
        _require_aligned(a, b, -1)
    return np.dot(a, b.mT if a.ndim and b.ndim > 1 else b)


composite(getattr(np, "matvec", None))(lambda x1, x2, /: np.matmul(x1, asarray(x2)[..., None])[..., 0])
composite(getattr(np, "vecmat", None))(
    lambda x1, x2, /: np.matmul(_conjugated(asarray(x1))[..., None, :], x2)[..., 0, :]
)


@composite(np.kron)
def _kron(a: Any, b: Any) -> Any:
    ndim = max(np.ndim(a), np.ndim(b))
    a, b = [np.array(it, copy=None, ndmin=ndim) for it in (a, b)]
    shape = tuple([a.shape[axis] * b.shape[axis] for axis in range(ndim)])

    def parts(*index: int) -> Any:
        return [divmod(at, max(b.shape[axis], 1)) for axis, at in enumerate(index)]

    left = rearranged(a, shape, lambda *index: tuple([block for block, _ in parts(*index)]))
    return left * rearranged(b, shape, lambda *index: tuple([place for _, place in parts(*index)]))


def _conjugated(a: Any) -> Any:
    return np.conjugate(a) if a.dtype.kind == "c" else a


def flattened(a: Any) -> Any:
    """Return the elements of an array or a sequence in C order, without a copy."""
    a = asarray(a)
    if a.ndim == 1 or isinstance(a, BlockArray):
        return a.ravel() if a.ndim > 1 else a
    return lazy((a.size,), lambda position: a.flat[position])


@composite(np.vdot)
def _vdot(a: Any, b: Any, /) -> Any:
    return np.dot(_conjugated(flattened(a)), flattened(b))


@implements(np.vecdot, np.linalg.vecdot)
def _vecdot(x1: Any, x2: Any, /, *, axis: int = -1) -> Any:
    a, b = np.moveaxis(asarray(x1), axis, -1), np.moveaxis(asarray(x2), axis, -1)
    _require_aligned(a, b, -1)
    return _dot_rows(_conjugated(a), b)


def outer_operands(a: Any, b: Any) -> tuple[Any, Any]:
    """Return the operands of `ufunc.outer`, shaped to broadcast. The host calls this too."""
    a, b = [it if _OUTER_KEEPS_WEAK and type(it) in (int, float, complex) else np.asarray(it) for it in (a, b)]
    return a[(..., *[None] * b.ndim)] if isinstance(a, _ARRAYS) and isinstance(b, _ARRAYS) else a, b


@member(METHODS, "outer", np.ufunc)
def _ufunc_outer(self: Any, a: Any, b: Any, /) -> Any:
    return self(*outer_operands(a, b))


@composite(np.outer, np.linalg.outer)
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


@composite(np.trace)
@member(METHODS, "trace", np.ndarray)
def _trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: Any = None) -> Any:
    return np.diagonal(a, offset, axis1, axis2).sum(-1, dtype, out)


def _sliding_products(a: Any, v: Any, mode: str, leans_right: bool) -> Any:
    """Return a mode's part of the full convolution. "same" may leave out one element more at the start."""
    static_assert(mode in ("full", "same", "valid"), "mode must be 'full', 'same' or 'valid'")
    static_assert(a.ndim == v.ndim == 1, "a convolution takes 1-D arrays")
    require(a.size > 0 and v.size > 0, "cannot convolve an empty array")
    request_short_axes(v)
    shorter, longer = min(len(a), len(v)), max(len(a), len(v))
    first = {"full": 0, "same": (shorter - 1 + leans_right) // 2, "valid": shorter - 1}[mode]
    length = {"full": longer + shorter - 1, "same": longer, "valid": longer - shorter + 1}[mode]
    a, taps = reused(a), reused(v)[::-1]

    def item(place: int) -> Any:
        start = first + place - (len(taps) - 1)
        return _dot_vectors(a[max(start, 0) : start + len(taps)], taps[max(-start, 0) : len(a) - start])

    return lazy((length,), item)


@implements(np.convolve)
def _convolve(a: Any, v: Any, mode: str = "full") -> Any:
    return _sliding_products(np.atleast_1d(a), np.atleast_1d(v), mode, False)


@implements(np.correlate)
def _correlate(a: Any, v: Any, mode: str = "valid") -> Any:
    a, v = asarray(a), asarray(v)
    return _sliding_products(a, _conjugated(v)[::-1], mode, len(a) < len(v))


@composite(np.linalg.multi_dot)
def _multi_dot(arrays: Any) -> Any:
    return functools.reduce(np.dot, tuple(arrays))


@implements(np.linalg.matrix_power)
def _matrix_power(a: Any, n: int) -> Any:
    a = asarray(a)
    shape = constant_shape(a)
    static_assert(a.ndim == 2 and shape[0] == shape[1], "matrix_power takes one square matrix")
    if is_constant(n) and n == 1:
        return a
    if is_constant(n) and n < 0:
        return _matrix_power(np.linalg.inv(a), -n)
    require(n >= 0, f"a negative power must be a constant, but {n} is not; invert the matrix first")
    result, base, is_first = np.eye(shape[0], dtype=a.dtype), a.copy(), True
    while n:
        if n & 1:  # The zeros of the identity would make nans of infinities.
            result[...], is_first = np.where(is_first, base, result @ base), False
        base[...] = base @ base
        n >>= 1
    return result
