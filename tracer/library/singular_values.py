"""The singular value decomposition of a small real matrix in one thread, and what rests on it. All device Python."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.linalg import LinAlgError

from bytewarp.tracer.library.compile_time import static_assert
from bytewarp.tracer.library.linalg import MAX_SWEEPS, linalg_dtypes, loop_for, swap_if
from bytewarp.tracer.library.registry import implements
from bytewarp.tracer.semantics.array_values import asarray, constant_shape, empty, keep, require
from bytewarp.tracer.semantics.broadcasting import broadcast_to


class SVDResult(NamedTuple):
    U: Any
    S: Any
    Vh: Any


def _rotate_rows(a: Any, p: int, q: int, cosine: Any, sine: Any) -> None:
    for k in loop_for(a.T)(a.shape[1]):
        x, y = a[p, k], a[q, k]
        a[p, k], a[q, k] = cosine * x - sine * y, sine * x + cosine * y


def _orthogonalise(rows: Any, turns: Any, negligible: Any) -> None:
    """Run the one-sided Jacobi method in place, and apply its rotations to `turns` too."""
    loop, count = loop_for(rows), len(rows)
    tolerance = np.finfo(rows.dtype).eps * rows.shape[1]
    for _ in range(MAX_SWEEPS):
        is_done = True
        for p in loop(count):
            for q in loop(p + 1, count):
                first, second, overlap = rows[p] @ rows[p], rows[q] @ rows[q], rows[p] @ rows[q]
                if min(first, second) > negligible and abs(overlap) > tolerance * np.sqrt(first * second):
                    ratio = (second - first) / (2 * overlap)
                    tangent = np.copysign(1 / (abs(ratio) + np.hypot(ratio, 1)), ratio)
                    cosine = 1 / np.sqrt(tangent * tangent + 1)
                    _rotate_rows(rows, p, q, cosine, tangent * cosine)
                    _rotate_rows(turns, p, q, cosine, tangent * cosine)
                    is_done = False
        if is_done:
            return
    raise LinAlgError("SVD did not converge")


def _complete(basis: Any, row: int) -> None:
    """Make a row of zeros a unit vector that is orthogonal to the others, from the axis that they cover least."""
    axis = (basis * basis).sum(0).argmin()
    vector = keep((np.arange(basis.shape[1]) == axis) - basis[:, axis] @ basis)
    basis[row] = vector / np.sqrt(vector @ vector)


def _decompose_wide(a: Any, is_full: bool) -> tuple[Any, Any, Any]:
    """Return U, S and Vh of a matrix with no more rows than columns."""
    (count, length), peak = a.shape, abs(a).max()
    if not np.isfinite(peak):
        raise LinAlgError("SVD did not converge")
    scale = np.where(peak > 0, peak, 1)  # So that no square overflows.
    basis, turns = empty((length if is_full else count, length), a.dtype), keep(np.eye(count, dtype=a.dtype))
    rows, loop, negligible = basis[:count], loop_for(basis), np.finfo(a.dtype).eps ** 2
    rows[...] = a / scale
    _orthogonalise(rows, turns, negligible)
    squares = keep((rows * rows).sum(1))
    for p in loop(count):
        for q in loop(p + 1, count):
            is_larger = squares[q] > squares[p]
            swap_if(is_larger, squares, p, q)
            for matrix in (rows, turns):
                for k in loop_for(matrix.T)(matrix.shape[1]):
                    swap_if(is_larger, matrix, (p, k), (q, k))
    for row in loop(count):
        rows[row] *= np.where(squares[row] > negligible, 1 / np.sqrt(squares[row]), 0)
    for row in loop(len(basis)):
        if row >= count or not squares[row] > negligible:
            _complete(basis, row)
    return turns.T, np.sqrt(squares) * scale, basis


def _decompose(a: Any, is_full: bool = False) -> tuple[Any, Any, Any]:
    """Return U, S and Vh, in the dtype that they are computed in."""
    static_assert(a.ndim == 2 and a.dtype.kind != "c", "in a kernel, this takes one real matrix")
    shape = constant_shape(a)
    require(min(shape) > 0, f"cannot decompose a matrix of shape {shape}")
    a = broadcast_to(a, shape).astype(linalg_dtypes(a.dtype)[0])
    if shape[0] <= shape[1]:
        return _decompose_wide(a, is_full)
    right, values, left = _decompose_wide(a.T, is_full)
    return left.T, values, right.T


@implements(np.linalg.svd)
def _svd(a: Any, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    a = asarray(a)
    u, s, vh = [part.astype(linalg_dtypes(a.dtype)[1]) for part in _decompose(a, full_matrices and compute_uv)]
    return SVDResult(u, s, vh) if compute_uv else s


implements(np.linalg.svdvals)(lambda x, /: _svd(x, compute_uv=False))


def _pseudoinverse(a: Any, cutoff: Any) -> tuple[Any, Any, Any]:
    """Return the pseudoinverse, the singular values, and which of them count."""
    u, s, vh = _decompose(a)
    counts = s > cutoff * s[0]
    return (vh.T * np.where(counts, 1 / s, 0)) @ u.T, s, counts


@implements(np.linalg.pinv)
def _pinv(a: Any, rcond: Any = None) -> Any:
    a = asarray(a)
    return _pseudoinverse(a, 1e-15 if rcond is None else rcond)[0].astype(linalg_dtypes(a.dtype)[1])


@implements(np.linalg.lstsq)
def _lstsq(a: Any, b: Any, rcond: Any = None) -> tuple[Any, Any, Any, Any]:
    a, b = asarray(a), asarray(b)
    static_assert(b.ndim in (1, 2) and b.dtype.kind != "c", "the right-hand side must be a real vector or matrix")
    (working, result), epsilon = linalg_dtypes(a.dtype, b.dtype), np.finfo(np.float64).eps
    cutoff = epsilon * max(a.shape) if rcond is None else rcond if 0 < rcond < 1 else epsilon / 2
    inverse, s, counts = _pseudoinverse(a, cutoff)
    x, rank = keep(inverse @ b.astype(working)), np.int32(counts.sum())
    residuals = np.atleast_1d(((b - a @ x) ** 2).sum(0)).astype(result)
    is_overdetermined = rank == a.shape[1] < a.shape[0]
    return x.astype(result), residuals[: len(residuals) * int(is_overdetermined)], rank, s.astype(result)
