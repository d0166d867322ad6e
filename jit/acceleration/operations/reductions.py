"""Sums, extremes and statistics along axes, by the tracer's rules, each fused with the expression that feeds it."""

from __future__ import annotations

import functools
import inspect
import math
import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from bytewarp.acceleration.arrays import nodes
from bytewarp.acceleration.arrays.buffers import Array, Shape
from bytewarp.acceleration.arrays.engine import Engine
from bytewarp.acceleration.arrays.nodes import BOOL, Node, Unsupported
from bytewarp.acceleration.arrays.orders import Order, miniature, order_like, order_of
from bytewarp.acceleration.operations.contractions import as_matrix_product
from bytewarp.acceleration.operations.masks import unmasked
from bytewarp.acceleration.operations.registry import HOST, NUMBERS, array_operand, do, handles, on_host, refuse
from bytewarp.tracer.library import reduction_rules as rules
from bytewarp.tracer.library.reduction_rules import Reduction

_SHORT_LOOP = 16


def axes_of(array: Array, axis: Any) -> Shape:
    if type(axis) is list:
        raise Unsupported("the axes are a list")
    return tuple(range(array.ndim)) if axis is None else tuple(sorted(normalize_axis_tuple(axis, array.ndim)))


@functools.lru_cache(maxsize=1024)
def _layout(shape: Shape, strides: Shape, axes: Shape, keepdims: bool) -> tuple[Shape, Order]:
    kept = tuple(1 if axis in axes else n for axis, n in enumerate(shape) if keepdims or axis not in axes)
    model: Any = miniature(shape, strides)
    return kept, order_of(np.asarray(model.any(axes, keepdims=keepdims)))


def folded(
    engine: Engine, array: Array, node: Node, axes: Shape, keepdims: bool, dtype: np.dtype[Any], *how: Any
) -> Any:
    """Return the reduction of an expression over `array`, as an array or a scalar. `how` goes to `Engine.reduce`.

    If the expression has more axes, its first ones stand for the array's first.
    """
    shape, order = _layout(array.shape, array.strides, axes, bool(keepdims))
    result = engine.new(shape, dtype, None if node.dtype.names else order).root  # Positions are in C's order.
    extra = len(node.shape) - array.ndim
    engine.reduce(node, (*range(extra), *[extra + axis for axis in axes]), result, *how)
    engine.report.deferred()
    if shape:
        return result
    engine.expose(result)
    return result[()]


def _inner_length(array: Array, axes: Shape) -> int:
    """Return the length of NumPy's inner loop in a reduction: the densest axis, with those that continue it."""
    order = sorted((axis for axis in range(array.ndim) if array.shape[axis] > 1), key=lambda it: abs(array.strides[it]))
    length = 1
    for axis in order:
        if (axis in axes) != (order[0] in axes) or abs(array.strides[axis]) != abs(array.strides[order[0]]) * length:
            break
        length *= array.shape[axis]
    return length


def _stays_on_host(engine: Engine, array: Array, axis: Any, *others: Any, one_pass: bool = True) -> bool:
    if engine.leaves_to_numpy(array.size if array.ndim else 0, [array, *others]):
        return True
    # With nothing to fuse, NumPy's vector loops are as fast as the memory, unless they are short.
    unfused = one_pass and not engine.mirrored and (not engine.is_away(array) or engine.will_keep(array))
    is_short = unfused and axis is not None and _inner_length(array, axes_of(array, axis)) < _SHORT_LOOP
    return unfused and not is_short and on_host(engine, array, *others) is HOST


@functools.lru_cache(maxsize=1024, typed=True)
def _types(rule: Reduction, given: np.dtype[Any], wanted: Any) -> tuple[np.dtype[Any], np.dtype[Any], Any]:
    """Return the dtype that elements are cast to, that of the result, and the state of no elements."""
    working, result = rule.dtypes(given, None if wanted is None else np.dtype(wanted))
    if rule.combine in rules.OF_UFUNCS:
        rule.combine.reduce(np.ones(1, given), dtype=wanted)  # type: ignore[attr-defined]  # It refuses what NumPy does.
    if _is_statistic(rule) and (result.kind not in "fc" or result.itemsize < 4):
        raise Unsupported(f"kernels take no statistics in {result}")
    return working, result, rule.identity(working)


def _is_statistic(rule: Reduction) -> bool:
    """Say whether a reduction is a function of a sum and a count."""
    return rule.combine is np.add and rule.finish is not rules.SUM.finish


def _reduce(
    rule: Reduction, engine: Engine, a: Any, axis: Any = None, dtype: Any = None, out: Any = None,
    keepdims: bool = False, initial: Any = None, where: Any = True, ddof: Any = 0,
) -> Any:  # fmt: skip
    refuse(out=out, dtype=dtype if rule.is_centered else None)
    a = array_operand(a)
    if _stays_on_host(engine, a, axis, where, one_pass=not (rule.is_centered or rule.name.startswith("nan"))):
        return HOST
    axes, (working, result, identity) = axes_of(a, axis), _types(rule, a.dtype, dtype)
    if type(ddof) not in NUMBERS or (initial is not None and type(initial) not in NUMBERS):
        raise Unsupported("`ddof=` or `initial=` is not a number")
    if where is not True:
        if where.dtype != BOOL or (rule.needs_elements and initial is None):
            raise Unsupported("`where=` needs a mask, and a value that changes nothing")
        where = where if where.shape == a.shape else np.broadcast_to(where, a.shape)
    elif rule is rules.SUM and result == a.dtype and initial is None and not engine.mirrored:
        if (product := as_matrix_product(engine, engine.node(a), axes)) is not None:
            order = _layout(a.shape, a.strides, axes, bool(keepdims))[1]
            return engine.result(engine.load(product if keepdims else product.squeeze(axes)), order)
    if rule.skips_nan and a.dtype.kind in "fc":
        where = do(engine, np.logical_and, do(engine, np.equal, a, a), where)
    count: Any = math.prod(a.shape[each] for each in axes)
    if is_statistic := _is_statistic(rule):
        count = count if where is True else do(engine, np.sum, where, axis, keepdims=keepdims)
        if (count if where is True else do(engine, np.min, count)) <= ddof:
            raise Unsupported("a slice holds too few numbers")  # NumPy has a warning for that.
    center = do(engine, np.mean, a, axes, keepdims=True, where=where) if rule.is_centered else None

    state, chosen = engine.node(a), None if where is True else engine.node(where, a.shape)
    if chosen is None and 0 in axes and type(identity) is not tuple and (found := unmasked(engine, state)):
        state, chosen = found[1], found[0].condition(len(found[1].shape))
    state = nodes.cast(nodes.cast(state, working if dtype is None else result), working)
    if center is not None:
        state = nodes.apply(np.subtract, working, state, engine.load(center))
    if type(identity) is tuple:
        place, pair = nodes.position(a.shape, axes[0] if axis is not None else None), [("", working), ("", result)]
        state = nodes.apply(rule.element, np.dtype(pair), state, place)
    elif rule.element is not rules.SUM.element:
        state = nodes.apply(rule.element, identity.dtype, state, nodes.constant(None))
    if chosen is not None:
        state = nodes.select(chosen, state, identity)
    state = nodes.cast(state, nodes.total_dtype(rule.combine, state.dtype))
    total = folded(engine, a, state, axes, keepdims, result, rule.combine)
    if initial is not None:
        return do(engine, rule.combine, np.array(initial, result)[()], total)
    if not is_statistic:
        return total
    finish = getattr(rules, rule.name.removeprefix("nan").upper()).finish  # No count is 0, and this one takes arrays.
    count = do(engine, np.subtract, count, ddof) if where is not True else count - ddof
    if type(total) is not np.ndarray or engine.leaves_to_numpy(total.size, [total, count]):
        return finish(total, count).astype(result)
    divisor = engine.node(count) if type(count) is np.ndarray else nodes.scalar(count)
    return engine.result(
        nodes.apply(result.type, result, nodes.apply(finish, result, engine.load(total), divisor)), order_of(total)
    )


@functools.lru_cache(maxsize=256)
def _parameters(name: str, count: int, *keywords: str) -> tuple[str, ...]:
    """Return the names of a call's positional arguments, or raise if NumPy's function would."""
    return tuple(inspect.signature(getattr(np, name)).bind(*range(count), **dict.fromkeys(keywords)).arguments)[:count]


def _call(rule: Reduction, engine: Engine, /, *arguments: Any, **keywords: Any) -> Any:
    names = _parameters(rule.name, len(arguments), *keywords)
    return _reduce(rule, engine, **dict(zip(names, arguments, strict=True)), **keywords)


def _call_extreme(rule: Reduction, engine: Engine, /, *arguments: Any, **keywords: Any) -> Any:
    result = _call(rule, engine, *arguments, **keywords)
    if result is not HOST and do(engine, np.any, do(engine, np.isnan, result)):
        raise Unsupported("a slice holds no number")  # NumPy has a warning for that.
    return result


def _call_position(rule: Reduction, engine: Engine, a: Any, axis: Any = None, *rest: Any, **keywords: Any) -> Any:
    if not engine.mirrored and not rest and keywords.keys() <= {"keepdims"}:
        return on_host(engine, array_operand(a))
    return _call(rule, engine, a, None if axis is None else operator.index(axis), *rest, **keywords)


def _call_count(rule: Reduction, engine: Engine, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    count = _reduce(rule, engine, a, axis, keepdims=keepdims)
    return type(np.count_nonzero(np.ones(1)))(count) if isinstance(count, np.generic) and axis is None else count


for _caller, _names in (
    (_call, "sum prod min max any all mean var std nansum nanprod nanmean nanvar nanstd"),
    (_call_extreme, "nanmin nanmax"),
    (_call_position, "argmin argmax"),
    (_call_count, "count_nonzero"),
):
    for _name in _names.split():
        _callees = getattr(np, _name), *{"min": [np.amin], "max": [np.amax]}.get(_name, ())
        handles(*_callees, *{_name} & {*vars(np.ndarray)})(functools.partial(_caller, getattr(rules, _name.upper())))


@handles("ufunc.reduce")
def _reduce_by_ufunc(engine: Engine, ufunc: np.ufunc, array: Any, axis: Any = 0, *rest: Any, **keywords: Any) -> Any:
    if ufunc not in rules.OF_UFUNCS or "ddof" in keywords:
        raise Unsupported(f"kernels do not reduce with {ufunc.__name__}")
    return _reduce(rules.OF_UFUNCS[ufunc], engine, array, axis, *rest, **keywords)


@handles(np.linalg.norm)
def _norm(engine: Engine, x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = array_operand(x)
    if _stays_on_host(engine, x, axis):
        return HOST
    rank, real = len(axes_of(x, axis)), _types(rules.VAR, x.dtype, None)[1]
    x = do(engine, np.asarray, x, rules.inexact(x.dtype))
    if (ord is None and (axis is None or rank <= 2)) or (ord, rank) in ((2, 1), ("fro", 2)):
        squares = engine.result(nodes.apply(rules.squared_magnitude, real, engine.node(x)), order_like(x, "K"))
        return do(engine, np.sqrt, do(engine, np.sum, squares, axis, keepdims=keepdims))
    if rank != 1 or ord not in (1, np.inf):
        raise Unsupported(f"kernels have no norm of order {ord}")
    return do(engine, np.sum if ord == 1 else np.max, do(engine, np.absolute, x), axis, keepdims=keepdims)


@handles(sum)
def _sum_of_arrays(engine: Engine, terms: Any, /, start: Any = 0) -> Any:
    if type(terms) not in (list, tuple) or not all(type(term) is np.ndarray for term in terms):
        raise Unsupported("the built-in sum takes an array's elements one by one")
    return functools.reduce(functools.partial(do, engine, operator.add), terms, start)


@handles(np.ptp)
def _peak_to_peak(engine: Engine, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return do(engine, np.subtract, *(do(engine, extreme, a, axis, keepdims=keepdims) for extreme in (np.max, np.min)))


@handles(np.trace, "trace")
def _trace(engine: Engine, a: Array, offset: int = 0) -> Any:
    return do(engine, np.sum, a.diagonal(offset), -1)
