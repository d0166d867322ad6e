"""The ways in which a GPU's lanes divide an iteration. Each lane repeats the rest, and a proof keeps them apart.

A `lane` is a tuple of coordinates, within the shape `lanes`.
"""

from __future__ import annotations

import functools
import operator
from typing import Any

from bytewarp.errors import CompileError
from bytewarp.tracer import types
from bytewarp.tracer.context import Demand
from bytewarp.tracer.exact.dialect import operate
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.semantics import array_values, broadcasting, elements, gathers
from bytewarp.tracer.semantics.mixed import TakesMixed
from bytewarp.tracer.values.abstract import NONE, Abstract, Array, Iterator, Method, Static, nested

COLUMNS = "columns"
"""In place of an inner loop: the lanes share the last axes of every slice that the loop writes."""
TOO_WIDE = "a lane needs more than its own column"


def is_global(value: Abstract) -> bool:
    return isinstance(value, Array) and value.source is None and value.pointer.type is types.GLOBAL


@Primitive
def share(context: Any, steps: Abstract, lane: Abstract, lanes: Abstract) -> Any:
    """Return one lane's part of a range. Lanes would each have their own copy of an array or list that they fill."""
    arrays = [it for value in context.frame.registers.values() for it in nested(value) if isinstance(it, Array)]
    if not all(map(is_global, arrays)) or not all(isinstance(it.content, Iterator) for it in context.heap.values()):
        raise CompileError("an iteration has arrays of its own")
    return context.call(_every_nth, [steps, lane, lanes])


def _every_nth(steps: range, lane: Any, lanes: Any) -> range:
    return range(steps.start + lane[0] * steps.step, steps.stop, steps.step * lanes[0])


@TakesMixed
def set_item(
    context: Any, owner: Abstract, index: Abstract, value: Abstract, is_update: Static, *place: Abstract
) -> Abstract:
    """Do `owner[index] = value`. In an argument, a lane writes its own column of a slice, and the first an element."""
    if gathers.is_mask(index):
        if not is_global(owner):
            raise CompileError("lanes cannot share a mask of a temporary array")
        whole = context.array(owner, "this").shape
        context.call(gathers.require_mask_shape, [index, whole])
        value = broadcasting.broadcast(context, value, whole) if isinstance(value, Array) else value
        context.call(_where_set, [owner, index, value, *place])
    elif not is_global(owner) or gathers.has_index_arrays(context, index):
        context.call(operate, [operator.setitem, owner, index, value])
    elif isinstance(view := context.call(operate, [operator.getitem, owner, index]), Array):
        if not is_update.value:  # Or `update` has written the view already.
            _write_column(context, operator.setitem, view, value, place)
    else:
        context.call(_in_first_lane, [owner, index, value, *place])
    return NONE


def _where_set(owner: Any, mask: Any, value: Any, lane: Any, lanes: Any) -> None:
    array_values.require(owner.ndim <= len(lane), "lanes must share every axis of a mask")
    if _lies_within(owner.shape, lane, lanes) and elements.element(mask, lane[-owner.ndim :]):
        operate(operator.setitem, _column(owner, lane), ..., _column(value, lane))


def _in_first_lane(owner: Any, index: Any, value: Any, lane: Any, lanes: Any) -> None:
    if _lies_within((), lane, lanes):
        operate(operator.setitem, owner, index, value)


@TakesMixed
def update(context: Any, function: Abstract, target: Abstract, value: Abstract, *place: Abstract) -> Abstract:
    """Do an in-place operator, likewise. A matrix product is not elementwise."""
    if isinstance(target, Array) and is_global(target) and context.static(function, "this") is not operator.imatmul:
        _write_column(context, function, target, value, place)
        return target
    result: Abstract = context.call(operate, [function, target, value])
    return result


def _write_column(context: Any, write: Any, target: Array, value: Abstract, place: tuple[Abstract, ...]) -> None:
    if broadcasting.is_array_like(context, value):
        value = context.plain(value)
        if not isinstance(value, Array) or value.ndim > target.ndim:
            raise CompileError("lanes cannot share this assignment")
        value = broadcasting.broadcast(context, value, target.shape)
    context.call(_in_own_column, [write, target, value, *place])


@TakesMixed
def _lies_within(context: Any, shape: Abstract, lane: Abstract, lanes: Abstract) -> Abstract:
    """Say whether a lane has a place in a shape, which is taken to have further axes of 1 at its front."""
    places, counts = context.unpack(lane), context.unpack(lanes)
    extents = [*[Static(1)] * len(places), *context.unpack(shape)][-len(places) :]
    tests = [context.call(_is_before, list(axis)) for axis in zip(places, extents, counts, strict=True)]
    found: Abstract = functools.reduce(functools.partial(context.operate, "and_"), tests)
    return found


def _is_before(place: int, extent: int, count: int) -> bool:
    array_values.require(extent <= count, TOO_WIDE)
    return place < extent


def _in_own_column(write: Any, target: Any, value: Any, lane: Any, lanes: Any) -> None:
    if _lies_within(target.shape, lane, lanes):
        if write is operator.setitem:
            operate(write, _column(target, lane), ..., _column(value, lane))
        else:
            operate(write, _column(target, lane), _column(value, lane))


@TakesMixed
def _column(context: Any, value: Abstract, lane: Abstract) -> Abstract:
    """Return the lane's part of an array, with constant extents of 1 on the shared axes; or a number as it is."""
    if not isinstance(value, Array):
        return value
    steps = list(zip(map(context.index, context.unpack(lane)[::-1]), value.strides[::-1], strict=False))
    shape = *value.shape[: value.ndim - len(steps)], *[Static(1)] * len(steps)
    return elements.moved(context, value, steps).restrided(shape, value.strides)


def own_element(context: Any, array: Array, site: Any) -> Array | None:
    """Keep only the lane's element of an expression in the loop's own code. Reading any other fails."""
    lane, part_site = context.frame.registers.get("_lane"), site and site._replace(function="a lane's element")
    is_written = (Demand.KEEP, part_site) in context.demands
    if lane is None or is_written or array.ndim > len(context.unpack(lane)) or array_values.as_unfinished(array):
        return None
    own = context.call(_element_of_lane, [array, lane])
    return array_values.new_array(context, array.shape, Method((Static(_if_own), own)), part_site)


def _element_of_lane(array: Any, lane: Any) -> Any:
    index, is_inside = lane[:0], True
    for place, extent in zip(lane[-array.ndim :], array.shape, strict=True):
        index = *index, place * (extent != 1)
        is_inside &= index[-1] < extent
    return index, elements.element(array, index) if is_inside else array.dtype.type(0)


def _if_own(own: Any, *index: int) -> Any:
    array_values.require(index == own[0], TOO_WIDE)
    return own[1]
