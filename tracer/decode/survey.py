"""Measures a code object without decoding it, in a hundredth of the time."""

from __future__ import annotations

import dis
import re
from types import CodeType
from typing import NamedTuple

_FOR_ITER, _EXTENDED_ARG = dis.opmap["FOR_ITER"], dis.opmap["EXTENDED_ARG"]
_BACKWARD = [number for name, number in dis.opmap.items() if "BACKWARD" in name and number < 256]
_LOOP_OPCODES = re.compile(b"[%s]" % re.escape(bytes([_FOR_ITER, *_BACKWARD])))
_SLACK = 3
"""The code units by which a prefix or an inline cache may shift a jump's target."""


class Survey(NamedTuple):
    instructions: int
    depth: int | None
    """How deeply its `for` loops nest, or None if it may have another kind of loop."""


def survey(code: CodeType) -> Survey:
    opcodes, arguments = code.co_code[::2], code.co_code[1::2]
    instructions, depth = len(opcodes) - opcodes.count(dis.opmap["CACHE"]), 0
    loops: list[range] = []
    for at in (match.start() for match in _LOOP_OPCODES.finditer(opcodes)):
        distance = arguments[at] | (arguments[at - 1] << 8 if opcodes[at - 1] == _EXTENDED_ARG else 0)
        if opcodes[at] == _FOR_ITER:
            loops.append(range(at, at + distance))
            depth = max(depth, 1 + sum(at in loop for loop in loops[:-1]))
        elif not any(abs(at + 1 - distance - loop.start) <= _SLACK for loop in loops):
            return Survey(instructions, None)
    return Survey(instructions, depth)
