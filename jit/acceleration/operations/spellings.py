"""Other ways to write what the handlers already do: `out=`, `where=`, `initial=`, a list of arrays, and synonyms."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np

from bytewarp.acceleration.arrays.buffers import Array
from bytewarp.acceleration.arrays.engine import Engine
from bytewarp.acceleration.arrays.nodes import BOOL, DTYPES, Unsupported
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

_JOINS = {np.sum: np.add, np.prod: np.multiply, np.max: np.maximum, np.min: np.minimum}
_NEUTRAL = {np.sum: 0, np.prod: 1}


def _reduction(function: Any, plain: Handler, engine: Engine, /, a: Any, *rest: Any, **keywords: Any) -> Any:
    if type(a) in (list, tuple) and a and all(type(item) is np.ndarray for item in a):
        return do(engine, function, do(engine, np.array, a), *rest, **keywords)
    out, where, initial = keywords.pop("out", None), keywords.pop("where", True), keywords.pop("initial", None)
    if out is None and where is True and initial is None:
        return plain(engine, a, *rest, **keywords)
    a = array_operand(a)
    if engine.leaves_to_numpy(a.size if a.ndim else 0, [a, where, initial], out):
        return HOST
    if not engine.mirrored and not engine.is_away(a):
        return on_host(engine, a, where, initial, written=out)
    if len(rest) > 1 or "dtype" in keywords or (initial is not None and type(initial) not in NUMBERS):
        raise Unsupported("`out=`, `where=` and `initial=` do not go with a dtype")
    if where is not True:
        fill = _NEUTRAL.get(function, initial if function in _JOINS else None)
        if fill is None or where.dtype != BOOL or np.broadcast_shapes(where.shape, a.shape) != a.shape:
            raise Unsupported("`where=` needs a mask, and a value that changes nothing")
        chosen = do(engine, np.full_like, a, fill)
        do(engine, np.copyto, chosen, a, where=where)
        a = chosen
    result = do(engine, function, a, *rest, **keywords)
    if initial is not None:
        result = do(engine, _JOINS[function], result, np.array(initial, result.dtype)[()])
    if out is None:
        return result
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
