"""Gives generated code the lines of the source that it stands for."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from types import CodeType

_NO_COLUMNS = 0x80 | 13 << 3
"""Begins an entry of CPython's location table that has only a line. Its low bits count the code units, less one."""
_MAX_UNITS = 8


def with_lines(code: CodeType, lines: Sequence[int]) -> CodeType:
    """Return code whose line `n` has become `lines[n - 1]`. This is far quicker than changing a syntax tree."""
    table = bytearray()
    first = previous = lines[code.co_firstlineno - 1]
    starts: list[tuple[int, int]] = []
    last = None
    for start, _, old in code.co_lines():
        if old and lines[old - 1] != last:
            last = lines[old - 1]
            starts.append((start // 2 if starts else 0, last))
    for (start, line), (end, _) in itertools.pairwise([*starts, (len(code.co_code) // 2, 0)]):
        for unit in range(start, end, _MAX_UNITS):
            table.append(_NO_COLUMNS | min(end - unit, _MAX_UNITS) - 1)
            delta, previous = abs(line - previous) << 1 | (line < previous), line
            while delta >= 64:
                table.append(64 | delta & 63)
                delta >>= 6
            table.append(delta)
    return code.replace(co_firstlineno=first, co_linetable=bytes(table))
