"""The ways in which a GPU's lanes divide an iteration. Each lane repeats the rest, and a proof keeps them apart."""

from __future__ import annotations

import operator
from typing import Any

from bytewarp.errors import CompileError
from bytewarp.tracer import types
from bytewarp.tracer.exact.dialect import operate
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.semantics import array_values, broadcasting, elements, gathers
from bytewarp.tracer.semantics.mixed import TakesMixed
from bytewarp.tracer.values.abstract import NONE, Abstract, Array, Iterator, Static, nested

COLUMNS = "columns"
"""In place of an inner loop: the lanes share the last axis of every slice that the loop writes."""
TOO_WIDE = "a row has more elements than there are lanes"


def _is_global(value: Abstract) -> bool:
    return isinstance(value, Array) and value.source is None and value.pointer.type is types.GLOBAL


@Primitive
def share(context: Any, steps: Abstract, lane: Abstract, lanes: Abstract) -> Any:
    """Return one lane's part of a range. Lanes would each have their own copy of an array or list that they fill."""
    arrays = [it for value in context.frame.registers.values() for it in nested(value) if isinstance(it, Array)]
    if not all(map(_is_global, arrays)) or not all(isinstance(it.content, Iterator) for it in context.heap.values()):
        raise CompileError("an iteration has arrays of its own")
    return context.call(_every_nth, [steps, lane, lanes])


def _every_nth(steps: range, lane: int, lanes: int) -> range:
    return range(steps.start + lane * steps.step, steps.stop, steps.step * lanes)


@TakesMixed
def set_item(
    context: Any, owner: Abstract, index: Abstract, value: Abstract, is_update: Static, *place: Abstract
) -> Abstract:
    """Do `owner[index] = value`. In an argument, a lane writes its own column of a slice, and the first an element."""
    if not _is_global(owner) or gathers.has_index_arrays(context, index):
        context.call(operate, [operator.setitem, owner, index, value])
    elif isinstance(view := context.call(operate, [operator.getitem, owner, index]), Array):
        if not is_update.value:  # Or `update` has written the view already.
            _write_column(context, operator.setitem, view, value, place)
    else:
        context.call(_in_first_lane, [owner, index, value, *place])
    return NONE


def _in_first_lane(owner: Any, index: Any, value: Any, lane: int, lanes: int) -> None:
    if lane == 0:
        operate(operator.setitem, owner, index, value)


@TakesMixed
def update(context: Any, function: Abstract, target: Abstract, value: Abstract, *place: Abstract) -> Abstract:
    """Do an in-place operator, likewise. A matrix product is not elementwise."""
    if isinstance(target, Array) and _is_global(target) and context.static(function, "this") is not operator.imatmul:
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


def _in_own_column(write: Any, target: Any, value: Any, lane: int, lanes: int) -> None:
    array_values.require(target.shape[-1] <= lanes, TOO_WIDE)
    if lane < target.shape[-1]:
        if write is operator.setitem:
            operate(write, _column(target, lane), ..., _column(value, lane))
        else:
            operate(write, _column(target, lane), _column(value, lane))


@TakesMixed
def _column(context: Any, value: Abstract, lane: Abstract) -> Abstract:
    """Return `value[..., lane : lane + 1]` with a constant last extent, or a number as it is."""
    if not isinstance(value, Array):
        return value
    moved = elements.moved(context, value, [(context.index(lane), value.strides[-1])])
    return moved.restrided((*value.shape[:-1], Static(1)), value.strides)
