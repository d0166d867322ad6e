"""The running results of a function along one axis of an array, as `accumulate` gives them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import bytewarp as bw
from bytewarp.acceleration.arrays.buffers import Array
from bytewarp.acceleration.arrays.engine import Engine
from bytewarp.acceleration.arrays.source import BLOCK, PASSES, Options
from bytewarp.kernels.arrays import ceil_divide

_ENOUGH_LINES, _MIN_SPLIT_LENGTH = 1 << 14, 1 << 10


def _within_pieces(function: Any, table: Any, length: int, pieces: int) -> None:
    """Each thread runs along one piece of the middle axis."""
    rest, column = divmod(bw.global_id(), table.shape[2])
    row, piece = divmod(rest, pieces)
    if row < len(table):
        line = table[row, piece * length : (piece + 1) * length, column]
        total = line[0]
        for k in range(1, len(line)):
            total = line[k] = table.dtype.type(function(total, line[k]))


def _across_pieces(function: Any, table: Any, length: int) -> None:
    """The last element of each whole piece is final. Each other one takes in that of the piece before."""
    rest, column = divmod(bw.global_id(), table.shape[2])
    row, k = divmod(rest, table.shape[1])
    if row < len(table) and k >= length and (k + 1) % length:
        before = table[row, k - k % length - 1, column]
        table[row, k, column] = table.dtype.type(function(before, table[row, k, column]))


@functools.lru_cache(maxsize=64)
def _kernel(body: Any, options: Options) -> bw.Kernel:
    settings: dict[str, Any] = {"passes": PASSES, **dict(options)}
    kernel: bw.Kernel = bw.kernel(body, **settings)
    return kernel


def scan(engine: Engine, array: Array, axis: int, function: Callable[..., Any], ordered: bool) -> None:
    """Accumulate in place in a new array. Unless `ordered`, a GPU splits a few long lines among many threads."""
    order = sorted(range(array.ndim), key=lambda each: -array.strides[each])
    dense, count = array.transpose(order), array.shape[axis]
    target = engine.target(dense.reshape(math.prod(dense.shape[: order.index(axis)]), count, -1))
    table, lines = engine.view(target), array.size // count

    def launch(body: Any, threads: int, *arguments: Any) -> None:
        shape = ceil_divide(threads, BLOCK), BLOCK
        engine.report.launch(_kernel(body, engine.options), shape, (function, *arguments))

    if ordered or not engine.on_gpu or lines >= _ENOUGH_LINES or count < _MIN_SPLIT_LENGTH:
        launch(_within_pieces, lines, table, count, 1)
    else:
        length = math.isqrt(count)
        pieces = ceil_divide(count, length)
        launch(_within_pieces, lines * pieces, table, length, pieces)
        launch(_within_pieces, lines, table[:, length - 1 :: length], pieces, 1)
        launch(_across_pieces, array.size, table, length)
    engine.wrote(target)
