"""Solves one large linear system by LU factors with partial pivoting, a panel of columns at a time.

The rows of `columns` are the matrix's columns, and then the right-hand sides. Those are eliminated with the matrix, so
the lower factor is used up at once, and only the upper one is left to solve with.
"""

import math
from typing import Any

import numpy as np

import bytewarp as bw
from bytewarp.kernels.algorithms.lines import Queue
from bytewarp.kernels.arrays import Array, ceil_divide
from bytewarp.kernels.cholesky import LEAST_PIVOT

_PANEL, _STRIPE = 16, 8
"""One block factors a panel. Each other block keeps to a stripe of columns, so it waits for no other."""
_THREADS = 2 * _PANEL * _STRIPE
"""One for each element of a stripe that a panel's row swaps can move."""
_GROUP = 8
"""The columns of a panel that a thread applies at once. With all of them, it runs out of registers."""
_ROWS = (1 << 24) - 1


def _magnitude(x: Any) -> Any:
    """As LAPACK ranks pivots."""
    return abs(x.real) + abs(x.imag)


def _less(total: Any, a: Any, b: Any) -> Any:
    """Return `total - a * b`, in fused steps alone."""
    if not isinstance(total, np.complexfloating):
        return total - a * b
    real, imag = total.real - a.real * b.real + a.imag * b.imag, total.imag - a.real * b.imag - a.imag * b.real
    return np.complex128(complex(real, imag))


def _bid(x: Any, row: int) -> Any:
    """Return a number that is greatest for the best pivot: the leading bits of its magnitude, and then its row."""
    return np.float64(_magnitude(x)).view(np.int64) & ~_ROWS | _ROWS - row


@bw.kernel(block=_THREADS, boundscheck=False, fastmath=True)
def _factor_panel(columns: Array, pivots: Array, is_doubtful: Array, first: int) -> None:
    n, thread = columns.shape[1], bw.thread_idx.x
    width, top = min(n - first, _PANEL), bw.shared(_PANEL, columns.dtype)
    panel = columns[first : first + width]
    if first == thread == 0:
        is_doubtful[0] = False
    best = np.int64(0)
    for row in range(first + thread, n, _THREADS):
        best = max(best, _bid(panel[0, row], row))
    for step in range(width):
        # A nan may keep its sign, and so bid less than 0. If all do, any row will serve.
        at, chosen = first + step, min(int(_ROWS - (bw.block.reduce(best, max) & _ROWS)), n - 1)
        if thread < width:
            top[thread], panel[thread, chosen] = panel[thread, chosen], panel[thread, at]
            panel[thread, at], pivots[step] = top[thread], chosen
        bw.sync_threads()
        inverse, best, following = 1 / top[step], np.int64(0), min(step + 1, width - 1)
        for row in range(at + 1 + thread, n, _THREADS):
            # With no branch in between, the columns' long chains of operations overlap.
            olds = [panel[min(k, width - 1), row] for k in bw.unroll(_PANEL)]
            factor, next_old = panel[step, row] * inverse, panel[following, row]
            news = [_less(old, factor, top[k]) for k, old in enumerate(olds)]
            panel[step, row], best = factor, max(best, _bid(_less(next_old, factor, top[following]), row))
            for k in bw.unroll(_PANEL):
                if step < k < width:
                    panel[k, row] = news[k]
    bw.sync_threads()
    if (k := thread // (_THREADS // _PANEL)) < width:
        pivot, is_sure = _magnitude(panel[k, first + k]), True
        for row in range(thread % (_THREADS // _PANEL), first + k + 1, _THREADS // _PANEL):
            is_sure &= LEAST_PIVOT * _magnitude(panel[k, row]) < pivot
        if not (is_sure and pivot < math.inf):
            is_doubtful[0] = True


def _eliminate(columns: Array, stripe: Array, first: int, upwards: bool) -> None:
    """Solve a stripe's rows beside a panel with that panel's triangle, and take their share from the rows beyond."""
    n, thread, zero = columns.shape[1], bw.thread_idx.x, columns.dtype.type(0)
    width, (k, j) = min(n - first, _PANEL), divmod(thread, _PANEL)
    square, solved = bw.shared((_PANEL, _PANEL), columns.dtype), bw.shared((_STRIPE, _PANEL + 1), columns.dtype)
    bw.sync_threads()
    element = columns[first + k, first + j] if max(k, j) < width else zero
    square[k, j] = 1 / element if k == j < width else element
    is_own = k < len(stripe) and j < width
    value = stripe[k, first + j] if is_own else zero
    bw.sync_threads()
    for at in bw.unroll(_PANEL - 1, -1, -1) if upwards else bw.unroll(_PANEL):  # Half a warp has each column.
        known = bw.warp.shuffle(value * square[at, at] if upwards else value, thread & _PANEL | at)
        is_later = j < at if upwards else j > at
        value = _less(value, square[at, j], known) if is_later else known if j == at else value
    if k < _STRIPE:
        solved[k, j] = value
    if is_own:
        stripe[k, first + j] = value
    bw.sync_threads()
    for row in range(thread, first, _THREADS) if upwards else range(first + width + thread, n, _THREADS):
        totals = [stripe[c, row] if c < len(stripe) else zero for c in bw.unroll(_STRIPE)]
        for group in range(0, width, _GROUP):
            factors = [columns[first + min(group + at, width - 1), row] for at in bw.unroll(_GROUP)]
            for at, factor in enumerate(factors):
                totals = [_less(total, factor, solved[c, group + at]) for c, total in enumerate(totals)]
        for c in bw.unroll(_STRIPE):
            if c < len(stripe):
                stripe[c, row] = totals[c]


@bw.kernel(block=_THREADS, boundscheck=False, fastmath=True)
def _update(columns: Array, pivots: Array, first: int) -> None:
    """Swap the rows of what lies to a panel's right, and eliminate it."""
    width = min(columns.shape[1] - first, _PANEL)
    stripe = columns[first + width + bw.block_idx.x * _STRIPE :][:_STRIPE]
    column, slot = divmod(bw.thread_idx.x, 2 * _PANEL)
    step = min(slot // 2, width - 1)
    source = target = int(pivots[step]) if slot % 2 else first + step
    for step in range(width - 1, -1, -1):
        chosen = int(pivots[step])
        source = chosen if source == first + step else first + step if source == chosen else source
    moved = stripe[min(column, len(stripe) - 1), source]
    bw.sync_threads()
    if column < len(stripe):
        stripe[column, target] = moved
    _eliminate(columns, stripe, first, False)


@bw.kernel(block=_THREADS, boundscheck=False, fastmath=True)
def _substitute(columns: Array, is_doubtful: Array) -> None:
    n = columns.shape[1]
    stripe = columns[n + bw.block_idx.x * _STRIPE :][:_STRIPE]
    for first in range((n - 1) // _PANEL * _PANEL, -1, -_PANEL):
        _eliminate(columns, stripe, first, True)
    bw.sync_threads()
    for column in range(len(stripe)):
        for row in range(bw.thread_idx.x, n, _THREADS):
            if not np.isfinite(stripe[column, row]):
                is_doubtful[0] = True


def solve(queue: Queue, columns: Array, is_doubtful: Array) -> None:
    """Use up the matrix in `columns`, of float64 or complex128, and replace the right-hand sides by the solutions."""
    total, n = columns.shape
    pivots = bw.empty(_PANEL, np.int32, stream=queue.stream)
    for first in range(0, n, _PANEL):
        _factor_panel[1, _THREADS, queue.stream](columns, pivots, is_doubtful, first)
        _update[ceil_divide(total - min(first + _PANEL, n), _STRIPE), _THREADS, queue.stream](columns, pivots, first)
    _substitute[ceil_divide(total - n, _STRIPE), _THREADS, queue.stream](columns, is_doubtful)
