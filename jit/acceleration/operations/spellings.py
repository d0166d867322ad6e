"""Other ways to write what the handlers already do: `out=`, a list of arrays, and synonyms."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np

from bytewarp.acceleration.arrays.buffers import Array
from bytewarp.acceleration.arrays.engine import Engine
from bytewarp.acceleration.arrays.nodes import DTYPES, Unsupported
from bytewarp.acceleration.operations import reductions, scans, sorting  # noqa: F401  Their handlers are wrapped.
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
)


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
