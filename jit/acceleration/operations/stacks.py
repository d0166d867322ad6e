"""`numpy.linalg` on stacks of small matrices, with a thread for each matrix; and on one large matrix."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

import bytewarp as bw
from bytewarp.acceleration.arrays import nodes
from bytewarp.acceleration.arrays.buffers import Array, Shape
from bytewarp.acceleration.arrays.engine import Engine
from bytewarp.acceleration.arrays.nodes import Unsupported
from bytewarp.acceleration.arrays.orders import joint_layout
from bytewarp.acceleration.operations.filters import refuse_non_finite
from bytewarp.acceleration.operations.launching import launch, run_algorithm
from bytewarp.acceleration.operations.registry import HOST, array_operand, do, handles
from bytewarp.core.replay import abort_recording
from bytewarp.errors import KernelError
from bytewarp.kernels import cholesky, lu

_MAX_ORDER = 6
_MIN_FACTORISED = 16
"""The size, over `smallest`, from which one matrix on the host is worth sending."""
_SOLVED_PER_ELEMENT = 1000
"""The products in a solve, over `smallest`, from which a system on the host is worth sending."""
_WEIGHT = 200
"""What LAPACK spends on each element of a small matrix."""
_EighResult: Any = type(np.linalg.eigh(np.empty((0, 0))))


@bw.kernel
def _apply(a: Any, out: Any, function: Any, n: bw.Const[int]) -> None:
    i = bw.global_id()
    if i < len(a):
        out[i] = function(a[i].reshape(n, n))


@bw.kernel
def _solve_each(a: Any, b: Any, out: Any, n: bw.Const[int]) -> None:
    i, column = divmod(bw.global_id(), out.shape[2])
    if i < len(a):
        out[i, :, column] = np.linalg.solve(a[i].reshape(n, n), b[i, :, column].reshape(n))


@bw.kernel
def _eigh_each(a: Any, values: Any, vectors: Any, n: bw.Const[int]) -> None:
    i = bw.global_id()
    if i < len(a):
        values[i], vectors[i] = np.linalg.eigh(a[i].reshape(n, n))


def _order(engine: Engine, a: Array, *others: Array) -> int:
    """Return the order of a stack's matrices, or 0 if the stack is NumPy's and has been made ready for it."""
    if engine.leaves_to_numpy(a.size, [a, *others]):
        return 0
    if a.ndim < 3 or not a.shape[-1] == a.shape[-2] <= _MAX_ORDER:
        raise Unsupported(f"kernels take only stacks of square matrices, of up to {_MAX_ORDER} rows")
    if any(array.dtype not in (np.float32, np.float64) for array in (a, *others)):
        raise Unsupported("kernels take stacks of float32 and float64")
    if joint_layout(*[(array.shape[:-2], array.strides[:-2]) for array in (a, *others)])[1] is not None:
        raise Unsupported("the stack's axes are not in C's order")
    refuse_non_finite(engine, a)
    return int(a.shape[-1])


def _for_each(
    engine: Engine, kernel: bw.Kernel, stack: Shape, inputs: list[Array], shapes: list[Shape], *settings: Any,
    columns: int = 1,
) -> list[Array]:  # fmt: skip
    """Run a kernel over some stacks, and return new stacks of these shapes. A failure leaves the error to NumPy."""
    count, dtype = math.prod(stack), np.result_type(*inputs)
    results = [engine.new((*stack, *shape), dtype).root for shape in shapes]
    whole = [np.broadcast_to(do(engine, np.asarray, each, dtype), (*stack, *each.shape[-2:])) for each in inputs]
    flat = [do(engine, np.reshape, each, (count, *each.shape[len(stack) :])) for each in (*whole, *results)]
    abort_recording("it waits to learn whether a matrix is singular")
    try:
        launch(engine, kernel, count * columns, flat[: len(inputs)], flat[len(inputs) :], *settings)
        engine.report.weigh(whole[0].size, dtype.itemsize, _WEIGHT)
        engine.report.effect()
        engine.device.synchronize()
    except KernelError:
        raise Unsupported("a matrix is singular, or not positive definite") from None
    return results


def _function(function: Any, rank: int, engine: Engine, a: Any) -> Any:
    a = array_operand(a)
    if not (n := _order(engine, a)):
        return HOST
    return _for_each(engine, _apply, a.shape[:-2], [a], [(n,) * rank], function, n)[0]


for _each, _rank in ((np.linalg.det, 0), (np.linalg.eigvalsh, 1)):
    handles(_each)(functools.partial(_function, _each, _rank))


def _is_one_matrix(engine: Engine, a: Array) -> bool:
    return engine.on_gpu and a.ndim == 2 and len(a) == a.shape[1] and a.dtype.char in "fdFD"


def _factor(engine: Engine, work: Any, inputs: list[Array], outputs: list[Array], weight: float, doubt: str) -> None:
    """Run a factorisation, whose last argument says whether rounding may have decided if there is one."""
    is_doubtful = engine.new((1,), nodes.BOOL).root
    run_algorithm(engine, work, inputs, [*outputs, is_doubtful])
    engine.report.weigh(outputs[0].size, outputs[0].itemsize, weight)
    if engine.is_set(is_doubtful):
        raise Unsupported(doubt)


@handles(np.linalg.cholesky)
def _cholesky(engine: Engine, a: Any) -> Any:
    a = array_operand(a)
    least = engine.smallest * (1 if engine.is_away(a) else _MIN_FACTORISED)
    if not _is_one_matrix(engine, a) or a.size < least:
        return _function(np.linalg.cholesky, 2, engine, a)
    wide = np.promote_types(a.dtype, np.float64)  # As in NumPy.
    rest, diagonal = (engine.result(nodes.cast(engine.load(it), wide)) for it in (a, a.diagonal()))
    out = engine.result(nodes.filled(nodes.scalar(wide.type(0)), a.shape))
    _factor(engine, cholesky.factorise, [diagonal], [rest, out], _WEIGHT, "the matrix may not be positive definite")
    return do(engine, np.asarray, out, a.dtype)


def _is_large_system(engine: Engine, a: Array, sides: int) -> bool:
    if not _is_one_matrix(engine, a) or len(a) <= _MAX_ORDER or not sides:
        return False
    products = a.size * (len(a) / 3 + sides) * (4 if a.dtype.kind == "c" else 1)
    return products >= _SOLVED_PER_ELEMENT * engine.smallest or (engine.is_away(a) and a.size >= engine.smallest)


def _solve_large(engine: Engine, a: Array, b: Array) -> Array:
    n, dtype = len(a), np.result_type(a, b if b.dtype.kind in "fc" else float)
    columns = engine.new((n + b.shape[1], n), np.promote_types(dtype, np.float64)).root  # As wide as in NumPy.
    for part, given in ((columns[:n], a), (columns[n:], b)):
        engine.assign(part, nodes.cast(engine.load(given.T), columns.dtype))
    _factor(engine, lu.solve, [], [columns], _WEIGHT, "the matrix may be singular, or the solution not finite")
    return engine.result(nodes.cast(engine.load(columns[n:].T), dtype))


@handles(np.linalg.inv)
def _inverse(engine: Engine, a: Any) -> Any:
    a = array_operand(a)
    if a.ndim and _is_large_system(engine, a, len(a)):
        return _solve_large(engine, a, do(engine, np.eye, len(a), dtype=a.dtype))
    return _function(np.linalg.inv, 2, engine, a)


@handles(np.linalg.eigh)
def _eigh(engine: Engine, a: Any) -> Any:
    a = array_operand(a)
    if not (n := _order(engine, a)):
        return HOST
    return _EighResult(*_for_each(engine, _eigh_each, a.shape[:-2], [a], [(n,), (n, n)], n))


@handles(np.linalg.solve)
def _solve(engine: Engine, a: Any, b: Any) -> Any:
    a, b = array_operand(a), array_operand(b)
    if b.ndim in (1, 2) and b.shape[:1] == a.shape[:1] and b.dtype != np.float16:
        if _is_large_system(engine, a, math.prod(b.shape[1:])):
            return _solve_large(engine, a, b) if b.ndim == 2 else _solve_large(engine, a, b[:, None])[:, 0]
    if not (n := _order(engine, a, b)):
        return HOST
    right = b[:, None] if b.ndim == 1 else b
    if right.shape[-2] != n or not right.size:
        raise Unsupported("the shapes do not match")
    stack, columns = np.broadcast_shapes(a.shape[:-2], right.shape[:-2]), right.shape[-1]
    (result,) = _for_each(engine, _solve_each, stack, [a, right], [(n, columns)], n, columns=columns)
    return result[..., 0] if b.ndim == 1 else result
