"""Containers take an item to equal itself without asking `==`, which shows for a nan.

A run-time number has no identity, so the tracer works out what it can, and a check catches the rest.
"""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from bytewarp.tracer.context import Context
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.values.abstract import Abstract, Reference, Scalar, Static, number_type, parts

_RECENT_OPERATIONS = 256


def are_identical(context: Context, left: Abstract, right: Abstract) -> bool | None:
    """Return `left is right` as far as it matters to `same_item`, or None if the tracer cannot tell."""
    if context.options.rules.unifies:  # Numba compares by value alone.
        return False
    if left is right:
        return True
    if isinstance(left, Reference) and isinstance(right, Reference):
        return left.key == right.key
    if isinstance(left, Static) and isinstance(right, Static):
        return left.value is right.value
    numbers = [number_type(left), number_type(right)]
    known = {number for number in numbers if number is not None}
    if len(known) > 1 or any(not number.type.is_float for number in known):
        return False
    return False if _is_new(context, left) and _is_new(context, right) else None


def _is_new(context: Context, value: Abstract) -> bool:
    """Say whether a value is a constant or has just been computed, and so is not another name for an older one."""
    leaf = parts(value)[0]
    if not isinstance(leaf, Scalar):
        return isinstance(leaf, Static)
    recent = itertools.islice(reversed(context.block.operations), _RECENT_OPERATIONS)
    return any(leaf.ssa in it.results and it.opcode not in (ops.CALL, ops.SELECT) for it in recent)


def same_item(left: Any, right: Any, identical: bool | None) -> bool:
    """Device Python: `left is right or left == right`."""
    if identical or left == right:
        return True
    if identical is None and isinstance(left, (float, complex, np.generic)):
        if left != left and isinstance(right, (float, complex, np.generic)) and right != right:
            raise ValueError("a container holds a nan, and a kernel cannot tell if it is the same object as this nan")
    return False
