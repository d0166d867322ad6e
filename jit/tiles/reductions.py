"""NumPy's reductions and running sums on tiles, from the descriptions in `tracer/library/reduction_rules.py`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from bytewarp.tiles import handles, indexing, operations
from bytewarp.tiles.handles import Handle, astype, element_type, map_one, partial
from bytewarp.tracer.context import Context
from bytewarp.tracer.library import reduction_rules as rules
from bytewarp.tracer.library.reduction_rules import Reduction
from bytewarp.tracer.semantics.broadcasting import normalised_axes
from bytewarp.tracer.semantics.slicing import is_none
from bytewarp.tracer.values.abstract import NONE, Abstract, Scalar, Static


def _state(leaves: Any) -> Any:
    return leaves[0] if len(leaves) == 1 else tuple(leaves)


def _finished(finish: Any, cast: Any, count: int, *leaves: Any) -> Any:
    return cast(finish(_state(leaves), count))


def _along(context: Context, rule: Reduction, tile: Handle, axes: list[int], dtype: Any, ddof: Any = 0) -> Handle:
    """Reduce, and keep the axes."""
    working, result = rule.dtypes(tile.type.dtype, dtype)
    tile = astype(context, tile, element_type(working))
    if rule.is_centered:
        tile = map_one(context, np.subtract, tile, _along(context, rules.MEAN, tile, axes, working))
    identity = rule.identity(working)
    identities = identity if isinstance(identity, tuple) else (identity,)
    position = indexing.flat_positions(context, tile.shape, axes) if len(identities) > 1 else 0
    states = handles.map_all(context, rule.element, [tile, position])
    kinds = [state.type for state in states]
    operands = [state.token for state in states] + list(map(context.scalar, map(Static, identities), kinds))
    pair = [Scalar(leaf) for leaf in handles.emit(context, operations.REDUCE, operands, kinds * 2, axes=tuple(axes))]
    merged = context.call(rule.combine, [_state(pair[: len(kinds)]), _state(pair[len(kinds) :])])
    shape = tuple(1 if axis in axes else extent for axis, extent in enumerate(tile.shape))
    states = handles.collect(context, merged, shape)
    count = context.call(max, [context.operate("sub", math.prod(tile.shape[axis] for axis in axes), ddof), 0])
    return map_one(context, partial(_finished, rule.finish, result.type, count), *states)


def _optional_dtype(context: Context, dtype: Abstract) -> Any:
    return None if is_none(dtype) else context.dtype(dtype)


def _reduce(
    context: Context, rule: Reduction, tile: Handle, axis: Abstract, dtype: Abstract, keepdims: Abstract, ddof: Any = 0
) -> Handle:
    axes = sorted(normalised_axes(context, axis, tile.ndim))
    reduced = _along(context, rule, tile, axes, _optional_dtype(context, dtype), ddof)
    if context.static(keepdims, "keepdims"):
        return reduced
    return handles.transpose(context, reduced, [each for each in range(tile.ndim) if each not in axes])


def _total(rule: Reduction) -> Callable[..., Handle]:
    def total(context: Context, a: Handle, axis: Any = None, dtype: Any = None, *, keepdims: Any = False) -> Handle:
        return _reduce(context, rule, a, axis, dtype, keepdims)

    return total


def _extreme(rule: Reduction) -> Callable[..., Handle]:
    def extreme(context: Context, a: Handle, axis: Any = None, *, keepdims: Any = False) -> Handle:
        return _reduce(context, rule, a, axis, NONE, keepdims)

    return extreme


def _spread(rule: Reduction) -> Callable[..., Handle]:
    def spread(
        context: Context, a: Handle, axis: Any = None, dtype: Any = None, *, ddof: Any = 0, keepdims: Any = False
    ) -> Handle:
        return _reduce(context, rule, a, axis, dtype, keepdims, ddof)

    return spread


def _running(rule: Reduction) -> Callable[..., Handle]:
    def running(context: Context, a: Handle, axis: Any = None, dtype: Any = None) -> Handle:
        tile = indexing.ravel(context, a) if is_none(axis) else a
        along = 0 if is_none(axis) else indexing.one_axis(context, axis, a.ndim)
        working, result = map(element_type, rule.dtypes(a.type.dtype, _optional_dtype(context, dtype)))
        identity = -0.0 if rule is rules.SUM and working.is_float else rule.identity(working.dtype)
        operands = [astype(context, tile, working).token, context.scalar(Static(identity), working)]
        pair = handles.emit(context, operations.SCAN, operands, [working] * 2, axis=along, name=rule.name)
        (tile,) = handles.collect(context, context.call(rule.combine, list(map(Scalar, pair))), tile.shape)
        return astype(context, tile, result)

    return running


_EXTREMES = rules.MIN, rules.MAX, rules.NANMIN, rules.NANMAX, rules.ARGMIN, rules.ARGMAX
BY_NAME = {
    **{rule.name: _total(rule) for rule in (rules.SUM, rules.PROD, rules.MEAN)},
    **{rule.name: _extreme(rule) for rule in (*_EXTREMES, rules.ANY, rules.ALL, rules.COUNT_NONZERO)},
    **{rule.name: _spread(rule) for rule in (rules.VAR, rules.STD)},
    **{f"cum{rule.name}": _running(rule) for rule in (rules.SUM, rules.PROD)},
}
"""The rule for each of NumPy's functions."""
