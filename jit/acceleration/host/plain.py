"""Python's own syntax for the steps of a loop that is no longer followed."""

from __future__ import annotations

from collections.abc import Sequence

from bytewarp.tracer.decode import Instruction, Op

_ARITHMETIC = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**", "matmul": "@",
    "and_": "&", "or_": "|", "xor": "^", "lshift": "<<", "rshift": ">>",
}  # fmt: skip
BINARY = _ARITHMETIC | {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
IN_PLACE = {f"i{name.rstrip('_')}": f"{symbol}=" for name, symbol in _ARITHMETIC.items()}


def statement(step: Instruction, targets: Sequence[str], arguments: Sequence[str]) -> str | None:
    """Return a statement that does a step faster than a call of `operator`'s function would, if there is one."""
    op, data = step.op, step.data
    if op is Op.OPERATOR and data in BINARY:
        return f"{targets[0]} = {arguments[0]} {BINARY[data]} {arguments[1]}"
    if op is Op.OPERATOR and data in IN_PLACE and targets[0] != arguments[1]:
        return f"{targets[0]} = {arguments[0]}; {targets[0]} {IN_PLACE[data]} {arguments[1]}"
    if op is Op.ITEM:
        return f"{targets[0]} = {arguments[0]}[{arguments[1]}]"
    if op is Op.SET_ITEM:
        return f"{arguments[0]}[{arguments[1]}] = {arguments[2]}"
    if op is Op.ATTRIBUTE:
        return f"{targets[0]} = {arguments[0]}.{data}"
    return None
