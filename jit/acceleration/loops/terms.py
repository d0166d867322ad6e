"""Gives each iteration a block, whose threads share the terms of its long reductions and each repeat the rest.

They hold the same numbers throughout, so they take the same branches, and the first writes to the arguments for all.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

import bytewarp as bw
from bytewarp.acceleration.loops.lanes import TOO_WIDE, is_global
from bytewarp.errors import CompileError
from bytewarp.tracer import types
from bytewarp.tracer.decode import Instruction, Op
from bytewarp.tracer.decode.program import IN_PLACE
from bytewarp.tracer.exact import arrays
from bytewarp.tracer.exact.dialect import is_library, operate
from bytewarp.tracer.library import reduction_rules as rules
from bytewarp.tracer.library.reductions import Team, reduce_whole
from bytewarp.tracer.semantics import array_values, broadcasting, gathers
from bytewarp.tracer.semantics.elements import element
from bytewarp.tracer.semantics.rules import CAPACITY
from bytewarp.tracer.values.abstract import (
    NONE,
    Abstract,
    Array,
    Choice,
    Method,
    NumberOrArray,
    Partial,
    Proxy,
    Static,
    lift,
)
from bytewarp.tracer.values.describe import class_of

_RULES: dict[Any, rules.Reduction] = {
    function: getattr(rules, name.upper())
    for name in "sum prod min max mean var std any all argmin argmax".split()
    for function in (getattr(np, name), getattr(np.ndarray, name))
} | {np.amin: rules.MIN, np.amax: rules.MAX, np.count_nonzero: rules.COUNT_NONZERO}
_RULES[np.linalg.norm] = rules.STD._replace(name="norm", is_centered=False, finish=lambda total, _: np.sqrt(total))
_PRODUCTS = (operator.matmul, np.matmul, np.dot, np.ndarray.dot)


def _together(rule: rules.Reduction, where: Any, values: Any) -> Any:
    team = Team(bw.thread_idx.x, bw.block_dim.x, bw.block.reduce)
    return reduce_whole(rule, values, where=where, team=team)


def _terms_of_product(a: Any, b: Any) -> Any:
    array_values.require(a.shape[-1] == b.shape[0], "the shapes do not match")
    return a * b if b.ndim == 1 else a * b.T


def reduction(context: Any, function: Any, values: Sequence[Abstract], keywords: dict[str, Abstract]) -> Any:
    """Trace a reduction or a product with a few results, if it is long. Return None to leave it to each thread."""
    array, axis, reducer = values[0], keywords.get("axis", NONE), _RULES.get(function)
    if not isinstance(array, Array) or not (
        function in _PRODUCTS or arrays.KINDS.get(function) in ("reduce", "product")
    ):
        return None
    is_plain = reducer is not None and not keywords.keys() - {"axis", "keepdims"}
    if function in _PRODUCTS and isinstance(other := values[1], Array) and array.ndim + other.ndim <= 3:
        array, axis = context.call(_terms_of_product, values), Static(-1)
        reducer, is_plain = rules.SUM, array.dtype.char in "fdFD"
    elif len(values) > 1 and is_plain:
        axis, is_plain = (axis, False) if function is np.linalg.norm else (values[1], True)
    axes = broadcasting.normalised_axes(context, axis, array.ndim)
    known = functools.partial(array_values.known_shape, context, limit=array_values.SHORT_AXIS)
    left = known([extent for at, extent in enumerate(array.shape) if at not in axes])
    if left is None or not 0 < math.prod(left) <= array_values.SMALL or known([array.shape[at] for at in axes]):
        return None
    if not is_plain:
        context.call(array_values.require, [context.call(_is_short, [array]), TOO_WIDE])
        return None
    total = Partial(map(lift, (_together, reducer, None)), ())
    # So few results are computed at once, and so by all the threads in step.
    result = context.call(broadcasting.reduce_axes, [total, array, axis, keywords.get("keepdims", Static(False))])
    is_count = function is np.count_nonzero and axis is NONE
    return context.call(type(np.count_nonzero(np.ones(1))), [result]) if is_count else result


def _is_short(array: Any) -> bool:
    return bool(array.size <= CAPACITY)


class _Selection:
    """Stands for `values[mask]`, which a thread has no room to list, in elementwise steps and whole reductions."""

    def __init__(self, values: Any, mask: Any) -> None:
        self.values, self.mask = values, mask

    def __bool__(self) -> bool:
        raise TypeError

    def count(self) -> int:
        return int(_together(rules.COUNT_NONZERO, None, self.mask))

    def reduce(self, rule: rules.Reduction) -> Any:
        return _together(rule, self.mask, self.values)


def _same(one: Any, other: Any, *index: int) -> Any:
    array_values.require(element(one, index) == element(other, index), TOO_WIDE)
    return element(one, index)


def _elementwise(function: Any, *operands: Any) -> _Selection:
    first, *others = [it.mask for it in operands if isinstance(it, _Selection)]
    for other in others:
        gathers.require_mask_shape(other, first.shape)
        first = array_values.lazy(first.shape, functools.partial(_same, first, other))
    return _Selection(operate(function, *[it.values if isinstance(it, _Selection) else it for it in operands]), first)


def _on_selection(context: Any, function: Any, values: Sequence[Abstract]) -> Any:
    rule, ufunc = _RULES.get(function), arrays.ufunc_of(function)
    if function is len or (rule not in (None, rules.ARGMIN, rules.ARGMAX, rules.COUNT_NONZERO) and len(values) == 1):
        return context.call(_Selection.reduce, [*values, rule]) if rule else context.call(_Selection.count, values)
    is_elementwise = type(ufunc) is np.ufunc and not ufunc.signature and (ufunc.nin, ufunc.nout) == (len(values), 1)
    if (
        not is_elementwise
        or function.__name__ in IN_PLACE
        or any(broadcasting.is_array_like(context, it) for it in values)
    ):
        raise CompileError(f"lanes cannot share {function.__name__} of what a mask selects")
    return context.call(_elementwise, [function, *values])


def _once(function: Any, *arguments: Any) -> None:
    bw.sync_threads()
    if bw.thread_idx.x == 0:
        operate(function, *arguments)
    bw.sync_threads()


def execute(context: Any, step: Instruction, arguments: Sequence[Abstract]) -> Any:
    """Trace a step that writes to an argument, or that makes or uses a selection. Return None for any other."""
    if step.op is Op.ATTRIBUTE and class_of(arguments[0], context.heap) is _Selection:
        if step.data == "size":
            return context.call(_Selection.count, arguments)
        return Method((Static(getattr(np.ndarray, step.data, None)), *arguments))
    if step.op is Op.CALL:
        callee, *values = (*arguments[0].items, *arguments[1:]) if isinstance(arguments[0], Method) else arguments
        if not is_library(function := getattr(callee, "value", None)):
            return None
        if type(function) is np.ufunc and len(values) > function.nin:
            raise CompileError("lanes cannot share a ufunc's output")
    elif step.op in (Op.OPERATOR, Op.ITEM, Op.SET_ITEM):
        name = {Op.ITEM: "getitem", Op.SET_ITEM: "setitem"}.get(step.op, step.data)
        function, values = getattr(operator, name), list(arguments)
    else:
        return None
    if any(class_of(value, context.heap) is _Selection for value in values):
        return _on_selection(context, function, values)
    if step.op is Op.ITEM and isinstance(owner := values[0], Array) and isinstance(mask := values[1], Array):
        if gathers.is_mask(mask) and mask.ndim == owner.ndim:
            context.call(gathers.require_mask_shape, [mask, owner.shape])
            return context.call(_Selection, [gathers.copied(context, it) for it in (owner, mask)])
    if step.op is Op.SET_ITEM or (step.op is Op.OPERATOR and step.data in IN_PLACE):
        return _write(context, step, function, values)
    return None


def _write(context: Any, step: Instruction, function: Any, values: Sequence[Abstract]) -> Any:
    target = values[0]
    if is_global(target):
        if step.op is not Op.SET_ITEM or not arrays.is_write_back(context, step, *values):
            context.call(_once, [function, *values])
        return NONE if step.op is Op.SET_ITEM else target
    if isinstance(target, Array):
        is_own = not isinstance(target.source, (Choice, Proxy)) and (
            target.source or target.pointer.type is types.LOCAL
        )
    else:
        is_own = (
            step.op is Op.OPERATOR and not isinstance(target, NumberOrArray) or class_of(target, context.heap) is list
        )
    if not is_own:
        raise CompileError("lanes cannot share this assignment")
    return None
