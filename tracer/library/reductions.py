"""NumPy's reductions in one thread, as functions and methods. Mostly device Python."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.tracer.context import Context
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.library import reduction_rules as rules
from bytewarp.tracer.library.compile_time import static_assert
from bytewarp.tracer.library.numeric import fold, is_constant
from bytewarp.tracer.library.reduction_rules import Reduction
from bytewarp.tracer.library.registry import METHODS, composite, implements, member
from bytewarp.tracer.library.summation import accurate_sum, positions
from bytewarp.tracer.semantics.array_values import SHORT_AXIS, asarray, known_shape, require
from bytewarp.tracer.semantics.broadcasting import reduce_axes
from bytewarp.tracer.semantics.elements import element
from bytewarp.tracer.semantics.slicing import unravel
from bytewarp.tracer.values.abstract import NONE, Abstract, Array, Static
from bytewarp.tracer.values.block_array import BlockArray


@Primitive
def optional_dtype(context: Context, dtype: Abstract) -> Any:
    """Return the dtype that a `dtype=` argument names, or None."""
    return NONE if getattr(dtype, "value", dtype) is None else context.dtype(dtype)


@Primitive
def request_short_axes(context: Context, array: Array) -> None:
    """Ask for the short extents as constants, so that the loops over them are unrolled."""
    known_shape(context, array.shape, SHORT_AXIS)


def deliver(result: Any, out: Any) -> Any:
    """Return a result, through the `out=` argument if there is one."""
    if out is None:
        return result
    shape = asarray(result).shape
    require(out.shape == shape, f"`out` has shape {out.shape}, but the result has shape {shape}")
    out[...] = result
    return out


def _combine_all(reduction: Reduction, state_at: Any, shape: tuple[int, ...], state: Any, index: Any = ()) -> Any:
    """Merge into `state` the state at each index that starts with `index`, in C order."""
    if len(index) == len(shape):
        return reduction.combine(state, state_at(index))
    for position in positions(0, shape[len(index)]):
        state = _combine_all(reduction, state_at, shape, state, (*index, position))
        if reduction.absorbing is not None and not is_constant(position) and state == reduction.absorbing:
            break
    return state


def _flat_position(index: tuple[int, ...], shape: tuple[int, ...]) -> int:
    return _flat_position(index[:-1], shape[:-1]) * shape[-1] + index[-1] if index else 0


class Team(NamedTuple):
    """Threads that each have the same array. They take turns at its elements, and all get the result."""

    rank: int
    size: int
    reduce: Any
    """Merges a state from each thread, given the function that merges two."""


def reduce_whole(
    reduction: Reduction, values: Any, dtype: Any = None, initial: Any = None, ddof: Any = 0, where: Any = None,
    team: Team | None = None,
) -> Any:  # fmt: skip
    """Reduce all elements of an array to one number. Those that a mask `where` leaves out are not computed."""
    request_short_axes(values)
    working, result = fold(reduction.dtypes, values.dtype, dtype)
    identity, shape, count = fold(reduction.identity, working), values.shape, values.size
    if where is not None:
        count = int(reduce_whole(rules.COUNT_NONZERO, where, team=team))
    if reduction.needs_elements and initial is None:
        require(count > 0, f"cannot take the {reduction.name} of no elements")
    if reduction.skips_nan:
        count = int(reduce_whole(rules.COUNT_NONZERO, asarray(values == values), where=where, team=team))
    center = None
    if reduction.is_centered:
        center = reduce_whole(
            rules.NANMEAN if reduction.skips_nan else rules.MEAN, values, working, where=where, team=team
        )

    def state_at(index: tuple[int, ...]) -> Any:
        if team is not None:
            index = unravel(team.rank + index[0] * team.size, shape)
        if where is not None and not element(where, index):
            return identity
        given = element(values, index)
        value = working.type(given)
        state = reduction.element(value if center is None else value - center, _flat_position(index, shape))
        return identity if reduction.skips_nan and given != given else state

    own = shape if team is None else (len(range(team.rank, values.size, max(team.size, 1))),)
    if reduction.combine is np.add and isinstance(identity, np.inexact):
        state = accurate_sum(state_at, own, identity)
    else:
        state = _combine_all(reduction, state_at, own, identity)
    if team is not None:
        state = team.reduce(state, reduction.combine)
    if initial is not None:
        state = reduction.combine(working.type(initial), state)
    return result.type(reduction.finish(state, max(count - ddof, 0)))


def reduce(
    reduction: Reduction, a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False,
    initial: Any = None, where: Any = True, ddof: Any = 0,
) -> Any:  # fmt: skip
    """Run a reduction with NumPy's arguments."""
    a, dtype = asarray(a), optional_dtype(dtype)
    if where is not True:
        static_assert(initial is not None or not reduction.needs_elements, "with `where`, this also needs `initial`")
        a = np.where(np.broadcast_to(where, a.shape), a, a.dtype.type(fold(reduction.identity, a.dtype)))
    if isinstance(a, BlockArray):
        return deliver(a.__kernel_reduce__(reduction, axis, dtype, keepdims, initial, ddof), out)
    result = reduce_axes(lambda values: reduce_whole(reduction, values, dtype, initial, ddof), a, axis, keepdims)
    return deliver(result, out)


def _total(reduction: Reduction) -> Any:
    def total(
        a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False, initial: Any = None,
        where: Any = True,
    ) -> Any:  # fmt: skip
        return reduce(reduction, a, axis, dtype, out, keepdims, initial, where)

    return total


def _extreme(reduction: Reduction) -> Any:
    def extreme(
        a: Any, axis: Any = None, out: Any = None, keepdims: bool = False, initial: Any = None, where: Any = True
    ) -> Any:
        return reduce(reduction, a, axis, None, out, keepdims, initial, where)

    return extreme


def _test(reduction: Reduction) -> Any:
    def test(a: Any, axis: Any = None, out: Any = None, keepdims: bool = False, *, where: Any = True) -> Any:
        return reduce(reduction, a, axis, None, out, keepdims, None, where)

    return test


def _position(reduction: Reduction) -> Any:
    def position(a: Any, axis: Any = None, out: Any = None, *, keepdims: bool = False) -> Any:
        static_assert(not isinstance(axis, tuple), "a position is found along one axis, or in the whole array")
        return reduce(reduction, a, axis, None, out, keepdims)

    return position


def _position_without_nan(reduction: Reduction) -> Any:
    def search(values: Any) -> Any:
        is_number = values == values
        require(is_number.any(), "All-NaN slice encountered")
        return reduce_whole(reduction, asarray(np.where(is_number, values, fold(reduction.identity, values.dtype)[0])))

    def position(a: Any, axis: Any = None, out: Any = None, *, keepdims: bool = False) -> Any:
        return deliver(reduce_axes(search, asarray(a), axis, keepdims), out)

    return position


def _mean(reduction: Reduction) -> Any:
    def mean(
        a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False, *, where: Any = True
    ) -> Any:
        if where is True:
            return reduce(reduction, a, axis, dtype, out, keepdims)
        a = asarray(a)
        working, result = fold(reduction.dtypes, a.dtype, optional_dtype(dtype))
        chosen = np.broadcast_to(where, a.shape) & (a == a if reduction.skips_nan else True)
        total, count = a.sum(axis, working, None, keepdims, where=chosen), chosen.sum(axis, keepdims=keepdims)
        return deliver((total / count).astype(result), out)

    return mean


def _spread(reduction: Reduction) -> Any:
    def spread(
        a: Any, axis: Any = None, dtype: Any = None, out: Any = None, ddof: Any = 0, keepdims: bool = False, *,
        correction: Any = None,
    ) -> Any:  # fmt: skip
        return reduce(reduction, a, axis, dtype, out, keepdims, ddof=ddof if correction is None else correction)

    return spread


_SIGNATURES = {
    _total: (rules.SUM, rules.PROD, rules.NANSUM, rules.NANPROD),
    _extreme: (rules.MIN, rules.MAX, rules.NANMIN, rules.NANMAX),
    _test: (rules.ANY, rules.ALL),
    _position: (rules.ARGMIN, rules.ARGMAX),
    _position_without_nan: (rules.ARGMIN._replace(name="nanargmin"), rules.ARGMAX._replace(name="nanargmax")),
    _mean: (rules.MEAN, rules.NANMEAN),
    _spread: (rules.VAR, rules.STD, rules.NANVAR, rules.NANSTD),
}
for _signature, _reductions in _SIGNATURES.items():
    for _reduction in _reductions:
        _name, _function = _reduction.name, _signature(_reduction)
        _function.__code__ = _function.__code__.replace(co_name=_name)  # For messages about its arguments.
        _register = implements if _signature is _position_without_nan else composite
        _register(getattr(np, _name), getattr(np, f"a{_name}", None))(_function)  # There are also amin and amax.
        if hasattr(np.ndarray, _name):
            member(METHODS, _name, np.ndarray, np.generic)(_function)


@composite(np.count_nonzero)
def _count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    count = reduce(rules.COUNT_NONZERO, a, axis, keepdims=keepdims)
    return _COUNT_TYPE(count) if axis is None and not keepdims else count


_COUNT_TYPE = type(np.count_nonzero(np.ones(1)))
"""It is `int` or `np.intp`, depending on NumPy's release."""


@Primitive
def reduction_of(context: Context, ufunc: Static) -> Reduction:
    if (found := (rules.OF_UFUNCS | rules.OF_FLOAT_UFUNCS).get(ufunc.value)) is None:
        raise CompileError("kernels reduce only with ufuncs whose order does not matter", "write a loop")
    return found


@member(METHODS, "reduce", np.ufunc)
def _reduce(
    self: Any, array: Any, axis: Any = 0, dtype: Any = None, out: Any = None, keepdims: bool = False,
    initial: Any = None, where: Any = True,
) -> Any:  # fmt: skip
    return reduce(reduction_of(self), array, axis, dtype, out, keepdims, initial, where)


@composite(np.ptp)
def _ptp(a: Any, axis: Any = None, out: Any = None, keepdims: bool = False) -> Any:
    return deliver(np.max(a, axis, keepdims=keepdims) - np.min(a, axis, keepdims=keepdims), out)


@composite(np.average)
def _average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Any:
    a = asarray(a)
    if weights is None:
        return a.mean(axis, keepdims=keepdims)
    weights = asarray(weights)
    if weights.ndim == 1 and a.ndim > 1 and isinstance(axis, int):
        weights = weights[(..., *[None] * (a.ndim - 1 - axis % a.ndim))]
        fits = len(weights) == a.shape[axis]
    else:
        fits = weights.shape == a.shape
    require(fits, f"weights of shape {weights.shape} do not fit an array of shape {a.shape}")
    dtype = np.result_type(fold(rules.inexact, a.dtype), weights.dtype)
    scale = np.broadcast_to(weights, a.shape).sum(axis, dtype, keepdims=keepdims)
    if np.any(scale == 0):
        raise ZeroDivisionError("Weights sum to zero, can't be normalized")
    return (a.astype(dtype) * weights).sum(axis, keepdims=keepdims) / scale


@composite(np.allclose)
def _allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> bool:
    return bool(np.all(np.isclose(a, b, rtol, atol, equal_nan)))


@composite(np.array_equal)
def _array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> bool:
    a, b = asarray(a1), asarray(a2)
    return a.shape == b.shape and bool(np.all((a == b) | (a != a) & (b != b) if equal_nan else a == b))
