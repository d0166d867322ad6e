"""Linear interpolation by `scipy.ndimage.map_coordinates`, as one expression."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from bytewarp.acceleration.arrays import nodes
from bytewarp.acceleration.arrays.engine import Engine
from bytewarp.acceleration.arrays.nodes import BOOL, INDEX, Node, Unsupported
from bytewarp.acceleration.operations.elementwise import anywhere, refuse_non_finite, select
from bytewarp.acceleration.operations.filters import into_output, output_dtype
from bytewarp.acceleration.operations.registry import HOST, array_operand, handles_scipy

_FLOAT = np.dtype(np.float64)
_MAX_AXES = 3
_MAX_COORDINATE = 2.0**31
_CLAMPED = "min(max({0}, 0), {1} - 1)"
_REFLECTED = "min({0} % (2 * {1}), (-1 - {0}) % (2 * {1}))"
_INDICES = {
    **dict.fromkeys(("nearest", "constant", "grid-constant", "wrap"), _CLAMPED),
    **dict.fromkeys(("reflect", "grid-mirror"), _REFLECTED),
    "mirror": "min({0} % max(2 * {1} - 2, 1), -{0} % max(2 * {1} - 2, 1))",
    "grid-wrap": "{0} % {1}",
}
"""The index that stands for any index {0} on an axis of extent {1}."""


def _neighbours(x: Node, extent: Node, stride: Node, mode: str) -> list[tuple[Node, Node, Node]]:
    """Return the offset and weight of the elements on both sides of a coordinate, and whether `cval` replaces each."""
    if mode == "wrap":  # The first and the last element lie at the same place.
        periods = nodes.apply("{0} / max({1} - 1, 1)", _FLOAT, x, extent)
        whole = "np.where({0} < 0, np.ceil({2}) - 1, np.where({0} > {1} - 1, np.floor({2}), 0.0))"
        x = nodes.apply(f"{{0}} - max({{1}} - 1, 1) * {whole}", _FLOAT, x, extent, periods)
    below = nodes.apply("np.int64(np.floor({0}))", INDEX, x)
    part = nodes.apply("{0} - np.floor({0})", _FLOAT, x)
    sides = (below, nodes.apply("1 - {0}", _FLOAT, part)), (nodes.apply("{0} + 1", INDEX, below), part)
    return [
        (
            nodes.apply(f"{_INDICES[mode]} * {{2}}", INDEX, index, extent, stride),
            weight,
            nodes.apply("({0} < 0) | ({0} > {1} - 1)", BOOL, x if mode == "constant" else index, extent),
        )
        for index, weight in sides
    ]


def _joined(symbol: str, terms: tuple[Node, ...] | list[Node]) -> Node:
    return nodes.apply(f" {symbol} ".join(f"{{{n}}}" for n in range(len(terms))), terms[0].dtype, *terms)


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
    places = [nodes.cast(engine.load(line), _FLOAT) for line in lines]
    if anywhere(engine, _joined("|", [nodes.apply(f"not abs({{0}}) < {_MAX_COORDINATE}", BOOL, x) for x in places])):
        raise Unsupported("a coordinate is huge, or not a number")
    axes = [
        _neighbours(x, nodes.scalar(np.int64(extent)), nodes.scalar(np.int64(stride // array.itemsize)), mode)
        for x, extent, stride in zip(places, array.shape, array.strides, strict=True)
    ]
    shape, border, terms = lines[0].shape, nodes.scalar(np.float64(cval)), []
    for corner in itertools.product(*axes):
        offsets, weights, outside = zip(*corner, strict=True)
        element = nodes.shifted(engine.load(array), nodes.total(offsets))
        element.shape, element.strides = shape, (0,) * len(shape)
        value = nodes.cast(element, _FLOAT)
        value = select(_joined("|", outside), border, value) if mode == "grid-constant" else value
        terms.append(_joined("*", (value, *weights)))
    total = _joined("+", terms)
    total = select(_joined("|", outside), border, total) if mode == "constant" else total
    return into_output(engine, engine.result(nodes.cast(total, dtype)), output)
