"""`np.roll`: a load whose positions wrap. Along rows a CPU cannot vectorise that, and so views a padded copy."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import numpy as np

from bytewarp.acceleration.arrays import nodes
from bytewarp.acceleration.arrays.buffers import Array
from bytewarp.acceleration.arrays.engine import Engine
from bytewarp.acceleration.arrays.nodes import BOOL, COPY, INDEX, Node, Unsupported
from bytewarp.acceleration.arrays.orders import order_like
from bytewarp.acceleration.operations.registry import HOST, do, handles, on_host

_HALO = 2
_MIN_PADDED_EXTENT = 32


class _Window(NamedTuple):
    """A roll of an array, which starts at `corner` in the copy that has the array's own elements for a border."""

    padded: Array
    corner: list[int]


@handles(np.roll)
def _roll(engine: Engine, a: Array, shift: Any, axis: Any = None) -> Any:
    if engine.leaves_to_numpy(a.size, [a]):
        return HOST
    if axis is None:
        return do(engine, np.roll, do(engine, np.ravel, a), shift, 0).reshape(a.shape)
    if any(type(value) is np.ndarray for value in (shift, axis)):
        raise Unsupported("the shifts or the axes are an array")
    amounts = [0] * a.ndim
    for amount, along in np.broadcast(shift, axis):
        amounts[along] += operator.index(amount)
    node = None if engine.mirrored else _from_padded(engine, a, amounts)
    if node is None and not engine.mirrored and amounts[int(np.argmin(np.abs(a.strides)))]:
        return on_host(engine, a)
    return engine.result(node or _wrapping(engine, a, amounts), order_like(a, "K"))


def _wrapping(engine: Engine, a: Array, amounts: list[int]) -> Node:
    moves = []
    for axis, (amount, extent, stride) in enumerate(zip(amounts, a.shape, a.strides, strict=True)):
        if amount:
            split, step = amount % extent, stride // a.itemsize
            wraps = nodes.apply(np.less, BOOL, nodes.position(a.shape, axis), split)
            moves.append(nodes.apply(np.where, INDEX, wraps, (extent - split) * step, -split * step))
    return nodes.shifted(engine.load(a), nodes.joined(np.add, moves)) if moves else engine.node(a)


def _from_padded(engine: Engine, a: Array, amounts: list[int]) -> Node | None:
    """Return a short roll as a view. The latest array's rolls share one padded copy, and so do the rolls of those."""
    halos, node = [_HALO * (extent >= _MIN_PADDED_EXTENT) for extent in a.shape], engine.node(a)
    window = node.arguments[0].value if node.function is COPY else None
    start = window.corner if type(window) is _Window else halos
    corner = list(map(operator.sub, start, amounts))
    if not all(0 <= at <= 2 * halo for at, halo in zip(corner, halos, strict=True)):
        return None
    if type(window) is not _Window:
        state = nodes.fingerprint(engine.load(a))
        known, window = engine.array_facts.get(_Window, (None, None))
        if known != state:
            if engine.report.site.named:  # A roll that is stored may be the only one, and the copy would be extra.
                return None
            engine.expose(a)
            window = _Window(np.pad(a, [(halo, halo) for halo in halos], "wrap"), halos)
            engine.array_facts[_Window] = state, window
    node = engine.load(window.padded[tuple(slice(at, at + n) for at, n in zip(corner, a.shape, strict=True))])
    node.value = _Window(window.padded, corner)
    return node
