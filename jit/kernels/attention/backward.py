"""The backward kernels. One owns queries and one owns keys, so that neither needs atomics and both are repeatable."""

from typing import Any

import numpy as np

import bytewarp as bw
from bytewarp import tiles
from bytewarp.kernels.arrays import Array
from bytewarp.kernels.attention.schedule import Schedule, group_size, key_head
from bytewarp.kernels.attention.scores import Head, Rules, Tile, positions


@bw.fastmath
def _probability(difference: Any, log_weight: Any, exponent: Any) -> Any:
    return bw.fast.exp2(difference * exponent - log_weight)


def _sloped(probability: Any, slope: Any) -> Any:
    """What is masked may have no slope. The second test lets all this fold away for a score that only adds."""
    return probability * np.where((probability == 0) & (slope != 1), 0, slope)


def _probabilities(
    head: Head, products: Tile, query: Tile, key: Tile, needs_mask: bool, peak: Tile, log_weight: Tile
) -> tuple[Tile, Tile]:
    """Return a tile of the softmax, and the same times the slopes of `score`."""
    logits, slopes = head.logits_and_slopes(products, query, key)
    if needs_mask:
        logits = head.masked(logits, query, key)
    found = tiles.map(_probability, logits - peak, log_weight, head.rules.exponent)
    return found, found if slopes is None else tiles.map(_sloped, found, slopes)


def query_gradients(
    grad: Array,
    q: Array,
    k: Array,
    v: Array,
    result: Array,
    statistics: Array,
    means: Array,
    grad_q: Array,
    rules: Rules,
    schedule: Schedule,
    depths: bw.Const[tuple[int, int]],
) -> None:
    """Also write `means`: for each query, the gradients of its probabilities, weighted by those."""
    rows, columns = schedule.tiling[:2]
    batch, index, top = schedule.own_rows(q)
    head, shared = Head(rules, batch, index, q.shape[2], k.shape[2], schedule.is_ragged), key_head(q, k, index)
    query, own = schedule.load(q[batch, index, top:], depths[0]), positions(top, rows)[:, None]
    pull, total = schedule.load(grad[batch, index, top:], depths[1]), tiles.zeros((rows, depths[0]), np.float32)
    peak, log_weight = [tiles.load(statistics[batch, index, at, top:], rows)[:, None] for at in bw.unroll(2)]
    pair = [tiles.load(it[batch, index, top:], (rows, depths[1])) for it in (grad, result)]
    mean = (pair[0].astype(np.float32) * pair[1].astype(np.float32)).sum(axis=1, keepdims=True)
    tiles.store(means[batch, index, top:], mean.ravel())
    for run in schedule.runs(head, top):
        keys = schedule.stream(k[batch, shared], run, depths[0])
        values = schedule.stream(v[batch, shared], run, depths[1])
        for step, (key, value) in enumerate(zip(keys, values, strict=False)):
            other = positions((run.start + step) * columns, columns)
            products, gradients = query @ key.T, pull @ value.T
            _, sloped = _probabilities(head, products, own, other, run.needs_mask(step), peak, log_weight)
            total += (sloped * (gradients - mean)).astype(key.dtype) @ key
    tiles.store(grad_q[batch, index, top:], total * rules.scale)


def key_gradients(
    grad: Array,
    q: Array,
    k: Array,
    v: Array,
    statistics: Array,
    means: Array,
    grad_k: Array | None,
    grad_v: Array | None,
    rules: Rules,
    schedule: Schedule,
    depths: bw.Const[tuple[int, int]],
) -> None:
    """Write the gradients that are not None. The scores are transposed, so that they go on in registers."""
    rows, columns = schedule.tiling[:2]
    (batch, shared, top), group = schedule.own_rows(k), int(group_size(q, k))
    key, own = schedule.load(k[batch, shared, top:], depths[0]), positions(top, rows)[:, None]
    if grad_k is not None:
        value = schedule.load(v[batch, shared, top:], depths[1])
        key_total = tiles.zeros((rows, depths[0]), np.float32)
    if grad_v is not None:
        value_total = tiles.zeros((rows, depths[1]), np.float32)
    for index in range(shared * group, (shared + 1) * group):
        head = Head(rules, batch, index, q.shape[2], k.shape[2], schedule.is_ragged)
        for run in schedule.runs(head, top):
            queries = schedule.stream(q[batch, index], run, depths[0])
            pulls = schedule.stream(grad[batch, index], run, depths[1])
            lines = statistics[batch, index, 0], statistics[batch, index, 1], means[batch, index]
            per_query = [schedule.stream(line, run) for line in lines[: 2 if grad_k is None else 3]]
            for step, (query, pull, peak, log_weight, *mean) in enumerate(
                zip(queries, pulls, *per_query, strict=False)
            ):
                other, products = positions((run.start + step) * columns, columns), key @ query.T
                if grad_k is not None:
                    gradients = value @ pull.T
                probabilities, sloped = _probabilities(
                    head, products, other, own, run.needs_mask(step), peak, log_weight
                )
                if grad_v is not None:
                    value_total += probabilities.astype(pull.dtype) @ pull
                if grad_k is not None:
                    key_total += (sloped * (gradients - mean[0])).astype(query.dtype) @ query
    if grad_k is not None:
        tiles.store(grad_k[batch, shared, top:], key_total * rules.scale)
    if grad_v is not None:
        tiles.store(grad_v[batch, shared, top:], value_total)
