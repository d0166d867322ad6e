"""NumPy's reductions and running sums on tiles, from the descriptions in `tracer/library/reduction_rules.py`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from bytewarp.tiles import handles, indexing, operations
from bytewarp.tiles.handles import Handle, astype, element_type, map_one, partial
from bytewarp.tracer.context import Context
from bytewarp.tracer.library import reduction_rules as rules
from bytewarp.tracer.library.reduction_rules import Reduction
from bytewarp.tracer.semantics.broadcasting import normalised_axes, one_axis
from bytewarp.tracer.semantics.slicing import is_none
from bytewarp.tracer.values.abstract import NONE, Abstract, Scalar, Static


def _state(leaves: Any) -> Any:
    return leaves[0] if len(leaves) == 1 else tuple(leaves)


def _finished(finish: Any, cast: Any, count: Any, *leaves: Any) -> Any:
    return cast(finish(_state(leaves), count))


def _freedom(count: Any, ddof: Any) -> Any:
    return max(int(count) - ddof, 0)


def _counted_finish(finish: Any, cast: Any, ddof: Any, count: Any, *leaves: Any) -> Any:
    return _finished(finish, cast, _freedom(count, ddof), *leaves)


def _unless_nan(identity: Any, given: Any, state: Any) -> Any:
    return state if given == given else identity


def _along(
    context: Context,
    rule: Reduction,
    tile: Handle,
    axes: list[int],
    dtype: Any,
    initial: Abstract = NONE,
    ddof: Any = 0,
) -> Handle:
    """Reduce, and keep the axes."""
    working, result = rule.dtypes(tile.type.dtype, dtype)
    given, tile = tile, astype(context, tile, element_type(working))
    if rule.is_centered:
        mean = rules.NANMEAN if rule.skips_nan else rules.MEAN
        tile = map_one(
            context, np.subtract, tile, _along(context, mean, given if rule.skips_nan else tile, axes, working)
        )
    identity = rule.identity(working)
    identities = identity if isinstance(identity, tuple) else (identity,)
    position = indexing.flat_positions(context, tile.shape, axes) if len(identities) > 1 else 0
    states = handles.map_all(context, rule.element, [tile, position])
    if rule.skips_nan:
        states = [map_one(context, partial(_unless_nan, identity), given, *states)]
    kinds = [state.type for state in states]
    operands = [state.token for state in states] + list(map(context.scalar, map(Static, identities), kinds))
    pair = [Scalar(leaf) for leaf in handles.emit(context, operations.REDUCE, operands, kinds * 2, axes=tuple(axes))]
    merged = context.call(rule.combine, [_state(pair[: len(kinds)]), _state(pair[len(kinds) :])])
    shape = tuple(1 if axis in axes else extent for axis, extent in enumerate(tile.shape))
    states = handles.collect(context, merged, shape)
    if not is_none(initial):
        states = [map_one(context, rule.combine, context.call(working.type, [initial]), *states)]
    if rule.skips_nan:
        counts = _along(context, rules.COUNT_NONZERO, map_one(context, np.equal, given, given), axes, None)
        return map_one(context, partial(_counted_finish, rule.finish, result.type, ddof), counts, *states)
    count = context.call(_freedom, [math.prod(tile.shape[axis] for axis in axes), ddof])
    return map_one(context, partial(_finished, rule.finish, result.type, count), *states)


def reduce(context: Context, tile: Handle, reduction: Abstract, axis: Abstract, *options: Abstract) -> Handle:
    """Do `BlockArray.__kernel_reduce__`."""
    dtype, keepdims, initial, ddof = options
    axes = sorted(normalised_axes(context, axis, tile.ndim))
    rule, wanted = context.static(reduction, "a reduction"), context.static(dtype, "a dtype")
    reduced = _along(context, rule, tile, axes, wanted, initial, ddof)
    if context.static(keepdims, "keepdims"):
        return reduced
    return handles.transpose(context, reduced, [each for each in range(tile.ndim) if each not in axes])


def running(context: Context, tile: Handle, ufunc: Abstract, axis: Abstract, dtype: Abstract) -> Handle:
    """Return the running sums or products along an axis."""
    rule, along = rules.OF_UFUNCS[context.static(ufunc, "a ufunc")], one_axis(context, axis, tile.ndim)
    working, result = map(element_type, rule.dtypes(tile.type.dtype, context.dtype(dtype)))
    identity = -0.0 if rule is rules.SUM and working.is_float else rule.identity(working.dtype)
    operands = [astype(context, tile, working).token, context.scalar(Static(identity), working)]
    pair = handles.emit(context, operations.SCAN, operands, [working] * 2, axis=along, name=rule.name)
    (tile,) = handles.collect(context, context.call(rule.combine, list(map(Scalar, pair))), tile.shape)
    return astype(context, tile, result)
