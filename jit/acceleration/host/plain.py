"""Python's own syntax for the steps of a loop that is no longer followed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from bytewarp.tracer.decode import Instruction, Op
from bytewarp.tracer.decode.program import ARITHMETIC

BINARY = ARITHMETIC | {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}


NESTING = frozenset({Op.CONSTANT, Op.LOAD, Op.GLOBAL, Op.ATTRIBUTE, Op.ITEM, Op.OPERATOR, Op.CALL, Op.TUPLE, Op.SLICE})
"""The steps whose expression evaluates each argument once, from left to right."""
MAX_NESTED_LENGTH = 300


class Subexpression(NamedTuple):
    """A temporary's expression, which waits to become a part of the step that uses it."""

    register: str
    text: str
    dying: set[str]
    """The registers that are dead once it has been evaluated."""


def expression(step: Instruction, arguments: Sequence[str]) -> str | None:
    """Return what does a step faster than a call of `operator`'s function would, if anything does."""
    if step.op is Op.OPERATOR and step.data in BINARY:
        return f"{arguments[0]} {BINARY[step.data]} {arguments[1]}"
    if step.op is Op.ITEM:
        return f"{arguments[0]}[{arguments[1]}]"
    if step.op is Op.SET_ITEM:
        return f"{arguments[0]}[{arguments[1]}] = {arguments[2]}"
    if step.op is Op.ATTRIBUTE:
        return f"{arguments[0]}.{step.data}"
    return None
