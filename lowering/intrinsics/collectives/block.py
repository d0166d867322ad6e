"""What the threads of a block compute together.

Every thread that has not returned must make the same call. A value may be a number, or a tuple or struct of numbers.
An operator must be associative, and is applied in the order of the threads' ranks. Each call waits at barrier 0.
A result has the type that the operator gives, except that bools and integers below 32 bits are added as ints.
A number whose type depends on the path taken is sent as `warp` sends it.
"""

from __future__ import annotations

import operator as operators
from typing import Any

import numpy as np

from bytewarp.lowering.intrinsics.arithmetic.bits import trailing_zeros
from bytewarp.lowering.intrinsics.collectives import warp
from bytewarp.lowering.intrinsics.collectives.barriers import sync_count, sync_threads
from bytewarp.lowering.intrinsics.memory import atomic
from bytewarp.lowering.intrinsics.memory.spaces import shared
from bytewarp.lowering.intrinsics.position import block_size as size
from bytewarp.lowering.intrinsics.position import thread_rank as rank
from bytewarp.tracer import types
from bytewarp.tracer.context import Context
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Value
from bytewarp.tracer.semantics.mixed import unified
from bytewarp.tracer.values.abstract import Abstract, Scalar, Tuple

__all__ = ["rank", "size", "sum", "reduce", "scan", "exclusive_scan"]


def _leaves(context: Context, value: Abstract) -> list[Value]:
    leaves: list[Value] = []

    def collect(leaf: Value) -> Value:
        leaves.append(leaf)
        return leaf

    context.map_scalars(value, collect)
    return leaves


def _slot(context: Context, column: Abstract, index: Abstract, leaf: Value) -> Value:
    assert isinstance(column, Scalar)
    return context.compute(ops.OFFSET, column.ssa, context.index(index), scale=leaf.type.size, small=True)


@Primitive
def _allocate(context: Context, like: Abstract) -> Tuple:
    """Return shared memory for one such value from each warp: a column for each number in it."""
    sizes = [leaf.type.size for leaf in _leaves(context, like)]
    return Tuple(Scalar(context.emit(ops.SHARED, [], [types.SHARED], size=32 * n, alignment=n)[0]) for n in sizes)


@Primitive
def _write(context: Context, columns: Tuple, index: Abstract, value: Abstract) -> None:
    for column, leaf in zip(columns.items, _leaves(context, value), strict=True):
        context.emit(ops.STORE, [_slot(context, column, index, leaf), leaf], alignment=leaf.type.size)


@Primitive
def _read(context: Context, columns: Tuple, index: Abstract, like: Abstract) -> Abstract:
    remaining = iter(columns.items)

    def read(leaf: Value) -> Value:
        place = _slot(context, next(remaining), index, leaf)
        return context.emit(ops.LOAD, [place], [leaf.type], alignment=leaf.type.size)[0]

    return context.map_scalars(like, read)


def _live_warps() -> Any:
    live = shared(1, np.uint32)
    atomic.store(live, 0, 0, scope="block")
    sync_threads()
    atomic.or_(live, 0, np.uint32(1) << np.uint32(rank() >> 5), scope="block")
    sync_threads()
    return live[0]


def _across_warps(part: Any, operator: Any, present: Any, only_before: bool) -> Any:
    """Combine what the last lane of each warp has: all of them, or those before this warp. Also say if there is any."""
    own, lane = rank() >> 5, warp.lane()
    part = unified(part)
    columns = _allocate(part)
    if lane == warp.highest(present):
        _write(columns, own, part)
    threads = sync_count(True)
    if threads == size() and threads & 31 == 0:
        warps = threads >> 5
        totals = warp.scan_whole(_read(columns, min(lane, warps - 1), part), operator)
        found = own > 0 if only_before else True
        result = warp.shuffle(totals, max(own - 1, 0) if only_before else warps - 1)
    else:
        rest = _live_warps()
        if only_before:
            rest &= (np.uint32(1) << np.uint32(own)) - 1
        found = bool(rest)
        result = _read(columns, trailing_zeros(rest) if found else own, part)
        while rest := rest & rest - np.uint32(1):
            result = operator(result, _read(columns, trailing_zeros(rest), part))
    # A loop may come back here and write the columns again.
    sync_threads()
    return result, found


def reduce(value: Any, operator: Any) -> Any:
    """Combine the threads' values, and give each thread the result."""
    return _across_warps(warp.reduce(value, operator), operator, warp.ballot(True), False)[0]


def sum(value: Any) -> Any:
    """Give each thread the sum of the threads' values."""
    return reduce(value, operators.add)


def scan(value: Any, operator: Any = operators.add) -> Any:
    """Combine the values of the threads up to and including this one."""
    within = warp.scan(value, operator)
    before, found = _across_warps(within, operator, warp.ballot(True), True)
    return operator(before, within) if found else within


def exclusive_scan(value: Any, operator: Any = operators.add, initial: Any = 0) -> Any:
    """Combine `initial` and the values of the threads before this one."""
    within, present = warp.scan(value, operator), warp.ballot(True)
    before, found = _across_warps(within, operator, present, True)
    return warp.shift_up(within, operator(initial, before) if found else initial, operator, present)
