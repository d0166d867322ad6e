"""Functions that are a few other operations, where NumPy's own Python cannot be followed."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from bytewarp.acceleration.arrays import nodes
from bytewarp.acceleration.arrays.engine import Engine
from bytewarp.acceleration.arrays.nodes import BOOL, Unsupported
from bytewarp.acceleration.operations.elementwise import converted, layout_of
from bytewarp.acceleration.operations.registry import HOST, array_operand, do, handles, operand


@handles(np.select)
def _select(engine: Engine, condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    if not {type(condlist), type(choicelist)} <= {list, tuple}:
        raise Unsupported("the cases are not a list")
    conditions, choices = [*map(array_operand, condlist)], [*map(operand, (*choicelist, default))]
    shape = layout_of([*conditions, *choices])[0]
    if engine.leaves_to_numpy(math.prod(shape) if shape else 0, [*conditions, *choices]):
        return HOST
    if not conditions or any(condition.dtype != BOOL for condition in conditions):
        raise Unsupported("the conditions are not masks")
    dtype = np.result_type(*choices)
    node = converted(engine, choices.pop(), dtype, shape)
    for condition, choice in zip(conditions[::-1], choices[::-1], strict=True):
        node = nodes.select(engine.node(condition, shape), converted(engine, choice, dtype, shape), node)
    return engine.result(node)


@handles(np.polyval)
def _polynomial(engine: Engine, p: Any, x: Any) -> Any:
    p, x = array_operand(p), array_operand(x)
    if engine.leaves_to_numpy(x.size if x.ndim else 0, [x]):
        engine.expose(p)
        return HOST
    y = do(engine, np.zeros_like, x)
    for term in range(len(p)):
        y = do(engine, np.add, do(engine, np.multiply, y, x), p[term, ...])
    return y


@handles(np.diag)
def _diag(engine: Engine, v: Any, k: int = 0) -> Any:
    v, k = array_operand(v), operator.index(k)
    side = len(v) + abs(k)
    if v.ndim != 1 or engine.leaves_to_numpy(side * side if v.size else 0, [v]):
        return HOST  # The diagonal of a matrix is a view.
    matrix = engine.result(nodes.filled(nodes.scalar(engine.load(v).dtype.type(0)), (side, side)))
    engine.assign(matrix.reshape(-1)[max(k, -k * side) :: side + 1][: len(v)], engine.node(v))
    return matrix


def grid(engine: Engine, kind: Any, index: Any) -> Any:
    """`np.mgrid[index]` is `np.ogrid[index]`, spread out."""
    if type(index) is slice:
        start, stop, step = 0 if index.start is None else index.start, index.stop, index.step
        if not isinstance(step, complex):
            return do(engine, np.arange, start, stop, 1 if step is None else step)
        if (count := int(abs(step))) > 1 and {type(start), type(stop)} <= {int, float}:
            steps = do(engine, np.multiply, do(engine, np.arange, float(count)), (stop - start) / float(count - 1))
            return do(engine, np.add, steps, start)
    if kind.sparse or type(index) is not tuple or len(index) < 2:
        raise Unsupported("kernels make no such grid")
    lines = np.broadcast_arrays(*np.ogrid[index])
    if len({line.dtype for line in lines}) > 1 or lines[0].size < engine.smallest:
        return HOST
    return do(engine, np.array, list(lines))
