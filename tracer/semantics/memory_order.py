"""Keeps a kernel from depending on a new array's order in memory, where NumPy's order may differ.

A kernel lays out every new array in C order, while NumPy follows the operands. Only `strides` can tell, and whether
`reshape` and `ravel` give a view or a copy. So an array made from operands in another order is marked as `reordered`.
What those two give for it may or may not be a view, and code whose result would depend on that is refused.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.tracer import types
from bytewarp.tracer.context import Context
from bytewarp.tracer.semantics.array_values import in_registers
from bytewarp.tracer.values import twins
from bytewarp.tracer.values.abstract import (
    Abstract,
    Array,
    Expression,
    List,
    Maybe,
    NumberOrArray,
    Reference,
    Static,
    Tuple,
)

REGROUPING: list[Any] = [np.ravel, np.reshape]
"""The functions that give a view or a copy, depending on the order. The library adds its methods to both lists."""
C_ORDERED: list[Any] = [np.ascontiguousarray, np.full, np.outer, np.dot]
"""The functions whose result is in C order, whatever their operands."""

HINT = "take its .copy() first, which is in C order"


def _step(stride: Abstract) -> tuple[int, ...] | None:
    """Return a key that sorts strides by their size, if they are known."""
    steps = stride.items if isinstance(stride, Tuple) else (stride,)
    known = tuple(abs(step.value) for step in steps if isinstance(step, Static))
    return known if len(known) == len(steps) else None


def _is_in_c_order(array: Array) -> bool:
    """Say whether NumPy's strides for an array are known to fall from axis to axis."""
    pairs = zip(array.shape, array.strides, strict=True)
    steps = [_step(stride) for extent, stride in pairs if not (isinstance(extent, Static) and extent.value == 1)]
    steps = [step for step in steps if step is None or any(step)]
    if len(steps) < 2:
        return True
    falls = all(b == (1,) or (a is not None and b is not None and a >= b) for a, b in itertools.pairwise(steps))
    return falls and not (array.layout.reordered or array.layout.repacked)


def _is_new(array: Array) -> bool:
    return array.source is not None or array.pointer.type == types.LOCAL


def reordered(array: Array) -> Array:
    return Array(array.items, array.layout._replace(reordered=array.ndim > 1))


def _arrays_in(context: Context, values: Iterable[Abstract]) -> Iterator[Array]:
    for value in values:
        held = context.heap[value.key].content if isinstance(value, Reference) else value
        if isinstance(held, Array):
            yield held
        elif isinstance(held, (Tuple, List, Maybe, NumberOrArray)):
            yield from _arrays_in(context, held.items)


def following(context: Context, result: Abstract, operands: Sequence[Abstract]) -> Abstract:
    """Mark a new array, or those of a tuple, if one of the arrays that it was made from may not be in C order."""
    if isinstance(result, Tuple) and any(isinstance(item, Array) for item in result.items):
        return result.with_items([following(context, item, operands) for item in result.items])
    if not (isinstance(result, Array) and result.ndim > 1 and _is_new(result)):
        return result
    arrays = list(_arrays_in(context, operands))
    is_view = any(it.items[0] is result.items[0] for it in arrays)
    return result if is_view or all(map(_is_in_c_order, arrays)) else reordered(result)


def after_call(context: Context, function: Any, result: Abstract, arguments: Sequence[Abstract]) -> Abstract:
    """Return the result of a call from the user's code into the library."""
    if not isinstance(result, (Array, Tuple)) or context.location is None or context.location.internal:
        return result
    if not isinstance(result, Array):
        return following(context, result, arguments)
    if any(function is it for it in REGROUPING):
        marked = [it for it in _arrays_in(context, arguments) if it.layout.reordered and it.ndim > 1]
        return _view_or_copy(context, marked[0], result) if marked else result
    if function is np.einsum or function is np.argwhere:  # These may transpose a new array.
        return reordered(result) if _is_new(result) else result
    if any(function is it for it in C_ORDERED) or (function is np.matmul and result.ndim == 2):
        return result
    return following(context, result, arguments)


def _view_or_copy(context: Context, array: Array, result: Array) -> Array:
    if isinstance(array.source, Expression):  # It is never written, or else it would have been kept.
        return reordered(result)
    if not isinstance(array.source, Reference):
        raise CompileError("NumPy may hold this array in another order than C, and then copy it here", HINT)
    copy = in_registers(context, result)
    assert isinstance(copy.source, Reference)
    twins.pair(context.heap, array.source.key, copy.source.key, context.location)
    return reordered(copy)
