"""Linear interpolation by `scipy.ndimage.map_coordinates`, as one expression."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from bytewarp.acceleration.arrays import nodes
from bytewarp.acceleration.arrays.engine import Engine
from bytewarp.acceleration.arrays.nodes import BOOL, FLOAT, INDEX, Node, Unsupported
from bytewarp.acceleration.operations.elementwise import anywhere
from bytewarp.acceleration.operations.filters import into_output, output_dtype, refuse_non_finite
from bytewarp.acceleration.operations.registry import HOST, array_operand, handles_scipy

_MAX_AXES = 3
_MAX_COORDINATE = 2.0**31
_INDICES = {
    **dict.fromkeys(("nearest", "constant", "grid-constant", "wrap"), lambda i, n: min(max(i, 0), n - 1)),
    **dict.fromkeys(("reflect", "grid-mirror"), lambda i, n: min(i % (2 * n), (-1 - i) % (2 * n))),
    "mirror": lambda i, n: min(i % max(2 * n - 2, 1), -i % max(2 * n - 2, 1)),
    "grid-wrap": np.remainder,
}
"""The index that stands for any index `i` on an axis of extent `n`."""


def _wrapped(x: Any, extent: Any) -> Any:
    """The first and the last element lie at the same place."""
    period = max(extent - 1, 1)
    return x - period * np.where(x < 0, np.ceil(x / period) - 1, np.where(x > extent - 1, np.floor(x / period), 0.0))


def _is_outside(x: Any, extent: Any) -> Any:
    return (x < 0) | (x > extent - 1)


def _is_wild(x: Any) -> Any:
    return not abs(x) < _MAX_COORDINATE


def _neighbours(x: Node, extent: Node, stride: Node, mode: str) -> list[tuple[Node, Node, Node]]:
    """Return the offset and weight of the elements on both sides of a coordinate, and whether `cval` replaces each."""
    x = nodes.apply(_wrapped, FLOAT, x, extent) if mode == "wrap" else x
    floor = nodes.apply(np.floor, FLOAT, x)
    below, part = nodes.apply(np.int64, INDEX, floor), nodes.apply(np.subtract, FLOAT, x, floor)
    sides = (below, nodes.apply(np.subtract, FLOAT, 1.0, part)), (nodes.apply(np.add, INDEX, below, 1), part)
    return [
        (
            nodes.apply(np.multiply, INDEX, nodes.apply(_INDICES[mode], INDEX, index, extent), stride),
            weight,
            nodes.apply(_is_outside, BOOL, x if mode == "constant" else index, extent),
        )
        for index, weight in sides
    ]


@handles_scipy("ndimage.map_coordinates")
def _map_coordinates(
    engine: Engine, input: Any, coordinates: Any, output: Any = None, order: int = 3, mode: str = "constant",
    cval: float = 0.0, prefilter: bool = True,
) -> Any:  # fmt: skip
    array = array_operand(input)
    lines = [array_operand(line) for line in (coordinates if type(coordinates) in (list, tuple) else coordinates[:])]
    if any(not line.ndim or line.shape != lines[0].shape or line.dtype.kind not in "iuf" for line in lines):
        raise Unsupported("the coordinates are not arrays of one shape")
    target = output if type(output) is np.ndarray else None
    if engine.leaves_to_numpy(lines[0].size, [*lines, *[array] * engine.is_away(array)], target):
        engine.expose(array)
        return HOST
    dtype = output_dtype(array, output)
    if order != 1 or not array.size or not len(lines) == array.ndim <= _MAX_AXES:
        raise Unsupported(f"kernels interpolate with order=1, in up to {_MAX_AXES} dimensions")
    if mode == "grid-constant" and not np.isfinite(cval):
        raise Unsupported("`cval` is not finite")
    refuse_non_finite(engine, array)
    places = [nodes.cast(engine.load(line), FLOAT) for line in lines]
    if anywhere(engine, nodes.joined(np.logical_or, [nodes.apply(_is_wild, BOOL, x) for x in places])):
        raise Unsupported("a coordinate is huge, or not a number")
    axes = [
        _neighbours(x, nodes.scalar(np.int64(extent)), nodes.scalar(np.int64(stride // array.itemsize)), mode)
        for x, extent, stride in zip(places, array.shape, array.strides, strict=True)
    ]
    border, terms = nodes.scalar(np.float64(cval)), []
    for corner in itertools.product(*axes):
        offsets, weights, outside = zip(*corner, strict=True)
        value = nodes.cast(nodes.gathered(engine.load(array), nodes.joined(np.add, offsets)), FLOAT)
        value = nodes.select(nodes.joined(np.logical_or, outside), border, value) if mode == "grid-constant" else value
        terms.append(nodes.joined(np.multiply, (value, *weights)))
    total = nodes.joined(np.add, terms)
    total = nodes.select(nodes.joined(np.logical_or, outside), border, total) if mode == "constant" else total
    return into_output(engine, engine.result(nodes.cast(total, dtype)), output)
