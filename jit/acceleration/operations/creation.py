"""New arrays, whose elements are constants or formulas of their position."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numpy as np

from bytewarp.acceleration.arrays import nodes
from bytewarp.acceleration.arrays.buffers import Array, Shape
from bytewarp.acceleration.arrays.engine import Engine
from bytewarp.acceleration.arrays.nodes import BOOL, DTYPES, FLOAT, INDEX, Node, Unsupported
from bytewarp.acceleration.arrays.orders import Order, order_like
from bytewarp.acceleration.operations.registry import HOST, NUMBERS, handles

_LAZY_ZEROS = 32 << 20


def _shape(shape: Any) -> Shape:
    items = shape if type(shape) in (tuple, list) else (shape,)
    if not all(type(item) in NUMBERS and type(item) is not bool and item >= 0 for item in items):
        raise Unsupported("the shape is not a few integers")
    return tuple(map(operator.index, items))


def _stays_on_host(engine: Engine, size: int, dtype: np.dtype[Any], *numbers: Any) -> bool:
    """Creation from numbers reads no array, so NumPy may always do it."""
    if not NUMBERS.issuperset(map(type, numbers)):
        raise Unsupported("an argument is not a number")
    return size < max(engine.smallest, 1) or dtype not in DTYPES


def _filled(engine: Engine, shape: Shape, value: Any, dtype: np.dtype[Any], order: Order) -> Any:
    if _stays_on_host(engine, math.prod(shape), dtype, 0 if value is None else value):
        return HOST
    if value is None:
        return engine.new(shape, dtype, order).root
    return engine.result(nodes.filled(nodes.scalar(np.full((), value, dtype)[()]), shape), order)


def _constant(value: Any, engine: Engine, shape: Any, dtype: Any = None, order: str = "C") -> Any:
    shape = _shape(shape)
    return _filled(engine, shape, value, np.dtype(dtype), {"C": None, "F": tuple(range(len(shape)))[::-1]}[order])


def _constant_like(value: Any, engine: Engine, a: Array, dtype: Any = None, order: str = "K", shape: Any = None) -> Any:
    dtype = a.dtype if dtype is None else np.dtype(dtype)
    shape = a.shape if shape is None else _shape(shape)
    if isinstance(shape, bool) or (len(shape) != a.ndim and order != "C" and not a.flags.c_contiguous):
        raise Unsupported("the new shape has another rank")
    return _filled(engine, shape, value, dtype, order_like(a, order) if len(shape) == a.ndim else None)


@handles(np.zeros)
def _zeros(engine: Engine, shape: Any, dtype: Any = None, order: str = "C") -> Any:
    """NumPy's large zeros take no time or memory until they are written, and kernels on the CPU can use them."""
    if not engine.mirrored and math.prod(_shape(shape)) * np.dtype(dtype).itemsize >= _LAZY_ZEROS:
        return HOST
    return _constant(0, engine, shape, dtype, order)


for _name, _value in (("empty", None), ("ones", 1)):
    handles(getattr(np, _name))(functools.partial(_constant, _value))
for _name, _value in (("empty", None), ("zeros", 0), ("ones", 1)):
    handles(getattr(np, f"{_name}_like"))(functools.partial(_constant_like, _value))
handles(np.ndarray)(lambda engine, shape, dtype=None: _constant(None, engine, shape, dtype))


@handles(np.full)
def _full(engine: Engine, shape: Any, fill_value: Any, dtype: Any = None, order: str = "C") -> Any:
    _stays_on_host(engine, 0, BOOL, fill_value)
    return _constant(fill_value, engine, shape, np.array(fill_value).dtype if dtype is None else dtype, order)


@handles(np.full_like)
def _full_like(engine: Engine, a: Array, fill_value: Any, dtype: Any = None, order: str = "K") -> Any:
    _stays_on_host(engine, 0, BOOL, fill_value)
    return _constant_like(fill_value, engine, a, dtype, order)


@handles(np.arange)
def _arange(engine: Engine, *bounds: Any, dtype: Any = None) -> Any:
    if not all(type(bound) is int for bound in bounds):
        return _real_range(engine, bounds, dtype)
    steps, dtype = range(*bounds), np.dtype(INDEX if dtype is None else dtype)
    if len(steps) < max(engine.smallest, 1):
        return HOST
    if dtype not in DTYPES or dtype.kind == "b" or any(int(dtype.type(n).real) != n for n in bounds):
        raise Unsupported(f"the bounds are not exact in {dtype}")
    return engine.result(
        nodes.cast(_line(nodes.position((len(steps),)), np.int64(steps.start), np.int64(steps.step)), dtype)
    )


def _line(index: Node, first: np.generic, step: np.generic) -> Node:
    return nodes.apply(np.add, first.dtype, nodes.apply(np.multiply, first.dtype, index, step), first)


def _except_at(line: Node, index: Node, place: int, value: float) -> Node:
    return nodes.select(nodes.apply(np.not_equal, BOOL, index, place), line, float(value))


def _real_range(engine: Engine, bounds: tuple[Any, ...], dtype: Any) -> Any:
    """NumPy stores the first two elements, and goes on in steps of their difference."""
    if all(isinstance(bound, (int, np.signedinteger)) for bound in bounds) and dtype is None:
        return _arange(engine, *map(int, bounds))
    if not {*map(type, bounds)} <= {int, float, np.float64, np.int64} or np.dtype(dtype) != FLOAT:
        raise Unsupported("kernels make ranges of integers and of float64")
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1) if len(bounds) == 2 else bounds
    count = math.ceil((stop - start) / step)
    if count < max(engine.smallest, 2):
        return HOST
    first, second = np.float64(start), np.float64(start + step)
    index = nodes.position((count,))
    return engine.result(_except_at(_except_at(_line(index, first, second - first), index, 1, second), index, 0, first))


@handles(np.linspace)
def _linspace(engine: Engine, start: Any, stop: Any, num: int = 50, endpoint: bool = True, *, dtype: Any = None) -> Any:
    dtype, count = np.dtype(dtype), operator.index(num)
    if _stays_on_host(engine, count, FLOAT, start, stop) or count < 2:
        return HOST
    if dtype not in DTYPES or dtype.kind != "f" or not {type(start), type(stop)} <= {int, float, np.float64, np.int64}:
        raise Unsupported("kernels space floats evenly, between limits that are float64 or integers")
    index = nodes.position((count,))
    line = _line(index, np.float64(start), np.float64((float(stop) - float(start)) / (count - bool(endpoint))))
    return engine.result(nodes.cast(_except_at(line, index, count - 1, stop) if endpoint else line, dtype))


def _diagonals(test: np.ufunc, engine: Engine, N: int, M: int | None = None, k: int = 0, dtype: Any = float) -> Any:
    shape, dtype = _shape((N, N if M is None else M)), np.dtype(dtype)
    if _stays_on_host(engine, math.prod(shape), dtype, k):
        return HOST
    offset = nodes.apply(np.subtract, INDEX, nodes.position(shape, 1), nodes.position(shape, 0))
    return engine.result(nodes.cast(nodes.apply(test, BOOL, offset, np.int64(operator.index(k))), dtype))


handles(np.eye)(functools.partial(_diagonals, np.equal))
handles(np.tri)(functools.partial(_diagonals, np.less_equal))
handles(np.identity)(lambda engine, n, dtype=float: _diagonals(np.equal, engine, n, dtype=dtype))
