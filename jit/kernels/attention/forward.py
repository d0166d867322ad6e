"""The forward kernel: a block owns a tile of queries, and keeps a running softmax over the keys."""

from typing import Any

import numpy as np

import bytewarp as bw
from bytewarp import tiles
from bytewarp.kernels.arrays import Array
from bytewarp.kernels.attention.schedule import Run, Schedule, key_head
from bytewarp.kernels.attention.scores import Head, Rules, Tile, positions

_LOWEST = np.finfo(np.float32).min
"""The first peak. It is finite, so that a row with nothing but -inf gets weights of 0, and not nan."""
_LANES_OF_A_ROW = 4
"""The tensor cores deal a row out to so many lanes, in pairs. A sum for each needs no shuffles until the end."""
_COARSE, _STEEP = np.float32(2.0**27), np.float32(2.0**100)


def _line(peak: Any, exponent: Any) -> tuple[Any, Any, Any]:
    """Return the slope and offset that take a row's logits to powers of two in one step, and the peak's power.

    That power is the offset's rounding error, and from `_COARSE` on could overflow a weight. But there the next float
    below the peak has next to no weight, so any steep power of two will do as the slope, and its product is exact.
    """
    slope = np.where(abs(peak * exponent) < _COARSE, exponent, np.where(abs(peak) < _COARSE, _STEEP, np.float32(1)))
    offset = -(peak * slope)
    return slope, offset, bw.fast.fma(peak, slope, offset)


def _weight(logit: Any, slope: Any, offset: Any) -> Any:
    return bw.fast.exp2(bw.fast.fma(logit, slope, offset))


class _Softmax:
    """For each query: the greatest logit so far, log2 of its weight, and the sum of the weights in some parts."""

    def __init__(self, head: Head, top: int, rows: int, parts: int) -> None:
        self.head, self.queries = head, positions(top, rows)[:, None]
        self.peak = tiles.full((rows, 1), _LOWEST)
        self.power, self.sum = tiles.zeros((rows, 1), np.float32), tiles.zeros((rows, parts), np.float32)

    def advance(self, products: Tile, run: Run, step: int) -> tuple[Tile, Tile]:
        """Return a tile's weights, and the factor by which the earlier ones shrink."""
        head, columns = self.head, products.shape[1]
        keys = positions((run.start + step) * columns, columns)
        logits = head.logits(products, self.queries, keys)
        if run.needs_mask(step):
            logits = head.masked(logits, self.queries, keys)
        peak = np.fmax(self.peak, np.nanmax(logits, axis=1, keepdims=True))
        slope, offset, power = tiles.map(_line, peak, head.rules.exponent)
        weights = tiles.map(_weight, logits, slope, offset)
        shrink = tiles.map(_weight, self.peak - peak, head.rules.exponent, power - self.power)
        rows, parts = self.sum.shape
        sums = weights.sum(axis=1, keepdims=True) if parts == 1 else weights.reshape(rows, -1, parts, 2).sum((1, 3))
        self.peak, self.power, self.sum = peak, power, self.sum * shrink + sums
        return weights, shrink


def _in_turn(softmax: _Softmax, total: Tile, query: Tile, keys: Any, values: Any, run: Run) -> Tile:
    for step, (key, value) in enumerate(zip(keys, values, strict=False)):
        weights, shrink = softmax.advance(query @ key.T, run, step)
        total = total * shrink + weights.astype(query.dtype) @ value
    return total


def _overlapped(softmax: _Softmax, total: Tile, query: Tile, keys: Any, values: Any, run: Run) -> Tile:
    """Do as `_in_turn` does, with the values one step behind. Unlike `next`, a loop needs no check that can fail."""
    for first in keys:
        weights, shrink = softmax.advance(query @ first.T, run, 0)
        total, earlier = total * shrink, weights.astype(query.dtype)
        for step, (key, value) in enumerate(zip(keys, values, strict=False), 1):
            products = query @ key.T
            total += earlier @ value
            weights, shrink = softmax.advance(products, run, step)
            total, earlier = total * shrink, weights.astype(query.dtype)
        for last in values:
            return total + earlier @ last
        break
    return total


def attend(
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    statistics: Array,
    rules: Rules,
    schedule: Schedule,
    depths: bw.Const[tuple[int, int]],
) -> None:
    """Write the result. The statistics of a query are its greatest logit, and log2 of the sum of its weights."""
    batch, index, top = schedule.own_rows(q)
    head, shared = Head(rules, batch, index, q.shape[2], k.shape[2], schedule.is_ragged), key_head(q, k, index)
    query = schedule.load(q[batch, index, top:], depths[0])
    parts = _LANES_OF_A_ROW if schedule.tiling.overlaps else 1
    softmax, total = _Softmax(head, top, len(query), parts), tiles.zeros((len(query), depths[1]), np.float32)
    for run in schedule.runs(head, top):
        keys = schedule.stream(k[batch, shared], run, depths[0])
        values = schedule.stream(v[batch, shared], run, depths[1])
        total = (_overlapped if schedule.tiling.overlaps else _in_turn)(softmax, total, query, keys, values, run)
    weight = softmax.sum.sum(axis=1, keepdims=True)
    divisor = np.where(weight == 0, 1, weight)
    heaviest = tiles.map(bw.fast.exp2, softmax.power)
    rounding = heaviest.astype(query.dtype) - heaviest  # With this, a query that picks one key gets just its value.
    tiles.store(out[batch, index, top:], total * tiles.map(bw.fast.reciprocal, divisor + rounding))
    for at, line in enumerate((softmax.peak, tiles.map(bw.fast.log2, divisor) - softmax.power)):
        tiles.store(statistics[batch, index, at, top:], np.where(softmax.queries < head.queries, line, 0).ravel())
