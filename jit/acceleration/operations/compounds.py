"""Functions that are a few other operations, and other ways to write one: `out=`, a list of arrays, and synonyms."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numpy as np

from bytewarp.acceleration.arrays import nodes
from bytewarp.acceleration.arrays.buffers import Array
from bytewarp.acceleration.arrays.engine import Engine
from bytewarp.acceleration.arrays.nodes import BOOL, DTYPES, INDEX, Unsupported
from bytewarp.acceleration.operations import reductions, scans, sorting  # noqa: F401  Their handlers are wrapped.
from bytewarp.acceleration.operations.elementwise import converted, layout_of
from bytewarp.acceleration.operations.registry import (
    FUNCTIONS,
    HOST,
    METHODS,
    NUMBERS,
    Handler,
    array_operand,
    do,
    handles,
    on_host,
    operand,
)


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
    lines = list(np.ogrid[index])
    if len({line.dtype for line in lines}) > 1 or math.prod(line.size for line in lines) < engine.smallest:
        return HOST
    bounds = [(part.start or 0, part.stop, part.step or 1) for part in index]
    if lines[0].dtype == INDEX and all(type(it) is int for own in bounds for it in own):  # A long one need not be sent.
        lines = [do(engine, np.arange, *own).reshape(line.shape) for own, line in zip(bounds, lines, strict=True)]
    return do(engine, np.array, list(np.broadcast_arrays(*lines)))


def _reduction(function: Any, plain: Handler, engine: Engine, /, a: Any, *rest: Any, **keywords: Any) -> Any:
    if type(a) in (list, tuple) and a and all(type(item) is np.ndarray for item in a):
        return do(engine, function, do(engine, np.array, a), *rest, **keywords)
    if (out := keywords.pop("out", None)) is None:
        return plain(engine, a, *rest, **keywords)
    a, given = array_operand(a), [*rest, *keywords.values()]
    if engine.leaves_to_numpy(a.size if a.ndim else 0, [a, *given], out):
        return HOST
    if not engine.mirrored and not engine.is_away(a):
        return on_host(engine, a, *given, written=out)
    if len(rest) > 1 or "dtype" in keywords:
        raise Unsupported("`out=` does not go with a dtype")
    result = do(engine, function, a, *rest, **keywords)
    if (out.shape, out.dtype) != (result.shape, result.dtype):
        raise Unsupported("`out` has another shape or dtype")
    do(engine, operator.setitem, out, ..., result)
    return out


for _function in (np.sum, np.prod, np.max, np.min, np.mean, np.std, np.var, np.median, np.cumsum, np.any, np.all):
    _handler = functools.partial(_reduction, _function, FUNCTIONS[id(_function)])
    handles(_function, *{_function.__name__} & METHODS.keys())(_handler)


def _convert(kind: type, engine: Engine, value: Any = 0, /) -> Any:
    if type(value) in NUMBERS:
        return HOST
    if type(value) is not np.ndarray or not value.ndim:
        raise Unsupported("the elements come from Python objects")
    return do(engine, np.asarray, value, kind)


for _dtype in DTYPES:
    handles(_dtype.type)(functools.partial(_convert, _dtype.type))


@handles("item")
def _item(engine: Engine, array: Array, *index: Any) -> Any:
    if len(index) != array.ndim:
        (place,) = index or (0,)
        index = tuple(map(int, np.unravel_index(range(array.size)[place], array.shape)))
    element: Any = (*map(operator.index, index), ...)
    engine.expose_element(array[element])
    return HOST


@handles("sort")
def _sort_in_place(engine: Engine, array: Array, axis: int = -1, kind: Any = None) -> Any:
    if engine.leaves_to_numpy(array.size if array.ndim else 0, [array], array):
        return HOST
    if not engine.on_gpu:
        return on_host(engine, written=array)
    return do(engine, operator.setitem, array, ..., do(engine, np.sort, array, operator.index(axis), kind))


@handles(np.asfortranarray)
def _in_fortran_order(engine: Engine, a: Array, dtype: Any = None) -> Any:
    if not a.ndim:
        raise Unsupported("the array has no axes")
    return do(engine, np.asarray, a, dtype, "F")


@handles(divmod, np.divmod)
def _divmod(engine: Engine, a: Any, b: Any, /) -> Any:
    if type(a) in NUMBERS and type(b) in NUMBERS:
        return HOST
    return do(engine, np.floor_divide, a, b), do(engine, np.remainder, a, b)
