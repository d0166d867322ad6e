"""The Cholesky factor of one large matrix, a panel of columns at a time. Only the lower triangle is read."""

import math
from typing import Any

import numpy as np

import bytewarp as bw
from bytewarp.kernels.algorithms.lines import Queue
from bytewarp.kernels.arrays import Array, ceil_divide

_PANEL, _THREADS = 32, 256
_SIDE, _SHARE = 16, 4
"""In an update, a block is a square of so many threads, each of which takes a square of so many elements."""
LEAST_PIVOT = 2.0**-36
"""Relative to the matrix's own diagonal. Below it, rounding may decide whether the matrix is positive definite."""


@bw.kernel(block=_THREADS, boundscheck=False, fastmath=True)
def _factor_panel(rest: Array, diagonal: Array, out: Array, is_doubtful: Array, first: int) -> None:
    """Every block factors the panel's top square for itself, and then each thread solves one row below that."""
    square, thread, n = bw.shared((_PANEL, _PANEL + 1), rest.dtype), bw.thread_idx.x, len(rest)
    width, column = min(n - first, _PANEL), thread % _PANEL
    if first == bw.global_id() == 0:
        is_doubtful[0] = False
    rows = [thread // _PANEL + start for start in bw.unroll(0, _PANEL, _THREADS // _PANEL)]
    own = [rest[first + row, first + column] if column <= row < width else rest.dtype.type(0) for row in rows]
    for step in range(width):  # A column stays in registers until its turn. What lies above the diagonal is unused.
        if column == step:
            for row, element in zip(rows, own, strict=True):
                square[row, step] = element
        bw.sync_threads()
        if column > step:
            factor = np.conj(square[column, step]) * (1 / square[step, step].real)
            own = [element - square[row, step] * factor for row, element in zip(rows, own, strict=True)]
    scales = bw.shared(_PANEL, np.float64)
    if thread < width:
        pivot = square[thread, thread].real
        scales[thread] = 1 / np.sqrt(pivot)
        if bw.block_idx.x == 0 and not LEAST_PIVOT * abs(diagonal[first + thread]) < pivot < math.inf:
            is_doubtful[0] = True
    bw.sync_threads()
    for row, element in zip(rows, own, strict=True):
        if column <= row < width:
            square[row, column] = element * scales[column] if column < row else np.sqrt(element.real)
            if bw.block_idx.x == 0:
                out[first + row, first + column] = square[row, column]
    bw.sync_threads()
    if (row := first + _PANEL + bw.global_id()) < n:
        found: list[Any] = []
        for at in bw.unroll(_PANEL):
            value = rest[row, first + at]
            for before in bw.unroll(at):
                value -= found[before] * np.conj(square[at, before])
            found.append(value * scales[at])
        for at in bw.unroll(_PANEL):
            out[row, first + at] = found[at]


@bw.kernel(block=(_SIDE, _SIDE), boundscheck=False, fastmath=True)
def _update(rest: Array, factor: Array, first: int) -> None:
    """Take a panel's product with its own adjoint from what lies to its right."""
    if bw.block_idx.x > bw.block_idx.y:
        return
    n, side = len(rest), _SIDE * _SHARE
    top, left = first + _PANEL + bw.block_idx.y * side, first + _PANEL + bw.block_idx.x * side
    x, y, half = bw.thread_idx.x, bw.thread_idx.y, _PANEL // 2
    panels, sums = bw.shared((2, side, half + 1), rest.dtype), [rest.dtype.type(0)] * _SHARE**2
    for start in range(first, first + _PANEL, half):
        bw.sync_threads()
        for line in bw.unroll(0, side, _SIDE):
            panels[0, y + line, x] = factor[min(top + y + line, n - 1), start + x]
            panels[1, y + line, x] = np.conj(factor[min(left + y + line, n - 1), start + x])
        bw.sync_threads()
        for k in range(half):
            sums = [
                sums[at] + panels[0, y + at // _SHARE * _SIDE, k] * panels[1, x + at % _SHARE * _SIDE, k]
                for at in bw.unroll(_SHARE**2)
            ]
    places = [(top + y + at // _SHARE * _SIDE, left + x + at % _SHARE * _SIDE) for at in bw.unroll(_SHARE**2)]
    olds = [rest[row, column] if column <= row < n else rest.dtype.type(0) for row, column in places]
    for (row, column), old, total in zip(places, olds, sums, strict=True):
        if column <= row < n:
            rest[row, column] = old - total


def factorise(queue: Queue, diagonal: Array, rest: Array, out: Array, is_doubtful: Array) -> None:
    """Use up `rest`, a float64 or complex128 matrix with this `diagonal`, and write the lower triangle of `out`."""
    for first in range(0, len(rest), _PANEL):
        below = max(len(rest) - first - _PANEL, 0)
        blocks, tiles = max(ceil_divide(below, _THREADS), 1), ceil_divide(below, _SIDE * _SHARE)
        _factor_panel[blocks, _THREADS, queue.stream](rest, diagonal, out, is_doubtful, first)
        if below:
            _update[(tiles, tiles), (_SIDE, _SIDE), queue.stream](rest, out, first)
