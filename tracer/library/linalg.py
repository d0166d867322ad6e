"""`numpy.linalg` in one thread: norms at any length, and factorisations of small matrices. Mostly device Python."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.linalg import LinAlgError

from bytewarp.errors import CompileError
from bytewarp.tracer.context import Context
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.library import reduction_rules as rules
from bytewarp.tracer.library.compile_time import static_assert, unroll
from bytewarp.tracer.library.numeric import fold, fused
from bytewarp.tracer.library.reduction_rules import real_dtype, squared_magnitude
from bytewarp.tracer.library.reductions import reduce
from bytewarp.tracer.library.registry import composite, implements
from bytewarp.tracer.semantics.array_values import asarray, constant_shape, empty, keep, require
from bytewarp.tracer.semantics.broadcasting import broadcast_shapes, broadcast_to, reduce_axes
from bytewarp.tracer.values.abstract import Abstract

_MAX_UNROLLED_ORDER = 6
"""The loops over a matrix of up to this order are unrolled, so that it stays in registers."""
MAX_SWEEPS = 40
"""Jacobi's method converges quadratically, and needs fewer than 10 sweeps unless an element is not finite."""
_MIN_DETERMINANT_SHARE = 2.0**-44
"""A determinant that is a smaller share of its terms may be nothing but their rounding errors."""

_EUCLIDEAN = rules.VAR._replace(name="norm", is_centered=False, finish=lambda total, count: np.sqrt(total))


class EighResult(NamedTuple):
    eigenvalues: Any
    eigenvectors: Any


class SlogdetResult(NamedTuple):
    sign: Any
    logabsdet: Any


def _vector_norm(x: Any, order: Any, axis: Any, keepdims: bool) -> Any:
    static_assert(not isinstance(order, str), "this order is for the norm of a matrix")
    if order is None or order == 2:
        return reduce(_EUCLIDEAN, x, axis, keepdims=keepdims)
    sizes = abs(x.astype(fold(rules.inexact, x.dtype)))
    if order == math.inf:
        return sizes.max(axis, keepdims=keepdims, initial=0)
    if order == -math.inf:
        return sizes.min(axis, keepdims=keepdims)
    if order == 0:
        return (sizes != 0).sum(axis, sizes.dtype, keepdims=keepdims)
    if order == 1:
        return sizes.sum(axis, keepdims=keepdims)
    return sizes.dtype.type((sizes**order).sum(axis, keepdims=keepdims) ** (1 / order))


def _matrix_norm(x: Any, order: Any) -> Any:
    static_assert(order in (1, -1, 2, math.inf, -math.inf), "kernels have the matrix norms 'fro', 2, ±1 and ±inf")
    if order == 2:
        working, result = linalg_dtypes(x.dtype)
        x = x.astype(working)
        return fold(real_dtype, result).type(np.sqrt(_eigvalsh(np.conjugate(x.T) @ x)[-1]))
    sums = abs(x.astype(fold(rules.inexact, x.dtype))).sum(axis=0 if abs(order) == 1 else 1)
    return sums.max(initial=0) if order > 0 else sums.min()


@composite(np.linalg.norm)
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = asarray(x)
    rank = x.ndim if axis is None else len(axis) if isinstance(axis, tuple) else 1
    static_assert(rank in (1, 2) or (ord is None and axis is None), "a norm is taken along one axis or two")
    if rank != 2:
        return _vector_norm(x, ord, axis, keepdims)
    if ord is None or ord in ("fro", "f"):
        return _vector_norm(x, None, axis, keepdims)
    is_transposed = axis is not None and axis[0] % x.ndim > axis[1] % x.ndim
    axes = axis[::-1] if is_transposed else axis
    return reduce_axes(lambda matrix: _matrix_norm(matrix.T if is_transposed else matrix, ord), x, axes, keepdims)


@composite(np.linalg.vector_norm)
def _norm_of_vectors(x: Any, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    return _vector_norm(asarray(x), ord, axis, keepdims)


composite(np.linalg.matrix_norm)(lambda x, /, *, keepdims=False, ord="fro": _norm(x, ord, (-2, -1), keepdims))


@Primitive
def linalg_dtypes(context: Context, *given: Abstract) -> tuple[np.dtype[Any], np.dtype[Any]]:
    """Return the dtype to compute in, and that of the result. NumPy computes in 64 bits whatever it returns."""
    dtypes = [rules.inexact(context.dtype(dtype)) for dtype in given]
    for dtype in dtypes:
        if dtype.itemsize < 4:
            raise CompileError(f"array type {dtype} is unsupported in linalg", "convert it with .astype(np.float32)")
    result = np.result_type(*dtypes)
    return result if context.options.fastmath else np.promote_types(result, np.float64), result


def _square_shape(a: Any) -> tuple[int, ...]:
    """Return the constant shape of a square matrix, or of a stack of them."""
    static_assert(a.ndim >= 2, "this takes a matrix, but the array has fewer than two dimensions")
    shape: tuple[int, ...] = constant_shape(a)
    require(shape[-1] == shape[-2], f"this takes a square matrix, but the shape is {shape}")
    return shape


def loop_for(matrix: Any) -> Any:
    return unroll if len(matrix) <= _MAX_UNROLLED_ORDER else range


def _stack_indices(shape: tuple[int, ...]) -> Any:
    return np.ndindex(shape) if shape else ((),)


def swap_if(condition: Any, a: Any, first: Any, second: Any) -> None:
    """Swap two elements with no branch, so that the threads of a warp stay together."""
    x, y = a[first], a[second]
    a[first], a[second] = np.where(condition, y, x), np.where(condition, x, y)


def _pivot_size(value: Any) -> Any:
    return abs(value.real) + abs(value.imag) if isinstance(value, np.complexfloating) else abs(value)


def _triangulate(a: Any, b: Any = None) -> Any:
    """Do Gaussian elimination with partial pivoting, in place. Return whether the number of swaps is odd.

    Only the upper triangle of `a` is valid afterwards. Each better pivot is swapped in as it is found, because the
    row of the best one would be a run-time index.
    """
    loop, n, columns, is_odd = loop_for(a), len(a), 0 if b is None else b.shape[1], np.False_
    for k in loop(n):
        for row in loop(k + 1, n):
            is_better = _pivot_size(a[row, k]) > _pivot_size(a[k, k])
            is_odd ^= is_better
            for column in loop(k, n):
                swap_if(is_better, a, (k, column), (row, column))
            for column in loop(columns) if columns else ():
                swap_if(is_better, b, (k, column), (row, column))
        pivot = np.where(a[k, k] == 0, 1, a[k, k])  # Then the whole column is zero.
        for row in loop(k + 1, n):
            factor = a[row, k] / pivot
            for column in loop(k + 1, n):
                a[row, column] -= factor * a[k, column]
            for column in loop(columns) if columns else ():
                b[row, column] -= factor * b[k, column]
    return is_odd


def _solve_in_place(a: Any, b: Any) -> None:
    loop, n = loop_for(a), len(a)
    _triangulate(a, b)
    if not np.all(np.diagonal(a)):
        raise LinAlgError("Singular matrix")
    for row in loop(n - 1, -1, -1):
        for column in loop(b.shape[1]):
            rest = b[row, column]
            for k in loop(row + 1, n):
                rest -= a[row, k] * b[k, column]
            b[row, column] = rest / a[row, row]


def _cofactor(a: Any, row: int, column: int) -> Any:
    """Return a cofactor of a matrix of order 2 or 3."""
    if len(a) == 2:
        return a[1 - row, 1 - column] * (-1) ** (row + column)
    top, bottom, left, right = (row + 1) % 3, (row + 2) % 3, (column + 1) % 3, (column + 2) % 3
    return fused(a[top, left], a[bottom, right], -a[top, right] * a[bottom, left])


def _fused_dot(left: Any, right: Any) -> Any:
    total = left[0] * right[0]
    for k in unroll(1, len(left)):
        total = fused(left[k], right[k], total)
    return total


def _solve_by_cofactors(a: Any, b: Any) -> bool:
    """Apply Cramer's rule in place, unless the matrix may be singular or is not finite. Return whether it did.

    The elements must be float32 values in float64. Their products are then exact and cannot overflow, so each cofactor
    is rounded once, and the error is no larger than elimination's. It takes one division and no pivots.
    """
    n = len(a)
    adjugate = np.array([[_cofactor(a, row, column) for row in range(n)] for column in range(n)])
    determinant = _fused_dot(a[0], adjugate[:, 0])
    if not abs(determinant) > _MIN_DETERMINANT_SHARE * _fused_dot(abs(a[0]), abs(adjugate[:, 0])):
        return False
    scale = 1 / determinant
    for column in unroll(b.shape[1]):
        b[:, column] = [_fused_dot(row, b[:, column]) * scale for row in adjugate]
    return True


@implements(np.linalg.solve)
def _solve(a: Any, b: Any) -> Any:
    a, b = asarray(a), asarray(b)
    static_assert(b.ndim, "the right-hand side must be a vector or a matrix")
    shape, sides = _square_shape(a), b[:, None] if b.ndim == 1 else b
    *others, rows, columns = constant_shape(sides)
    require(rows == shape[-1], f"shapes {a.shape} and {b.shape} are not aligned for solve")
    stack, (working, result) = broadcast_shapes(shape[:-2], tuple(others)), linalg_dtypes(a.dtype, b.dtype)
    a, x = broadcast_to(a, (*stack, rows, rows)), keep(broadcast_to(sides, (*stack, rows, columns)).astype(working))
    has_closed_form = rows in (2, 3) and (result, working) == (np.float32, np.float64)
    for index in _stack_indices(stack):
        matrix = keep(a[index].astype(working))
        if not (has_closed_form and _solve_by_cofactors(matrix, x[index])):
            _solve_in_place(matrix, x[index])
    return (x[..., 0] if b.ndim == 1 else x).astype(result)


@implements(np.linalg.inv)
def _inv(a: Any) -> Any:
    a = asarray(a)
    return _solve(a, np.eye(_square_shape(a)[-1], dtype=linalg_dtypes(a.dtype)[1]))


def _signed_pivots(matrix: Any) -> tuple[Any, Any]:
    """Return a sign and a vector whose product is the determinant."""
    a = keep(matrix.astype(linalg_dtypes(matrix.dtype)[0]))
    sign = a.dtype.type(-1 if _triangulate(a) else 1)
    return sign, np.diagonal(a)


def _for_each_matrix(function: Any, a: Any, dtype: Any) -> Any:
    """Return the numbers that a function gives for the matrices of a stack."""
    stack = _square_shape(a)[:-2]
    results = empty(stack, dtype)
    for index in _stack_indices(stack):
        results[index] = function(a[index])
    return results[()]


def _determinant(matrix: Any) -> Any:
    sign, pivots = _signed_pivots(matrix)
    return sign * pivots.prod() if pivots.all() else 0


@implements(np.linalg.det)
def _det(a: Any) -> Any:
    a = asarray(a)
    return _for_each_matrix(_determinant, a, linalg_dtypes(a.dtype)[1])


@implements(np.linalg.slogdet)
def _slogdet(a: Any) -> SlogdetResult:
    a = asarray(a)
    static_assert(len(_square_shape(a)) == 2, "in a kernel, slogdet takes one matrix")
    (sign, pivots), result = _signed_pivots(a), linalg_dtypes(a.dtype)[1]
    logarithm = fold(real_dtype, result).type(np.log(abs(pivots)).sum())
    return SlogdetResult(result.type(sign * np.sign(pivots).prod()), logarithm)


def _cholesky_in_place(a: Any) -> None:
    loop, n = loop_for(a), len(a)
    for column in loop(n):
        square = a[column, column].real
        for k in loop(column):
            square -= squared_magnitude(a[column, k])
        if square <= 0:
            raise LinAlgError("Matrix is not positive definite")
        a[column, column] = root = np.sqrt(square)
        for row in loop(column + 1, n):
            rest = a[row, column]
            for k in loop(column):
                rest -= a[row, k] * a[column, k].conjugate()
            a[row, column], a[column, row] = rest / root, 0


@implements(np.linalg.cholesky)
def _cholesky(a: Any, /, *, upper: bool = False) -> Any:
    a = asarray(a)
    stack, (working, result) = _square_shape(a)[:-2], linalg_dtypes(a.dtype)
    factors = keep((a.mT if upper else a).astype(working))
    for index in _stack_indices(stack):
        _cholesky_in_place(factors[index])
    return (factors.mT if upper else factors).astype(result)


def _rotate(a: Any, vectors: Any, p: int, q: int) -> None:
    """Apply the Jacobi rotation that makes `a[p, q]` zero. It must not be zero yet."""
    loop, size = loop_for(a), abs(a[p, q])
    ratio = (a[q, q].real - a[p, p].real) / (2 * size)
    tangent = np.copysign(1 / (abs(ratio) + np.sqrt(ratio * ratio + 1)), ratio)
    cosine = 1 / np.sqrt(tangent * tangent + 1)
    sine = tangent * cosine * np.sign(a[p, q])
    for k in loop(len(a)):
        if k != p and k != q:
            x, y = a[k, p], a[k, q]
            a[k, p], a[k, q] = cosine * x - sine.conjugate() * y, sine * x + cosine * y
            a[p, k], a[q, k] = a[k, p].conjugate(), a[k, q].conjugate()
        x, y = vectors[k, p], vectors[k, q]
        vectors[k, p], vectors[k, q] = cosine * x - sine.conjugate() * y, sine * x + cosine * y
    a[p, p] -= tangent * size
    a[q, q] += tangent * size
    a[p, q] = a[q, p] = 0


def _diagonalise(a: Any, vectors: Any) -> None:
    """Run the cyclic Jacobi method on a Hermitian matrix, in place, and apply its rotations to `vectors` too."""
    loop, n = loop_for(a), len(a)
    tolerance = np.finfo(a.dtype).eps / 2
    for _ in range(MAX_SWEEPS):
        is_diagonal = True
        for p in loop(n):
            for q in loop(p + 1, n):
                if not abs(a[p, q]) <= tolerance * min(abs(a[p, p].real), abs(a[q, q].real)) and a[p, q] != 0:
                    _rotate(a, vectors, p, q)
                    is_diagonal = False
        if is_diagonal:
            return
    raise LinAlgError("Eigenvalues did not converge")


def _eigh_into(lower: Any, values: Any, vectors: Any) -> None:
    """Decompose the Hermitian matrix that a lower triangle stands for. Eigenvalues ascend."""
    loop, n = loop_for(lower), len(values)
    a = keep(lower.astype(vectors.dtype))
    for row in loop(n):
        vectors[row, row] = 1
        for column in loop(row):
            a[column, row] = a[row, column].conjugate()
    _diagonalise(a, vectors)
    for k in loop(n):
        values[k] = a[k, k].real
    for p in loop(n):
        for q in loop(p + 1, n):
            is_lower = values[q] < values[p]
            swap_if(is_lower, values, p, q)
            for k in loop(n):
                swap_if(is_lower, vectors, (k, p), (k, q))


@implements(np.linalg.eigh)
def _eigh(a: Any, UPLO: str = "L") -> EighResult:
    a = asarray(a)
    static_assert(UPLO in ("L", "U", "l", "u"), "UPLO must be 'L' or 'U'")
    shape, (working, result) = _square_shape(a), linalg_dtypes(a.dtype)
    lower = broadcast_to(a if UPLO in "Ll" else np.conjugate(a.astype(working).mT), shape)
    values, vectors = empty(shape[:-1], fold(real_dtype, working)), empty(shape, working)
    for index in _stack_indices(shape[:-2]):
        _eigh_into(lower[index], values[index], vectors[index])
    return EighResult(values.astype(fold(real_dtype, result)), vectors.astype(result))


@implements(np.linalg.eigvalsh)
def _eigvalsh(a: Any, UPLO: str = "L") -> Any:
    return _eigh(a, UPLO).eigenvalues
