"""What the 32 lanes of a warp do together.

`mask` is the set of lanes that take part. Each of them must make the same call with the same mask, unless it has
returned or lies beyond the end of the block. A shuffle from a lane that does not take part gives an arbitrary value.
An operator must be associative, and is applied in the order of the lanes. A result has the type that the operator
gives, except that bools and integers below 32 bits are added as ints.

Threads exchange numbers of one type. A variable that is a Python number on some paths and a NumPy scalar on others is
sent as their common type. If that would round the Python number, as float32 does 0.1, it is sent as a Python float.
"""

from __future__ import annotations

import operator as operators
from typing import Any

import numpy as np

from bytewarp.lowering.architecture import Architecture
from bytewarp.lowering.intrinsics.arguments import ALL_LANES, choice
from bytewarp.lowering.intrinsics.arithmetic.bits import leading_zeros
from bytewarp.lowering.intrinsics.collectives.lanes import (
    REDUCTIONS,
    WIDTHS,
    active_mask,
    all,
    any,
    ballot,
    elect,
    lane,
    match_any,
    redux,
    shuffle,
    shuffle_down,
    shuffle_up,
    shuffle_xor,
    sync,
)
from bytewarp.lowering.intrinsics.position import thread_rank
from bytewarp.tracer import types
from bytewarp.tracer.context import Context
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.semantics.array_values import in_registers
from bytewarp.tracer.semantics.mixed import unified
from bytewarp.tracer.values.abstract import Abstract, Array, Scalar, Static, number_type

__all__ = [
    "lane",
    "index",
    "lanes_below",
    "active_mask",
    "sync",
    "elect",
    "shuffle",
    "shuffle_up",
    "shuffle_down",
    "shuffle_xor",
    "ballot",
    "any",
    "all",
    "match_any",
    "match_all",
    "redux",
    "sum",
    "reduce",
    "scan",
    "exclusive_scan",
    "Group",
]

STEPS = (1, 2, 4, 8, 16)


def index() -> int:
    """Return the warp's place in its block. All lanes must call it, which lets the compiler know that they agree."""
    return int(shuffle(np.uint32(thread_rank() >> 5), 0)) & 31


def lanes_below() -> Any:
    """Return the lanes before this one, as a uint32."""
    return (np.uint32(1) << np.uint32(lane())) - 1


def match_all(value: Any, mask: Any = ALL_LANES) -> Any:
    """Say whether a real number has the same bits in every lane."""
    return bool(match_any(value, mask) == ballot(True, mask))


def highest(lanes: Any) -> Any:
    """Return the last of a set of lanes, or -1."""
    return 31 - leading_zeros(lanes)


@Primitive
def _redux_name(context: Context, value: Abstract, operator: Abstract) -> str | None:
    """Return the hardware's name for a reduction, if it has one."""
    if not (isinstance(value, Scalar) and value.type in (types.I32, types.U32) and isinstance(operator, Static)):
        return None
    names = [name for name, function in REDUCTIONS.items() if function is operator.value]
    return names[0] if names and Architecture.parse(context.options.arch).sm >= 80 else None


@Primitive
def _commutes(context: Context, value: Abstract, operator: Abstract) -> bool:
    known = (operators.add, operators.mul)
    return number_type(value) is not None and isinstance(operator, Static) and id(operator.value) in map(id, known)


@Primitive
def _as_operand(context: Context, value: Abstract, operator: Abstract) -> Abstract:
    """Return a bool or a narrow integer that is to be added as an int, an array's copy, or else the value itself."""
    if isinstance(value, Array) and value.dtype.names is None:
        return in_registers(context, value)
    kind, adds = number_type(value), isinstance(operator, Static) and operator.value is operators.add
    narrow = kind is not None and not kind.type.is_float and kind.type.bits < 32
    return context.call(int, [value]) if adds and narrow else value


def scan_present(value: Any, operator: Any, present: Any) -> Any:
    """Scan over any set of lanes. Each holds the lane before those that it has combined, and follows that one's."""
    before = np.int32(highest(present & lanes_below()))
    for _ in range(len(STEPS)):
        other, further = shuffle((value, before), lane() if before < 0 else before, present)
        if before >= 0:
            value, before = operator(other, value), further
    return value


def scan_whole(value: Any, operator: Any, mask: Any = ALL_LANES, width: int = 32) -> Any:
    """Scan over segments in which every lane is present."""
    for step in STEPS:
        if step < width:
            other = shuffle_up(value, step, mask, width)
            if lane() & width - 1 >= step:
                value = operator(other, value)
    return value


def _segment(width: int) -> Any:
    return np.uint32(ALL_LANES) if width == 32 else np.uint32((1 << width) - 1) << np.uint32(lane() & -width)


def _scan(value: Any, operator: Any, mask: Any, present: Any, width: int) -> Any:
    value = _as_operand(unified(value), operator)
    if present == _segment(width):
        return scan_whole(value, operator, mask, width)
    return scan_present(value, operator, present)


def _reduce(value: Any, operator: Any, mask: Any, width: int) -> Any:
    value = _as_operand(unified(value), operator)
    if name := _redux_name(value, operator):
        return redux(value, name, mask)
    present = ballot(True, mask)
    if present != _segment(width):
        return shuffle(scan_present(value, operator, present), highest(present), present)
    for step in STEPS:
        if step < width:
            other = shuffle_xor(value, step, mask)
            if _commutes(value, operator):
                value = operator(value, other)
            else:
                first, second = (other, value) if lane() & step else (value, other)
                value = operator(first, second)
    return value


def shift_up(inclusive: Any, initial: Any, operator: Any, present: Any) -> Any:
    """Turn an inclusive scan into an exclusive one."""
    before = highest(present & lanes_below())
    other = shuffle(inclusive, lane() if before < 0 else before, present)
    return initial if before < 0 else operator(initial, other)


def reduce(value: Any, operator: Any, mask: Any = ALL_LANES) -> Any:
    """Combine the lanes' values, and give each lane the result."""
    return _reduce(value, operator, mask, 32)


def sum(value: Any, mask: Any = ALL_LANES) -> Any:
    """Give each lane the sum of the lanes' values."""
    return _reduce(value, operators.add, mask, 32)


def scan(value: Any, operator: Any = operators.add, mask: Any = ALL_LANES) -> Any:
    """Combine the values of the lanes up to and including this one."""
    return _scan(value, operator, mask, ballot(True, mask), 32)


def exclusive_scan(value: Any, operator: Any = operators.add, initial: Any = 0, mask: Any = ALL_LANES) -> Any:
    """Combine `initial` and the values of the lanes before this one."""
    present = ballot(True, mask)
    return shift_up(_scan(value, operator, mask, present, 32), initial, operator, present)


@Primitive
def _width(context: Context, size: Abstract) -> Any:
    return choice(context, size, "the size of a group", WIDTHS)


class Group:
    """The `size` consecutive lanes that this one is among, for a power of two up to 32.

    It has `size`, `rank` and `mask`, and as methods the warp's `sync`, shuffles, votes, reductions and scans, which
    count lanes from the group's first. The groups of a warp need not call them together.
    """

    size: int
    rank: int
    mask: Any

    def __init__(self, size: int) -> None:
        self.size = _width(size)
        self.rank = lane() & size - 1
        self.mask = _segment(size)

    def sync(self) -> None:
        sync(self.mask)

    def shuffle(self, value: Any, rank: Any) -> Any:
        return shuffle(value, rank, self.mask, self.size)

    def shuffle_up(self, value: Any, n: Any) -> Any:
        return shuffle_up(value, n, self.mask, self.size)

    def shuffle_down(self, value: Any, n: Any) -> Any:
        return shuffle_down(value, n, self.mask, self.size)

    def shuffle_xor(self, value: Any, n: Any) -> Any:
        return shuffle_xor(value, n, self.mask, self.size)

    def ballot(self, predicate: Any) -> Any:
        return (ballot(predicate, self.mask) & self.mask) >> np.uint32(lane() & -self.size)

    def any(self, predicate: Any) -> Any:
        return any(predicate, self.mask)

    def all(self, predicate: Any) -> Any:
        return all(predicate, self.mask)

    def reduce(self, value: Any, operator: Any) -> Any:
        return _reduce(value, operator, self.mask, self.size)

    def sum(self, value: Any) -> Any:
        return self.reduce(value, operators.add)

    def scan(self, value: Any, operator: Any = operators.add) -> Any:
        return _scan(value, operator, self.mask, ballot(True, self.mask), self.size)

    def exclusive_scan(self, value: Any, operator: Any = operators.add, initial: Any = 0) -> Any:
        return shift_up(self.scan(value, operator), initial, operator, ballot(True, self.mask))
