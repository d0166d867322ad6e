"""Carries the variables that hold arrays from one iteration to the next, and out of a kernel. Mostly device Python.

A variable ends each iteration in one of its *homes*: the arrays with which it and its like began, and as many buffers.
So `x = x + step` works at any size, and the host can tell which object a variable holds after `a, b = b, a`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from bytewarp.errors import CompileError
from bytewarp.tracer import types
from bytewarp.tracer.context import Context
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.semantics.assignment import overlaps
from bytewarp.tracer.semantics.slicing import address_of
from bytewarp.tracer.values.abstract import Abstract, Array, Choice, Reference, Tuple
from bytewarp.tracer.values.flatten import flatten


def settle(values: Any, homes: Any) -> Any:
    """Return each value as one of its homes, and then each one's place among those.

    Variables of one shape and dtype have the same homes, of which the second half are the buffers.
    """
    _refuse_shared(values, homes)
    places = [_place_of(value, own) for value, own in zip(values, homes, strict=True)]
    for number, (value, own) in enumerate(zip(values, homes, strict=True)):
        if places[number] < 0:
            buffers, free = own[len(own) // 2 :], 0
            while _is_held(buffers[free], homes, places):
                free += 1
            assert value.shape == buffers[0].shape
            buffers[free][...] = value
            places[number] = len(buffers) + free
    return (*[own[place] for own, place in zip(homes, places, strict=True)], *places)


def _is_held(buffer: Any, homes: Any, places: Any) -> bool:
    for own, place in zip(homes, places, strict=True):
        if place >= 0 and address_of(own[place]) == address_of(buffer):
            return True
    return False


def _cases(value: Abstract) -> Sequence[Abstract]:
    """Return the arrays that a value may be. One that is a view of a choice is refused."""
    if not isinstance(value, Array) or not isinstance(value.source, Choice):
        return [value]
    whole = Array.over(value.source, value.shape, value.dtype)
    is_whole = flatten((*value.starts, *value.strides), {}) == flatten((*whole.starts, *whole.strides), {})
    return value.source.items[1:] if is_whole else [value]


@Primitive
def _refuse_shared(context: Context, values: Tuple, homes: Any) -> None:
    """Two variables that hold one new array would each get a copy of it."""
    seen: set[Any] = set()
    local: list[Abstract] = []
    for value, own in zip(values.items, homes.items, strict=True):
        marks, model = set[Any](), own.items[0]
        for case in _cases(value):
            if not isinstance(case, Array) or (case.dtype, case.ndim) != (model.dtype, model.ndim):
                raise CompileError(f"a variable holds {context.describe(model)}, and later {context.describe(case)}")
            space = None if case.source else case.pointer.type
            if (
                isinstance(case.source, Choice)
                or space is types.GENERIC
                or (space is types.LOCAL and case is not value)
            ):
                raise CompileError("a variable holds one of several arrays")
            if isinstance(case.source, Reference):
                marks |= {case.source.key, *context.heap[case.source.key].ambiguous}
            elif case.source is not None:
                marks.add(getattr(case.source, "tag", None))
            elif space is types.LOCAL:
                context.call(_assert_apart, [value, tuple(local)])
                local.append(value)
        if marks & seen:
            raise CompileError("two variables may hold the same new array")
        seen |= marks


def _assert_apart(value: Any, others: Any) -> None:
    assert not overlaps(value, others)


@Primitive
def _place_of(context: Context, value: Array, homes: Abstract) -> Any:
    """Return which of the `homes` a view of an argument is, or -1 for a new array."""
    if isinstance(value.source, Choice):
        return context.call(_place_of_chosen, [value.source.items[0], value.source.items[1:], homes])
    return context.call(_find, [value, homes]) if value.source is None and value.pointer.type is types.GLOBAL else -1


def _place_of_chosen(code: int, arrays: Any, homes: Any) -> Any:
    for number, array in enumerate(arrays[:-1]):
        if code == number:
            return _place_of(array, homes)
    return _place_of(arrays[-1], homes)


def _find(view: Any, homes: Any) -> int:
    for place, home in enumerate(homes):
        if address_of(view) == address_of(home) and view.shape == home.shape and view.strides == home.strides:
            return place
    raise AssertionError("a variable holds a view of another array")
