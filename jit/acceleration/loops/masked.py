"""Finds statements such as `a[m] = f(b[m], c[m])`. If `m` is a mask, each lane can do them for its own element."""

from __future__ import annotations

import collections
import operator
from typing import Any, NamedTuple

import numpy as np

from bytewarp.acceleration.loops.nest import Nest
from bytewarp.errors import CompileError
from bytewarp.tracer.decode import Block, Instruction, Op
from bytewarp.tracer.decode.program import IN_PLACE
from bytewarp.tracer.exact.dialect import operate
from bytewarp.tracer.semantics import broadcasting, gathers
from bytewarp.tracer.semantics.mixed import TakesMixed
from bytewarp.tracer.values.abstract import NONE, Abstract

_INERT = (Op.LOAD, Op.CONSTANT, Op.GLOBAL, Op.LOAD_CELL, Op.ATTRIBUTE, Op.ITEM, Op.TUPLE, Op.SLICE)


class Statement(NamedTuple):
    """The value of a store, as a tree of operators and calls."""

    selections: list[Instruction]
    """The leaves that have the store's own subscript."""
    others: list[str]
    """The registers of the other leaves."""
    calls: list[Instruction]


def statement_of(nest: Nest, block: Block, store: Instruction) -> Statement:
    uses = collections.Counter(name for step in nest.steps for name in step.arguments)
    before = block.instructions[: next(at for at, step in enumerate(block.instructions) if step is store)]
    made = {name: step for step in before for name in step.targets if name.startswith("$") and uses[name] == 1}

    def variable(register: str) -> Any:
        step = nest.made.get(register)
        return step.arguments if step and step.op is Op.LOAD else register

    found, inner, waiting = Statement([], [], []), list[Instruction](), [store.arguments[2]]
    while waiting:
        step = made.get(register := waiting.pop(), store)
        if step.op is Op.ITEM and variable(step.arguments[1]) == variable(store.arguments[1]):
            found.selections.append(step)
        elif step.op is Op.OPERATOR and step.data not in (*IN_PLACE, "matmul") or step.op is Op.CALL and not step.data:
            inner.append(step)
            waiting += step.arguments[step.op is Op.CALL :]
        else:
            found.others.append(register)
    # A selection is a copy, so nothing may change an array or the mask between it and the store.
    first = min((at for at, step in enumerate(before) if step in found.selections), default=len(before))
    if all(step in inner or step.op in _INERT and step.targets[0].startswith("$") for step in before[first:]):
        return found._replace(calls=[step for step in inner if step.op is Op.CALL])
    return Statement([], [store.arguments[2]], [])


@TakesMixed
def select(context: Any, owner: Abstract, index: Abstract) -> Abstract:
    """Do `owner[index]`, but for a mask return the whole array."""
    if not gathers.is_mask(index):
        found: Abstract = context.call(operate, [operator.getitem, owner, index])
        return found
    context.call(gathers.require_mask_shape, [index, context.array(owner, "what a mask selects from").shape])
    return owner


@TakesMixed
def require_elementwise(context: Any, index: Abstract, others: Abstract, calls: Abstract) -> Abstract:
    """With a mask, refuse a value whose other leaves are not numbers, or that calls anything but ufuncs."""
    if gathers.is_mask(index):
        for function, *arguments in map(context.unpack, context.unpack(calls)):
            callee = getattr(function, "value", None)
            if callee is not abs and not (type(callee) is np.ufunc and not callee.signature):
                raise CompileError("lanes cannot share a call on what a mask selects")
            if len(arguments) != getattr(callee, "nin", 1):
                raise CompileError("lanes cannot share a ufunc's output")
        if any(broadcasting.is_array_like(context, it) for it in context.unpack(others)):
            raise CompileError("lanes cannot share the assignment of an array through a mask")
    return NONE
