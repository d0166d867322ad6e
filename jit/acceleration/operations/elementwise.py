"""Ufuncs, Python's operators, `where`, `clip` and conversions."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from bytewarp.acceleration.arrays import nodes
from bytewarp.acceleration.arrays.buffers import Array, Shape
from bytewarp.acceleration.arrays.engine import Engine
from bytewarp.acceleration.arrays.nodes import BOOL, DTYPES, INDEX, Node, Unsupported
from bytewarp.acceleration.arrays.orders import Order, joint_layout
from bytewarp.acceleration.operations.registry import (
    HOST,
    NUMBERS,
    Handler,
    array_operand,
    do,
    handles,
    on_host,
    operand,
    refuse,
)
from bytewarp.tracer import library
from bytewarp.tracer.library.products import outer_operands
from bytewarp.tracer.library.ufunc_costs import COSTLY, cost_of, numpy_is_faster
from bytewarp.tracer.library.vector_loops import array_loop, power_loop
from bytewarp.tracer.overloads import scipy_implementation
from bytewarp.tracer.semantics.array_operators import UFUNCS as OPERATORS

UFUNCS = frozenset(
    each for each in vars(np).values() if type(each) is np.ufunc and each.nout == 1 and each.signature is None
    and library.implementation(each) is not None
)  # fmt: skip
"""Those of NumPy's ufuncs that fuse: all that the tracer has, if they give one element for each."""
_COMPARISONS = (np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal)
_OPERATOR_POWERS = {(int, 2): np.square, (int, -1): np.reciprocal, (float, 0.5): np.sqrt}


def layout_of(values: Sequence[Any]) -> tuple[Shape, Order]:
    return joint_layout(*[(value.shape, value.strides) for value in values if type(value) is np.ndarray])


def converted(engine: Engine, value: Any, dtype: np.dtype[Any], shape: Shape) -> Node:
    """Return an operand as an expression of this dtype, within a result of this shape."""
    if type(value) is np.ndarray:
        return nodes.cast(engine.node(value, shape), dtype)
    return nodes.scalar(dtype.type(value))


def deliver(engine: Engine, node: Node, order: Order, out: Array | None = None) -> Any:
    """Return an expression as a ufunc returns its result: in `out`, as a new array, or as a scalar."""
    if out is None:
        result = engine.result(node, order)
        if node.shape:
            return result
        engine.expose(result)
        return result[()]
    if node.shape != out.shape and np.broadcast_shapes(node.shape, out.shape) != out.shape:
        raise Unsupported(f"a result of shape {node.shape} does not fit `out`")
    if node.dtype != out.dtype and not np.can_cast(node.dtype, out.dtype, "same_kind"):
        raise Unsupported(f"a result of {node.dtype} does not fit `out`")
    engine.assign(out, nodes.cast(node, out.dtype))
    return out


def anywhere(engine: Engine, condition: Node) -> bool:
    """Say whether a condition, which only unusual data meets, holds for some element."""
    found = engine.new((), BOOL).root
    engine.reduce(condition, tuple(range(len(condition.shape))), found, np.logical_or)
    return engine.is_set(found)


def has_non_finite(engine: Engine, array: Array) -> bool:
    return anywhere(engine, nodes.apply(np.logical_not, BOOL, nodes.apply(np.isfinite, BOOL, engine.node(array))))


@functools.lru_cache(maxsize=4096, typed=True)
def _loop(ufunc: np.ufunc, dtype: Any, on_gpu: bool, *operands: Any) -> tuple[Any, ...]:
    """Return the result's shape, order and size, the dtypes that NumPy computes in, the function and its cost.

    Each operand is a number's class, or an array's dtype, shape and strides.
    """
    shape, order = joint_layout(*[operand[1:] for operand in operands if type(operand) is tuple])
    kinds = [operand[0] if type(operand) is tuple else operand for operand in operands]
    given = [kind if kind is int or kind is float or kind is complex else np.dtype(kind) for kind in kinds]
    wanted: dict[str, Any] = {} if dtype is None else {"signature": (*[None] * ufunc.nin, np.dtype(dtype))}
    dtypes = ufunc.resolve_dtypes((*given, None), **wanted)
    if not DTYPES.issuperset(dtypes) or (ufunc is np.reciprocal and dtypes[0].kind in "iu"):
        raise Unsupported(f"kernels do not compute {ufunc.__name__} in {dtypes[0]}")
    if dtypes[0].kind in "iu" and ufunc in _COMPARISONS:
        dtypes = (*(INDEX if kind is int else own for kind, own in zip(kinds, dtypes, strict=False)), BOOL)
    if ufunc not in UFUNCS and dtypes[0].kind == "c":
        raise Unsupported(f"kernels compute {ufunc.__name__} only for real numbers")
    function = array_loop(ufunc, dtypes[0], not on_gpu)
    return shape, order, math.prod(shape), dtypes, function, cost_of(ufunc, dtypes[0].kind == "c")


def call(
    ufunc: np.ufunc, engine: Engine, *inputs: Any, out: Any = None, where: Any = True, dtype: Any = None,
    subok: bool = True,
) -> Any:  # fmt: skip
    if out is ... and any(type(value) is np.ndarray and value.ndim for value in inputs):
        np.add(0, 0, out=out)  # Older versions of NumPy refuse it.
        out = None
    if len(inputs) > ufunc.nin and out is None:
        return call(ufunc, engine, *inputs[:-1], out=inputs[-1], where=where, dtype=dtype)
    operands: list[Any] = []
    for value in inputs:
        kind = type(value)
        if kind is np.ndarray:
            operands.append((value.dtype, value.shape, value.strides))
        elif kind in NUMBERS:
            operands.append(kind)
        else:
            return call(ufunc, engine, *map(operand, inputs), out=out, where=where, dtype=dtype)
    shape, order, size, dtypes, function, cost = _loop(ufunc, dtype, engine.on_gpu, *operands)
    if out is not None:
        (out,) = out if type(out) is tuple else (out,)
        if type(out) is not np.ndarray:
            raise Unsupported("`out` is not an array")
        size = out.size
    if (size < engine.smallest or not size) and engine.leaves_to_numpy(size, (*inputs, where), out):
        return HOST
    if ufunc is np.power:
        base, exponent = inputs
        if type(base) is np.ndarray and base.dtype.kind == "b":
            raise Unsupported("a power of booleans")
        if type(exponent) is not np.ndarray and (shortcut := power_loop(dtypes[0], exponent)):
            (function, cost), inputs = shortcut, (base,)
        elif dtypes[1].kind == "i" and _is_negative(engine, exponent):
            raise Unsupported("an integer has a negative power")
    if cost >= COSTLY and not engine.mirrored and numpy_is_faster(ufunc, dtypes[0], engine.device.multiprocessors):
        return on_host(engine, *inputs, where, written=out)
    arguments = []
    for value, own in zip(inputs, dtypes, strict=False):
        if type(value) is np.ndarray:
            argument = engine.node(value, shape)
            arguments.append(argument if argument.dtype is own else nodes.cast(argument, own))
        else:
            arguments.append(nodes.scalar(own.type(value), own))
    node = Node(function, tuple(arguments), dtypes[-1], shape, cost)
    if out is None and where is True and shape:
        return engine.result(node, order)
    if where is not True:
        if out is None or array_operand(where).dtype != BOOL or not np.can_cast(node.dtype, out.dtype, "same_kind"):
            raise Unsupported("`where=` needs a mask and a fitting `out=`")
        node = nodes.select(engine.node(array_operand(where), out.shape), nodes.cast(node, out.dtype), engine.node(out))
    return deliver(engine, node, order, out)


def handler_for_scipy(ufunc: np.ufunc) -> Handler | None:
    """Return the handler of a ufunc of `scipy.special`, if kernels have that function."""
    return functools.partial(call, ufunc) if scipy_implementation(ufunc) else None


def _is_negative(engine: Engine, value: Any) -> bool:
    if type(value) is np.ndarray:
        return anywhere(engine, nodes.apply(np.less, BOOL, engine.node(value), 0))
    return bool(value < 0)


def _in_place(ufunc: np.ufunc, engine: Engine, target: Any, value: Any) -> Any:
    if type(target) is np.ndarray:
        return call(ufunc, engine, target, value, out=target)
    if type(target) is list:
        raise Unsupported("a list takes an array's elements one by one")
    return call(ufunc, engine, target, value)


def _power(in_place: bool, engine: Engine, base: Any, exponent: Any) -> Any:
    """The operator takes other ufuncs for three exponents, and on complex numbers they differ from `np.power`."""
    if type(base) is np.ndarray and base.dtype.kind == "c" and type(exponent) in (int, float):
        if (ufunc := _OPERATOR_POWERS.get((type(exponent), exponent))) is not None:
            return call(ufunc, engine, base, out=base if in_place else None)
    return _in_place(np.power, engine, base, exponent) if in_place else call(np.power, engine, base, exponent)


for _ufunc in UFUNCS:
    handles(_ufunc)(functools.partial(call, _ufunc))
for _name, _ufunc in OPERATORS.items():
    if _ufunc in UFUNCS:
        handles(getattr(operator, _name))(functools.partial(call, _ufunc))
        if (_update := getattr(operator, f"i{_name.rstrip('_')}", None)) is not None:
            handles(_update)(functools.partial(_in_place, _ufunc))
handles(operator.pow)(functools.partial(_power, False))
handles(operator.ipow)(functools.partial(_power, True))
handles(abs)(functools.partial(call, np.absolute))


@handles("ufunc.outer")
def outer(engine: Engine, ufunc: np.ufunc, left: Any, right: Any, /) -> Any:
    if ufunc not in UFUNCS:
        raise Unsupported(f"kernels have no {ufunc.__name__}")
    return call(ufunc, engine, *outer_operands(operand(left), operand(right)))


@handles("conj", "conjugate")
def _conjugate(engine: Engine, array: Array) -> Any:
    return call(np.conjugate, engine, array) if array.dtype.kind == "c" else array


@handles(np.where)
def _where(engine: Engine, condition: Any, *choices: Any) -> Any:
    if not choices:
        return do(engine, np.nonzero, condition)
    values = condition, x, y = array_operand(condition), *map(operand, choices)
    shape, order = layout_of(values)
    if engine.leaves_to_numpy(math.prod(shape) if shape else 0, values):
        return HOST
    dtype = np.result_type(x, y)
    sides = [converted(engine, side, dtype, shape) for side in (x, y)]
    return engine.result(nodes.select(converted(engine, condition, BOOL, shape), *sides), order)


@handles(np.clip, "clip")
def _clip(
    engine: Engine, a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, *, min: Any = None, max: Any = None
) -> Any:
    limits = [
        each if each is None else operand(each)
        for each in (a_min if min is None else min, a_max if max is None else max)
    ]
    values = [each for each in (array_operand(a), *limits) if each is not None]
    shape, order = layout_of(values)
    if engine.leaves_to_numpy(math.prod(shape), values, out):
        return HOST
    dtype = np.result_type(*values)
    if len(values) < 2 or dtype.kind not in "iuf":
        raise Unsupported("clip needs a bound, and real numbers")
    given = [
        nodes.constant(None) if each is None else converted(engine, each, dtype, shape) for each in (values[0], *limits)
    ]
    return deliver(engine, nodes.apply(np.clip, dtype, *given), order, out)


@handles(np.round, np.around, "round")
def _round(engine: Engine, a: Any, decimals: int = 0, out: Any = None) -> Any:
    refuse(out=out)
    if type(a) is not np.ndarray or a.dtype not in (np.float32, np.float64) or not 0 <= decimals <= 15:
        raise Unsupported("kernels round float32 and float64 to at most 15 decimals")
    if engine.leaves_to_numpy(a.size, [a]):
        return HOST
    node = nodes.apply(np.round, a.dtype, engine.node(a), nodes.constant(operator.index(decimals)))
    return deliver(engine, node, layout_of([a])[1])


@handles(np.isclose)
def _is_close(engine: Engine, a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    values = a, b, rtol, atol = [*map(operand, (a, b, rtol, atol))]
    shape, order = layout_of(values)
    if engine.leaves_to_numpy(math.prod(shape), values):
        return HOST
    b = do(engine, operator.mul, b, 1.0) if type(b) is np.ndarray else b * 1.0
    given = [engine.node(each, shape) if type(each) is np.ndarray else nodes.scalar(each) for each in (b, rtol, atol)]
    first = converted(engine, a, np.result_type(a, b), shape)
    return deliver(engine, nodes.apply(np.isclose, BOOL, first, *given, nodes.constant(bool(equal_nan))), order)
