"""NumPy's broadcasting, and the two ways to apply a function of numbers to arrays: by element and along axes.

The rules for shapes and axes see only extents, so they serve arrays that are held in any way.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from bytewarp.errors import CompileError, Location
from bytewarp.tracer import types
from bytewarp.tracer.context import Context
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.semantics import elements, text
from bytewarp.tracer.semantics.array_values import (
    SHORT_AXIS,
    Shape,
    is_sequence,
    known_shape,
    new_array,
    pointers_in,
    require,
    reused,
    to_array,
)
from bytewarp.tracer.semantics.conversion import choose
from bytewarp.tracer.semantics.slicing import require_lengths
from bytewarp.tracer.values.abstract import (
    TRUE,
    Abstract,
    Array,
    Expression,
    Maybe,
    Mixed,
    NumberOrArray,
    Partial,
    Scalar,
    Static,
    Tuple,
    from_ssa,
    lift,
    nested,
)
from bytewarp.tracer.values.describe import is_block_array

_ONE = Static(1)


def block_method(context: Context, name: str, values: Sequence[Abstract]) -> Abstract | None:
    """Return a method of `BlockArray`'s protocol, bound to the first of the values that is one."""
    for value in values:
        held = value.items[1] if isinstance(value, (Maybe, NumberOrArray)) else value
        if is_block_array(held, context.heap):
            return context.special(held, f"__kernel_{name}__")
    return None


def _is_one(extent: Abstract) -> bool:
    return isinstance(extent, Static) and extent.value == 1


def _are_same(left: Abstract, right: Abstract) -> bool:
    """Say whether two extents are known to be equal."""
    if isinstance(left, Scalar) and isinstance(right, Scalar):
        return left.ssa is right.ssa
    return isinstance(left, Static) and isinstance(right, Static) and left.value == right.value


def _stretches(context: Context, have: Abstract, want: Abstract) -> Abstract:
    """Say whether an axis can be broadcast to an extent."""
    if _are_same(have, want) or _is_one(have):
        return TRUE
    return context.operate("or_", context.operate("eq", have, want), context.operate("eq", have, 1))


def _require_all(context: Context, conditions: Sequence[Abstract], *message: Any) -> None:
    if conditions := [condition for condition in conditions if condition is not TRUE]:
        holds = functools.reduce(functools.partial(context.operate, "and_"), conditions)
        context.call(require, [holds, text.concatenate(context, map(lift, message))])


def common_shape(context: Context, shapes: Sequence[Shape]) -> tuple[Abstract, ...]:
    """Return the shape to which all of these broadcast. If there is none, the error names them."""
    common: list[Abstract] = []
    conditions = []
    for extents in itertools.zip_longest(*map(reversed, shapes), fillvalue=_ONE):
        require_lengths(extents)
        result, *others = sorted(extents, key=lambda extent: (_is_one(extent), not isinstance(extent, Static)))
        for other in others:
            if not (isinstance(result, Static) or _is_one(other) or _are_same(result, other)):
                result = choose(context, context.truth(context.operate("eq", result, 1)), other, result)
            conditions.append(_stretches(context, other, result))
        common.insert(0, result)
    shown = [piece for shape in shapes for piece in (" and ", tuple(shape))][1:]
    _require_all(context, conditions, "cannot broadcast shapes ", *shown, " together")
    return tuple(common)


def stretched(context: Context, array: Array, shape: Shape) -> Array:
    """Return the view of an array with a shape to which it is known to broadcast."""
    repeats = array.ndim < len(shape) or sum(map(_is_one, array.shape)) > sum(map(_is_one, shape))
    if repeats and any(isinstance(part, Static) and part.value is _reduce_at for part in nested(array)):
        array = context.array(context.call(reused, [array]), "this")
    strides: list[Abstract] = []
    for have, want, stride in zip(array.shape[::-1], shape[::-1], array.strides[::-1], strict=False):
        if not _are_same(have, want):
            stride = elements.scaled(
                context, stride, context.cast(context.truth(context.operate("ne", have, 1)), types.I64)
            )
        strides.insert(0, stride)
    return array.restrided(shape, [Static(0)] * (len(shape) - len(strides)) + strides)


def broadcast(context: Context, array: Array, shape: Shape) -> Array:
    """Return the view of an array with another shape. As in assignment, it may have leading axes of 1 to spare."""
    require_lengths((*array.shape, *shape))
    pairs = itertools.zip_longest(array.shape[::-1], shape[::-1], fillvalue=_ONE)
    conditions = [_stretches(context, have, want) for have, want in pairs]
    _require_all(context, conditions, "cannot broadcast shape ", array.shape, " to ", tuple(shape))
    return stretched(context, array, shape)


@Primitive
def broadcast_shapes(context: Context, *shapes: Abstract) -> tuple[Abstract, ...]:
    """Do `common_shape`."""
    return common_shape(context, [context.unpack(shape) for shape in shapes])


@Primitive
def broadcast_to(context: Context, array: Abstract, shape: Abstract) -> Array:
    """Do `broadcast`."""
    return broadcast(context, to_array(context, array), context.unpack(shape))


def is_array_like(context: Context, value: Abstract) -> bool:
    """Say whether a function of numbers applies to a value element by element."""
    if isinstance(value, (Scalar, Mixed)):
        return False
    value = context.plain(value)
    return bool(value.ndim) if isinstance(value, Array) else is_sequence(context, value)


@Primitive
def _apply(context: Context, function: Abstract, operands: Tuple, *index: Abstract) -> Abstract:
    """Compute one element from arrays of one shape, and numbers."""
    numbers = [
        elements.load(context, elements.at(context, operand, index)) if isinstance(operand, Array) else operand
        for operand in operands.items
    ]
    return context.call(function, numbers)


def map_elements(
    context: Context, function: Any, operands: Sequence[Abstract], site: Location | None = None
) -> Abstract:
    """Apply a function of numbers to arrays, sequences and numbers, with broadcasting. Its result gives the dtype."""
    if method := block_method(context, "map", operands):
        return context.call(method, [function, *operands])
    values = [
        to_array(context, operand) if is_array_like(context, operand) else _number(context, operand)
        for operand in operands
    ]
    shapes = [value.shape for value in values if isinstance(value, Array)]
    if not shapes:
        return context.call(function, values)
    for shape in shapes:
        known_shape(context, shape, SHORT_AXIS)
    shape = common_shape(context, shapes)
    values = [stretched(context, value, shape) if isinstance(value, Array) else value for value in values]
    return new_array(context, shape, Partial((Static(_apply), lift(function), Tuple(values)), ()), site)


def _number(context: Context, operand: Abstract) -> Abstract:
    return context.number(operand) if isinstance(operand, Array) else operand


@Primitive
def elementwise(context: Context, function: Abstract, *operands: Abstract) -> Abstract:
    """Do `map_elements`."""
    return map_elements(context, function, operands)


def aligned_operands(context: Context, array: Array) -> tuple[Array, ...] | None:
    """Return the arrays from whose elements at the same index an elementwise expression is computed, if it is one."""
    function = array.source.items[0] if isinstance(array.source, Expression) else None
    if not (isinstance(function, Partial) and getattr(function.items[0], "value", None) is _apply):
        return None
    applied, operands = function.items[1:]
    if pointers_in(applied):  # A closure reads arrays of its own, at any index.
        return None
    return tuple(_seen_through(context, array, it) for it in context.unpack(operands) if isinstance(it, Array))


def _seen_through(context: Context, view: Array, operand: Array) -> Array:
    """Slice and transpose an operand as `view` slices and transposes the expression."""

    def composed(stride: Abstract) -> Abstract:
        moves = [(context.scalar(elements.step_along(stride, axis)), own) for axis, own in enumerate(operand.strides)]
        steps = [from_ssa(elements.distance(context, moves, axis), True) for axis in range(len(operand.starts) or 1)]
        return Tuple(steps) if len(steps) > 1 else steps[0]

    first = elements.at(context, operand, view.starts)
    return first.restrided(view.shape, map(composed, view.strides))


def normalised_axes(context: Context, axis: Abstract, ndim: int) -> list[int]:
    """Return the axes that an `axis` argument names, counted from the start: all of them for None."""
    given = context.static(axis, "the axis")
    axes = list(range(ndim)) if given is None else list(given) if isinstance(given, (tuple, list)) else [given]
    for each in axes:
        if not hasattr(each, "__index__") or not -ndim <= each < ndim:
            raise CompileError(f"axis {each!r} is out of bounds for an array of {ndim} dimensions")
    axes = [int(each) % ndim for each in axes]
    if len(set(axes)) < len(axes):
        raise CompileError(f"the axes {given} name one axis twice")
    return axes


def one_axis(context: Context, axis: Abstract, ndim: int) -> int:
    if not hasattr(context.static(axis, "the axis"), "__index__"):
        raise CompileError("this takes one axis, as an int")
    return normalised_axes(context, axis, ndim)[0]


@Primitive
def _reduce_at(context: Context, reducer: Abstract, outer: Array, inner: Array, *index: Abstract) -> Abstract:
    first = elements.at(context, outer, index)
    return context.call(reducer, [first.restrided(inner.shape, inner.strides)])


@Primitive
def reduce_axes(context: Context, reducer: Abstract, array: Abstract, axis: Any = None, keepdims: Any = False) -> Any:
    """Return `reducer(view)` for each view of just the given axes: an array, or one number if no axis is left."""
    whole = to_array(context, array)
    axes = sorted(normalised_axes(context, axis, whole.ndim))
    left = [each for each in range(whole.ndim) if each not in axes or context.static(keepdims, "keepdims")]
    inner = whole.restrided([whole.shape[each] for each in axes], [whole.strides[each] for each in axes])
    if not left:
        return context.call(reducer, [inner])
    shape = [_ONE if each in axes else whole.shape[each] for each in left]
    outer = whole.restrided(shape, [Static(0) if each in axes else whole.strides[each] for each in left])
    return new_array(context, shape, Partial((Static(_reduce_at), reducer, outer, inner), ()))
